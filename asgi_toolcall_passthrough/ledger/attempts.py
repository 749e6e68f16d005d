"""The bodies that one model call tries: the planned one, then remedies, then the one without our additions."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from ..dialects import refusals
from ..dialects.refusals import Complaint, Fault, read_complaint
from ..events import EventKind
from .fields import digest_fields
from .keys import NewRecord
from .plan import Plan
from .records import Kind
from .recovery import RefusedTurn, prescribe
from .restore import Restorer

_MAX_REMEDIES = 2
_CHANGES = (EventKind.RESTORED, EventKind.REPLACED, EventKind.CARRIED, EventKind.REMOVED, EventKind.RECOVERED)


class Attempts:
    def __init__(self, restorer: Restorer, plan: Plan, *, recover: bool, observe: bool) -> None:
        self.plan = self._first_plan = plan
        self.body = restorer.history.document.body if observe else plan.body(restorer)
        """What to send next."""
        self.remedied: set[int] = set()
        """The turns that were given a remedy."""
        self._restorer, self._recover, self._observe = restorer, recover and not observe, observe
        self._refused: list[bytes] = []
        self._remedies_tried = 0
        self._complaint: Complaint | None = None
        self._is_reverted = False

    @property
    def is_edited(self) -> bool:
        return self.body is not self._restorer.history.document.body

    @property
    def has_additions(self) -> bool:
        """The edit does more than take out what we gave the client."""
        return self.is_edited and not self.plan.outcomes.keys().isdisjoint(_CHANGES)

    def wants_error(self, status: int) -> bool:
        return status in refusals.STATUSES and bool(self.plan.decisions)

    def retry(self, status: int, error: bytes) -> bool:
        """The body was refused. Whether `body` is now another that is worth sending."""
        self._refused.append(self.body)
        complaint = read_complaint(error, self._restorer.history.dialect.refusals)
        if complaint and self._is_the_proxys_right(complaint):
            complaint = None
        self._complaint = self._complaint or complaint
        may_remedy = self._recover and self._remedies_tried < _MAX_REMEDIES
        return bool(complaint and may_remedy and self._remedy(complaint)) or self.revert(status)

    def _is_the_proxys_right(self, complaint: Complaint) -> bool:
        """At edge 1 it may be the proxy that forbids a key. It may, unless we could have put the key there."""
        if self._restorer.is_upstream or complaint.fault is not Fault.UNKNOWN:
            return False
        adopt = self._restorer.history.dialect.adopt
        on_calls = (field for each in self.plan.decisions for field in each.fields if field.call is not None)
        is_signature = any(complaint.mentions(field.name) and adopt(field) for field in on_calls)
        return not is_signature and not any(each.match.record for each in self._first_plan.decisions)

    def _remedy(self, complaint: Complaint) -> bool:
        restorer, decisions = self._restorer, self.plan.decisions.copy()
        remedies = prescribe(complaint, self._refused_turns(), restorer.history.dialect, self._remedies_tried)
        for position, remedy in remedies.items():
            decision = replace(decisions[position], fields=remedy.fields, outcome=EventKind.RECOVERED)
            decision.thinking_off |= remedy.thinking_off
            decisions[position] = restorer.written(position, decision)
        if not (remedies and self._try(Plan().extended(restorer, decisions))):
            return False
        self._remedies_tried += 1
        self.remedied |= remedies.keys()
        return True

    def revert(self, status: int) -> bool:
        """The last resort, so that we never make a working request fail."""
        if status not in refusals.CAN_BE_OUR_DOING or not self.has_additions:
            return False
        restorer = self._restorer
        if not self._try(Plan().extended(restorer, map(restorer.unchanged, range(len(self.plan.decisions))))):
            return False
        self._is_reverted = True
        self.remedied.clear()
        return True

    def _try(self, plan: Plan) -> bool:
        body = plan.body(self._restorer)
        if body in self._refused:
            return False
        self.plan, self.body = plan, body
        return True

    def _refused_turns(self) -> list[RefusedTurn]:
        history = self._restorer.history
        base = history.document.base
        return [
            RefusedTurn(
                placed.turn,
                decision.fields,
                decision.recorded,
                range(base + placed.extent.start, base + placed.extent.stop),
                is_current=placed.user_turn == history.user_turn,
            )
            for placed, decision in zip(history.turns, self.plan.decisions, strict=True)
        ]

    def remedy_records(self) -> list[NewRecord]:
        """To be stored if the vendor has taken the body."""
        restorer, records = self._restorer, []
        for position in sorted(self.remedied):
            decision = self.plan.decisions[position]
            turn = replace(restorer.history.turns[position].turn, fields=tuple(decision.fields))
            more = {"subject": digest_fields(decision.before_remedy), "thinking_off": decision.thinking_off}
            records.append(restorer.conversation.new_record(Kind.REMEDY, position, turn, restorer.origin, **more))
        return records

    def events(self, *, is_accepted: bool, store_is_failing: bool) -> Iterator[tuple[EventKind, int, str]]:
        """What was done, once the last answer has come: each event's kind, count and detail."""
        for outcome, count in self.plan.outcomes.items():
            if outcome is not EventKind.RECOVERED:
                yield outcome, count, "observed only" if self._observe else ""
        recovered = self.plan.outcomes.get(EventKind.RECOVERED, 0)
        if self._complaint and not is_accepted:
            yield EventKind.REFUSED, 1, self._explain(self._complaint, store_is_failing)
        elif recovered and is_accepted:
            why = self._explain(self._complaint, store_is_failing) if self._complaint else "as remembered"
            yield EventKind.RECOVERED, recovered, why
        if self._is_reverted and is_accepted:
            yield EventKind.REVERTED, 1, f"{self._restorer.origin} took the request only without our edits"

    def _explain(self, complaint: Complaint, store_is_failing: bool) -> str:
        """Why the vendor did not get what it wanted."""
        if not self._restorer.is_upstream and complaint.fault is Fault.UNKNOWN:
            return "the app refused a field that the client echoed"
        lost = (
            "the store is failing" if store_is_failing else "no record (expired, never seen here, or another tenant's)"
        )
        decisions = self._first_plan.decisions
        reasons: Counter[str] = Counter()
        for decision in decisions:
            if decision.other_origin:
                reasons[f"issued by {decision.other_origin}"] += 1
            elif decision.outcome is EventKind.WITHHELD:
                reasons["left out to keep the order of thinking valid"] += 1
            elif decision.outcome is EventKind.AMBIGUOUS:
                reasons["several records fit"] += 1
            elif not decision.stamp:
                reasons[lost] += 1
        why = "; ".join(f"{count} of {len(decisions)} turns: {reason}" for reason, count in reasons.items())
        observed = "observe=True changes nothing; " if self._observe else ""
        return f"{self._restorer.origin} answered '{complaint}'; {observed}{why or 'every turn had its record'}"
