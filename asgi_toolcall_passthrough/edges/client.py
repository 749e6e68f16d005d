"""Edge 1: call the wrapped app, again if it refuses something of ours."""

from xxhash import xxh3_64_hexdigest

from ..asgi import App, Receive, Scope, Send, inner_scope, replay, share_routing
from ..dialects.base import Dialect
from ..ledger.history import History
from ..ledger.origins import Origin
from .binding import Binding, current
from .client_reply import ClientReply
from .context import RequestContext
from .driver import ModelCall
from .shown import expect_habit
from .signers import has_body_digest

WRAPPED = "asgi_toolcall_passthrough.wrapped"
"""A scope key: an outer middleware of ours has this request already."""


class AlwaysTapped:
    """An app that passes each body on as it is, both ways, through a tapped client. It needs no edge 1 or 4."""


async def respond(
    app: App,
    context: RequestContext,
    dialect: Dialect,
    body: bytes,
    scope: Scope,
    receive: Receive,
    send: Send,
    *,
    is_rewritten: bool = False,
) -> None:
    """`is_rewritten`: the body is not the one that the scope's headers describe."""
    history = await _read(context, dialect, body, scope["path"])
    if history is None:
        await pass_on(app, context, inner_scope(scope, body) if is_rewritten else scope, replay(body, receive), send)
        return
    call = ModelCall(
        context,
        history,
        body,
        _route(context, dialect, scope["path"]),
        is_upstream=False,
        makes_turn=dialect.makes_turn(scope["path"]),
    )
    await call.prepare()
    token = current.set(Binding(context))
    try:
        while not await _call_app(app, call, body if is_rewritten else None, scope, receive, send):
            context.upstream_status = 0
    finally:
        # A task that the app started keeps this context, and may go on to serve other requests.
        context.close()
        current.reset(token)


async def leave_to_the_tap(
    app: App, context: RequestContext, dialect: Dialect, body: bytes, scope: Scope, receive: Receive, send: Send
) -> None:
    """In place of `respond`, for an app that is `AlwaysTapped`."""
    if has_body_digest(scope):  # a tap edits no such call, and edge 1 can take the digest off
        await respond(app, context, dialect, body, scope, receive, send)
        return
    is_for_a_model = await _read(context, dialect, body, scope["path"])
    inner = inner_scope(scope) if is_for_a_model and not context.worker.observe else scope
    await pass_on(app, context, inner, replay(body, receive), send)


async def pass_on(app: App, context: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
    """For a WebSocket, or a body that we cannot read or edit. A model call that the app makes is still tapped."""
    inner, token = {**scope, WRAPPED: True}, current.set(Binding(context, is_socket=scope["type"] == "websocket"))
    try:
        await app(inner, receive, send)
    finally:
        del inner[WRAPPED]
        share_routing(inner, scope)
        context.close()
        current.reset(token)


async def _call_app(
    app: App, call: ModelCall, rewritten: bytes | None, scope: Scope, receive: Receive, send: Send
) -> bool:
    """Whether the client has had its answer."""
    context = call.context
    context.client_edit = call.edit
    expect_habit(call)
    edited = call.body or rewritten
    inner = (dict(scope) if context.worker.observe else inner_scope(scope, edited)) | {WRAPPED: True}
    reply = ClientReply(call, send)
    try:
        await app(inner, replay(edited or call.history.document.body, receive), reply.send)
        await reply.flush()
    except Exception:
        await reply.on_exception()
        if not reply.is_withdrawn:  # Starlette raises after it has sent its 500
            raise
    finally:
        await reply.close()
        del inner[WRAPPED]
        if not reply.is_withdrawn:
            share_routing(inner, scope)
    return not reply.is_withdrawn


async def _read(context: RequestContext, dialect: Dialect, body: bytes, path: str) -> History | None:
    try:
        return await context.read_client(dialect, body, path)
    except Exception as error:
        context.report_fault(error, "reading a request")
        return None


def _route(context: RequestContext, dialect: Dialect, path: str) -> Origin:
    """We cannot know the vendor here, so the route and the model's name stand in for it."""
    route = xxh3_64_hexdigest(dialect.model_route(path).encode(errors="replace"))  # a path can hold a key
    return Origin(f"route {route}", context.records.model)
