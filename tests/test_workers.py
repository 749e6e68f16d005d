"""What a worker remembers changes its speed, and never the bytes that it sends."""

import json
import random

import pytest

from asgi_toolcall_passthrough import MemoryStore

from .support import Rig, assistant, call, chat, completion, error, google, long_id, result, stripped, user

pytestmark = pytest.mark.anyio
PADDING = " and so on" * 20  # a history must have some length before a worker keeps it


def respelled(request):
    return request


PROXIES = {"transparent": None, "respells": respelled, "drops": stripped}


def a_turn(rng, name):
    if rng.random() < 0.25:
        return assistant(content=rng.choice(["Done.", f"Answer {name}."]), reasoning_content=f"Thought {name}.")
    call_id = rng.choice([long_id(name), long_id(name), "call_0"])
    return assistant(call(call_id, arguments=json.dumps({"n": rng.randrange(2)}), extra_content=google(name)))


def edit(rng, history):
    move = rng.random()
    if move < 0.08:  # rewind
        del history[1 + 2 * rng.randrange(len(history) // 2 + 1) :]
    elif move < 0.16:  # slide a window
        del history[1:3]
    elif move < 0.22 and len(history) > 2:  # clear a result
        history[2] = history[2] | {"content": "[cleared]"}


@pytest.mark.parametrize("proxy", PROXIES)
@pytest.mark.parametrize("seed", range(8))
async def test_warm_cold_and_uncached_workers_send_the_same_bytes(seed, proxy):
    rng, store, restored = random.Random(seed), MemoryStore(), 0

    def worker(**options):
        return Rig(on_request=PROXIES[proxy], store=store, **options)

    warm, uncached = [worker(), worker()], worker(cache_bytes=1)
    histories = [[user(f"Task {number}{PADDING}")] for number in range(3)]
    for step in range(45):
        history, turn = rng.choice(histories), a_turn(rng, (seed, step))
        edit(rng, history)
        cold, chosen = worker(), rng.choice(warm)
        for other in (cold, uncached):
            await other.post(chat(*history), error("busy", 503))
        await chosen.post(chat(*history), completion(turn))
        assert chosen.sent == cold.sent == uncached.sent
        restored += chosen.counts["restored"]
        echo = turn if rng.random() < 0.2 else stripped(turn)
        history += [echo, result("ok" + PADDING) if "tool_calls" in turn else user("Go on" + PADDING)]
    assert restored > 30
