"""Edge 1: call the wrapped app, again if it refuses something of ours."""

from xxhash import xxh3_64_hexdigest

from ..asgi import App, Receive, Scope, Send, inner_scope, replay, share_routing
from ..dialects.base import Dialect
from ..ledger.origins import Origin
from .client_reply import ClientReply
from .context import RequestContext, current
from .driver import ModelCall

WRAPPED = "asgi_toolcall_passthrough.wrapped"
"""A scope key: an outer middleware of ours has this request already."""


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
    call = await _prepare(context, dialect, body, scope["path"])
    token = current.set(context)
    try:
        while True:
            edited = (call and call.body) or (body if is_rewritten else None)
            inner = (dict(scope) if context.worker.observe else inner_scope(scope, edited)) | {WRAPPED: True}
            reply = ClientReply(call, send) if call else None
            try:
                await app(inner, replay(edited or body, receive), reply.send if reply else send)
            except Exception:
                if reply:
                    await reply.release()
                if not (reply and reply.is_withdrawn):  # Starlette raises after it has sent its 500
                    raise
            finally:
                del inner[WRAPPED]
                if not (reply and reply.is_withdrawn):
                    share_routing(inner, scope)
            if not (reply and reply.is_withdrawn):
                return
    finally:
        # A task that the app started keeps this context, and may go on to serve other requests.
        context.close()
        current.reset(token)


async def _prepare(context: RequestContext, dialect: Dialect, body: bytes, path: str) -> ModelCall | None:
    try:
        history = context.read_client(dialect, body, path)
    except Exception as error:
        context.report_fault(error, "reading a request")
        return None
    if history is None:
        return None
    # We cannot know the vendor here, so the route and the model's name stand in for it. A path can hold a key.
    route = xxh3_64_hexdigest(path.rstrip("/").partition(":")[0].encode(errors="replace"))
    call = ModelCall(context, history, Origin(f"route {route}", context.records.model), is_upstream=False)
    await call.prepare()
    return call
