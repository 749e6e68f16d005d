"""Find a checkpoint's steps in a new body by the hash of their bytes, and parse only what stands between them."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import compress, count
from operator import attrgetter, ne
from typing import NamedTuple

from xxhash import xxh3_128_digest

from ...dialects.base import Dialect
from ...wire.document import Document
from ..history import Allowance, History, Opening, continued_by, read_first_steps, read_whole
from ..steps import NO_TURN, Step, read_steps
from .checkpoints import Checkpoint, Checkpoints, KnownStep, Trail
from .deciding import KeptPlan

_DIGEST = attrgetter("digest")
_FIRST_BYTES = 96
_SLACK = 16 * 1024
"""How far from its old place a step is searched for."""
_MISSES = 8
"""After this many steps in a row that are not found, the rest is read anew."""
_LOOKALIKES = 32
"""How many places that begin like a step are tried."""
_EDITED_AT_THE_END = 2
"""Steps, as by a client that moves its cache markers."""
_LEFT_OUT_BY_AN_EDIT = 8
"""Steps. A request that leaves out more is a branch."""
_STEP_BYTES = 1500
"""About what a step weighs in memory, without its fields and beside its first call."""
_CALL_BYTES = 400
_ID_COPIES = 4
"""A proxy can pack kilobytes into an id."""
_PARSED_GROWTH = 4
"""Python needs four bytes a character for text with one emoji."""
_HASHED_PER_READ = 8
"""About how many bytes can be hashed in the time that one is parsed."""


class KeptHistory(History):
    checkpoint: Checkpoint

    def make_checkpoint(self, key: object, known: list[KnownStep], plans: Mapping[Hashable, KeptPlan]) -> None:
        weight = sum([each.weight for each in known])
        self.checkpoint = Checkpoint(key, known, weight, self.continues, self.inputs, self.format_1_inputs, plans)


class _Run(NamedTuple):
    """Some of a checkpoint's steps that still follow each other."""

    start: int
    stop: int
    steps: range


class _Reading(NamedTuple):
    opening: Opening
    start: int
    steps: list[KnownStep]


