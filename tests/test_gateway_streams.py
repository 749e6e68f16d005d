"""The loop at the level of ASGI messages: liveness, broken streams, and recorded vLLM traffic."""

import json

import anyio
import pytest

from asgi_toolcall_passthrough import Tool, WebSearch
from asgi_toolcall_passthrough.testing import FakeVendor, Say
from asgi_toolcall_passthrough.testing.vendor_apis import MessagesApi, Spoken

from .gateway_clients import SCHEMA, Index, streaming
from .support import (
    CHAT,
    MESSAGES,
    SHARED,
    Rig,
    body_of,
    call,
    chat,
    delta,
    events_of,
    http_for,
    http_scope,
    receiver,
    sse,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio
REQUEST = chat(user(), stream=True, tools=[{"name": "web_search", "input_schema": SCHEMA}])
SEARCH = [
    frame.encode() for frame in MessagesApi().frames(Spoken("So.", [("toolu_1", "web_search", {"query": "q"})]), "m")
]


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def test_text_is_live_and_pings_go_out_while_a_tool_runs():
    out, pinged = [], anyio.Event()

    async def wait_for_pings(query):
        assert b'"text": "o."' in b"".join(out)
        await pinged.wait()
        return "found"

    async def send(message):
        out.append(message.get("body", b""))
        if b"".join(out).count(b"event: ping") >= 3:
            pinged.set()

    vendor = FakeVendor(script=lambda step, _: Say("Done.") if step else Say("So.", [("web_search", {"query": "q"})]))
    app = wrap(vendor, tools=[Tool("web_search", "", SCHEMA, wait_for_pings)], ping_interval=0.01)
    await app(http_scope(path=MESSAGES), receiver(REQUEST), send)
    assert vendor.requests[1].json["messages"][2]["content"][0]["content"] == "found"
    assert b"tool_use" not in b"".join(out)


async def test_an_answer_is_not_held_for_the_apps_background_tasks_and_leaves_byte_for_byte():
    frames, out, answered = [frame.encode() for frame in MessagesApi().frames(Spoken("Done."), "m")], [], anyio.Event()

    async def send(message):
        out.append(message.get("body", b""))
        if message["type"] == "http.response.body" and not message["more_body"]:
            answered.set()

    with anyio.fail_after(5):
        await wrap(streaming(frames, answered.wait), tools=[WebSearch(Index())])(
            http_scope(path=MESSAGES), receiver(REQUEST), send
        )
    assert b"".join(out) == b"".join(frames)


@pytest.mark.parametrize(
    "frames",
    [SEARCH[:-1], [*SEARCH[:-3], SEARCH[-3][:20]], [*SEARCH[:-3], b"data: {oops\n\n", *SEARCH[-3:]], [*SEARCH[:-2], *sse({"error": {"message": "Overloaded"}})]],
    ids=["no stop", "cut mid-frame", "malformed", "error event"],
)  # fmt: skip
async def test_a_broken_stream_runs_no_tool_and_ends_in_one_error_event(frames):
    index = Index()
    response = await http_for(wrap(streaming(frames), tools=[WebSearch(index)])).post(MESSAGES, json=REQUEST)
    kinds = [event["type"] for event in events_of(response.content)]
    assert (kinds[-1], kinds.count("error"), index.queries) == ("error", 1, [])


async def test_an_app_that_raises_after_a_clean_stream_runs_no_tool():
    index, out = Index(), []

    async def crash():
        raise ZeroDivisionError

    async def send(message):
        out.append(message)

    with pytest.raises(ZeroDivisionError):
        await wrap(streaming(SEARCH, crash), tools=[WebSearch(index)])(
            http_scope(path=MESSAGES), receiver(REQUEST), send
        )
    assert (events_of(out[-2]["body"])[0]["type"], out[-1]["more_body"], index.queries) == ("error", False, [])


@pytest.mark.parametrize("after", range(1, 16))
async def test_a_disconnect_at_any_point_ends_the_request_and_starts_no_further_round(after):
    hung_up, sent, rounds = anyio.Event(), [], []

    async def app(scope, receive, send):
        rounds.append(hung_up.is_set())
        await streaming(SEARCH)(scope, receive, send)

    async def send(message):
        sent.append(message)
        if len(sent) == after:
            hung_up.set()
        await anyio.wait_all_tasks_blocked()

    before = len(anyio.get_running_tasks())
    await wrap(app, tools=[WebSearch(Index())])(http_scope(path=MESSAGES), receiver(REQUEST, hung_up), send)
    assert hung_up.is_set() and not any(rounds)
    assert len(anyio.get_running_tasks()) == before


@pytest.mark.skipif(not (SHARED / "recordings").is_dir(), reason="the recordings are not here")
@pytest.mark.parametrize(
    "path", sorted((SHARED / "recordings/vllm-web-search").glob("*.json")), ids=lambda path: path.stem
)
async def test_a_recorded_vllm_loop_gets_the_recorded_second_request(path):
    first, second = json.loads(path.read_text())["exchanges"]
    expected = second["request"]["body"]
    found = expected["messages"][2]["content"][0]["content"]
    rig = Rig(tools=[Tool("web_search", "", SCHEMA, lambda query: found)])
    is_streamed = first["request"]["body"].get("stream")
    replies = [
        [e["response"]["body"].encode()] if is_streamed else json.loads(e["response"]["body"]) for e in (first, second)
    ]
    response = await rig.post(first["request"]["body"], *replies, path=MESSAGES)
    expected["messages"][2]["content"][0].pop("is_error", None)
    expected.get("tool_choice", {}).pop("name", None)
    assert [json.loads(body) for body in rig.sent] == [first["request"]["body"], expected]
    assert response.status_code == 200 and b'"tool_use"' not in response.content and b"end_turn" in response.content


async def test_a_chat_stream_with_no_finish_runs_no_tool():
    ran, request = [], chat(user(), stream=True, tools=[{"function": {"name": "purge"}}])
    app = wrap(
        streaming(sse(delta(tool_calls=[call(name="purge", arguments="")]), "[DONE]")),
        tools=[Tool("purge", "", SCHEMA, lambda: ran.append(1))],
    )
    response = await http_for(app).post(CHAT, json=request)
    assert (ran, events_of(response.content)[-1]["choices"][0]["finish_reason"]) == ([], "length")


async def test_an_upstream_that_stays_open_after_its_end_marker_does_not_hold_the_next_round():
    async def lingering(scope, receive, send):
        await body_of(receive)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await send({"type": "http.response.body", "body": b"".join(SEARCH), "more_body": True})
        if not index.queries:
            await receive()

    index = Index()
    with anyio.fail_after(20):
        response = await http_for(wrap(lingering, tools=[WebSearch(index)], max_rounds=2)).post(MESSAGES, json=REQUEST)
    assert (index.queries, events_of(response.content)[-1]["type"]) == (["q"], "message_stop")
