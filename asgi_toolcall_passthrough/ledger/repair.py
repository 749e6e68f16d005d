"""One call to a model: the bytes to send, what to send if they are refused, and the record of the reply."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from ..dialects import refusals
from ..dialects.refusals import Complaint, Fault, read_complaint
from ..dialects.turns import Turn
from ..events import EventKind
from .history import History
from .identity import Origin, content_rows
from .plan import Plan, Step, subject_of
from .planner import Planner
from .records import Kind
from .recovery import Case, prescribe
from .visit import Visit

_MAX_REMEDIES = 2
_NO_PLAN = Plan()


class Repair:
    """Serves edges 2 and 3 and, with `Kind.SHOWN`, edges 1 and 4. A fault leaves the request alone."""

    def __init__(self, visit: Visit, history: History, origin: Origin, kind: Kind) -> None:
        self.visit, self.history, self.origin = visit, history, origin
        self.body = self._original = history.document.body
        """What to send next."""
        self._kind = kind
        self._planner = Planner(visit, history, origin, kind)
        self._planned = self._plan = _NO_PLAN
        self._remedied: set[int] = set()
        self._attempts = 0
        self._complaint: Complaint | None = None
        self._reverted = self._original_was_sent = False

    async def prepare(self, *, blocking: bool) -> None:
        if not self.history.turns:
            return
        try:
            self._planned = self._plan = await self._planner.plan(blocking=blocking)
            if not self.visit.ledger.observe:
                self.body = self._build()
        except Exception as error:
            self._planned = self._plan = _NO_PLAN
            self.visit.report_fault(error, "restoring")
        if self._kind is Kind.SHOWN and self._plan.adds_thinking:
            self.visit.our_blocks.update(*[step.adds for step in self._plan.steps])

    @property
    def is_edited(self) -> bool:
        return self.body is not self._original

    @property
    def has_restored(self) -> bool:
        """The edit is more than taking out what edge 4 added."""
        return self.is_edited and any(
            step.outcome and (step.patch is not None or step.thinking_off) for step in self._plan.steps
        )

    def wants_error(self, status: int) -> bool:
        return status in refusals.STATUSES and bool(self._plan.steps)

    def retry(self, status: int, error: bytes) -> bool:
        """Whether `body` is now something else that is worth sending."""
        try:
            return self._retry(status, error)
        except Exception as fault:
            self.visit.report_fault(fault, "recovering")
            return self._revert(status)

    def _retry(self, status: int, error: bytes) -> bool:
        ledger = self.visit.ledger
        self._original_was_sent |= not self.is_edited
        complaint = read_complaint(error)
        if complaint and complaint.fault is Fault.UNKNOWN and self._kind is Kind.SHOWN and not self._is_ours(complaint):
            complaint = None
        self._complaint = self._complaint or complaint
        if complaint and ledger.recover and not ledger.observe and self._attempts < _MAX_REMEDIES:
            remedies = prescribe(complaint, self._cases(), self.history.dialect, self._attempts)
            steps, before = self._plan.steps.copy(), self._plan
            for at, (fields, thinking_off) in remedies.items():
                step = replace(steps[at], fields=fields, outcome=EventKind.RECOVERED)
                step.thinking_off |= thinking_off
                steps[at] = self._planner.write(self.history.turns[at], step)
            self._plan = Plan.of(self.history.turns, steps)
            body = self._build()
            if body != self.body and not (body == self._original and self._original_was_sent):
                self._attempts += 1
                self._remedied |= remedies.keys()
                self.body = body
                return True
            self._plan = before
        return self._revert(status)

    def _is_ours(self, complaint: Complaint) -> bool:
        """At edge 1 it may be the proxy that forbids a key. That is its right, unless we may have put the key there."""
        given = (field for step in self._plan.steps for field in step.fields if field.call is not None)
        is_signature = any(complaint.mentions(field.name) and self.history.dialect.adopt(field) for field in given)
        return is_signature or any(step.stamp or step.other_origin for step in self._planned.steps)

    def _revert(self, status: int) -> bool:
        if status not in refusals.CAN_BE_OUR_DOING or self._original_was_sent or not self.has_restored:
            return False
        self._reverted = self._original_was_sent = True
        self._remedied.clear()
        self._plan = Plan([Step(placed.turn.fields, None) for placed in self.history.turns])
        self.body = self._original
        return True

    def _cases(self) -> list[Case]:
        history = self.history
        return [
            Case(
                placed.turn,
                step.fields,
                step.recorded,
                range(history.lead + placed.start, history.lead + placed.stop),
                placed.question == history.question,
            )
            for placed, step in zip(history.turns, self._plan.steps, strict=True)
        ]

    def _build(self) -> bytes:
        history, plan = self.history, self._plan
        body = history.edited(plan.patches) if plan.patches.texts else self._original
        return history.dialect.without_thinking(body) if plan.thinking_off_in == history.question else body

    async def conclude(self, status: int, *, blocking: bool) -> None:
        """The last answer has come. Report what was done, and remember a remedy that worked."""
        if not self._plan.steps:
            return
        try:
            self._report(accepted=200 <= status < 300)
            if self._remedied and 200 <= status < 300 and not self._reverted:
                await self._remember(blocking)
        except Exception as error:
            self.visit.report_fault(error, "concluding")
        self.visit.keep_histories()

    def _report(self, *, accepted: bool) -> None:
        report, dialect = self.visit.report, self.history.dialect.name
        outcomes = self._plan.outcomes.copy()
        recovered = outcomes.pop(EventKind.RECOVERED, 0)
        detail = "observed only" if self.visit.ledger.observe else ""
        for outcome, count in outcomes.items():
            report(outcome, count, dialect, detail)
        if self._complaint and not accepted:
            report(EventKind.REFUSED, 1, dialect, self._explain())
        elif recovered and accepted:
            report(EventKind.RECOVERED, recovered, dialect, self._explain() if self._complaint else "as remembered")
        if self._reverted and accepted:
            report(EventKind.REVERTED, 1, dialect, f"{self.origin} took the request only without our edits")

    def _explain(self) -> str:
        """Why the vendor did not get what it wanted."""
        ledger = self.visit.ledger
        if self._kind is Kind.SHOWN and self._complaint and self._complaint.fault is Fault.UNKNOWN:
            return "the app refused a field that the client echoed"
        lost = "no record (expired, never seen here, or another tenant's)"
        if ledger.shelf.store.is_failing:
            lost = "the store is failing"
        reasons: Counter[str] = Counter()
        for step in self._planned.steps:
            if step.other_origin:
                reasons[f"issued by {step.other_origin}"] += 1
            elif step.outcome is EventKind.WITHHELD:
                reasons["left out to keep the order of thinking valid"] += 1
            elif step.outcome is EventKind.AMBIGUOUS:
                reasons["several records fit"] += 1
            elif not step.stamp:
                reasons[lost] += 1
        why = "; ".join(f"{count} of {len(self._planned.steps)} turns: {reason}" for reason, count in reasons.items())
        observed = "observe=True changes nothing; " if ledger.observe else ""
        return f"{self.origin} answered '{self._complaint}'; {observed}{why or 'every turn had its record'}"

    async def _remember(self, blocking: bool) -> None:
        history, filings = self.history, []
        for at in sorted(self._remedied):
            placed, step = history.turns[at], self._plan.steps[at]
            turn = replace(placed.turn, fields=tuple(step.fields))
            more = {"subject": subject_of(step.unremedied), "thinking_off": step.thinking_off}
            setting = history.setting_of(placed)
            filings.append(self.visit.filing(Kind.REMEDY, turn, setting, self.origin, history.dialect, **more))
        history.plans.pop(self._kind, None)
        self.visit.history_changed(history)
        await self.visit.file(filings, blocking=blocking)

    async def record(self, turns: Sequence[Turn], *, kind: Kind | None = None, blocking: bool) -> None:
        """File the turns of the reply."""
        history, visit = self.history, self.visit
        with_fields = sum([bool(turn.fields) for turn in turns])
        if with_fields < len(turns) and not await self._may_have_twins(turns, blocking):
            turns = [turn for turn in turns if turn.fields]
        if not turns:
            return
        more = {"parent": self._plan.stamp, "after_remedy": bool(self._remedied)}
        filed_as = self._kind if kind is None else kind
        filings = [
            visit.filing(filed_as, turn, history.setting, self.origin, history.dialect, **more) for turn in turns
        ]
        await visit.file(filings, blocking=blocking)
        if with_fields:
            if not self._plan.stamp:
                visit.ledger.cache.put(self.origin, True, 500)
            event = EventKind.FORWARDED if kind is Kind.ADDED else EventKind.RECORDED
            visit.report(event, with_fields, history.dialect.name)

    async def _may_have_twins(self, turns: Sequence[Turn], blocking: bool) -> bool:
        """Whether another run may have given the same turn a field. Then this one needs a record that it has none.

        A vendor that never issues a field costs no write.
        """
        visit, history = self.visit, self.history
        if history.turns:
            return bool(self._plan.stamp or visit.ledger.cache.get(self.origin))
        keys = [content_rows(visit.tenant, turn, history.setting)[-1].key for turn in turns]
        return any(filed.records for filed in (await visit.ledger.shelf.read(keys, blocking=blocking)).values())
