"""What the four edges of one request share."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec import DecodeError

from ..dialects import Dialects, model_in_path
from ..dialects.base import Dialect
from ..dialects.reader import ReplyReader
from ..events import EventKind, Reporter, Source, describe
from ..ledger.cache import Cache
from ..ledger.history import Allowance, History, TooMuch
from ..ledger.keys import NewRecord
from ..ledger.origins import Origin, Origins
from ..ledger.plan import Plan, Planner
from ..ledger.repository import Records, Repository
from ..wire.codings import UnknownCoding
from ..wire.framing import TooLarge, Unreadable
from ..wire.values import UNREADABLE, mask
from .callers import Tenant
from .claim import Claim
from .lanes import MAX_ENTRIES, read_where_it_fits
from .signers import Signers

_LABEL_LENGTH = 8
_WHY_UNREAD = {
    TooLarge: "a reply, or one of its frames, is over max_body_bytes; it passed unread",
    UnknownCoding: "a reply has a Content-Encoding that no installed library reads; it passed unread",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Worker:
    """What all requests of one process share."""

    dialects: Dialects
    origins: Origins
    cache: Cache
    planner: Planner
    repository: Repository
    report: Reporter
    recover: bool
    observe: bool
    tag_ids: bool
    max_body_bytes: int


class ClientEdit(NamedTuple):
    """What edge 1 gave the app."""

    body: bytes
    plan: Plan
    has_additions: bool


class RequestContext:
    def __init__(self, worker: Worker, tenant: Tenant, request_id: str) -> None:
        self.worker, self.tenant = worker, tenant
        self.source = Source(request_id, tenant.label[:_LABEL_LENGTH])
        """What its events say of it. Each upstream call sets the model and the host."""
        self.records = Records(worker.repository, tenant.digest)
        self.counts: Counter[EventKind] = Counter()
        self.claim = Claim()
        self.is_closed = False
        self._begin()

    def _begin(self) -> None:
        self.client: History | None = None
        """The request as the client sent it."""
        self.client_edit: ClientEdit | None = None
        self.our_thinking: set[int] = set()
        """Marks of the thinking blocks that we put into the request before the proxy saw it."""
        self.shows_all_on: Origin | None = None
        """The route, if the client is expected to be shown all of the vendor's fields."""
        self.issued: list[NewRecord] = []
        """What edge 3 has recorded, and edge 4 has not compared with the client's reply yet."""
        self.signers = Signers()
        self.upstream_status = 0
        """Of the last call that a tap has seen."""
        self.missed_a_call = False
        """An upstream call could not be edited, and it may be the one that counts."""
        self._replies: list[ReplyReader] = []
        self._has_own_reply = False
        self._too_long: bytes | None = None
        """A body that has too many messages, so that edge 2 need not count them again."""

    def for_round(self, our_thinking: set[int]) -> "RequestContext":
        """For one round of the gateway loop. The rounds share their counts, and what they have read."""
        context = RequestContext(self.worker, self.tenant, self.source.request_id)
        context.records, context.counts, context.client = self.records, self.counts, self.client
        context.our_thinking = set(our_thinking)
        return context

    def for_late_call(self) -> "RequestContext":
        """For one call by a task that has outlived the request."""
        context = RequestContext(self.worker, self.tenant, self.source.request_id)
        context.claim, context.records.model = self.claim, self.records.model
        return context

    def close(self) -> None:
        """A task that outlives the request must not keep its body alive."""
        self.claim.on_close(self.client)
        self.is_closed = True
        self._begin()
        self.records.forget_reads()

    async def read_client(self, dialect: Dialect, body: bytes, path: str) -> History | None:
        self.client = await self.read(dialect, body, is_upstream=False)
        if self.client:
            self.records.model = self.client.document.view.model or model_in_path(path)
            self.set_destination(self.records.model)
        return self.client

    def set_destination(self, model: str, host: str = "") -> None:
        self.source = Source(self.source.request_id, self.source.tenant, model, host)

    async def read(self, dialect: Dialect, body: bytes, *, is_upstream: bool) -> History | None:
        """None if the body is not a model request of this dialect. What edge 1 sent reads as the client's own."""
        client = self.client
        if client and client.dialect is dialect and body == (self.client_edit or client.document).body:
            return client
        if body == self._too_long:
            return None
        read = partial(self._read, dialect, body, (is_upstream, client is not None))
        try:
            history = await read_where_it_fits(read)
        except TooMuch:
            self._too_long = body
            self.report(
                EventKind.SKIPPED, 1, dialect.name, f"a request has over {MAX_ENTRIES:,} messages; it passed unread"
            )
            return None
        except UNREADABLE:
            return None
        return history if history.document.view.is_for_a_model else None

    async def _read(self, dialect: Dialect, body: bytes, side: Hashable, allowance: Allowance) -> History:
        read = self.worker.planner.read
        try:
            return read(dialect, dialect.open(body, body), self.tenant.digest, side, allowance)
        except DecodeError:
            return read(dialect, dialect.open(body, mask(body)), self.tenant.digest, side, allowance)

    def is_clients_own(self, request: History) -> bool:
        """Whether a call holds the client's own conversation, and is no side call or another request's."""
        return bool(self.client and self.client.is_same_conversation(request))

    def add_reply(self, reply: ReplyReader, request: History) -> None:
        """Once a call has held the client's own conversation, other calls do not count."""
        is_own = self.is_clients_own(request)
        if is_own and not self._has_own_reply:
            self._has_own_reply, self._replies = True, []
        if is_own or not self._has_own_reply:
            self._replies.append(reply)

    def vendor_replies(self) -> Sequence[ReplyReader]:
        """Those that edge 3 has begun to read."""
        return [reply for reply in self._replies if reply.framing and not reply.fault]

    @property
    def needs_fallback(self) -> bool:
        return self.missed_a_call or not self.vendor_replies()

    def report(
        self,
        kind: EventKind,
        count: int = 1,
        dialect: str = "",
        detail: str = "",
        source: Source | None = None,
        *,
        is_repeat: bool = False,
    ) -> None:
        """`source` is for one of several upstream calls that may be under way."""
        self.counts[kind] += count
        self.worker.report(kind, count, dialect, detail, source or self.source, is_repeat=is_repeat)

    def report_fault(self, error: Exception, doing: str) -> None:
        self.report(EventKind.FAULT, detail=f"{describe(error)} while {doing}; the traffic was passed on")

    def report_unread(self, error: Exception) -> None:
        if type(error) in _WHY_UNREAD:
            self.report(EventKind.SKIPPED, detail=_WHY_UNREAD[type(error)])
        elif isinstance(error, Unreadable):
            self.report(EventKind.SKIPPED, detail=f"{error}; the reply passed unread")
        else:
            self.report_fault(error, "reading a reply")
