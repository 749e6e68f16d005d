"""The tap for aiohttp: a client middleware, put first on each request, so that it runs before any that signs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import wraps
from inspect import signature
from typing import Any

from ..events import logger
from ..ledger.recording import Recording
from ..wire.codings import decompressed
from .exchange import Call, Target, active_visit, exchange

_READS = ("read", "readany", "readchunk", "readexactly", "readline", "readuntil")


class _RecordedContent:
    """Stands in for `response.content`. The iterators are defined here, as the original's would bypass us."""

    def __init__(self, content: Any, recording: Recording) -> None:
        self._content, self._recording = content, recording

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._content, name)
        if name not in _READS:
            return attribute

        async def read(*args: Any, **kwargs: Any) -> Any:
            result = await attribute(*args, **kwargs)
            ended_turn = self._recording.feed(result[0] if name == "readchunk" else result)
            if ended_turn or self._content.at_eof():
                await self._recording.save(at_end=self._content.at_eof(), blocking=False)
            return result

        setattr(self, name, read)
        return read

    def read_nowait(self, n: int = -1) -> bytes:
        chunk: bytes = self._content.read_nowait(n)
        self._recording.feed(chunk)
        return chunk

    async def _until(self, end: object, read: Callable[[], Awaitable[Any]]) -> AsyncIterator[Any]:
        while (result := await read()) != end:
            yield result

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._until(b"", self.readline)

    def iter_any(self) -> AsyncIterator[bytes]:
        return self._until(b"", self.readany)

    def iter_chunked(self, n: int) -> AsyncIterator[bytes]:
        return self._until(b"", lambda: self.read(n))

    def iter_chunks(self) -> AsyncIterator[tuple[bytes, bool]]:
        return self._until((b"", False), self.readchunk)


class _AiohttpCall(Call[Any]):
    blocking = False

    def __init__(
        self, library: Any, handler: Callable[[Any], Awaitable[Any]], request: Any, decompresses: bool
    ) -> None:
        self._library, self._handler, self._request, self._decompresses = library, handler, request, decompresses
        self._original = b""
        self._was_edited = False

    def target(self) -> Target:
        url = self._request.url
        return Target(self._request.method, url.scheme, url.host, url.port, url.path)

    def headers(self) -> Mapping[str, str]:
        return {name.lower(): value for name, value in self._request.headers.items()}

    async def body(self) -> bytes | None:
        if isinstance(self._request.body, self._library.BytesPayload):
            self._original = await self._request.body.as_bytes()
        return self._original

    async def send(self, body: bytes | None) -> tuple[int, Any]:
        if body is not None or self._was_edited:
            self._was_edited = True
            await self._request.update_body(body or self._original)
        response = await self._handler(self._request)
        return response.status, response

    async def error_body(self, response: Any) -> bytes:
        body = await response.content.read()
        loop = asyncio.get_running_loop()
        response.content = self._library.StreamReader(_Unconnected(), len(body) + 1, loop=loop)
        response.content.feed_data(body)
        response.content.feed_eof()
        return decompressed(body, self.coding(response))

    def coding(self, response: Any) -> str:
        return "" if self._decompresses else str(response.headers.get("content-encoding", ""))

    async def watch(self, response: Any, recording: Recording) -> None:
        response.content = _RecordedContent(response.content, recording)


class _Unconnected:
    """The protocol of a stream that has been read already: there is no flow to control."""

    _reading_paused = False

    def pause_reading(self) -> None: ...

    def resume_reading(self, *args: object, **kwargs: object) -> None: ...


def install(library: Any) -> None:
    # Private, but the only place that sees every session, and a request's own middlewares replace the session's.
    request = library.ClientSession._request
    if "middlewares" not in signature(request).parameters:
        logger.info("aiohttp is older than 3.12, so its calls are not tapped")
        return

    @wraps(request)
    def tapped(session: Any, *args: Any, **options: Any) -> Any:
        if (visit := active_visit()) is not None:
            decompresses = (
                session.auto_decompress if options.get("auto_decompress") is None else options["auto_decompress"]
            )

            async def tap(each: Any, handler: Any) -> Any:
                return await exchange(visit, _AiohttpCall(library, handler, each, decompresses))

            others = session._middlewares if options.get("middlewares") is None else options["middlewares"]
            options["middlewares"] = (tap, *(others or ()))
        return request(session, *args, **options)

    library.ClientSession._request = tapped
