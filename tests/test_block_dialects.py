"""Messages, Gemini and Responses: fields that are blocks, parts or items, and must stand in their places."""

import base64
import json

import pytest

from asgi_toolcall_passthrough import MemoryStore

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
from .support import GEMINI, MESSAGES, RESPONSES, Rig, sig, sse, stripped

pytestmark = pytest.mark.anyio


REDACTED = {"type": "redacted_thinking", "data": sig("r")}
SEARCH = [{"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}, {"type": "web_search_tool_result"}]


@pytest.mark.parametrize("reply", [message, message_stream])
@pytest.mark.parametrize(
    "path", [MESSAGES, "/v1/projects/p/publishers/anthropic/models/claude-opus-5@1:streamRawPredict"]
)
@pytest.mark.parametrize(
    "blocks",
    [
        [thinking(1, ""), tool_use(1)],
        [REDACTED, thinking(1), text("So."), tool_use(1), thinking(2), tool_use(2)],
        [thinking(1), *SEARCH, thinking(2), *SEARCH, text("Found it.")],
        [thinking(1), text("One."), thinking(2), text("Two.")],
    ],
)
async def test_thinking_returns_to_its_place(reply, path, blocks):
    rig = Rig()
    await rig.post(claude(), reply(blocks), path=path)
    assert await rig.upstream(claude(stripped(blocks)), path=path) == claude(blocks)


@pytest.mark.parametrize(
    ("issued", "echoed", "expected"),
    [
        ([thinking(1), text("Hi.")], "Hi.", None),
        ([thinking(1), text("So."), tool_use(1)], [tool_use(1)], [thinking(1), tool_use(1)]),
        (
            [thinking(1), tool_use(1), thinking(2), tool_use(2)],
            [thinking(1), thinking(2), tool_use(1), tool_use(2)],
            None,
        ),
        ([thinking(1), tool_use(1)], [thinking(1) | {"signature": ""}, tool_use(1)], None),
    ],
)
async def test_thinking_that_a_proxy_reshaped_is_put_right(issued, echoed, expected):
    rig = Rig()
    await rig.post(claude(), message(issued), path=MESSAGES)
    assert await rig.upstream(claude(echoed), path=MESSAGES) == claude(expected or issued)


async def three_steps(rig):
    turns = [[thinking(n), tool_use(n)] for n in range(3)]
    for n, blocks in enumerate(turns):
        await rig.post(claude(*stripped(turns[:n])), message(blocks), path=MESSAGES)
    return turns


async def test_a_request_that_still_has_some_thinking_gets_no_more():
    rig = Rig()
    turns = await three_steps(rig)
    request = claude(*stripped(turns[:2]), turns[2])
    assert await rig.upstream(request, path=MESSAGES) == request
    assert rig.counts == {"withheld": 2, "intact": 1, "lost": 2}


async def test_a_lost_record_leaves_no_gap_in_thinking():
    class Forgetful(MemoryStore):
        writes = 0

        def write_nowait(self, entries):
            self.writes += 1
            if self.writes != 2:
                self.write(entries)

    store = Forgetful()
    turns = await three_steps(Rig(store=store))
    sent = await Rig(store=store).upstream(claude(*stripped(turns)), path=MESSAGES)
    assert sent == claude(*stripped(turns[:2]), turns[2])


async def test_a_signature_in_an_unfamiliar_format_passes_unchanged():
    request = claude([{"type": "thinking", "thinking": "", "signature": "v9:§ not base64"}, tool_use(1)])
    assert await Rig().upstream(request, path=MESSAGES) == request


def gemini_events(parts):
    return [*map(candidate, parts[:-1]), candidate(parts[-1], finishReason="STOP")]


def gemini_array(parts):
    body = json.dumps(gemini_events(parts), indent=1).encode()
    return [body[at : at + 4096] for at in range(0, len(body), 4096)]


GEMINI_REPLIES = [lambda parts: candidate(*parts), lambda parts: sse(*gemini_events(parts)), gemini_array]


@pytest.mark.parametrize("reply", GEMINI_REPLIES)
@pytest.mark.parametrize(
    "parts",
    [
        [function_call(1, thoughtSignature=sig(1)), function_call(2), function_call(1)],
        [{"text": "So.", "thoughtSignature": sig(1)}, function_call(1)],
        [{"text": "It is"}, {"text": " sunny.", "thoughtSignature": sig(1)}],
        [{"inlineData": {"mimeType": "image/png", "data": "AAAA"}, "thoughtSignature": "A" * 3_000_000}],
    ],
    ids=["calls", "text before a call", "text", "3 MB"],
)
async def test_a_gemini_signature_returns_to_its_part(reply, parts):
    rig = Rig()
    await rig.post(contents(), reply(parts), path=GEMINI)
    assert await rig.upstream(contents(stripped(parts)), path=GEMINI) == contents(parts)


async def test_a_closing_signature_gets_its_empty_part_back_however_the_text_was_kept():
    rig, closing = Rig(), {"text": "", "thoughtSignature": sig(1)}
    await rig.post(contents(), sse(*gemini_events([{"text": "It is"}, {"text": " sunny."}, closing])), path=GEMINI)
    assert await rig.upstream(contents([{"text": "It is sunny."}]), path=GEMINI) == contents(
        [{"text": "It is sunny."}, closing]
    )
    by_chunk = [{"text": "It is"}], [{"text": " sunny."}]
    assert await rig.upstream(contents(*by_chunk, [{"text": ""}]), path=GEMINI) == contents(*by_chunk, [closing])


async def test_gemini_keys_in_snake_case_and_url_safe_signatures_are_understood():
    rig = Rig()
    await rig.post(contents(), candidate(function_call(1, thoughtSignature=sig(1))), path=GEMINI)
    sent = await rig.upstream(contents([function_call(1, "function_call")]), path=GEMINI)
    assert sent == contents([function_call(1, "function_call", thoughtSignature=sig(1))])
    url_safe = base64.urlsafe_b64encode(base64.b64decode(sig(1))).decode()
    for echo, expected in [(url_safe, url_safe), (url_safe[:40], sig(1))]:
        sent = await rig.upstream(contents([function_call(1, thought_signature=echo)]), path=GEMINI)
        assert sent == contents([function_call(1, thought_signature=expected)])


async def test_a_gemini_call_that_streams_in_pieces_is_one_call():
    def pieces(*each):
        return {"functionCall": {"partialArgs": list(each), "willContinue": True}}

    parts = [
        {"functionCall": {"name": "weather", "willContinue": True}, "thoughtSignature": sig(1)},
        pieces({"jsonPath": "$.n.city", "stringValue": "Pa"}),
        pieces({"jsonPath": "$.n.city", "stringValue": "ris"}, {"jsonPath": "$.n.days[0]", "numberValue": 2}),
        {"functionCall": {}},
    ]
    rig, whole = Rig(), function_call({"city": "Paris", "days": [2]})
    await rig.post(contents(), sse(*gemini_events(parts)), path=GEMINI)
    assert await rig.upstream(contents([whole]), path=GEMINI) == contents([whole | {"thoughtSignature": sig(1)}])


@pytest.mark.parametrize("reply", [lambda items: {"output": items}, response_stream])
async def test_reasoning_items_return_with_the_ids_that_pair_them(reply):
    rig, items = Rig(), [reasoning(1), item_call(1, id="fc_1"), reasoning(2), item_call(2, id="fc_2")]
    await rig.post(responses(), reply(items), path=RESPONSES)
    assert await rig.upstream(responses(item_call(1), item_call(2)), path=RESPONSES) == responses(*items)


async def test_a_reasoning_item_never_returns_without_the_item_that_followed():
    rig, said = (
        Rig(),
        {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
    )
    await rig.post(responses(), {"output": [reasoning(1), said, item_call(1, id="fc_1")]}, path=RESPONSES)
    assert await rig.upstream(responses(item_call(1)), path=RESPONSES) == responses(item_call(1))


async def test_the_ciphertext_of_the_closing_event_is_intact_and_that_of_the_opening_one_is_not():
    rig, items = Rig(), [reasoning(1), item_call(1, id="fc_1")]
    await rig.post(responses(), response_stream(items), path=RESPONSES)
    for tag, expected in [("completed", "completed"), ("added", 1)]:
        sent = await rig.upstream(responses(items[0] | {"encrypted_content": sig(tag)}, items[1]), path=RESPONSES)
        assert sent["input"][1]["encrypted_content"] == sig(expected)


async def test_histories_that_the_vendor_keeps_are_different_conversations():
    rig, positional = Rig(), item_call(1) | {"call_id": "call_0"}
    await rig.post(responses(previous_response_id="resp_a"), {"output": [reasoning(1), positional]}, path=RESPONSES)
    for previous, length in [("resp_b", 3), ("resp_a", 4)]:
        assert (
            len((await rig.upstream(responses(positional, previous_response_id=previous), path=RESPONSES))["input"])
            == length
        )


@pytest.mark.parametrize("key", ["cachedContent", "cached_content"])
async def test_gemini_caches_are_different_conversations(key):
    rig = Rig()
    await rig.post(contents() | {key: "a"}, candidate(function_call(1, thoughtSignature=sig(1))), path=GEMINI)
    for cache, outcome in [("b", "not_found"), ("a", "restored")]:
        await rig.post(contents([function_call(1)]) | {key: cache}, path=GEMINI)
        assert rig.counts == {outcome: 1}


@pytest.mark.parametrize("kept", ["both", "the first"])
async def test_a_turn_that_joins_two_replies_keeps_the_thinking_that_it_has(kept):
    rig, first, second = Rig(), [thinking(1, "Search."), SEARCH[0]], [SEARCH[1], thinking(2, "Read."), tool_use(1)]
    await rig.post(claude(), message(second), path=MESSAGES)
    joined = claude(first + (second if kept == "both" else stripped(second)))
    assert await rig.upstream(joined, path=MESSAGES) == joined


async def test_a_block_that_comes_back_twice_is_no_second_reply():
    rig, blocks = Rig(), [thinking(1), tool_use(1)]
    await rig.post(claude(), message(blocks), path=MESSAGES)
    assert await rig.upstream(claude([thinking(1), *blocks]), path=MESSAGES) == claude(blocks)


@pytest.mark.parametrize("reply", [message, message_stream])
async def test_only_the_thinking_after_the_last_fallback_block_is_added(reply):
    rig, fallback = Rig(), {"type": "fallback"}
    valid = [fallback, fallback, thinking(3), tool_use(1)]
    await rig.post(claude(), reply([thinking(1), fallback, thinking(2), *valid[1:]]), path=MESSAGES)
    assert await rig.upstream(claude(stripped(valid)), path=MESSAGES) == claude(valid)


HOSTED = [
    [{"type": "tool_search_call", "execution": "server"}, {"type": "tool_search_output", "execution": "server"}],
    [
        {"type": "shell_call", "id": "sh_1", "call_id": "s"},
        {"type": "shell_call_output", "id": "sho_1", "call_id": "s"},
    ],
]


@pytest.mark.parametrize("hosted", HOSTED)
@pytest.mark.parametrize("echo", [list, stripped])
async def test_a_tool_that_the_vendor_ran_does_not_split_its_reply(hosted, echo):
    rig, items = Rig(), [reasoning(1), *hosted, reasoning(2), item_call(1)]
    await rig.post(responses(), {"output": items}, path=RESPONSES)
    assert await rig.upstream(responses(*echo(items)), path=RESPONSES) == responses(*items)
