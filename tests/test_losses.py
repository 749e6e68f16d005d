"""A turn that goes upstream without its state is reported once, with the true reason."""

import json
import logging

import pytest

from asgi_toolcall_passthrough import MemoryStore

from .processes import wait_until
from .support import (
    CHAT,
    Rig,
    answering,
    assistant,
    call,
    chat,
    completion,
    error,
    google,
    http_for,
    long_id,
    result,
    system,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def warnings(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def step(number):
    return call(long_id(number), f"tool_{number}")


def history(stop, start=0):
    return [user(), *[entry for n in range(start, stop) for entry in (assistant(step(n)), result(call_id=long_id(n)))]]


async def run(rig, number, start=0, model="glm-5", **options):
    reply = completion(assistant(step(number), reasoning_content="A private thought."))
    return await rig.post(chat(*history(number, start), model=model), reply, **options)


async def test_a_turn_from_elsewhere_does_not_share_the_reason_of_one_that_was_recorded_here(warnings):
    rig = Rig()
    await rig.post(chat(user("Hi")), completion(assistant(content="Hello to you.", reasoning_content="Hm.")))
    edited = [user("Edited"), assistant(content="Hello to you."), *history(1)]
    await rig.post(chat(*edited), completion(assistant(content="Done.", reasoning_content="Hm.")))
    (warning,) = warnings()
    assert "turn 1 (text) went without reasoning: it has no long id and the client changed what came" in warning
    assert "turn 2 (tool_0) went without reasoning: no record has its id, so it was made elsewhere" in warning


async def test_a_changed_key_is_named_as_the_cause_once(warnings):
    rig = Rig()
    await run(rig, 0, key="old-key")
    await run(rig, 1, key="old-key")
    old = rig.events[0].tenant
    await run(rig, 2, key="new-key")
    (event,) = [event for event in rig.events if event.kind == "lost"]
    assert event.count == 2
    assert event.detail.startswith("assistant turn 1 (tool_0) and 1 more went without reasoning")
    assert f"recorded for tenant {old}, and this request comes from tenant {event.tenant}" in event.detail
    for number in (3, 4):
        await run(rig, number, start=number - 3, key="new-key")  # the first lost turn slides out
    assert warnings() == [str(event)]
    assert not any(secret in str(event) for secret in ("private", "old-key", "new-key"))


async def test_other_workers_do_not_repeat_the_warning(warnings):
    store = MemoryStore()
    for number, key in enumerate(("old", "new", "new", "new")):
        await run(Rig(store=store), number, key=key)
    (line,) = warnings()
    assert "this tenant has no records for this model, so its API key" in line


async def test_a_key_that_changes_on_every_request_warns_once_and_each_conversation_warns(warnings):
    rig = Rig()
    for start in (0, 10):
        for number in range(start, start + 4):
            await run(rig, number, start, key=f"token {number}")
    assert [line.split(" went")[0][-8:] for line in warnings()] == ["(tool_0)", "tool_10)"]


class Breakable(MemoryStore):
    change = None

    def read(self, keys):
        values = super().read(keys)
        return self.change(values) if self.change else values

    read_nowait = read


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda values: 1 / 0, "the store is failing"),
        (lambda values: [[value[:-1] for value in each] for each in values], "a record is damaged"),
        (lambda values: [[value for value in each if len(value) < 50] for each in values], "no record has its id"),
    ],
)
async def test_a_fault_of_the_store_is_not_blamed_on_the_key(change, reason, warnings):
    store = Breakable()
    await run(Rig(store=store), 0)
    store.change = change
    await run(Rig(store=store), 1)
    assert f"(tool_0) went without reasoning: {reason}" in warnings()[-1]


async def test_a_switch_of_vendor_and_an_edited_history_on_another_host_are_told_apart(warnings):
    rig = Rig()
    await run(rig, 0)
    await run(rig, 1, model="deepseek-v4")
    assert "issued by vendor.test:443 (glm), another family" in warnings()[0]
    await run(rig, 10, 10)
    rig.proxy.host = "other.test"
    await rig.post(chat(user("[masked]"), *history(11, 10)[1:], model="glm-5"), completion(assistant(content="Done.")))
    assert "issued by vendor.test:443 (glm), and the history has changed" in warnings()[1]


