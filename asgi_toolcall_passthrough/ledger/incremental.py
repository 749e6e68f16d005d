"""Speed. A request is mostly the one before it plus a step, so pay only for the step.

Two things are kept, for the entries that the next request is likely to repeat: the state of the `HistoryReader`, with
a hash of the bytes that it covered, and the `Plan` for those turns.

What this module may not change: the bytes that are sent. They must be those that `Planner` gives, which
`tests/test_workers.py` checks. So nothing in the cache is changed once it is there, and a decision that a later
record could alter is made again on each request, unless the model has left the tenant no record at all.
"""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Raw, Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from ..dialects.base import Dialect, Role
from ..wire.document import Document, Span
from ..wire.values import encode
from .cache import Cache
from .decision import Decision
from .history import History, HistoryReader, Opening, read_entry, read_opening, seed_for, start_reading
from .matching import Evidence
from .plan import Decide, Plan, Planner
from .restore import Restorer

_TURN_BYTES = 2600
"""About what a turn weighs in memory, with what is decided for it and without its fields."""
_MARKED_ENTRIES = 12
"""Clients move their cache markers among this many last entries."""
_BRANCHES = 4
"""How many histories that begin alike are kept apart."""
_PLANS = 5
"""How many plans a checkpoint has: one for edge 1, and one for each origin that a router has chosen."""
_SMALLEST_POWER = 7


class _KeptPlan(Struct, frozen=True, eq=False):
    plan: Plan
    ids: list[tuple[str, ...]]
    prompt: bytes
    open: list[int]
    """The turns whose decision can still change, such as those with no record."""
    contextual: list[int]
    """The turns for which another system prompt can change the decision: all but this origin's, by their own ids."""
    size: int
    may_change: bool = False
    """There was reason to think that its open turns can have records."""


class _Checkpoint(Struct, frozen=True, eq=False):
    """A reader that has taken the first entries of a history."""

    reader: HistoryReader
    lead_in: int
    """How many of their bytes come before the first `user_entry_bytes`."""
    length: int
    digest: bytes
    continues: str
    plans: Mapping[object, _KeptPlan]

    @property
    def size(self) -> int:
        plans = sum([kept.size for kept in self.plans.values()])
        return _TURN_BYTES * (1 + len(self.reader.turns)) + self.reader.echoed_bytes + plans


class _Bytes:
    """A body, as the cache sees it.

    A checkpoint's key is a hash of the bytes from the first user entry on, which is after a system prompt that may
    change. It takes as many as the largest power of two that the checkpoint covers, so a request has few keys to try.
    """

    def __init__(self, dialect: Dialect, document: Document, tenant: bytes) -> None:
        text = document.text
        self._text, self._owner, self.seed = memoryview(text), (tenant, dialect.name), seed_for(tenant)
        self.user_start = max(
            0, text.find(dialect.user_entry_bytes, max(0, text.find(b'"%s"' % dialect.history_key.encode())))
        )

    def powers(self) -> range:
        return range((len(self._text) - self.user_start).bit_length() - 1, _SMALLEST_POWER - 1, -1)

    def key(self, power: int) -> object:
        return self._owner, xxh3_64_intdigest(self._text[self.user_start : self.user_start + (1 << power)])

    def digest(self, start: int, length: int) -> bytes:
        return xxh3_128_digest(self._text[start : start + length], self.seed)


class _ResumableHistory(History):
    """Also holds, for one request, its place in the cache."""

    checkpoint: _Checkpoint | None = None
    key: object = None
    replaces: tuple[object, _Checkpoint] | None = None
    """The key and the checkpoint that the cache has for this conversation now."""


