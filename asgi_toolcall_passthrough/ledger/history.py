"""Read a request's history into assistant turns, each with digests of what came before it."""

import threading
from collections.abc import Sequence
from copy import copy
from typing import Any

from cachetools import LRUCache, cached
from msgspec import Raw, Struct, field
from xxhash import xxh3_128_digest

from ..dialects.base import Dialect, Role
from ..dialects.ids import long_id, tag_in, without_tag
from ..dialects.turns import Turn, content_pieces
from ..wire.document import Document, Extent, Span
from ..wire.values import UNREADABLE, parse
from .dates import without_dates

_SEPARATOR = b"\xff"  # not in UTF-8


def digest(pieces: Sequence[bytes], seed: int = 0) -> bytes:
    return xxh3_128_digest(_SEPARATOR.join(pieces), seed)


def reply_digest(turn: Turn) -> bytes:
    """What a turn says, whatever its ids. Clients change the case of a name, and proxies drop the text beside calls."""
    return digest([call.name.lower().encode() + call.arguments for call in turn.calls]) if turn.calls else turn.text


def long_ids(turn: Turn) -> tuple[str, ...]:
    return tuple([found for call in turn.calls if (found := long_id(call.id, call.name))])


class Prefix(Struct, frozen=True, gc=False):
    """Digests of what comes before a turn, without the system prompt that opens the history."""

    everything: bytes
    messages: bytes
    """Of the entries since the turn before."""
    prompts: bytes
    """The same, without tools' results."""
    format_1_conversation: bytes
    format_1_system: bytes


class Result(Struct, frozen=True, gc=False):
    """An entry that answers calls."""

    extent: Extent
    has_tag: bool


class HistoryTurn(Struct, frozen=True, eq=False, gc=False):
    turn: Turn
    extent: Extent
    prefix: Prefix
    user_turn: int
    """How many user messages come before it."""
    has_tag: bool
    results_before: tuple[Result, ...]
    """Those since the turn before."""


class Entry(Struct, gc=False):
    role: Role
    content: list[Any]
    has_tag: bool = False


def read_entry(dialect: Dialect, raw: Raw) -> Entry:
    try:
        value = parse(raw)
        role, content = dialect.read_entry(value)
    except UNREADABLE:  # judging a malformed entry is the vendor's job
        return Entry(Role.TOOL, [bytes(raw)])
    if role is Role.USER or role is Role.SYSTEM:
        return Entry(role, content)
    try:
        return Entry(role, content, any(tag_in(each) for each in dialect.ids_in(value).values() if each))
    except UNREADABLE:
        return Entry(role, content)


