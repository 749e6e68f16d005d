"""What a store must do. It sees only opaque keys and sealed bytes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

VALUES_PER_KEY = 8
MAX_AGE = 7 * 24 * 3600.0


class Entry(NamedTuple):
    keys: Sequence[bytes]
    value: bytes


class WouldBlock(Exception):
    """The call cannot finish at once, and will be made again in a worker thread."""


class StoreFailure(Exception):
    """A failure whose message is fit for the log: it holds no credential and no value."""


class StoreRefusal(StoreFailure):
    """The store does not accept our settings, so waiting will not help."""


class Store(ABC):
    """Keeps the newest `VALUES_PER_KEY` values of each key. Methods are called from several threads."""

    max_age = MAX_AGE
    """Seconds that a value lives after it was last read or written."""
    extra_write_seconds = 0.0
    """How much longer than a read a write may take, before the store counts as failing and the reply goes on."""

    @abstractmethod
    def read(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        """The values of each key, newest first."""

    @abstractmethod
    def write(self, entries: Sequence[Entry]) -> None:
        """Add each value under each of its keys.

        A value that is already stored under its first key is being given more keys, and need not be stored again.
        """

    @abstractmethod
    def purge(self) -> None:
        """Delete everything."""

    def check_access(self) -> None:  # noqa: B027
        """Called at start-up. `StoreRefusal` stops the start. After any other error, it is called until it passes."""

    def read_nowait(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        """Runs on the event loop. Override it only if it can answer within microseconds."""
        raise WouldBlock

    def write_nowait(self, entries: Sequence[Entry]) -> None:
        raise WouldBlock

    def close(self) -> None:  # noqa: B027
        """Let go of connections. A later call opens them again."""

    @property
    def refresh_after(self) -> float:
        """A read extends a value's life at most this often: daily, by default."""
        return self.max_age / 7


def name_of(value: bytes) -> str:
    """For a store that keeps a value once, and only this name under each of its keys."""
    return xxh3_128_hexdigest(value)
