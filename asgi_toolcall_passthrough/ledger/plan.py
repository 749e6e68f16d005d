"""The decisions for all turns of a request, and the body that they make."""

from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence, Set
from operator import attrgetter

from ..dialects.base import Dialect
from ..events import EventKind
from ..wire.document import Document, Edit
from .decision import NO_IDS, Decision
from .history import Allowance, History, read_whole, seed_for
from .matching import MatchAt, no_match
from .restore import Restorer

_WITH_STATE = (EventKind.INTACT, EventKind.RESTORED)


class Plan:
    def __init__(self, decisions: list[Decision]) -> None:
        self.decisions = decisions
        self.outcomes: Mapping[EventKind, int] = Counter([each.outcome for each in decisions if each.outcome])
        self.added_thinking = [each.adds for each in decisions if each.adds]

    def last_stamp(self) -> int:
        """Of the last record that a turn is given."""
        return next((each.stamp for each in reversed(self.decisions) if each.stamp), 0)

    def without_state(self) -> list[int]:
        if sum([self.outcomes.get(kind, 0) for kind in _WITH_STATE]) == len(self.decisions):
            return []
        return [position for position, each in enumerate(self.decisions) if each.goes_without_state]

    def without_gaps(self, restorer: Restorer, our_thinking: Set[int]) -> "Plan":
        """Claude lets a request leave out its oldest thinking blocks, or its newest, but none in between.

        `our_thinking`: marks of the blocks that we put in earlier. A client that kept others chose which to keep.
        """
        if not self.added_thinking:
            return self
        is_on_purpose = not all(each.keeps <= our_thinking for each in self.decisions if each.keeps)
        first = len(self.decisions) if is_on_purpose else self._unbroken_from()
        if not first:
            return self
        return Plan([*map(restorer.without_added_thinking, range(first), self.decisions), *self.decisions[first:]])

    def _unbroken_from(self) -> int:
        """From this turn on, each record follows the one before it."""
        first = last_stamp = 0
        for position, each in enumerate(self.decisions):
            if each.stamp and (record := each.match.record):
                if last_stamp and last_stamp != record.parent and each.outcome is not EventKind.RECOVERED:
                    first = position
                last_stamp = each.stamp
        return first

    def body(self, restorer: Restorer) -> bytes:
        """The request's own body, as the same object, if nothing changes."""
        history = restorer.history
        edits = [restorer.writer.result_edits(-1, NO_IDS), *self._edits(restorer)]
        body = restorer.without_strays(history.document.edited(history.offsets, edits))
        if EventKind.RECOVERED in self.outcomes:
            current = self.decisions[history.after_last_user_message() :]
            if any(each.thinking_off for each in current):
                return history.dialect.without_thinking(body)
        return body

    def _edits(self, restorer: Restorer) -> list[Sequence[Edit]]:
        """New ids are for results too, which need not follow at once: calls can be split, or a text intervene."""
        edits = [each.edits for each in self.decisions]
        if not any(map(attrgetter("new_ids"), self.decisions)):
            return edits
        new_ids, is_answered = NO_IDS, False
        for position, (step, decision) in enumerate(zip(restorer.history.turns, self.decisions, strict=True)):
            if step.turn.calls:
                new_ids = decision.new_ids if is_answered else {**new_ids, **decision.new_ids}
            is_answered = bool(step.results)
            if step.results and new_ids != decision.new_ids:
                on_turn = [edit for edit in decision.edits if edit[1] <= step.place.stop]
                edits[position] = on_turn + restorer.writer.result_edits(position, new_ids)
        return edits


Decide = Callable[[Sequence[int], MatchAt, bool], Awaitable[list[Decision]]]
"""Looks up and decides the turns at some positions, given the other turns' matches, and whether to trust the cache."""


class Planner:
    """Reads each request whole, and asks the store about each turn. `incremental/` gets the same results sooner."""

    def read(
        self, dialect: Dialect, document: Document, tenant: bytes, side: Hashable, allowance: Allowance
    ) -> History:
        """Raises `TooMuch`, or one of `UNREADABLE` if the body is not a request of this dialect.

        `side` tells apart those who each spell a conversation in their own way, such as the client and the proxy.
        """
        seed = seed_for(tenant)
        return History(dialect, document, *read_whole(dialect, document, seed, allowance), seed)

    async def plan(self, restorer: Restorer, decide: Decide, has_records: Callable[[], bool]) -> Plan:
        """`has_records` tells whether, as far as is known by now, this model may have left the tenant a record."""
        return Plan(await decide(range(len(restorer.history.turns)), no_match, False))

    def forget_plan(self, restorer: Restorer) -> None:
        """Its turns have gained records."""