def read_from(
    checkpoints: Checkpoints, trail: Trail, dialect: Dialect, document: Document, seed: int, allowance: Allowance
) -> KeptHistory:
    allowance.check(size=len(document.text) // _HASHED_PER_READ)
    candidates, landmark = checkpoints.find(trail)
    fits = []
    for candidate in candidates:
        allowance.check(total_entries=len(candidate.steps))
        fits.append((candidate, _find_runs(document.text, candidate.steps, landmark, trail.last, seed)))
    if fits:
        old, runs = max(fits, key=lambda fit: _size_of(fit[1]))
        for each in (runs, _without_edges(runs, old.steps)):
            if each and (reading := _read_around(each, old.steps, dialect, document, seed, allowance)):
                return _continued(old, each, reading, dialect, document, seed)
    opening, start, steps = read_whole(dialect, document, seed, allowance)
    history = KeptHistory(dialect, document, opening, start, steps, seed)
    history.make_checkpoint(object(), _made_known(steps, document.text, start, seed), {})
    return history


def _continued(
    old: Checkpoint, runs: Sequence[_Run], reading: _Reading, dialect: Dialect, document: Document, seed: int
) -> KeptHistory:
    same = _count_same(old.steps, reading.steps) if old.continues == continued_by(document) else 0
    steps = [each.step for each in reading.steps]
    history = KeptHistory(dialect, document, reading.opening, reading.start, steps, seed, old.inputs[:same])
    history.format_1_inputs = old.format_1_inputs[:same]
    # A fork or a side call leaves out much of the conversation, which goes on and must keep its checkpoint.
    left_out = len(old.steps) - sum([len(run.steps) for run in runs])
    left_out_at_the_end = len(old.steps) - runs[-1].steps.stop
    is_branch = left_out > _LEFT_OUT_BY_AN_EDIT or left_out_at_the_end > _EDITED_AT_THE_END
    history.make_checkpoint(object() if is_branch else old.key, reading.steps, old.plans)
    return history


def _size_of(runs: Sequence[_Run]) -> int:
    return sum([run.stop - run.start for run in runs])


def _count_same(old: Sequence[KnownStep], new: Sequence[KnownStep]) -> int:
    """How many of the first steps have the same bytes."""
    differences = map(ne, map(_DIGEST, old), map(_DIGEST, new))
    return next(compress(count(), differences), min(len(old), len(new)))


def _find_runs(text: bytes, known: Sequence[KnownStep], landmark: int, last_start: int, seed: int) -> list[_Run]:
    """Search from the end. Once a step is found, those before it are likely to stand right before it.

    The last known step is near `landmark` or after it, and starts by `last_start`.
    """
    view, runs = memoryview(text), []
    at, end, misses = len(known), len(text), 0
    floor = landmark - _SLACK
    while at and misses < _MISSES:
        at -= 1
        floor -= known[at].size
        start = _search(text, known[at], max(0, floor), min(last_start, end - known[at].size), seed)
        if start < 0:
            misses += 1
            continue
        last, stop = at, start + known[at].size
        for each in map(known.__getitem__, range(at - 1, -1, -1)):
            before = start - each.size
            if before < 0 or before == start or xxh3_128_digest(view[before:start], seed) != each.digest:
                break
            at, start = at - 1, before
        runs.append(_Run(start, stop, range(at, last + 1)))
        end, floor, misses = start, start - _SLACK, 0
    return runs[::-1]


def _search(text: bytes, known: KnownStep, first: int, last: int, seed: int) -> int:
    """Where the step starts, if that is from `first` to `last`. Otherwise -1."""
    for _ in range(_LOOKALIKES if known.size else 0):
        start = text.rfind(known.first_bytes, first, last + len(known.first_bytes)) if last >= first else -1
        if start < 0 or xxh3_128_digest(memoryview(text)[start : start + known.size], seed) == known.digest:
            return start
        last = start - 1
    return -1


def _read_around(
    runs: Sequence[_Run], known: list[KnownStep], dialect: Dialect, document: Document, seed: int, allowance: Allowance
) -> _Reading | None:
    """None if the runs are not of the history, or if a neighbour would be part of a run's first or last step."""
    allowance.check(size=len(document.text) - _size_of(runs))
    if (groups := document.read_around([(run.start, run.stop) for run in runs])) is None:
        return None
    unread = sum(map(len, groups))
    kept = sum([each.entry_count for run in runs for each in known[run.steps.start : run.steps.stop]])
    allowance.check(entries=unread, total_entries=unread + kept)
    first = groups[0]
    opening, start, new = read_first_steps(dialect, document, first, document.ends_of(first, document.start), seed)
    end = start + sum([step.size for step in new])
    has_old_head = runs[0].steps.start == 0  # the step without a turn, which must be the first
    if end != runs[0].start or (has_old_head and end != start):
        return None
    steps = [] if has_old_head else _made_known(new, document.text, start, seed)
    for run, raws in zip(runs, groups[1:], strict=True):
        if steps and dialect.joins_entries and _ends_with_its_turn(steps[-1].step):
            return None
        steps += known[run.steps.start : run.steps.stop]
        if raws:
            leading, *new = read_steps(dialect, raws, run.stop, document.ends_of(raws, run.stop), seed)
            if leading.size or (dialect.joins_entries and _ends_with_its_turn(steps[-1].step)):
                return None
            steps += _made_known(new, document.text, run.stop, seed)
    return _Reading(opening, start, steps)


def _ends_with_its_turn(step: Step) -> bool:
    return step.turn is not NO_TURN and step.entry_count == step.place.count


def _without_edges(runs: Sequence[_Run], known: Sequence[KnownStep]) -> list[_Run]:
    """Without the steps that a new neighbour can change."""
    return [
        _Run(run.start + known[run.steps[0]].size, run.stop - known[run.steps[-1]].size, run.steps[1:-1])
        for run in runs
        if len(run.steps) > 2
    ]


def _made_known(steps: Sequence[Step], text: bytes, offset: int, seed: int) -> list[KnownStep]:
    view, known = memoryview(text), []
    for step in steps:
        own = view[offset : offset + step.size]
        weight = _STEP_BYTES + _CALL_BYTES * (len(step.turn.calls) + len(step.results))
        weight += _ID_COPIES * sum([len(call.id) for call in step.turn.calls])
        weight += _PARSED_GROWTH * step.place.stop if step.turn.fields else 0
        known.append(
            KnownStep(step, step.size, step.entry_count, xxh3_128_digest(own, seed), bytes(own[:_FIRST_BYTES]), weight)
        )
        offset += step.size
    return known
