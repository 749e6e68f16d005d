"""One call to a model, from either side. The ledger decides, and this does the reading, writing and reporting."""

from collections.abc import Sequence

from ..dialects.ids import IdTagger
from ..dialects.turns import Turn
from ..events import EventKind
from ..ledger.attempts import Attempts
from ..ledger.history import History
from ..ledger.keys import Key
from ..ledger.matching import Match, ids_to_file
from ..ledger.origins import Origin
from ..ledger.records import Kind, Record
from ..ledger.restore import Decision, Restorer
from .context import RequestContext


class ModelCall:
    """Call `prepare`, send `body` for as long as `retry` says so, `conclude`, and `record` the reply's turns.

    A fault of ours is reported, and leaves the request as it was.
    """

    def __init__(self, context: RequestContext, history: History, origin: Origin, *, is_upstream: bool) -> None:
        self.context, self.history = context, history
        self._restorer = Restorer(history, context.client, origin, context.worker.origins, is_upstream=is_upstream)
        self._attempts: Attempts | None = None
        self._ids_to_file: list[tuple[Record, list[Key]]] = []

    @property
    def body(self) -> bytes | None:
        """What to send in place of the request's own bytes, if anything."""
        return self._attempts.body if self._attempts and self._attempts.is_edited else None

    @property
    def has_additions(self) -> bool:
        return bool(self._attempts and self._attempts.has_additions)

    async def prepare(self) -> None:
        context, restorer, worker = self.context, self._restorer, self.context.worker
        try:
            plan = await worker.planner.plan(restorer, self._decide, self._may_have_records)
            plan = plan.without_gaps(restorer, context.our_thinking)
            self._attempts = Attempts(restorer, plan, recover=worker.recover, observe=worker.observe)
        except Exception as error:
            context.report_fault(error, "restoring")
            return
        if plan.adds_thinking and not restorer.is_upstream:
            context.our_thinking.update(*[decision.adds for decision in plan.decisions])

    async def _decide(self, positions: Sequence[int], earlier: Sequence[Match], trusts_cache: bool) -> list[Decision]:
        if not positions:
            return []
        restorer, conversation = self._restorer, self._restorer.conversation
        records = self.context.records
        lookups, found = await records.look_up(conversation, positions, restorer.kind, trusts_cache=trusts_cache)
        decisions = restorer.decide(lookups, found, earlier)
        self._ids_to_file = ids_to_file(conversation, lookups, found, [decision.match for decision in decisions])
        return decisions

    def _has_records(self) -> bool:
        return self.context.records.has_marker(self._restorer.kind)

    def _may_have_records(self) -> bool:
        return self._has_records() or self.context.records.has_missed_a_read

    def wants_error(self, status: int) -> bool:
        return bool(self._attempts and self._attempts.wants_error(status))

    def retry(self, status: int, error: bytes) -> bool:
        """Whether `body` is now something else that is worth sending."""
        if self._attempts is None:
            return False
        try:
            return self._attempts.retry(status, error)
        except Exception as fault:
            self.context.report_fault(fault, "recovering")
            self._attempts = None
            return True

    async def conclude(self, status: int) -> None:
        """The last answer has come. Report what was done, and store what was learnt."""
        context, attempts, is_accepted = self.context, self._attempts, 200 <= status < 300
        if attempts is None or not attempts.plan.decisions:
            return
        try:
            store_is_failing = context.worker.repository.store.is_failing
            for kind, count, detail in attempts.events(is_accepted=is_accepted, store_is_failing=store_is_failing):
                context.report(kind, count, self.history.dialect.name, detail)
            if self._ids_to_file:
                await context.records.add_keys(self._ids_to_file)
            if is_accepted and attempts.remedied:
                context.worker.planner.forget_plan(self._restorer)
                await context.records.save(attempts.remedy_records(), self._restorer.kind)
        except Exception as error:
            context.report_fault(error, "concluding")

    def tagger(self) -> IdTagger:
        histories = [each.call_ids for each in {self.history, self.context.client} if each]
        issues_state = self._expects_state or self._has_records()
        return IdTagger(histories, issues_state=issues_state, is_on=self.context.worker.tag_ids)

    @property
    def _parent(self) -> int:
        return self._attempts.plan.last_stamp if self._attempts else 0

    @property
    def _expects_state(self) -> bool:
        return bool(self._parent or self.history.document.view.asks_for_state)

    async def record(self, turns: Sequence[Turn], kind: Kind | None = None) -> None:
        """Store the turns of the reply."""
        context, restorer = self.context, self._restorer
        with_fields = [turn for turn in turns if turn.fields]
        # A turn without fields needs a record that says so, or it could be given those of a twin.
        # A vendor that never issues a field costs no write.
        if len(with_fields) < len(turns) and not (
            self._expects_state or await context.records.read_marker(restorer.kind)
        ):
            turns = with_fields
        if not turns:
            return
        more = {"parent": self._parent, "after_remedy": bool(self._attempts and self._attempts.remedied)}
        position, filed_as = len(self.history.turns), restorer.kind if kind is None else kind
        records = [
            restorer.conversation.new_record(filed_as, position, each, restorer.origin, **more) for each in turns
        ]
        await context.records.save(records, restorer.kind)
        if with_fields:
            event = EventKind.FORWARDED if kind is Kind.ADDED else EventKind.RECORDED
            context.report(event, len(with_fields), self.history.dialect.name)
