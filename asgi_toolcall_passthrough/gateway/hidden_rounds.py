"""Remember the rounds that the client did not see, and put them back into its later requests."""

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from ..dialects.base import Dialect, Role
from ..dialects.field_values import is_readable, tokens
from ..dialects.turns import Field, Turn
from ..ledger.history import History
from ..ledger.identity import Origin, reply_key
from ..ledger.matching import choose
from ..ledger.records import Kind, Record
from ..ledger.rules import chain_marks
from ..ledger.scan import Placed
from ..ledger.visit import Visit
from ..wire.values import UNREADABLE, Object, encode, parse
from .apis.base import LoopApi

_ANYWHERE = Origin("", "")
_Rounds = tuple[list[Any], list[Any], list[Any]]
"""History entries, the results that they still lack, and the parts of the last one."""


class _Found(NamedTuple):
    record: Record | None
    until: float
    system: bytes
    size: int


def read_turns(dialect: Dialect, entries: Sequence[Object], *, joined: bool = False) -> list[Turn]:
    read = [dialect.read_entry(Raw(encode(entry))) for entry in entries]
    groups = [parts for role, parts in read if role is Role.ASSISTANT]
    return [dialect.read_turn(parts) for parts in ([[p for parts in groups for p in parts]] if joined else groups)]


def thinking_marks(dialect: Dialect, entries: Sequence[Object]) -> frozenset[int]:
    return chain_marks(field for turn in read_turns(dialect, entries) for field in turn.fields)


