"""What the middleware holds on to."""

import gc
import tracemalloc

import anyio
import anyio.lowlevel
import httpx
import pytest
from starlette.responses import StreamingResponse

from asgi_toolcall_passthrough import Store

from .support import (
    Forwarder,
    Rig,
    assistant,
    call,
    chat,
    completion,
    delta,
    http_scope,
    long_id,
    receiver,
    result,
    sse,
    stripped,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio


class Nowhere(Store):
    def read(self, keys):
        return [[] for _ in keys]

    def write(self, entries):
        pass

    def purge(self):
        pass

    read_nowait, write_nowait = read, write


@pytest.fixture
def traced():
    tracemalloc.start()

    def in_use():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    yield in_use
    tracemalloc.stop()


def starting_early(app):
    async def early(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await app(scope, receive, lambda message: send(message) if "body" in message else anyio.lowlevel.checkpoint())

    return early


@pytest.mark.parametrize("kind", [lambda app: app, starting_early])
async def test_the_cache_stays_within_its_bound_and_keeps_no_request(traced, kind):
    rig, bound = Rig(), 1_000_000
    rig.app = wrap(kind(rig.proxy), store=Nowhere(), cache_bytes=bound)
    before = traced()
    for conversation in range(40):
        history = [user(f"{conversation} " * 20_000)]
        for step in range(4):
            turn = assistant(call(long_id((conversation, step))), reasoning_content=f"{step} " * 25_000)
            await rig.post(chat(*history), completion(turn))
            history += [stripped(turn), result()]
    assert rig.sent[0].count(b"reasoning_content") == 3
    for held in (rig.sent, rig.proxy.received, history):
        held.clear()
    assert traced() - before < bound * 1.2


@pytest.mark.parametrize("is_tapped", [False, True])
async def test_a_long_stream_of_text_is_not_held(traced, is_tapped):
    (frame,), held = sse(delta(content="some words " * 20)), []

    async def frames():
        for number in range(10_000):
            yield frame
            if number in (0, 9_999):
                held.append(traced())

    app = Forwarder(httpx.MockTransport(lambda _: httpx.Response(200, content=frames())))
    app = app if is_tapped else StreamingResponse(frames())
    await wrap(app)(
        http_scope(), receiver(chat(user(), stream=True)), lambda _: anyio.lowlevel.checkpoint_if_cancelled()
    )
    assert held[1] - held[0] < 100_000
