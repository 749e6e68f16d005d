"""What the relay answers by itself, without the upstream: its health route, and a request for a WebSocket."""

from ...asgi import Receive, Scope, Send, header, send_json
from ...dialects.chat import openai_error
from ...kinds import words
from ...middleware import ToolCallPassthroughMiddleware

HEALTH_PATH = "/_toolcall-passthrough/health"


class RelayRoutes:
    def __init__(self, middleware: ToolCallPassthroughMiddleware) -> None:
        self._middleware = middleware

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path", "").rstrip("/") == HEALTH_PATH:
            await self._report_health(send)
        elif "websocket" in words(header(scope, b"upgrade").lower()):
            await _refuse_websocket(send)
        else:
            await self._middleware(scope, receive, send)

    async def _report_health(self, send: Send) -> None:
        """Always 200. Relays share their store and still relay without it, so a probe must not take them all out."""
        is_failing = self._middleware.store_is_failing
        health = {"status": "degraded" if is_failing else "ok", "store_is_failing": is_failing}
        await send_json(send, 200, health, [(b"cache-control", b"no-store")])


async def _refuse_websocket(send: Send) -> None:
    """After a 426, Codex turns to HTTP at once. After a 403, it tries seven times."""
    error = openai_error(426, "The relay does not carry WebSockets. Use HTTP.")
    await send_json(
        send, 426, error, [(b"upgrade", b"HTTP/1.1"), (b"connection", b"upgrade"), (b"connection", b"close")]
    )
