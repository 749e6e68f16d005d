"""Real vendor traffic, which is kept outside the repository."""

import json
import re
import subprocess
import sys

import httpx
import pytest

from .support import SHARED, Rig

pytestmark = pytest.mark.skipif(not (SHARED / "recordings").is_dir(), reason="the recordings are not here")


def other_warnings(run):
    """These clients make up turns, or rewrite them beyond recognition, and that is reported as a loss."""
    return [line for line in run.stderr.splitlines() if not line.startswith("lost=")]


@pytest.mark.parametrize("dialect", ["openai-chat", "anthropic-messages", "gemini", "openai-responses"])
def test_recorded_fields_come_back_and_do_not_without_us(dialect):
    command = [sys.executable, SHARED / "tools/replay.py", SHARED / "recordings", "--dialect", dialect]
    wrapped, bare = (subprocess.run([*command, *more], capture_output=True, text=True) for more in ([], ["--bare"]))
    assert (wrapped.returncode, other_warnings(wrapped), bare.returncode) == (0, [], 1), wrapped.stdout


@pytest.mark.anyio
async def test_a_recorded_request_that_kept_its_fields_leaves_byte_for_byte():
    intact, replaced = 0, []
    for path in sorted((SHARED / "recordings").rglob("*.json")):
        rig = Rig()
        for exchange in json.loads(path.read_text())["exchanges"]:
            request, response = exchange["request"], exchange["response"]
            body = json.dumps(request["body"]).encode()
            await rig.post(body, [response["body"].encode()], path=httpx.URL(request["url"]).path)
            replaced += [path.parent.name] * rig.counts["replaced"]
            if not (rig.counts["restored"] or rig.counts["replaced"]):
                assert rig.sent == [body], path
                intact += rig.counts["intact"]
    assert intact > 50
    assert {"openrouter", "vercel-gateway"} >= set(replaced)  # where the recorded client echoed only a part


def test_clients_that_rewrite_their_history_get_no_wrong_value():
    habits = ["--habit", "like Claude Code", "--habit", "like gemini-cli", "--habit", "rewinds", "--habit", "appends"]
    run = subprocess.run(
        [sys.executable, SHARED / "tools/churn.py", "--each", "4", *habits], capture_output=True, text=True
    )
    share, wrong = re.search(r"([\d.]+)% exact, (\d+) wrong", run.stdout).groups()
    assert (float(share) > 97, wrong, other_warnings(run)) == (True, "0", []), run.stdout
