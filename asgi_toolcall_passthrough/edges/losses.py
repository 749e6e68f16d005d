"""Notice the turns that go upstream without their state, and report that once for a conversation.

A turn with no record may never have had state: apps write example answers, greetings and prefills themselves. So this
process remembers of each reply whether it had state, and for which tenant. That also tells a changed API key from other
causes. A *mark* names a turn for this purpose.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from xxhash import xxh3_64_digest

from ..dialects.turns import Turn
from ..events import EventKind
from ..ledger.explain import Clues, explain_losses, reason_for_loss
from ..ledger.history import History
from ..ledger.plan import Plan
from ..ledger.restore import Restorer
from ..ledger.steps import long_ids, reply_digest
from .context import RequestContext

_ENTRY_BYTES = 400
_NEWEST_TURNS = 4


class _Seen(NamedTuple):
    tenant: str
    had_state: bool
    asked: int = 0
    """A hash of the user's words right before it."""
    reported_reason: int = 0
    """A hash of the reason why its request went without state, if it did."""


_STOCK_PHRASE = _Seen("", had_state=False)
"""Several tenants were told the same, so nothing is known about one of them."""


def _mark(turn: Turn, ids: Sequence[str], before: bytes) -> bytes:
    if not turn.calls:
        return turn.text
    return xxh3_64_digest(ids[0].encode() if ids else before + reply_digest(turn))


def note_reply(context: RequestContext, request: History, turn: Turn, reported_reason: int) -> None:
    cache, key = context.worker.cache, (_Seen, _mark(turn, long_ids(turn), request.inputs[-1]))
    seen = _Seen(context.source.tenant, bool(turn.fields), hash(request.steps[-1].user_words), reported_reason)
    earlier = cache.get(key)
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
        self._seen_at: dict[int, _Seen | None] = {}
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
        if position not in self._seen_at:
            self._seen_at[position] = self._look_up_seen(position)
        return self._seen_at[position]

    def _look_up_seen(self, position: int) -> _Seen | None:
        seen: _Seen | None = self._cache.get((_Seen, self._mark(position)))
        if seen is None or seen is _STOCK_PHRASE:
            return None
        # An app may write the very greeting that a model has given to someone else.
        return seen if seen.tenant == self._context.source.tenant or self._is_same_turn(seen, position) else None

    def _is_same_turn(self, seen: _Seen, position: int) -> bool:
        history = self._restorer.history
        return bool(history.turns[position].turn.calls) or seen.asked == hash(history.steps[position].user_words)

    @cached_property
    def _clues(self) -> Clues:
        context, records, decisions = self._context, self._context.records, self._plan.decisions
        without_record = [position for position in self.positions if not decisions[position].match.record]
        recorded_for = {position: seen.tenant for position in without_record if (seen := self._seen(position))}
        return Clues(
            missed_a_read=records.has_missed_a_read,
            store_is_failing=context.worker.repository.store.is_failing,
            record_is_damaged=records.has_met_damage,
            tenant_has_records=records.has_any() or any(each.match.record for each in decisions),
            tenant=context.source.tenant,
            recorded_for=recorded_for,
            other_tenant=next((each for each in recorded_for.values() if each != context.source.tenant), ""),
        )

    def explain(self) -> str:
        return explain_losses(self._restorer, self._plan.decisions, self.positions, self._clues)

    # Warning once

    @cached_property
    def _telling(self) -> list[int]:
        """The newest first. The loss of a text must not hide a later one in the tool loop."""
        turns = self._restorer.history.turns
        return ([position for position in self.positions if turns[position].turn.calls] or self.positions)[::-1]

    @cached_property
    def reason(self) -> int:
        """A hash of it."""
        position = self._telling[0]
        return hash(reason_for_loss(self._restorer, position, self._plan.decisions[position], self._clues))

    def goes_on(self) -> bool:
        """Whether a recent request of this conversation had losses for the same reason, as under a sliding window."""
        for position in range(len(self._plan.decisions))[-_NEWEST_TURNS:]:
            seen = self._seen(position)
            if seen and seen.reported_reason == self.reason and self._is_same_turn(seen, position):
                return True
        return False

    def take_as_reported(self) -> tuple[bool, bytes]:
        """Whether they are news, and a name for the next record. That tells other workers that they are not."""
        decisions, (newest, *others) = self._plan.decisions, self._telling
        # A turn of which nothing is known may be an example, which stands in every conversation.
        older = [
            self._name(position) for position in others if decisions[position].match.record or self._seen(position)
        ]
        name, last = self._name(newest), decisions[-1].match.record
        is_known = is_repeat(self._context, name) or any(self._cache.get((is_repeat, each)) for each in older)
        return not (is_known or self.goes_on() or (last and last.reported_loss in (name, *older))), name

    def _name(self, position: int) -> bytes:
        """For a turn's loss. One to a side call or a past outage must not hide a later one of the same turn."""
        step, has_record = self._restorer.history.turns[position], bool(self._plan.decisions[position].match.record)
        cause = b"withheld" if has_record else b"outage" if self._context.records.has_missed_a_read else b"no record"
        # Many conversations have a "Done.", but each goes on in its own words.
        return xxh3_64_digest(self._mark(position) + cause + (b"" if step.turn.calls else step.user_words or b""))
