"""Claude Code tidies the arguments of calls, drops a call whose id it has seen, and compacts its history."""

from pathlib import Path

from asgi_toolcall_passthrough.testing import Say

from .base import KEY, Agent, Prompt, Route

QUIET = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
    "DISABLE_AUTOUPDATER",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_TELEMETRY",
)


class ClaudeCode(Agent):
    name = "Claude Code"
    package = "@anthropic-ai/claude-code"
    version = "2.1.358"
    route = Route(
        "Messages to Gemini's Chat",
        "examples.starlette_translator:proxy",
        "gemini-3-pro-preview",
        "extra_content",
        "positional",
    )

    def configure(self, home: Path, url: str) -> dict[str, str]:
        variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY}
        return variables | dict.fromkeys(QUIET, "1")

    def command(self, prompt: Prompt, *, resumes: bool) -> list[str]:
        resume = ["--continue"] if resumes else []
        return ["claude", "-p", prompt.text, *resume, "--allowedTools", "Bash,Read,Edit,Write"]

    def script(self, project: Path) -> list[Prompt]:
        notes = {"file_path": f"{project}/notes.txt"}
        return [
            Prompt(
                "Make the colour blue.",
                [
                    # Both only read, so they run at once, and their results are listed as they finish.
                    Say("I will look first.", [("Bash", {"command": "sleep 1; ls"}), ("Read", notes)]),
                    # It adds `replace_all`.
                    Say(calls=[("Edit", notes | {"old_string": "red", "new_string": "blue"})]),
                    Say("The colour is blue."),
                ],
            ),
            Prompt(
                "Write two files.",
                [
                    # It cuts the `cd`, and makes the timeout a number.
                    Say(calls=[("Bash", {"command": f"cd {project} && echo slow > slow.txt", "timeout": "5000"})]),
                    # It trims the spaces.
                    Say(calls=[("Write", {"file_path": f"{project}/fast.txt", "content": "fast  \n"})]),
                    Say("Both are written."),
                ],
            ),
            Prompt(
                "Copy the notes.",
                [Say(calls=[("Bash", {"command": "cp notes.txt copy.txt"})]), Say("The notes are copied.")],
            ),
        ]


class CompactingClaudeCode(ClaudeCode):
    """It keeps its last answer, which has no call id, and replaces all before it. No key of ours finds that turn."""

    name = "Claude Code, with /compact"
    unrecognisable_turns = 1

    def script(self, project: Path) -> list[Prompt]:
        *before, last = super().script(project)
        summary = Say("<summary>The colour is blue, and two files are written.</summary>")
        return [*before, Prompt("/compact", [summary], compacts=True), last]