class IncrementalPlanner(Planner):
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def read(self, dialect: Dialect, document: Document, tenant: bytes) -> History:
        body = _Bytes(dialect, document, tenant)
        for power in body.powers():
            key = body.key(power)
            for checkpoint in self._cache.get(key) or ():
                if history := _resume(dialect, document, body, checkpoint):
                    history.replaces = key, checkpoint
                    return history
        opening, reader, spans = start_reading(dialect, document, body.seed)
        return _finish(dialect, document, body, opening, reader, document.entries[opening.entry_count :], spans, None)

    async def plan(self, restorer: Restorer, decide: Decide, has_records: Callable[[], bool]) -> Plan:
        history = restorer.history
        assert isinstance(history, _ResumableHistory)
        count, kept = len(history.turns), _kept_plan(history, restorer)
        done = len(kept.plan.decisions)

        def may_have_changed() -> bool:
            # Without this test, a vendor that issues no state would have all of its turns looked up on every request.
            is_echoed = restorer.is_upstream and (history.has_fields or restorer.may_carry or restorer.may_take_back)
            return kept.may_change or bool(kept.plan.last_stamp) or is_echoed or has_records()

        is_checked = may_have_changed()
        again = _turns_to_check(kept, history) if is_checked else []
        is_retry = 0 < done == count
        if is_retry and done - 1 not in again:  # the first try may have left the last turn another record
            again.append(done - 1)
        decisions = await decide([*again, *range(done, count)], kept.plan.matches, not is_retry)
        checked, new = decisions[: len(again)], decisions[len(again) :]

        is_stale = (
            not all(map(_are_alike, checked, [kept.plan.decisions[position] for position in again]))
            or (kept.open and not is_checked and may_have_changed())
            or any(each.follows_remedy for each in new)
        )
        if is_stale:
            kept, new = _empty_plan(restorer), await decide(range(count), (), False)
        elif is_checked:
            still_open = [position for position, each in zip(again, checked, strict=True) if _is_open(each, restorer)]
            kept = replace(kept, open=still_open, prompt=history.opening.undated)
        if history.checkpoint is None:
            return kept.plan.extended(restorer, new)
        shared = len(history.checkpoint.reader.turns) - len(kept.plan.decisions)
        kept = _extended(kept, restorer, new[:shared], may_change=may_have_changed())
        others = _other_plans(history.checkpoint, restorer)
        self._keep(history, history.checkpoint, dict([*others[1 - _PLANS :], (_plan_key(restorer), kept)]))
        return kept.plan.extended(restorer, new[shared:]) if new[shared:] else kept.plan

    def forget_plan(self, restorer: Restorer) -> None:
        history = restorer.history
        if isinstance(history, _ResumableHistory) and history.checkpoint:
            self._keep(history, history.checkpoint, dict(_other_plans(history.checkpoint, restorer)))

    def _keep(self, history: _ResumableHistory, checkpoint: _Checkpoint, plans: Mapping[object, _KeptPlan]) -> None:
        new = history.checkpoint = replace(checkpoint, plans=plans)
        old_key, old = history.replaces or (history.key, None)
        if old_key != history.key:
            self._put(old_key, [each for each in self._cache.get(old_key) or () if each is not old])
        others = [each for each in self._cache.get(history.key) or () if each is not old and each.digest != new.digest]
        self._put(history.key, [new, *others[: _BRANCHES - 1]])
        history.replaces = history.key, new

    def _put(self, key: object, branches: list[_Checkpoint]) -> None:
        if branches:
            self._cache.put(key, branches, sum([each.size for each in branches]))
        else:
            self._cache.discard(key)


def _resume(dialect: Dialect, document: Document, body: _Bytes, checkpoint: _Checkpoint) -> _ResumableHistory | None:
    """Read only around the checkpoint's bytes. None if this request does not start with them."""
    start = body.user_start - checkpoint.lead_in
    if start < 0 or body.digest(start, checkpoint.length) != checkpoint.digest:
        return None
    before, after = document.around(start, start + checkpoint.length) or (None, [])
    if before is None or str(document.view.continues) != checkpoint.continues:
        return None
    opening = read_opening(dialect, document, before, body.seed)
    if opening.entry_count < len(before):
        return None
    document.base, document.base_offset = opening.entry_count, start
    spans = document.spans_after(start + checkpoint.length, after, start)
    return _finish(dialect, document, body, opening, checkpoint.reader.copy(), after, spans, checkpoint)


