"""Which record belongs to a turn."""

import json
import random

import httpx
import pytest

from asgi_toolcall_passthrough import MemoryStore

from .support import (
    CHAT,
    TAG,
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
    sse,
    stripped,
    system,
    user,
)

pytestmark = pytest.mark.anyio
POSITIONAL = ["call_0", "functions.weather:0", "weather_1", "", "toolu_01", "call_000000000000000000000001"]


async def issue(rig, before, call_id, name, **options):
    await rig.post(chat(*before), completion(assistant(call(call_id, extra_content=google(name)))), **options)


async def found(rig, before, turn_call, **options):
    sent = await rig.upstream(chat(*before, assistant(turn_call), result()), **options)
    return sent["messages"][len(before)]["tool_calls"][0].get("extra_content")


@pytest.mark.parametrize(
    "call_id", [long_id(1), "toolu_01A09q90qw90lq917835lq9X", "fc_3f2b8c1e-77aa-4c3d-9e10-5b6d7f8a9c01"]
)
async def test_a_long_id_is_enough_whatever_the_name_and_arguments_now_say(call_id):
    rig = Rig()
    await issue(rig, [user()], call_id, 1)
    assert await found(rig, [user("a summary")], call(call_id, "invalid", "{}")) == google(1)


@pytest.mark.parametrize("call_id", [*POSITIONAL, "call_723181", "jm4owj31", "aB3dE6gH9"])
async def test_a_weak_id_without_its_tag_needs_the_conversation(call_id):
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


@pytest.mark.parametrize(
    ("then", "now"),
    [
        ("It is 2027-01-02T09:14:59.120Z.", "It is 2027-01-03T00:00:01.5Z."),
        ("Today is Saturday, January 2nd, 2027.", "Today is Monday, February 1, 2027."),
        ("Date: Sat Jan 02 2027\nTime: 9:14 PM", "Date: Sun Jan 03 2027\nTime: 12:01 am"),
        ("Now: 02.01.2027 23:59", "Now: 03.01.2027 00:04"),
        ("As of 1/2/27, 9am", "As of 1/3/27, 10am"),
        ("今天是2027年1月2日 星期六", "今天是2027年1月3日 星期日"),
        ("2 January 2027 (Saturday)", "3 January 2027 (Sunday)"),
    ],
)
async def test_dates_and_times_in_the_system_prompt_do_not_count(then, now):
    rig = Rig()
    await issue(rig, [system(then), user(), system(then)], "call_0", 1)
    assert await found(rig, [system(now), user(), system(now)], call("call_0")) == google(1)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("The customer is Alice.", "The customer is Bob."),
        ("Customer number 47.", "Customer number 48."),
        ("Order 2027-01-02-4711.", "Order 2027-01-02-4712."),
        ("Phone 555-12-2020", "Phone 555-13-2020"),
        ("Host 10.0.0.1:8080", "Host 10.0.0.2:8080"),
        ("Balance 12.30 on 2027-01-02", "Balance 12.45 on 2027-01-02"),
    ],
)
async def test_all_else_in_the_system_prompt_counts(theirs, ours):
    rig = Rig()
    await issue(rig, [system(theirs), user()], "call_0", 1)
    assert await found(rig, [system(ours), user()], call("call_0")) is None


async def test_many_prompts_over_one_conversation_keep_their_own_values():
    rig = Rig()
    for number in range(30):
        await issue(rig, [system(f"agent {number}"), user()], "call_0", number)
    for number in (0, 17, 29):
        assert await found(rig, [system(f"agent {number}"), user()], call("call_0")) == google(number)


@pytest.mark.parametrize("calls", [(), (call("call_9", "other"),)])
async def test_what_the_assistant_said_earlier_is_part_of_the_conversation(calls):
    rig, forks = Rig(), [[user(), assistant(*calls, content=plan), user("Go.")] for plan in ("A queue.", "A lock.")]
    for number, fork in enumerate(forks):
        await issue(rig, fork, "call_0", number)
    assert [await found(rig, fork, call("call_0")) for fork in forks] == [google(0), google(1)]


async def after_an_anchor(rig):
    """A step with a long id, which has a record."""
    await issue(rig, [user()], long_id("anchor"), "anchor")
    return [assistant(call(long_id("anchor"))), result()]


@pytest.mark.parametrize(
    "echo", [call("call_7"), call("call_7", "WEATHER"), call(long_id("new"), arguments='{"city":"Paris","days":1}')]
)
async def test_a_turn_whose_id_was_replaced_is_known_by_its_anchor_after_the_head_is_gone(echo):
    rig = Rig()
    step = await after_an_anchor(rig)
    await issue(rig, [user(), *step], "call_0", 1)
    assert await found(rig, [user("a summary"), *step], echo) == google(1)


