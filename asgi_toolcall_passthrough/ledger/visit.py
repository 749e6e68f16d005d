"""The ledger of a process, and one request's use of it."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..dialects import Dialects
from ..dialects.base import Dialect
from ..dialects.ids import Strength
from ..dialects.reader import ReplyReader
from ..dialects.turns import Turn
from ..events import EventKind, Reporter, describe
from ..wire.codings import UnknownCoding
from ..wire.sse import TooLarge
from ..wire.values import UNREADABLE
from .cache import Cache
from .history import History
from .identity import Origin, Origins, Row, Setting, content_rows, id_rows
from .matching import Candidates
from .records import Kind, Record
from .scan import Placed
from .shelf import Filed, Shelf

_UNREAD = {
    TooLarge: "a reply, or one of its frames, is over max_body_bytes; it passed unread",
    UnknownCoding: "a reply has a Content-Encoding that no installed library reads; it passed unread",
}


@dataclass(frozen=True, slots=True)
class Ledger:
    dialects: Dialects
    origins: Origins
    shelf: Shelf
    cache: Cache
    report: Reporter
    recover: bool
    observe: bool
    max_body_bytes: int


Filing = tuple[Record, list[bytes]]


class Visit:
    """What the four edges of one request share."""

    def __init__(self, ledger: Ledger, tenant: bytes) -> None:
        self.ledger = ledger
        self.tenant = tenant
        self.counts: Counter[EventKind] = Counter()
        self.client: History | None = None
        self.replies: list[ReplyReader] = []
        """The vendor's replies, from edge 3."""
        self.our_blocks: set[int] = set()
        """Marks of the thinking blocks that we put into the request before the proxy saw it."""
        self.upstream_calls = 0
        self.missed_a_call = False
        """An upstream call could not be edited, and it may be the one that counts."""
        self.is_closed = False
        self._read: dict[bytes, Filed] = {}
        self._has_own_reply = False
        self._histories: list[History] = []

    @property
    def needs_fallback(self) -> bool:
        return self.missed_a_call or not any(reply.has_begun for reply in self.replies)

    def add_reply(self, reply: ReplyReader, request: History) -> None:
        """Once a call has held the client's own conversation, other calls are side calls or another request's."""
        is_own = bool(self.client and self.client.setting.conversation == request.setting.conversation)
        if is_own and not self._has_own_reply:
            self._has_own_reply = True
            self.replies.clear()
        if is_own or not self._has_own_reply:
            self.replies.append(reply)

    def report(self, kind: EventKind, count: int = 1, dialect: str = "", detail: str = "") -> None:
        self.counts[kind] += count
        self.ledger.report(kind, count, dialect, detail)

    def report_fault(self, error: Exception, doing: str) -> None:
        self.report(EventKind.FAULT, detail=f"{describe(error)} while {doing}; the traffic was passed on")

    def report_unread(self, error: Exception) -> None:
        if type(error) in _UNREAD:
            self.report(EventKind.SKIPPED, detail=_UNREAD[type(error)])
        else:
            self.report_fault(error, "reading a reply")

    def next_round(self, our_blocks: set[int]) -> "Visit":
        """For one round of the gateway loop, which shares its counts and what has been read."""
        visit = Visit(self.ledger, self.tenant)
        visit.counts, visit.client, visit.our_blocks = self.counts, self.client, set(our_blocks)
        visit._read, self._read = self._read, {}
        visit._histories = self._histories
        return visit

    def close(self) -> None:
        """A context that outlives the request must not keep its body alive."""
        self.keep_histories()
        self.is_closed, self.client, self.replies, self._read = True, None, [], {}

    def history(self, dialect: Dialect, body: bytes) -> History | None:
        client = self.client
        if client and client.dialect is dialect and client.document.body == body:
            self.history_changed(client)  # a proxy can start its reply before it calls upstream
            return client
        try:
            self._histories.append(History(dialect, body, self.tenant, self.ledger.cache))
        except UNREADABLE:
            return None
        return self._histories[-1]

    def history_changed(self, history: History) -> None:
        if history not in self._histories:
            self._histories.append(history)

    def keep_histories(self) -> None:
        """Once they are planned, and before the reply ends: the next request may come at once."""
        try:
            while self._histories:
                self._histories.pop().keep()
        except Exception as error:
            self.report_fault(error, "caching")

    async def look_up(
        self,
        history: History,
        turns: Sequence[Placed],
        kind: Kind,
        *,
        also: Sequence[bytes] = (),
        afresh: bool = False,
        blocking: bool,
    ) -> list[tuple[Candidates, float]]:
        """What is filed under each turn's keys, and until when that can be trusted.

        At most one read, which takes the keys in `also` along for `has_records`.
        """
        now, found = time.monotonic(), self._read
        by_turn = [self._rows(history, placed, kind, now, afresh) for placed in turns]
        keys = [*(row.key for rows in by_turn for row, cached in rows if not cached), *also]
        if unread := list({key: None for key in keys if key not in found}):
            found |= await self.ledger.shelf.read(unread, blocking=blocking)
        results: list[tuple[Candidates, float]] = []
        for rows in by_turn:
            answers = [(row.strength, cached or found[row.key]) for row, cached in rows]
            hits = [(strength, filed) for strength, filed in answers if filed.records]
            until = min([filed.trusted_until for _, filed in hits or answers])
            results.append(([(strength, filed.records) for strength, filed in hits], until))
        return results

    def has_records(self, key: bytes) -> bool:
        return bool(self._read[key].records)

    def _rows(
        self, history: History, placed: Placed, kind: Kind, now: float, afresh: bool
    ) -> list[tuple[Row, Filed | None]]:
        """A turn's rows, with the cached answer for each one where another worker cannot have a better one."""
        cached, setting = self.ledger.shelf.cached, history.setting_of(placed)
        if placed.id_rows is None:
            placed.id_rows = id_rows(self.tenant, placed.turn.calls)
        if placed.id_rows and not afresh and (filed := cached((row := placed.id_rows[0]).key)):
            # A record from edge 3 also tells edge 1 that there is nothing more to find.
            settling = (kind, Kind.ISSUED) if kind is Kind.SHOWN else (kind,)
            records = [record for record in filed.records if record.kind in settling]
            is_sure = records and (
                records[0].setting == setting or (row.strength is Strength.UNIQUE and not records[1:])
            )
            if is_sure and filed.trusted_until > now:
                return [(row, filed)]
        rows = [*placed.id_rows, *content_rows(self.tenant, placed.turn, setting)]
        if afresh or placed is history.turns[-1]:
            return [(row, None) for row in rows]
        misses = [(row, cached(row.key)) for row in rows]
        return [(row, miss if miss and not miss.records and miss.trusted_until > now else None) for row, miss in misses]

    def filing(self, kind: Kind, turn: Turn, setting: Setting, origin: Origin, dialect: Dialect, **more: Any) -> Filing:
        """A record of a turn's fields, under each of its calls' ids and under its content."""
        rows = [*id_rows(self.tenant, turn.calls), *content_rows(self.tenant, turn, setting)]
        record = Record(kind, _stamp(), origin, dialect.name, setting, turn.calls, turn.fields, **more)
        return record, list({row.key: None for row in rows})

    async def file(self, filings: Sequence[Filing], *, blocking: bool) -> None:
        self._read.clear()
        await self.ledger.shelf.write(filings, blocking=blocking)


_last_stamp = 0


def _stamp() -> int:
    """The time, but never the same twice: some clocks tick in milliseconds."""
    global _last_stamp
    _last_stamp = stamp = max(time.time_ns(), _last_stamp + 1)
    return stamp