async def test_a_placeholder_from_the_client_does_not_hide_a_loss(warnings):
    dummy = call(extra_content={"google": {"thought_signature": "skip_thought_signature_validator"}})
    await Rig().post(
        chat(user(), assistant(dummy), result()), completion(assistant(call("b", extra_content=google(2))))
    )
    assert "(weather) went without reasoning" in warnings()[0]


async def test_a_loss_is_reported_where_no_tap_sees_the_call(warnings):
    app = wrap(answering(completion(assistant(step(1), reasoning_content="Think."))))
    await http_for(app).post(CHAT, json=chat(*history(1)))
    assert "(tool_0) went without reasoning" in warnings()[0]


async def test_turns_that_never_had_state_or_still_have_it_are_no_loss(warnings):
    rig, thought = Rig(), completion(assistant(step(9), reasoning_content="Think."))
    await rig.post(chat(*history(3), model="gpt-4o"), completion(assistant(step(3))))
    await rig.post(chat(assistant(content="How can I help?"), user()), thought)
    await rig.post(chat(user(), assistant(step(5), reasoning_content="Echoed."), result()), thought)
    await rig.post(chat(user("Hi"), model="other"), completion(assistant(content="Hello")))
    await rig.post(chat(user("Hi"), assistant(content="Hello"), user(), model="other"), thought)
    assert warnings() == []


async def test_example_answers_warn_only_in_a_tenants_first_request_and_hide_no_later_loss(warnings):
    rig, example = Rig(), [system("Answer briefly."), user("2+2?"), assistant(content="4")]
    reply = completion(assistant(step(1), reasoning_content="Think."))
    for number in range(3):
        await rig.post(chat(*example, user(f"{number}?"), assistant(content=f"Got {number}."), user()), reply)
    assert len(warnings()) == 1
    await rig.post(chat(*example, *history(1)), reply)
    assert len(warnings()) == 2


async def test_an_example_call_hides_no_loss_in_the_conversations_that_share_it(warnings):
    rig, example = Rig(), history(100, 99)
    for number in range(3):
        reply = completion(assistant(step(number), reasoning_content="Think."))
        await rig.post(chat(*example, user(str(number))), reply, key=f"old {number}")
        before = len(warnings())
        await rig.post(chat(*example, *history(number + 1, number)), reply, key=f"new {number}")
        (line,) = warnings()[before:]
        assert "the API key has changed" in line


@pytest.mark.parametrize("first", ["a side call", "an outage"])
async def test_a_passing_loss_hides_no_later_one_of_the_same_turn(first, warnings):
    store = Breakable()
    await run(Rig(store=store), 0)
    rig, store.change = Rig(store=store), (lambda values: 1 / 0) if first == "an outage" else None
    await run(rig, 1, model="glm-5" if first == "an outage" else "gpt-4o-mini")
    assert "(tool_0) went without reasoning" in warnings()[-1]
    store.change = None
    wait_until(lambda: not rig.app.store_is_failing)
    await run(rig, 1, key="new")
    assert "so its API key or the secret has changed" in warnings()[-1]


async def test_a_loss_is_named_when_the_vendor_refuses_in_words_that_we_do_not_know(warnings):
    rig = Rig()
    await run(rig, 0, key="old")
    await rig.post(chat(*history(9, 8), model="gpt-4o"), error("Provider returned error"))
    assert warnings() == []
    for _ in range(3):
        await rig.post(chat(*history(1), model="glm-5"), error("Provider returned error"), key="new")
    (line,) = warnings()
    assert "(tool_0) went without reasoning: it was recorded for tenant" in line


async def test_a_greeting_that_an_app_writes_is_not_taken_for_another_tenants_turn(warnings):
    rig, greeting = Rig(), "Hello! How can I help you today?"
    await rig.post(chat(user("Hi")), completion(assistant(content=greeting, reasoning_content="Hm.")), key="alice")
    reply = completion(assistant(content="Sunny.", reasoning_content="Hm."))
    await rig.post(chat(assistant(content=greeting), user()), reply, key="bob")
    assert warnings() == []
    await rig.post(chat(user("Hi"), assistant(content=greeting), user()), reply, key="alice's new key")
    assert "the API key has changed" in warnings()[0]


