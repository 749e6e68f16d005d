"""Notice the turns that go upstream without their state, and report that once for a conversation.

A turn with no record may never have had state: apps write example answers, greetings and prefills themselves. So this
process remembers of each reply whether it had state, and for which tenant. That also tells a changed API key from other
causes. A *mark* names a turn for this purpose.
"""

from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_digest

from ..dialects.turns import Turn
from ..events import EventKind
from ..ledger.explain import Clues, explain_losses
from ..ledger.plan import Plan
from ..ledger.restore import Restorer
from ..ledger.steps import long_ids, reply_digest
from .context import RequestContext

_ENTRY_BYTES = 400
_NEWEST_TURNS = 4


class _Seen(NamedTuple):
    tenant: str
    had_state: bool


_STOCK_PHRASE = _Seen("", had_state=False)
"""Several tenants were told the same, so nothing is known about one of them."""


def _mark(turn: Turn, ids: Sequence[str], before: bytes) -> bytes:
    if not turn.calls:
        return turn.text
    return xxh3_64_digest(ids[0].encode() if ids else before + reply_digest(turn))


def note_reply(context: RequestContext, before: bytes, turn: Turn) -> None:
    cache, key = context.worker.cache, (_Seen, _mark(turn, long_ids(turn), before))
    seen, earlier = _Seen(context.source.tenant, bool(turn.fields)), cache.get(key)
    cache.put(key, _STOCK_PHRASE if earlier and earlier.tenant != seen.tenant else seen, _ENTRY_BYTES)


def is_repeat(context: RequestContext, what: object) -> bool:
    """Whether this process has reported the same before. From now on it has."""
    is_known = context.worker.cache.get((is_repeat, what))
    context.worker.cache.put((is_repeat, what), True, _ENTRY_BYTES)
    return bool(is_known)


class Losses:
    """Those of one plan."""

    def __init__(self, context: RequestContext, restorer: Restorer, plan: Plan, *, vendor_has_state: bool) -> None:
        self._context, self._restorer, self._plan, self._cache = context, restorer, plan, context.worker.cache
        self._vendor_has_state = vendor_has_state
        self.positions: list[int] = []
        if vendor_has_state or self._has_a_sign_of_state():
            self.positions = [position for position in plan.without_state() if self._had_state(position)]

    def _has_a_sign_of_state(self) -> bool:
        """A quick test, since every turn of a vendor that issues none is without it."""
        if not self._plan.outcomes.keys().isdisjoint((EventKind.WITHHELD, EventKind.REMOVED, EventKind.AMBIGUOUS)):
            return True
        newest = range(len(self._plan.decisions))[-_NEWEST_TURNS:]
        return any(seen.had_state for seen in map(self._seen, newest) if seen)

    def _had_state(self, position: int) -> bool:
        match, step = self._plan.decisions[position].match, self._restorer.history.turns[position]
        if match.record or match.is_tie:
            return True
        if seen := self._seen(position):
            return seen.had_state
        # Apps seldom make up a call. A text counts only in a tenant's first request: its key may just have changed.
        is_answer = step.user_words is not None and self._restorer.history.steps[position].user_words is not None
        return self._vendor_has_state and (bool(step.turn.calls) or (is_answer and not self._context.records.has_any()))

    def _mark(self, position: int) -> bytes:
        history = self._restorer.history
        return _mark(history.turns[position].turn, self._restorer.conversation.ids[position], history.inputs[position])

    def _seen(self, position: int) -> _Seen | None:
        seen: _Seen | None = self._cache.get((_Seen, self._mark(position)))
        return None if seen is _STOCK_PHRASE else seen

    def explain(self) -> str:
        context, records, decisions = self._context, self._context.records, self._plan.decisions
        without_record = [position for position in self.positions if not decisions[position].match.record]
        recorded_for = {position: seen.tenant for position in without_record if (seen := self._seen(position))}
        clues = Clues(
            store_failed=records.has_missed_a_read or context.worker.repository.store.is_failing,
            record_is_damaged=records.has_met_damage,
            tenant_has_records=records.has_any(),
            tenant=context.source.tenant,
            recorded_for=recorded_for,
            other_tenant=next((each for each in recorded_for.values() if each != context.source.tenant), ""),
        )
        return explain_losses(self._restorer, decisions, self.positions, clues)

    def take_as_reported(self) -> tuple[bool, bytes]:
        """Whether they are news, and a mark for the next record. That tells other workers that they are not."""
        turns, last = self._restorer.history.turns, self._plan.decisions[-1].match.record
        # The loss of a text must not hide a later one in the tool loop.
        telling = [position for position in self.positions if turns[position].turn.calls] or self.positions
        newest, *older = map(self._mark, reversed(telling))
        is_known = is_repeat(self._context, newest) or any(self._cache.get((is_repeat, mark)) for mark in older)
        return not (is_known or (last and last.reported_loss in (newest, *older))), newest
