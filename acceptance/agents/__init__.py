"""One module an agent: its settings, its route, and a script that makes it rewrite its history."""

from .base import Agent
from .claude_code import ClaudeCode, CompactingClaudeCode
from .codex import Codex
from .gemini_cli import GeminiCli
from .opencode import Opencode

AGENTS: dict[str, Agent] = {
    "claude-code": ClaudeCode(),
    "codex": Codex(),
    "gemini-cli": GeminiCli(),
    "opencode": Opencode(),
    "claude-code-compact": CompactingClaudeCode(),
}
