"""What is kept of a conversation's last request, and how the next request finds that without being parsed.

Clients edit the start of a history, so we look at its end. A *landmark* is a place near the end where a turn stands,
found by a plain search. A hash of the bytes around it leads to the checkpoint. That is only a hint: `reading.py`
checks each step.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from ...dialects.base import Dialect
from ..cache import Cache
from ..steps import Step
from .deciding import KeptPlan

_BEFORE, _AFTER = 256, 128
"""The bytes around a landmark that are hashed."""
_FILED = 3
"""Landmarks for each checkpoint: clients move cache markers among the last entries."""
_SEARCHED = 64
"""Other workers may have served the requests since this one's last."""
_PLANS = 5
"""One for edge 1, and one for each origin that a router has chosen."""
_LANDMARK_BYTES = 400


class KnownStep(Struct, frozen=True, gc=False):
    step: Step
    size: int
    entry_count: int
    digest: bytes
    """Of its bytes."""
    first_bytes: bytes
    weight: int
    """About what it takes in memory."""


@dataclass(slots=True, eq=False)
class Checkpoint:
    key: object
    """Its key in the cache. One that takes another's place takes its key."""
    steps: list[KnownStep]
    weight: int
    continues: bytes
    inputs: list[bytes]
    format_1_inputs: list[tuple[bytes, bytes]]
    plans: Mapping[Hashable, KeptPlan]


class Trail:
    """A body's landmarks, the last first. They are searched for as they are needed."""

    def __init__(self, dialect: Dialect, text: bytes, owner: Hashable) -> None:
        self.offsets: list[int] = []
        self.known = 0
        """The offset of the landmark that led to a checkpoint."""
        self._text, self._needles, self._owner = text, dialect.turn_bytes, owner

    def __iter__(self) -> Iterator[int]:
        yield from self.offsets
        while True:
            end, offset = self.offsets[-1] if self.offsets else len(self._text), -1
            for needle in self._needles:
                offset = max(offset, self._text.rfind(needle, offset + 1, end))
            if offset < 0:
                return
            self.offsets.append(offset)
            yield offset

    def key(self, offset: int) -> Hashable:
        return self._owner, xxh3_64_intdigest(self._text[max(0, offset - _BEFORE) : offset + _AFTER])


class Checkpoints:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def find(self, trail: Trail) -> Checkpoint | None:
        for offset in islice(trail, _SEARCHED):
            if (key := self._cache.get(trail.key(offset))) and (checkpoint := self._cache.get(key)):
                trail.known = offset
                assert isinstance(checkpoint, Checkpoint)
                return checkpoint
        return None

    def file(self, checkpoint: Checkpoint, trail: Trail, end: int) -> None:
        """`end` is that of the history. What follows it will not be the same next time."""
        for offset in islice((each for each in trail if each + _AFTER <= end), _FILED):
            self._cache.put(trail.key(offset), checkpoint.key, _LANDMARK_BYTES)
        self._put(checkpoint)

    def set_plan(self, checkpoint: Checkpoint, key: Hashable, plan: KeptPlan | None) -> None:
        others = [pair for pair in checkpoint.plans.items() if pair[0] != key]
        checkpoint.plans = dict([*others[1 - _PLANS :], (key, plan)] if plan else others)
        self._put(checkpoint)

    def _put(self, checkpoint: Checkpoint) -> None:
        weight = checkpoint.weight + sum([plan.weight for plan in checkpoint.plans.values()])
        self._cache.put(checkpoint.key, checkpoint, weight)
