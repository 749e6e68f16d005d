"""What a release stored must open in every later one. `format_1.sql` is never written again."""

import sqlite3
from contextlib import closing

import pytest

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
    user,
)
from .test_block_dialects import (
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


@pytest.mark.parametrize("case", CASES)
async def test_records_of_format_1_are_restored(tmp_path, case):
    with closing(sqlite3.connect(tmp_path / "records.db")) as database:
        database.executescript((ROOT / "tests/format_1.sql").read_text())
    path, _, _, expected = case
    assert await Rig(store=f"sqlite:///{tmp_path}/records.db").upstream(stripped(expected), path=path) == expected
