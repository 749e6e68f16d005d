"""What the four edges of one request share, and how a tap finds it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from msgspec import DecodeError

from ..dialects import Dialects, model_in_path
from ..dialects.base import Dialect
from ..dialects.reader import ReplyReader
from ..events import EventKind, Reporter, describe
from ..ledger.history import History
from ..ledger.origins import Origins
from ..ledger.plan import Planner
from ..ledger.repository import Records, Repository
from ..wire.codings import UnknownCoding
from ..wire.framing import TooLarge
from ..wire.values import UNREADABLE, mask

_WHY_UNREAD = {
    TooLarge: "a reply, or one of its frames, is over max_body_bytes; it passed unread",
    UnknownCoding: "a reply has a Content-Encoding that no installed library reads; it passed unread",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Worker:
    """What all requests of one process share."""

    dialects: Dialects
    origins: Origins
    planner: Planner
    repository: Repository
    report: Reporter
    recover: bool
    observe: bool
    tag_ids: bool
    max_body_bytes: int


class RequestContext:
    def __init__(self, worker: Worker, tenant: bytes) -> None:
        self.worker, self.tenant = worker, tenant
        self.records = Records(worker.repository, tenant)
        self.counts: Counter[EventKind] = Counter()
        self.client: History | None = None
        """The request as the client sent it."""
        self.our_thinking: set[int] = set()
        """Marks of the thinking blocks that we put into the request before the proxy saw it."""
        self.upstream_calls = 0
        self.missed_a_call = False
        """An upstream call could not be edited, and it may be the one that counts."""
        self.is_closed = False
        self._replies: list[ReplyReader] = []
        self._has_own_reply = False

    def for_round(self, our_thinking: set[int]) -> "RequestContext":
        """For one round of the gateway loop. The rounds share their counts, and what they have read."""
        context = RequestContext(self.worker, self.tenant)
        context.records, context.counts, context.client = self.records, self.counts, self.client
        context.our_thinking = set(our_thinking)
        return context

    def close(self) -> None:
        """A task that outlives the request must not keep its body alive."""
        self.is_closed, self.client, self._replies = True, None, []
        self.records.forget_reads()

    def read_client(self, dialect: Dialect, body: bytes, path: str) -> History | None:
        self.client = self.read(dialect, body)
        if self.client:
            self.records.model = self.client.document.view.model or model_in_path(path)
        return self.client

    def read(self, dialect: Dialect, body: bytes) -> History | None:
        """None if the body is not a request of this dialect."""
        client, read = self.client, self.worker.planner.read
        if client and client.dialect is dialect and client.document.body == body:
            return client
        try:
            try:
                return read(dialect, dialect.open(body, body), self.tenant)
            except DecodeError:
                return read(dialect, dialect.open(body, mask(body)), self.tenant)
        except UNREADABLE:
            return None

    def add_reply(self, reply: ReplyReader, request: History) -> None:
        """Once a call has held the client's own conversation, other calls are side calls or another request's."""
        is_own = bool(self.client and self.client.prefix.format_1_conversation == request.prefix.format_1_conversation)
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

    def report(self, kind: EventKind, count: int = 1, dialect: str = "", detail: str = "") -> None:
        self.counts[kind] += count
        self.worker.report(kind, count, dialect, detail)

    def report_fault(self, error: Exception, doing: str) -> None:
        self.report(EventKind.FAULT, detail=f"{describe(error)} while {doing}; the traffic was passed on")

    def report_unread(self, error: Exception) -> None:
        if type(error) in _WHY_UNREAD:
            self.report(EventKind.SKIPPED, detail=_WHY_UNREAD[type(error)])
        else:
            self.report_fault(error, "reading a reply")


current: ContextVar[RequestContext | None] = ContextVar("toolcall_passthrough", default=None)


def active_context() -> RequestContext | None:
    context = current.get()
    return context if context and not context.is_closed else None


class RequestHandle:
    """The request being served, for a proxy that calls upstream from a queue or a thread of its own."""

    def __init__(self, context: RequestContext | None) -> None:
        self._context = context

    @contextmanager
    def bind(self) -> Iterator[None]:
        """Count the upstream calls that are sent inside this block as that request's."""
        token = current.set(self._context)
        try:
            yield
        finally:
            current.reset(token)


def current_request() -> RequestHandle:
    """Call it in the request's handler. Outside a request, the handle binds to none."""
    return RequestHandle(current.get())