async def test_tidied_arguments_need_the_same_tool_and_messages_and_only_one_reply():
    rig, tidied = Rig(), call("call_7", arguments="{}")
    step = await after_an_anchor(rig)
    await issue(rig, [user(), *step], "call_0", 1)
    assert await found(rig, [user(), *step], call("call_7", "time", "{}")) is None
    assert await found(rig, [user(), step[0], result("rain")], tidied) is None
    assert await found(rig, [user(), *step], tidied) == google(1)
    await rig.post(chat(user(), *step), completion(assistant(call("call_0", arguments="[]", extra_content=google(2)))))
    assert await found(rig, [user(), *step], tidied) is None


async def test_the_same_reply_to_other_messages_after_one_anchor_is_told_apart_or_not_restored():
    rig = Rig()
    step = await after_an_anchor(rig)
    for name in ("one", "two"):
        await issue(rig, [user(), *step, user(name)], "call_0", name)
    got = [await found(rig, [user("a summary"), *step, user(text)], call("call_0")) for text in ("one", "two", "three")]
    assert (got, rig.counts["ambiguous"]) == ([google("one"), google("two"), None], 1)


async def test_a_fixed_id_in_a_prompts_example_needs_the_same_prompt_and_user_messages():
    rig, example = Rig(), [assistant(call(long_id("example"), "other")), result()]
    await issue(rig, [system("Alice"), user(), *example, user("Mine?")], "call_0", 1)
    assert await found(rig, [system("Bob"), user(), *example, user("Mine?")], call("call_0")) is None
    assert await found(rig, [system("Alice"), user(), *example, user("Hers?")], call("call_0")) is None
    cleared = [example[0], result("[cleared]")]
    assert await found(rig, [system("Alice"), user("a summary"), *cleared, user("Mine?")], call("call_0")) == google(1)


@pytest.mark.parametrize("url", ["memory", "sqlite"])
async def test_a_long_id_that_the_client_gave_finds_the_turn_later_on_a_cold_worker(url, tmp_path):
    store = MemoryStore() if url == "memory" else f"sqlite:///{tmp_path}/records.db"
    await issue(Rig(store=store), [user()], "call_0", 1)
    assert await found(Rig(store=store), [user("a summary")], call(long_id("own"))) is None
    assert await found(Rig(store=store), [user()], call(long_id("own"))) == google(1)
    assert await found(Rig(store=store), [user("a summary")], call(long_id("own"), arguments="{}")) == google(1)


async def test_a_long_id_that_the_client_gave_counts_for_more_than_the_place_where_its_turn_now_stands():
    rig = Rig()
    first = [assistant(call(long_id("first"))), result()]
    await issue(rig, [user()], "call_0", 1)
    await issue(rig, [user(), *first], "call_0", 2)
    for before in ([user(), *first], [user()]):
        assert await found(rig, before, call(long_id("second"))) == google(2)


async def test_an_id_that_the_client_makes_from_the_call_gives_no_conversation_anothers_value():
    rig, hashed = Rig(), call(long_id("weather in Paris"))
    for name in ("one", "two"):
        await issue(rig, [user(name)], "call_0", name)
        assert await found(rig, [user(name)], hashed) == google(name)
    assert [await found(rig, [user(text)], hashed) for text in ("one", "three")] == [google("one"), None]


async def test_the_clients_ids_count_when_the_proxy_sends_the_vendor_none():
    def without_ids(request):
        for message in request["messages"]:
            for each in message.get("tool_calls", ()):
                each["id"] = ""
        return request

    rig = Rig(on_request=without_ids)
    turns = [await rig.shown(chat(user()), completion(assistant(call("", extra_content=google(n))))) for n in range(2)]
    for number, turn in enumerate(turns):
        assert await found(rig, [user("a summary")], stripped(turn)["tool_calls"][0]) == google(number)


async def test_a_conversation_stays_on_the_twin_that_it_was_given():
    store = MemoryStore()
    await issue(Rig(store=store), [user()], "call_0", "first")
    history = [user(), assistant(call("call_0")), result()]
    await issue(Rig(store=store), history, long_id(1), "next")
    await issue(Rig(store=store), [user()], "call_0", "twin")
    sent = await Rig(store=store).upstream(chat(*history, assistant(call(long_id(1))), result()))
    assert sent["messages"][1] == assistant(call("call_0", extra_content=google("first")))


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
    ("host", "model", "in_the_same_conversation", "in_another"),
    [
        ("vendor.test", "google/Gemini-3-flash", True, True),
        ("vendor.test", "mistral-large", False, False),
        ("vendor.test:8443", "gemini-3-pro", True, False),
        ("vertex.test", "gemini-3-pro", True, False),
        ("vertex.test", "mistral-large", False, False),
    ],
)
async def test_a_field_goes_to_its_origin_and_with_its_own_conversation_to_its_family(
    host, model, in_the_same_conversation, in_another
):
    rig = Rig()
    await issue(rig, [user()], None, 1)
    rig.proxy.host = host
    for opening, is_given in [(user(), in_the_same_conversation), (user("<masked>"), in_another)]:
        sent = await rig.upstream(chat(opening, assistant(call()), result(), model=model))
        assert sent["messages"][1] == assistant(call(extra_content=google(1)) if is_given else call())


