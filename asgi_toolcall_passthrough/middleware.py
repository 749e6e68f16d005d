"""The middleware: its options, and the routing of each request."""

from collections.abc import Awaitable, Iterable
from dataclasses import asdict
from inspect import iscoroutinefunction

from .asgi import START, App, Message, Receive, Scope, Send, as_asgi3, read_body, replay, send_json
from .dialects import Dialects
from .dialects.base import Dialect
from .events import EventKind, Listener, Reporter, describe
from .gateway.calls import Limits
from .gateway.gateway import COUNT_TOKENS, Gateway
from .gateway.tools import Tool
from .ledger.cache import Cache
from .ledger.identity import Origins
from .ledger.shelf import Shelf
from .ledger.visit import Ledger, Visit
from .responder import WRAPPED, respond
from .stores import Store, open_store
from .stores.base import positive
from .stores.guard import GuardedStore
from .taps import install_taps
from .taps.context import RequestHandle
from .tenants import TenantOf, name_tenant
from .wire.sse import TooLarge

_MIB = 1024 * 1024
_MESSAGE_KEYS = frozenset({"content", "name", "role", "tool_call_id", "tool_calls"})


class ToolCallPassthroughMiddleware:
    """Makes a vendor get back the opaque state that it issued, whatever the proxy or the client dropped.

    The options are described in `docs/options.md`.
    """

    def __init__(
        self,
        app: App,
        *,
        store: str | Store | None = None,
        tenant: TenantOf | None = None,
        fields: Iterable[str] = (),
        same_origin: Iterable[Iterable[str]] = (),
        recover: bool = True,
        observe: bool = False,
        on_event: Listener | None = None,
        max_body_bytes: int = 128 * _MIB,
        cache_bytes: int = 64 * _MIB,
        tools: Iterable[Tool] = (),
        max_rounds: int = 10,
        max_parallel_tools: int = 5,
        tool_timeout: float = 60,
        max_result_bytes: int = _MIB,
        ping_interval: float = 10,
    ) -> None:
        _require(callable(app), "app must be an ASGI application")
        for name, function in (("tenant", tenant), ("on_event", on_event)):
            is_plain = callable(function) and not iscoroutinefunction(function)
            _require(function is None or is_plain, f"{name} must be a function, and not an async one")
        for name, switch in (("recover", recover), ("observe", observe)):
            _require(isinstance(switch, bool), f"{name} must be True or False")
        limits = Limits(max_rounds, max_parallel_tools, tool_timeout, max_result_bytes, ping_interval)
        for name, number in {"max_body_bytes": max_body_bytes, "cache_bytes": cache_bytes, **asdict(limits)}.items():
            positive(name, number)
            _require(isinstance(number, int) or not name.startswith("max_"), f"{name} must be a whole number")
        tools = list(tools) if isinstance(tools, Iterable) else [None]
        _require(all(isinstance(tool, Tool) for tool in tools), "tools must be a list of Tool objects")
        _require(len({tool.name for tool in tools}) == len(tools), "tools must have different names")
        _require(not (tools and observe), "observe changes nothing, so it cannot be used with tools")
        fields = _names(fields, "fields must be a list of key names")
        _require(_MESSAGE_KEYS.isdisjoint(fields), "fields must not name a standard key of a message")
        usage = 'same_origin must be a list of lists of hosts, such as [["eu.example.com", "us.example.com:8443"]]'
        _require(isinstance(same_origin, Iterable), usage)
        groups = [_names(group, usage) for group in same_origin]
        _require(not any("/" in host for group in groups for host in group), usage)

        self.app: App = as_asgi3(app)
        self._tenant = tenant
        self._gateway = Gateway(tools, limits) if tools else None
        report, cache = Reporter([on_event] if on_event else []), Cache(cache_bytes)
        shelf = Shelf(GuardedStore(open_store(store), report), cache, report)
        self._ledger = Ledger(Dialects(fields), Origins(groups), shelf, cache, report, recover, observe, max_body_bytes)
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
            return name_tenant(scope, self._tenant)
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


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _names(names: Iterable[str], usage: str) -> list[str]:
    _require(isinstance(names, Iterable) and not isinstance(names, str), usage)
    listed = list(names)
    _require(all(isinstance(name, str) and name for name in listed), usage)
    return listed
