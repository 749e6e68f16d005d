"""A worker that knows a conversation reads only what the client has changed, and sends what a cold one would."""

import json
import random
import sys
import threading
from dataclasses import replace

import anyio
import pytest

from asgi_toolcall_passthrough.ledger import steps
from asgi_toolcall_passthrough.testing.vendor_apis import Spoken
from benchmarks.traffic import WIRES

from .support import (
    TAG,
    LaggingStore,
    Rig,
    assistant,
    call,
    chat,
    completion,
    error,
    google,
    long_id,
    result,
    sig,
    user,
)

pytestmark = pytest.mark.anyio
PADDING = " and so on" * 30


class Agent:
    """Keeps a history in one API as a list of steps, and drops every field."""

    def __init__(self, api, rng):
        self.wire, self.rng = WIRES[api], rng
        self.head, self.steps, self.signatures = [self.wire.ask(f"Task {rng.random()}{PADDING}")], [], []
        self.indent = None

    def body(self):
        entries = self.head + [entry for step in self.steps for entry in step]
        return json.dumps(json.loads(self.wire.request(entries)), indent=self.indent).encode()

    async def take_step(self, rig, call_id):
        name = self.rng.random()
        turn = Spoken(calls=[(call_id, "read", {"path": f"{name}"})], id=f"{name}")
        reply = self.wire.reply(replace(turn, state=self.wire.state(sig(name), "")))
        shown = await rig.post(self.body(), [reply], path=self.wire.path)
        call_id += "".join(TAG.findall(shown.text)[:1])
        echo = self.wire.api.whole(replace(turn, calls=[(call_id, *turn.calls[0][1:])]), "model-1")
        self.steps.append(self.wire.step(echo, call_id, f"{name}{PADDING}"))
        self.signatures.append(sig(name))

    def slide(self):
        del self.steps[0]

    def clear(self):
        step = next((step for step in self.steps if PADDING in json.dumps(step)), self.steps[0])
        step[-1] = json.loads(json.dumps(step[-1]).replace(PADDING, ""))

    def mark_the_end(self):
        for step in self.steps:
            step[-1].pop("cache_control", None)
        self.steps[-1][-1]["cache_control"] = {"type": "ephemeral"}

    def summarise(self):
        self.head = [self.wire.ask(f"Summary {self.rng.random()}")]

    def drop_the_task(self):
        self.head = []

    def add_a_message(self):
        self.rng.choice([self.head, *self.steps]).append(self.wire.ask("Go on."))

    def drop_a_result(self):
        step = self.rng.choice(self.steps)
        del step[max(1, len(step) - 1) :]

    def swap_steps(self):
        self.steps.insert(0, self.steps.pop(self.rng.randrange(len(self.steps))))

    def rewind(self):
        del self.steps[self.rng.randrange(len(self.steps)) :]

    def respell(self):
        self.indent = self.rng.choice([None, 1])


COMMON_EDITS = [Agent.slide, Agent.clear, Agent.mark_the_end, Agent.summarise]
ODD_EDITS = [
    Agent.drop_the_task,
    Agent.add_a_message,
    Agent.drop_a_result,
    Agent.swap_steps,
    Agent.rewind,
    Agent.respell,
]


@pytest.mark.parametrize("api", WIRES)
@pytest.mark.parametrize("seed", range(4))
async def test_after_any_edits_a_warm_worker_sends_what_a_cold_one_does(api, seed):
    rng, store, restored = random.Random(seed), LaggingStore(), 0
    on_request = (lambda request: request) if seed % 2 else None
    agent, warm = Agent(api, rng), Rig(on_request, store=store)
    for number in range(40):
        for edit in rng.sample(COMMON_EDITS + ODD_EDITS, rng.choice([0, 0, 1, 2])):
            if len(agent.steps) > 3:
                edit(agent)
        cold, store.held = Rig(on_request, store=store), []
        await cold.post(agent.body(), error("busy", 503), path=agent.wire.path)
        store.held = None
        await agent.take_step(warm, rng.choice([f"call_{number}", long_id((seed, number))]))
        assert warm.sent == cold.sent
        restored += warm.counts["restored"]
    assert restored > 40


@pytest.mark.parametrize("api", ["chat", "messages", "gemini", "responses", "converse", "interactions"])
@pytest.mark.parametrize("edit", COMMON_EDITS, ids=lambda edit: edit.__name__)
async def test_a_common_edit_costs_a_few_entries_however_long_the_history(api, edit, parsed):
    agent, rig = Agent(api, random.Random(0)), Rig(lambda request: request)
    for number in range(30):
        await agent.take_step(rig, f"call_{number}")
    for number in range(30, 35):
        edit(agent)
        parsed.clear()
        expected = agent.signatures[-len(agent.steps) :]
        await agent.take_step(rig, f"call_{number}")
        assert 0 < len(parsed) <= 12  # on both sides of the proxy
        assert all(each.encode() in rig.sent[-1] for each in expected) and not TAG.search(rig.sent[-1].decode())


