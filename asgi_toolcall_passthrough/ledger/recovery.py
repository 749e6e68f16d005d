"""Turn a vendor's complaint into other fields for the turns that it may be about."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..dialects.base import Dialect
from ..dialects.field_values import is_placeholder, strings, tokens
from ..dialects.ids import is_portable, plain_id, without_tag
from ..dialects.refusals import Complaint, Fault, Need
from ..dialects.turns import Field, Turn
from .decision import NO_IDS

_LONGEST_ID = 64
"""That any vendor is known to take."""


class RefusedTurn(NamedTuple):
    """A turn of the refused request."""

    turn: Turn
    sent: Sequence[Field]
    recorded: Sequence[Field]
    entries: range
    is_current: bool
    """No user message has come since."""
    is_foreign: bool
    """Its record shows it to be another origin's."""


class Remedy(NamedTuple):
    fields: Sequence[Field]
    thinking_off: bool = False
    new_ids: Mapping[str, str] = NO_IDS


def prescribe(complaint: Complaint, turns: Sequence[RefusedTurn], dialect: Dialect, attempt: int) -> dict[int, Remedy]:
    """Remedies by turn. The first attempt touches as little as it can, and the second as much as it must."""
    if complaint.fault is Fault.UNLISTED:
        return _take_out_foreign(turns)
    if complaint.need is Need.CALL_IDS:
        return _rename_calls(turns, attempt)
    if complaint.fault is Fault.UNKNOWN:
        return _take_out(complaint, turns, attempt) or _as_recorded(turns, None)
    names = dialect.field_names.get(complaint.need, ())
    if not names:
        return {}
    if not attempt and complaint.need is not Need.ITEMS and (exact := _as_recorded(turns, names)):
        return exact
    if complaint.fault is Fault.INVALID:
        return _replace_suspects(complaint, turns, dialect, names, attempt)
    if complaint.need is Need.THINKING:
        current = {at: refused for at, refused in enumerate(turns) if refused.is_current}
        return {at: Remedy(_without(refused.sent, names), thinking_off=True) for at, refused in current.items()}
    return _fill_gaps(complaint.need, turns, dialect, names, attempt)


def _as_recorded(turns: Sequence[RefusedTurn], names: Sequence[str] | None) -> dict[int, Remedy]:
    """The exact record, where we left it out or let pass an echo that differs in some small way."""
    remedies = {}
    for at, refused in enumerate(turns):
        sent = {field.slot: field.value for field in refused.sent}
        wanted = [field for field in refused.recorded if (field.name in names if names else field.slot in sent)]
        if exact := [field for field in wanted if _is_other_form(sent.get(field.slot), field.value)]:
            remedies[at] = Remedy(_with(refused.sent, exact))
    return remedies


def _is_other_form(sent: object, recorded: object) -> bool:
    has_more_blocks = isinstance(sent, list) and isinstance(recorded, list) and len(sent) > len(recorded)
    return sent != recorded and not has_more_blocks


def _take_out_foreign(turns: Sequence[RefusedTurn]) -> dict[int, Remedy]:
    """For words that we do not know. Ids go too if a proxy packed a signature into them, or our tag was all of them."""
    remedies = {}
    for at, refused in enumerate(turns):
        fields = [] if refused.is_foreign else refused.sent
        odd = [call.id for call in refused.turn.calls if len(without_tag(call.id)) > _LONGEST_ID and refused.is_foreign]
        odd += [call.id for call in refused.turn.calls if call.id and not without_tag(call.id) and not refused.recorded]
        if odd or len(fields) < len(refused.sent):
            remedies[at] = Remedy(fields, new_ids={each: plain_id(each, at) for each in odd})
    return remedies


def _rename_calls(turns: Sequence[RefusedTurn], attempt: int) -> dict[int, Remedy]:
    uses = Counter(without_tag(call.id) for refused in turns for call in refused.turn.calls)
    odd = {call_id for call_id, count in uses.items() if count > 1 or not is_portable(call_id)}
    suspects = odd if odd and not attempt else uses.keys()
    remedies = {}
    for at, refused in enumerate(turns):
        if ids := {call.id: plain_id(call.id, at) for call in refused.turn.calls if without_tag(call.id) in suspects}:
            remedies[at] = Remedy(refused.sent, new_ids=ids)
    return remedies


