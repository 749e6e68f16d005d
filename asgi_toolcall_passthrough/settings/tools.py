"""Gateway tools from the `[search]`, `[fetch]` and `[mcp.NAME]` tables. A table's keys are a function's arguments."""

from typing import Any

from ..gateway.backends import SearXNG
from ..gateway.fetch import WebFetch
from ..gateway.mcp import mcp_tools
from ..gateway.search import WebSearch
from ..gateway.tools import Tool
from .keys import HOSTED_SEARCH, KEYS
from .merged import Settings, errors_from
from .variables import variable_for


def make_tools(settings: Settings) -> list[Tool]:
    search, fetch, servers = settings.search(), settings.get("fetch"), settings.get("mcp", {})
    tables = [("search", _search, search), ("fetch", _fetch, fetch)]
    tables += [(f"mcp.{name}", _mcp, server) for name, server in servers.items()]
    tools: dict[str, Tool] = {}
    for heading, make, table in tables:
        if table is None:
            continue
        with errors_from(f"{settings.path}: [{heading}]" if settings.path else heading):
            for tool in make(**table):
                if tool.name in tools:
                    raise ValueError(f"there is a tool called {tool.name} already. Set a prefix, or another name.")
                tools[tool.name] = tool
    return list(tools.values())


def _search(backend: str = "", api_key: str = "", url: str | None = None, **arguments: Any) -> list[Tool]:
    if not backend:
        raise ValueError(f"backend must be {KEYS['search']['backend'].description}")
    if backend not in HOSTED_SEARCH:
        if url:
            raise ValueError("url is only for a hosted backend. SearXNG's URL is the backend itself.")
        return [WebSearch(SearXNG(backend), **arguments)]
    if not api_key:
        raise ValueError(f"{backend} needs its key in {variable_for('search_key')}, or in api_key beside its backend")
    return [WebSearch(HOSTED_SEARCH[backend](api_key, url=url), **arguments)]


def _fetch(**arguments: Any) -> list[Tool]:
    return [WebFetch(**arguments)]


def _mcp(url: str = "", command: list[str] | None = None, **arguments: Any) -> list[Tool]:
    process = {key: arguments.pop(key) for key in ("env", "cwd") if key in arguments}
    if url and not command and not process:
        return mcp_tools(url, **arguments)
    if command and not url and "headers" not in arguments:
        try:
            from mcp import StdioServerParameters
        except ImportError as error:
            raise ImportError("an MCP server needs this package's `mcp` extra") from error
        return mcp_tools(StdioServerParameters(command=command[0], args=command[1:], **process), **arguments)
    raise ValueError("give either url, with any headers, or command, with any env and cwd")
