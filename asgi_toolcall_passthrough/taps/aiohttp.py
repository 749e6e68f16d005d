"""The tap for aiohttp: a client middleware, put first on each request, so that it runs before any that signs."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import wraps
from inspect import signature
from typing import Any, cast

from ..edges.binding import active_binding
from ..edges.recording import Recording
from ..edges.vendor import STALE_AFTER_EDIT, ClientRequest, Target, exchange
from ..events import logger
from ..wire.codings import decompressed
from .read_ahead import LIMIT


class _Unconnected:
    """The protocol of a stream that we feed ourselves: there is no flow to control."""

    _reading_paused = False

    def pause_reading(self) -> None: ...

    def resume_reading(self, *args: object, **kwargs: object) -> None: ...


async def read_arrived(content: Any) -> bytes:
    """As `readany`, but a body that has broken off gives its last bytes before its error, which aiohttp's does not."""
    try:
        chunk: bytes = await content.readany()
    except Exception:
        if not (error := content.exception()):
            raise
        if not (chunk := content._read_nowait(-1)):
            raise error from error.__cause__  # `readany` may have raised a bare "Connection closed"
    return chunk


class _PulledContent:
    """Stands in for `response.content`. Mixed into aiohttp's `StreamReader`, whose read methods all use `_wait`."""

    feed_data: Callable[[bytes], object]
    feed_eof: Callable[[], None]
    total_bytes: int
    _size: int
    _eof: bool
    _exception: BaseException | None

    def __init__(self, original: Any, recording: Recording | None) -> None:
        reader: Any = super()
        # aiohttp's reader for an empty body has no limits to ask for.
        limit = 1 if original.at_eof() else original.get_read_buffer_limits()[0]
        reader.__init__(_Unconnected(), limit, loop=asyncio.get_running_loop())
        self._original, self._recording = original, recording

    def readany(self) -> Awaitable[bytes]:
        # Most reads of a stream find nothing held here, and their chunk need not go through the buffer.
        if self._size or self._eof or self._exception:
            reader: Any = super()
            return cast(Awaitable[bytes], reader.readany())
        return self._pull(keep=False)

    async def _wait(self, func_name: str) -> None:
        await self._pull(keep=True)

    async def _pull(self, *, keep: bool) -> bytes:
        """The next bytes that the recording lets through. With `keep` they go into the buffer as well."""
        # No generator: a read that times out is cancelled, and the proxy may try it again.
        original, recording, chunk = self._original, self._recording, b""
        while not chunk and not self._eof:
            try:
                chunk = await read_arrived(original)
            except Exception:
                if not (original.exception() and recording and (chunk := await recording.abandon())):
                    raise
                break  # the next read raises
            if recording and chunk:
                chunk = recording.feed(chunk)
                if recording.reader.has_news:
                    await recording.save()
            if original.at_eof():
                self.feed_data(chunk)
                self.feed_data(await recording.finish() if recording else b"")
                self.feed_eof()
                return b"" if keep else await self.readany()
        if keep:
            self.feed_data(chunk)
        else:
            self.total_bytes += len(chunk)
        return chunk

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """Closing the response ends up here, and must end a read that is waiting."""
        reader: Any = super()
        reader.set_exception(*args, **kwargs)
        self._original.set_exception(*args, **kwargs)


class _AiohttpRequest(ClientRequest[Any]):
    def __init__(
        self,
        library: Any,
        content_type: type,
        handler: Callable[[Any], Awaitable[Any]],
        request: Any,
        decompresses: bool,
    ) -> None:
        self._library, self._content_type = library, content_type
        self._handler, self._request, self._decompresses = handler, request, decompresses
        self._original = b""
        self._own_headers: Any = None
        self._was_edited = False

    def target(self) -> Target:
        url = self._request.url
        return Target(self._request.method, url.scheme, url.host, url.port, url.path)

    def headers(self) -> Mapping[str, str]:
        return {name.lower(): value for name, value in self._request.headers.items()}

    async def body(self) -> bytes | None:
        if isinstance(self._request.body, self._library.BytesPayload):
            self._original = await self._request.body.as_bytes()
        return self._original or None

    async def send(self, body: bytes | None, headers: Mapping[str, str]) -> tuple[int, Any]:
        if body is not None or self._was_edited:
            await self._put(body, headers)
        response = await self._handler(self._request)
        if self._was_edited and 300 <= response.status < 400:
            # aiohttp follows a redirect with this request's body, under the proxy's own Content-Length.
            await self._put(None, {})
        return response.status, response

    async def _put(self, body: bytes | None, headers: Mapping[str, str]) -> None:
        """aiohttp's request cannot be copied, so it is changed, and changed back."""
        request = self._request
        self._was_edited = True
        self._own_headers = self._own_headers or request.headers.copy()
        request.headers.clear()
        request.headers.extend(self._own_headers)
        request.headers.update(headers)
        await request.update_body(body or self._original)

    async def error_body(self, response: Any, seconds: float) -> bytes:
        original, body = response.content, b""
        response.content = self._content_type(original, None)
        with suppress(Exception):  # the proxy meets the same when it reads on
            async with asyncio.timeout(seconds):
                while not original.at_eof() and len(body) <= LIMIT:
                    response.content.feed_data(chunk := await read_arrived(original))
                    body += chunk
        return decompressed(body, self.coding(response))

    async def discard(self, response: Any) -> None:
        response.release()

    def coding(self, response: Any) -> str:
        return "" if self._decompresses else str(response.headers.get("content-encoding", ""))

    async def through(self, response: Any, recording: Recording) -> Any:
        response.content = self._content_type(response.content, recording)
        if recording.edits:
            stale = STALE_AFTER_EDIT if self._decompresses else STALE_AFTER_EDIT | {"content-encoding"}
            _drop_headers(response, stale)
        return response


def _drop_headers(response: Any, names: frozenset[str]) -> None:
    """aiohttp has no public way to change them."""
    headers = response.headers.copy()
    for name in names:
        headers.popall(name, None)
    if len(headers) < len(response.headers):
        response._headers = type(response.headers)(headers)
        response._raw_headers = tuple(pair for pair in response.raw_headers if pair[0].decode().lower() not in names)
        response._cache.pop("headers", None)
        response._cache.pop("raw_headers", None)


def install(library: Any) -> None:
    # Private, but the only place that sees every session, and a request's own middlewares replace the session's.
    request = library.ClientSession._request
    if "middlewares" not in signature(request).parameters or not hasattr(library.ClientRequest, "update_body"):
        logger.info("aiohttp is older than 3.12.1, so its calls are not tapped")
        return

    content_type = type("RecordedStreamReader", (_PulledContent, library.StreamReader), {})

    @wraps(request)
    def tapped(session: Any, *args: Any, **options: Any) -> Any:
        if (binding := active_binding()) is not None:
            decompresses = (
                session.auto_decompress if options.get("auto_decompress") is None else options["auto_decompress"]
            )

            async def tap(each: Any, handler: Any) -> Any:
                return await exchange(binding, _AiohttpRequest(library, content_type, handler, each, decompresses))

            others = session._middlewares if options.get("middlewares") is None else options["middlewares"]
            options["middlewares"] = (tap, *(others or ()))
        return request(session, *args, **options)

    library.ClientSession._request = tapped