async def test_a_remedy_warns_once_with_the_turn_and_no_second_warning_follows(warnings):
    def gemini(request):
        if "skip_thought" not in json.dumps(request):
            return error("Function call is missing a thought_signature in functionCall parts.")
        return completion(assistant(step(len(request["messages"])) | {"extra_content": google(1)}))

    rig, messages = Rig(), [*history(1), assistant(content="Done."), *history(2, 1)]
    for _ in range(3):
        shown = await rig.shown(chat(*messages), gemini)
        messages += [shown, result()]
        assert rig.counts["recovered"] == 1
    (line,) = warnings()
    assert line.startswith("recovered=1") and "assistant turn 1 (tool_0) and 1 more" in line


async def test_debug_level_gives_each_turns_evidence(caplog):
    rig = Rig()
    await run(rig, 1, 1)
    caplog.set_level(logging.DEBUG, "asgi_toolcall_passthrough")
    await run(rig, 2)
    assert [line.split(" (request_id=")[0] for line in caplog.messages if line.startswith("assistant turn")] == [
        "assistant turn 1 (tool_0): not_found, no record, sent with no field",
        "assistant turn 2 (tool_1): restored, found by its own call id, issued by vendor.test:443 (glm), sent with reasoning_content",
    ]


async def test_a_tools_name_cannot_forge_a_log_line(warnings):
    request = chat(user(), assistant(call(name="x\nERROR forged\x1b[2J")), result())
    await Rig().post(request, completion(assistant(step(2), reasoning_content="Think.")))
    assert "(x%0AERROR%20forged%1B[2J)" in warnings()[0]


async def test_a_prefill_is_no_loss(warnings):
    rig = Rig()
    for number in range(3):
        reply = completion(assistant(content=f"{number}}}", reasoning_content="Think."))
        await rig.post(chat(user(f"Document {number}"), assistant(content="{")), reply)
    assert warnings() == []


async def test_a_changed_key_is_reported_although_the_next_replies_have_no_state(warnings):
    rig, messages = Rig(), history(1)
    await run(rig, 0, key="old")
    for number in range(3):
        messages += [await rig.shown(chat(*messages), completion(assistant(content=f"{number}")), key="new"), user()]
    (line,) = warnings()
    assert "(tool_0) went without reasoning: it was recorded for tenant" in line


@pytest.mark.parametrize("window", [3, 5])
@pytest.mark.parametrize("fields, expected", [({}, 0), ({"reasoning_content": "Think."}, 1)])
async def test_a_window_over_a_text_chat_warns_once_if_its_turns_had_state(window, fields, expected, warnings):
    rig, messages = Rig(), []
    await run(rig, 0, model="gemini-3-pro")
    for number in range(8):
        messages.append(user(f"Question {number}"))
        await rig.post(chat(*messages[-window:]), completion(assistant(content=f"Answer {number}", **fields)))
        messages.append(assistant(content=f"Answer {number}"))
    assert len(warnings()) == expected


async def test_a_client_that_repeats_a_refused_request_causes_one_warning_and_an_event_each_time(warnings):
    rig = Rig(recover=False)
    for _ in range(3):
        await rig.post(chat(*history(1)), error("Function call is missing a thought_signature"))
        assert rig.counts["refused"] == 1
    assert len(warnings()) == 1
    opens_alike = [user(), assistant(call(long_id(7), "tool_0", arguments='{"a": 1}')), result(call_id=long_id(7))]
    await rig.post(chat(*opens_alike), error("Function call is missing a thought_signature"))
    assert len(warnings()) == 2


async def test_a_tenant_header_that_requests_lack_is_reported_once(warnings):
    rig = Rig(tenant="header:x-usr-id")
    for _ in range(2):
        await rig.post(chat(user()))
    (line,) = warnings()
    assert "x-usr-id" in line
