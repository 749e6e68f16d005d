"""On a resume, gemini-cli trims text, replaces signatures by a placeholder, and lists the folder anew."""

import json
from pathlib import Path

from asgi_toolcall_passthrough.testing import Say

from .base import KEY, Agent, Prompt, Route, write

SETTINGS = {
    "general": {"enableAutoUpdate": False},
    "privacy": {"usageStatisticsEnabled": False},
    "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}},
    "telemetry": {"enabled": False},
    "tools": {"useRipgrep": False},
}


def shell(command: str) -> tuple[str, dict[str, str]]:
    return "run_shell_command", {"command": command}


class GeminiCli(Agent):
    name = "gemini-cli"
    package = "@google/gemini-cli"
    version = "0.72.0"
    route = Route("Gemini, direct or by the relay", None, "gemini-3-pro-preview", "thoughtSignature", "short")

    def configure(self, home: Path, url: str) -> dict[str, str]:
        write(home / ".gemini/settings.json", json.dumps(SETTINGS))
        return {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": KEY}

    def command(self, prompt: Prompt, *, resumes: bool) -> list[str]:
        resume = ["--resume", "latest"] if resumes else []
        return ["gemini", "--yolo", "--model", self.route.model, *resume, "-p", prompt.text]

    def script(self, project: Path) -> list[Prompt]:
        # Each prompt adds a file, so the listing in the first message differs on each resume.
        return [
            Prompt(
                "Write two files.",
                [
                    Say(calls=[shell("sleep 1; echo slow > slow.txt"), shell("echo fast > fast.txt")]),
                    Say("Both are written.\n\n"),
                ],
            ),
            Prompt(
                "Make the colour blue, and copy the notes.",
                [
                    Say("I will look first. \n", [("read_file", {"file_path": "notes.txt"})]),
                    Say(calls=[shell("sed -i s/red/blue/ notes.txt; cp notes.txt copy.txt")]),
                    Say("The colour is blue.\n"),
                ],
            ),
            Prompt("Check the copy.", [Say(calls=[("read_file", {"file_path": "copy.txt"})]), Say("It is right.")]),
        ]