async def test_two_conversations_with_the_very_same_steps_keep_their_own_values():
    """An upstream gateway makes its ids from the call."""
    rig = Rig()
    for name, indent in (("a", None), ("b", 1)):  # so that the last request looks like none of b's own
        shared = []
        for number in range(4):
            turn = assistant(call(long_id(number), extra_content=google((name, number))))
            await rig.post(json.dumps(chat(user(name), *shared), indent=indent).encode(), completion(turn))
            shared += [assistant(call(long_id(number))), result(f"{number}{PADDING}")]
    sent = (await rig.upstream(chat(user("b"), *shared)))["messages"][1::2]
    assert [each["tool_calls"][0]["extra_content"] for each in sent] == [google(("b", number)) for number in range(4)]


def long_history(count):
    return [user("a"), assistant(content="b")] * (count // 2)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("filler", [long_history(3000), [user("x" * 900_000)] * 6], ids=["many", "large"])
async def test_a_long_history_is_repaired_off_the_event_loop(filler, anyio_backend, monkeypatch):
    rig, turn, threads, usual = (
        Rig(),
        assistant(call("call_1", extra_content=google(1))),
        set(),
        sys.getswitchinterval(),
    )
    shown = await rig.shown(chat(user()), completion(turn))
    read_entry = steps.read_entry
    monkeypatch.setattr(steps, "read_entry", lambda *entry: threads.add(threading.get_ident()) or read_entry(*entry))
    with anyio.fail_after(60):
        sent = await rig.upstream(chat(*filler, assistant(call(shown["tool_calls"][0]["id"])), *filler))
    assert sent["messages"] == [*filler, turn, *filler]
    assert threads and threading.get_ident() not in threads
    assert sys.getswitchinterval() == usual


async def test_a_large_body_whose_messages_hold_lookalikes_is_read_as_a_small_one_is():
    rig, turn = Rig(), assistant(call(extra_content=google(1)))
    await rig.post(chat(user()), completion(turn))
    nested = {"role": "user", "content": [{"role": "part", "text": "x" * 50_000}] * 30}
    request = {"metadata": {"messages": [user("y" * 600_000)] * 3}} | chat(nested, nested, assistant(call()), nested)
    for body in (request, chat(*request["messages"])):
        assert (await rig.upstream(body))["messages"] == [nested, nested, turn, nested]


async def test_past_the_limit_on_messages_a_request_passes_on_unread_and_is_reported_once():
    rig = Rig()
    await rig.post(chat(user()), completion(assistant(call(extra_content=google(1)))))
    for count, expected in ((20_000, "restored"), (20_002, "skipped")):
        body = json.dumps(chat(*long_history(count - 2), assistant(call()), result())).encode()
        assert (await rig.post(body)).status_code == 200
        assert rig.counts[expected] == 1
    assert rig.sent == [body] and "20,000 messages" in rig.events[0].detail


@pytest.fixture
def parsed(monkeypatch):
    entries, read_entry = [], steps.read_entry
    monkeypatch.setattr(steps, "read_entry", lambda dialect, raw: entries.append(raw) or read_entry(dialect, raw))
    return entries


async def take_step(rig, history, name, says=None, ending=""):
    turn = assistant(call(long_id(name), extra_content=google(name)), content=says)
    await rig.post(chat(*history), completion(turn))
    history += [assistant(call(long_id(name)), content=says), result(f"{name}{PADDING}{ending}")]


async def test_text_turns_between_the_calls_do_not_make_a_window_cost_more(parsed):
    rig, history = Rig(), [user()]
    for number in range(60):
        if number > 50:
            del history[1:3]
        parsed.clear()
        if number % 5:
            await take_step(rig, history, number)
        else:
            await rig.post(chat(*history), completion(assistant(content=f"{number}", reasoning_content="Think.")))
            history += [assistant(content=f"{number}"), user(PADDING)]
        assert len(parsed) < 25


async def test_lookalike_conversations_and_side_calls_do_not_take_each_others_place(parsed):
    rig, histories = Rig(), [[user("a")], [user("b")]]
    for number in range(30):
        for name, history in zip("ab", histories, strict=True):
            parsed.clear()
            await take_step(rig, history, (name, number), says=PADDING, ending=PADDING)
            assert len(parsed) < 10 or number < 15
            await rig.post(chat(user("Sum this up."), *history[1:][-6:]))


async def test_a_result_that_comes_after_a_text_turn_still_gets_its_calls_own_id():
    rig, issued = Rig(tag_ids=False), [f"functions.weather:{number}" for number in range(2)]
    await rig.post(chat(user()), completion(assistant(*(call(each, arguments=f'{{"n":"{each}"}}') for each in issued))))
    calls = [call(f"functions_weather_{number}", arguments=f'{{"n":"{each}"}}') for number, each in enumerate(issued)]
    answers = [result(call_id=each["id"]) for each in calls]
    sent = await rig.upstream(chat(user(), assistant(*calls), answers[0], assistant(content="Wait."), answers[1]))
    assert [each["tool_call_id"] for each in sent["messages"][2::2]] == issued
