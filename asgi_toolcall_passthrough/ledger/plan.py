"""What to do with each turn of a request, with running totals, so that a request pays only for its new turns."""

from collections.abc import Iterable, Sequence
from copy import copy

from msgspec import Struct, field
from xxhash import xxh3_128_digest

from ..dialects.turns import Field
from ..events import EventKind
from ..wire.document import Patches
from ..wire.values import encode
from .identity import Origin
from .scan import Placed

NO_MARKS: frozenset[int] = frozenset()


class Step(Struct, gc=False):
    """What to do with one turn."""

    fields: Sequence[Field]
    outcome: EventKind | None
    until: float = 0
    """When it must be decided again."""
    system: bytes | None = None
    """The system prompt that it rests on, if any."""
    patch: bytes | None = None
    size: int = 0
    recorded: Sequence[Field] = ()
    unremedied: Sequence[Field] = ()
    stamp: int = 0
    parent: int = 0
    after_remedy: bool = False
    thinking_off: bool = False
    other_origin: Origin | None = None
    keeps: frozenset[int] = NO_MARKS
    """Marks of the thinking blocks that the turn came with, and that stay."""
    adds: frozenset[int] = NO_MARKS
    without_chain: "Step | None" = None


class Plan(Struct, eq=False):
    steps: list[Step] = field(default_factory=list)
    patches: Patches = field(default_factory=Patches)
    outcomes: dict[EventKind, int] = field(default_factory=dict)
    keeps: list[frozenset[int]] = field(default_factory=list)
    context: object = None
    until: float = float("inf")
    system: bytes | None = None
    size: int = 0
    stamp: int = 0
    """Of the last record."""
    adds_thinking: bool = False
    unbroken_from: int = 0
    """From this turn on, each record follows the one before it."""
    thinking_off_in: int = -1
    """The last question in which a turn needs thinking to be off."""

    @classmethod
    def of(cls, turns: Iterable[Placed], steps: Iterable[Step]) -> "Plan":
        plan = cls()
        for placed, step in zip(turns, steps, strict=False):
            plan.add(placed, step)
        return plan

    def add(self, placed: Placed, step: Step) -> None:
        if step.patch is not None:
            self.patches.add(placed.span, step.patch)
        if step.outcome:
            self.outcomes[step.outcome] = self.outcomes.get(step.outcome, 0) + 1
        if step.keeps:
            self.keeps.append(step.keeps)
        if step.adds:
            self.adds_thinking = True
        if step.thinking_off:
            self.thinking_off_in = placed.question
        if step.stamp:
            if self.stamp and step.parent != self.stamp and step.outcome is not EventKind.RECOVERED:
                self.unbroken_from = len(self.steps)
            self.stamp = step.stamp
        if step.until < self.until:
            self.until = step.until
        self.system = self.system or step.system
        self.size += step.size
        self.steps.append(step)

    def copy(self) -> "Plan":
        plan = copy(self)
        plan.steps, plan.patches = self.steps.copy(), self.patches.copy()
        plan.outcomes, plan.keeps = self.outcomes.copy(), self.keeps.copy()
        return plan


def subject_of(fields: Sequence[Field]) -> bytes:
    return xxh3_128_digest(encode([(each.slot, each.value) for each in fields]))
