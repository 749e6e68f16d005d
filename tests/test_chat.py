"""Chat Completions: what is recorded from a reply, and what the vendor gets back."""

import json

import pytest

from .support import (
    Rig,
    assistant,
    call,
    chat,
    completion,
    delta,
    events_of,
    google,
    long_id,
    result,
    sig,
    sse,
    stream,
    stripped,
    user,
)

pytestmark = pytest.mark.anyio
A, B = long_id("a"), long_id("b")


async def restored(reply, turn, **options):
    rig = Rig(**options)
    await rig.post(chat(user()), reply)
    return (await rig.upstream(chat(user(), turn, result())))["messages"][1]


def piece(index=None, **keys):
    function = {key: keys.pop(key) for key in ("name", "arguments") if key in keys}
    return delta(tool_calls=[({} if index is None else {"index": index}) | keys | {"function": function}])


async def test_any_unknown_key_on_a_call_comes_back():
    issued = assistant(
        call(next_vendors_field={"a": [1, None]}, extra_content={"vertex": {"thought_signature": "QQ=="}})
    )
    assert await restored(completion(issued), assistant(call())) == issued


@pytest.mark.parametrize(
    "name",
    ["extra_content", "reasoning_content", "reasoning_details", "reasoning", "reasoning_opaque", "reasoning_text", "thinking_blocks"],
)  # fmt: skip
async def test_each_message_field_comes_back(name):
    issued = assistant(call(), **{name: "some state"})
    assert await restored(completion(issued), assistant(call())) == issued


async def test_other_message_keys_come_back_only_if_named():
    issued = completion(assistant(call(), musings="hm", annotations=[]))
    assert await restored(issued, assistant(call())) == assistant(call())
    assert await restored(issued, assistant(call()), fields=["musings"]) == assistant(call(), musings="hm")


async def test_an_empty_field_comes_back_and_a_null_one_does_not():
    reply = stream(delta(reasoning_content="", reasoning=None, reasoning_details=[]), delta(tool_calls=[call()]))
    assert await restored(reply, assistant(call())) == assistant(call(), reasoning_content="", reasoning_details=[])


async def test_a_text_turn_is_found_by_its_text_however_it_was_trimmed():
    reply = stream(delta(content=" It is"), delta(content=" sunny.\n"), delta(extra_content=google(1)))
    turn = assistant(content=[{"type": "text", "text": "It is sunny."}])
    assert await restored(reply, turn) == turn | {"extra_content": google(1)}
    assert await restored(reply, assistant(content="It rains.")) == assistant(content="It rains.")


async def test_each_choice_has_its_own_record():
    first, second = (assistant(call("call_0", arguments=f'{{"n":{n}}}', extra_content=google(n))) for n in (1, 2))
    frames = sse(
        delta(index=1, tool_calls=second["tool_calls"]),
        delta(index=0, tool_calls=first["tool_calls"]),
        delta("stop", index=0),
        delta("stop", index=1),
    )
    for reply in (completion(first, second), frames):
        for turn in (first, second):
            assert await restored(reply, stripped(turn)) == turn


@pytest.mark.parametrize("indices", [(0, 1), (0, 0), (None, None)])
@pytest.mark.parametrize("ids", [(A, B), ("", ""), ("call_0", "call_0")])
async def test_parallel_calls_are_told_apart_whatever_their_indices_and_ids(indices, ids):
    reply = stream(
        piece(indices[0], id=ids[0], name="weather", arguments='{"n"', extra_content=google(1)),
        piece(indices[0], arguments=":1}"),
        piece(indices[1], id=ids[1], name="weather", arguments='{"n":'),
        piece(indices[1], arguments="2}", other="QUJD"),
    )
    issued = assistant(
        call(ids[0], arguments='{"n":1}', extra_content=google(1)), call(ids[1], arguments='{"n":2}', other="QUJD")
    )
    bare = assistant(call(ids[0], arguments='{"n":1}'), call(ids[1], arguments='{"n":2}'))
    assert await restored(reply, bare) == issued


@pytest.mark.parametrize(
    ("second", "late"), [(1, {"index": 0}), (0, {"index": 0, "id": A}), (None, {"id": A}), (None, {})]
)
async def test_a_signature_may_come_after_a_later_call_has_begun(second, late):
    reply = stream(
        piece(None if second is None else 0, id=A, name="weather", arguments="{}"),
        piece(second, id=B, name="time", arguments="{}"),
        delta(tool_calls=[late | {"extra_content": google(1)}]),
    )
    issued = assistant(call(A, arguments="{}", extra_content=google(1)), call(B, "time", "{}"))
    assert await restored(reply, stripped(issued)) == issued


async def test_the_first_value_wins_and_arguments_append():
    reply = stream(
        piece(0, id="call_0", name="weather", arguments='{"city":', extra_content=google(1)),
        piece(0, id="call_0", name="weather", arguments='"Paris"}', extra_content=google(2)),
    )
    assert await restored(reply, assistant(call("call_0"))) == assistant(call("call_0", extra_content=google(1)))


