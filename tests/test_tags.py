"""The client gets ids that are worth keeping, and the vendor gets its own back."""

import json

import pytest

from asgi_toolcall_passthrough import MemoryStore
from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Verdict

from .blocks import (
    candidate,
    claude,
    contents,
    function_call,
    item_call,
    message,
    reasoning,
    responses,
    thinking,
    tool_use,
)
from .support import (
    GEMINI,
    MESSAGES,
    RESPONSES,
    TAG,
    Forwarder,
    Rig,
    assistant,
    call,
    chat,
    completion,
    delta,
    events_of,
    google,
    http_for,
    long_id,
    result,
    sig,
    sse,
    stream,
    stripped,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio


async def shown_ids(rig, history, *ids, **fields):
    calls = [call(each, arguments=str(n)) for n, each in enumerate(ids)]
    return [
        each["id"] for each in (await rig.shown(chat(*history), completion(assistant(*calls, **fields))))["tool_calls"]
    ]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("ids", ["short", "positional", "empty"])
@pytest.mark.parametrize("api", ["chat", "messages", "responses", "gemini"])
async def test_every_api_shows_distinct_ids_and_sends_the_vendors_own(api, ids, streamed):
    vendor, store = FakeVendor(steps=3, parallel=2, ids=ids, accepts_dummies=True), MemoryStore()
    conversation = Conversation(http_for(wrap(Forwarder(vendor), store=store)), api, stream=streamed)
    assert await conversation.run()
    assert vendor.verdicts == [Verdict.KEPT] * 3
    tags = TAG.findall(json.dumps(conversation.history))
    assert (len(tags), len(set(tags))) == (12, 6)

    conversation.http = http_for(wrap(Forwarder(vendor), store=MemoryStore()))
    conversation.ask("And tomorrow?")
    await conversation.step()
    assert not any(TAG.search(each.body.decode()) for each in vendor.requests)


async def test_a_vendor_without_state_is_tagged_only_where_an_id_is_empty_or_taken():
    history = [user(), assistant(call("call_0")), result()]
    shown = await shown_ids(Rig(), history, "call_1", "call_0", "", "call_1")
    assert [TAG.sub("+", each) for each in shown] == ["call_1", "call_0+", "+", "call_1+"]


async def test_a_long_id_is_tagged_only_when_it_is_in_the_history():
    history = [user(), assistant(call(long_id(1))), result()]
    shown = await shown_ids(Rig(), history, long_id(1), long_id(2), reasoning_content="Hm.")
    assert [TAG.sub("+", each) for each in shown] == [long_id(1) + "+", long_id(2)]


async def test_a_turn_without_state_is_tagged_once_its_vendor_has_issued_some():
    rig = Rig()
    await shown_ids(rig, [user("one")], long_id(1), reasoning_content="Hm.")
    assert TAG.search(*await shown_ids(rig, [user("two")], "call_0"))


@pytest.mark.parametrize("options", [{"tag_ids": False}, {"observe": True}])
async def test_tags_can_be_turned_off(options):
    assert await shown_ids(Rig(**options), [user()], "call_0", reasoning_content="Hm.") == ["call_0"]


async def test_earlier_tags_still_come_off_when_tags_are_turned_off():
    (tagged,) = await shown_ids(Rig(), [user()], "call_0", reasoning_content="Hm.")
    sent = await Rig(tag_ids=False).upstream(chat(user(), assistant(call(tagged)), result(call_id=tagged)))
    assert sent == chat(user(), assistant(call("call_0")), result(call_id="call_0"))


async def test_an_id_that_only_looks_tagged_is_left_alone():
    request = chat(user(), assistant(call("call_tpSalesReportForMay1")), result(call_id="call_tpSalesReportForMay1"))
    request["messages"][1]["tool_calls"].append(call("call_tpSalesReportForMay"))
    assert await Rig().upstream(request) == request


async def test_a_tag_that_is_quoted_in_an_input_or_a_result_stays():
    rig = Rig()
    reply = await rig.post(claude(), message([thinking(1), tool_use(1) | {"id": "toolu_1"}]), path=MESSAGES)
    tagged = reply.json()["content"][1]["id"]

    def request(call_id, *blocks):
        use = tool_use(1) | {"id": call_id, "input": {"id": tagged}}
        answer = {"type": "tool_result", "tool_use_id": call_id, "content": tagged}
        return chat(user(tagged), assistant(content=[*blocks, use]), user([answer]), model="claude-opus-5")

    assert await rig.upstream(request(tagged), path=MESSAGES) == request("toolu_1", thinking(1))


@pytest.mark.parametrize("respelled", ["functions_weather_0{}", "functions.weather:0{}__thought__QUJD"])
async def test_a_tag_finds_its_turn_when_the_rest_of_the_id_was_rewritten(respelled):
    rig = Rig()
    (tagged,) = await shown_ids(rig, [user()], "functions.weather:0", reasoning_content="Hm.")
    sent = await rig.upstream(
        chat(user("a summary"), assistant(call(respelled.format(TAG.search(tagged)[0]))), result())
    )
    assert sent["messages"][1] == assistant(call("functions.weather:0"), reasoning_content="Hm.")


async def test_a_result_whose_call_the_vendor_keeps_loses_its_tag():
    rig = Rig()
    reply = await rig.post(
        responses(), {"output": [reasoning(1), item_call(1) | {"call_id": "call_0"}]}, path=RESPONSES
    )
    answer = {"type": "function_call_output", "call_id": reply.json()["output"][1]["call_id"], "output": "ok"}
    assert TAG.search(answer["call_id"])
    sent = await rig.upstream({"model": "gpt-5", "previous_response_id": "r", "input": [answer]}, path=RESPONSES)
    assert sent["input"] == [answer | {"call_id": "call_0"}]


@pytest.mark.parametrize("first", [{"id": "call_0"}, {}], ids=["repeated", "late"])
async def test_an_id_has_one_tag_in_whichever_deltas_it_comes(first):
    frames = stream(
        delta(reasoning_content="Hm."),
        delta(tool_calls=[{"index": 0, "function": {"name": "weather"}} | first]),
        delta(tool_calls=[{"index": 0, "id": "call_0", "function": {"arguments": "{}"}}]),
    )
    rig = Rig(on_reply=lambda body: seen.append(body) or body)
    seen = []
    await rig.post(chat(user(), stream=True), frames)
    ids = [c["id"] for e in events_of(seen[0]) for c in e["choices"][0]["delta"].get("tool_calls", ()) if "id" in c]
    assert (len(ids), {TAG.sub("+", each) for each in ids}, len(set(ids))) == (1 + len(first), {"call_0+"}, 1)


async def test_an_id_that_comes_after_an_empty_one_is_not_lost():
    item = item_call(1)
    events = [
        {"type": "response.output_item.added", "output_index": 0, "item": item | {"call_id": ""}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
    ]
    rig = Rig()
    done = events_of((await rig.post(responses(), sse(*events), path=RESPONSES)).content)[-1]["item"]
    assert await rig.upstream(responses(done), path=RESPONSES) == responses(item)


@pytest.mark.parametrize("size", [1, 7, 10_000])
async def test_a_streamed_gemini_array_changes_in_nothing_but_the_id(size):
    events = [
        candidate({"text": 'a "}" \\'}),
        candidate(function_call(1, thoughtSignature=sig(1)), finishReason="STOP"),
    ]
    body, rig = json.dumps(events, indent=1).encode(), Rig()
    shown = await rig.post(contents(), [body[at : at + size] for at in range(0, len(body), size)], path=GEMINI)
    first, second = shown.json()
    (part,) = second["candidates"][0]["content"]["parts"]
    assert shown.content.startswith(body[: body.index(b"},\n {")]) and first == events[0]
    assert TAG.fullmatch(part["functionCall"]["id"])
    sent = await rig.upstream(contents([stripped(part)]), path=GEMINI)
    assert sent == contents([function_call(1, thoughtSignature=sig(1))])


async def test_the_last_resort_after_a_refusal_has_no_tag_either():
    rig = Rig()
    turn = stripped(await rig.shown(chat(user()), completion(assistant(call("call_0", extra_content=google(1))))))
    await rig.post(chat(user(), turn, result()), (400, {"error": "no"}), {})
    assert [json.loads(body) for body in rig.sent[1:]] == [chat(user(), assistant(call("call_0")), result())]
