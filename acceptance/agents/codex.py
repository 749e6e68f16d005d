"""Codex only appends to its history, until it compacts. Its route loses the state."""

from pathlib import Path

from asgi_toolcall_passthrough.testing import Say

from .base import KEY, Agent, Prompt, Route, write

CONFIG = """\
model = "{model}"
model_provider = "proxy"
sandbox_mode = "danger-full-access"  # its own sandbox is not needed for the script's few commands
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false
otel.exporter = "none"
otel.metrics_exporter = "none"
otel.trace_exporter = "none"

[model_providers.proxy]
name = "proxy"
base_url = "{url}/v1"
env_key = "PROXY_API_KEY"
wire_api = "responses"
"""


def shell(command: str) -> tuple[str, dict[str, str]]:
    return "exec_command", {"cmd": command}


class Codex(Agent):
    name = "Codex"
    package = "@openai/codex"
    version = "0.177.4"
    route = Route(
        "Responses to DeepSeek's Chat",
        "acceptance.responses_translator:proxy",
        "deepseek-reasoner",
        "reasoning_content",
        "positional",
    )

    def configure(self, home: Path, url: str) -> dict[str, str]:
        write(home / ".codex/config.toml", CONFIG.format(url=url, model=self.route.model))
        return {"PROXY_API_KEY": KEY}

    def command(self, prompt: Prompt, *, resumes: bool) -> list[str]:
        limit = ["-c", "model_auto_compact_token_limit=1"] if prompt.compacts else []
        resume = ["resume", "--last"] if resumes else []
        return ["codex", *limit, "exec", "--skip-git-repo-check", *resume, prompt.text]

    def script(self, project: Path) -> list[Prompt]:
        return [
            Prompt(
                "Make the colour blue.",
                [
                    Say("I will look first.", [shell("cat notes.txt")]),
                    Say(calls=[shell("sed -i s/red/blue/ notes.txt")]),
                    Say("The colour is blue."),
                ],
            ),
            Prompt(
                "Write two files.",
                [
                    Say(calls=[shell("sleep 1; echo slow > slow.txt"), shell("echo fast > fast.txt")]),
                    Say("Both are written."),
                ],
            ),
            Prompt("Are you done?", [Say("The colour is blue, and two files are written."), Say("I am done.")], True),
            Prompt("Copy the notes.", [Say(calls=[shell("cp notes.txt copy.txt")]), Say("The notes are copied.")]),
        ]
