"""All that a vendor put on its turn comes back: unknown keys, opaque blocks, every kind of call, and its own ids."""

import json

import anyio
import httpx
import pytest

from .blocks import (
    candidate,
    claude,
    contents,
    function_call,
    item_call,
    message,
    message_stream,
    reasoning,
    response_stream,
    responses,
    text,
    thinking,
    tool_use,
)
from .support import (
    GEMINI,
    MESSAGES,
    RESPONSES,
    TAG,
    Rig,
    assistant,
    call,
    chat,
    completion,
    error,
    long_id,
    result,
    sig,
    sse,
    stripped,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio
COMPACTS = {"context_management": {"edits": [{"type": "compact_20260112"}]}}


def without(value, *keys):
    if isinstance(value, dict):
        return {key: without(member, *keys) for key, member in value.items() if key not in keys}
    return [without(each, *keys) for each in value] if isinstance(value, list) else value


def said(words, **more):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": words}], **more}


NEXT = {"x_next": {"v": 1.5}}
BLOCKS = [text("So.") | NEXT, tool_use(1), tool_use(2) | NEXT]
ITEMS = [said("So.", **NEXT), item_call(1), item_call(2, **NEXT)]
PARTS = [{"executableCode": {"code": "1"}} | NEXT, function_call(1), function_call(2, **NEXT)]


@pytest.mark.parametrize(
    ("path", "first", "reply", "following"),
    [
        (MESSAGES, claude(), message(BLOCKS), claude(BLOCKS)),
        (MESSAGES, claude(), message_stream(BLOCKS), claude(BLOCKS)),
        (RESPONSES, responses(), {"output": ITEMS}, responses(*ITEMS)),
        (RESPONSES, responses(), response_stream(ITEMS), responses(*ITEMS)),
        (GEMINI, contents(), candidate(*PARTS), contents(PARTS)),
    ],
)
@pytest.mark.parametrize("loser", ["client", "proxy"])
async def test_unknown_keys_return_to_their_own_blocks(path, first, reply, following, loser):
    rig = Rig(on_request=(lambda request: without(request, "x_next")) if loser == "proxy" else None)
    await rig.post(first, reply, path=path)
    assert await rig.upstream(following if loser == "proxy" else without(following, "x_next"), path=path) == following


async def test_a_key_does_not_move_to_another_message_when_one_is_dropped():
    rig, items = Rig(), [said("Looking.", phase="commentary"), item_call(1), said("Done.", phase="final_answer")]
    await rig.post(responses(), {"output": items}, path=RESPONSES)
    request = responses(item_call(1), said("Done."))
    assert await rig.upstream(request, path=RESPONSES) == request


async def test_a_key_that_the_client_spells_in_snake_case_is_not_sent_twice():
    rig = Rig()
    await rig.post(contents(), candidate(function_call(1, partMetadata={"a": 1})), path=GEMINI)
    request = contents([function_call(1, part_metadata={"a": 1})])
    assert await rig.upstream(request, path=GEMINI) == request


async def test_an_unknown_key_that_the_vendor_refuses_is_left_out_also_behind_a_proxy_that_respells():
    rig, use = Rig(on_request=lambda request: request), tool_use(1) | {"caller": {"type": "direct"}}
    await rig.post(claude(), message([use]), path=MESSAGES)
    assert await rig.upstream(claude([tool_use(1)]), error("No."), {}, path=MESSAGES) == claude([tool_use(1)])
    assert json.loads(rig.sent[0]) == claude([use])


@pytest.mark.parametrize("kept", [[], [0], [1], [1, 3]])
async def test_opaque_blocks_and_thinking_return_to_their_places(kept):
    rig = Rig()
    blocks = [thinking(1), {"type": "checkpoint", "data": sig(2)}, text("So."), {"type": "mark", "n": 2}, tool_use(1)]
    await rig.post(claude(), message(blocks), path=MESSAGES)
    echo = [block for at, block in enumerate(blocks) if at in (*kept, 2, 4)]
    assert await rig.upstream(claude(echo), path=MESSAGES) == claude(blocks)


@pytest.mark.parametrize(
    ("first_words", "settings", "returns"), [(None, COMPACTS, True), (None, {}, False), ("Edited.", COMPACTS, False)]
)
async def test_a_streamed_compaction_returns_only_after_its_input_and_on_request(first_words, settings, returns):
    rig, whole = Rig(), {"type": "compaction", "content": "It rained.", "encrypted_content": sig(1)}
    deltas = [{"content": "It "}, {"content": "rained.", "encrypted_content": sig(1)}]
    stream = sse(
        {"type": "content_block_start", "index": 0, "content_block": {"type": "compaction", "content": None}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "compaction_delta"} | each} for each in deltas),
        {"type": "content_block_start", "index": 1, "content_block": tool_use(1)},
        {"type": "message_stop"},
    )
    padded = {"system": "Be brief. " * 30}
    await rig.post(claude(**COMPACTS, **padded), stream, path=MESSAGES)
    await rig.post(claude([tool_use(1)], **COMPACTS, **padded), error("Busy.", 503), path=MESSAGES)
    request = claude([tool_use(1)], **settings, **padded)
    request["messages"][0] = user(first_words) if first_words else user()
    assert (await rig.upstream(request, path=MESSAGES))["messages"][1]["content"] == [whole] * returns + [tool_use(1)]


