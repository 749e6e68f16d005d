"""The decisions for all turns of a request, and the body that they make."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from copy import copy

from msgspec import Struct, field

from ..dialects.base import Dialect
from ..events import EventKind
from ..wire.document import Document, Patches
from .decision import NO_IDS, Decision
from .history import History, Result, read_history
from .matching import Match
from .restore import Restorer


class Plan(Struct, eq=False):
    """Covers a history's first turns, or all. Its totals let a longer plan be made without going over them again."""

    decisions: list[Decision] = field(default_factory=list)
    matches: list[Match] = field(default_factory=list)
    patches: Patches = field(default_factory=Patches)
    outcomes: dict[EventKind, int] = field(default_factory=dict)
    last_stamp: int = 0
    """Of the last record that a turn is given."""
    kept_thinking: list[frozenset[int]] = field(default_factory=list)
    added_thinking: list[frozenset[int]] = field(default_factory=list)
    unbroken_from: int = 0
    """From this turn on, each record follows the one before it."""
    thinking_off_in: int = -1
    """The last user turn that needs thinking to be off."""
    new_ids: Mapping[str, str] = NO_IDS
    """Those of the last turn with calls, for the results that follow it."""
    reverts: int = 0
    without_state: list[int] = field(default_factory=list)
    """The turns that may have been issued with state, and are sent with none."""

    def extended(self, restorer: Restorer, decisions: Iterable[Decision]) -> "Plan":
        """A new plan, with the decisions for the next turns."""
        plan = copy(self)
        plan.decisions, plan.matches, plan.patches = self.decisions.copy(), self.matches.copy(), self.patches.copy()
        plan.outcomes, plan.kept_thinking = self.outcomes.copy(), self.kept_thinking.copy()
        plan.added_thinking, plan.without_state = self.added_thinking.copy(), self.without_state.copy()
        for decision in decisions:
            plan._add(restorer, decision)
        return plan

    def _add(self, restorer: Restorer, decision: Decision) -> None:
        placed = restorer.history.turns[len(self.decisions)]
        self._rename_results(restorer, placed.results_before, self.patches)
        if placed.turn.calls:  # a client may split a reply's calls over turns, and put all the results after them
            is_same_reply = self.new_ids and not placed.results_before
            self.new_ids = {**self.new_ids, **decision.new_ids} if is_same_reply else decision.new_ids
        if decision.reverts > self.reverts:
            self.reverts = decision.reverts
        if decision.patch is not None:
            self.patches.add(placed.extent, decision.patch)
        if decision.outcome:
            self.outcomes[decision.outcome] = self.outcomes.get(decision.outcome, 0) + 1
        if decision.goes_without_state:
            self.without_state.append(len(self.decisions))
        if decision.keeps:
            self.kept_thinking.append(decision.keeps)
        if decision.adds:
            self.added_thinking.append(decision.adds)
        if decision.thinking_off:
            self.thinking_off_in = placed.user_turn
        if decision.stamp and (record := decision.match.record):
            if self.last_stamp not in (0, record.parent) and decision.outcome is not EventKind.RECOVERED:
                self.unbroken_from = len(self.decisions)
            self.last_stamp = decision.stamp
        self.decisions.append(decision)
        self.matches.append(decision.match)

    def without_gaps(self, restorer: Restorer, our_thinking: Set[int]) -> "Plan":
        """Claude lets a request leave out its oldest thinking blocks, or its newest, but none in between.

        `our_thinking`: marks of the blocks that we put in earlier. A client that kept others chose which to keep.
        """
        if not self.added_thinking:
            return self
        is_on_purpose = not all(marks <= our_thinking for marks in self.kept_thinking)
        first = len(self.decisions) if is_on_purpose else self.unbroken_from
        if not first:
            return self
        earlier = map(restorer.without_added_thinking, range(first), self.decisions)
        return Plan().extended(restorer, [*earlier, *self.decisions[first:]])

    def body(self, restorer: Restorer) -> bytes:
        """The request's own body, as the same object, if nothing changes."""
        history, patches = restorer.history, self.patches
        if self.new_ids or any(result.has_tag for result in history.last_results):
            self._rename_results(restorer, history.last_results, patches := patches.copy())
        body = restorer.without_strays(history.document.patched(patches))
        return history.dialect.without_thinking(body) if self.thinking_off_in == history.user_turn else body

    def _rename_results(self, restorer: Restorer, results: Sequence[Result], patches: Patches) -> None:
        writer = restorer.writer
        for result in results:
            if self.new_ids or (result.has_tag and writer.takes_tags_off):
                patches.add(result.extent, b",".join(writer.with_ids(result.extent, self.new_ids)))


Decide = Callable[[Sequence[int], Sequence[Match], bool], Awaitable[list[Decision]]]
"""Looks up and decides the turns at some positions, given the other turns' matches, and whether to trust the cache."""


class Planner:
    """Reads each request whole, and asks the store about each turn. `incremental.py` gets the same results sooner."""

    def read(self, dialect: Dialect, document: Document, tenant: bytes) -> History:
        """Raises one of `UNREADABLE` if the body is not a request of this dialect."""
        return read_history(dialect, document, tenant)

    async def plan(self, restorer: Restorer, decide: Decide, has_records: Callable[[], bool]) -> Plan:
        """`has_records` tells whether, as far as is known by now, this model may have left the tenant a record."""
        return Plan().extended(restorer, await decide(range(len(restorer.history.turns)), (), False))

    def forget_plan(self, restorer: Restorer) -> None:
        """Its turns have gained records."""
