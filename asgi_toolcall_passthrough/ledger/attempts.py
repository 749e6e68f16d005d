"""The bodies that one model call tries: the planned one, then remedies, then the one without our additions."""

from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from ..dialects.refusals import Complaint, Fault, read_complaint
from ..events import EventKind
from .explain import explain_refusal
from .fields import digest_fields
from .keys import NewRecord
from .plan import Plan
from .records import Kind
from .recovery import RefusedTurn, Remedy, prescribe
from .restore import Restorer

AS_REMEMBERED = "as remembered"
"""The detail for a remedy that an earlier request has found, and warned of."""
_MAX_REMEDIES = 2
_CHANGES = (EventKind.RESTORED, EventKind.REPLACED, EventKind.CARRIED, EventKind.REMOVED, EventKind.RECOVERED)
_BAD_REQUEST = frozenset({400, 422})
_REVERTS_UPSTREAM = frozenset(range(400, 500)) - {408, 429}
RETRIED_AT_EDGE_1 = _BAD_REQUEST | {413}
"""Fewer, since there each attempt is a whole call of the app."""
_MAY_HOLD_A_REFUSAL = _REVERTS_UPSTREAM | {429, 500}
"""Gateways between us and the vendor have been seen to turn its 400 into those two."""


class Attempts:
    def __init__(self, restorer: Restorer, plan: Plan, *, recover: bool, observe: bool) -> None:
        self.plan = self.first_plan = plan
        self.body = restorer.history.document.body if observe else plan.body(restorer)
        """What to send next."""
        self.remedied: set[int] = set()
        """The turns that were given a remedy, or that do without our additions."""
        self._restorer, self._recover, self._observe = restorer, recover and not observe, observe
        self._refused: list[bytes] = []
        self._remedies_tried = 0
        self._complaint: Complaint | None = None
        """The first refusal that a table has."""
        self._answered: Complaint | None = None
        """The last refusal that a remedy was tried for."""
        self._is_reverted = False

    @property
    def has_additions(self) -> bool:
        """The body has more of ours than the taking out of what we gave the client."""
        is_changed = self._restorer.may_take_back or not self.plan.outcomes.keys().isdisjoint(_CHANGES)
        return is_changed and not (self._observe or self._is_reverted)

    def wants_error(self, status: int) -> bool:
        if self._restorer.is_upstream:
            statuses = _MAY_HOLD_A_REFUSAL
        else:  # the others cannot be retried there, but can be remembered
            statuses = _REVERTS_UPSTREAM if self.has_additions else RETRIED_AT_EDGE_1
        return status in statuses and bool(self.plan.decisions)

    def retry(self, status: int, error: bytes) -> bool:
        """The body was refused. Whether `body` is now another that is worth sending."""
        if not (self._restorer.is_upstream or status in RETRIED_AT_EDGE_1):
            return False
        self._refused.append(self.body)
        complaint = read_complaint(error, self._restorer.history.dialect.refusals)
        may_revert = status in _REVERTS_UPSTREAM
        if complaint.fault is Fault.UNLISTED and status not in _BAD_REQUEST:
            return may_revert and self._revert()
        is_typed_proxy = not self._restorer.is_upstream and self._refuses_form(status, complaint)
        return (
            (is_typed_proxy and self._try_remedies(complaint, self._for_edge_2_to_put_back()))
            or (not self._is_the_proxys_right(complaint) and self._try_remedies(complaint, self._prescribed(complaint)))
            or (may_revert and self._revert())
        )

    def after_late_refusal(self, error: bytes) -> bool:
        """The refusal came too late to try again, as inside a 200. Whether there is a plan for the client's retry."""
        self._refused.append(self.body)
        complaint = read_complaint(error, self._restorer.history.dialect.refusals)
        if complaint.fault is Fault.UNLISTED:
            return False
        self._complaint = complaint
        # There is one chance, and a request that would work without us must work then.
        if complaint.fault is not Fault.MISSING and self._revert():
            return True
        return self._try_remedies(complaint, self._prescribed(complaint))

    def after_crash(self) -> bool:
        """The app failed at edge 1. Whether there is a plan for the client's own retry."""
        self._refused.append(self.body)
        records = (decision.match.record for decision in self.plan.decisions)
        return all(record.kind is not Kind.SHOWN for record in records if record) and self._revert()

    # At edge 1, the refusal may be the proxy's own

    def _refuses_form(self, status: int, complaint: Complaint) -> bool:
        names = {field.name for decision in self.plan.decisions for field in decision.fields}
        is_unlisted = complaint.fault is Fault.UNLISTED and (status == 422 or any(map(complaint.mentions, names)))
        return is_unlisted or complaint.fault is Fault.UNKNOWN

    def _for_edge_2_to_put_back(self) -> dict[int, Remedy]:
        """Take out what a tap has recorded."""
        return {
            position: Remedy([])
            for position, decision in enumerate(self.plan.decisions)
            if decision.fields and (record := decision.match.record) and record.kind is not Kind.SHOWN and record.fields
        }

    def _is_the_proxys_right(self, complaint: Complaint) -> bool:
        """It may forbid a key, unless we could have put the key there."""
        if self._restorer.is_upstream or complaint.fault is not Fault.UNKNOWN:
            return False
        adopt = self._restorer.history.dialect.adopt
        on_calls = (field for each in self.plan.decisions for field in each.fields if field.call is not None)
        is_signature = any(complaint.mentions(field.name) and adopt(field) for field in on_calls)
        return not is_signature and not any(each.match.record for each in self.first_plan.decisions)

    # Other bodies

    def _prescribed(self, complaint: Complaint) -> dict[int, Remedy]:
        history = self._restorer.history
        first_current, ranges = history.after_last_user_message(), history.entry_ranges()
        turns = [
            RefusedTurn(
                history.turns[position].turn,
                decision.fields,
                decision.recorded,
                ranges[position],
                is_current=position >= first_current,
                is_foreign=decision.other_origin is not None,
            )
            for position, decision in enumerate(self.plan.decisions)
        ]
        if complaint.fault is not Fault.UNLISTED:
            self._complaint = self._complaint or complaint
        return prescribe(complaint, turns, history.dialect, self._remedies_tried)

    def _try_remedies(self, complaint: Complaint, remedies: Mapping[int, Remedy]) -> bool:
        if not (remedies and self._recover and self._remedies_tried < _MAX_REMEDIES) or self._is_reverted:
            return False
        decisions = self.plan.decisions.copy()
        for position, remedy in remedies.items():
            decision = replace(decisions[position], fields=remedy.fields, outcome=EventKind.RECOVERED, reverts=0)
            decision.thinking_off |= remedy.thinking_off
            decision.new_ids = {**decision.new_ids, **remedy.new_ids}
            decisions[position] = self._restorer.writer.written(position, decision)
        if not self._try(Plan(decisions)):
            return False
        self._remedies_tried += 1
        self.remedied |= remedies.keys()
        self._answered = complaint
        return True

    def _revert(self) -> bool:
        """The last resort, so that we never make a working request fail."""
        if not self.has_additions:
            return False
        restorer, first = self._restorer, self.first_plan
        reverts = 1 + max((each.reverts for each in first.decisions), default=0)
        decisions = [
            restorer.writer.written(position, restorer.reverted(position, decision, reverts))
            for position, decision in enumerate(first.decisions)
        ]
        if not self._try(Plan(decisions)):
            return False
        self._is_reverted = True
        self.remedied = {
            position
            for position, (old, new) in enumerate(zip(first.decisions, decisions, strict=True))
            if (old.edits, old.thinking_off) != (new.edits, new.thinking_off)
        }
        return True

    def _try(self, plan: Plan) -> bool:
        body = plan.body(self._restorer)
        if body in self._refused:
            return False
        self.plan, self.body = plan, body
        return True

    # Afterwards

    def remedy_records(self, *, is_late: bool = False) -> list[NewRecord]:
        """`is_late`: no reply will be recorded, so the last turn's record must tell other workers to look for these."""
        restorer, records, last = self._restorer, [], len(self.plan.decisions) - 1
        # A router may send the client's retry to another host, and that retry must work.
        is_for_any_host = is_late and self._is_reverted and restorer.is_upstream
        origin = restorer.origin.on_any_host() if is_for_any_host else restorer.origin
        for position in sorted(self.remedied | ({last} if is_late else set())):
            decision = self.plan.decisions[position]
            record = restorer.conversation.new_record(
                Kind.REMEDY,
                position,
                replace(
                    restorer.history.turns[position].turn, fields=() if decision.reverts else tuple(decision.fields)
                ),
                origin,
                subject=digest_fields(decision.before_remedy) if position in self.remedied else b"",
                thinking_off=decision.thinking_off,
                new_ids=dict(decision.new_ids),
                reverts=decision.reverts,
                after_remedy=is_late and position == last,
            )
            records.append(record)
        return records

    def is_refused_for_no_known_reason(self, status: int) -> bool:
        """Gateways put their own words in place of the vendor's."""
        return status in _BAD_REQUEST and not self._complaint

    def events(self, status: int, *, losses: Callable[[], str]) -> Iterator[tuple[EventKind, int, str]]:
        """What was done, once the last answer has come: each event's kind, count and detail.

        `losses` says which turns had no state to send, and why.
        """
        is_accepted = 200 <= status < 300
        if self._is_reverted and is_accepted:
            yield EventKind.REVERTED, 1, f"{self._restorer.origin} took the request only without our edits"
            return
        for outcome, count in self.plan.outcomes.items():
            if outcome is not EventKind.RECOVERED:
                yield outcome, count, "observed only" if self._observe else ""
        recovered, complaint = self.plan.outcomes.get(EventKind.RECOVERED, 0), self._complaint or self._answered
        if self._complaint and not is_accepted:
            why = explain_refusal(self._restorer, self.first_plan.decisions, self._complaint, losses())
            yield EventKind.REFUSED, 1, why + "; observe=True changes nothing" * self._observe
        elif recovered and is_accepted:
            why = (
                explain_refusal(self._restorer, self.first_plan.decisions, complaint, losses())
                if complaint
                else AS_REMEMBERED
            )
            yield EventKind.RECOVERED, recovered, why