@pytest.mark.parametrize(("kind", "key"), [("apply_patch_call", "operation"), ("computer_call", "action")])
async def test_any_item_that_the_client_answers_is_known_by_its_id(kind, key):
    rig, item = Rig(), {"type": kind, "call_id": long_id(1), key: {"path": "a"}}
    await rig.post(responses(), response_stream([reasoning(1), item]), path=RESPONSES)
    request = responses(item)
    request["input"][0] = user("A summary of the start.")
    assert (await rig.upstream(request, path=RESPONSES))["input"][1:3] == [reasoning(1), item]


async def test_reasoning_that_is_only_a_summary_returns_without_the_id_that_would_point_to_nothing():
    rig, thought = Rig(), {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]}
    await rig.post(responses(), {"output": [thought | {"id": "rs_1"}, item_call(1, id="fc_1")]}, path=RESPONSES)
    assert await rig.upstream(responses(item_call(1)), path=RESPONSES) == responses(thought, item_call(1))


async def test_a_streamed_legacy_call_tells_two_replies_apart():
    rig = Rig()
    for city in ("Oslo", "Rome"):
        deltas = [
            {"reasoning_content": city},
            {"function_call": {"name": "weather"}},
            {"function_call": {"arguments": f'"{city}"'}},
        ]
        await rig.post(chat(user()), sse(*({"choices": [{"delta": each}]} for each in deltas)))
    turn = assistant() | {"function_call": {"name": "weather", "arguments": '"Oslo"'}}
    assert (await rig.upstream(chat(user(), turn, user())))["messages"][1] == turn | {"reasoning_content": "Oslo"}


def image(name, **more):
    return {"inlineData": {"mimeType": "image/png", "data": sig(name)}, **more}


async def test_an_image_gets_its_own_signature_and_not_a_dropped_drafts():
    rig, final = Rig(), image("final", thoughtSignature=sig(2))
    await rig.post(contents(), candidate(image("draft", thought=True, thoughtSignature=sig(1)), final), path=GEMINI)
    assert await rig.upstream(contents([image("final")]), path=GEMINI) == contents([final])


async def test_images_with_no_record_get_the_placeholder_when_gemini_asks():
    refusal = error("Image part is missing a thought_signature in content position 2, part position 1.")
    sent = await Rig().upstream(contents([image(1), image(2)]), refusal, {}, path=GEMINI)
    assert sent == contents([image(n, thoughtSignature="skip_thought_signature_validator") for n in (1, 2)])


@pytest.mark.parametrize("is_refused", [False, True])
@pytest.mark.parametrize("is_split", [False, True])
async def test_positional_ids_return_to_calls_and_results_unless_the_vendor_refuses(is_split, is_refused):
    def history(ids):
        calls = [call(each, arguments=f'{{"n":{n}}}') for n, each in enumerate(ids)]
        turns = map(assistant, calls) if is_split else [assistant(*calls)]
        return chat(user(), *turns, *(result() | {"tool_call_id": each} for each in ids))

    rig, own = Rig(), ["functions.weather:0", "functions.weather:1"]
    issued = assistant(*(call(each, arguments=f'{{"n":{n}}}') for n, each in enumerate(own)), reasoning_content="Hm.")
    shown = [
        each["id"].replace(".", "_").replace(":", "_")
        for each in (await rig.shown(chat(user()), completion(issued)))["tool_calls"]
    ]
    sent = await rig.upstream(history(shown), *[error("No.")] * is_refused, {})
    assert stripped(sent) == history([TAG.sub("", each) for each in shown] if is_refused else own)


