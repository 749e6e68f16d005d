"""Turn a vendor's complaint into other fields for the turns that it may be about."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..dialects.base import Dialect, Need
from ..dialects.field_values import is_placeholder, strings, tokens
from ..dialects.refusals import Complaint, Fault
from ..dialects.turns import Field, Turn


class Case(NamedTuple):
    """A turn of the refused request."""

    turn: Turn
    sent: Sequence[Field]
    recorded: Sequence[Field]
    entries: range
    is_current: bool
    """No user message has come since."""


class Remedy(NamedTuple):
    fields: Sequence[Field]
    thinking_off: bool = False


def prescribe(complaint: Complaint, cases: Sequence[Case], dialect: Dialect, attempt: int) -> dict[int, Remedy]:
    """Remedies by turn. The first attempt touches as little as it can, and the second as much as it must."""
    if complaint.fault is Fault.UNKNOWN:
        return _take_out(complaint, cases, attempt)
    names = dialect.field_names.get(complaint.need, ())
    if not names:
        return {}
    if complaint.fault is Fault.INVALID:
        return _replace_suspects(complaint, cases, dialect, names, attempt)
    if complaint.need is Need.THINKING:
        current = {at: case for at, case in enumerate(cases) if case.is_current}
        return {at: Remedy(_without(case.sent, names), thinking_off=True) for at, case in current.items()}
    return _fill_gaps(complaint.need, cases, dialect, names, attempt)


def _without(fields: Sequence[Field], names: Sequence[str]) -> list[Field]:
    return [field for field in fields if field.name not in names]


def _with(fields: Sequence[Field], more: Sequence[Field]) -> list[Field]:
    return list({field.slot: field for field in (*fields, *more)}.values())


def _take_out(complaint: Complaint, cases: Sequence[Case], attempt: int) -> dict[int, Remedy]:
    present = {field.name for case in cases for field in case.sent}
    named = [name for name in present if complaint.mentions(name)]
    if not named or not complaint.is_about_history:
        return {}
    # A vendor names one field at a time, and there is no third attempt.
    names = list(present) if attempt else named
    kept = {at: _without(case.sent, names) for at, case in enumerate(cases)}
    return {at: Remedy(fields) for at, fields in kept.items() if len(fields) < len(cases[at].sent)}


def _fill_gaps(
    need: Need, cases: Sequence[Case], dialect: Dialect, names: Sequence[str], attempt: int
) -> dict[int, Remedy]:
    remedies, lacking = {}, set()
    for at, case in enumerate(cases):
        stand_ins = dialect.stand_ins(need, case.turn, attempt)
        slots = {field.slot for field in stand_ins}
        withheld = [field for field in case.recorded if field.slot in slots and field not in case.sent]
        fields = _with(case.sent, withheld if withheld and not attempt else stand_ins)
        if fields != list(case.sent):
            remedies[at] = Remedy(fields)
            # Under a stand-in's name, only a value in the stand-in's own place counts.
            elsewhere = {field.name for field in stand_ins}
            held = [f for f in case.sent if f.name in names and (f.slot in slots or f.name not in elsewhere)]
            if not any(_has_substance(field, need, attempt) for field in held):
                lacking.add(at)
    tiers: list[Callable[[int], bool]] = [lambda at: at in lacking]
    if need is not Need.REASONING:  # Gemini checks only the steps since the last user message
        tiers.insert(0, lambda at: at in lacking and cases[at].is_current)
        tiers.append(lambda at: cases[at].is_current and not cases[at].recorded)
    return next(filter(None, ({at: remedies[at] for at in remedies if tier(at)} for tier in tiers)), {})


def _has_substance(field: Field, need: Need, attempt: int) -> bool:
    if need is not Need.REASONING:
        return bool(tokens(field))
    return not attempt or any(not is_placeholder(text) for key, text in strings(field.value) if key != "type")


def _replace_suspects(
    complaint: Complaint, cases: Sequence[Case], dialect: Dialect, names: Sequence[str], attempt: int
) -> dict[int, Remedy]:
    remedies, named, unrecorded = {}, [], []
    for at, case in enumerate(cases):
        held = [field for field in case.sent if field.name in names]
        fields = _with(_without(case.sent, names), dialect.stand_ins(complaint.need, case.turn, attempt))
        if not held or {f.slot: f.value for f in fields} == {f.slot: f.value for f in case.sent}:
            continue
        remedies[at] = Remedy(fields)
        ids = (text for field in held for key, text in strings(field.value) if key == "id")
        if complaint.entry in case.entries or any(map(complaint.mentions, ids)):
            named.append(at)
        vouched = set().union(*map(tokens, case.recorded))
        if not vouched or not all(tokens(field) <= vouched for field in held):
            unrecorded.append(at)
    if not attempt:
        suspects = named or unrecorded or list(remedies)
    else:
        suspects = unrecorded if unrecorded and set(named) <= set(unrecorded) else list(remedies)
    if any(field.chained for at in suspects for field in cases[at].sent):  # a chain ends at its first bad link
        suspects = [at for at in remedies if at >= suspects[0]]
    return {at: remedies[at] for at in suspects}
