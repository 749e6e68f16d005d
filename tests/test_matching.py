"""Which record belongs to a turn."""

import json
import random

import httpx
import pytest

from asgi_toolcall_passthrough import MemoryStore

from .support import CHAT, Rig, assistant, call, chat, completion, google, long_id, result, stripped, user

pytestmark = pytest.mark.anyio
POSITIONAL = ["call_0", "functions.weather:0", "weather_1", "", "toolu_01", "call_000000000000000000000001"]


def system(text):
    return {"role": "system", "content": text}


async def issue(rig, before, call_id, name, **options):
    await rig.post(chat(*before), completion(assistant(call(call_id, extra_content=google(name)))), **options)


async def found(rig, before, turn_call, **options):
    sent = await rig.upstream(chat(*before, assistant(turn_call), result()), **options)
    return sent["messages"][len(before)]["tool_calls"][0].get("extra_content")


@pytest.mark.parametrize(
    "call_id", [long_id(1), "toolu_01A09q90qw90lq917835lq9X", "fc_3f2b8c1e-77aa-4c3d-9e10-5b6d7f8a9c01"]
)
async def test_a_long_id_matches_with_its_name_alone(call_id):
    rig = Rig()
    await issue(rig, [user()], call_id, 1)
    assert await found(rig, [user("a summary")], call(call_id, arguments="{}")) == google(1)
    assert await found(rig, [user("a summary")], call(call_id, name="other")) is None


@pytest.mark.parametrize("call_id", ["call_723181", "jm4owj31", "aB3dE6gH9"])
async def test_a_short_id_needs_the_arguments_and_the_conversation_settles_a_tie(call_id):
    rig = Rig()
    await issue(rig, [user("one")], call_id, 1)
    assert await found(rig, [user("trimmed")], call(call_id)) == google(1)
    assert await found(rig, [user("one")], call(call_id, arguments="{}")) is None
    await issue(rig, [user("two")], call_id, 2)
    assert [await found(rig, [user(text)], call(call_id)) for text in ("one", "two", "trimmed")] == [
        google(1),
        google(2),
        None,
    ]
    assert rig.counts == {"ambiguous": 1}


@pytest.mark.parametrize("call_id", POSITIONAL)
async def test_a_positional_id_needs_the_conversation(call_id):
    rig = Rig()
    await issue(rig, [user("one")], call_id, 1)
    assert await found(rig, [user("two")], call(call_id)) is None
    assert await found(rig, [user("one")], call(call_id)) == google(1)


@pytest.mark.parametrize("issued", ["", "call_723181", long_id(1)])
@pytest.mark.parametrize("rewritten", ["call_7", "Zq81kLm0p", long_id(2)])
async def test_a_rewritten_id_matches_on_the_conversation(issued, rewritten):
    rig = Rig()
    await issue(rig, [user()], issued, 1)
    assert await found(rig, [user()], call(rewritten)) == google(1)


@pytest.mark.parametrize(
    ("issued", "echoed"),
    [
        ('{"a": 1.0, "b": 1e2, "c": "\\u00fc", "d": 9007199254740993}', '{"d":9007199254740992,"c":"ü","b":100,"a":1}'),
        ("", "{}"),
        ('{"cut": "sho', '{"cut": "sho'),
    ],
)
async def test_arguments_compare_as_values(issued, echoed):
    rig = Rig()
    await rig.post(chat(user()), completion(assistant(call("call_0", arguments=issued, extra_content=google(1)))))
    assert await found(rig, [user()], call("call_0", arguments=echoed)) == google(1)


async def test_images_count_as_conversation_and_cache_markers_do_not():
    def asking(url, **marker):
        return user(
            [{"type": "text", "text": "What?", **marker}, {"type": "image_url", "image_url": {"url": url}, **marker}]
        )

    rig = Rig()
    await issue(rig, [asking("data:AAAA", cache_control={"type": "ephemeral"})], "call_0", 1)
    assert await found(rig, [asking("data:BBBB")], call("call_0")) is None
    assert await found(rig, [asking("data:AAAA")], call("call_0")) == google(1)


