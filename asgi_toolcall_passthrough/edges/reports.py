"""The events of one model call."""

import logging

from ..events import EventKind, logger
from ..ledger.attempts import AS_REMEMBERED, Attempts
from ..ledger.explain import evidence_lines
from ..ledger.records import Kind
from ..ledger.restore import Restorer
from .context import RequestContext
from .losses import Losses, is_repeat

_OUTCOMES = frozenset(
    {EventKind.INTACT, EventKind.RESTORED, EventKind.REPLACED, EventKind.WITHHELD, EventKind.AMBIGUOUS}
)


class CallReports:
    def __init__(self, context: RequestContext, restorer: Restorer) -> None:
        self.loss_mark = b""
        """If turns were lost: what the reply's record is to say of that."""
        self.loss_reason = 0
        """And what this process is to remember with the reply."""
        self._context, self._restorer, self._source = context, restorer, context.source

    def event(self, kind: EventKind, count: int, detail: str = "", *, is_known: bool = False) -> None:
        history = self._restorer.history
        # Clients try a refused request again and again.
        is_known |= kind is EventKind.REFUSED and is_repeat(self._context, (history.inputs[-1], detail))
        is_known |= detail == AS_REMEMBERED
        self._context.report(kind, count, history.dialect.name, detail, self._source, is_repeat=is_known)

    def outcomes(self, attempts: Attempts, status: int) -> None:
        """A turn counts once, at the edge that is nearest to the vendor."""
        context, restorer = self._context, self._restorer
        is_left_to_edge_2 = not restorer.is_upstream and self._expects_a_tap(attempts)
        by_edge_1 = context.client_edit.plan.outcomes if restorer.may_take_back and context.client_edit else {}

        for kind, count, detail in attempts.events(status, losses=lambda: self._first_losses(attempts).explain()):
            if is_left_to_edge_2 and kind in _OUTCOMES:
                continue
            for done in (EventKind.RESTORED, EventKind.REPLACED) if kind is EventKind.INTACT else ():
                if share := min(count, by_edge_1.get(done, 0)):
                    self.event(done, share)
                    count -= share
            if kind is EventKind.RECOVERED and attempts.remedied and (losses := self._first_losses(attempts)).positions:
                self.loss_reason = losses.reason
                self.event(kind, count, detail, is_known=losses.goes_on())
            elif count:
                self.event(kind, count, detail)
        if restorer.is_upstream and attempts.is_refused_for_no_known_reason(status):
            self._warn_of(Losses(context, restorer, attempts.first_plan, vendor_has_state=False))
        if not is_left_to_edge_2 and logger.isEnabledFor(logging.DEBUG):
            for line in evidence_lines(restorer.history, attempts.plan.decisions):
                logger.debug("%s (%s)", line, self._source)

    def _first_losses(self, attempts: Attempts) -> Losses:
        """Those of a request that the vendor has refused for want of state."""
        return Losses(self._context, self._restorer, attempts.first_plan, vendor_has_state=True)

    def _expects_a_tap(self, attempts: Attempts) -> bool:
        """A proxy can start its reply before it calls upstream. Then the last turn tells where that call will go."""
        last = attempts.plan.decisions[-1].match.record
        is_expected = last and last.kind is not Kind.SHOWN and not self._context.missed_a_call
        return bool(self._context.upstream_status or is_expected)

    def losses(self, attempts: Attempts, *, vendor_has_state: bool) -> None:
        """Call it with the reply, which may be the first sign that the vendor issues state."""
        if self.loss_mark or not attempts.plan.decisions:
            return
        losses = Losses(self._context, self._restorer, attempts.plan, vendor_has_state=vendor_has_state)
        self._warn_of(losses, is_said=bool(attempts.remedied))  # by the remedy's own warning

    def _warn_of(self, losses: Losses, *, is_said: bool = False) -> None:
        if losses.positions:
            is_news, self.loss_mark = losses.take_as_reported()
            self.loss_reason = self.loss_reason or losses.reason
            if is_news and not is_said:
                self.event(EventKind.LOST, len(losses.positions), losses.explain())