async def test_an_arn_is_of_no_family():
    rig, arn = Rig(), "arn:aws:bedrock:us-east-1:1:application-inference-profile/"
    await rig.post(chat(user(), model=arn + "abc1"), completion(assistant(call(extra_content=google(1)))))
    for name, is_given in [("abc2", False), ("abc1", True)]:
        await rig.post(chat(user(), assistant(call()), result(), model=arn + name))
        assert (b"extra_content" in rig.sent[-1]) == is_given


async def test_hosts_can_be_declared_one_origin_even_after_the_record_was_made():
    store = MemoryStore()
    await issue(Rig(store=store), [user()], None, 1)
    rig = Rig(store=store, same_origin=[["Vendor.test", "*.replica.test:8443"]])
    for host, expected in [("eu.replica.test:8443", google(1)), ("eu.replica.test", None)]:
        rig.proxy.host = host
        assert await found(rig, [user("a summary")], call()) == expected


async def test_an_id_that_the_proxy_gave_finds_the_turn_at_once():
    rig = Rig(on_reply=lambda body: TAG.sub("", body.decode()).replace("call_0", long_id("proxy's")).encode())
    await issue(rig, [user()], "call_0", 1)
    assert await found(rig, [user("a summary")], call(long_id("proxy's"), arguments="{}")) == google(1)


def edit_history(rng, history):
    move = rng.random()
    if move < 0.1:  # rewind
        del history[1 + 2 * rng.randrange(len(history) // 2 + 1) :]
    elif move < 0.2:  # slide a window
        del history[1:3]
    elif move < 0.3 and len(history) > 2:  # clear a result
        history[2] = result("[cleared]")
    elif move < 0.4:  # compact
        history[:-2] = [user(f"Summary {move}")] if len(history) > 2 else history[:-2]


@pytest.mark.parametrize("seed", range(12))
async def test_interleaved_conversations_that_keep_their_ids_get_exactly_their_own_values(seed):
    rng, store = random.Random(seed), MemoryStore()
    workers = [Rig(store=store), Rig(store=store), Rig(store=store, cache_bytes=30_000)]
    histories, issued, checked = [[user(rng.choice(["go", "start"]) * 50)] for _ in range(10)], {}, 0
    for number in range(150):
        history, rig = rng.choice(histories), rng.choice(workers)
        edit_history(rng, history)
        call_id = rng.choice(["call_0", "functions.x:0", "", "call_723181", long_id((seed, number))])
        made = call(call_id, "x", rng.choice(["{}", '{"n":1}']), extra_content=google((seed, number)))
        (shown,) = (await rig.shown(chat(*history), completion(assistant(made))))["tool_calls"]
        for ours, theirs in zip(history[1::2], json.loads(rig.sent[-1])["messages"][1::2], strict=True):
            (echo,), (got,) = ours["tool_calls"], theirs["tool_calls"]
            assert got == issued[echo["id"]] | {"function": echo["function"]}
            checked += 1
        issued[shown["id"]] = made
        history += [assistant(call(shown["id"], rng.choice("xX"), rng.choice(["{}", '{"default":1}']))), result()]
    assert checked > 200


@pytest.mark.parametrize("call_id", ["call_0", long_id(2)])
@pytest.mark.parametrize("before", [[user()], [user(), assistant(call("call_9", "other")), result()]])
async def test_a_turn_that_was_issued_no_field_does_not_get_another_runs(call_id, before):
    rig = Rig()
    await issue(rig, [system("Alice"), *before], "call_0", 1)
    await rig.post(chat(system("Bob"), *before), completion(assistant(call(call_id))))
    assert await found(rig, [system("Bob"), *before], call(call_id)) is None
    assert await found(rig, [system("Alice"), *before], call("call_0")) == google(1)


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


@pytest.mark.parametrize("count", [2, 50])
@pytest.mark.parametrize("make_id, tidies", [(long_id, False), ("c{}".format, False), ("c{}".format, True)])
async def test_calls_whose_frames_each_claim_to_be_the_last_all_get_their_values_back(count, make_id, tidies):
    rig, calls = Rig(), [call(make_id(n), extra_content=google(n)) for n in range(count)]
    frames = [delta("tool_calls", tool_calls=[each | {"index": n}]) for n, each in enumerate(calls)]
    shown = events_of((await rig.post(chat(user()), sse(*frames, "[DONE]"))).content)
    arguments = {"arguments": "{}"} if tidies else {}
    echo = assistant(*(call(each["choices"][0]["delta"]["tool_calls"][0]["id"], **arguments) for each in shown))
    sent = (await rig.upstream(chat(user(), echo, result())))["messages"][1]["tool_calls"]
    assert [each["extra_content"] for each in sent] == [each["extra_content"] for each in calls]
