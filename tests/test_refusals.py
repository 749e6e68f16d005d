"""Refusals beyond a missing field: unknown words, other statuses, ids, and those that come inside a 200."""

import json

import pytest

from asgi_toolcall_passthrough import MemoryStore

from .blocks import claude, item_call, message, reasoning, response_stream, responses, text, thinking, tool_use
from .support import (
    MESSAGES,
    RESPONSES,
    Rig,
    assistant,
    call,
    chat,
    completion,
    error,
    events_of,
    google,
    long_id,
    result,
    sig,
    sse,
    stripped,
    user,
)

pytestmark = pytest.mark.anyio
OUTPUT = {"type": "function_call_output", "call_id": "x", "output": "ok"}
UNDECRYPTED = {"code": "invalid_encrypted_content", "message": "The encrypted content could not be verified."}


def refusing(word, refusal, then):
    return lambda request: refusal if word in json.dumps(request) else then


async def test_a_conversation_that_has_twice_done_without_our_additions_gets_no_more():
    rig, items, attempts = Rig(), [], []
    for step in range(6):
        reply = {"output": [reasoning(step), item_call(step, id=f"fc_{step}")]}
        await rig.post(responses(*items), refusing('"id"', error("Not yours.", 403), reply), path=RESPONSES)
        attempts.append(len(rig.sent))
        items += [OUTPUT] * bool(items) + [item_call(step)]
    assert attempts == [1, 2, 2, 1, 1, 1]


async def test_doing_without_is_remembered_for_one_host_and_tenant_and_only_if_it_helped():
    rig, turn = Rig(), assistant(call(), reasoning_content="Hm.")
    request = chat(user(), stripped(turn), result())
    await rig.post(chat(user()), completion(turn))
    await rig.post(request, error("Out of credit.", 402))
    assert (await rig.upstream(request))["messages"][1] == turn
    await rig.post(request, error("No.", 409), {})
    assert await rig.upstream(request) == request
    rig.proxy.host = "west.test"
    assert (await rig.upstream(request))["messages"][1] == turn


async def test_a_vendor_that_asks_for_a_value_which_we_did_without_gets_the_real_one():
    rig, turn = Rig(), assistant(call(extra_content=google(1)))
    request = chat(user(), stripped(turn), result())
    await rig.post(chat(user()), completion(turn))
    await rig.post(request, error("No.", 409), {})
    assert (await rig.upstream(request, error("missing a thought_signature"), {}))["messages"][1] == turn


async def test_unknown_words_after_a_switch_cost_only_the_other_origins_state():
    rig, theirs, ours = Rig(), [reasoning(1), item_call(1, id="fc_1")], [reasoning(2), item_call(2, id="fc_2")]
    await rig.post(responses(), {"output": theirs}, path=RESPONSES)
    rig.proxy.host = "west.test"
    await rig.post(responses(item_call(1)), {"output": ours}, path=RESPONSES)
    for attempts in (2, 1):
        vendor = refusing("_1", error("E4711"), {})
        sent = await rig.upstream(responses(*theirs, OUTPUT, *ours), vendor, path=RESPONSES)
        assert (sent, len(rig.sent)) == (responses(item_call(1), OUTPUT, *ours), attempts)


async def test_unknown_words_about_an_unedited_request_of_one_origin_cost_no_second_call():
    rig, turn = Rig(), assistant(call(), reasoning_content="Hm.")
    await rig.post(chat(user()), completion(turn))
    assert (await rig.post(chat(user(), turn, result()), error("E4711"), {})).status_code == 400


async def test_the_first_remedy_is_the_exact_record():
    rig, items = Rig(), [reasoning(1), item_call(1, id="fc_1")]
    await rig.post(responses(), {"output": items}, path=RESPONSES)
    vendor = refusing("null", (400, {"error": "Could not decode the compaction blob."}), {})
    assert await rig.upstream(responses(items[0] | {"content": None}, items[1]), vendor, path=RESPONSES) == responses(
        *items
    )


async def test_item_ids_from_an_old_connection_are_taken_out():
    refusal = error("input item ID does not belong to this connection", 401)
    sent = await Rig().upstream(responses(reasoning(1), item_call(1, id="fc_1")), refusal, {}, path=RESPONSES)
    assert sent == responses(item_call(1))