async def test_a_signature_after_the_finish_is_kept():
    reply = sse(
        delta(tool_calls=[call()]), delta("stop"), delta(tool_calls=[{"id": long_id(1), "extra_content": google(1)}])
    )
    assert await restored(reply, assistant(call())) == assistant(call(extra_content=google(1)))


async def test_a_stream_that_ends_without_a_finish_is_recorded():
    reply = sse(delta(tool_calls=[call(extra_content=google(1))]))
    assert await restored(reply, assistant(call())) == assistant(call(extra_content=google(1)))


async def test_reasoning_details_fragments_merge():
    text = {"type": "reasoning.text", "format": "anthropic-claude-v1"}
    sealed = [{"type": "reasoning.encrypted", "data": sig(n), "index": 1} for n in (3, 4)]
    fragments = [
        text | {"index": 0, "text": "Let me ", "signature": ""},
        text | {"index": 0, "text": "think."},
        text | {"index": 0, "signature": sig(1)},
        text | {"index": 0, "text": "Again."},
        text | {"index": 0, "signature": sig(2)},
        *sealed,
    ]
    reply = stream(*(delta(reasoning_details=[each]) for each in fragments), delta(tool_calls=[call()]))
    assert (await restored(reply, assistant(call())))["reasoning_details"] == [
        text | {"index": 0, "text": "Let me think.", "signature": sig(1)},
        text | {"index": 0, "text": "Again.", "signature": sig(2)},
        *sealed,
    ]


async def test_reasoning_that_is_split_inside_a_surrogate_pair_comes_back_whole():
    reply = stream(delta(reasoning_content="a\ud83d"), delta(reasoning_content="\ude00b"), delta(tool_calls=[call()]))
    assert (await restored(reply, assistant(call())))["reasoning_content"] == "a\U0001f600b"


@pytest.mark.parametrize("words_before", [0, 30, 60, 2000])
async def test_a_text_that_is_split_inside_surrogate_pairs_is_known(words_before):
    pieces = ["word "] * words_before + ["a\ud83d", *["\ude00\ud83d"] * 200, "\ude00b"]
    reply = stream(delta(reasoning_content="Hm."), *(delta(content=each) for each in pieces), delta("stop"))
    text = "word " * words_before + "a" + "\U0001f600" * 201 + "b"
    assert (await restored(reply, assistant(content=text))).get("reasoning_content") == "Hm."


async def test_reordered_calls_keep_their_own_fields():
    first, second = call(A, extra_content=google(1)), call(B, "time")
    assert await restored(completion(assistant(first, second)), stripped(assistant(second, first))) == assistant(
        second, first
    )


async def test_a_vendor_that_issued_no_field_gets_the_same_bytes_and_so_does_the_client():
    rig, frames = Rig(), stream(piece(0, id=A, name="weather", arguments="{}"))
    assert (await rig.post(chat(user(), stream=True), frames)).content == b"".join(frames)
    body = json.dumps(chat(user(), assistant(call(A)), result()), indent=3).encode()
    await rig.post(body)
    assert rig.sent == [body]


async def test_an_intact_echo_leaves_byte_for_byte():
    rig, issued = Rig(), assistant(call(extra_content=google(1)), reasoning_content="hm")
    await rig.post(chat(user()), completion(issued))
    body = json.dumps(chat(user(), issued, result()), indent=1).encode()
    await rig.post(body)
    assert (rig.sent, rig.counts) == ([body], {"intact": 1})


async def test_only_a_2xx_reply_is_recorded():
    assert await restored((500, completion(assistant(call(extra_content=google(1))))), assistant(call())) == assistant(
        call()
    )


@pytest.mark.parametrize(
    "spell",
    [
        lambda text: text.encode(),
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: (
            text.replace('"messages"', r'"m\u0065ssages"').replace('"tool_calls"', r'"tool\u005fcalls"').encode()
        ),
        lambda text: text.replace("},\n", "} ,\n", 1).encode(),
        lambda text: text.replace("{", '{"messages": [], ', 1).encode(),
    ],
)
async def test_valid_json_in_any_spelling_is_repaired_and_keeps_its_values_as_spelled(spell):
    rig, odd = Rig(), [b"1.10", b"1e400", b"123456789012345678901234567890", rb"cut \ud83d here \\ud83d \u00fc"]
    await rig.post(chat(user()), completion(assistant(call(extra_content=google(1)))))
    request = chat(user(), assistant(call(), weight="@0"), result("@3"), seed="@2", temperature="@1")
    body = spell(json.dumps(request, indent=2)).replace(b"@3", odd[3])
    for at in range(3):
        body = body.replace(b'"@%d"' % at, odd[at])
    await rig.post(body)
    expected = json.loads(body)
    expected["messages"][1]["tool_calls"][0]["extra_content"] = google(1)
    assert json.loads(rig.sent[0]) == expected
    assert all(spelled in rig.sent[0] for spelled in odd)