class HistoryReader(Struct, eq=False):
    """Takes entries in order. Their positions count from the first that is not part of the opening system prompt."""

    seed: int
    everything: bytes
    format_1_conversation: bytes
    format_1_system: bytes = b""
    messages: bytes = b""
    prompts: bytes = b""
    position: int = 0
    user_turn: int = 0
    has_fields: bool = False
    last_words: bytes = b""
    """How the last user message starts."""
    results: list[Result] = field(default_factory=list)
    """Those since the last turn."""
    turns: list[HistoryTurn] = field(default_factory=list)
    replies: list[bytes] = field(default_factory=list)
    """The `reply_digest` of each turn."""
    long_ids: list[tuple[str, ...]] = field(default_factory=list)
    """Those of each turn."""
    call_ids: set[str] = field(default_factory=set)
    """Those of all turns, without their tags."""
    echoed_bytes: int = 0
    """The size of the turns that came with fields."""

    def copy(self) -> "HistoryReader":
        reader = copy(self)
        reader.results, reader.turns, reader.replies = self.results.copy(), self.turns.copy(), self.replies.copy()
        reader.long_ids, reader.call_ids = self.long_ids.copy(), self.call_ids.copy()
        return reader

    def prefix(self) -> Prefix:
        """Of the turn that would come next."""
        everything = xxh3_128_digest(self.everything + self.messages, self.seed)
        return Prefix(everything, self.messages, self.prompts, self.format_1_conversation, self.format_1_system)

    def take(self, dialect: Dialect, raws: Sequence[Raw], entries: Sequence[Entry], spans: Sequence[Span]) -> None:
        first = 0
        for at, entry in enumerate(entries):
            goes_on = dialect.joins_entries and at + 1 < len(entries) and entries[at + 1].role is Role.ASSISTANT
            if entry.role is Role.ASSISTANT and goes_on:
                continue
            extent = Extent(self.position + first, self.position + at + 1, (spans[first][0], spans[at][1]))
            if entry.role is Role.ASSISTANT:
                self._take_turn(dialect, raws[first : at + 1], entries[first : at + 1], extent)
            else:
                self._take_message(entry, extent)
            first = at + 1
        self.position += len(entries)

    def _take_message(self, entry: Entry, extent: Extent) -> None:
        role, seed = entry.role, self.seed
        if role is Role.SYSTEM:
            self.format_1_system = digest([self.format_1_system, *entry.content], seed)
        elif role is Role.USER:
            self.user_turn += 1
            self.last_words = entry.content[0][:256] if entry.content else b""
        else:
            self.results.append(Result(extent, entry.has_tag))
        for piece in entry.content or (b"",):  # piece by piece, as APIs group them differently
            if role is Role.SYSTEM:
                piece = without_dates(piece)
            else:
                self.format_1_conversation = xxh3_128_digest(self.format_1_conversation + piece, seed)
            self.messages = xxh3_128_digest(self.messages + piece, seed)
            if role is not Role.TOOL:
                self.prompts = xxh3_128_digest(self.prompts + piece, seed)

    def _take_turn(self, dialect: Dialect, raws: Sequence[Raw], entries: Sequence[Entry], extent: Extent) -> None:
        seed = self.seed
        try:
            turn = dialect.read_turn([part for entry in entries for part in entry.content])
        except UNREADABLE:  # judging a malformed turn is the vendor's job
            self.messages = digest([self.messages, *map(bytes, raws)], seed)
            self.format_1_conversation = digest([self.format_1_conversation, *map(bytes, raws)], seed)
            self.results.append(Result(extent, any(entry.has_tag for entry in entries)))
            return
        prefix, reply, has_tag = self.prefix(), reply_digest(turn), any(entry.has_tag for entry in entries)
        self.turns.append(HistoryTurn(turn, extent, prefix, self.user_turn, has_tag, tuple(self.results)))
        self.replies.append(reply)
        self.long_ids.append(long_ids(turn))
        if turn.fields:
            self.has_fields = True
            self.echoed_bytes += extent.span[1] - extent.span[0]
        self.everything = xxh3_128_digest(prefix.everything + reply + turn.text, seed)
        self.messages, self.prompts, self.results = b"", b"", []
        self.call_ids.update([without_tag(call.id) for call in turn.calls])
        for call in turn.in_format_1().calls:
            chained = (self.format_1_conversation, call.name.encode(), call.arguments)
            self.format_1_conversation = digest(chained, seed)


class Opening(Struct, frozen=True):
    """The system prompt that opens a history."""

    entry_count: int
    exact: bytes
    """A digest of it."""
    undated: bytes
    """A digest of it without its dates and times of day."""


def opening_pieces(dialect: Dialect, document: Document, raws: Sequence[Raw]) -> tuple[list[bytes], int]:
    """What the opening system prompt says, and how many entries it takes."""
    pieces, count = content_pieces(document.view.system), 0
    for raw in raws:
        entry = read_entry(dialect, raw)
        if entry.role is not Role.SYSTEM:
            break
        pieces += entry.content
        count += 1
    return pieces, count


def read_opening(dialect: Dialect, document: Document, raws: Sequence[Raw], seed: int) -> Opening:
    pieces, count = opening_pieces(dialect, document, raws)
    exact = digest(pieces, seed)
    return Opening(count, exact, _undated(exact, pieces, seed) if pieces else exact)


@cached(LRUCache(1024), key=lambda exact, *_: exact, lock=threading.Lock())
def _undated(exact: bytes, pieces: Sequence[bytes], seed: int) -> bytes:
    return digest([without_dates(piece) for piece in pieces], seed)


class History:
    """A request that has been read to its end. Nothing changes it after that."""

    def __init__(self, dialect: Dialect, document: Document, opening: Opening, reader: HistoryReader) -> None:
        self.dialect, self.document, self.opening = dialect, document, opening
        self.turns, self.replies, self.long_ids = reader.turns, reader.replies, reader.long_ids
        self.call_ids, self.has_fields, self.user_turn = reader.call_ids, reader.has_fields, reader.user_turn
        self.last_results, self.last_words = reader.results, reader.last_words
        self.prefix = reader.prefix()
        """What comes before the reply."""


def seed_for(tenant: bytes) -> int:
    return int.from_bytes(tenant[:8])


def start_reading(dialect: Dialect, document: Document, seed: int) -> tuple[Opening, HistoryReader, list[Span]]:
    """Read the opening, and find the spans of the entries after it."""
    opening = read_opening(dialect, document, document.entries, seed)
    continues = str(document.view.continues).encode()
    return opening, HistoryReader(seed, continues, continues), document.locate(opening.entry_count)


def read_history(dialect: Dialect, document: Document, tenant: bytes) -> History:
    opening, reader, spans = start_reading(dialect, document, seed_for(tenant))
    raws = document.entries[opening.entry_count :]
    reader.take(dialect, raws, [read_entry(dialect, raw) for raw in raws], spans)
    return History(dialect, document, opening, reader)
