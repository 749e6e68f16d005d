"""Web search and fetch for Claude's clients on any Chat Completions vendor: the translating proxy, with two tools.

    SEARXNG_URL=http://127.0.0.1:8888 UPSTREAM_API_KEY=... UPSTREAM_MODEL=... uvicorn examples.search_gateway:app
    ANTHROPIC_BASE_URL=http://127.0.0.1:8000 claude

SearXNG must have `json` among its `search.formats`. `WebFetch` needs the `fetch` extra.
"""

import os

from asgi_toolcall_passthrough import SearXNG, ToolCallPassthroughMiddleware, WebFetch, WebSearch
from examples.starlette_translator import proxy

search = WebSearch(SearXNG(os.environ.get("SEARXNG_URL", "http://127.0.0.1:8888")))
app = ToolCallPassthroughMiddleware(proxy, tools=[search, WebFetch()])