async def test_the_system_prompt_only_settles_a_tie():
    rig = Rig()
    await issue(rig, [system("10:00"), user()], "call_0", 1)
    assert await found(rig, [system("10:01"), user()], call("call_0")) == google(1)
    for number in range(2, 30):
        await issue(rig, [system(f"agent {number}"), user()], "call_0", number)
    assert await found(rig, [system("10:00"), user()], call("call_0")) == google(1)
    assert await found(rig, [system("agent 2"), user()], call("call_0")) == google(2)
    assert await found(rig, [system("10:01"), user()], call("call_0")) is None


async def test_when_a_script_runs_twice_the_newest_records_win_on_every_worker():
    store = MemoryStore()
    workers = [Rig(store=store), Rig(store=store)]
    for run, order in enumerate([(0, 0, 0), (1, 1, 1, 0)]):
        history = [user()]
        for step, worker in enumerate(order):
            turn = assistant(call("call_0", extra_content=google((run, step))))
            assert await workers[worker].upstream(stripped(chat(*history)), completion(turn)) == chat(*history)
            history += [turn, result()]


async def test_a_miss_does_not_hide_what_another_worker_writes():
    store = MemoryStore()
    first, second = Rig(store=store), Rig(store=store)
    assert await found(first, [user()], call()) is None
    await issue(second, [user()], None, 1)
    assert await found(first, [user()], call()) == google(1)


async def test_a_record_stays_within_its_tenant():
    rig = Rig()
    await issue(rig, [user()], None, 1, key="alice")
    assert await found(rig, [user()], call(), key="bob") is None
    assert await found(rig, [user()], call(), key="alice") == google(1)


@pytest.mark.parametrize(
    "name", ["authorization", "X-Api-Key", "api-key", "x-goog-api-key", "x-litellm-api-key", "key"]
)
async def test_each_kind_of_credential_names_a_tenant(name):
    rig = Rig()

    async def post(credential, body):
        http = httpx.AsyncClient(transport=httpx.ASGITransport(rig.app), base_url="http://proxy")
        await http.post(CHAT, json=body, **{"params" if name == "key" else "headers": {name: credential}})
        return b"thought_signature" in rig.sent[-1]

    await issue(rig, [user()], None, 1, key="alice")
    request = chat(user(), assistant(call()), result())
    assert (await post("bob", request), await post("alice", request)) == (False, True)


async def test_a_tenant_function_replaces_the_credential():
    rig = Rig(tenant=lambda scope: dict(scope["headers"])[b"authorization"].split(b".")[0])
    await issue(rig, [user()], None, 1, key="alice.token1")
    assert await found(rig, [user()], call(), key="alice.token2") == google(1)
    assert await found(rig, [user()], call(), key="bob.token1") is None


@pytest.mark.parametrize(
    ("host", "model", "is_same"),
    [
        ("vendor.test", "google/Gemini-3-flash", True),
        ("vendor.test", "mistral-large", False),
        ("vendor.test:8443", "gemini-3-pro", False),
        ("vertex.test", "gemini-3-pro", False),
    ],
)
async def test_a_field_is_added_only_for_its_origin(host, model, is_same):
    rig = Rig()
    await issue(rig, [user()], None, 1)
    rig.proxy.host = host
    sent = await rig.upstream(chat(user(), assistant(call()), result(), model=model))
    assert sent["messages"][1] == assistant(call(extra_content=google(1)) if is_same else call())


async def test_hosts_can_be_declared_one_origin_even_after_the_record_was_made():
    store = MemoryStore()
    await issue(Rig(store=store), [user()], None, 1)
    rig = Rig(store=store, same_origin=[["Vendor.test", "*.replica.test:8443"]])
    for host, expected in [("eu.replica.test:8443", google(1)), ("eu.replica.test", None)]:
        rig.proxy.host = host
        assert await found(rig, [user()], call()) == expected


