"""The assistant turns of a request, each with a digest of the conversation before it.

A request is mostly the one before it plus a step. So the scan of a history is kept, and the next request goes on
from there once a hash shows that it starts with the same bytes.
"""

from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw
from xxhash import xxh3_64_intdigest, xxh3_128, xxh3_128_digest

from ..dialects.base import Dialect, Role
from ..dialects.turns import Turn, content_pieces
from ..wire.values import UNREADABLE
from .cache import Cache
from .identity import Row, Setting

_LOOK_BACK = 96
"""How many entries a request may add to a kept scan and still find it."""
_UNSETTLED = 4
"""Clients move cache markers among this many last entries."""
_TURN_OVERHEAD = 2200
_END = b"\xff"  # not in UTF-8


@dataclass(slots=True)
class Placed:
    """A turn in its history."""

    turn: Turn
    start: int
    stop: int
    """Its entries, counted from the first one that is not a system message."""
    conversation: bytes
    later_system: bytes
    question: int
    """How many user messages come before it."""
    size: int
    id_rows: list[Row] | None = None
    steps: list[Any] = field(default_factory=lambda: [None, None, None])
    """What was last decided for it, at edge 2, at edge 1 and by the gateway loop."""


@dataclass(slots=True)
class _Scan:
    conversation: xxh3_128
    turns: list[Placed] = field(default_factory=list)
    position: int = 0
    later_system: bytes = b""
    question: int = 0
    has_fields: bool = False

    def copy(self) -> "_Scan":
        conversation, turns = self.conversation.copy(), self.turns.copy()
        return _Scan(conversation, turns, self.position, self.later_system, self.question, self.has_fields)


class History:
    def __init__(self, dialect: Dialect, body: bytes, tenant: bytes, cache: Cache) -> None:
        """Raises one of `UNREADABLE` if the body is not a request of this dialect."""
        self.dialect = dialect
        self.document = dialect.open(body)
        self._cache = cache
        request, entries = self.document.view, self.document.entries
        self._seed = int.from_bytes(tenant[:8])
        self._owner = (tenant, dialect.name, str(request.continues))
        system = content_pieces(request.system)
        self.lead = 0
        """How many system messages open the history."""
        while self.lead < len(entries) and (pieces := self._system_pieces(entries[self.lead])) is not None:
            system += pieces
            self.lead += 1
        self.system = xxh3_128_digest(_END.join(system), self._seed)
        self._entries = entries[self.lead :]
        scan = self._resume() or _Scan(xxh3_128(self._owner[2].encode(), self._seed))
        self._kept = self._advance(scan)
        self.turns, self.question, self.has_fields = scan.turns, scan.question, scan.has_fields
        self.setting = Setting(scan.conversation.digest(), self.system + scan.later_system)
        """What comes before the reply."""

    def setting_of(self, placed: Placed) -> Setting:
        return Setting(placed.conversation, self.system + placed.later_system)

    def entries_of(self, placed: Placed) -> list[Raw]:
        return self._entries[placed.start : placed.stop]

    def keep(self, decided_bytes: int) -> None:
        """Keep the scan for the next request, with what has been decided for its turns."""
        if kept := self._kept:
            scan = kept[1]
            size = _TURN_OVERHEAD + decided_bytes + sum([placed.size for placed in scan.turns])
            self._cache.put(self._key(scan.position), kept, size)

    def _system_pieces(self, entry: Raw) -> list[bytes] | None:
        text = bytes(entry)
        if not (b'"system"' in text or b'"developer"' in text or b"\\u006" in text or b"\\u007" in text):
            return None  # spares parsing a long first message again on every request
        role, pieces = self._read(entry)
        return pieces if role is Role.SYSTEM else None

    def _read(self, entry: Raw) -> tuple[Role, list[Any]]:
        try:
            return self.dialect.read_entry(entry)
        except UNREADABLE:
            return Role.TOOL, [bytes(entry)]

    def _key(self, count: int) -> tuple[object, ...]:
        """Cheap, and nearly always different between conversations. `_digest` decides."""
        return self._owner, count, xxh3_64_intdigest(self._entries[count - 1]), self._opening

    def _digest(self, count: int) -> bytes:
        return xxh3_128_digest(b"".join(self._entries[:count]), self._seed)

    def _resume(self) -> _Scan | None:
        total = len(self._entries)
        self._opening = xxh3_64_intdigest(b"".join(self._entries[:2]))
        self._resumed: tuple[bytes, _Scan] | None = None
        for count in range(total, max(1, total - _LOOK_BACK), -1):
            kept = self._cache.get(self._key(count))
            if kept and kept[0] == self._digest(count):
                self._resumed = kept
                scan: _Scan = kept[1].copy()
                return scan
        return None

    def _advance(self, scan: _Scan) -> tuple[bytes, _Scan] | None:
        """Scan to the end, and return the furthest state that the next request is likely to share."""
        entries = self._entries
        settled = len(entries)
        for position in range(max(scan.position, settled - _UNSETTLED), settled):
            if b"cache_control" in bytes(entries[position]):
                settled = position
                break
        read = [self._read(entry) for entry in entries[scan.position : settled]]
        # An assistant entry may be joined by the next one, so never stop after one.
        while read and read[-1][0] is Role.ASSISTANT:
            read.pop()
        kept = self._resumed
        if read:
            if kept:
                self._cache.discard(self._key(scan.position))
            self._take(scan, read)
            kept = (self._digest(scan.position), scan.copy()) if scan.turns else None
        self._take(scan, [self._read(entry) for entry in entries[scan.position :]])
        return kept

    def _take(self, scan: _Scan, read: list[tuple[Role, list[Any]]]) -> None:
        parts: list[Any] = []
        start = scan.position
        for offset, (role, content) in enumerate(read, 1):
            scan.position += 1
            if role is Role.ASSISTANT:
                parts += content
                if self.dialect.joins_entries and offset < len(read) and read[offset][0] is Role.ASSISTANT:
                    continue
                self._place(scan, parts, start)
                parts = []
            elif role is Role.SYSTEM:
                scan.later_system = xxh3_128_digest(_END.join([scan.later_system, *content]), self._seed)
            else:
                scan.question += role is Role.USER
                scan.conversation.update(_END.join([*content, b""]) or _END)
            start = scan.position

    def _place(self, scan: _Scan, parts: list[Any], start: int) -> None:
        try:
            turn = self.dialect.read_turn(parts)
        except UNREADABLE:  # judging a malformed turn is the vendor's job
            scan.conversation.update(b"".join(self._entries[start : scan.position]))
            return
        size = _TURN_OVERHEAD + (sum(map(len, self._entries[start : scan.position])) if turn.fields else 0)
        before = scan.conversation.digest()
        scan.turns.append(Placed(turn, start, scan.position, before, scan.later_system, scan.question, size))
        scan.has_fields |= bool(turn.fields)
        # Only its calls count: proxies drop the text, or move it to a message of its own.
        calls = [call.name.encode() + _END + call.arguments for call in turn.calls]
        scan.conversation.update(b"".join(calls))
