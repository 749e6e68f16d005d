"""The tap for httpx and httpx2: their public `send`, which is above every transport and before `Auth`."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import wraps
from typing import Any

import anyio

from ..blocking import run_blocking
from ..edges.binding import active_binding
from ..edges.recording import Recording
from ..edges.vendor import STALE_AFTER_EDIT, ClientRequest, Target, exchange
from ..wire.codings import decompressed
from .read_ahead import AsyncReadAhead, ReadAhead


class _Stream:
    """Stands in for a response's stream. httpx2 reads `elapsed` from that, so other attributes pass through."""

    def __init__(self, original: Any, chunks: Any) -> None:
        self._original, self._chunks = original, chunks

    def __iter__(self) -> Iterator[bytes]:
        chunks: Iterable[bytes] = self._chunks
        return iter(chunks)

    def __aiter__(self) -> AsyncIterator[bytes]:
        chunks: AsyncIterator[bytes] = self._chunks
        return aiter(chunks)

    def close(self) -> None:
        self._original.close()

    async def aclose(self) -> None:
        if isinstance(self._chunks, AsyncReadAhead):
            await self._chunks.task.cancel()
        await self._original.aclose()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _HttpxRequest(ClientRequest[Any]):
    def __init__(
        self, library: Any, stream_type: type, send: Callable[[Any], Any], request: Any, *, is_async: bool
    ) -> None:
        self._library, self._stream_type, self._send, self._request = library, stream_type, send, request
        self._is_async = is_async

    def target(self) -> Target:
        url = self._request.url
        return Target(self._request.method, url.scheme, url.host, url.port, url.path)

    def headers(self) -> Mapping[str, str]:
        return {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in self._request.headers.raw}

    async def body(self) -> bytes | None:
        try:
            return bytes(self._request.content)
        except self._library.RequestNotRead:
            return None

    async def send(self, body: bytes | None, headers: Mapping[str, str]) -> tuple[int, Any]:
        request = self._request
        if body is not None:
            stream = self._library.ByteStream(body)
            request = self._library.Request(
                request.method, request.url, headers=request.headers, stream=stream, extensions=request.extensions
            )
            request.headers.update(headers)
            request.headers["Content-Length"] = str(len(body))
            request.headers.pop("Transfer-Encoding", None)
            request.read()
        response = await self._send(request) if self._is_async else self._send(request)
        return response.status_code, response

    async def error_body(self, response: Any, seconds: float) -> bytes:
        if response.is_stream_consumed:
            return bytes(response.content)
        # Read below the response, so that the proxy can still read it in any way, raw too.
        chunks = AsyncReadAhead(response.stream) if self._is_async else ReadAhead(response.stream)
        response.stream = self._stream_type(response.stream, chunks)
        try:
            raw = await chunks.within(seconds) if isinstance(chunks, AsyncReadAhead) else chunks.within(seconds)
        except BaseException:  # cancelled: the proxy will never have this response to close
            with anyio.CancelScope(shield=True) if self._is_async else nullcontext():
                await self.discard(response)
            raise
        return decompressed(raw, self.coding(response))

    async def discard(self, response: Any) -> None:
        await response.aclose() if self._is_async else response.close()

    def coding(self, response: Any) -> str:
        return "" if response.is_stream_consumed else str(response.headers.get("content-encoding", ""))

    async def through(self, response: Any, recording: Recording) -> Any:
        if response.is_stream_consumed:
            if (edited := await recording.whole(response.content)) == response.content:
                return response
            response._content = edited  # httpx has no public way to replace a body that it has read
            vars(response).pop("_text", None)
            chunks = self._library.ByteStream(edited)
        else:
            chunks = recording.passing_async(response.stream) if self._is_async else recording.passing(response.stream)
        response.stream = self._stream_type(response.stream, chunks)
        if recording.edits:
            for name in (STALE_AFTER_EDIT | {"content-encoding"}).intersection(response.headers.keys()):
                del response.headers[name]
        return response


def install(library: Any) -> None:
    sync_stream = type("RecordedStream", (_Stream, library.SyncByteStream), {})
    async_stream = type("RecordedAsyncStream", (_Stream, library.AsyncByteStream), {})
    send, send_async = library.Client.send, library.AsyncClient.send

    @wraps(send)
    def tapped(client: Any, request: Any, **options: Any) -> Any:
        if (binding := active_binding()) is None:
            return send(client, request, **options)
        call = _HttpxRequest(library, sync_stream, lambda each: send(client, each, **options), request, is_async=False)
        return run_blocking(exchange(binding, call))

    @wraps(send_async)
    async def tapped_async(client: Any, request: Any, **options: Any) -> Any:
        if (binding := active_binding()) is None:
            return await send_async(client, request, **options)
        call = _HttpxRequest(
            library, async_stream, lambda each: send_async(client, each, **options), request, is_async=True
        )
        return await exchange(binding, call)

    library.Client.send, library.AsyncClient.send = tapped, tapped_async
