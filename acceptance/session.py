"""Play one agent's script, bare or wrapped."""

import sys
import tempfile
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from asgi_toolcall_passthrough.testing import FakeVendor, Say, serve
from asgi_toolcall_passthrough.testing.vendor_apis import Object

from .agents.base import NOTES, WORK, Agent, Prompt, Route, write
from .sandbox import Sandbox
from .score import Score, score

PROXY_PORT = 8000  # the namespace is ours, so it is free


class Outcome(NamedTuple):
    score: Score
    problems: list[str]
    """Why the score cannot be trusted."""


class ScriptedModel:
    """A fake vendor that gives a prompt's replies in order. It refuses nothing, so a bare session runs to its end."""

    def __init__(self, route: Route) -> None:
        self.vendor = FakeVendor(route.field, ids=route.ids, refuses=False, script=self._reply)
        self.waiting: deque[Say] = deque()
        self.turns: list[int] = []
        """The positions of the requests that got a turn of the conversation."""
        self._owes_summary = False

    def expect(self, prompt: Prompt) -> None:
        self.waiting, self._owes_summary = deque(prompt.replies), prompt.compacts

    def _reply(self, step: int, request: Object) -> Say:
        if self._owes_summary:
            self._owes_summary = False
            return self.waiting.popleft()
        if not request.get("tools") or not self.waiting:  # such as a request for the session's title
            return Say("Notes")
        self.turns.append(len(self.vendor.requests) - 1)
        return self.waiting.popleft()


def proxy_command(route: Route, vendor_url: str, *, wrapped: bool) -> list[str] | None:
    if not wrapped:
        words = ["uvicorn", route.proxy] if route.proxy else None
    elif route.proxy:
        words = ["asgi_toolcall_passthrough", "run", route.proxy]
    else:
        words = ["asgi_toolcall_passthrough", "relay", "--upstream", vendor_url]
    return words and [sys.executable, "-m", *words, "--port", str(PROXY_PORT)]


def play(agent: Agent, sandbox: Sandbox, logs: Path, *, wrapped: bool) -> Outcome:
    model, problems = ScriptedModel(agent.route), []
    logs.mkdir(parents=True)
    with ExitStack() as stack:
        # Not in the clone, where an agent would find its git repository and take that for the project.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))).resolve()
        home, project = scratch / "home", scratch / "project"
        home.mkdir()
        write(project / "notes.txt", NOTES)

        url = stack.enter_context(serve(model.vendor))
        if command := proxy_command(agent.route, url, wrapped=wrapped):
            settings = {
                "UPSTREAM_URL": f"{url}/v1",
                "UPSTREAM_MODEL": agent.route.model,
                "TOOLCALL_PASSTHROUGH_LOG_LEVEL": "debug",
            }
            stack.enter_context(sandbox.serving(command, PROXY_PORT, home, settings, logs / "proxy.log"))
            url = f"http://127.0.0.1:{PROXY_PORT}"

        variables = agent.configure(home, url)
        for position, prompt in enumerate(agent.script(project)):
            model.expect(prompt)
            if not sandbox.run(
                agent.command(prompt, resumes=position > 0), project, home, variables, logs / "agent.log"
            ):
                problems.append(f"the agent failed on {prompt.text!r}")
            elif model.waiting:
                problems.append(f"the agent stopped early on {prompt.text!r}")
        problems += undone_work(project)

    (logs / "requests.jsonl").write_bytes(b"".join(request.body + b"\n" for request in model.vendor.requests))
    if any(None in request.sources for request in model.vendor.requests):
        problems.append("the vendor was sent a turn that it does not know")
    # Nothing follows the last turn, so it cannot come back.
    return Outcome(score(model.vendor, model.turns[:-1]), problems)


def undone_work(project: Path) -> list[str]:
    found = {path.name: path.read_text() for path in project.glob("*.txt")}
    return [f"{name} holds {found.get(name)!r}, not {text!r}" for name, text in WORK.items() if found.get(name) != text]
