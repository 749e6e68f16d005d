"""The middleware as an ASGI citizen."""

import contextlib
import gzip
import json
import subprocess
import sys

import anyio
import anyio.lowlevel
import httpx
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Mount, Route

from asgi_toolcall_passthrough import ToolCallPassthroughMiddleware
from asgi_toolcall_passthrough.testing import Conversation, FakeVendor

from .support import (
    CHAT,
    GEMINI,
    MESSAGES,
    RESPONSES,
    Forwarder,
    Rig,
    assistant,
    body_of,
    call,
    chat,
    completion,
    delta,
    google,
    http_for,
    http_scope,
    receiver,
    result,
    sse,
    stream,
    stripped,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_loop_finishes_on_the_default_store(streamed):
    app = ToolCallPassthroughMiddleware(Forwarder(FakeVendor(steps=3), on_request=stripped))
    assert await Conversation(http_for(app), stream=streamed).run()


@pytest.mark.parametrize(
    "scope",
    [
        {"type": "lifespan"},
        {"type": "websocket", "path": CHAT},
        http_scope(method="GET"),
        http_scope(path="/v1/embeddings"),
    ],
)
async def test_other_traffic_passes_untouched(scope):
    seen, receive, send = [], object(), object()

    async def app(*arguments):
        seen.extend(arguments)

    await wrap(app)(scope, receive, send)
    assert all(a is b for a, b in zip(seen, (scope, receive, send), strict=True))


async def test_it_works_as_added_middleware_under_a_mount_and_around_other_middleware():
    upstream, routes = httpx.AsyncClient(transport=httpx.ASGITransport(FakeVendor())), []

    async def endpoint(request):
        response = await upstream.post(f"http://vendor{CHAT}", json=stripped(await request.json()))
        return JSONResponse(stripped(response.json()) | {"padding": "x" * 999})

    async def outer(scope, receive, send):
        await app(scope, receive, send)
        routes.append(scope["endpoint"])

    passing = Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    app = Starlette(
        routes=[Mount("/team", routes=[Route(CHAT, endpoint, methods=["POST"])])],
        middleware=[Middleware(GZipMiddleware), passing],
    )
    app.add_middleware(ToolCallPassthroughMiddleware, store="memory://")
    http = httpx.AsyncClient(transport=httpx.ASGITransport(outer), base_url="http://proxy/team")
    conversation = Conversation(http, habit="echoes")
    assert await conversation.run()
    assert "extra_content" in conversation.history[1]["tool_calls"][0]
    assert routes == [endpoint] * 3


async def test_wrapping_twice_handles_a_request_once():
    inner, outer = [], []
    assert await Conversation(
        http_for(wrap(wrap(Forwarder(FakeVendor()), on_event=inner.append), on_event=outer.append))
    ).run()
    assert (bool(inner), bool(outer)) == (False, True)


@pytest.mark.parametrize("spec_version", ["2.3", "2.4"])
async def test_each_frame_goes_out_before_the_next_exists_and_a_disconnect_reaches_the_app(spec_version):
    frames, got = sse(delta(content="a"), delta(tool_calls=[call(index=0)]), delta(content="b")), []
    hung_up = anyio.Event()

    async def source():
        for number, frame in enumerate(frames):
            yield frame
            assert got == frames[: number + 1]
        while True:  # only the disconnect ends this
            await anyio.lowlevel.checkpoint()
            yield b": ping\n\n"

    async def send(message):
        if hung_up.is_set() and spec_version == "2.4":
            raise OSError
        got.extend(filter(None, [message.get("body")]))
        if len(got) > len(frames):
            hung_up.set()

    body = source()
    scope = http_scope() | {"asgi": {"spec_version": spec_version}}
    with anyio.fail_after(5):
        try:
            await wrap(StreamingResponse(body, media_type="text/event-stream"))(
                scope, receiver(chat(user(), stream=True), hung_up), send
            )
        except Exception as error:
            assert (spec_version, type(error).__name__) == ("2.4", "ClientDisconnect")
    await body.aclose()
    assert got[:3] == frames and set(got[3:]) == {b": ping\n\n"}


async def test_a_client_that_hangs_up_mid_upload_never_reaches_the_app():
    messages, reached = [{"type": "http.disconnect"}, {"type": "http.request", "body": b"{}", "more_body": True}], []

    async def receive():
        return messages.pop()

    async def app(scope, receive, send):
        reached.append(scope)

    await wrap(app)(http_scope(), receive, None)
    assert not messages and not reached


@pytest.mark.parametrize(
    ("path", "keys"), [(CHAT, {"code": "request_too_large"}), (RESPONSES, {"type": "invalid_request_error"}), (MESSAGES, {"type": "request_too_large"}), (GEMINI, {"code": 413})]
)  # fmt: skip
async def test_a_body_over_the_limit_gets_a_413_in_the_apis_shape(path, keys):
    async def endless():
        while True:
            yield b" " * 64

    rig = Rig(max_body_bytes=100)
    for response in (
        await rig.post(b" " * 101, path=path),
        await http_for(rig.app).post(path, content=(body := endless())),
    ):
        assert response.status_code == 413
        assert keys.items() <= response.json()["error"].items() and "max_body_bytes" in response.text
    await body.aclose()
    assert not rig.proxy.received
    assert (await rig.post(b" " * 100, path=path)).status_code == 200


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_reply_over_the_limit_passes_unread_and_is_reported(streamed):
    rig, turn = Rig(max_body_bytes=500), assistant(call("", extra_content=google(1)), content="x" * 2000)
    body = b"".join(stream(delta(**turn))) if streamed else json.dumps(completion(turn)).encode()
    response = await rig.post(chat(user(), stream=streamed), [body[at : at + 100] for at in range(0, len(body), 100)])
    assert response.content == body
    assert set(rig.counts) == {"skipped"}


async def test_a_compressed_reply_of_the_app_is_recorded_and_passes_as_it_is():
    seen, reply = [], gzip.compress(json.dumps(completion(assistant(call(extra_content=google(1))))).encode())

    async def app(scope, receive, send):
        seen.append(json.loads(await body_of(receive)))
        await send({"type": "http.response.start", "status": 200, "headers": [(b"Content-Encoding", b"gzip")]})
        await send({"type": "http.response.body", "body": reply})

    http = http_for(wrap(app))
    assert (await http.post(CHAT, json=chat(user()))).content == gzip.decompress(reply)
    await http.post(CHAT, json=chat(user(), assistant(call()), result()))
    assert seen[1]["messages"][1] == assistant(call(extra_content=google(1)))


async def test_an_app_that_raises_mid_stream_raises_through_us_after_what_it_sent():
    sent, frame = [], sse(delta(content="a"))[0]

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": frame, "more_body": True})
        raise ZeroDivisionError

    async def send(message):
        sent.append(message.get("body"))

    with pytest.raises(ZeroDivisionError):
        await wrap(app)(http_scope(), receiver(chat(user(), stream=True)), send)
    assert sent == [None, frame]


@pytest.mark.reports_fault
@pytest.mark.parametrize("option", ["tenant", "on_event"])
async def test_a_function_of_the_operator_that_raises_does_not_fail_the_request(option, caplog):
    def broken(_):
        raise KeyError("a " + "secret")

    conversation = Conversation(http_for(wrap(Forwarder(FakeVendor()), **{option: broken})), habit="echoes")
    assert await conversation.run()
    assert "KeyError" in caplog.text and "a secret" not in caplog.text


@pytest.mark.parametrize(
    "option",
    [
        {"store": "postgres://user:hunter2@host"},
        {"store": "redis://user:hunter2@host:port"},
        {"store": "sqlite://"},
        {"store": "memory://?max_bytes=lots"},
        {"store": 3},
        {"tenant": "alice"},
        {"fields": "musings"},
        {"fields": ["content"]},
        {"same_origin": ["a.test", "b.test"]},
        {"same_origin": [["https://a.test"]]},
        {"recover": "no"},
        {"observe": 1},
        {"tag_ids": "no"},
        {"on_event": []},
        {"max_body_bytes": 0},
        {"cache_bytes": "64M"},
    ],
)
def test_a_bad_option_fails_at_start_up_and_names_itself(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}") as raised:
        wrap(FakeVendor(), **option)
    assert "hunter2" not in str(raised.value)


def test_no_http_library_is_imported_for_us_and_one_imported_later_is_tapped():
    script = """
import sys
from asgi_toolcall_passthrough import ToolCallPassthroughMiddleware
ToolCallPassthroughMiddleware(print, store="memory://")
assert not {"httpx", "httpx2", "aiohttp", "requests", "jsonschema"} & set(sys.modules)
import httpx2
httpx2.alias_httpx()
import httpx
assert not hasattr(httpx.Client.send.__wrapped__, "__wrapped__")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("kind", "streamed", "chunks"),
    [(b"application/json", False, [b" ", b"\n"]), (b"application/x-ndjson", True, [b"{}\n"] * 2), (b"text/plain", True, [b"dear", b" you"])],
)  # fmt: skip
async def test_keep_alive_white_space_and_streams_that_are_not_sse_are_not_held(kind, streamed, chunks):
    got = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
        for number, chunk in enumerate(chunks, 1):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            assert got == [None, *chunks[:number]]

    async def send(message):
        got.append(message.get("body"))

    await wrap(app)(http_scope(), receiver(chat(user(), stream=streamed)), send)
    assert got[1:] == chunks


async def test_a_plain_function_and_a_legacy_app_can_be_wrapped():
    vendor = FakeVendor()
    for app in (
        lambda scope, receive, send: vendor(scope, receive, send),
        lambda scope: lambda receive, send: vendor(scope, receive, send),
    ):
        assert await Conversation(http_for(wrap(app))).run()


@pytest.mark.parametrize("how", ["send raises", "cancelled"])
@pytest.mark.parametrize("after", range(1, 7))
async def test_a_hang_up_at_any_point_closes_the_upstream_and_leaves_no_context(how, after):
    frames, closed, sent = stream(delta(content="a"), delta(tool_calls=[call(extra_content=google(1))])), [], []

    class Upstream(httpx.AsyncByteStream):
        def __aiter__(self):
            return self

        async def __anext__(self):
            if not frames:
                raise StopAsyncIteration
            return frames.pop(0)

        async def aclose(self):
            closed.append(True)

    async def send(message):
        sent.append(message)
        if len(sent) == after:
            if how == "send raises":
                raise OSError
            scope.cancel()
            await anyio.lowlevel.checkpoint()

    proxy, events = Forwarder(httpx.MockTransport(lambda _: httpx.Response(200, stream=Upstream()))), []
    with contextlib.suppress(OSError), anyio.CancelScope() as scope:
        await wrap(proxy, on_event=events.append)(http_scope(), receiver(chat(user(), stream=True)), send)
    assert (len(sent), closed) == (after, [True])
    before, frames[:] = len(events), stream(delta(tool_calls=[call(extra_content=google(2))]))
    await proxy.http.post(f"https://vendor.test{CHAT}", json=chat(user()))
    assert len(events) == before


async def test_a_vendor_that_stops_mid_frame_has_its_bytes_passed_on():
    chunks = [*sse(delta(content="a")), b'data: {"choices":[{"delta":{"tool_calls":[{"extra_con']
    assert (await Rig().post(chat(user(), stream=True), chunks)).content == b"".join(chunks)


async def test_the_apps_own_refusal_does_not_wait_for_its_body():
    got, has_status = [], anyio.Event()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 400})
        await send({"type": "http.response.body", "body": b"slow", "more_body": True})
        await has_status.wait()
        await send({"type": "http.response.body", "body": b"down"})

    async def send(message):
        got.append(message.get("status") or message["body"])
        has_status.set()

    with anyio.fail_after(10):
        await wrap(app)(http_scope(), receiver(chat(user(), assistant(call()), result())), send)
    assert got == [400, b"slow", b"down"]


async def test_a_429_whose_body_never_comes_reaches_the_proxy():
    async def never():
        yield b"{"
        await anyio.sleep_forever()

    async def proxy(scope, receive, send):
        http = httpx.AsyncClient(transport=httpx.MockTransport(lambda _: httpx.Response(429, content=never())))
        async with http.stream("POST", f"https://vendor.test{CHAT}", content=await body_of(receive)) as response:
            await send({"type": "http.response.start", "status": response.status_code})
            await send({"type": "http.response.body"})

    tasks = len(anyio.get_running_tasks())
    with anyio.fail_after(10):
        response = await http_for(wrap(proxy)).post(CHAT, json=chat(user(), assistant(call()), result()))
    await anyio.wait_all_tasks_blocked()
    assert (response.status_code, len(anyio.get_running_tasks())) == (429, tasks)


@pytest.mark.parametrize(
    "headers, part",
    [
        ([(b"content-type", b"text/event-stream")], b'data: {"choices": [{"del'),
        ([(b"content-type", b"application/json"), (b"content-length", b"99")], b'{"choices": ['),
    ],
)
async def test_an_app_that_returns_with_its_reply_unfinished_has_all_of_its_bytes_passed_on(headers, part):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": part, "more_body": True})

    async def send(message):
        got.append(message)

    got = []
    await wrap(app)(http_scope(), receiver(chat(user())), send)
    assert (got[0]["status"], b"".join(each["body"] for each in got[1:]), got[-1]["more_body"]) == (200, part, True)
