"""Which of the last request's decisions still hold.

One that a later record could alter is *open*, and is made again on each request, unless the model has left the tenant
no record at all. One that rests on the turn's id alone holds wherever the turn stands. One that rests on the turns
right before and after it holds while they stay. Any other holds while all before it is unchanged.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import cast

from msgspec import Struct

from ...dialects.ids import tag_in
from ...wire.values import encode
from ..decision import Decision
from ..history import History
from ..matching import Evidence, Match, no_match
from ..plan import Decide, Plan
from ..restore import Restorer
from ..steps import Step

_DECISION_BYTES = 900


class _Kept(Struct, frozen=True, gc=False):
    decision: Decision
    ids: tuple[str, ...]
    """The same bytes can stand for a turn that the client knows by other ids."""
    prompt: bytes
    input: bytes
    """With `prompt`, what came before the turn when it was decided."""
    is_open: bool
    can_move: bool
    anchor: Step | None
    """The step before it, if the decision rests on its two neighbours alone."""
    weight: int


class KeptPlan(Struct, frozen=True, eq=False):
    by_step: dict[Step, _Kept]
    expects_records: bool
    """There has been reason to think that its open turns can have records."""
    weight: int
    begun_at: float
    """When all of its turns were looked up, by the monotonic clock."""


async def plan_from(
    old: KeptPlan, restorer: Restorer, decide: Decide, has_records: Callable[[], bool]
) -> tuple[Plan, KeptPlan]:
    history = restorer.history
    pairs = zip(map(old.by_step.get, history.turns), restorer.conversation.ids, strict=True)
    kept = [each if each and each.ids == ids else None for each, ids in pairs]
    # Without this test, a vendor that issues no state would have all of its turns looked up on every request.
    expected_records = old.expects_records or has_records() or _has_echoes(restorer)

    # Decide the turns that are new or in doubt.
    positions = _to_decide(kept, history, rechecks=expected_records)
    is_retry = kept[-1] is not None
    fresh = dict(zip(positions, await decide(positions, partial(_kept_match, kept), not is_retry), strict=True))

    # What that has shown can put the other turns in doubt.
    expects_records = expected_records or has_records() or any(each.match.record for each in fresh.values())
    if len(fresh) < len(kept):
        has_first_records = expects_records and not expected_records
        is_overturned = any(_overturns(decision, kept[position]) for position, decision in fresh.items())
        if has_first_records or is_overturned or (expected_records and _may_be_anothers(kept, history, fresh.values())):
            fresh = dict(enumerate(await decide(range(len(kept)), no_match, False)))

    for position, decision in fresh.items():
        kept[position] = _keep(restorer, position, decision)
    whole = cast(list[_Kept], kept)
    by_step, weight = dict(zip(history.turns, whole, strict=True)), sum([each.weight for each in whole])
    return Plan([each.decision for each in whole]), KeptPlan(by_step, expects_records, weight, old.begun_at)


def _has_echoes(restorer: Restorer) -> bool:
    return restorer.is_upstream and (restorer.may_carry or restorer.may_take_back or restorer.history.has_fields)


def _kept_match(kept: Sequence[_Kept | None], position: int) -> Match:
    each = kept[position] if position < len(kept) else None
    return each.decision.match if each else Match()


def _to_decide(kept: Sequence[_Kept | None], history: History, *, rechecks: bool) -> list[int]:
    unsure = [position for position, each in enumerate(kept) if each is None or (rechecks and not each.can_move)]
    # If the last turn is known, this is a retry, and the first try may have left it another record.
    positions = {len(kept) - 1, *(position for position in unsure if kept[position] is None)}
    first_unknown = min(positions)
    for position in unsure:
        if (each := kept[position]) and _is_in_doubt(each, position, kept, history, first_unknown):
            positions.add(position)
    return sorted(positions)


def _is_in_doubt(
    turn: _Kept, position: int, kept: Sequence[_Kept | None], history: History, first_unknown: int
) -> bool:
    if turn.anchor is history.steps[position] and position + 1 < len(kept):
        return not (kept[position - 1] and kept[position + 1])
    # The record of a new turn may name another twin for the turn before it.
    return turn.is_open or position >= first_unknown - 1 or _has_moved(turn, history, position)


def _has_moved(kept: _Kept, history: History, position: int) -> bool:
    return kept.input != history.inputs[position] or kept.prompt != history.opening.undated


def _overturns(new: Decision, kept: _Kept | None) -> bool:
    """Whether the decisions for other turns may be wrong now."""
    if kept is None:
        return new.follows_remedy
    old = kept.decision
    is_same_record = (new.stamp, new.match.vouches_for_id) == (old.stamp, old.match.vouches_for_id)
    is_same_deed = (new.outcome, new.edits, new.thinking_off) == (old.outcome, old.edits, old.thinking_off)
    return not (is_same_record and is_same_deed)


def _may_be_anothers(kept: Sequence[_Kept | None], history: History, fresh: Iterable[Decision]) -> bool:
    """An upstream that makes its long ids from the call can give two conversations the very same step.

    So before a decision moves, the record of a turn that was just looked up must name one of the kept records.
    """
    parents = {each.match.record.parent for each in fresh if each.match.record}
    records = (each.decision.match.record for each in reversed(kept) if each)
    if any(record and record.turn_stamp in parents for record in records):
        return False
    return any(
        each and each.can_move and _has_moved(each, history, position) and not tag_in(each.ids[0])
        for position, each in enumerate(kept)
    )


def _keep(restorer: Restorer, position: int, decision: Decision) -> _Kept:
    match = decision.match
    # What is taken back depends on the client's request, which is not among the bytes of the step.
    may_take_back = restorer.may_take_back and (not decision.stamp or decision.reverts > 0)
    is_open = not match.is_final or may_take_back or decision.depends_on_request
    is_settled = not (is_open or decision.depends_on_history)
    history, ids = restorer.history, restorer.conversation.ids
    # It is final because the next turn's record names it.
    is_anchored = is_settled and match.evidence is Evidence.ANCHOR and not match.has_twins and ids[position - 1]
    anchor = history.steps[position] if is_anchored else None
    weight = _DECISION_BYTES + sum([100 + len(text) for _, _, text in decision.edits])
    weight += len(encode(match.record.fields)) if match.record else 0
    can_move, prompt = is_settled and match.is_by_id_alone, history.opening.undated
    return _Kept(decision, ids[position], prompt, history.inputs[position], is_open, can_move, anchor, weight)
