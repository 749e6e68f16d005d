"""Damaged echoes, moves between vendors, recovery, and the way back to the proxy's own bytes."""

import json
import logging

import pytest

from asgi_toolcall_passthrough import MemoryStore
from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Verdict

from .blocks import claude, item_call, message, reasoning, responses, thinking, tool_use
from .support import (
    MESSAGES,
    RESPONSES,
    Forwarder,
    Rig,
    assistant,
    call,
    chat,
    completion,
    delta,
    error,
    google,
    http_for,
    long_id,
    result,
    sig,
    stream,
    stripped,
    stripped_reply,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio
SKIP = {"google": {"thought_signature": "skip_thought_signature_validator"}}
UNSIGNED = "Function call is missing a thought_signature in functionCall parts."


def signed(value, call_id):
    return assistant(call(call_id, extra_content={"google": {"thought_signature": value}}))


@pytest.mark.parametrize("call_id", ["call_0", long_id(1)])
@pytest.mark.parametrize(
    "echo",
    [sig(1)[:30], sig(1)[:20] + "…", sig(1)[:9] + "..." + sig(1)[-9:], sig(1) * 2, "", "%%not base64%%", "skip_thought_signature_validator", "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I="],
)  # fmt: skip
async def test_a_damaged_signature_is_replaced(call_id, echo):
    rig = Rig()
    await rig.post(chat(user()), completion(signed(sig(1), call_id)))
    assert (await rig.upstream(chat(user(), signed(echo, call_id), result())))["messages"][1] == signed(sig(1), call_id)
    assert rig.counts == {"replaced": 1}


async def test_a_whole_value_that_may_be_another_runs_is_left_alone():
    rig = Rig()
    await rig.post(chat(user()), completion(signed(sig(1), "call_0")))
    request = chat(user(), signed(sig(2), "call_0"), result())
    assert await rig.upstream(request) == request


async def test_unmerged_fragments_and_a_blank_are_replaced():
    detail = {"type": "reasoning.text", "index": 0}
    issued = assistant(
        call("call_0"), reasoning_content="Hm.", reasoning_details=[detail | {"text": "One two", "signature": sig(1)}]
    )
    fragments = [detail | {"text": "One"}, detail | {"text": " two"}, detail | {"signature": sig(1)}]
    rig = Rig()
    await rig.post(chat(user()), completion(issued))
    sent = await rig.upstream(
        chat(user(), issued | {"reasoning_content": " ", "reasoning_details": fragments}, result())
    )
    assert sent["messages"][1] == issued


@pytest.mark.parametrize(
    ("host", "model", "stays"),
    [("other.test", "mistral", False), ("other.test", "gemini-3", True), ("vendor.test", "mistral", True)],
)
async def test_a_signed_value_is_removed_only_for_another_host_and_another_family(host, model, stays):
    rig, issued = Rig(), assistant(call(extra_content=google(1)))
    await rig.post(chat(user()), completion(issued))
    rig.proxy.host = host
    assert (await rig.upstream(chat(user(), issued, result(), model=model)))["messages"][1] == (
        issued if stays else stripped(issued)
    )


async def test_claudes_thinking_is_removed_for_another_vendor_in_another_dialect():
    rig = Rig()
    await rig.post(claude(), message([thinking(1), tool_use(1)]), path=MESSAGES)
    rig.proxy.host = "other.test"
    sent = await rig.upstream(
        chat(user(), assistant(call(), thinking_blocks=[thinking(1)]), result(), model="deepseek")
    )
    assert sent["messages"][1] == assistant(call())


@pytest.mark.parametrize("habit", ["echoes", "drops"])
@pytest.mark.parametrize("field", ["extra_content", "reasoning_content"])
async def test_a_conversation_moves_to_a_strict_vendor_and_back(field, habit):
    home, strict = FakeVendor(field, steps=9, accepts_dummies=True), FakeVendor(None, steps=9)

    async def vendors(scope, receive, send):
        await (strict if scope["server"][0] == "strict.test" else home)(scope, receive, send)

    proxy = Forwarder(vendors)
    conversation = Conversation(http_for(wrap(proxy)), habit=habit)
    for proxy.host, conversation.model in [("home.test", "home"), ("strict.test", "mistral"), ("home.test", "home")]:
        assert await conversation.step()
    assert home.verdicts == [Verdict.KEPT, Verdict.DUMMY]
    assert strict.requests[-1].status == 200


@pytest.mark.parametrize(
    ("api", "field"),
    [("chat", "extra_content"), ("chat", "reasoning_content"), ("chat", "reasoning_details"), ("gemini", "thoughtSignature"), ("messages", "thinking")],
)  # fmt: skip
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_lost_record_costs_one_retry_and_later_steps_do_not_pay_again(api, field, streamed, caplog):
    vendor, store = FakeVendor(field, steps=4, parallel=3, accepts_dummies=True), MemoryStore()
    conversation = Conversation(http_for(Forwarder(vendor)), api, stream=streamed)
    assert await conversation.step()
    workers = [http_for(wrap(Forwarder(vendor), store=store)) for _ in range(2)]
    for conversation.http in workers * 2:
        assert await conversation.step()
    assert [each.status for each in vendor.requests] == [200, 400, 200, 200, 200, 200]
    assert conversation.responses[1].headers["x-toolcall-passthrough"].startswith("recovered=1")
    assert "no record" in next(r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)
    if field != "thinking":
        assert vendor.verdicts == [Verdict.DUMMY, *[Verdict.KEPT] * 3]


async def test_one_miss_among_132_turns_does_not_block_the_conversation():
    vendor = FakeVendor("reasoning_content", steps=132, accepts_dummies=True)
    bare, wrapped = http_for(Forwarder(vendor)), http_for(wrap(Forwarder(vendor)))
    conversation = Conversation(wrapped)
    for step in range(133):
        conversation.http = bare if step == 0 else wrapped
        assert await conversation.step()
    assert vendor.verdicts == [Verdict.DUMMY, *[Verdict.KEPT] * 131]


@pytest.mark.parametrize(
    "refusal",
    [
        (400, [{"error": {"message": UNSIGNED}}]),
        error(
            "Unable to submit request because function call `x` in the 2. content block is missing a `thought_signature`."
        ),
        (
            400,
            {
                "error": {
                    "message": "Provider returned error",
                    "metadata": {"raw": json.dumps({"error": {"message": UNSIGNED}})},
                }
            },
        ),
        error(UNSIGNED, 429),
    ],
)
async def test_a_placeholder_goes_on_the_first_call_of_each_current_step_only(refusal):
    old, step = assistant(call("call_0")), [call("call_0", arguments=f'{{"n":{n}}}') for n in range(3)]
    sent = await Rig().upstream(chat(user(), old, result(), user("And now?"), assistant(*step), result()), refusal, {})
    assert (sent["messages"][1], sent["messages"][4]) == (old, assistant(step[0] | {"extra_content": SKIP}, *step[1:]))


@pytest.mark.parametrize(
    "words",
    ["Corrupted thought signature.", "Unable to submit request because Thought signature is not valid..", "Invalid thought signature.", "Invalid value at 'contents[9].parts[0].thought_signature' (TYPE_BYTES), Base64 decoding failed"],
)  # fmt: skip
async def test_values_without_a_record_are_suspected_first(words):
    rig, known, foreign = Rig(), signed(sig(1), long_id(1)), signed("%%", long_id(2))
    await rig.post(chat(user()), completion(known))
    await rig.post(chat(user(), known, result(), foreign, result()), error(words), error(words), {})
    got = [
        [json.loads(body)["messages"][at]["tool_calls"][0]["extra_content"] for at in (1, 3)] for body in rig.sent[1:]
    ]
    assert got == [[google(1), SKIP], [SKIP, SKIP]]


@pytest.mark.parametrize(
    "refusal",
    [
        error("The `reasoning_content` in the thinking mode must be passed back to the API."),
        error("thinking is enabled but reasoning_content is missing in assistant tool call message at index 1"),
        (400, {"error": {"message": "Param Incorrect", "param": "The reasoning_content in the thinking mode must be passed back to the API."}}),
    ],
)  # fmt: skip
async def test_missing_reasoning_gets_an_empty_one_and_then_a_space(refusal):
    rig = Rig()
    await rig.post(chat(user(), assistant(call()), result()), refusal, refusal, {})
    assert [json.loads(body)["messages"][1].get("reasoning_content") for body in rig.sent] == [None, "", " "]


@pytest.mark.parametrize(
    "refusal",
    [
        (422, {"detail": [{"type": "extra_forbidden", "loc": ["body", "messages", 1, "assistant", "reasoning_content"]}]}),
        error("'messages.1' : for 'role:assistant' the following must be satisfied[('messages.1' : property 'reasoning_content' is unsupported)]"),
        (400, {"message": "messages.1.assistant.reasoning_content: property 'messages.1.assistant.reasoning_content' is unsupported"}),
        error("Extra inputs are not permitted, field: 'messages[1].reasoning_content'"),
    ],
)  # fmt: skip
async def test_a_refused_field_is_taken_out_and_no_other(refusal):
    turn = assistant(call(extra_content=google(1)))
    assert (await Rig().upstream(chat(user(), turn | {"reasoning_content": "Hm."}, result()), refusal, {}))["messages"][
        1
    ] == turn


async def test_a_refused_key_on_a_tool_use_block_is_taken_out():
    refusal = error("messages.1.content.0.tool_use.provider_specific_fields: Extra inputs are not permitted")
    request = claude([tool_use(1) | {"provider_specific_fields": None}])
    assert await Rig().upstream(request, refusal, {}, path=MESSAGES) == claude([tool_use(1)])


async def test_an_unverifiable_block_goes_with_all_later_thinking():
    turns = [[thinking(n), tool_use(n)] for n in range(3)]
    refusal = error(
        "messages.3.content.0: Invalid `signature` in `thinking` block. The block is bound to a different conversation."
    )
    assert await Rig().upstream(claude(*turns), refusal, {}, path=MESSAGES) == claude(turns[0], *stripped(turns[1:]))


@pytest.mark.parametrize("change", [{"system": "It is 10:01."}, {"tools": [{"name": "new"}]}])
async def test_restored_thinking_that_no_longer_fits_its_prefix_does_not_turn_a_200_into_a_400(change):
    def vendor(request):
        return error("The block is bound to a different conversation.") if request != stripped(request) else {}

    rig = Rig()
    await rig.post(claude(), message([thinking(1), tool_use(1)]), path=MESSAGES)
    for attempts in (2, 1):
        assert (await rig.post(claude([tool_use(1)], **change), vendor, path=MESSAGES)).status_code == 200
        assert len(rig.sent) == attempts


@pytest.mark.parametrize(
    "refusal",
    [
        error("The encrypted content for item rs_2 could not be verified."),
        error("Item with id 'rs_2' not found. Items are not persisted when `store` is set to false.", 404),
        error("Item 'rs_2' of type 'reasoning' was provided without its required following item."),
    ],
)
async def test_the_reasoning_item_that_is_named_is_taken_out_with_its_pairing(refusal):
    first = [reasoning(1), item_call(1, id="fc_1"), {"type": "function_call_output", "call_id": "x", "output": ""}]
    sent = await Rig().upstream(responses(*first, reasoning(2), item_call(2, id="fc_2")), refusal, {}, path=RESPONSES)
    assert sent == responses(*first, item_call(2))


async def test_a_call_whose_reasoning_is_gone_loses_the_id_that_points_to_it():
    refusal = error("Item 'fc_1' of type 'function_call' was provided without its required 'reasoning' item: 'rs_1'.")
    assert await Rig().upstream(responses(item_call(1, id="fc_1")), refusal, {}, path=RESPONSES) == responses(
        item_call(1)
    )


async def test_recovery_can_be_turned_off_and_one_line_says_why(caplog):
    rig = Rig(recover=False)
    response = await rig.post(chat(user(), assistant(call()), result()), error(UNSIGNED), {})
    assert (response.status_code, response.json(), len(rig.sent)) == (*error(UNSIGNED), 1)
    (line,) = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert "missing signature" in line and "turn 1 (weather) went without reasoning: this tenant has no" in line


async def test_a_remedy_that_did_not_work_is_not_remembered():
    rig, request = Rig(), chat(user(), assistant(call()), result())
    assert (await rig.post(request, error(UNSIGNED))).status_code == 400
    assert len(rig.sent) == 2
    assert await rig.upstream(request) == request


@pytest.mark.parametrize("recover", [True, False])
@pytest.mark.parametrize(
    ("status", "resent"),
    [(400, True), (413, True), (422, True), (401, True), (404, True), (408, False), (429, False), (500, False)],
)
async def test_an_edited_request_that_is_refused_is_sent_once_more_as_the_proxy_wrote_it(status, resent, recover):
    rig, body = Rig(recover=recover), json.dumps(chat(user(), assistant(call()), result()), indent=1).encode()
    await rig.post(chat(user()), completion(assistant(call(), reasoning_content="long " * 999)))
    response = await rig.post(body, error("too many tokens", status), {})
    assert rig.sent[1:] == ([body] if resent else [])
    assert (response.status_code, response.json()) == ((200, {}) if resent else error("too many tokens", status))
    assert rig.counts == {"reverted" if resent else "restored": 1}


async def test_observing_reports_and_changes_nothing():
    rig = Rig(observe=True, on_reply=stripped_reply)
    frames = stream(delta(tool_calls=[call(extra_content=google(1))]))
    assert (await rig.post(chat(user(), stream=True), frames)).content == stripped_reply(b"".join(frames))
    body = json.dumps(chat(user(), assistant(call()), result())).encode()
    assert (await rig.post(body, error(UNSIGNED), {})).status_code == 400
    assert (rig.sent, rig.counts) == ([body], {"restored": 1, "refused": 1})


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("habit", ["echoes", "drops", "renames"])
@pytest.mark.parametrize("api", ["chat", "messages", "responses", "gemini"])
async def test_a_call_that_cannot_be_tapped_is_repaired_from_the_clients_side(api, habit, streamed):
    vendor, store, events = FakeVendor(steps=3, parallel=2), MemoryStore(), []
    conversation = Conversation(None, api, stream=streamed, habit=habit)
    for _ in range(4):
        conversation.http = http_for(wrap(vendor, store=store, on_event=events.append))
        assert await conversation.step()
    assert vendor.verdicts == [Verdict.KEPT] * 3
    assert sum(event.kind == "upstream_not_seen" for event in events) == 4


async def test_an_untapped_record_is_only_for_its_route_and_model():
    vendor = FakeVendor()
    conversation = Conversation(http_for(wrap(vendor, recover=False)), model="prod-a")
    assert await conversation.step()
    conversation.model = "prod-b"
    assert not await conversation.step()


async def test_an_untapped_request_is_also_recovered_and_reverted():
    vendor = FakeVendor(steps=5, accepts_dummies=True)
    conversation = Conversation(http_for(vendor))
    assert await conversation.step()
    conversation.http = http_for(wrap(vendor))
    assert await conversation.step()
    vendor.field = None
    assert await conversation.step()
    assert [each.status for each in vendor.requests] == [200, 400, 200, 422, 200]
