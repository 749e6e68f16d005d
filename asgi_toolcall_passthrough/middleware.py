"""The middleware: what it is made of, and where each request goes."""

from collections.abc import Awaitable
from dataclasses import dataclass

from .asgi import START, App, Headers, Message, Receive, Scope, Send, as_asgi3, replay, send_json
from .dialects import Dialects
from .dialects.base import Dialect
from .dialects.traffic import is_someones_items
from .edges.binding import RequestHandle
from .edges.callers import Tenant, name_tenant
from .edges.client import WRAPPED, AlwaysTapped, leave_to_the_tap, pass_on, respond
from .edges.context import RequestContext, Worker
from .edges.intake import Verdict, take_in
from .edges.request_ids import request_id
from .edges.signers import is_signed_by_client
from .events import EventKind, Reporter, describe
from .gateway.calls import Limits
from .gateway.gateway import Gateway
from .ledger.cache import Cache
from .ledger.incremental import IncrementalPlanner
from .ledger.origins import Origins
from .ledger.repository import Repository
from .options import Options
from .stores import open_store
from .stores.guard import GuardedStore
from .taps import install_taps


@dataclass(eq=False, repr=False)
class ToolCallPassthroughMiddleware(Options):
    """Makes a vendor get back the opaque state that it issued, whatever the proxy or the client dropped.

    Takes an ASGI app, and each of `Options` as a keyword argument.
    """

    app: App

    def __post_init__(self) -> None:
        if not callable(self.app):
            raise ValueError("app must be an ASGI application")
        super().__post_init__()
        self.app = as_asgi3(self.app)
        limits = Limits(
            self.max_rounds,
            self.max_parallel_tools,
            self.tool_timeout,
            self.max_result_bytes,
            self.max_body_bytes,
            self.ping_interval,
        )
        self._gateway = Gateway(self.tools, limits) if self.tools else None
        # Without tags, it is edge 4 that gives a client calls which it can tell apart.
        respond_plainly = leave_to_the_tap if isinstance(self.app, AlwaysTapped) and self.tag_ids else respond
        self._respond = self._gateway.serve if self._gateway else respond_plainly
        report, cache = Reporter([self.on_event] if self.on_event else []), Cache(self.cache_bytes)
        repository = Repository(GuardedStore(open_store(self.store), report), cache, report)
        self._worker = Worker(
            dialects=Dialects(self.fields),
            origins=Origins(self.same_origin),
            cache=cache,
            planner=IncrementalPlanner(repository),
            repository=repository,
            report=report,
            recover=self.recover,
            observe=self.observe,
            tag_ids=self.tag_ids,
            max_body_bytes=self.max_body_bytes,
        )
        install_taps()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_wrapped = WRAPPED in scope
        dialect = None
        if scope["type"] == "http" and scope["method"] == "POST" and (self._gateway or not is_wrapped):
            dialect = self._worker.dialects.for_path(scope["path"])
        elif scope["type"] == "websocket" and not is_wrapped:
            dialect = self._worker.dialects.for_socket(scope["path"])
        if dialect and (tenant := self._name_tenant(scope)):
            await self._serve(dialect, tenant, scope, receive, send)
        elif scope["type"] == "lifespan":
            try:
                await self.app(scope, receive, send)
            finally:
                # It must block: the server has been told that it may exit, and uvicorn then runs no `atexit` function.
                self._worker.repository.store.drain()
        elif is_wrapped:
            await self.app(scope, receive, send)
        else:
            # A server can start a request in the context that an earlier one on its connection left behind.
            with RequestHandle(None).bind():
                await self.app(scope, receive, send)

    @property
    def store_is_failing(self) -> bool:
        """Whether this process is going without its store right now."""
        return self._worker.repository.store.is_failing

    def close(self) -> None:
        """Let go of the store's connections. Not needed at exit, and a later request opens them again."""
        self._worker.repository.store.close()

    def _name_tenant(self, scope: Scope) -> Tenant | None:
        try:
            return name_tenant(scope, self.tenant, self.secret)
        except Exception as error:
            self._worker.report(EventKind.FAULT, detail=f"tenant failed ({describe(error)}); the request was passed on")
            return None

    async def _serve(self, dialect: Dialect, tenant: Tenant, scope: Scope, receive: Receive, send: Send) -> None:
        worker = self._worker
        context = RequestContext(worker, tenant, request_id(scope))
        if scope["type"] == "websocket" or is_someones_items(scope["path"]) or is_signed_by_client(scope):
            await pass_on(self.app, context, scope, receive, _with_our_headers(send, context))
            return
        intake = await take_in(scope, receive, worker.max_body_bytes)
        if intake is None:
            return
        if intake.verdict is Verdict.WHOLE:
            await self._respond(
                self.app, context, dialect, intake.body, scope, receive, _with_our_headers(send, context)
            )
        elif intake.verdict is Verdict.TOO_LARGE and not worker.observe:
            limit = f"{worker.max_body_bytes} bytes (max_body_bytes)"
            await send_json(send, 413, dialect.error(413, f"The request body is over this gateway's limit of {limit}."))
        else:
            if intake.verdict is Verdict.TOO_LARGE:
                context.report(
                    EventKind.SKIPPED, 1, dialect.name, "a request is over max_body_bytes, and would get a 413"
                )
            receive = replay(intake.body, receive, more=intake.has_more)
            await pass_on(self.app, context, scope, receive, _with_our_headers(send, context))


def _with_our_headers(send: Send, context: RequestContext) -> Send:
    # Not a coroutine itself, which spares every frame of a stream one.
    def send_with_headers(message: Message) -> Awaitable[None]:
        if message["type"] == START and (context.client or context.counts):
            message = {**message, "headers": [*message.get("headers", ()), *_our_headers(context)]}
        return send(message)

    return send_with_headers


def _our_headers(context: RequestContext) -> Headers:
    headers = [(b"x-toolcall-passthrough-request-id", context.source.request_id.encode())]
    if context.counts:
        words = ["observe"] * context.worker.observe + [f"{kind}={count}" for kind, count in context.counts.items()]
        headers.append((b"x-toolcall-passthrough", ", ".join(words).encode()))
    return headers
