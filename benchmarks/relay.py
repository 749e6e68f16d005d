"""The relay's whole CPU beside that of a plain reverse proxy, which repairs nothing. Each is a process of its own."""

import os
import random
import re
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse, parse_headers
from statistics import median

import anyio
import httpx

from asgi_toolcall_passthrough.asgi import App, Receive, Scope, Send, read_body
from asgi_toolcall_passthrough.testing.vendor_apis import Spoken

from .cases import compact
from .processes import cpu_of, started, uvicorn
from .traffic import WIRES, opaque, prose

_WIRE = WIRES["chat"]
_HOP_BY_HOP = {b"host", b"connection", b"keep-alive", b"transfer-encoding"}


def plain_proxy() -> App:
    """The yardstick: one pooled httpx client, raw chunks passed on as they come, and no framework."""
    http = httpx.AsyncClient(base_url=os.environ["UPSTREAM"], timeout=600)

    async def proxy(scope: Scope, receive: Receive, send: Send) -> None:
        url = httpx.URL(path=scope["path"], query=scope["query_string"] or None)
        headers = [pair for pair in scope["headers"] if pair[0] not in _HOP_BY_HOP]
        async with http.stream(scope["method"], url, headers=headers, content=await read_body(receive)) as reply:
            headers = [pair for pair in reply.headers.raw if pair[0].lower() not in _HOP_BY_HOP]
            await send({"type": "http.response.start", "status": reply.status_code, "headers": headers})
            async for chunk in reply.aiter_raw():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    return proxy


class _Ends:
    """The client and the vendor of one proxy. They take turns in one thread, so frames never arrive in a bunch."""

    def __init__(self, listener: socket.socket, port: int, pid: int) -> None:
        self.pid, self._listener = pid, listener
        self._client = HTTPConnection("127.0.0.1", port, timeout=30)
        self._vendor: socket.socket | None = None

    def ask(self, body: bytes) -> bytes:
        """Send a request, and return the body that the vendor gets."""
        headers = {"authorization": "Bearer key", "content-type": "application/json", "user-agent": "benchmark"}
        self._client.request("POST", _WIRE.path, body, headers)
        if self._vendor is None:
            self._vendor = self._listener.accept()[0]
            self._vendor.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._vendor.settimeout(30)
        with self._vendor.makefile("rb") as request:
            request.readline()
            return request.read(int(parse_headers(request)["content-length"]))

    def answer(self, content_type: bytes, framing: bytes, body: bytes = b"") -> HTTPResponse:
        self.write(b"HTTP/1.1 200 OK\r\ncontent-type: %s\r\n%s\r\n\r\n%s" % (content_type, framing, body))
        return self._client.getresponse()

    def exchange(self, request: bytes, reply: bytes) -> tuple[bytes, bytes]:
        """What the vendor got, and what the client got."""
        sent = self.ask(request)
        return sent, self.answer(b"application/json", b"content-length: %d" % len(reply), reply).read()

    def write(self, data: bytes) -> None:
        assert self._vendor
        self._vendor.sendall(data)

    def cpu(self) -> int:
        time.sleep(0.002)  # the count is brought up to date when the process goes idle
        return cpu_of(self.pid)


@dataclass(frozen=True, kw_only=True)
class _RelayCase:
    tuned: bool = False
    """The yardstick runs on uvloop and httptools too, and not on what `pip install uvicorn` gives."""

    async def measure(self) -> tuple[float, float]:
        return await anyio.to_thread.run_sync(self._measure)

    def _measure(self) -> tuple[float, float]:
        with self._proxies() as (relay, plain):
            ours, theirs = map(median, zip(*self.samples(relay, plain), strict=True))
        return ours, theirs

    def samples(self, relay: _Ends, plain: _Ends) -> Iterator[tuple[float, float]]:
        raise NotImplementedError

    @contextmanager
    def _proxies(self) -> Iterator[list[_Ends]]:
        loop, http = ("uvloop", "httptools") if self.tuned else ("asyncio", "h11")
        relay = [sys.executable, "-m", "asgi_toolcall_passthrough", "relay", "--port", "{port}"]
        plain = uvicorn(f"{__name__}:plain_proxy", "--loop", loop, "--http", http, "--lifespan", "off")
        with ExitStack() as stack:
            folder, ends = stack.enter_context(tempfile.TemporaryDirectory()), []
            for command in (relay, [*plain, "--no-access-log"]):
                listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                listener.settimeout(30)
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                environment = {
                    "UPSTREAM": url,
                    "TOOLCALL_PASSTHROUGH_UPSTREAM": url,
                    "TOOLCALL_PASSTHROUGH_STORE": f"sqlite:///{folder}/records.db",
                    "no_proxy": "*",
                }
                ends.append(_Ends(listener, *stack.enter_context(started(*command, quiet=True, **environment))))
            # A proxy that shares our core needs half the CPU for a frame, so chance must not place them.
            cores = os.sched_getaffinity(0)
            stack.callback(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, {min(cores)})
            for each in ends:
                os.sched_setaffinity(each.pid, {max(cores)})
            yield ends


