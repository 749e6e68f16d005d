"""Proxies over a mock transport, and the clock."""

import json
import time
from collections.abc import AsyncIterator
from typing import Any

import anyio
import httpx

from asgi_toolcall_passthrough.asgi import App, Receive, Scope, Send


class Proxy:
    """Its vendor answers with each of `earlier` and then with `chunks`, and `sent` is what the vendor last got."""

    def __init__(self) -> None:
        self.http = httpx.AsyncClient(transport=httpx.MockTransport(self._vendor))
        self.chunks: list[bytes] = []
        self.earlier: list[list[bytes]] = []
        self.sent = b""
        self.content_type = ""
        """Of the replies, where their first byte does not tell."""

    def _vendor(self, request: httpx.Request) -> httpx.Response:
        async def chunks() -> AsyncIterator[bytes]:
            for chunk in self.earlier.pop(0) if self.earlier else self.chunks:
                yield chunk

        self.sent = request.content
        kind = "application/json" if self.chunks[0].startswith(b"{") else "text/event-stream"
        return httpx.Response(200, headers={"content-type": self.content_type or kind}, content=chunks())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = (await receive())["body"]
        async with self.http.stream("POST", "https://vendor.test" + scope["path"], content=body) as response:
            headers = [(b"content-type", response.headers["content-type"].encode())]
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            async for chunk in response.aiter_bytes():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


class ParsingProxy(Proxy):
    """Parses each body and writes it again, in another spelling. If it is lossy, that is without the signatures."""

    def __init__(self, *, is_lossy: bool) -> None:
        super().__init__()
        self._is_lossy = is_lossy

    def _rewritten(self, body: bytes) -> bytes:
        value = json.loads(body)
        messages = value.get("messages") or [choice["message"] for choice in value["choices"]]
        for message in messages if self._is_lossy else ():
            for call in message.get("tool_calls") or ():
                call.pop("extra_content", None)
        return json.dumps(value, sort_keys=True).encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self._rewritten((await receive())["body"])
        response = await self.http.post("https://vendor.test" + scope["path"], content=body)
        reply = self._rewritten(response.content)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(reply))]
        await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
        await send({"type": "http.response.body", "body": reply})


async def cpu_of_request(app: App, path: str, body: bytes, reply: list[bytes] | None = None) -> int:
    """Nanoseconds of process CPU, which counts other threads too. `reply` is given the chunks that the client gets."""
    inbox = [{"type": "http.request", "body": body}]
    headers = [(b"authorization", b"Bearer key"), (b"content-length", b"%d" % len(body))]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}

    async def receive() -> Any:
        return inbox.pop() if inbox else await anyio.sleep_forever()

    async def send(message: Any) -> None:
        if reply is not None:
            reply.append(message.get("body", b""))

    start = time.process_time_ns()
    await app(scope, receive, send)
    return time.process_time_ns() - start


def cpu_of_round_trips(documents: list[bytes]) -> int:
    start = time.process_time_ns()
    for document in documents:
        json.dumps(json.loads(document)).encode()
    return time.process_time_ns() - start