@pytest.mark.parametrize(
    ("path", "route", "first", "reply", "following"),
    [
        (
            MESSAGES,
            MESSAGES + "/count_tokens",
            claude(),
            message([thinking(1), tool_use(1)]),
            claude([thinking(1), tool_use(1)]),
        ),
        *[
            (
                RESPONSES,
                f"{RESPONSES}/{end}",
                responses(),
                {"output": [reasoning(1), item_call(1)]},
                responses(reasoning(1), item_call(1)),
            )
            for end in ("compact", "input_tokens")
        ],
        (
            GEMINI,
            GEMINI.replace("generateContent", "countTokens"),
            contents(),
            candidate(function_call(1, thoughtSignature=sig(1))),
            contents([function_call(1, thoughtSignature=sig(1))]),
        ),
    ],
)
async def test_a_route_that_makes_no_turn_gets_the_state_and_records_nothing(path, route, first, reply, following):
    rig = Rig()
    await rig.post(first, reply, path=path)
    assert (await rig.post(stripped(following), reply, path=route)).json() == reply
    assert (json.loads(rig.sent[0]), rig.counts) == (following, {"restored": 1})


async def test_a_reply_whose_punctuation_the_client_made_ascii_is_known():
    rig = Rig()
    await rig.post(
        chat(user()), completion(assistant(content="It\u2019s sunny\u2014for now\u2026", reasoning_content="Hm."))
    )
    sent = await rig.upstream(chat(user(), assistant(content="It's sunny--for now..."), user()))
    assert sent["messages"][1]["reasoning_content"] == "Hm."


@pytest.mark.parametrize(("second_key", "is_given"), [("key", True), ("another", False)])
async def test_calls_inside_a_websocket_are_repaired_within_its_tenant(second_key, is_given):
    sent, blocks = [], [thinking(1), tool_use(1)]

    def vendor(request):
        sent.append(json.loads(request.content))
        return httpx.Response(200, json=message(blocks))

    async def bridge(scope, receive, send):
        with anyio.fail_after(5):
            frame = await receive()
        await httpx.AsyncClient(transport=httpx.MockTransport(vendor)).post(
            f"https://a.test{MESSAGES}", content=frame["text"]
        )

    app = wrap(bridge)
    for key, request in (("key", claude()), (second_key, claude(blocks[1:]))):

        async def receive(request=request):
            return {"type": "websocket.receive", "text": json.dumps(request)}

        protocols = ["realtime", f"openai-insecure-api-key.{key}"]
        await app({"type": "websocket", "path": RESPONSES, "headers": [], "subprotocols": protocols}, receive, None)
    assert sent[1] == claude(blocks[not is_given :])


async def test_count_tokens_with_a_whole_request_inside_gets_the_signature():
    rig, signed = Rig(), function_call(1, thoughtSignature=sig(1))
    await rig.post(contents(), candidate(signed), path=GEMINI)
    path = GEMINI.replace("generateContent", "countTokens")
    sent = await rig.upstream({"generateContentRequest": contents([function_call(1)])}, path=path)
    assert sent == {"generateContentRequest": contents([signed])}


async def test_two_image_replies_on_interactions_are_not_twins():
    rig, ask, path = Rig(), {"type": "user_input", "content": [text("Draw.")]}, "/v1beta/interactions"
    replies = [
        [
            {"type": "thought", "signature": sig(n)},
            {"type": "model_output", "content": [{"type": "image", "data": sig(-n)}]},
        ]
        for n in (1, 2)
    ]
    for steps in replies:
        await rig.post({"model": "gemini-3", "input": [ask]}, {"steps": steps}, path=path)
    sent = await rig.upstream({"model": "gemini-3", "input": [ask, replies[0][1], ask]}, path=path)
    assert sent["input"] == [ask, *replies[0], ask]


async def test_an_unknown_item_between_reasoning_and_its_call_does_not_cost_the_reasoning():
    rig, odd = Rig(), {"type": "checkpoint", "id": "cp_1"}
    await rig.post(responses(), {"output": [reasoning(1), odd, item_call(1)]}, path=RESPONSES)
    assert await rig.upstream(responses(odd, item_call(1)), path=RESPONSES) == responses(
        odd, reasoning(1), item_call(1)
    )