async def test_an_empty_thinking_block_goes_and_later_thinking_stays():
    later = [thinking(2), tool_use(2)]
    request = claude([{"type": "thinking", "thinking": "", "signature": ""}, tool_use(1)], later)
    refusal = error("messages.1.content.0.thinking: each thinking block must contain thinking")
    assert await Rig().upstream(request, refusal, {}, path=MESSAGES) == claude([tool_use(1)], later)


@pytest.mark.parametrize("others", [[], [{"type": "clear_tool_uses_20250919"}]])
async def test_turning_thinking_off_takes_out_the_edit_that_needs_it(others):
    management = {"edits": [{"type": "clear_thinking_20251015"}, *others]}
    request = claude([tool_use(1)], thinking={"type": "enabled"}, context_management=management)
    sent = await Rig().upstream(request, error("Expected `thinking` or `redacted_thinking`"), {}, path=MESSAGES)
    kept = {"context_management": {"edits": others}} if others else {}
    assert sent == claude([tool_use(1)], thinking={"type": "disabled"}, **kept)


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ([f"call_1__thought__{sig(1)}"], "Invalid 'messages[1].tool_calls[0].id': string too long. Expected a string with maximum length 40"),
        (["functions.weather:0"], "messages.1.content.0.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"),
        (["call_0", "call_0"], "messages.3.content.0: `tool_use` ids must be unique"),
        ([long_id(1)], f"Tool call id was {long_id(1)} but must be a-z, A-Z, 0-9, with a length of 9."),
    ],
)  # fmt: skip
async def test_ids_that_the_next_vendor_refuses_are_replaced_on_calls_and_results_and_stay_so(ids, words):
    rig, request = Rig(), chat(user(), *(each for one in ids for each in (assistant(call(one)), result(call_id=one))))
    sent = await rig.upstream(request, error(words), {})
    on_calls = [each["tool_calls"][0]["id"] for each in sent["messages"][1::2]]
    assert on_calls == [each["tool_call_id"] for each in sent["messages"][2::2]]
    assert len(set(on_calls)) == len(ids) and all(len(each) == 9 and each.isalnum() for each in on_calls)
    assert await rig.upstream(request) == sent


async def test_a_call_that_had_no_id_gets_one_for_another_vendor():
    rig = Rig()
    turn = stripped(await rig.shown(chat(user()), completion(assistant(call("", extra_content=google(1))))))
    rig.proxy.host = "other.test"
    sent = await rig.upstream(chat(user(), turn, result(call_id=turn["tool_calls"][0]["id"]), model="claude"))
    assert sent["messages"][1]["tool_calls"][0]["id"] == sent["messages"][2]["tool_call_id"]
    assert sent["messages"][2]["tool_call_id"].isalnum()


LATE_REFUSALS = [
    sse({"type": "response.created", "response": {"error": None}}, {"type": "response.failed", "response": {"error": UNDECRYPTED}}),
    [b": waiting\n\n"] * 30 + sse({"type": "error", **UNDECRYPTED}),
]  # fmt: skip


@pytest.mark.parametrize("refusal", LATE_REFUSALS)
@pytest.mark.parametrize("echoes", [False, True])
async def test_a_refusal_inside_a_200_is_remembered_for_the_clients_retry_on_any_worker(echoes, refusal):
    store, items = MemoryStore(), [reasoning(1), item_call(1, id="fc_1")]
    first, second = Rig(store=store), Rig(store=store)
    await first.post(responses(stream=True), response_stream(items), path=RESPONSES)
    request = responses(*(items if echoes else [item_call(1)]), OUTPUT, item_call(2), stream=True)
    await first.post(responses(*request["input"][1:-3], stream=True), response_stream([item_call(2)]), path=RESPONSES)
    vendor = refusing("encrypted_content", refusal, response_stream([]))
    assert (await second.post(request, vendor, path=RESPONSES)).content == b"".join(refusal)
    assert events_of((await first.post(request, vendor, path=RESPONSES)).content)[-1]["type"] == "response.completed"


async def test_any_other_error_inside_a_200_changes_nothing():
    rig, blocks = Rig(), [thinking(1), text("So."), tool_use(1)]
    await rig.post(claude(), message(blocks), path=MESSAGES)
    await rig.post(claude(blocks[1:]), sse({"type": "error", "error": {"message": "Overloaded"}}), path=MESSAGES)
    assert await rig.upstream(claude(blocks[1:]), path=MESSAGES) == claude(blocks)
