"""What is kept of a conversation's last request, and how the next request finds that without being parsed.

Clients edit the start of a history, so we look at its end. A *landmark* is a place near the end where a turn stands,
found by a plain search. A hash of the bytes from one landmark to the next leads to the checkpoint. That is only a hint:
`reading.py` checks each step.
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

_BEFORE_FIRST = 1024
"""The bytes that are hashed before a history's first landmark."""
_FILED = 3
"""Landmarks for each checkpoint: clients move cache markers among the last entries."""
_SEARCHED = 64
"""Other workers may have served the requests since this one's last."""
_BRANCHES = 3
"""Checkpoints under one key: forks and side calls share steps."""
_PLANS = 5
"""One for edge 1, and one for each origin that a router has chosen."""
_LANDMARK_BYTES = 400


class KnownStep(Struct, frozen=True, gc=False):
    step: Step
    size: int
    entry_count: int
    """The step's own two, here as well so that a search need not fetch the step from memory."""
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
        self._text, self._needles, self._owner = text, dialect.turn_bytes, owner
        self._found: list[tuple[int, Hashable]] = []
        self.last = self._next = self._landmark_before(len(text))
        """The offset of the last landmark."""

    def __iter__(self) -> Iterator[tuple[int, Hashable]]:
        """Each landmark's offset, and the key for the bytes that lead up to it."""
        yield from self._found
        while (offset := self._next) >= 0:
            self._next = self._landmark_before(offset)
            start = self._next if self._next >= 0 else max(0, offset - _BEFORE_FIRST)
            self._found.append((offset, (self._owner, xxh3_64_intdigest(memoryview(self._text)[start:offset]))))
            yield self._found[-1]

    def _landmark_before(self, end: int) -> int:
        offset = -1
        for needle in self._needles:
            offset = max(offset, self._text.rfind(needle, offset + 1, end))
        return offset


class Checkpoints:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def find(self, trail: Trail) -> tuple[list[Checkpoint], int]:
        """Those that may fit, and the offset of the earliest landmark that led to one."""
        found: dict[Checkpoint, None] = {}
        landmark, tries = 0, _SEARCHED
        for offset, key in trail:
            if new := [each for each in map(self._cache.get, self._cache.get(key) or ()) if each and each not in found]:
                # A side call may have filed the last landmark, and the conversation itself only earlier ones.
                landmark, tries = offset, min(tries, _FILED)
                found |= dict.fromkeys(new)
            if not (tries := tries - 1):
                break
        return list(found), landmark

    def file(self, checkpoint: Checkpoint, trail: Trail, end: int) -> None:
        """`end` is that of the history. What follows it will not be the same next time."""
        for key in islice((key for offset, key in trail if offset < end), _FILED):
            others = [each for each in self._cache.get(key) or () if each is not checkpoint.key]
            self._cache.put(key, (checkpoint.key, *others[: _BRANCHES - 1]), _LANDMARK_BYTES)
        self._put(checkpoint)

    def set_plan(self, checkpoint: Checkpoint, key: Hashable, plan: KeptPlan | None) -> None:
        others = [pair for pair in checkpoint.plans.items() if pair[0] != key]
        checkpoint.plans = dict([*others[1 - _PLANS :], (key, plan)] if plan else others)
        self._put(checkpoint)

    def _put(self, checkpoint: Checkpoint) -> None:
        weight = checkpoint.weight + sum([plan.weight for plan in checkpoint.plans.values()])
        self._cache.put(checkpoint.key, checkpoint, weight)
