"""What the loop makes of odd replies: repeated, void and hosted calls, state between rounds, and usage."""

import json

import pytest

from asgi_toolcall_passthrough import Tool

from .gateway_clients import streaming
from .support import (
    CHAT,
    MESSAGES,
    RESPONSES,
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
    sse,
    stream,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio
SCHEMA = {"type": "object", "properties": {"sku": {"type": "string"}}}
TEXT = {"type": "text", "text": "Three."}
FALLBACK = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
SPOKEN = {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "3."}]}
ANSWER = stream(delta(content="Three."))


def use(sku="1", name="stock"):
    return {"type": "tool_use", "id": long_id(sku), "name": name, "input": {"sku": sku}}


def function_call(name="stock"):
    return {"type": "function_call", "id": "fc_1", "call_id": long_id(1), "name": name, "arguments": "{}"}


def message(*content, **more):
    stop = "tool_use" if content[-1]["type"] == "tool_use" else "end_turn"
    usage = {"input_tokens": 9, "output_tokens": 4}
    return {"id": "msg_1", "type": "message", "content": list(content), "stop_reason": stop, "usage": usage} | more


def message_stream(reply):
    events = [{"type": "message_start", "message": reply | {"content": [], "stop_reason": None, "container": None}}]
    for index, block in enumerate(reply["content"]):
        is_summary = block["type"] == "compaction"
        start = {"type": "compaction", "content": None} if is_summary else block
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        if is_summary:
            events.append(
                {"type": "content_block_delta", "index": index, "delta": block | {"type": "compaction_delta"}}
            )
        events.append({"type": "content_block_stop", "index": index})
    ending = {key: reply.get(key) for key in ("stop_reason", "container")}
    return sse(*events, {"type": "message_delta", "delta": ending}, {"type": "message_stop"})


def response(*output, **more):
    return {"id": "resp_1", "status": "completed", "output": list(output), **more}


def response_stream(reply, **at_first):
    events = [
        {"type": f"response.output_item.{when}", "output_index": index, "item": item | edits}
        for index, item in enumerate(reply["output"])
        for when, edits in [("added", at_first), ("done", {})]
    ]
    return sse(*events, {"type": "response.completed", "response": reply})


def calls_in(reply):
    return [each for event in events_of(reply.content) for each in event["choices"][0]["delta"].get("tool_calls", ())]


class Shop(Rig):
    def __init__(self, streamed=True):
        self.runs, self.streamed = [], streamed
        super().__init__(tools=[Tool("stock", "", SCHEMA, self.stock)])

    async def stock(self, sku=""):
        self.runs.append(sku)
        return "3"

    @property
    def last(self):
        return json.loads(self.sent[-1])

    async def chat(self, *replies):
        return await self.post(chat(user(), stream=self.streamed, tools=[{"function": {"name": "stock"}}]), *replies)

    async def messages(self, *replies, **more):
        body = chat(user(), model="claude", stream=self.streamed, tools=[{"name": "stock"}]) | more
        reply = await self.post(body, *map(message_stream, replies) if self.streamed else replies, path=MESSAGES)
        if not self.streamed:
            return reply.json()
        start, *_, end, _ = events_of(reply.content)
        return start["message"] | end["delta"] | {"usage": end.get("usage")}

    async def responses(self, *replies, **at_first):
        body = {"model": "m", "input": "Go.", "stream": self.streamed, "tools": [{"type": "function", "name": "stock"}]}
        replies = [response_stream(each, **at_first) if self.streamed else each for each in replies]
        self.reply = await self.post(body, *replies, path=RESPONSES)
        return events_of(self.reply.content)[-1]["response"] if self.streamed else self.reply.json()


@pytest.fixture(params=[False, True], ids=["buffered", "streamed"])
def shop(request):
    return Shop(request.param)


@pytest.mark.parametrize("call_id", [long_id(1), "call_0"], ids=["long id", "weak id"])
@pytest.mark.parametrize(("again", "runs"), [('{"sku": "1"}', ["1"]), ('{"sku":"2"}', ["1", "2"])])
async def test_a_call_that_the_closing_delta_repeats_runs_once(call_id, again, runs):
    shop = Shop()
    first, second = (call(call_id, "stock", each, index=0, extra_content=google(1)) for each in ('{"sku":"1"}', again))
    await shop.chat(sse(delta(tool_calls=[first]), delta("tool_calls", tool_calls=[second]), "[DONE]"), ANSWER)
    assert (shop.runs, len(shop.last["messages"][1]["tool_calls"])) == (runs, len(runs))


async def test_a_call_that_the_proxy_repeats_runs_once():
    runs, whole = [], call(name="stock", arguments="{}", index=0)
    frames = sse(delta(tool_calls=[whole]), delta("tool_calls", tool_calls=[whole]), "[DONE]")
    app = wrap(streaming(frames), tools=[Tool("stock", "", SCHEMA, lambda: runs.append(1))], max_rounds=2)
    await http_for(app).post(CHAT, json=chat(user(), stream=True, tools=[{"function": {"name": "stock"}}]))
    assert runs == [1]


async def test_a_client_gets_a_repeated_call_once_with_what_was_new_in_the_copy():
    whole, signed = call(index=0), {"extra_content": google(1)}
    frames = sse(delta(tool_calls=[whole]), delta("tool_calls", tool_calls=[whole | signed]), "[DONE]")
    reply = await Rig().post(chat(user()), frames)
    assert calls_in(reply) == [whole, {"index": 0, "function": {"arguments": ""}} | signed]