def _without(fields: Sequence[Field], names: Sequence[str]) -> list[Field]:
    return [field for field in fields if field.name not in names]


def _with(fields: Sequence[Field], more: Sequence[Field]) -> list[Field]:
    return list({field.slot: field for field in (*fields, *more)}.values())


def _take_out(complaint: Complaint, turns: Sequence[RefusedTurn], attempt: int) -> dict[int, Remedy]:
    present = {field.name for refused in turns for field in refused.sent}
    named = [name for name in present if complaint.mentions(name)]
    if not named or not complaint.is_about_history:
        return {}
    # A vendor names one field at a time, and there is no third attempt.
    names = list(present) if attempt else named
    kept = {at: _without(refused.sent, names) for at, refused in enumerate(turns)}
    return {at: Remedy(fields) for at, fields in kept.items() if len(fields) < len(turns[at].sent)}


def _fill_gaps(
    need: Need, turns: Sequence[RefusedTurn], dialect: Dialect, names: Sequence[str], attempt: int
) -> dict[int, Remedy]:
    remedies, lacking = {}, set()
    for at, refused in enumerate(turns):
        stand_ins = dialect.stand_ins(need, refused.turn, attempt)
        slots = {field.slot for field in stand_ins}
        fields = _with(refused.sent, stand_ins)
        if fields != list(refused.sent):
            remedies[at] = Remedy(fields)
            # Under a stand-in's name, only a value in the stand-in's own place counts.
            elsewhere = {field.name for field in stand_ins}
            held = [f for f in refused.sent if f.name in names and (f.slot in slots or f.name not in elsewhere)]
            if not any(_has_substance(field, need, attempt) for field in held):
                lacking.add(at)
    tiers: list[Callable[[int], bool]] = [lambda at: at in lacking]
    if need is not Need.REASONING:  # Gemini checks only the steps since the last user message
        tiers.insert(0, lambda at: at in lacking and turns[at].is_current)
        tiers.append(lambda at: turns[at].is_current and not turns[at].recorded)
    return next(filter(None, ({at: remedies[at] for at in remedies if tier(at)} for tier in tiers)), {})


def _has_substance(field: Field, need: Need, attempt: int) -> bool:
    if need is not Need.REASONING:
        return bool(tokens(field))
    return not attempt or any(not is_placeholder(text) for key, text in strings(field.value) if key != "type")


def _replace_suspects(
    complaint: Complaint, turns: Sequence[RefusedTurn], dialect: Dialect, names: Sequence[str], attempt: int
) -> dict[int, Remedy]:
    remedies, named, unrecorded = {}, [], []
    for at, refused in enumerate(turns):
        held = [field for field in refused.sent if field.name in names]
        fields = _with(_without(refused.sent, names), dialect.stand_ins(complaint.need, refused.turn, attempt))
        if not held or {f.slot: f.value for f in fields} == {f.slot: f.value for f in refused.sent}:
            continue
        remedies[at] = Remedy(fields)
        ids = (text for field in held for key, text in strings(field.value) if key == "id")
        if complaint.entry in refused.entries or any(map(complaint.mentions, ids)):
            named.append(at)
        vouched = set().union(*map(tokens, refused.recorded))
        if not vouched or not all(tokens(field) <= vouched for field in held):
            unrecorded.append(at)
    unsigned = [at for at in remedies if not any(tokens(field) for field in turns[at].sent)]
    if complaint.need is Need.ITEMS:
        suspects = list(remedies)
    elif not attempt and complaint.need is Need.THINKING and unsigned and set(named) <= set(unsigned):
        suspects = unsigned
    elif not attempt:
        suspects = named or unrecorded or list(remedies)
    else:
        suspects = unrecorded if unrecorded and set(named) <= set(unrecorded) else list(remedies)
    # A chain ends at its first bad link. A block with no signature is no link.
    if any(field.chained and tokens(field) for at in suspects for field in turns[at].sent):
        suspects = [at for at in remedies if at >= suspects[0]]
    return {at: remedies[at] for at in suspects}
