"""Give LLM vendors back the opaque state that proxies and clients drop."""

from .events import Event, EventKind
from .middleware import ToolCallPassthroughMiddleware
from .stores import MemoryStore, SQLiteStore, Store
from .taps.context import RequestHandle, current_request

__all__ = [
    "Event",
    "EventKind",
    "MemoryStore",
    "RequestHandle",
    "SQLiteStore",
    "Store",
    "ToolCallPassthroughMiddleware",
    "current_request",
]
