"""Decide, turn by turn, what a request should hold."""

import time
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from ..dialects.ids import Strength
from ..dialects.turns import Field, Turn
from ..events import EventKind
from ..wire.values import Json, encode
from .carry import Carrier
from .history import History, Placed
from .identity import Origin
from .matching import NO_MATCH, Candidates, choose
from .records import Kind, Record
from .rules import chain_marks, issued_for, merge, without_signed
from .visit import Visit

_NO_MARKS: frozenset[int] = frozenset()
_ADDS = attrgetter("adds")


class Step(Struct, gc=False):
    """What to do with one turn. It is kept with the turn, and used again while nothing that it rests on changes."""

    fields: Sequence[Field]
    outcome: EventKind | None
    patch: Sequence[Json] | None = None
    size: int = 0
    context: object = None
    until: float = 0
    system: bytes | None = None
    """The system prompt that it rests on, if any."""
    recorded: Sequence[Field] = ()
    unremedied: Sequence[Field] = ()
    stamp: int = 0
    parent: int = 0
    after_remedy: bool = False
    thinking_off: bool = False
    other_origin: Origin | None = None
    keeps: frozenset[int] = _NO_MARKS
    """Marks of the thinking blocks that the turn came with, and that stay."""
    adds: frozenset[int] = _NO_MARKS
    without_chain: "Step | None" = None


def subject_of(fields: Sequence[Field]) -> bytes:
    return xxh3_128_digest(encode([(field.slot, field.value) for field in fields]))


