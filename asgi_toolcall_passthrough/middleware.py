"""The middleware: its options, and the routing of each request."""

from collections.abc import Awaitable
from dataclasses import dataclass

from .asgi import START, App, Message, Receive, Scope, Send, as_asgi3, read_body, replay, send_json
from .dialects import Dialects
from .dialects.base import Dialect
from .events import EventKind, Reporter, describe
from .gateway.calls import Limits
from .gateway.gateway import COUNT_TOKENS, Gateway
from .ledger.cache import Cache
from .ledger.identity import Origins
from .ledger.shelf import Shelf
from .ledger.visit import Ledger, Visit
from .options import Options
from .responder import WRAPPED, respond
from .stores import open_store
from .stores.guard import GuardedStore
from .taps import install_taps
from .taps.context import RequestHandle
from .tenants import name_tenant
from .wire.sse import TooLarge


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
            self.max_rounds, self.max_parallel_tools, self.tool_timeout, self.max_result_bytes, self.ping_interval
        )
        self._gateway = Gateway(self.tools, limits) if self.tools else None
        report, cache = Reporter([self.on_event] if self.on_event else []), Cache(self.cache_bytes)
        shelf = Shelf(GuardedStore(open_store(self.store), report), cache, report)
        self._ledger = Ledger(
            Dialects(self.fields),
            Origins(self.same_origin),
            shelf,
            cache,
            report,
            self.recover,
            self.observe,
            self.max_body_bytes,
        )
        install_taps()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_wrapped = WRAPPED in scope
        dialect = None
        if scope["type"] == "http" and scope["method"] == "POST" and (self._gateway or not is_wrapped):
            path = scope["path"].removesuffix(COUNT_TOKENS) if self._gateway else scope["path"]
            dialect = self._ledger.dialects.for_path(path)
        if dialect and (tenant := self._name_tenant(scope)):
            await self._serve(dialect, tenant, scope, receive, send)
        elif is_wrapped:
            await self.app(scope, receive, send)
        else:
            # A server can start a request in the context that an earlier one on its connection left behind.
            with RequestHandle(None).bind():
                await self.app(scope, receive, send)

    def close(self) -> None:
        """Let go of the store's connections. Not needed at exit, and a later request opens them again."""
        self._ledger.shelf.store.close()

    def _name_tenant(self, scope: Scope) -> bytes | None:
        try:
            return name_tenant(scope, self.tenant)
        except Exception as error:
            self._ledger.report(EventKind.FAULT, detail=f"tenant failed ({describe(error)}); the request was passed on")
            return None

    async def _serve(self, dialect: Dialect, tenant: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        ledger = self._ledger
        try:
            body = await read_body(scope, receive, ledger.max_body_bytes)
        except TooLarge as error:
            if ledger.observe:
                ledger.report(
                    EventKind.SKIPPED, 1, dialect.name, "a request is over max_body_bytes, and would get a 413"
                )
                await self.app(scope, replay(b"".join(error.args[0]), receive, more=error.args[1]), send)
                return
            message = (
                f"The request body is over this gateway's limit of {ledger.max_body_bytes} bytes (max_body_bytes)."
            )
            await send_json(send, 413, dialect.error(413, message))
            return
        if body is None:
            return
        visit = Visit(ledger, tenant)
        serve = self._gateway.serve if self._gateway else respond
        await serve(self.app, visit, dialect, body, scope, receive, _with_counts(send, visit))


def _with_counts(send: Send, visit: Visit) -> Send:
    # Not a coroutine itself, which spares every frame of a stream one.
    def counted(message: Message) -> Awaitable[None]:
        if message["type"] == START and visit.counts:
            summary = ", ".join(
                ["observe"] * visit.ledger.observe + [f"{kind}={n}" for kind, n in visit.counts.items()]
            )
            message = {
                **message,
                "headers": [*message.get("headers", ()), (b"x-toolcall-passthrough", summary.encode())],
            }
        return send(message)

    return counted
