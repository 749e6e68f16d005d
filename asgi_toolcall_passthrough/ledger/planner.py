"""Decide, turn by turn, what a request should hold."""

import time
from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from ..dialects.ids import Strength
from ..dialects.turns import Turn
from ..events import EventKind
from ..wire.values import encode
from .carry import Carrier
from .history import History
from .identity import Origin, exact_key
from .matching import NO_MATCH, Candidates, choose
from .plan import NO_MARKS, Plan, Step, subject_of
from .records import Kind, Record
from .rules import chain_marks, issued_for, merge, without_signed
from .scan import Placed
from .visit import Visit

_ONLY_UPSTREAM = frozenset({Kind.ISSUED, Kind.ROUNDS})


class Planner:
    """`kind` is ISSUED at edge 2 and SHOWN at edge 1."""

    def __init__(self, visit: Visit, history: History, origin: Origin, kind: Kind) -> None:
        self._visit, self._history, self._origin, self._kind = visit, history, origin, kind
        client = visit.client
        self._echoing = client if kind is Kind.ISSUED and client and client.has_fields else None
        self._context = (origin, self._echoing is not None)

    async def plan(self, *, blocking: bool) -> Plan:
        history, now = self._history, time.monotonic()
        turns, system = history.turns, history.system
        kept = history.plans.get(self._kind)
        if kept is None or kept.context != self._context:
            kept = Plan()
        # The last turn is always decided anew: a retry may have given it a newer record.
        steps: list[Step | None] = [None] * (len(turns) - len(kept.steps))
        if steps and kept.until >= now:
            start = kept
        else:
            usable = [s if s.until >= now and s.system in (None, system) else None for s in kept.steps]
            start, steps = Plan(), [*(usable + steps)[:-1], None]
        # Decisions made under another system prompt hold if the new turn's record follows them, and none of their
        # turns has a record under this prompt. Otherwise they are those of another conversation with the same words.
        rivals = [] if start.system in (None, system) else self._keys_under_this_prompt(start)
        plan = start.copy()
        plan.system = start.system and system
        plan, agrees = await self._extend(plan, steps, also=rivals, blocking=blocking)
        if rivals and (any(map(self._visit.has_records, rivals)) or not plan.steps[len(start.steps)].stamp):
            agrees = False
        if not agrees:
            plan, _ = await self._extend(Plan(), [None] * len(turns), afresh=True, blocking=blocking)
        return self._without_gaps(plan) if plan.adds_thinking else plan

    def _keys_under_this_prompt(self, plan: Plan) -> list[bytes]:
        history, tenant = self._history, self._visit.tenant
        pairs = zip(history.turns, plan.steps, strict=False)
        return [exact_key(tenant, placed.turn, history.setting_of(placed)) for placed, step in pairs if step.system]

    async def _extend(
        self, plan: Plan, steps: list[Step | None], *, also: Sequence[bytes] = (), afresh: bool = False, blocking: bool
    ) -> tuple[Plan, bool]:
        """Add the remaining turns, deciding those that have no step.

        Also tells whether the workers that recorded them knew no more about the earlier turns than our cache does.
        """
        history, agrees = self._history, True
        turns = history.turns[len(plan.steps) :]
        undecided = [placed for placed, step in zip(turns, steps, strict=True) if step is None]
        found = iter(
            await self._visit.look_up(history, undecided, self._kind, also=also, afresh=afresh, blocking=blocking)
        )
        plan.context, settled = self._context, None
        for placed, step in zip(turns, steps, strict=True):
            if len(plan.steps) == history.settled:
                settled = plan.copy()
            if step is None:
                step = self._decide(placed, *next(found))
                if step.stamp and plan.steps and (step.after_remedy or step.parent != plan.stamp):
                    agrees = False
            plan.add(placed, step)
        history.plans[self._kind] = settled or plan
        return plan, agrees

    def _is_own(self, record: Record) -> bool:
        origin = record.origin
        return origin == self._origin or self._visit.ledger.origins.current_name(origin) == self._origin

    def _decide(self, placed: Placed, rows: Candidates, until: float) -> Step:
        turn, dialect, is_upstream = placed.turn, self._history.dialect, self._kind is Kind.ISSUED
        step = Step(turn.fields, EventKind.NOT_FOUND if is_upstream else None, until)
        kinds = {record.kind for _, records in rows for record in records}
        if not is_upstream and kinds <= _ONLY_UPSTREAM:
            step.unremedied = turn.fields
            return self.write(placed, step) if turn.fields else step
        setting = self._history.setting_of(placed)
        match = choose(rows, self._kind, turn, setting, self._is_own) if self._kind in kinds else NO_MATCH
        if rows and (match.strength if is_upstream else rows[0][0]) is not Strength.UNIQUE:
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
                step.patch = b",".join(patch)
            elif step.outcome in (EventKind.RESTORED, EventKind.REPLACED):
                step.fields, step.outcome = turn.fields, EventKind.WITHHELD
        step.size = 2 * len(step.patch) if step.patch else len(encode(step.recorded))
        if any(field.chained for field in step.fields):
            had = {field.slot for field in turn.fields}
            step.keeps = chain_marks(field for field in step.fields if field in turn.fields)
            step.adds = chain_marks(field for field in step.fields if field.slot not in had)
        if step.outcome is EventKind.RECOVERED:
            step.adds = NO_MARKS
        return step

    def _without_gaps(self, plan: Plan) -> Plan:
        """Claude lets a request leave out its oldest thinking blocks, or its newest, but none in between."""
        ours, turns = self._visit.our_blocks, self._history.turns
        is_on_purpose = not all(marks <= ours for marks in plan.keeps)
        first = len(turns) if is_on_purpose else plan.unbroken_from
        if not first:
            return plan
        earlier = map(self._without_chain, turns, plan.steps[:first])
        return Plan.of(turns, [*earlier, *plan.steps[first:]])

    def _without_chain(self, placed: Placed, step: Step) -> Step:
        if step.adds and step.without_chain is None:
            fields = [field for field in step.fields if not field.chained or field in placed.turn.fields]
            step.without_chain = self.write(
                placed, replace(step, fields=fields, outcome=EventKind.WITHHELD, adds=NO_MARKS)
            )
        return step.without_chain or step