class _Conversation:
    """It has Gemini's short ids, and a client that drops the signatures."""

    def __init__(self, result_bytes: int) -> None:
        self._rng, self._result_bytes = random.Random(), result_bytes
        self._signatures: list[bytes] = []
        self.entries = [_WIRE.ask(prose(self._rng, 200))]

    def new_turn(self, text: str = "") -> Spoken:
        rng, signature = self._rng, opaque(self._rng, 400)
        self._signatures.append(signature.encode())
        call = (f"call_{rng.randrange(10**5, 10**6)}", "read", {"path": f"src/module_{len(self.entries)}.py"})
        return Spoken(text, [call], _WIRE.state(signature, ""), id=opaque(rng, 28))

    def go_on(self, turn: Spoken, shown: bytes) -> None:
        """Add the turn, under the id that the client was shown, and its result."""
        ((call_id, name, arguments),) = turn.calls
        call_id = re.findall(rf'"({call_id}\w*)"', shown.decode())[0]
        echo = _WIRE.api.whole(Spoken(turn.text, [(call_id, name, arguments)]), "model-1")
        self.entries += _WIRE.step(echo, call_id, prose(self._rng, self._result_bytes))

    def step(self, relay: _Ends) -> tuple[bytes, bytes]:
        """Returns the client's request and the vendor's reply."""
        turn = self.new_turn()
        request, reply = _WIRE.request(self.entries), _WIRE.reply(turn)
        sent, shown = relay.exchange(request, reply)
        if not all(signature in sent for signature in self._signatures[:-1]):
            raise AssertionError("a signature was not restored, so the figure would mean nothing")
        self.go_on(turn, shown)
        return request, reply


@dataclass(frozen=True)
class RelayRequest(_RelayCase):
    """The requests around `calls` in growing conversations, one after another, as a busy proxy gets them."""

    calls: int
    result_bytes: int

    def samples(self, relay: _Ends, plain: _Ends) -> Iterator[tuple[float, float]]:
        margin = max(1, self.calls // 10)
        for _ in range(max(5, 40 // self.calls)):
            conversations = [_Conversation(self.result_bytes) for _ in range(10 // margin)]
            for conversation in conversations * (self.calls - margin):
                conversation.step(relay)
            relay_before, plain_before = relay.cpu(), plain.cpu()
            timed = [each.step(relay) for each in conversations for _ in range(2 * margin + 1)]
            for request, reply in timed:
                plain.exchange(request, reply)
            yield (relay.cpu() - relay_before) / len(timed), (plain.cpu() - plain_before) / len(timed)


class RelayFrame(_RelayCase):
    """A text frame. The vendor sends the next one when the client has the last."""

    def samples(self, relay: _Ends, plain: _Ends) -> Iterator[tuple[float, float]]:
        count = 300
        for _ in range(25):
            conversation = _Conversation(200)
            turn, request = conversation.new_turn("@@"), _WIRE.request(conversation.entries, stream=True)
            frames = [compact(frame) for frame in _WIRE.api.frames(turn, "model-1-2027-01-01")]
            at = max(n for n, frame in enumerate(frames) if b'"@"' in frame)
            timed = [frames[at].replace(b"@", b" word%d" % n) for n in range(count)]
            ours, shown = _stream(relay, request, frames[:at], timed, frames[at:])
            theirs, _ = _stream(plain, request, frames[:at], timed, frames[at:])
            conversation.go_on(turn, shown)
            conversation.step(relay)  # shows that the stream was recorded
            yield ours / count, theirs / count


def _stream(
    ends: _Ends, request: bytes, opening: list[bytes], timed: list[bytes], closing: list[bytes]
) -> tuple[int, bytes]:
    """The CPU for the timed frames, and what the client got of the closing ones."""
    ends.ask(request)
    reply = ends.answer(b"text/event-stream", b"transfer-encoding: chunked")

    def pass_frames(frames: list[bytes]) -> None:
        for frame in frames:
            ends.write(_chunk(frame))
            reply.read(len(frame))

    pass_frames(opening)
    before = ends.cpu()
    pass_frames(timed)
    spent = ends.cpu() - before
    ends.write(b"".join(map(_chunk, [*closing, b""])))
    return spent, reply.read()


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)
