"""Say why a vendor did not get what it wanted, without quoting it or any value."""

from collections import Counter

from ..dialects.refusals import Complaint, Fault
from ..events import EventKind
from .plan import Plan
from .restore import Restorer


def explain(restorer: Restorer, plan: Plan, complaint: Complaint, *, store_is_failing: bool) -> str:
    if not restorer.is_upstream and complaint.fault in (Fault.UNKNOWN, Fault.UNLISTED):
        return "the app refused a field of an earlier turn"
    lost = "the store is failing" if store_is_failing else "no record (expired, never seen here, or another tenant's)"
    reasons: Counter[str] = Counter()
    for decision in plan.decisions:
        if decision.other_origin:
            reasons[f"issued by {decision.other_origin}"] += 1
        elif decision.outcome is EventKind.WITHHELD:
            reasons["left out to keep the order of thinking valid"] += 1
        elif decision.outcome is EventKind.AMBIGUOUS:
            reasons["several records fit"] += 1
        elif not decision.stamp:
            reasons[lost] += 1
    why = "; ".join(f"{count} of {len(plan.decisions)} turns: {reason}" for reason, count in reasons.items())
    answer = "refused the request" if complaint.fault is Fault.UNLISTED else f"answered '{complaint}'"
    return f"{restorer.origin} {answer}; {why or 'every turn had its record'}"
