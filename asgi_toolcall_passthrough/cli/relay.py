"""A small streaming reverse proxy to one fixed upstream."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from http.cookiejar import CookieJar, DefaultCookiePolicy
from urllib.parse import unquote_to_bytes

import anyio
import httpx

from ..asgi import START, Headers, Message, Receive, Scope, Send, body_message, send_json, without
from ..dialects import Dialects
from ..dialects.chat import openai_error
from ..edges.callers import CREDENTIAL_HEADERS
from ..events import logger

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
    return without(headers, _HOP_BY_HOP.union(named, also))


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


class Relay:
    def __init__(self, upstream: str, timeout: float = 600, tenant_header: str = "") -> None:
        """`tenant_header` names a header that is for us alone."""
        url = self._upstream = http_url("upstream", upstream)
        self._prefix = url.raw_path.rstrip(b"/")
        self._dialects = Dialects()
        self._own_headers = {b"host", b"expect", tenant_header.lower().encode()} - CREDENTIAL_HEADERS
        self._http = httpx.AsyncClient(
            timeout=httpx.Timeout(timeout, connect=min(10, timeout)),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=100),
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=())),  # one caller's cookies are no other's
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        path = scope["raw_path"]
        if not path.startswith(b"/") or b".." in unquote_to_bytes(path).replace(b"\\", b"/").split(b"/"):
            await self._refuse(scope, send, 400, "The relay takes only paths that start with / and hold no .. step.")
            return
        uploaded = anyio.Event()
        async with anyio.create_task_group() as tasks:

            async def hang_up_with_the_client() -> None:
                await uploaded.wait()
                await receive()
                tasks.cancel_scope.cancel()

            async def upload(message: Message) -> AsyncIterator[bytes]:
                while message["type"] == "http.request":
                    yield message.get("body", b"")
                    if not message.get("more_body"):
                        uploaded.set()
                        return
                    message = await receive()
                raise httpx.WriteError("the client hung up")

            tasks.start_soon(hang_up_with_the_client)
            first = await receive()
            is_whole = first["type"] == "http.request" and not first.get("more_body")
            if is_whole:  # as the middleware hands on a model call, and only such a body can be repaired
                uploaded.set()
            try:
                await self._forward(scope, first.get("body", b"") if is_whole else upload(first), send)
            except httpx.TransportError as error:
                # The server then cuts the connection, so the client does not take a part for the whole.
                logger.warning("the upstream's reply broke off (%s)", type(error).__name__)
            tasks.cancel_scope.cancel()

    async def _forward(self, scope: Scope, body: bytes | AsyncIterator[bytes], send: Send) -> None:
        target = self._prefix + scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        try:
            request = httpx.Request(
                scope["method"],
                self._upstream.copy_with(raw_path=target),
                headers=_end_to_end(scope["headers"], *self._own_headers),
                content=body or None,
            )
            response = await self._http.send(request, stream=True)
        except (httpx.InvalidURL, UnicodeError):
            await self._refuse(scope, send, 400, "The request's path or query is not a valid URL.")
        except httpx.TransportError as error:
            status = 504 if isinstance(error, httpx.TimeoutException) else 502
            # Other errors' messages can quote a header.
            cause = type(error).__name__ + (f": {error}" if isinstance(error, httpx.ConnectError) else "")
            await self._refuse(
                scope, send, status, f"The relay got no answer from {self._upstream.netloc.decode()} ({cause})."
            )
        else:
            try:
                await send(
                    {"type": START, "status": response.status_code, "headers": _end_to_end(response.headers.raw)}
                )
                async for chunk in response.aiter_raw():
                    await send(body_message(chunk, more=True))
            finally:
                with anyio.CancelScope(shield=True):
                    await response.aclose()
            await send(body_message(b"", more=False))

    async def _refuse(self, scope: Scope, send: Send, status: int, message: str) -> None:
        logger.warning("%s %s", status, message)
        dialect = self._dialects.for_path(scope["path"])
        await send_json(send, status, (dialect.error if dialect else openai_error)(status, message))
