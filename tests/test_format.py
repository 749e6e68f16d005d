"""What a release stored must open in every later one. The `.sql` files are never written again."""

import sqlite3
from contextlib import closing

import pytest

from .blocks import (
    candidate,
    claude,
    contents,
    function_call,
    item_call,
    message,
    reasoning,
    responses,
    thinking,
    tool_use,
)
from .stored_kinds import REREAD, SCENARIOS, Rounds, gateway
from .support import (
    CHAT,
    GEMINI,
    MESSAGES,
    RESPONSES,
    ROOT,
    Rig,
    assistant,
    call,
    chat,
    completion,
    google,
    long_id,
    result,
    sig,
    stripped,
    system,
    user,
)

pytestmark = pytest.mark.anyio


def chat_case(turn):
    before = [
        {"role": "system", "content": "Be brief."},
        user(),
        assistant(call("call_9", "time", '{"z": 1.0}')),
        result(),
    ]
    return CHAT, chat(*before), completion(turn), chat(*before, turn, result())


BLOCKS, PARTS = (
    [thinking(1), tool_use(7)],
    [{"text": "So.", "thoughtSignature": sig(1)}, function_call(1, thoughtSignature=sig(2))],
)
ITEMS = [reasoning(1), item_call(8, id="fc_1")]
# The path, a request, its reply, and the next request with its fields.
CASES = [
    *(
        chat_case(assistant(call(each, f"tool{n}", extra_content=google(n))))
        for n, each in enumerate([long_id(1), "call_723181", "call_0"])
    ),
    chat_case(assistant(content="It is sunny.", reasoning_content="Hm.")),
    (MESSAGES, claude(), message(BLOCKS), claude(BLOCKS)),
    (GEMINI, contents(), candidate(*PARTS), contents(PARTS)),
    (RESPONSES, responses(), {"output": ITEMS}, responses(*ITEMS)),
]


def opened(folder, dump):
    with closing(sqlite3.connect(folder / "records.db")) as database:
        database.executescript((ROOT / "tests" / dump).read_text())
    return f"sqlite:///{folder}/records.db"


@pytest.mark.parametrize("case", CASES)
async def test_format_1_turns_of_every_api_are_restored(tmp_path, case):
    path, _, _, expected = case
    assert await Rig(store=opened(tmp_path, "format_1.sql")).upstream(stripped(expected), path=path) == expected


@pytest.mark.parametrize("dump", ["format_1_kinds.sql", "format_2_kinds.sql"])
@pytest.mark.parametrize("name", SCENARIOS)
async def test_every_kind_of_stored_record_is_used(tmp_path, name, dump):
    await SCENARIOS[name].check(opened(tmp_path, dump))


@pytest.mark.parametrize("dump", ["format_1_reread.sql", "format_2_kinds.sql"])
@pytest.mark.parametrize("name", REREAD)
async def test_a_stored_turn_that_is_now_read_in_another_way_is_restored(tmp_path, name, dump):
    await REREAD[name].check(opened(tmp_path, dump))


async def test_a_format_1_result_does_not_go_to_a_chat_under_another_system_prompt(tmp_path):
    request = chat(system("Bob"), Rounds.ask, Rounds.answer, user("Sure?"), tools=Rounds.tools)
    sent = await gateway(opened(tmp_path, "format_1_kinds.sql")).upstream(request, completion(Rounds.answer))
    assert ["unavailable" in each["content"] for each in sent["messages"] if each["role"] == "tool"] == [True]


@pytest.mark.parametrize("name", SCENARIOS | REREAD)
async def test_no_scenario_passes_without_its_record(name):
    with pytest.raises((AssertionError, KeyError)):
        await (SCENARIOS | REREAD)[name].check("memory://")


@pytest.mark.parametrize(
    "earlier",
    [lambda chat: [], lambda chat: chat[:5], lambda chat: chat[-7:], lambda chat: [user("Other"), *chat[1:]]],
    ids=["nothing", "its start", "its end", "a lookalike"],
)
async def test_a_long_chat_of_format_1_is_restored_whatever_the_worker_has_seen_before(earlier, tmp_path):
    rig, messages = Rig(store=opened(tmp_path, "format_1_long.sql")), [user("Question 0")]
    for number in range(14):
        messages += [assistant(content=f"Answer {number}", reasoning_content=f"Thought {number}")]
        messages += [user(f"Question {number + 1}")]
    await rig.post(chat(*earlier(stripped(messages))))
    assert (await rig.upstream(chat(*stripped(messages))))["messages"] == messages
