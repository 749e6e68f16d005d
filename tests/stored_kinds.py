"""One scenario for each kind of record: `write` leaves it in a store, and `check` needs it from there.

`python -m tests.stored_kinds > FILE` dumps a database with all of them, to pin a new format.
"""

import json
import sqlite3
import tempfile
from contextlib import closing

import anyio
import httpx

from asgi_toolcall_passthrough import Tool

from .blocks import candidate, contents, reasoning, responses
from .support import (
    CHAT,
    GEMINI,
    RESPONSES,
    Rig,
    assistant,
    body_of,
    call,
    chat,
    completion,
    error,
    google,
    http_for,
    long_id,
    result,
    sig,
    stripped,
    stripped_reply,
    user,
    wrap,
)

SKIP = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class Issued:
    def __init__(self, call_id):
        self.ask, self.turn = user(f"Issued {call_id}"), assistant(call(call_id, extra_content=google(call_id)))

    async def write(self, store):
        await Rig(store=store).post(chat(self.ask), completion(self.turn))

    async def check(self, store):
        request = chat(self.ask, self.turn, result())
        assert await Rig(store=store).upstream(stripped(request)) == request


class Shown:
    """The app answers by itself, so no tap sees a call."""

    def __init__(self, call_id):
        self.ask, self.turn = user(f"Shown {call_id}"), assistant(call(call_id), reasoning_content=f"On {call_id}.")

    async def post(self, store, request):
        got = []

        async def app(scope, receive, send):
            got.append(json.loads(await body_of(receive)))
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": httpx.Response(200, json=completion(self.turn)).content})

        await http_for(wrap(app, store=store)).post(CHAT, json=request)
        return got[-1]

    async def write(self, store):
        await self.post(store, chat(self.ask))

    async def check(self, store):
        request = chat(self.ask, self.turn, result())
        assert await self.post(store, stripped(request)) == request


class Added:
    ask, turn = user("Added"), assistant(call(long_id("added"), extra_content=google("added")))

    async def write(self, store):
        await Rig(store=store, on_reply=stripped_reply).post(chat(self.ask), completion(self.turn))

    async def check(self, store):
        rig, request = Rig(store=store), chat(self.ask, self.turn, result())
        assert await rig.upstream(request) == request
        assert json.loads(rig.proxy.received[-1]) == stripped(request)


class Remedy:
    def __init__(self, call_id):
        self.request = chat(user(f"Remedy {call_id}"), assistant(call(call_id)), result())

    async def write(self, store):
        await Rig(store=store).post(self.request, error("Function call is missing a thought_signature"), {})

    async def check(self, store):
        rig = Rig(store=store)
        assert (await rig.upstream(self.request))["messages"][1]["tool_calls"][0]["extra_content"] == SKIP
        assert len(rig.sent) == 1


def gateway(store):
    return Rig(store=store, tools=[Tool("stock", "", {"type": "object"}, lambda: "three left")])


class Rounds:
    ask, answer, tools = user("Rounds"), assistant(content="Three."), [{"function": {"name": "stock"}}]

    async def write(self, store):
        replies = completion(assistant(call(long_id("rounds"), "stock", "{}"))), completion(self.answer)
        await gateway(store).post(chat(self.ask, tools=self.tools), *replies)

    async def check(self, store):
        request = chat(self.ask, self.answer, user("Sure?"), tools=self.tools)
        sent = await gateway(store).upstream(request, completion(self.answer))
        assert [each["content"] for each in sent["messages"]] == ["Rounds", None, "three left", "Three.", "Sure?"]


class ContinuedRounds:
    """The client names a reply, and our result for it is still to be sent."""

    request = {"model": "m", "tools": [{"type": "function", "name": "stock"}]}  # noqa: RUF012

    async def write(self, store):
        calls = [
            {"type": "function_call", "call_id": long_id(name), "name": name, "arguments": "{}"}
            for name in ("stock", "theirs")
        ]
        await gateway(store).post(self.request | {"input": "Go."}, {"id": "resp_1", "output": calls}, path=RESPONSES)

    async def check(self, store):
        theirs = {"type": "function_call_output", "call_id": long_id("theirs"), "output": "ok"}
        request = self.request | {"previous_response_id": "resp_1", "input": [theirs]}
        sent = await gateway(store).upstream(request, {"id": "resp_2", "output": []}, path=RESPONSES)
        assert [each["output"] for each in sent["input"]] == ["three left", "ok"]


SCENARIOS = {
    **{
        f"{kind.__name__} {name}": kind(call_id)
        for number, kind in enumerate((Issued, Shown, Remedy))
        for name, call_id in [("long", long_id(kind.__name__)), ("short", f"call_72318{number}"), ("counted", "call_0")]
    },
    **{kind.__name__: kind() for kind in (Added, Rounds, ContinuedRounds)},
}


class Reread:
    """A turn that format 1 read in another way than we do now."""

    def __init__(self, path, first, reply, following):
        self.path, self.first, self.reply, self.following = path, first, reply, following

    async def write(self, store):
        await Rig(store=store).post(self.first, self.reply, path=self.path)

    async def check(self, store):
        assert await Rig(store=store).upstream(stripped(self.following), path=self.path) == self.following


def reread_chat(ask, turn, model="deepseek-v4"):
    return Reread(CHAT, chat(user(ask), model=model), completion(turn), chat(user(ask), turn, user(), model=model))


_PATCH = [reasoning("patch"), {"type": "apply_patch_call", "call_id": long_id("patch"), "operation": {"path": "a"}}]
_IMAGES = [
    {"inlineData": {"mimeType": "image/png", "data": sig("draft")}, "thought": True},
    {"inlineData": {"mimeType": "image/png", "data": sig("final")}, "thoughtSignature": sig("image")},
]
REREAD = {
    "a dash": reread_chat("Dash", assistant(content="Sunny\u2014for now.", reasoning_content="Hm.")),
    "a legacy call": reread_chat("Old", assistant(reasoning_content="Hm.") | {"function_call": call()["function"]}),
    "a prefixed model": reread_chat("Prefix", assistant(content="Hi.", reasoning_content="Hm."), "us.deepseek.v3"),
    "a patch call": Reread(RESPONSES, responses(), {"output": _PATCH}, responses(*_PATCH)),
    "a draft image": Reread(GEMINI, contents(), candidate(*_IMAGES), contents(_IMAGES)),
}


async def dump(scenarios):
    with tempfile.TemporaryDirectory() as folder:
        for scenario in scenarios.values():
            await scenario.write(f"sqlite:///{folder}/records.db?max_age=3e10")
        with closing(sqlite3.connect(f"{folder}/records.db")) as database:
            print(*database.iterdump(), sep="\n")


if __name__ == "__main__":
    anyio.run(dump, SCENARIOS | REREAD)
