"""The details of Bedrock's and Ollama's wire forms. `test_more_apis.py` has whole loops."""

import base64
import json
import random
import struct
import sys
import zlib

import pytest
from botocore.eventstream import EventStreamBuffer

from .blocks import message, thinking, tool_use
from .support import MESSAGES, TAG, Rig, assistant, chat, error, long_id, sig, user

pytestmark = pytest.mark.anyio
CLAUDE = "/model/us.anthropic.claude-opus-5-v1%3A0"
CONVERSE, STREAM = f"{CLAUDE}/converse", f"{CLAUDE}/converse-stream"
SIGNED = {"reasoningContent": {"reasoningText": {"text": "Let me think.", "signature": sig(1)}}}


def frame(payload, kind="event"):
    fields = {":message-type": kind, f":{kind}-type": "any"}
    headers = b"".join(
        struct.pack(f">B{len(k)}sBH{len(v)}s", len(k), k.encode(), 7, len(v), v.encode()) for k, v in fields.items()
    )
    body = json.dumps(payload).encode()
    lengths = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    data = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + body
    return data + struct.pack(">I", zlib.crc32(data))


def use(call_id=None):
    return {"toolUse": {"toolUseId": call_id or long_id(1), "name": "weather", "input": {"n": 1}}}


def converse(blocks=None, **more):
    answer = user([{"toolResult": {"toolUseId": "x", "content": [{"text": "ok"}]}}])
    return {
        "messages": [user([{"text": user()["content"]}]), *([assistant(content=blocks), answer] if blocks else [])],
        **more,
    }


def reply(blocks):
    return {"output": {"message": assistant(content=blocks)}, "stopReason": "tool_use"}


def frames(*reasoning, call_id=None):
    start = {"toolUse": {"toolUseId": call_id or long_id(1), "name": "weather"}}
    return [
        *(frame({"contentBlockIndex": 0, "delta": {"reasoningContent": each}, "p": "abc"}) for each in reasoning),
        frame({"contentBlockIndex": 1, "start": start}),
        frame({"contentBlockIndex": 1, "delta": {"toolUse": {"input": '{"n": 1}'}}}),
        frame({"stopReason": "tool_use"}),
    ]


def b64(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize("seed", range(20))
async def test_redacted_pieces_are_joined_as_bytes_and_a_weak_id_is_tagged_in_any_chunking(seed):
    rig, size = Rig(), random.Random(seed).randint(1, 300)
    stream = b"".join(frames({"redactedContent": b64(b"a" * 20)}, {"redactedContent": b64(b"bc")}, call_id="call_0"))
    got = await rig.post(converse(), [stream[at : at + size] for at in range(0, len(stream), size)], path=STREAM)
    parser = EventStreamBuffer()
    parser.add_data(got.content)
    tagged = json.loads(list(parser)[2].payload)["start"]["toolUse"]["toolUseId"]
    redacted = {"reasoningContent": {"redactedContent": b64(b"a" * 20 + b"bc")}}
    assert TAG.search(tagged)
    assert await rig.upstream(converse([use(tagged)]), path=CONVERSE) == converse([redacted, use("call_0")])


async def test_reasoning_with_no_signature_stays_out():
    rig = Rig()
    await rig.post(converse(), frames({"text": "Hm."}), path=STREAM)
    assert await rig.upstream(converse([use()]), path=CONVERSE) == converse([use()])


async def test_thinking_moves_between_messages_and_converse_in_both_forms():
    blocks = [thinking(1), {"type": "redacted_thinking", "data": sig(2)}, tool_use(1)]
    theirs = [SIGNED, {"reasoningContent": {"redactedContent": b64(sig(2).encode())}}, use()]
    rig = Rig()
    await rig.post(chat(user(), model="claude-opus-5"), message(blocks), path=MESSAGES)
    assert await rig.upstream(converse([use()]), path=CONVERSE) == converse(theirs)
    rig = Rig()
    await rig.post(converse(), reply(theirs), path=CONVERSE)
    request = chat(user(), assistant(content=blocks[2:]), model="claude-opus-5")
    assert (await rig.upstream(request, path=MESSAGES))["messages"][1]["content"] == blocks


@pytest.mark.parametrize(
    "words",
    [
        "User messages cannot contain reasoning content. Please remove the reasoning content and try again.",
        "This model doesn't support the reasoningContent.reasoningText.signature field. Remove it and try again.",
        "This model doesn't support the reasoningContent.reasoningText.text field for assistant messages.",
        "The model returned the following errors: messages.1.content.0: Invalid `signature` in `thinking` block",
    ],
)
async def test_reasoning_that_bedrock_refuses_is_taken_out(words):
    assert await Rig().upstream(converse([SIGNED, use()]), (400, {"message": words}), {}, path=CONVERSE) == converse(
        [use()]
    )


async def test_both_thinking_switches_go_when_a_block_is_missing():
    switches = {"thinking": {"type": "enabled"}, "reasoning_config": {"type": "enabled"}, "top_k": 3}
    refusal = error("Expected `thinking` or `redacted_thinking`, but found `tool_use`")
    sent = await Rig().upstream(converse([use()], additionalModelRequestFields=switches), refusal, {}, path=CONVERSE)
    assert sent == converse([use()], additionalModelRequestFields={"top_k": 3})


SOUND = frames({"text": "Let me think."}, {"signature": sig(1)})
LINES = [b'{"message": {"thinking": "Hm."}, "done": false}\n', b'{"message": {"content": "Hi."}, "done": true}\n']


@pytest.mark.parametrize(
    ("path", "chunks", "cause"),
    [
        (STREAM, [SOUND[0][:-1] + b"?", *SOUND[1:]], "checksum"),
        (STREAM, [SOUND[0], b"\0\xff" + SOUND[1][2:], *SOUND[2:]], "checksum"),
        (STREAM, [*SOUND[:3], SOUND[3][:30]], "ended inside"),
        (STREAM, [*SOUND[:2], frame({"message": "Slow down."}, "exception")], "failure"),
        (f"{CLAUDE}/invoke-with-response-stream", [frame({"message": "Slow down."}, "exception")], "failure"),
        ("/api/chat", [LINES[0], b"{oops\n", LINES[1]], "not JSON"),
        ("/api/chat", [LINES[0], b'{"error": "out of memory"}\n'], "failure"),
    ],
)
async def test_a_damaged_stream_passes_as_it_came_is_reported_and_is_not_recorded(path, chunks, cause):
    rig = Rig()
    got = await rig.post(converse(model="qwen3", anthropic_version="1"), chunks, path=path)
    assert (got.content, rig.counts["recorded"]) == (b"".join(chunks), 0)
    assert any(event.kind == "skipped" and cause in event.detail for event in rig.events)


async def test_without_botocore_a_stream_is_still_recorded(monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.eventstream", None)
    rig = Rig()
    assert (await rig.post(converse(), SOUND, path=STREAM)).content == b"".join(SOUND)
    assert rig.counts == {"recorded": 1}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/model/amazon.titan-embed-text-v2%3A0/invoke", {"inputText": "jars"}),
        ("/model/us.amazon.nova-pro-v1%3A0/invoke", converse([use()])),
        ("/api/chat", {"messages": [user(), assistant(content="Hi.")]}),
        ("/interactions", {"type": 1, "input": []}),
        ("/v1beta/interactions", {"model": "gemini-3", "input": "Hi.", "previous_interaction_id": "v1"}),
    ],
)
async def test_other_calls_on_these_paths_are_not_ours(path, body):
    rig = Rig()
    assert (await rig.upstream(body, error("No."), path=path), len(rig.sent), rig.events) == (body, 1, [])


