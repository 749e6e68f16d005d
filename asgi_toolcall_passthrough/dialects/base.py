"""What an API must tell us: how to read a history, how to merge a reply, and how to put fields back."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Raw, Struct

from ..wire.document import Document
from ..wire.values import UNREADABLE, Json, Object, mask
from .turns import Field, Turn

T = TypeVar("T")


class Role(Enum):
    SYSTEM = auto()
    USER = auto()
    TOOL = auto()
    ASSISTANT = auto()


class Need(Enum):
    """What a vendor can complain about."""

    SIGNATURE = auto()
    DETAILS = auto()
    """A Gemini signature, in OpenRouter's form."""
    REASONING = auto()
    """Readable reasoning."""
    THINKING = auto()
    """Signed or encrypted blocks."""
    PAIRING = auto()
    """Item ids that point to reasoning."""
    ANY = auto()


class Request(Struct, kw_only=True):
    """The view of a request. A dialect adds `entries`, and renames the others to its own keys."""

    model: str | None = None
    stream: Any = None
    system: Any = None
    tools: Raw = msgspec.field(default_factory=Raw)
    continues: Any = None
    """Names history that the vendor keeps."""


class Assembler(ABC):
    """Builds the turns of one reply, holding only their calls and vendor fields."""

    ending: ClassVar[re.Pattern[bytes]]
    """Found in every frame that ends a turn. Other frames can wait, and are parsed in batches."""
    ended = False
    """Every turn has ended. A field may still follow."""

    @abstractmethod
    def add(self, payloads: Sequence[bytes]) -> None:
        """Take stream events, or one buffered reply."""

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
                values.append(shape.decode(mask(payload)))
    return values


class Dialect(ABC):
    name: ClassVar[str]
    route: ClassVar[re.Pattern[str]]
    """Matches the end of a path."""
    history_key: ClassVar[str]
    request_shape: ClassVar[msgspec.json.Decoder[Any]]
    joins_entries: ClassVar[bool] = False
    """Assistant entries that follow each other make one turn."""
    field_names: ClassVar[dict[Need, tuple[str, ...]]]
    """The fields that a complaint is about."""

    def open(self, body: bytes, text: bytes) -> Document:
        return Document(body, text, self.request_shape, self.history_key)

    @abstractmethod
    def read_entry(self, entry: Raw) -> tuple[Role, list[Any]]:
        """Whose entry it is, and its content as bytes, or for the assistant the parts that `read_turn` takes."""

    @abstractmethod
    def read_turn(self, parts: list[Any]) -> Turn: ...

    @abstractmethod
    def write_turn(self, entries: Sequence[Raw], turn: Turn, fields: Sequence[Field]) -> Sequence[Json]:
        """The turn's entries, changed so that its vendor fields are `fields`."""

    @abstractmethod
    def assembler(self) -> Assembler: ...

    @abstractmethod
    def error(self, status: int, message: str) -> Object:
        """An error body of ours, in this API's shape."""

    def adopt(self, field: Field) -> Field | None:
        """The signature in a field of any dialect, alone and as this one writes it. None if it has no place here."""
        return None

    def stand_ins(self, need: Need, turn: Turn, attempt: int) -> list[Field]:
        """What the vendor takes in place of a field that is gone."""
        return []

    def without_thinking(self, body: bytes) -> bytes:
        """The request with thinking off, for a vendor that takes no stand-in."""
        return body
