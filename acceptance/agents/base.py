"""What describes an agent and its session."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from asgi_toolcall_passthrough.testing import Say

KEY = "not-a-key"
NOTES = "colour: red\n"
"""What notes.txt holds at the start."""
WORK = {"notes.txt": "colour: blue\n", "slow.txt": "slow\n", "fast.txt": "fast\n", "copy.txt": "colour: blue\n"}
"""What every script leaves in the project."""


@dataclass(frozen=True)
class Route:
    description: str
    proxy: str | None
    """An ASGI app that loses state. With None, the agent loses it, and the relay stands in front of the vendor."""
    model: str
    field: str
    ids: Literal["short", "positional"]


@dataclass(frozen=True)
class Prompt:
    """One user turn, which is one run of the agent, and the model's replies to it."""

    text: str
    replies: Sequence[Say]
    compacts: bool = False
    """The first reply is a summary, which the agent does not send back as a turn."""


class Agent(ABC):
    name: str
    package: str
    version: str
    route: Route
    unrecognisable_turns = 0
    """How many turns its session is known to lose even when wrapped."""

    @abstractmethod
    def configure(self, home: Path, url: str) -> dict[str, str]:
        """Write the settings that point the agent at `url` and keep it quiet, and return its variables."""

    @abstractmethod
    def command(self, prompt: Prompt, *, resumes: bool) -> list[str]: ...

    @abstractmethod
    def script(self, project: Path) -> list[Prompt]: ...


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
