"""The middleware's options from `TOOLCALL_PASSTHROUGH_*` variables, for the commands and the LiteLLM hook."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from .asgi import App, header
from .edges.callers import TenantOf
from .events import Listener
from .gateway.backends import Brave, SearXNG, Tavily, YouCom
from .gateway.search import SearchBackend, WebSearch
from .gateway.tools import Tool
from .middleware import ToolCallPassthroughMiddleware

PREFIX = "TOOLCALL_PASSTHROUGH_"
_KEYED_BACKENDS: dict[str, Callable[[str], SearchBackend]] = {"brave": Brave, "tavily": Tavily, "youcom": YouCom}
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def setting(name: str) -> str:
    return os.environ.get(PREFIX + name, "").strip()


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH:
        raise ValueError("write true or false")
    return _SWITCH[text.lower()]


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _search(text: str) -> list[Tool]:
    if "://" in text:
        return [WebSearch(SearXNG(text))]
    if text.lower() not in _KEYED_BACKENDS:
        raise ValueError(f"write the URL of a SearXNG server, or one of {', '.join(_KEYED_BACKENDS)}")
    if not setting("SEARCH_KEY"):
        raise ValueError(f"{text} needs its key in {PREFIX}SEARCH_KEY")
    return [WebSearch(_KEYED_BACKENDS[text.lower()](setting("SEARCH_KEY")))]


def _tenant_header(name: str) -> TenantOf:
    read = partial(header, name=name.lower().encode())
    return lambda scope: read(scope) or None


def _metrics(text: str) -> Listener | None:
    if not _switch(text):
        return None
    from .prometheus import count_event

    return count_event


# Variable, option, and how its text is read.
_OPTIONS: list[tuple[str, str, Callable[[str], Any]]] = [
    ("STORE", "store", str),
    ("TENANT_HEADER", "tenant", _tenant_header),
    ("FIELDS", "fields", _words),
    ("SAME_ORIGIN", "same_origin", lambda text: [_words(group) for group in text.split(";")]),
    ("RECOVER", "recover", _switch),
    ("OBSERVE", "observe", _switch),
    ("TAG_IDS", "tag_ids", _switch),
    ("METRICS", "on_event", _metrics),
    ("MAX_BODY_BYTES", "max_body_bytes", int),
    ("CACHE_BYTES", "cache_bytes", int),
    ("SEARCH", "tools", _search),
    ("MAX_ROUNDS", "max_rounds", int),
    ("MAX_PARALLEL_TOOLS", "max_parallel_tools", int),
    ("TOOL_TIMEOUT", "tool_timeout", float),
    ("MAX_RESULT_BYTES", "max_result_bytes", int),
    ("PING_INTERVAL", "ping_interval", float),
]


def wrap_from_environment(app: App) -> ToolCallPassthroughMiddleware:
    options = {}
    for name, option, read in _OPTIONS:
        if text := setting(name):
            try:
                options[option] = read(text)
            except ValueError as error:
                raise ValueError(f"{PREFIX}{name}: {error}") from None
    return ToolCallPassthroughMiddleware(app, **options)