class HiddenRounds:
    def __init__(self, visit: Visit, history: History, api: LoopApi) -> None:
        self._visit, self._history, self._api = visit, history, api
        self.our_blocks: set[int] = set()
        self.has_put_back = False
        self._last_stamp = 0

    async def remember(
        self, shown: list[Object], hidden: list[Object], last: list[Object], pending: list[Object], ids: Any
    ) -> None:
        """`hidden`: the entries before the last round. `last`: its parts. `pending`: results for our calls in it.

        A reply that hid nothing is filed too, so that it is not taken for a like one that did.
        """
        visit, history = self._visit, self._history
        (turn,) = read_turns(history.dialect, self._api.entries_of(shown), joined=True)
        rounds: Object = {"hidden": hidden, "last": last if hidden or pending else [], "pending": pending}
        rounds |= {"showed_thinking": bool(chain_marks(turn.fields)), "last_id": ids and ids[1]}
        turn = replace(turn, fields=(Field("rounds", rounds),))
        record, keys = visit.filing(
            Kind.ROUNDS, turn, history.setting, _ANYWHERE, history.dialect, parent=self._last_stamp
        )
        if ids:
            conversation = getattr(history.document.view, "conversation", None)
            keys += [self._key_of(name) for name in (ids[0], conversation) if name]
        await visit.file([(record, keys)], blocking=False)

    def _key_of(self, name: Any) -> bytes:
        return reply_key(self._visit.tenant, str(name.get("id") if isinstance(name, dict) else name))

    async def continued(self) -> Object | None:
        """The rounds behind the reply, or the conversation, that the request names instead of repeating it."""
        key = self._key_of(self._history.document.view.continues)
        records = (await self._visit.ledger.shelf.read([key], blocking=False))[key].records
        return records[0].fields[0].value if records else None

    async def entries(self, *, with_hidden: bool) -> list[Any] | None:
        """The history as the model should see it, or None if that is how it stands."""
        history, api = self._history, self._api
        self.has_put_back = False
        if not history.turns:
            return None
        records = await self._records() if with_hidden else [None] * len(history.turns)
        has_marks = bool(api.search_mark) and api.search_mark.encode() in history.document.body
        if not has_marks and not any(records):
            return None
        entries: list[Any] = list(history.document.entries)
        ends = [*(placed.start for placed in history.turns[1:]), len(entries) - history.lead]
        changed = False
        for placed, record, end in reversed(list(zip(history.turns, records, ends, strict=True))):
            own = history.entries_of(placed) if record or has_marks else []
            if record or any(api.search_mark.encode() in bytes(entry) for entry in own):
                start, stop, end = (history.lead + at for at in (placed.start, placed.stop, end))
                try:
                    echo = api.parts_of([parse(entry) for entry in own])
                    found = (record and self._put_back(placed, echo, record.fields[0].value)) or self._unshow(echo)
                    if found:
                        entries[start:end], changed = self._joined(*found, entries[stop:end]), True
                except UNREADABLE:  # judging a malformed turn is the vendor's job
                    continue
        return entries if changed else None

    async def _records(self) -> list[Record | None]:
        """For each turn, the record of what was hidden behind it, if anything was."""
        history, now = self._history, time.monotonic()
        stale = [
            placed
            for placed in history.turns
            if not (known := placed.rounds)
            or known.until < now
            or known.system != history.system
            or placed is history.turns[-1]
        ]
        await self._look_up(stale, afresh=False)
        # As in the planner: a record that does not follow the one before it means that our cache is behind.
        found, new = [placed for placed in history.turns if placed.rounds.record], set(stale)
        if any(b in new and b.rounds.record.parent != a.rounds.record.stamp for a, b in pairwise(found)):
            await self._look_up(history.turns, afresh=True)
        records = [placed.rounds.record for placed in history.turns]
        self._last_stamp = next((record.stamp for record in reversed(records) if record), 0)
        return [record if record and _hid_something(record) else None for record in records]

    async def _look_up(self, turns: Sequence[Placed], *, afresh: bool) -> None:
        history = self._history
        found = await self._visit.look_up(history, turns, Kind.ROUNDS, afresh=afresh, blocking=False)
        for placed, (rows, until) in zip(turns, found, strict=True):
            record = choose(rows, Kind.ROUNDS, placed.turn, history.setting_of(placed), lambda _: True).record
            record = record if record and record.dialect == history.dialect.name else None
            size = 2 * len(encode(record)) if record else 0
            history.weigh(size - (placed.rounds.size if placed.rounds else 0))
            placed.rounds = _Found(record, until, history.system, size)

    def _put_back(self, placed: Placed, echo: list[Object], rounds: Object) -> _Rounds | None:
        api, dialect = self._api, self._history.dialect
        answered = {api.answers(result) for result in rounds["pending"]}
        theirs = [
            at for at, part in enumerate(rounds["last"]) if (call := api.call_of(part)) and call.id not in answered
        ]
        # The client's own calls stand as it sends them: it may have renamed or edited them.
        echoed = [part for part in echo if api.call_of(part)]
        if len(echoed) != len(theirs):
            return None
        as_echoed = dict(zip(theirs, echoed, strict=True))
        last = [as_echoed.get(at, part) for at, part in enumerate(rounds["last"])]
        if last and echo and "cache_control" in echo[-1]:
            last[-1] = last[-1] | {"cache_control": echo[-1]["cache_control"]}
        entries = [*rounds["hidden"], *api.entries_of(last)]
        kept = chain_marks(placed.turn.fields)
        # The ledger restores vendor fields, and only for their own vendor. But it adds no thinking to a request that
        # has some, so thinking stays, unless the client took out what it was shown.
        keeps_thinking = bool(kept) or not rounds["showed_thinking"]
        self.our_blocks |= thinking_marks(dialect, entries) - kept if keeps_thinking else set()
        entries = [each for entry in entries for each in _without_fields(dialect, entry, keeps_thinking)]
        self.has_put_back = True
        return entries, rounds["pending"], last

    def _unshow(self, echo: list[Object]) -> _Rounds | None:
        """Turn the native searches that we showed back into calls and results, with no record."""
        api = self._api
        entries: list[Any] = []
        parts: list[Object] = []
        results: list[Object] = []
        for part in echo:
            call, result = api.unshow(part) or (None, None)
            if results and not (call or result):
                entries += self._joined(api.entries_of(parts), results, parts, [])
                parts, results = [], []
            parts += [call] if call else [] if result else [part]
            results += [result] if result else []
        return (entries + api.entries_of(parts), results, parts) if entries or results else None

    def _joined(self, entries: list[Any], results: list[Any], last: list[Any], following: list[Any]) -> list[Any]:
        if not results:
            return entries + following
        order = self._api.call_ids(last)
        return entries + self._api.with_results(results, [parse(entry) for entry in following], order)


def _hid_something(record: Record) -> bool:
    rounds = record.fields[0].value
    return bool(rounds["hidden"] or rounds["pending"])


def _without_fields(dialect: Dialect, entry: Object, keeps_thinking: bool) -> list[Any]:
    def stays(field: Field) -> bool:
        if field.chained:
            return keeps_thinking
        return not (dialect.adopt(field) or (field.call is None and (is_readable(field) or tokens(field))))

    for turn in read_turns(dialect, [entry]):
        kept = list(filter(stays, turn.fields))
        if len(kept) < len(turn.fields):
            return [Raw(bytes(each)) for each in dialect.write_turn([Raw(encode(entry))], turn, kept)]
    return [entry]
