"""Seeded properties of streams and splices."""

import json
import random

import httpx
import pytest

from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Verdict

from .support import (
    Forwarder,
    Rig,
    assistant,
    call,
    chat,
    chunked,
    completion,
    delta,
    google,
    http_for,
    long_id,
    result,
    stream,
    stripped,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio


def cut(rng, data):
    chunks, at = [], 0
    while at < len(data):
        size = rng.choice((1, 1, 2, 3, 17, 200, 5000))
        chunks.append(data[at : at + size])
        at += size
    return chunks


def respell_stream(rng, body):
    if not body.startswith((b"data:", b"event:")):
        return rng.choice((b"", b"\n ")) + body
    body = body.replace(b"data: ", rng.choice((b"data: ", b"data:", b": a comment\nid: 1\ndata: ")))
    body = body.replace(b'", "', rng.choice((b'", "', b'","', b'",\ndata: "')), 3)
    return body.replace(b"\n", rng.choice((b"\n", b"\r\n", b"\r")))


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize(
    ("api", "field"), [("chat", "reasoning_details"), ("chat", "reasoning_content"), ("messages", "thinking"), ("gemini", "thoughtSignature"), ("responses", "encrypted_content")]
)  # fmt: skip
async def test_any_spelling_and_chunking_of_a_reply_gives_the_same_bytes_and_records(api, field, seed):
    rng, vendor, replies = random.Random(seed), FakeVendor(field, steps=2, parallel=2), []

    async def chunking(request):
        response = await http_for(vendor).post(request.url.raw_path.decode(), content=request.content)
        replies.append((response.content, respell_stream(rng, response.content)))
        return httpx.Response(
            response.status_code,
            headers={"content-type": response.headers["content-type"]},
            content=chunked(cut(rng, replies[-1][1])),
        )

    async def checked(request):
        """The test's client reads only plain streams, so it gets the plain one once the bytes are checked."""
        response = await http_for(app).post(request.url.raw_path.decode(), content=request.content)
        assert response.content == replies[-1][1]
        return httpx.Response(response.status_code, content=replies[-1][0])

    app = wrap(Forwarder(httpx.MockTransport(chunking)), recover=False)
    conversation = Conversation(
        httpx.AsyncClient(transport=httpx.MockTransport(checked), base_url="http://x"), api, stream=seed % 3 > 0
    )
    assert await conversation.run()
    conversation.ask("And tomorrow?")
    assert await conversation.step()
    assert vendor.verdicts == [Verdict.KEPT] * 3


@pytest.mark.parametrize("seed", range(20))
async def test_any_chunking_gives_a_client_the_same_repaired_stream(seed):
    rng, outputs = random.Random(seed), set()
    calls = [call(long_id(n), arguments=f'{{"n":"é\u2028{n}"}}') for n in range(3)]
    body = respell_stream(rng, b"".join(stream(delta(content="é"), *(delta(tool_calls=[each]) for each in calls))))
    for chunks in ([body], cut(rng, body), [bytes([byte]) for byte in body]):
        content = (await Rig().post(chat(user(), stream=True), chunks)).content
        frames = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n\n")
        data = [
            b"".join(line[5:] for line in frame.split(b"\n") if line.startswith(b"data:")).strip() for frame in frames
        ]
        outputs.add(json.dumps([json.loads(each) for each in data if each.startswith(b"{")]))
    assert outputs == {
        json.dumps(
            [
                delta(content="é"),
                *(delta(tool_calls=[c | {"index": n}]) for n, c in enumerate(calls)),
                delta("tool_calls"),
            ]
        )
    }


def spell(rng, value):
    """JSON with random white space, key order and escapes."""

    def gap():
        return rng.choice(("", "", " ", "\n\t", "\r\n"))

    if isinstance(value, dict):
        members = [
            f"{gap()}{spell(rng, key)}{gap()}:{gap()}{spell(rng, value[key])}{gap()}"
            for key in rng.sample(list(value), len(value))
        ]
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(gap() + spell(rng, each) + gap() for each in value) + "]"
    if isinstance(value, str) and value.isascii() and rng.random() < 0.15:
        return '"' + "".join(f"\\u{ord(character):04x}" for character in value) + '"'
    return json.dumps(value, ensure_ascii=rng.random() < 0.5 or "\ud83d" in str(value))


def misleading_text(rng, history):
    pieces = [
        json.dumps(history[-2:])[:300],
        long_id(0),
        '"messages":[',
        '"user"',
        "}]}",
        "\\",
        "é\U0001f600",
        "\ud83d ",
        "\\ud83d",
        "x" * 300,
    ]
    return "".join(rng.choices(pieces, k=3))


@pytest.mark.parametrize("seed", range(40))
async def test_a_splice_equals_the_same_edit_on_parsed_json_and_no_edit_changes_no_byte(seed):
    rng, rig = random.Random(seed), Rig()
    history = [user(misleading_text(rng, []))]
    echoes, spelled = history.copy(), [spell(rng, history[0])]
    for step in range(8):
        if rng.random() < 0.2:  # most requests repeat the last one's bytes, and some do not
            spelled = [spell(rng, message) for message in echoes]
        system = [{"role": "system", "content": misleading_text(rng, history)}] * rng.randrange(2)
        others = {"model": "m", "user": rng.choice([None, {"messages": stripped(history)}])}
        text = spell(rng, others | {"messages": ["@"]}).replace('"\\u0040"', '"@"')
        body = text.replace('"@"', ",".join([*(spell(rng, each) for each in system), *spelled])).encode()
        fields = {"extra_content": google(step)} if seed % 4 and rng.random() < 0.7 else {}
        call_id = rng.choice([f"call_{step}" if fields else long_id(step), long_id(step)])
        turn = assistant(call(call_id, **fields), content=misleading_text(rng, history))
        shown = await rig.shown(body, [json.dumps(completion(turn)).encode()])
        assert json.loads(rig.sent[-1]) == others | {"messages": system + history}
        assert history != stripped(history) or rig.sent == [body]
        shown_id = shown["tool_calls"][0]["id"]
        text = misleading_text(rng, history) + shown_id
        history += [turn, result(text, call_id)]
        echoes += [stripped(shown), result(text, shown_id)]
        spelled += [spell(rng, message) for message in echoes[-2:]]
