"""One call to a model, from either side. The ledger decides, and this does the reading and writing."""

from collections.abc import Callable, Coroutine, Sequence
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from ..dialects.ids import IdTagger, is_read_by_model
from ..dialects.turns import Turn
from ..events import EventKind
from ..ledger.attempts import Attempts
from ..ledger.client_side import ClientSide
from ..ledger.decision import Decision
from ..ledger.history import History
from ..ledger.keys import Key, NewRecord
from ..ledger.matching import MatchAt, ids_to_file
from ..ledger.origins import Origin
from ..ledger.records import Kind, Record
from ..ledger.restore import GIVE_UP_AFTER, Restorer
from ..ledger.steps import long_ids
from . import lanes
from .context import ClientEdit, RequestContext
from .losses import note_reply
from .reports import CallReports

P = ParamSpec("P")
T = TypeVar("T")


def _off_the_loop_if_long(
    method: Callable[Concatenate["ModelCall", P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["ModelCall", P], Coroutine[Any, Any, T]]:
    """For a method that may go over all turns."""

    @wraps(method)
    def run(call: "ModelCall", /, *args: P.args, **keywords: P.kwargs) -> Coroutine[Any, Any, T]:
        return lanes.going_over(call.history, partial(method, call, *args, **keywords))

    return run


class ModelCall:
    """Call `prepare`, send `body` for as long as `retry` says so, `conclude`, and `record` the reply's turns.

    A fault of ours is reported, and leaves the request as it was.
    """

    def __init__(
        self,
        context: RequestContext,
        history: History,
        body: bytes,
        origin: Origin,
        *,
        is_upstream: bool,
        makes_turn: bool,
    ) -> None:
        """`body` is what would be sent without us."""
        self.context, self.history, self.origin = context, history, origin
        self.makes_turn = makes_turn
        self._given, self._is_upstream = body, is_upstream
        self._kind = Kind.ISSUED if is_upstream else Kind.SHOWN
        self._restorer = Restorer(history, self._client_side(), origin, context.worker.origins, is_upstream=is_upstream)
        self._attempts: Attempts | None = None
        self._ids_to_file: list[tuple[Record, list[Key]]] = []
        self._reports = CallReports(context, self._restorer)

    def _client_side(self) -> ClientSide | None:
        client, edit = self.context.client, self.context.client_edit
        if client is None or client is self.history:
            return None
        return ClientSide(client, edit.plan.decisions if edit and edit.has_additions else ())

    @property
    def body(self) -> bytes | None:
        """What to send in place of the given bytes, if anything."""
        return self._attempts.body if self._attempts and self._attempts.body is not self._given else None

    @property
    def edit(self) -> ClientEdit | None:
        attempts = self._attempts
        return ClientEdit(attempts.body, attempts.plan, attempts.has_additions) if attempts and self.body else None

    @property
    def has_additions(self) -> bool:
        return bool(self._attempts and self._attempts.has_additions)

    @property
    def needs_remedies(self) -> bool:
        return bool(self._attempts and EventKind.RECOVERED in self._attempts.plan.outcomes)

    # Before the reply

    async def prepare(self) -> None:
        await lanes.rewriting(self.history, self._prepare)

    async def _prepare(self) -> None:
        context, restorer, worker = self.context, self._restorer, self.context.worker
        try:
            plan = await worker.planner.plan(restorer, self._decide, self._may_have_records)
            plan = plan.without_gaps(restorer, context.our_thinking)
            self._attempts = Attempts(restorer, plan, recover=worker.recover, observe=worker.observe)
        except Exception as error:
            context.report_fault(error, "restoring")
            return
        if not self._is_upstream:
            context.our_thinking.update(*plan.added_thinking)

    async def _decide(self, positions: Sequence[int], earlier: MatchAt, trusts_cache: bool) -> list[Decision]:
        return await lanes.deciding(len(positions), partial(self._look_up_and_decide, positions, earlier, trusts_cache))

    async def _look_up_and_decide(
        self, positions: Sequence[int], earlier: MatchAt, trusts_cache: bool
    ) -> list[Decision]:
        restorer, conversation = self._restorer, self._restorer.conversation
        # This may be the client's retry after another worker has met a refusal inside a stream.
        may_be_retry = self.history.document.view.stream
        lookups, found = await self.context.records.look_up(
            conversation, positions, restorer.kinds, trusts_cache=trusts_cache, rereads_last=bool(may_be_retry)
        )
        decisions = restorer.decide(lookups, found, earlier)
        self._ids_to_file = ids_to_file(conversation, lookups, found, [decision.match for decision in decisions])
        return decisions

    def _may_have_records(self) -> bool:
        return self.context.records.has_any() or self.context.records.has_missed_a_read

    def wants_error(self, status: int) -> bool:
        return bool(self._attempts and self._attempts.wants_error(status))

    @_off_the_loop_if_long
    async def retry(self, status: int, error: bytes) -> bool:
        """Whether `body` is now something else that is worth sending."""
        if self._attempts is None:
            return False
        try:
            return self._attempts.retry(status, error)
        except Exception as fault:
            was_edited = self.body is not None
            self.give_up(fault, "recovering")
            return was_edited

    def give_up(self, fault: Exception, doing: str) -> None:
        """From now on, send the given bytes."""
        self.context.report_fault(fault, doing)
        self._attempts = None

    @_off_the_loop_if_long
    async def conclude(self, status: int) -> None:
        """The last answer has come. Report what was done, and store what was learnt."""
        context, attempts, is_accepted = self.context, self._attempts, 200 <= status < 300
        if attempts is None or not attempts.plan.decisions:
            return
        try:
            self._reports.outcomes(attempts, status)
            if self._ids_to_file:
                await context.records.add_keys(self._ids_to_file)
            if is_accepted and attempts.remedied:
                await self._remember(attempts.remedy_records())
        except Exception as error:
            context.report_fault(error, "concluding")

    async def _remember(self, remedies: Sequence[NewRecord]) -> None:
        self.context.worker.planner.forget_plan(self._restorer)
        await self.context.records.save(remedies, self._kind)

    @_off_the_loop_if_long
    async def note_late_refusal(self, error: bytes) -> bool:
        """Whether it is a known one, for which the client's retry has a remedy."""
        attempts = self._attempts
        try:
            if not (attempts and attempts.plan.decisions and attempts.after_late_refusal(error)):
                return False
            await self._remember(attempts.remedy_records(is_late=True))
        except Exception as fault:
            self.context.report_fault(fault, "recovering")
            return False
        detail = f"{self.origin} refused a field too late for us to try again; the client's retry will go without it"
        self._reports.event(EventKind.REFUSED, 1, detail)
        return True

    @_off_the_loop_if_long
    async def note_crash(self) -> None:
        """The app failed before it called upstream, perhaps on what edge 1 added. Edge 2 can add that instead."""
        try:
            attempts = None if self._is_upstream or self.context.upstream_status else self._attempts
            if attempts and attempts.after_crash():
                await self._remember(attempts.remedy_records(is_late=True))
        except Exception as error:
            self.context.report_fault(error, "concluding")

    # The reply

    def tagger(self) -> IdTagger:
        histories = [each for each in (self.history, self.context.client) if each]
        return IdTagger(
            lambda call_id: any(call_id in each.call_ids for each in histories),
            issues_state=self.expects_state,
            is_on=self.context.worker.tag_ids,
        )

    @property
    def expects_state(self) -> bool:
        """Whether the vendor is known to issue state."""
        is_sure = self._parent or self.history.document.view.asks_for_state
        return bool(is_sure) or self.context.records.has_marker(Kind.ISSUED if self._is_upstream else self._kind)

    @property
    def _parent(self) -> int:
        return self._attempts.plan.last_stamp() if self._attempts else 0

    def new_record(self, kind: Kind, turn: Turn, **more: Any) -> NewRecord:
        """For a turn of the reply."""
        more = {"parent": self._parent, "after_remedy": bool(self._attempts and self._attempts.remedied)} | more
        return self._restorer.conversation.new_record(kind, len(self.history.turns), turn, self.origin, **more)

    @_off_the_loop_if_long
    async def record(self, turns: Sequence[Turn], model: str = "") -> None:
        """Store what the vendor issued. `model` is what the reply calls it, for want of a tapped call."""
        if not turns:
            return
        context = self.context
        for turn in turns:
            context.claim.issued_ids.update(long_ids(turn))
        with_fields = [
            turn for turn in turns if turn.fields or any(is_read_by_model(call.id, call.name) for call in turn.calls)
        ]
        # A turn without fields needs a record that says so, or it could be given those of a twin.
        # A vendor that never issues a field costs no write.
        to_record: Sequence[Turn] = turns
        if len(with_fields) < len(turns) and not (self.expects_state or await context.records.read_marker(self._kind)):
            context.records.note_unrecorded(turns[0])
            to_record = with_fields
        if self._attempts:
            self._reports.losses(self._attempts, vendor_has_state=bool(to_record))
        for turn in turns:
            note_reply(context, self.history, turn, self._reports.loss_reason)
        if not to_record:
            return
        last = self._attempts.plan.decisions[-1:] if self._attempts else []
        reverts = last[0].reverts if last and last[0].reverts >= GIVE_UP_AFTER else 0
        is_own = self._is_upstream and context.is_clients_own(self.history)
        is_shown = is_own and not reverts and context.client and context.client.dialect is self.history.dialect
        more = {"reverts": reverts, "model": model, "shown_on": context.shows_all_on if is_shown else None}
        records = [
            self.new_record(self._kind, turn, reported_loss=self._reports.loss_mark, **more) for turn in to_record
        ]
        if self._is_upstream:
            context.issued += records
        await context.records.save(records, self._kind)
        if with_fields:
            self._reports.event(EventKind.RECORDED, len(with_fields))