async def test_an_ollama_reply_that_is_spread_over_lines_is_recorded():
    rig, turn = Rig(), assistant(content="Hi.", thinking="Hm.")
    spread = json.dumps({"message": turn, "done": True}, indent=2).encode().splitlines(keepends=True)
    await rig.post(chat(user()), spread, path="/api/chat")
    assert (await rig.upstream(chat(user(), assistant(content="Hi."), user()), path="/api/chat"))["messages"][1] == turn


def cited(words):
    return {"citationsContent": {"content": [{"text": words}], "citations": []}}


@pytest.mark.parametrize("echo", [cited("Blue."), {"text": "Blue.", "cachePoint": None, "toolUse": None}])
async def test_an_answer_is_known_by_its_text_in_any_block(echo):
    rig, other = Rig(), {"reasoningContent": {"redactedContent": sig(2)}}
    await rig.post(converse(), reply([SIGNED, cited("Blue.")]), path=CONVERSE)
    await rig.post(converse(), reply([other, cited("Red.")]), path=CONVERSE)
    assert await rig.upstream(converse([echo]), path=CONVERSE) == converse([SIGNED, echo])


async def test_a_tool_that_bedrock_ran_is_no_call():
    ran = [{"toolUse": use("t1")["toolUse"] | {"type": "server_tool_use"}}, {"toolResult": {"toolUseId": "t1"}}]
    rig, whole = Rig(), reply([SIGNED, *ran, {"text": "Hi."}])
    assert (await rig.post(converse(), whole, path=CONVERSE)).json() == whole
    assert await rig.upstream(converse([{"text": "Hi."}]), path=CONVERSE) == converse([SIGNED, {"text": "Hi."}])


async def test_kimis_id_returns_though_it_issued_nothing_else():
    rig, path = Rig(), "/model/moonshot.kimi-k2-thinking/converse"
    await rig.post(converse(), reply([use("functions.weather:0")]), path=path)
    assert await rig.upstream(converse([use("functions_weather_0")]), path=path) == converse(
        [use("functions.weather:0")]
    )


async def test_count_tokens_gets_what_converse_would():
    rig = Rig()
    await rig.post(converse(), reply([SIGNED, use()]), path=CONVERSE)
    sent = await rig.upstream({"input": {"converse": converse([use()])}}, path=f"{CLAUDE}/count-tokens")
    assert sent == {"input": {"converse": converse([SIGNED, use()])}}
