"""The usage of several rounds, as that of one reply."""

from collections.abc import Sequence
from decimal import Decimal
from functools import reduce
from typing import Any

from msgspec import Raw

from ...wire.values import Object, dump

_ITERATIONS = "iterations"


def joined_usage(rounds: Sequence[Object], required: Sequence[str]) -> Object:
    """The sums, and each round in `iterations`, since a sum does not tell how full the context is.

    `required` names the counts that every entry of that list must have.
    """
    total: Object = reduce(_add, rounds, {})
    if total and len(rounds) > 1:
        total[_ITERATIONS] = [entry for usage in rounds if usage for entry in _iterations(usage, required)]
    return total


def _iterations(usage: Object, required: Sequence[str]) -> list[Object]:
    if isinstance(listed := usage.get(_ITERATIONS), list) and listed:
        return listed
    given = {key: value for key, value in usage.items() if value is not None and key != _ITERATIONS}
    return [{"type": "message"} | dict.fromkeys(required, 0) | given]


def _add(earlier: Object, later: Object) -> Object:
    return earlier | {key: _sum(earlier.get(key), value) for key, value in later.items()}


def _sum(earlier: Any, later: Any) -> Any:
    kinds = {type(earlier), type(later)}
    if kinds == {dict}:
        return _add(earlier, later)
    if kinds == {int}:
        return earlier + later
    if kinds <= {int, Raw, Decimal}:  # a fraction is read as `Raw`
        return Decimal(dump(earlier).decode()) + Decimal(dump(later).decode())
    return earlier if later is None else later