async def test_a_copy_of_the_history_elsewhere_in_the_body_is_left_alone():
    rig, messages = Rig(), [user(), assistant(call()), result()]
    await rig.post(chat(user()), completion(assistant(call(extra_content=google(1)))))
    sent = await rig.upstream({"metadata": {"messages": messages}, **chat(*messages), "after": messages})
    assert sent["messages"][1] == assistant(call(extra_content=google(1)))
    assert sent["metadata"]["messages"] == sent["after"] == messages


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"not json",
        b"\xff\xfe",
        b"[1]",
        b'{"messages": 3}',
        b'{"messages": [1, null, "x", {"role": ["assistant"]}]}',
        b'{"messages": [{"role": "assistant", "tool_calls": [null, {"function": 3}, {"id": 5}]}]}',
        b'{"messages": [{"role": "assistant", "tool_calls": "x", "content": 7}]}',
        pytest.param(b'{"messages": [' + b"[" * 100_000 + b"]" * 100_000 + b"]}", id="deep"),
    ],
)
async def test_a_body_that_we_cannot_read_reaches_the_app_and_the_vendor_unchanged(body):
    rig = Rig()
    assert (await rig.post(body)).status_code == 200
    assert rig.proxy.received == rig.sent == [body]


async def test_a_malformed_turn_does_not_stop_the_repair_of_the_others():
    rig, broken = Rig(), {"role": "assistant", "tool_calls": [{"id": "x"}]}
    await rig.post(chat(user(), broken), completion(assistant(call(extra_content=google(1)))))
    sent = await rig.upstream(chat(user(), broken, assistant(call()), result()))
    assert sent["messages"][1:3] == [broken, assistant(call(extra_content=google(1)))]


async def test_when_calls_are_dropped_or_split_the_first_one_left_gets_the_reasoning():
    rig, calls = Rig(), [call(long_id(n), f"tool{n}") for n in range(3)]
    await rig.post(chat(user()), completion(assistant(*calls, reasoning_content="Hm.")))
    sent = await rig.upstream(chat(user(), assistant(calls[1]), result(), assistant(calls[2]), result()))
    assert [message.get("reasoning_content") for message in sent["messages"]] == [None, "Hm.", None, None, None]


async def test_a_name_that_streams_in_pieces_is_one_call():
    frames = stream(
        piece(0, id=A, name="wea", extra_content=google(1)), piece(0, name="ther"), piece(0, arguments="{}")
    )
    assert (await Rig().post(chat(user(), stream=True), frames)).content == b"".join(frames)
    assert await restored(frames, assistant(call(A))) == assistant(call(A, extra_content=google(1)))


async def test_a_buffered_choice_with_an_empty_delta_beside_its_message_is_recorded():
    issued = assistant(call(extra_content=google(1)))
    assert await restored({"choices": [{"message": issued, "delta": {}}]}, assistant(call())) == issued


async def as_the_proxy_gets_it(request, reply):
    seen = []
    await Rig(on_reply=lambda body: seen.append(body) or body).post(request, reply)
    return events_of(seen[0]) or [json.loads(seen[0])]


@pytest.mark.parametrize(
    ("given", "mended"), [((None, None), [0, 0, 1, 1]), ((0, 0), [0, 0, 1, 1]), ((1, 2), [1, 1, 2, 2])]
)
async def test_the_proxy_gets_indices_that_tell_calls_apart(given, mended):
    frames = [
        each
        for index, call_id in zip(given, (A, B), strict=True)
        for each in (piece(index, id=call_id, name="weather", arguments="{"), piece(index, arguments="}"))
    ]
    events = await as_the_proxy_gets_it(chat(user(), stream=True), stream(*frames))
    assert [event["choices"][0]["delta"]["tool_calls"][0]["index"] for event in events[:-1]] == mended


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("choice", "arguments", "finish"),
    [
        (None, "{}", "tool_calls"),
        ("auto", "", "tool_calls"),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}, "{}", "tool_calls"),
        (None, '{"cut": ', "stop"),
        ("required", "{}", "stop"),
        ({"type": "function", "function": {"name": "weather"}}, "{}", "stop"),
    ],
)
async def test_stop_after_whole_calls_that_were_not_forced_becomes_tool_calls(choice, arguments, finish, streamed):
    made = call(arguments=arguments, index=0)
    reply = (
        sse(delta(tool_calls=[made]), delta("stop"))
        if streamed
        else {"choices": [{"message": assistant(made), "finish_reason": "stop"}]}
    )
    assert (await as_the_proxy_gets_it(chat(user(), tool_choice=choice), reply))[-1]["choices"][0][
        "finish_reason"
    ] == finish