def _finish(
    dialect: Dialect,
    document: Document,
    body: _Bytes,
    opening: Opening,
    reader: HistoryReader,
    raws: Sequence[Raw],
    spans: Sequence[Span],
    checkpoint: _Checkpoint | None,
) -> _ResumableHistory:
    """Read to the end, and make a checkpoint at the furthest entry that the next request is likely to share."""
    entries = [read_entry(dialect, raw) for raw in raws]
    last = range(max(0, len(raws) - _MARKED_ENTRIES), len(raws))
    shared = next((at for at in last if dialect.cache_marker in bytes(raws[at])), len(raws))
    while shared and entries[shared - 1].role is Role.ASSISTANT:  # the next entry may join it
        shared -= 1
    reader.take(dialect, raws, entries[:shared], spans)
    if shared and reader.turns and (start := document.base_offset) is not None:
        length, lead_in = spans[shared - 1][1], body.user_start - start
        if length - lead_in >= 1 << _SMALLEST_POWER:
            continues, plans = str(document.view.continues), checkpoint.plans if checkpoint else {}
            checkpoint = _Checkpoint(reader, lead_in, length, body.digest(start, length), continues, plans)
    if shared < len(raws):
        reader = reader.copy()
        reader.take(dialect, raws[shared:], entries[shared:], spans[shared:])
    history = _ResumableHistory(dialect, document, opening, reader)
    if checkpoint:
        history.checkpoint = checkpoint
        history.key = body.key((checkpoint.length - checkpoint.lead_in).bit_length() - 1)
    return history


def _empty_plan(restorer: Restorer) -> _KeptPlan:
    return _KeptPlan(Plan(), [], restorer.history.opening.undated, [], [], 0)


def _plan_key(restorer: Restorer) -> object:
    return restorer.origin, restorer.may_take_back


def _other_plans(checkpoint: _Checkpoint, restorer: Restorer) -> list[tuple[object, _KeptPlan]]:
    own = _plan_key(restorer)
    return [pair for pair in checkpoint.plans.items() if pair[0] != own]


def _kept_plan(history: _ResumableHistory, restorer: Restorer) -> _KeptPlan:
    """The same bytes can stand for turns that the client knows by other ids."""
    kept = history.checkpoint.plans.get(_plan_key(restorer)) if history.checkpoint else None
    if kept and kept.ids == restorer.conversation.ids[: len(kept.ids)]:
        return kept
    return _empty_plan(restorer)


def _turns_to_check(kept: _KeptPlan, history: History) -> list[int]:
    if kept.prompt != history.opening.undated:
        return sorted({*kept.contextual, *kept.open})
    # The record of the next turn may name another twin for the last one that is kept.
    last = len(kept.plan.decisions) - 1
    is_due = kept.contextual[-1:] == [last] and kept.open[-1:] != [last]
    return [*kept.open, last] if is_due else kept.open.copy()


def _is_open(decision: Decision, restorer: Restorer) -> bool:
    # What is taken back depends on the client's request, which is not among the bytes that a checkpoint covers.
    may_take_back = restorer.may_take_back and (not decision.stamp or decision.reverts > 0)
    return not decision.match.is_final or may_take_back or decision.depends_on_request


def _are_alike(one: Decision, other: Decision) -> bool:
    same_record = (one.stamp, one.match.vouches_for_id) == (other.stamp, other.match.vouches_for_id)
    return same_record and (one.outcome, one.patch, one.thinking_off) == (
        other.outcome,
        other.patch,
        other.thinking_off,
    )


def _extended(kept: _KeptPlan, restorer: Restorer, decisions: Sequence[Decision], *, may_change: bool) -> _KeptPlan:
    plan = kept.plan.extended(restorer, decisions)
    new = list(enumerate(decisions, len(kept.plan.decisions)))
    # A patch stands beside the fields that it was made from.
    patches = plan.patches.texts[len(kept.plan.patches.texts) :]
    unpatched = [each.match.record.fields for each in decisions if each.match.record and each.patch is None]
    return replace(
        kept,
        plan=plan,
        may_change=may_change,
        ids=restorer.conversation.ids[: len(plan.decisions)],
        open=kept.open + [position for position, each in new if _is_open(each, restorer)],
        contextual=kept.contextual
        + [position for position, each in new if each.match.evidence is not Evidence.OWN_ID or each.other_origin],
        size=kept.size + 2 * sum(map(len, patches)) + (len(encode(unpatched)) if unpatched else 0),
    )
