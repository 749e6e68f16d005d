"""Say in words what became of a request's turns, without quoting a value or the vendor."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..dialects.refusals import Complaint, Fault
from ..events import printable
from .decision import Decision
from .history import History
from .matching import Evidence
from .restore import Restorer

_NAMED_TOOLS = 3
_EVIDENCE = {
    Evidence.OWN_ID: "its own call id",
    Evidence.INPUT: "its whole input",
    Evidence.ANCHOR: "the last long id before it",
    Evidence.GIVEN_ID: "an id that a proxy or client gave it",
    Evidence.FORMAT_1_INPUT: "its whole input (store format 1)",
    Evidence.FORMAT_1_LOOSE: "a short id or its conversation (store format 1)",
}


class Clues(NamedTuple):
    """What else is known about turns that have no record."""

    missed_a_read: bool
    store_is_failing: bool
    record_is_damaged: bool
    tenant_has_records: bool
    tenant: str
    """This request's label."""
    recorded_for: Mapping[int, str]
    """By position: the label of the tenant for whom this process remembers recording the turn."""
    other_tenant: str
    """One of those labels that is not this request's. A changed key also explains the turns that are not remembered."""


def explain_losses(restorer: Restorer, decisions: Sequence[Decision], lost: Sequence[int], clues: Clues) -> str:
    """One clause for each reason, which names the first of the `lost` turns that it holds for."""
    by_reason: dict[str, list[int]] = {}
    for position in lost:
        by_reason.setdefault(reason_for_loss(restorer, position, decisions[position], clues), []).append(position)
    clauses = []
    for reason, (first, *others) in by_reason.items():
        more = f" and {len(others)} more" if others else ""
        clauses.append(f"{_name_turn(restorer.history, first)}{more} went without reasoning: {reason}")
    return "; ".join(clauses)


def explain_refusal(restorer: Restorer, decisions: Sequence[Decision], complaint: Complaint, losses: str) -> str:
    if not restorer.is_upstream and complaint.fault in (Fault.UNKNOWN, Fault.UNLISTED):
        return "the app refused a field of an earlier turn"
    answer = "refused the request" if complaint.fault is Fault.UNLISTED else f"answered '{complaint}'"
    foreign = Counter(each.other_origin for each in decisions if each.other_origin and each.fields)
    clauses = [f"{count} of {len(decisions)} turns held state issued by {other}" for other, count in foreign.items()]
    why = "; ".join(filter(None, [losses, *clauses])) or "no turn lacked its state"
    return f"{restorer.origin} {answer}; {why}"


def evidence_lines(history: History, decisions: Sequence[Decision]) -> Iterator[str]:
    for position, decision in enumerate(decisions):
        match = decision.match
        if match.record and match.evidence:
            found = f"found by {_EVIDENCE[match.evidence]}, issued by {match.record.origin}"
        else:
            found = "several records fit" if match.is_tie else "no record"
        names = " ".join(dict.fromkeys(printable(field.name) for field in decision.fields)) or "no field"
        yield f"{_name_turn(history, position)}: {decision.outcome or 'unchanged'}, {found}, sent with {names}"


def _name_turn(history: History, position: int) -> str:
    tools = list(dict.fromkeys(printable(call.name) for call in history.turns[position].turn.calls))
    return f"assistant turn {position + 1} ({', '.join(tools[:_NAMED_TOOLS]) or 'text'})"


def reason_for_loss(restorer: Restorer, position: int, decision: Decision, clues: Clues) -> str:
    if decision.match.is_tie:
        return "several records fit, and a wrong value is worse than none"
    if not (record := decision.match.record):
        return _why_no_record(position, clues, has_long_id=bool(restorer.conversation.ids[position]))
    if decision.recorded:
        return "the vendor would not take it there, as after a gap in Claude's thinking"
    if not restorer.is_upstream:
        return "no tap saw the upstream call, and the client was not shown it under this model name"
    if restorer.is_same_family(record):
        return f"it was issued by {record.origin}, and the history has changed since (see the option `same_origin`)"
    return f"it was issued by {record.origin}, another family of models"


def _why_no_record(position: int, clues: Clues, *, has_long_id: bool) -> str:
    recorded_for = clues.recorded_for.get(position, clues.other_tenant)
    if recorded_for and recorded_for != clues.tenant:
        return (
            f"it was recorded for tenant {recorded_for}, and this request comes from tenant {clues.tenant}, "
            "so the API key has changed, or whatever else names the tenant (see the option `tenant`)"
        )
    if clues.missed_a_read or (clues.store_is_failing and not recorded_for):  # the cache has what we recorded
        return "the store is failing"
    if clues.record_is_damaged:
        return "a record is damaged"
    if recorded_for:
        is_gone = "its record has left the store, by age, size or a purge"
        return is_gone if has_long_id else f"it has no long id and the client changed what came before, or {is_gone}"
    if not clues.tenant_has_records:
        return (
            "this tenant has no records for this model, so its API key or the secret has changed, "
            "the store is new or was emptied, or the conversation began elsewhere"
        )
    elsewhere = (
        "it was made elsewhere, under another API key or secret, or by a model without reasoning, "
        "or the store has lost or dropped it"
    )
    if has_long_id:
        return f"no record has its id, so {elsewhere}, or the client has changed both the id and what came before"
    return f"it has no long id and no record fits, so the client has changed it or what came before, or {elsewhere}"
