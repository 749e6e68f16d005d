"""Random traffic, sent bare and wrapped. What works bare works wrapped, and no frame comes later."""

import gzip
import json
import random
import zlib

import brotli
import httpx
import pytest
import zstandard

from asgi_toolcall_passthrough.testing import Conversation

from .support import (
    CHAT,
    MESSAGES,
    RESPONSES,
    TAG,
    Lenient,
    body_of,
    chat,
    http_for,
    http_scope,
    receiver,
    stripped,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio
APIS = ["chat", "messages", "responses", "gemini"]


def compressor(coding):
    """A function that compresses a piece so that it can be read at once."""
    if coding in ("gzip", "deflate", "raw deflate"):
        packer = zlib.compressobj(wbits={"gzip": 31, "deflate": 15, "raw deflate": -15}[coding])
        return lambda piece: packer.compress(piece) + packer.flush(zlib.Z_SYNC_FLUSH)
    if coding == "br":
        packer = brotli.Compressor()
        return lambda piece: packer.process(piece) + packer.flush()
    return {"zstd frames": zstandard.compress, "gzip members": gzip.compress, "": bytes}[coding]


def cut(rng, data):
    size = rng.choice((1, 9, 200, 100_000)) if len(data) < 3000 else 500
    return [data[at : at + size] for at in range(0, len(data), size)]


class Wire:
    """Sends a reply frame by frame, in the seed's spelling, and notes whether the client has had each in time."""

    def __init__(self, rng):
        self.rng, self.received, self.is_late = rng, b"", False
        self.coding = rng.choice(["", "", "", "gzip", "deflate", "raw deflate", "br", "zstd frames", "gzip members"])
        self.line_end, self.blank = rng.choice([b"\n", b"\r\n"]), rng.random() < 0.7
        self.label = rng.choice(["text/event-stream", "application/json", "text/plain"])

    def response(self, status, body):
        headers = {
            "content-type": self.label,
            "content-encoding": self.coding.split()[-1 if "raw" in self.coding else 0] if self.coding else "identity",
        }
        return httpx.Response(status, headers=headers, content=self._chunks(status, body))

    async def _chunks(self, status, body):
        compress, self.received = compressor(self.coding), b""
        if not body.startswith((b"data:", b"event:")):
            for chunk in cut(self.rng, compress(body)):
                yield chunk
            return
        for count, frame in enumerate(body.split(b"\n\n")[:-1], 1):
            for chunk in cut(self.rng, compress((frame + b"\n" * (1 + self.blank)).replace(b"\n", self.line_end))):
                yield chunk
            self.is_late |= self.received.count(b"data:") < count or not self.received.endswith(b"\n")


class Site:
    """A proxy and a vendor with the seed's faults. The vendor needs nothing, and may dislike what it issued."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.wire = Wire(rng)
        self.fake = Lenient(
            rng.choice(["reasoning_content", "extra_content"]),
            steps=3,
            parallel=rng.randint(1, 2),
            ids=rng.choice(["long", "short", "positional"]),
        )
        self.dislike = rng.choice([None, None, 400, 401, 403, 404, 409, 413, 422, "inside a 200"])
        # A crash and a refusal inside a 200 each cost the client one retry.
        self.proxy_dislike = rng.choice([None, None, None, 400, 422, 400 if self.dislike == "inside a 200" else 500])
        self.respells, self.hosts = rng.random() < 0.5, rng.choice([["a.test"], ["a.test", "b.test"]])
        self.http = httpx.AsyncClient(transport=httpx.MockTransport(self._vendor))

    async def _vendor(self, request):
        body = json.loads(request.content)
        assert not TAG.search(request.content.decode())
        if self.dislike and body != stripped(body):
            if self.dislike != "inside a 200":
                return self.wire.response(self.dislike, b'{"error": {"message": "Not like this."}}')
            refusal = b'{"type": "error", "error": {"message": "The encrypted content could not be verified."}}'
            return self.wire.response(200, b"data: %s\n\n" % refusal if body.get("stream") else refusal)
        reply = await http_for(self.fake).post(request.url.raw_path.decode(), content=request.content)
        return self.wire.response(200, reply.content)

    async def __call__(self, scope, receive, send):
        body = await body_of(receive)
        if self.proxy_dislike and json.loads(body) != stripped(json.loads(body)):
            await send({"type": "http.response.start", "status": self.proxy_dislike})
            await send({"type": "http.response.body", "body": b"{}"})
            return
        url = httpx.URL(f"https://{self.rng.choice(self.hosts)}{scope['path']}", query=scope["query_string"] or None)
        content = json.dumps(json.loads(body), indent=1).encode() if self.respells else body
        async with self.http.stream("POST", url, content=content) as response:
            headers = [(b"content-type", response.headers["content-type"].encode())]
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            async for chunk in decoded(response, self.wire.coding):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


async def decoded(response, coding):
    """httpx cannot read these three codings in every chunking."""
    start = {
        "gzip members": lambda: zlib.decompressobj(31),
        "raw deflate": lambda: zlib.decompressobj(-15),
        "zstd frames": lambda: zstandard.ZstdDecompressor().decompressobj(),
    }.get(coding if "content-encoding" in response.headers else "")
    unpacker = start and start()
    async for chunk in response.aiter_raw() if start else response.aiter_bytes():
        yield unpacker.decompress(chunk) if start else chunk
        unpacker = start() if start and unpacker.eof else unpacker


async def finishes(seed, front, retries):
    site = Site(seed)
    app = front(site)

    async def watched(scope, receive, send):
        async def noting(message):
            site.wire.received += message.get("body", b"")
            await send(message)

        await app(scope, receive, noting)

    conversation = Conversation(http_for(watched), APIS[seed % 4], stream=seed % 8 > 1)
    while not conversation.is_finished:
        if not (await conversation.step() or (retries and await conversation.step())):
            return False, site.wire.is_late
    return len(conversation.history) > 5, site.wire.is_late


@pytest.mark.parametrize("seed", range(240))
async def test_a_loop_that_works_bare_works_wrapped_and_no_frame_comes_later(seed):
    assert await finishes(seed, lambda app: app, retries=False) == (True, False)
    assert await finishes(seed, wrap, retries=True) == (True, False)


def any_bytes(rng):
    pieces = [
        b"{",
        b"}",
        b'"',
        b"\\",
        b"data: ",
        b"\n",
        b"\r",
        b"\n\n",
        b"[",
        b'"choices":',
        b'"tool_calls":[',
        b"\xff",
        b"\xef\xbb\xbf",
        b"null",
        b"{}",
        b"[DONE]",
        b'"error"',
        b": ",
    ]
    return b"".join(rng.choices(pieces, k=rng.randrange(40)))


@pytest.mark.parametrize("seed", range(300))
async def test_any_other_request_and_any_other_reply_pass_byte_for_byte(seed):
    rng = random.Random(seed)
    model_request = json.dumps(
        {"model": "m", "messages": [{"role": "assistant", "content": "So."}], "input": "Go."}
    ).encode()
    request, reply = rng.choice([any_bytes(rng), model_request]), any_bytes(rng)
    status, path = (
        rng.choice([200, 200, 201, 204, 302, 400, 401, 404, 422, 429, 500, 503]),
        rng.choice([CHAT, MESSAGES, RESPONSES, "/upload"]),
    )
    pieces, upstream, got = cut(rng, request) or [b""], [], []

    async def chunks():
        for chunk in cut(rng, reply):
            yield chunk

    def vendor(sent):
        upstream.append(sent.content)
        return httpx.Response(status, content=chunks())

    async def proxy(scope, receive, send):
        http = httpx.AsyncClient(transport=httpx.MockTransport(vendor))
        async with http.stream("POST", f"https://vendor.test{path}", content=await body_of(receive)) as response:
            await send({"type": "http.response.start", "status": response.status_code})
            async for chunk in response.aiter_raw():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    async def receive():
        return {"type": "http.request", "body": pieces.pop(0), "more_body": bool(pieces)}

    async def send(message):
        got.append(message)

    await wrap(proxy)(http_scope(path=path), receive, send)
    assert (upstream, got[0]["status"], b"".join(each["body"] for each in got[1:])) == ([request], status, reply)


@pytest.mark.parametrize("odd", [b"keep-alive", b"", b'{"logprob": -Infinity}', b"data: {}"])
async def test_an_odd_line_holds_back_no_frame_of_a_stream_with_single_line_ends(odd):
    lines, got = [b"data: %s\n" % each for each in (b"{}", odd, b'{"choices": []}', b"[DONE]")], []

    async def chunks():
        for count, line in enumerate(lines, 1):
            yield line
            assert got == lines[:count]

    async def proxy(scope, receive, send):
        http = httpx.AsyncClient(transport=httpx.MockTransport(lambda _: httpx.Response(200, content=chunks())))
        async with http.stream("POST", f"https://vendor.test{CHAT}", content=await body_of(receive)) as response:
            async for chunk in response.aiter_raw():
                got.append(chunk)

    await wrap(proxy)(http_scope(), receiver(chat(user())), None)
    assert got == lines
