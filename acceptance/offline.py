"""The part that runs in the namespace: `python -m acceptance.offline FOLDER AGENT...` plays, and prints the table."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from .agents import AGENTS
from .agents.base import Agent
from .sandbox import NotIsolatedError, Sandbox
from .session import Outcome, play

HEAD = "| Agent | Version | Route | Turns exact, bare | Turns exact, wrapped |\n|---|---|---|---|---|"
IDS = {"short": "short ids", "positional": "counted ids"}


def finish_install(package: Path, sandbox: Sandbox, log: Path) -> None:
    """Run the install script that was left out while there was a network. It puts the agent's binary in place."""
    with tempfile.TemporaryDirectory() as home:
        if not sandbox.run(["npm", "run", "--if-present", "postinstall"], package, Path(home), {}, log):
            raise RuntimeError(f"The install script of {package.name} failed. See {log}")


def failures(agent: Agent, bare: Outcome, wrapped: Outcome) -> list[str]:
    found = [f"{agent.name}, bare: {problem}" for problem in bare.problems]
    found += [f"{agent.name}, wrapped: {problem}" for problem in wrapped.problems]
    if wrapped.score.exact < wrapped.score.turns - agent.unrecognisable_turns:
        found.append(f"{agent.name}, wrapped: only {wrapped.score} turns were exact")
    if bare.score.exact == bare.score.turns:
        found.append(f"{agent.name}, bare: nothing was lost, so this route shows nothing")
    return found


def main(folder: Path, names: list[str]) -> int:
    try:
        sandbox = Sandbox(folder / "node_modules/.bin")
    except NotIsolatedError as error:
        print(error, file=sys.stderr)
        return 2
    found = []
    print(HEAD, flush=True)
    for name in names:
        agent, logs = AGENTS[name], folder / "logs" / name
        package = folder / "node_modules" / agent.package
        shutil.rmtree(logs, ignore_errors=True)
        logs.mkdir(parents=True)
        finish_install(package, sandbox, logs / "install.log")
        bare = play(agent, sandbox, logs / "bare", wrapped=False)
        wrapped = play(agent, sandbox, logs / "wrapped", wrapped=True)
        version = json.loads((package / "package.json").read_text())["version"]
        route = f"{agent.route.description}, {IDS[agent.route.ids]}"
        print(f"| {agent.name} | {version} | {route} | {bare.score} | {wrapped.score} |", flush=True)
        found += failures(agent, bare, wrapped)
    if found:
        print("", *found, f"The logs are in {folder / 'logs'}", sep="\n", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
