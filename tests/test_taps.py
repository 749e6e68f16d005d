"""Each HTTP client, against a real server."""

import asyncio
import contextlib
import json
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import anyio
import brotli
import httpx
import httpx2
import pytest
import requests

from asgi_toolcall_passthrough import current_request
from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Verdict, serve

from .support import (
    CHAT,
    TAG,
    Forwarder,
    Rig,
    assistant,
    body_of,
    call,
    chat,
    completion,
    google,
    http_for,
    http_scope,
    receiver,
    result,
    stripped,
    stripped_reply,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio
JSON = {"content-type": "application/json"}


def httpx_callers(library):
    async def buffered(url, body):
        async with library.AsyncClient(verify=False) as client:
            response = await client.post(url, content=body, headers=JSON)
            return response.status_code, response.content

    async def streamed(url, body):
        async with library.AsyncClient(verify=False) as client:
            async with client.stream("POST", url, content=body) as response:
                content = b"".join([chunk async for chunk in response.aiter_bytes()])
            assert response.elapsed.total_seconds() > 0
            return response.status_code, content

    def blocking(url, body):
        with library.Client(verify=False) as client, client.stream("POST", url, content=body) as response:
            return response.status_code, response.read()

    async def on_the_loop(url, body):
        return blocking(url, body)

    async def in_a_thread(url, body):
        return await anyio.to_thread.run_sync(blocking, url, body)

    return {f"{library.__name__} {each.__name__}": each for each in (buffered, streamed, on_the_loop, in_a_thread)}


def aiohttp_caller(read):
    async def caller(url, body):
        async with aiohttp.ClientSession() as session, session.post(url, data=body, middlewares=()) as response:
            return response.status, await read(response)

    return caller


async def joined(chunks):
    return b"".join([chunk[0] if isinstance(chunk, tuple) else chunk async for chunk in chunks])


def requests_caller(streamed):
    async def caller(url, body):
        with requests.post(url, data=body.decode(), stream=streamed) as response:  # noqa: ASYNC210
            return response.status_code, b"\n".join(response.iter_lines()) + b"\n" if streamed else response.content

    return caller


class OverAiohttp(httpx.AsyncBaseTransport):
    async def handle_async_request(self, request):
        status, body = await aiohttp_caller(lambda response: response.read())(str(request.url), request.content)
        return httpx.Response(status, content=body)


async def through_two_libraries(url, body):
    response = await httpx.AsyncClient(transport=OverAiohttp()).post(url, content=body)
    return response.status_code, response.content


CALLERS = {
    **httpx_callers(httpx),
    **httpx_callers(httpx2),
    "aiohttp read": aiohttp_caller(lambda response: response.read()),
    "aiohttp lines": aiohttp_caller(lambda response: joined(response.content)),
    "aiohttp iter_any": aiohttp_caller(lambda response: joined(response.content.iter_any())),
    "aiohttp iter_chunked": aiohttp_caller(lambda response: joined(response.content.iter_chunked(7))),
    "aiohttp iter_chunks": aiohttp_caller(lambda response: joined(response.content.iter_chunks())),
    "requests": requests_caller(False),
    "requests streamed": requests_caller(True),
    "httpx over aiohttp": through_two_libraries,
}


def lossy_proxy(url, caller):
    async def proxy(scope, receive, send):
        status, body = await caller(
            url + scope["path"], json.dumps(stripped(json.loads(await body_of(receive)))).encode()
        )
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body", "body": stripped_reply(body) if status == 200 else body})

    return proxy


class Site:
    """One server for the module, with a vendor and a Content-Encoding for each test."""

    async def __call__(self, scope, receive, send):
        packer = {"gzip": zlib.compressobj(wbits=31), "br": brotli.Compressor(), "": None}[self.coding]

        async def compressing(message):
            if message["type"] == "http.response.start":
                message["headers"] = [(b"content-encoding", self.coding.encode())]
            elif self.coding == "gzip":
                message["body"] = packer.compress(message["body"]) + packer.flush(
                    zlib.Z_SYNC_FLUSH if message["more_body"] else zlib.Z_FINISH
                )
            else:
                message["body"] = packer.process(message["body"]) + (
                    packer.flush() if message["more_body"] else packer.finish()
                )
            await send(message)

        await self.vendor(scope, receive, compressing if packer else send)

    vendor, coding = FakeVendor(), ""


@pytest.fixture(scope="module")
def running_site():
    site = Site()
    with serve(site) as site.url:
        yield site


@pytest.fixture
def site(running_site):
    running_site.vendor, running_site.coding = FakeVendor("reasoning_content", steps=3, accepts_dummies=True), ""
    return running_site


@pytest.mark.parametrize("coding", ["", "gzip", "br"])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("client", CALLERS)
async def test_each_client_is_tapped_once_and_can_recover(site, client, streamed, coding, tmp_path):
    site.coding, events, proxy = coding, [], lossy_proxy(site.url, CALLERS[client])
    conversation = Conversation(http_for(proxy), stream=streamed)
    assert await conversation.step()
    assert not await conversation.step()
    conversation.http = http_for(wrap(proxy, on_event=events.append, store=f"sqlite:///{tmp_path}/records.db"))
    assert await conversation.run()
    assert site.vendor.verdicts == [Verdict.DUMMY, Verdict.KEPT, Verdict.KEPT]
    assert sum(event.kind == "recorded" for event in events) == 3


@pytest.mark.parametrize("coding", ["", "gzip", "br"])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("client", CALLERS)
async def test_each_client_hands_the_proxy_tagged_ids(site, client, streamed, coding):
    site.coding, site.vendor.ids = coding, "positional"
    conversation = Conversation(http_for(wrap(lossy_proxy(site.url, CALLERS[client]))), stream=streamed)
    assert await conversation.run()
    assert len(set(TAG.findall(json.dumps(conversation.history)))) == 3
    assert (site.vendor.verdicts, TAG.search(site.vendor.requests[-1].body.decode())) == ([Verdict.KEPT] * 3, None)


async def forward_httpx(url, body):
    async with httpx.AsyncClient(verify=False) as client, client.stream("POST", url, content=body) as response:
        return response.headers.raw, await joined(response.aiter_raw())


async def forward_aiohttp(url, body):
    async with aiohttp.ClientSession(auto_decompress=False) as session, session.post(url, data=body) as response:
        assert [name.decode().lower() for name, _ in response.raw_headers] == [
            name.lower() for name in response.headers
        ]
        return response.raw_headers, await response.read()


@pytest.mark.parametrize("coding", ["", "gzip"])
@pytest.mark.parametrize("forward", [forward_httpx, forward_aiohttp])
async def test_a_proxy_that_forwards_raw_bytes_and_headers_forwards_true_ones(site, forward, coding):
    async def proxy(scope, receive, send):
        headers, body = await forward(site.url + CHAT, await body_of(receive))
        assert dict(headers).get(b"content-length") in (None, b"%d" % len(body))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    site.coding, site.vendor.ids = coding, "positional"
    response = await http_for(wrap(proxy)).post(CHAT, json=chat(user()))
    assert TAG.search(response.json()["choices"][0]["message"]["tool_calls"][0]["id"])


@pytest.mark.parametrize("client", CALLERS)
async def test_an_error_that_we_read_reaches_the_proxy_as_it_was_sent(site, client):
    site.coding, proxy = "gzip", lossy_proxy(site.url, CALLERS[client])
    request = chat(user(), assistant(call()), result())
    bare, wrapped = [await http_for(app).post(CHAT, json=request) for app in (proxy, wrap(proxy, recover=False))]
    assert (wrapped.status_code, wrapped.content) == (400, bare.content)


async def test_a_call_outside_a_request_is_left_alone_even_from_a_task_that_a_request_started():
    rig, later, tasks = Rig(), asyncio.Event(), []
    await rig.post(chat(user()), completion(assistant(call(extra_content=google(1)))))
    request = chat(user(), assistant(call()), result())

    async def afterwards():
        await later.wait()
        await rig.proxy.http.post(f"https://vendor.test{CHAT}", json=request)

    rig.proxy.on_request = lambda body: tasks.append(asyncio.create_task(afterwards())) or body
    assert await rig.upstream(request) != request
    later.set()
    await tasks[0]
    assert json.loads(rig.sent[-1]) == request


@pytest.mark.parametrize("is_bound", [False, True])
async def test_a_proxy_that_calls_from_its_own_thread_can_bind_the_request(site, is_bound):
    def work(handle, url, body):
        with (handle if is_bound else current_request()).bind():
            response = requests.post(url, data=body)
        return response.status_code, response.content

    with ThreadPoolExecutor(1) as pool:
        app = wrap(
            lossy_proxy(site.url, lambda *a: asyncio.wrap_future(pool.submit(work, current_request(), *a))),
            recover=False,
        )
        assert await Conversation(http_for(app)).run() == is_bound


@pytest.mark.parametrize(
    "header", [{"Authorization": "AWS4-HMAC-SHA256 Credential=x"}, {"Content-Digest": "sha-256=:x:"}]
)
async def test_a_signed_call_is_reported_and_its_fields_are_restored_before_the_proxy_signs(header):
    vendor, events = FakeVendor(), []
    proxy = Forwarder(vendor)
    proxy.http.headers.update(header)
    assert await Conversation(http_for(wrap(proxy, on_event=events.append))).run()
    assert [each.body for each in vendor.requests] == proxy.received
    assert sum(event.kind == "skipped" and "not edited" in event.detail for event in events) == 3


async def test_a_proxy_that_stops_reading_at_the_finish_has_been_recorded():
    vendor = FakeVendor()

    async def proxy(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        async with httpx.AsyncClient(verify=False).stream(
            "POST", url + CHAT, content=await body_of(receive)
        ) as response:
            async for line in response.aiter_lines():
                await send({"type": "http.response.body", "body": line.encode() + b"\n", "more_body": True})
                if '"finish_reason": "' in line:
                    break
        await send({"type": "http.response.body", "body": b"\n"})

    with serve(vendor) as url:
        assert await Conversation(http_for(wrap(proxy)), stream=True).run()


@pytest.mark.parametrize("library", [httpx, requests])
async def test_a_response_hook_that_raises_does_not_stop_the_way_back_to_the_proxys_bytes(site, library):
    async def caller(url, body):
        hooks = {"response": [lambda response, **_: response.raise_for_status()]}
        client = httpx.Client(event_hooks=hooks, verify=False) if library is httpx else requests.Session()
        response = client.post(url, **({"content": body} if library is httpx else {"data": body, "hooks": hooks}))
        return response.status_code, response.content

    conversation = Conversation(http_for(wrap(lossy_proxy(site.url, caller), recover=False)))
    assert await conversation.step()
    site.vendor.field = None
    assert await conversation.step()
    assert [each.status for each in site.vendor.requests] == [200, 422, 200]


async def test_a_side_call_does_not_turn_off_the_fallback_for_a_body_that_is_streamed():
    vendor, guard = http_for(FakeVendor()), http_for(FakeVendor(None, steps=0))

    async def caller(url, body):
        async def chunks():
            yield body

        await guard.post(CHAT, json=chat(user("Is this safe?")))
        return await vendor.post(url, content=chunks())

    async def proxy(scope, receive, send):
        response = await caller(CHAT, await body_of(receive))
        await send({"type": "http.response.start", "status": response.status_code})
        await send({"type": "http.response.body", "body": response.content})

    assert await Conversation(http_for(wrap(proxy, recover=False))).run()


async def test_a_proxy_that_reads_requests_raw_stream_gets_errors_whole_and_the_fallback(site):
    async def proxy(scope, receive, send):
        response = requests.post(site.url + CHAT, data=await body_of(receive), stream=True)  # noqa: ASYNC210
        await send({"type": "http.response.start", "status": response.status_code})
        await send({"type": "http.response.body", "body": response.raw.read()})

    http = http_for(wrap(proxy, recover=False))
    assert await Conversation(http).run()
    assert "must be passed back" in (await http.post(CHAT, json=chat(user(), assistant(call()), result()))).text


async def status_by_httpx(url, body):
    async with httpx.AsyncClient(verify=False) as client, client.stream("POST", url, content=body) as response:
        yield response.status_code
        yield await response.aread()


async def status_by_blocking_httpx(url, body):
    with httpx.Client(verify=False) as client, client.stream("POST", url, content=body) as response:  # noqa: ASYNC212
        yield response.status_code
        yield response.read()


async def status_by_aiohttp(url, body):
    async with aiohttp.ClientSession() as session, session.post(url, data=body) as response:
        yield response.status
        yield await response.read()


async def status_by_requests(url, body):
    with requests.post(url, data=body, stream=True) as response:  # noqa: ASYNC210
        yield response.status_code
        yield response.content


@pytest.mark.parametrize("fate", ["comes late", "is cut", "is not read"])
@pytest.mark.parametrize("status", [400, 429])
@pytest.mark.parametrize("caller", [status_by_httpx, status_by_blocking_httpx, status_by_aiohttp, status_by_requests])
async def test_an_errors_status_does_not_wait_for_its_body(servers, caller, status, fate):
    has_status, seen = threading.Event(), []

    async def vendor(scope, receive, send):
        await body_of(receive)
        await send({"type": "http.response.start", "status": status, "headers": [(b"content-length", b"8")]})
        await send({"type": "http.response.body", "body": b"slow", "more_body": True})
        if fate != "is cut" and await anyio.to_thread.run_sync(has_status.wait, 20):
            await send({"type": "http.response.body", "body": b"down"})

    async def proxy(scope, receive, send):
        async with contextlib.aclosing(caller(servers[1].url + CHAT, await body_of(receive))) as steps:
            seen.append(await anext(steps))
            if fate != "is not read":
                has_status.set()
                try:
                    seen.append(await anext(steps))
                except (
                    httpx.RemoteProtocolError,
                    aiohttp.ClientPayloadError,
                    requests.exceptions.ChunkedEncodingError,
                ):
                    seen.append("cut")
        has_status.set()

    servers[1].app = vendor
    with anyio.fail_after(15):
        await wrap(proxy)(http_scope(), receiver(chat(user(), assistant(call()), result())), None)
    assert seen == [status, *{"comes late": [b"slowdown"], "is cut": ["cut"], "is not read": []}[fate]]


@pytest.mark.parametrize("status", [307, 308])
@pytest.mark.parametrize("client", ["aiohttp", "httpx", "requests"])
async def test_a_redirect_gets_the_whole_edited_body(site, servers, client, status):
    async def moved(scope, receive, send):
        await body_of(receive)
        await send(
            {"type": "http.response.start", "status": status, "headers": [(b"location", (site.url + CHAT).encode())]}
        )
        await send({"type": "http.response.body"})

    async def caller(url, body):
        headers = {"content-length": str(len(body))}
        if client == "aiohttp":
            async with aiohttp.request("POST", url, data=body, headers=headers) as response:
                return response.status, await response.read()
        options = {"content": body, "follow_redirects": True, "verify": False} if client == "httpx" else {"data": body}
        response = (httpx if client == "httpx" else requests).post(url, headers=headers, **options)
        return response.status_code, response.content

    servers[1].app = moved
    assert await Conversation(http_for(wrap(lossy_proxy(servers[1].url, caller), recover=False))).run()
