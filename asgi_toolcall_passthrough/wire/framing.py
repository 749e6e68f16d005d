"""A *frame* is one unit of a reply's body: a server-sent event, or one JSON object. Its *payload* is the JSON in it.

A *run* is a stretch of the body that holds only whole frames.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

Frame = tuple[bytes, bytes]
"""Its bytes as they came, and its payload. What stands between frames counts as a frame with an empty payload."""


class TooLarge(Exception):
    """The peer sent more than we agreed to hold."""


class Unreadable(Exception):
    """A reply cannot be read on. The message is ours, and quotes nothing."""


class Framing(ABC):
    """Cuts one body into frames, keeping every byte. It holds only the frame that is not whole yet."""

    can_batch: ClassVar[bool] = False
    """It is a stream of small frames, and a search can tell whether a run needs parsing yet."""
    is_text: ClassVar[bool] = True
    """A payload can change its length where it stands."""

    def __init__(self, limit: int) -> None:
        self.held = bytearray()
        self.has_met_its_end = False
        """The bytes themselves say that no frame will follow."""
        self._limit = limit

    @abstractmethod
    def feed(self, chunk: bytes) -> bytes:
        """The run that this chunk completes. If it raises, it holds all that it has not returned."""

    @abstractmethod
    def frames(self, run: bytes) -> list[Frame]:
        """Frames that join back to the run."""

    def payloads(self, run: bytes) -> list[bytes]:
        return [payload for _, payload in self.frames(run)]

    @abstractmethod
    def with_payload(self, frame: bytes, payload: bytes) -> bytes:
        """The frame with another payload, and all else as it was."""

    def rest(self) -> bytes:
        """Let go of what is held."""
        return self._take(len(self.held))

    def _take(self, length: int) -> bytes:
        taken = bytes(memoryview(self.held)[:length])
        del self.held[:length]
        return taken

    def _release(self, length: int) -> bytes:
        if not length and len(self.held) > self._limit:
            raise TooLarge
        return self._take(length) if length else b""
