"""What a reply costs grows with its size and no faster, and the quick ways to read one lose nothing."""

import json
import random
import sys

import httpx
import pytest

from benchmarks.growth import MB, added_cpu_and_bytes_stored, peak_memory
from benchmarks.replies import GROWING, HUGE, candidate

from .support import (
    GEMINI,
    TAG,
    Forwarder,
    LaggingStore,
    Rig,
    assistant,
    call,
    chat,
    chunked,
    completion,
    delta,
    events_of,
    google,
    http_scope,
    long_id,
    receiver,
    result,
    sig,
    sse,
    stream,
    stripped,
    stripped_reply,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio


async def calls_and_bytes_stored(exchange):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        _, stored = await added_cpu_and_bytes_stored(exchange)
    finally:
        sys.setprofile(None)
    return calls, stored


@pytest.mark.parametrize("name", GROWING)
async def test_a_reply_four_times_as_long_takes_about_four_times_the_calls_and_bytes(name):
    small, large = [await calls_and_bytes_stored(GROWING[name](size)) for size in (150, 600)]
    assert large[0] < 6 * small[0]
    assert large[1] <= 7 * small[1]  # a record is written each time that the reply has doubled


@pytest.mark.parametrize("name", HUGE)
async def test_a_huge_frame_is_in_memory_three_times_at_most(name):
    assert await peak_memory(HUGE[name](8 * MB)) < 3.4 * 8 * MB


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("on_reply", [None, stripped_reply])
async def test_huge_values_reach_the_client_as_spelled_and_come_back_from_the_store(is_streamed, on_reply):
    store, thought = LaggingStore(), 'Ein "Wort"\\ für\n\U0001f600 \ud83d ' * 40_000
    made = call("call_1", arguments=json.dumps({"code": "x = 1\n" * 60_000}), index=0)
    signed = made | {"extra_content": {"google": {"thought_signature": "QUJD" * 200_000}}}
    issued = assistant(signed, content="word " * 100_000, reasoning_content=thought)
    reply = stream(delta(**issued)) if is_streamed else [json.dumps(completion(issued)).encode()]
    shown = (await Rig(store=store, on_reply=on_reply).post(chat(user()), reply)).content
    assert on_reply or TAG.sub("", shown.decode()) == b"".join(reply).decode()
    assert b"QUJD" * 200_000 in shown
    echo = stripped(issued) | {"tool_calls": [made | {"id": "call_1" + TAG.search(shown.decode())[0]}]}
    assert (await Rig(store=store).upstream(chat(user(), echo, result())))["messages"][1] == issued


async def test_a_turn_with_huge_text_is_known_by_that_text():
    rig, text = Rig(), "It\u2019s so.\n" * 100_000
    await rig.post(chat(user()), stream(delta(content=text), delta(content="End."), delta(reasoning_content="Hm.")))
    for ending, reasoning in (("End.", "Hm."), ("Other.", None)):
        sent = await rig.upstream(chat(user(), assistant(content=text + ending), user()))
        assert sent["messages"][1].get("reasoning_content") == reasoning


async def restored_as_the_client_gets(last_chunk, chunks, request, echo, path):
    """What another worker gives the vendor, if the echo arrives at the moment when the client has this chunk."""
    store, sent = LaggingStore(), []

    async def send(message):
        if message.get("body") == last_chunk:
            store.held = []  # later writes are too late
            sent.append(True)

    vendor = httpx.MockTransport(lambda _: httpx.Response(200, content=chunked([*chunks, last_chunk])))
    scope = http_scope(path=path) | {"headers": [(b"authorization", b"Bearer key")]}
    await wrap(Forwarder(vendor), store=store)(scope, receiver(request), send)
    assert sent
    return await Rig(store=store).upstream(echo, path=path)


async def test_with_a_finish_on_every_frame_all_is_recorded_before_the_end_mark():
    calls = [call(long_id(n), index=n, extra_content=google(n)) for n in range(2)]
    frames = sse(delta("tool_calls", tool_calls=calls), *[delta("tool_calls", reasoning_content="hm ")] * 50)
    issued = assistant(*calls, reasoning_content="hm " * 50)
    echo = chat(user(), stripped(issued), result())
    sent = await restored_as_the_client_gets(*sse("[DONE]"), frames, chat(user()), echo, "/v1/chat/completions")
    assert sent["messages"][1] == issued


async def test_with_a_finish_on_every_object_all_is_recorded_before_the_array_closes():
    parts = [{"functionCall": {"id": long_id(1), "name": "f", "args": {}}}]
    parts += [{"text": "", "thoughtSignature": sig(n)} for n in range(50)]
    objects = [json.dumps(candidate(part, finishReason="STOP")).encode() for part in parts]
    chunks = [b"[" + objects[0], *(b"," + each for each in objects[1:])]
    ask, echo = {"role": "user", "parts": [{"text": "Go."}]}, {"role": "model", "parts": parts[:1]}
    sent = await restored_as_the_client_gets(b"]", chunks, {"contents": [ask]}, {"contents": [ask, echo]}, GEMINI)
    assert sent["contents"][1]["parts"] == parts


async def test_with_a_finish_on_every_frame_a_stream_that_breaks_off_is_recorded_as_far_as_it_came():
    def broken():
        yield from sse(
            delta("tool_calls", tool_calls=[call(index=0)]), *[delta("tool_calls", reasoning_content="a")] * 50
        )
        raise httpx.ReadError("reset")

    rig = Rig()
    with pytest.raises(httpx.ReadError):
        await rig.post(chat(user()), broken())
    sent = await rig.upstream(chat(user(), assistant(call()), result()))
    assert sent["messages"][1]["reasoning_content"] == "a" * 50


async def test_with_a_finish_on_every_frame_the_client_gets_each_dropped_signature_once():
    calls = [call(long_id(n), index=n, extra_content=google(n)) for n in range(200)]
    reply = sse(*(delta("tool_calls", tool_calls=[each]) for each in calls), "[DONE]")
    shown = events_of((await Rig(on_reply=stripped_reply).post(chat(user()), reply)).content)
    pieces = [piece for event in shown for piece in event["choices"][0]["delta"]["tool_calls"]]
    given = sorted((piece["index"], str(piece["extra_content"])) for piece in pieces if "extra_content" in piece)
    assert given == [(n, str(google(n))) for n in range(200)]


@pytest.mark.parametrize("seed", range(30))
async def test_long_streams_of_pieces_are_joined_exactly_in_any_spelling(seed):
    rng = random.Random(seed)
    words = ["a", " ", "", '"', "\\", "\n", "}", "für", '"content":"x"', "\U0001f600", "data: "]
    said, thought, *codes = ([rng.choice(words) for _ in range(rng.choice((3, 300)))] for _ in range(4))
    blanks = rng.choice([{}, {"role": "assistant", "content": None}, {"content": ""}])
    deltas = [blanks | {"reasoning_content": piece} for piece in thought] + [{"content": piece} for piece in said]
    calls, pieces = [], []
    for index, code in enumerate(codes):
        calls.append(call(f"call_{index}", arguments=json.dumps({"code": "".join(code)}), extra_content=google(index)))
        deltas.append({"tool_calls": [calls[-1] | {"index": index, "function": {"name": "weather", "arguments": ""}}]})
        text = calls[-1]["function"]["arguments"]
        pieces.append([{"index": index, "function": {"arguments": text[at : at + 3]}} for at in range(0, len(text), 3)])
    while any(pieces):  # the calls take turns now and then
        waiting = rng.choice([each for each in pieces if each])
        deltas += [blanks | {"tool_calls": [waiting.pop(0)]} for _ in range(min(len(waiting), rng.choice((1, 40))))]
    events = [delta(**each) | {"obfuscation": "x" * rng.randrange(9)} for each in deltas] + [delta("tool_calls")]
    style = {"separators": rng.choice([(",", ":"), (", ", ": ")]), "sort_keys": seed % 2, "ensure_ascii": seed % 3}
    end = rng.choice(["\n\n", "\r\n\r\n"])
    frames = [f"data: {json.dumps(each, **style)}{end}".encode() for each in events]
    body, size = b"".join(frames), rng.choice((1, 4))
    whole_frames = [b"".join(frames[at : at + size]) for at in range(0, len(frames), size)]
    chunks = whole_frames if seed % 5 else [body[at : at + 300] for at in range(0, len(body), 300)]

    rig = Rig(tag_ids=False)  # so the turn is found only if its arguments were joined exactly
    assert (await rig.post(chat(user()), chunks)).content == body
    issued = assistant(*calls, content="".join(said), reasoning_content="".join(thought))
    assert (await rig.upstream(chat(user(), stripped(issued), result())))["messages"][1] == issued


@pytest.mark.parametrize("spelled", ['"call_1"', r'"call\u005f1"'])
@pytest.mark.parametrize("text", ["Hello.", "call_1"])
async def test_only_the_id_gets_the_tag_wherever_else_its_text_stands(spelled, text):
    reply = json.dumps(completion(assistant(call("@", extra_content=google(1)), content=text))).replace('"@"', spelled)
    shown = await Rig().shown(chat(user()), [reply.encode()])
    assert (shown["content"], TAG.sub("+tag", shown["tool_calls"][0]["id"])) == (text, "call_1+tag")


async def test_a_tag_changes_no_other_byte():
    reply = json.dumps(completion(assistant(call("call_1", extra_content=google(1)))), indent=2)
    assert TAG.subn("", (await Rig().post(chat(user()), [reply.encode()])).text) == (reply, 1)