async def test_a_declined_models_calls_and_thinking_neither_run_nor_go_back(shop):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
    declined = thinking, TEXT, use("declined"), use("theirs", "edit")
    reply = await shop.messages(message(*declined, FALLBACK, use("serving")), message(TEXT))
    assert (shop.runs, reply["stop_reason"]) == (["serving"], "end_turn")
    assert shop.last["messages"][1]["content"] == [TEXT, FALLBACK, use("serving")]


async def test_a_reply_whose_only_call_was_declined_ends_the_loop(shop):
    reply = await shop.messages(message(use(), FALLBACK, TEXT))
    assert (shop.runs, len(shop.sent), reply["stop_reason"]) == ([], 1, "end_turn")


@pytest.mark.parametrize(
    ("asked", "sent"), [(None, "box_1"), ({"skills": ["pdf"]}, {"skills": ["pdf"], "id": "box_1"})]
)
async def test_the_container_goes_on_to_the_next_round_and_the_client(shop, asked, sent):
    reply = await shop.messages(message(use(), container={"id": "box_1"}), message(TEXT), container=asked)
    assert (shop.last["container"], reply["container"]) == (sent, {"id": "box_1"})


async def test_a_compaction_goes_on_to_the_next_round(shop):
    summary = {"type": "compaction", "content": "We counted.", "encrypted_content": "c2ln"}
    await shop.messages(message(summary, use()), message(TEXT))
    assert shop.last["messages"][1]["content"] == [summary, use()]


async def test_a_thread_goes_on_from_the_last_round_with_the_results_that_it_lacks(shop):
    mixed = message(use("2"), use("3", "edit"), id="msg_2")
    reply = await shop.messages(message(use()), mixed, thread={"type": "create"})
    theirs = {"type": "tool_result", "tool_use_id": long_id("3"), "content": "Edited."}
    thread = {"type": "continue", "previous_message_id": reply["id"]}
    await shop.messages(message(TEXT, id="msg_3"), thread=thread, messages=[user([theirs])])
    assert shop.last["thread"] == thread | {"previous_message_id": "msg_2"}
    assert shop.last["messages"] == [user([theirs | {"tool_use_id": long_id("2"), "content": "3"}, theirs])]


@pytest.mark.parametrize(
    ("others", "rounds"),
    [
        ([{"type": "tool_search_call", "call_id": None, "execution": "server"}], 2),
        ([{"type": "shell_call", "call_id": "s"}, {"type": "shell_call_output", "id": "o", "call_id": "s"}], 2),
        ([{"type": "shell_call", "call_id": "s"}], 1),
        ([{"type": "mcp_approval_request", "id": "mcpr_1"}], 1),
    ],
    ids=["hosted search", "hosted shell", "the client's shell", "an approval"],
)
async def test_only_what_the_client_must_answer_ends_the_loop(shop, others, rounds):
    await shop.responses(response(*others, function_call()), response(SPOKEN))
    assert (shop.runs, len(shop.sent)) == ([""], rounds)


@pytest.mark.parametrize("arguments", [["{}"], []], ids=["arguments", "none"])
@pytest.mark.parametrize("pieces", [("st", "ock"), ("", "stock"), ("st", "op"), ("stock", "_history")], ids="|".join)
async def test_a_name_in_pieces_is_judged_whole_on_chat(pieces, arguments):
    shop, functions = Shop(), [{"name": pieces[1]}, *({"arguments": each} for each in arguments)]
    parts = [call(name=pieces[0], arguments="", index=0), *({"index": 0, "function": each} for each in functions)]
    reply = await shop.chat(stream(*(delta(tool_calls=[each]) for each in parts)), ANSWER)
    assert (calls_in(reply), shop.runs) == (([], [""]) if "".join(pieces) == "stock" else (parts, []))


@pytest.mark.parametrize(("name", "runs", "shown"), [("stock", [""], ["message"]), ("stop", [], ["function_call"])])
async def test_a_name_in_pieces_is_judged_whole_on_responses(name, runs, shown):
    shop = Shop()
    await shop.responses(response(function_call(name)), response(SPOKEN), name="st")
    items = [event["item"]["type"] for event in events_of(shop.reply.content) if "item" in event]
    assert (shop.runs, items) == (runs, shown * 2)


async def test_usage_lists_every_round_whether_or_not_the_vendor_does(shop):
    listed = [{"type": "compaction", "input_tokens": 99}, {"type": "message", "input_tokens": 10}]
    first = message(use(), usage={"input_tokens": 10, "output_tokens": 1, "iterations": listed})
    own = {"type": "message", "input_tokens": 9, "output_tokens": 4}
    own |= {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    usage = (await shop.messages(first, message(TEXT)))["usage"]
    assert usage == {"input_tokens": 19, "output_tokens": 5, "iterations": [*listed, own]}


@pytest.mark.parametrize(("costs", "total"), [((0.5, 0, 1), 1.5), ((0, 0.1, 0.2), 0.3), ((1e-7, None, 2e-7), 3e-7)])
async def test_costs_add_up_whatever_their_number_type(costs, total):
    turns = *(assistant(call(long_id(n), "stock", "{}")) for n in (1, 2)), assistant(content="Three.")
    replies = [completion(turn) | {"usage": {"cost": cost}} for turn, cost in zip(turns, costs, strict=True)]
    assert (await Shop(streamed=False).chat(*replies)).json()["usage"]["cost"] == total


async def test_responses_input_tokens_are_the_last_rounds(shop):
    first, last = (
        {"input_tokens": n, "input_tokens_details": {"cached_tokens": n - 9}, "output_tokens": 5, "total_tokens": n + 5}
        for n in (1000, 1100)
    )
    reply = await shop.responses(response(function_call(), usage=first), response(SPOKEN, usage=last))
    iterations = [{"type": "message"} | each for each in (first, last)]
    assert reply["usage"] == last | {"output_tokens": 10, "total_tokens": 1110, "iterations": iterations}
