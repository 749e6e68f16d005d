"""A small streaming reverse proxy to one fixed upstream."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from urllib.parse import unquote_to_bytes

import aiohttp
import anyio
import httpx

from ...asgi import START, Headers, Message, Receive, Scope, Send, body_message, send_json
from ...dialects import Dialects
from ...dialects.chat import openai_error
from ...edges.callers import CREDENTIAL_HEADERS
from ...edges.client import AlwaysTapped
from ...events import logger
from ...taps.aiohttp import read_arrived
from .client import FAILURES, Upstream, describe_failure

_HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    }
)


def _end_to_end(headers: Iterable[tuple[bytes, bytes]], *also: bytes) -> Headers:
    headers = [(name.lower(), value) for name, value in headers]
    named = [word.strip().lower() for name, value in headers if name == b"connection" for word in value.split(b",")]
    dropped = _HOP_BY_HOP.union(named, also)
    return [pair for pair in headers if pair[0] not in dropped]


def http_url(name: str, text: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(text.strip())
        if (
            url.scheme in ("http", "https")
            and url.host
            and 0 < (url.port or 1) < 65536
            and not (url.userinfo or url.query)
        ):
            return url
    raise ValueError(f"{name} must be a URL such as http://127.0.0.1:4000, with no user name and no query")


class Relay(AlwaysTapped):
    def __init__(self, upstream: str, timeout: float = 600, tenant_header: str = "") -> None:
        """`tenant_header` names a header that is for us alone."""
        self._upstream = Upstream(http_url("upstream", upstream), timeout)
        self._dialects = Dialects()
        self._own_headers = {b"host", b"expect", tenant_header.lower().encode()} - CREDENTIAL_HEADERS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._close_at_shutdown(receive, send)
        elif scope["type"] != "http":
            return
        elif problem := _problem_with(scope["raw_path"], scope["query_string"]):
            await self._refuse(scope, send, 400, problem)
        else:
            with anyio.CancelScope() as call, contextlib.closing(_Caller(receive, on_hang_up=call.cancel)) as caller:
                await self._forward(scope, await caller.body(), send)

    async def _close_at_shutdown(self, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        with contextlib.suppress(asyncio.CancelledError):  # which is all the notice that a forced exit gives
            await receive()
        await self._upstream.close()
        await send({"type": "lifespan.shutdown.complete"})

    async def _forward(self, scope: Scope, body: bytes | AsyncIterator[bytes], send: Send) -> None:
        headers = _end_to_end(scope["headers"], *self._own_headers)
        try:
            response = await self._upstream.send(
                scope["method"], scope["raw_path"], scope["query_string"], headers, body
            )
        except FAILURES as error:
            message = f"The relay got no answer from {self._upstream.address} ({describe_failure(error)})."
            await self._refuse(scope, send, 504 if isinstance(error, TimeoutError) else 502, message)
            return
        try:
            await _pass_back(response, send)
        except FAILURES as error:
            # The server then cuts the connection, so the client does not take a part for the whole.
            logger.warning("the upstream's reply broke off (%s)", describe_failure(error))
        finally:
            response.close()  # after a whole reply, the connection is back in the pool already

    async def _refuse(self, scope: Scope, send: Send, status: int, message: str) -> None:
        logger.warning("%s %s", status, message)
        dialect = self._dialects.for_path(scope["path"])
        await send_json(send, status, (dialect.error if dialect else openai_error)(status, message))


def _problem_with(path: bytes, query: bytes) -> str | None:
    if not path.startswith(b"/") or b".." in unquote_to_bytes(path).replace(b"\\", b"/").split(b"/"):
        return "The relay takes only paths that start with / and hold no .. step."
    target = path + query
    if b"#" in target or not target.isascii():
        return "The request's path or query is not a valid URL."
    return None


async def _pass_back(response: aiohttp.ClientResponse, send: Send) -> None:
    # These have no body. Given a length, uvicorn on httptools would wait for one.
    unwanted = [b"content-length"] if response.status in (204, 304) else []
    await send({"type": START, "status": response.status, "headers": _end_to_end(response.raw_headers, *unwanted)})
    content, more = response.content, True
    while more:
        chunk = await read_arrived(content)
        more = not content.at_eof()
        await send(body_message(chunk, more=more))


class _Caller:
    """The client of one request: its body, and then the wait for it to hang up."""

    def __init__(self, receive: Receive, on_hang_up: Callable[[], None]) -> None:
        self._receive, self._on_hang_up = receive, on_hang_up
        self._watcher: asyncio.Task[None] | None = None

    async def body(self) -> bytes | AsyncIterator[bytes]:
        first = await self._receive()
        if first["type"] != "http.request" or first.get("more_body"):
            return self._upload(first)
        # It is whole, as the middleware hands on a model call. Only such a body can be repaired.
        self._watcher = asyncio.create_task(self._watch())
        return bytes(first.get("body", b""))

    async def _upload(self, message: Message) -> AsyncIterator[bytes]:
        while message["type"] == "http.request":
            if not message.get("more_body"):
                self._watcher = asyncio.create_task(self._watch())
                yield message.get("body", b"")
                return
            yield message.get("body", b"")
            message = await self._receive()
        self._on_hang_up()
        await anyio.sleep_forever()  # to return would tell the upstream that the body is whole

    async def _watch(self) -> None:
        await self._receive()
        self._on_hang_up()

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
