"""Put blocks back in their places among a turn's other blocks, some of which a proxy may have merged or dropped.

A layout names each block of a turn by its kind. `OURS` marks a vendor field's block.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
OURS = ""
TEXT = "text"
_CALL = "call "


def call_kind(name: str) -> str:
    return f"{_CALL}{name}"


def is_call(kind: str) -> bool:
    return kind.startswith(_CALL)


def align(issued: Sequence[str], present: Sequence[str]) -> dict[int, int]:
    """Map the positions of issued blocks to those of the same blocks now. Ours take no part."""
    if len(_calls(issued)) == len(_calls(present)) and _calls(issued) != _calls(present):  # the client renamed a tool
        issued, present = ([_CALL if is_call(kind) else kind for kind in each] for each in (issued, present))
    now = {label: position for position, label in _labels(present)}
    return {position: now[label] for position, label in _labels(issued) if label in now}


def _calls(layout: Sequence[str]) -> list[str]:
    return sorted(kind for kind in layout if is_call(kind))


def places(issued: Sequence[str], others: Sequence[str]) -> list[int]:
    """For each of our blocks, how many of the `others` go before it."""
    aligned, before, result = align(issued, others), 0, []
    for position, kind in enumerate(issued):
        if kind == OURS:
            result.append(before)
        elif position in aligned:
            before = max(before, aligned[position] + 1)
    return result


def is_misplaced(issued: Sequence[str], present: Sequence[str]) -> bool:
    others = [kind for kind in present if kind != OURS]
    return issued != present and places(issued, others) != places(present, others)


def interleave(others: Sequence[T], ours: Iterable[tuple[int, T]]) -> list[T]:
    """Insert blocks at the places that `places` gave."""
    result: list[T] = []
    taken = 0
    for place, block in ours:
        result += (*others[taken:place], block)
        taken = max(taken, place)
    return result + list(others[taken:])


def _labels(layout: Sequence[str]) -> Iterable[tuple[int, tuple[str, int, int]]]:
    # Text is counted from the last other block, so that merging it in one stretch does not shift the next.
    seen: Counter[tuple[str, int]] = Counter()
    stretch = 0
    for position, kind in enumerate(layout):
        if kind != OURS:
            group = (kind, stretch if kind == TEXT else 0)
            yield position, (*group, seen[group])
            seen[group] += 1
            stretch += kind != TEXT
