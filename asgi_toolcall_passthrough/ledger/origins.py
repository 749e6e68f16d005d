"""An origin is where a value came from: a host, and a family of models."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..events import printable

_LEADING_LETTERS = re.compile(r"[^\W\d_]*")
_CLAUDES = ("claude", "opus", "sonnet", "haiku")
_OTHERS = ("deepseek", "gemini", "gemma", "glm", "gpt", "grok", "kimi", "llama", "mimo", "minimax", "mistral", "qwen")
_WELL_KNOWN = re.compile(f"(?<![a-z])(?:{'|'.join(_CLAUDES + _OTHERS)})")
_BEDROCK_PREFIX = re.compile(r"(?:[a-z-]+\.)+(?=[a-z])")
"""A region and a maker, as in `us.amazon.nova-pro`."""


def family_of(model: str) -> str:
    """A well-known word in its name, or else its leading letters. An ARN tells no family, so it stands for itself."""
    if model.startswith("arn:"):
        return model
    name = model.rpartition("/")[2].lower()
    prefix = _BEDROCK_PREFIX.match(name)
    return well_known_family(name) or format_1_family(name[prefix.end() if prefix else 0 :])


def well_known_family(name: str) -> str:
    """Hosts and proxies put their own words around it: `databricks-claude-sonnet`, `prod-sonnet`."""
    found = _WELL_KNOWN.search(name.lower())
    return "" if not found else "claude" if found[0] in _CLAUDES else found[0]


def format_1_family(model: str) -> str:
    letters = _LEADING_LETTERS.match(model.rpartition("/")[2].lower())
    return letters[0] if letters else ""


class Origin(NamedTuple):
    host: str
    family: str

    def on_any_host(self) -> "Origin":
        return Origin("*", self.family)

    def __str__(self) -> str:
        return f"{self.host} ({printable(self.family)})"


class Origins:
    """Names an upstream. Each group lists the hosts, or patterns of hosts, that count as one."""

    def __init__(self, groups: Iterable[Iterable[str]]) -> None:
        self._groups = [sorted(host.strip().lower() for host in group) for group in groups]

    def of(self, host: str, port: int, model: str) -> Origin:
        host = host.lower()
        address = f"{host}:{port}"
        for group in self._groups:
            if any(fnmatchcase(address, pattern) or fnmatchcase(host, pattern) for pattern in group):
                address = group[0]
                break
        return Origin(address, family_of(model))

    def current_name(self, origin: Origin) -> Origin:
        """The name of an origin that may have been recorded before its group was declared."""
        host, _, port = origin.host.rpartition(":")
        if not self._groups or not port.isdigit():
            return origin
        return self.of(host, int(port), origin.family)
