"""The tap for requests: `Session.send`."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from ..blocking import run_blocking
from ..edges.binding import active_binding
from ..edges.recording import Recording
from ..edges.vendor import STALE_AFTER_EDIT, ClientRequest, Target, exchange
from ..wire.codings import decompressed
from .read_ahead import ReadAhead
from .urllib3_body import with_chunks


class _RequestsRequest(ClientRequest[Any]):
    def __init__(self, library: Any, send: Callable[[Any], Any], request: Any, is_streamed: bool) -> None:
        self._library, self._send, self._request, self._is_streamed = library, send, request, is_streamed

    def target(self) -> Target:
        return Target.of(self._request.method, self._request.url)

    def headers(self) -> Mapping[str, str]:
        return dict(self._request.headers.lower_items())

    async def body(self) -> bytes | None:
        body = self._request.body
        return body.encode() if isinstance(body, str) else body if isinstance(body, bytes) else None

    async def send(self, body: bytes | None, headers: Mapping[str, str]) -> tuple[int, Any]:
        request = self._request
        if body is not None:
            request = request.copy()
            request.body = body
            request.headers.update(headers)
            request.prepare_content_length(body)
        response = self._send(request)
        return response.status_code, response

    async def error_body(self, response: Any, seconds: float) -> bytes:
        if response._content_consumed:
            return bytes(response.content)
        original, coding = response.raw, response.headers.get("content-encoding", "")
        chunks = ReadAhead(original.stream(decode_content=False) if hasattr(original, "stream") else original)
        response.raw = with_chunks(original, iter(chunks), coding)
        return decompressed(chunks.within(seconds), coding)

    async def discard(self, response: Any) -> None:
        response.close()

    async def through(self, response: Any, recording: Recording) -> Any:
        if self._is_streamed and not response._content_consumed:  # a response hook may have read it
            self._intercept_reads(response, recording)
        elif (edited := await recording.whole(response.content)) == response.content:
            return response
        else:
            response._content = edited  # requests has no public way to replace a body that it has read
        for name in STALE_AFTER_EDIT if recording.edits else ():
            response.headers.pop(name, None)
        return response

    def _intercept_reads(self, response: Any, recording: Recording) -> None:
        """`content`, `json` and `iter_lines` all use `iter_content`. A proxy that reads `raw` gets the fallback."""
        iter_content = response.iter_content

        def intercepted(chunk_size: int | None = 1, decode_unicode: bool = False) -> Any:
            chunks = iter_content(chunk_size)
            chunks = chunks if response._content_consumed else recording.passing(chunks)
            return self._library.utils.stream_decode_response_unicode(chunks, response) if decode_unicode else chunks

        response.iter_content = intercepted


def install(library: Any) -> None:
    send = library.Session.send

    @wraps(send)
    def tapped(session: Any, request: Any, **options: Any) -> Any:
        if (binding := active_binding()) is None:
            return send(session, request, **options)
        is_streamed = options.get("stream", session.stream)
        call = _RequestsRequest(library, lambda each: send(session, each, **options), request, is_streamed)
        return run_blocking(exchange(binding, call))

    library.Session.send = tapped
