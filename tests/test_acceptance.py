"""The parts of `scripts/clients` that need no agent."""

import shutil
import subprocess
import sys

import pytest
from starlette.testclient import TestClient

from acceptance.score import score
from asgi_toolcall_passthrough.testing import FakeVendor, Say

from .support import ROOT


@pytest.mark.skipif(not shutil.which("ip"), reason="ip is not installed")
def test_nothing_starts_outside_a_new_namespace(tmp_path):
    command = [sys.executable, "-m", "acceptance.offline", tmp_path, "codex"]  # the folder holds no agent
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert "only in a new network namespace" in ended.stderr


def test_a_turn_is_exact_only_if_it_came_back_and_never_without_its_value():
    vendor = FakeVendor("reasoning_content", refuses=False, script=lambda *_: Say(f"Reply {len(vendor.requests)}"))

    def send(*turns):
        reply = TestClient(vendor).post("/chat/completions", json={"messages": turns})
        return reply.json()["choices"][0]["message"]

    always, once_lost, _never_back = send(), send(), send()
    send(always, once_lost | {"reasoning_content": None})
    send(always, once_lost)
    assert [score(vendor, [turn]).exact for turn in range(3)] == [1, 0, 0]
