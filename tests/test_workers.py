"""What a worker remembers changes its speed, and never the bytes that it sends."""

import json
import random

import anyio
import pytest

from asgi_toolcall_passthrough import MemoryStore, middleware
from asgi_toolcall_passthrough.ledger.plan import Planner

from .support import (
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
    stripped,
    system,
    user,
)

pytestmark = pytest.mark.anyio
PADDING = " and so on" * 20  # a history must have some length before a worker keeps it


def without_ids(request):
    for message in request["messages"]:
        for each in message.get("tool_calls", ()):
            each["id"] = ""
    return request


PROXIES = {"transparent": None, "respells": lambda request: request, "drops": stripped, "sends no ids": without_ids}


def a_turn(rng, name):
    if rng.random() < 0.25:
        return assistant(content=rng.choice(["Done.", f"Answer {name}."]), reasoning_content=f"Thought {name}.")
    fields = {"extra_content": google(name)} if rng.random() < 0.9 else {}
    return assistant(
        call(rng.choice([long_id(name), "call_0"]), arguments=json.dumps({"n": rng.randrange(2)}), **fields)
    )


def an_echo(rng, shown, name):
    echo = shown if rng.random() < 0.15 else stripped(shown)
    for each in echo.get("tool_calls", ()):
        each["id"] = rng.choice([each["id"], each["id"], "call_0", long_id(("invented", name))])
    return echo


def edit(rng, history):
    move = rng.random()
    if move < 0.08:  # rewind
        del history[2 + 2 * rng.randrange(len(history) // 2) :]
    elif move < 0.14:  # slide a window
        del history[2:4]
    elif move < 0.2 and len(history) > 3:  # clear a result
        history[3] = history[3] | {"content": "[cleared]"}
    elif move < 0.3:
        history[0] = system(rng.choice(["It is 10:01.", "It is 10:02.", "Be brief."]))
    elif move < 0.34 and len(history) > 5:  # drop a step in the middle
        at = 2 * rng.randrange(1, len(history) // 2)
        del history[at : at + 2]
    elif move < 0.38:  # put a summary in the task's place
        history[1] = user(f"Summary {rng.random()}{PADDING}")


@pytest.mark.parametrize("proxy", PROXIES)
@pytest.mark.parametrize("seed", range(12))
async def test_warm_cold_and_unaided_workers_send_the_same_bytes(seed, proxy, monkeypatch):
    rng, store, restored = random.Random(seed), LaggingStore(), 0

    def worker(**options):
        return Rig(on_request=PROXIES[proxy], store=store, **options)

    warm = [worker(), worker()]
    with monkeypatch.context() as patch:
        patch.setattr(middleware, "IncrementalPlanner", lambda repository: Planner())
        unaided = worker(cache_bytes=1)
    histories = [[system("Be brief."), user(f"Task {number // 2}{PADDING}")] for number in range(4)]
    for step in range(60):
        history, turn = rng.choice(histories), a_turn(rng, (seed, step))
        edit(rng, history)
        cold, chosen = worker(), rng.choice(warm)
        store.held = []  # so that all three find the store in the same state
        for other in (cold, unaided):
            await other.post(chat(*history), error("busy", 503))
        store.held = None
        shown = await chosen.shown(chat(*history), completion(turn))
        assert chosen.sent == cold.sent == unaided.sent
        restored += chosen.counts["restored"]
        history += [an_echo(rng, shown, (seed, step)), result(PADDING) if "tool_calls" in turn else user(PADDING)]
    assert restored > 30


@pytest.mark.parametrize("call_id", [long_id(1), "call_0"])
@pytest.mark.parametrize("refuses", [False, True], ids=["a miss", "a placeholder"])
async def test_what_a_worker_remembers_hides_no_record_that_has_come_since(refuses, call_id):
    def vendor(request):
        is_signed = "extra_content" in request["messages"][1]["tool_calls"][0]
        return error("Function call is missing a thought_signature") if refuses and not is_signed else {}

    store, turn = LaggingStore(), assistant(call(call_id, extra_content=google(1)))
    store.held, reader = [], Rig(store=store)
    await Rig(store=store).post(chat(user(PADDING)), completion(turn))
    history = [user(PADDING), stripped(turn), result(PADDING)]
    for number in range(4):
        if number == 3:
            store.catch_up()
        assert ((await reader.upstream(chat(*history), vendor))["messages"][1] == turn) == (number == 3)
        history += [assistant(content=f"Step {number}."), user(PADDING)]


async def test_a_signature_that_the_client_starts_to_echo_is_carried_by_a_warm_worker():
    rig = Rig(on_request=stripped)
    late = [assistant(call("call_1", arguments="{}", extra_content=google(2))), result(PADDING)]
    request = chat(user(PADDING), assistant(call("call_0", extra_content=google(1))), result(PADDING), *late)
    await rig.post(chat(*stripped(request["messages"][:3]), *late))
    assert await rig.upstream(request) == request


async def test_a_turn_that_was_missed_while_the_store_failed_is_looked_up_again():
    class Failing(MemoryStore):
        is_down = False

        def read_nowait(self, keys):
            if self.is_down:
                raise OSError
            return self.read(keys)

    store, turn = Failing(), assistant(call(extra_content=google(1)))
    await Rig(store=store).post(chat(user(PADDING)), completion(turn))
    rig, history = Rig(store=store), [user(PADDING), stripped(turn), result(PADDING)]
    for store.is_down in (True, False):
        sent = await rig.upstream(chat(*history, model="gemini-under-another-name"))
        history += [assistant(content="So."), user(PADDING)]
        await anyio.sleep(1.1 * store.is_down)
    assert sent["messages"][1] == turn
