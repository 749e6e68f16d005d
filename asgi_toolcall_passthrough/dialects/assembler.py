"""Putting a reply together from its events. The ledger and the gateway both use this."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec import Struct

from ..wire.long_strings import LongStrings
from ..wire.values import UNREADABLE, Path, mask
from .turns import Turn

T = TypeVar("T")


class IdPlace(Struct, gc=False):
    """Where an event gives a call's id, or should."""

    choice: int
    position: int
    """Of the call, among those of its turn."""
    path: Path
    id: Any
    name: str


class Followers(Protocol):
    """Collects the frames that are just like the last one, at less cost than parsing each."""

    def take(self, chunk: bytes) -> bool:
        """False, and nothing is taken, unless the chunk is only such frames."""

    def as_events(self) -> list[bytes]:
        """Payloads that say all that was taken."""


class Assembler(ABC):
    """Builds the turns of one reply. It keeps their calls and vendor fields, and their text only with `keeps_text`."""

    def __init__(self, *, keeps_text: bool = False) -> None:
        self.keeps_text = keeps_text
        self.ended = False
        """Every turn has ended. A field may still follow."""
        self.long_strings = LongStrings()
        """What the stand-ins in its payloads stand for."""

    @abstractmethod
    def is_urgent(self, run: bytes) -> object:
        """True if these frames may end a turn or need mending. Other frames can be parsed later, in a batch."""

    @abstractmethod
    def add(self, payloads: Sequence[bytes]) -> None:
        """Take stream events, or one buffered reply."""

    def _events(self, payloads: Iterable[bytes], shape: msgspec.json.Decoder[T]) -> list[T]:
        """An assembler must decode with this, or it would record the stand-ins for long strings."""
        events = decoded(payloads, shape)
        return self.long_strings.filled_in(events) if self.long_strings.values else events

    def followers(self, payload: bytes) -> Followers | None:
        """For the payload that was added last, if it needed no edit."""
        return None

    def ends(self) -> int:
        """How many things have ended: each turn, and the stream if it has a mark for that."""
        return int(self.ended)

    @abstractmethod
    def id_places(self) -> list[IdPlace]:
        """Those of the last event."""

    def mends(self) -> dict[Path, Any]:
        """Values to put into the last event, where the vendor's own are known to confuse proxies and clients."""
        return {}

    @abstractmethod
    def has_fields(self) -> bool:
        """Whether the reply has had any vendor state so far."""

    @abstractmethod
    def turns(self, *, unfinished: bool) -> dict[int, Turn]:
        """The turns that have ended, by choice. With `unfinished`, the others too."""


def decoded(payloads: Iterable[bytes], shape: msgspec.json.Decoder[T]) -> list[T]:
    """The payloads that fit the shape. Streams also hold comments, `[DONE]` and events of no concern to us."""
    values: list[T] = []
    decode = shape.decode
    for payload in filter(None, payloads):
        try:
            values.append(decode(payload))
        except UNREADABLE:
            with suppress(*UNREADABLE):
                values.append(decode(mask(payload)))
    return values