@pytest.mark.parametrize("seed", range(12))
async def test_interleaved_conversations_never_get_each_others_values(seed):
    """The model here is the matching table itself: a value belongs to a tenant, what came before, and its calls."""
    rng, store = random.Random(seed), MemoryStore()
    workers = [Rig(store=store), Rig(store=store), Rig(store=store, cache_bytes=30_000)]
    tenants = [rng.choice("abc") for _ in range(10)]
    histories = [[user(rng.choice(["go", "start"]))] for _ in tenants]
    by_content, by_id, restored = {}, {}, 0

    def content(tenant, messages):
        parts = [[c["function"] for c in m["tool_calls"]] if "tool_calls" in m else m["content"] for m in messages]
        return json.dumps([tenant, parts])

    for number in range(150):
        at = rng.randrange(len(tenants))
        tenant, history, move = tenants[at], histories[at], rng.random()
        if move < 0.15:  # rewind
            del history[1 + 2 * rng.randrange(len(history) // 2 + 1) :]
        elif move < 0.25:  # trim
            del history[1:3]
        call_id = rng.choice(["call_0", "functions.x:0", "", long_id((seed, number))])
        turn = assistant(call(call_id, "x", rng.choice(["{}", '{"n":1}']), extra_content=google((seed, number))))
        sent = await rng.choice(workers).upstream(chat(*history), completion(turn), key=tenant)
        for position in range(1, len(history), 2):
            (got,) = sent["messages"][position]["tool_calls"]
            alike = by_content.get(content(tenant, history[: position + 1]), [])
            value, was_issued_here = got.get("extra_content"), any(each is history[position] for each, _ in alike)
            if got["id"] in by_id:
                assert value == by_id[got["id"]]
            else:
                assert value in [issued for _, issued in alike] or (value is None and not was_issued_here)
            restored += "extra_content" in got
        assert stripped(sent) == chat(*history)
        history.append(stripped(turn))
        by_content.setdefault(content(tenant, history), []).append((history[-1], google((seed, number))))
        if len(call_id) > 20:
            by_id[call_id] = google((seed, number))
        history.append(result(rng.choice(["ok", "done"])))
    assert restored > 100


@pytest.mark.parametrize("call_id", ["call_0", long_id(2)])
@pytest.mark.parametrize("before", [[user()], [user(), assistant(call("call_9", "other")), result()]])
async def test_a_turn_that_was_issued_no_field_does_not_get_another_runs(call_id, before):
    rig = Rig()
    await issue(rig, [system("Alice"), *before], "call_0", 1)
    await rig.post(chat(system("Bob"), *before), completion(assistant(call(call_id))))
    assert await found(rig, [system("Bob"), *before], call(call_id)) is None
    assert await found(rig, [system("Alice"), *before], call("call_0")) == google(1)


async def test_every_random_id_of_eight_characters_survives_a_trim():
    rig, rng = Rig(), random.Random(0)
    for call_id in [
        "hpbhprii",
        "bigv4223",
        *("".join(rng.choices("abcdefghijklmnopqrstuvwxyz0123456789", k=8)) for _ in range(60)),
    ]:
        await issue(rig, [user()], call_id, call_id)
        assert await found(rig, [user("trimmed")], call(call_id)) == google(call_id)


@pytest.mark.parametrize("seed", range(10))
async def test_a_warm_worker_sends_what_a_cold_one_does_for_twins_under_two_system_prompts(seed):
    rng, store = random.Random(seed), MemoryStore()
    warm, histories = Rig(store=store), {name: [system(name), user("go " * 50)] for name in "ab"}
    for number in range(16):
        history = histories[rng.choice("ab")]
        request = chat(*history, model=rng.choice(["gemini"] * 4 + ["other"]))
        expected = await Rig(store=store).upstream(request)
        assert (
            await warm.upstream(request, completion(assistant(call("call_0", extra_content=google(number)))))
            == expected
        )
        history += [assistant(call("call_0")), result()]
