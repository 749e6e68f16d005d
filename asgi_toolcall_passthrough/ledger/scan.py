"""Read a history's entries into turns, each with a digest of the conversation before it."""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw, Struct
from xxhash import xxh3_128_digest

from ..dialects.base import Dialect, Role
from ..dialects.turns import Turn
from ..wire.document import Span
from ..wire.values import UNREADABLE
from .identity import Row

TURN_BYTES = 2200
"""About what a turn weighs in memory, with what is decided for it and without its fields."""
_END = b"\xff"  # not in UTF-8

Read = tuple[Role, list[Any]]


class Placed(Struct, eq=False, gc=False):
    """A turn in its history. Positions count from the first entry that is not a system message."""

    turn: Turn
    start: int
    stop: int
    span: Span
    conversation: bytes
    later_system: bytes
    question: int
    """How many user messages come before it."""
    id_rows: list[Row] | None = None
    rounds: Any = None
    """What the gateway loop last found for it."""


def read_entry(dialect: Dialect, entry: Raw) -> Read:
    try:
        return dialect.read_entry(entry)
    except UNREADABLE:
        return Role.TOOL, [bytes(entry)]


def digest(pieces: Sequence[bytes], seed: int) -> bytes:
    return xxh3_128_digest(_END.join(pieces), seed)


class Scan(Struct, eq=False):
    """The state after some entries."""

    seed: int
    conversation: bytes
    turns: list[Placed]
    position: int = 0
    later_system: bytes = b""
    """A digest of the system messages that do not open the history."""
    question: int = 0
    has_fields: bool = False
    size: int = 0

    def take(self, dialect: Dialect, entries: Sequence[Raw], read: Sequence[Read], spans: Sequence[Span]) -> None:
        """Move past the entries that were `read`."""
        first, joins = 0, dialect.joins_entries
        for at, (role, content) in enumerate(read):
            if role is Role.ASSISTANT:
                if joins and at + 1 < len(read) and read[at + 1][0] is Role.ASSISTANT:
                    continue
                parts = content if at == first else [part for _, each in read[first : at + 1] for part in each]
                try:
                    self._place(dialect.read_turn(parts), first, at + 1, (spans[first][0], spans[at][1]))
                except UNREADABLE:  # judging a malformed turn is the vendor's job
                    self.conversation = digest([self.conversation, *map(bytes, entries[first : at + 1])], self.seed)
            elif role is Role.SYSTEM:
                self.later_system = digest([self.later_system, *content], self.seed)
            else:
                self.question += role is Role.USER
                for piece in content or (b"",):  # piece by piece, as APIs group them differently
                    self.conversation = xxh3_128_digest(self.conversation + piece, self.seed)
            first = at + 1
        self.position += len(read)

    def _place(self, turn: Turn, first: int, stop: int, span: Span) -> None:
        start = self.position
        self.turns.append(
            Placed(turn, start + first, start + stop, span, self.conversation, self.later_system, self.question)
        )
        self.size += TURN_BYTES + (span[1] - span[0] if turn.fields else 0)
        self.has_fields |= bool(turn.fields)
        # Only its calls count: proxies drop the text, or move it to a message of its own.
        for call in turn.calls:
            self.conversation = digest((self.conversation, call.name.encode(), call.arguments), self.seed)
