"""Give LLM vendors back the opaque state that proxies and clients drop."""

from .edges.binding import RequestHandle, current_request
from .events import Event, EventKind
from .gateway.backends import Brave, SearXNG, Tavily, YouCom
from .gateway.fetch import WebFetch
from .gateway.mcp import mcp_tools
from .gateway.run import Caller, current_caller
from .gateway.search import Hit, SearchBackend, WebSearch
from .gateway.tools import Tool, ToolError
from .middleware import ToolCallPassthroughMiddleware
from .stores import MemoryStore, SQLiteStore, Store

__all__ = [
    "Brave",
    "Caller",
    "Event",
    "EventKind",
    "Hit",
    "MemoryStore",
    "RequestHandle",
    "SQLiteStore",
    "SearXNG",
    "SearchBackend",
    "Store",
    "Tavily",
    "Tool",
    "ToolCallPassthroughMiddleware",
    "ToolError",
    "WebFetch",
    "WebSearch",
    "YouCom",
    "current_caller",
    "current_request",
    "mcp_tools",
]
