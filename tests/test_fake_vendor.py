"""The fake vendor knows a turn that a client has tidied, and stays strict about its value."""

import json

import pytest
from starlette.testclient import TestClient

from asgi_toolcall_passthrough.testing import FakeVendor, Say

TIDYINGS = {
    "a default": (("Edit", {"old": "a"}), ("Edit", {"all": False, "old": "a"})),
    "a nested default": (("Edit", {"edits": [{"old": "a"}]}), ("Edit", {"edits": [{"old": "a", "all": False}]})),
    "a cut cd": (("Bash", {"command": "cd /project && ls"}), ("Bash", {"command": "ls"})),
    "a parsed number": (("Bash", {"timeout": "5000"}), ("Bash", {"timeout": 5000})),
    "a respelled number": (("read", '{ "limit": 1e2 }'), ("read", {"limit": 100})),
    "trimmed lines": (("Write", {"content": "a  \nb \n"}), ("Write", {"content": "a\nb\n"})),
    "a name's case": (("Read", {"path": "a"}), ("read", {"path": "a"})),
    "an unknown tool": (("create", {"path": "a"}), ("invalid", {"tool": "create", "error": "no such tool"})),
}


class Model:
    """A fake vendor that has made each of `calls` in a turn of its own, all under the same id."""

    def __init__(self, *calls):
        replies = iter([Say(calls=[call]) for call in calls])
        self.vendor = FakeVendor("reasoning_content", ids="positional", script=lambda *_: next(replies, Say("Done.")))
        self.turns = [self._send().json()["choices"][0]["message"] for _ in calls]

    def _send(self, *turns):
        return TestClient(self.vendor).post("/v1/chat/completions", json={"model": "m", "messages": list(turns)})

    def judge(self, call, value_of):
        """The status and the verdict for an echo of `call` with the value of one of the turns, or with none."""
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        echo = {"role": "assistant", "tool_calls": [{"id": "call_0", "type": "function", "function": function}]}
        if value_of is not None:
            echo["reasoning_content"] = self.turns[value_of]["reasoning_content"]
        return self._send(echo).status_code, *self.vendor.verdicts


@pytest.mark.parametrize(("issued", "echoed"), TIDYINGS.values(), ids=TIDYINGS)
def test_a_tidied_turn_needs_its_own_value(issued, echoed):
    model = Model((issued[0].upper(), {"other": 1}), issued)
    assert model.judge(echoed, value_of=1) == (200, "kept")
    assert model.vendor.requests[-1].sources == [1]
    assert model.judge(echoed, value_of=0) == (400, "altered")
    assert model.judge(echoed, value_of=None) == (400, "missing")


@pytest.mark.parametrize("arguments", [{"path": "b"}, {"path": " a"}, {}, ["a"]], ids=str)
def test_changed_or_lost_arguments_are_not_tidying(arguments):
    model = Model(("Read", {"path": "a"}))
    assert model.judge(("Read", arguments), value_of=0) == (400, "altered")
    assert model.vendor.requests[-1].sources == [None]


def test_a_call_with_fewer_arguments_does_not_lend_its_value():
    model = Model(("Read", {"path": "a"}), ("Read", {"path": "a", "limit": 5}))
    echoed = ("Read", {"path": "a", "limit": 5, "offset": 0})
    assert model.judge(echoed, value_of=0) == (400, "altered")
    assert model.judge(echoed, value_of=1) == (200, "kept")


def test_no_value_passes_for_a_call_that_two_turns_could_have_become():
    model = Model(("Bash", {"command": "cd /a && ls"}), ("Bash", {"command": "cd /b && ls"}))
    assert [model.judge(("Bash", {"command": "ls"}), turn) for turn in (0, 1)] == [(400, "altered")] * 2
