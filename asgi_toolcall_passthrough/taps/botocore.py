"""The tap for boto3: botocore's `URLLib3Session.send`, which comes after signing."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import wraps
from typing import Any

from ..blocking import run_blocking
from ..edges.binding import active_binding
from ..edges.recording import Recording
from ..edges.vendor import STALE_AFTER_EDIT, ClientRequest, Target, exchange
from ..wire.codings import decompressed
from .urllib3_body import with_chunks


class _BotocoreRequest(ClientRequest[Any]):
    def __init__(self, send: Callable[[Any], Any], request: Any) -> None:
        self._send, self._request = send, request

    def target(self) -> Target:
        return Target.of(self._request.method, self._request.url)

    def headers(self) -> Mapping[str, str]:
        return {name.lower(): value for name, value in self._request.headers.items()}

    async def body(self) -> bytes | None:
        body = self._request.body
        return body.encode() if isinstance(body, str) else bytes(body) if isinstance(body, bytes | bytearray) else None

    async def send(self, body: bytes | None, headers: Mapping[str, str]) -> tuple[int, Any]:
        request = self._request
        if body is not None:
            request = copy(request)
            request.body, request.headers = body, request.headers.copy()
            request.headers.update(headers)
            request.headers["Content-Length"] = str(len(body))
        response = self._send(request)
        return response.status_code, response

    async def error_body(self, response: Any, seconds: float) -> bytes:
        # botocore reads all of an error before its caller sees the status, so this adds no wait.
        return decompressed(response.content, self.coding(response))

    async def discard(self, response: Any) -> None:
        response.raw.close()

    def coding(self, response: Any) -> str:
        return str(response.headers.get("content-encoding", ""))

    async def through(self, response: Any, recording: Recording) -> Any:
        if self._request.stream_output:
            # botocore would notice a body that is cut short by its Content-Length, which is about to go.
            response.raw.enforce_content_length = True
            response.raw = with_chunks(response.raw, recording.passing(response.raw.stream()))
        else:
            response._content = await recording.whole(response.content)  # there is no public way to replace it
        for name in STALE_AFTER_EDIT | {"content-encoding"} if recording.edits else ():
            response.headers.pop(name, None)
        return response


def install(library: Any) -> None:
    send = library.URLLib3Session.send

    @wraps(send)
    def tapped(session: Any, request: Any) -> Any:
        if (binding := active_binding()) is None:
            return send(session, request)
        return run_blocking(exchange(binding, _BotocoreRequest(lambda each: send(session, each), request)))

    library.URLLib3Session.send = tapped