class Planner:
    """`kind` is ISSUED at edge 2 and SHOWN at edge 1."""

    def __init__(self, visit: Visit, history: History, origin: Origin, kind: Kind) -> None:
        self._visit, self._history, self._origin, self._kind = visit, history, origin, kind
        client = visit.client
        self._echoing = client if kind is Kind.ISSUED and client and client.has_fields else None
        self._context = (origin, self._echoing is not None)

    async def plan(self, *, blocking: bool) -> list[Step]:
        history, side, context = self._history, self._kind, self._context
        turns, system, now = history.turns, history.system, time.monotonic()
        steps: list[Step] = [placed.steps[side] for placed in turns]
        last = len(steps) - 1
        stale = [
            at
            for at, step in enumerate(steps)
            if step is None or step.until < now or step.context != context or (step.system or system) != system
        ]
        if last not in stale[-1:]:  # a retry may have given it a newer record
            stale.append(last)
        await self._decide_all(steps, stale, afresh=False, blocking=blocking)
        if not _agree(steps, stale):
            await self._decide_all(steps, range(len(steps)), afresh=True, blocking=blocking)
        other = Kind.SHOWN if side is Kind.ISSUED else Kind.ISSUED
        history.keep(sum([s.size for s in steps]) + sum([s.size for p in turns if (s := p.steps[other])]))
        return self._without_gaps(steps) if any(map(_ADDS, steps)) else steps

    async def _decide_all(self, steps: list[Step], which: Sequence[int], *, afresh: bool, blocking: bool) -> None:
        turns = [self._history.turns[at] for at in which]
        found = await self._visit.look_up(self._history, turns, afresh=afresh, blocking=blocking)
        for at, placed, (rows, until) in zip(which, turns, found, strict=True):
            steps[at] = placed.steps[self._kind] = self._decide(placed, rows, until)

    def _is_own(self, record: Record) -> bool:
        origin = record.origin
        return origin == self._origin or self._visit.ledger.origins.current_name(origin) == self._origin

    def _decide(self, placed: Placed, rows: Candidates, until: float) -> Step:
        turn, dialect, is_upstream = placed.turn, self._history.dialect, self._kind is Kind.ISSUED
        step = Step(turn.fields, EventKind.NOT_FOUND if is_upstream else None, context=self._context, until=until)
        kinds = {record.kind for _, records in rows for record in records}
        setting = self._history.setting_of(placed)
        match = choose(rows, self._kind, turn, setting, self._is_own) if self._kind in kinds else NO_MATCH
        if rows and rows[0][0] is not Strength.UNIQUE:
            step.system = self._history.system
        if record := match.record:
            self._follow(step, placed, record, certain=match.strength is not Strength.POSITIONAL)
        elif match.tie:
            step.outcome = EventKind.AMBIGUOUS
        if not record and self._echoing and self._echoing is not self._history:
            fields, outcome = merge(turn.fields, self._carrier.fields_for(turn), certain=False)
            if outcome is not EventKind.INTACT:
                step.fields, step.outcome, step.until = fields, EventKind.CARRIED, 0
        if not is_upstream and turn.fields and Kind.ADDED in kinds:
            added = choose(rows, Kind.ADDED, turn, setting, lambda _: True).record
            slots = {field.slot for field in issued_for(turn, added, dialect)} if added else ()
            step.fields = [field for field in step.fields if field.slot not in slots]
        step.unremedied = step.fields
        if Kind.REMEDY in kinds:
            subject = subject_of(step.fields)
            remedies = [record for _, records in rows for record in records if record.subject == subject]
            if remedy := next(filter(self._is_own, remedies), None):
                step.fields, step.outcome = issued_for(turn, remedy, dialect), EventKind.RECOVERED
                step.thinking_off = remedy.thinking_off
        return self.write(placed, step)

    def _follow(self, step: Step, placed: Placed, record: Record, *, certain: bool) -> None:
        turn, origin = placed.turn, self._origin
        if self._is_own(record):
            leads = self._leads(turn, record)
            step.recorded = issued_for(turn, record, self._history.dialect, leads=leads)
            step.fields, outcome = merge(turn.fields, step.recorded, certain=certain)
            step.outcome = outcome if step.recorded else None
            if leads:
                step.stamp, step.parent, step.after_remedy = record.stamp, record.parent, record.after_remedy
            return
        step.outcome, step.other_origin = EventKind.WITHHELD if record.fields else None, record.origin
        host = self._visit.ledger.origins.current_name(record.origin).host
        if self._kind is Kind.ISSUED and host != origin.host and record.origin.family != origin.family:
            step.fields = without_signed(turn.fields, record)
            if len(step.fields) < len(turn.fields):
                step.outcome = EventKind.REMOVED

    def _leads(self, turn: Turn, record: Record) -> bool:
        """If a reply's calls were split over several turns, the first one gets what belonged to them all."""
        if len(turn.calls) >= len(record.calls):
            return True
        first = next((call.id for call in record.calls if call.id in self._call_ids), None)
        return any(call.id == first for call in turn.calls)

    @cached_property
    def _call_ids(self) -> set[str]:
        return {call.id for placed in self._history.turns for call in placed.turn.calls}

    @cached_property
    def _carrier(self) -> Carrier:
        return Carrier(self._echoing.turns if self._echoing else (), self._history.turns, self._history.dialect)

    def write(self, placed: Placed, step: Step) -> Step:
        """Fill in the bytes that give the turn `step.fields`."""
        turn, history = placed.turn, self._history
        step.patch = step.without_chain = None
        if tuple(step.fields) != turn.fields:
            entries = history.entries_of(placed)
            patch = history.dialect.write_turn(entries, turn, step.fields)
            if patch is not entries:
                step.patch = [bytes(entry) for entry in patch]  # a view would keep the whole request alive
            elif step.outcome in (EventKind.RESTORED, EventKind.REPLACED):
                step.fields, step.outcome = turn.fields, EventKind.WITHHELD
        step.size = 2 * sum(map(len, step.patch or ())) + (
            len(encode(step.recorded)) if step.recorded and not step.patch else 0
        )
        if any(field.chained for field in step.fields):
            had = {field.slot for field in turn.fields}
            step.keeps = chain_marks(field for field in step.fields if field in turn.fields)
            step.adds = chain_marks(field for field in step.fields if field.slot not in had)
        if step.outcome is EventKind.RECOVERED:
            step.adds = _NO_MARKS
        return step

    def _without_gaps(self, steps: list[Step]) -> list[Step]:
        """Claude lets a request leave out its oldest thinking blocks, or its newest, but none in between."""
        ours = self._visit.our_blocks
        first = previous = 0
        for at, step in enumerate(steps):
            if step.keeps and not step.keeps <= ours:  # the others were left out on purpose
                first = len(steps)
                break
            if step.stamp:
                if previous and step.parent != previous and step.outcome is not EventKind.RECOVERED:
                    first = at
                previous = step.stamp
        for at, step in enumerate(steps[:first]):
            if step.adds:
                if step.without_chain is None:
                    placed = self._history.turns[at]
                    fields = [field for field in step.fields if not field.chained or field in placed.turn.fields]
                    bare = replace(step, fields=fields, outcome=EventKind.WITHHELD, adds=_NO_MARKS)
                    step.without_chain = self.write(placed, bare)
                steps[at] = step.without_chain
        return steps


def _agree(steps: Sequence[Step], fresh: Sequence[int]) -> bool:
    """Whether the workers that recorded these turns knew no more about the earlier ones than our cache does."""
    return not any(
        at and steps[at].stamp and (steps[at].after_remedy or steps[at].parent != last_stamp(steps, at)) for at in fresh
    )


def last_stamp(steps: Sequence[Step], before: int) -> int:
    for at in range(before - 1, -1, -1):
        if steps[at].stamp:
            return steps[at].stamp
    return 0
