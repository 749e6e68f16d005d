"""opencode respells arguments, and rewrites calls whose tool it does not have."""

import json
from pathlib import Path

from asgi_toolcall_passthrough.testing import Say

from .base import KEY, Agent, Prompt, Route, write

QUIET = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")


def shell(command: str) -> tuple[str, dict[str, str]]:
    return "bash", {"command": command, "description": "Write a file"}


class Opencode(Agent):
    name = "opencode"
    package = "opencode-ai"
    version = "1.19.5"
    route = Route(
        "Chat to DeepSeek's Chat, typed proxy",
        "examples.fastapi_proxy:proxy",
        "deepseek-reasoner",
        "reasoning_content",
        "positional",
    )

    def configure(self, home: Path, url: str) -> dict[str, str]:
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
            "models": {self.route.model: {}},
        }
        config = home / "opencode.json"
        write(config, json.dumps({"provider": {"proxy": provider}, "model": f"proxy/{self.route.model}"}))
        return {"OPENCODE_CONFIG": str(config)} | {f"OPENCODE_DISABLE_{name}": "1" for name in QUIET}

    def command(self, prompt: Prompt, *, resumes: bool) -> list[str]:
        return ["opencode", "run", *(["--continue"] if resumes else []), prompt.text]

    def script(self, project: Path) -> list[Prompt]:
        notes = f"{project}/notes.txt"
        return [
            Prompt(
                "Make the colour blue.",
                [
                    # It repairs the case of the name, and respells the number.
                    Say("I will look first.", [("Read", f'{{ "filePath" : {json.dumps(notes)}, "limit": 1e2 }}')]),
                    Say(calls=[("edit", {"filePath": notes, "oldString": "red", "newString": "blue"})]),
                    Say("The colour is blue."),
                ],
            ),
            Prompt(
                "Write two files.",
                [
                    # It has no such tool, and makes this a call of `invalid`.
                    Say(calls=[("create_files", {"names": ["slow.txt", "fast.txt"]})]),
                    Say(calls=[shell("sleep 1; echo slow > slow.txt"), shell("echo fast > fast.txt")]),
                    Say("Both are written."),
                ],
            ),
            Prompt("Copy the notes.", [Say(calls=[shell("cp notes.txt copy.txt")]), Say("The notes are copied.")]),
        ]
