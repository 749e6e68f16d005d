"""Tools from an MCP server that the operator names. Nothing that a client sends is ever contacted."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import anyio

from ..wire.values import dump
from .tools import Tool, ToolError

_LISTING_SECONDS = 30


def mcp_tools(
    server: Any, *, only: Iterable[str] | None = None, prefix: str = "", headers: Mapping[str, str] | None = None
) -> list[Tool]:
    """List a server's tools now, and return them for `tools=`.

    `server` is a Streamable HTTP URL, a command as a list, or the SDK's `StdioServerParameters`.
    Each call has a session of its own, so no state passes between tenants.
    """
    if find_spec("mcp") is None:
        raise ImportError("mcp_tools needs this package's `mcp` extra")
    connect = partial(_session, server, headers)
    try:
        with ThreadPoolExecutor(1) as thread:  # servers import the app while their event loop runs
            listed = {tool.name: tool for tool in thread.submit(anyio.run, _list_tools, connect).result()}
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise ValueError(f"server: cannot list the MCP server's tools ({type(error).__name__})") from None
    names = list(listed if only is None else only)
    if unknown := [name for name in names if name not in listed]:
        raise ValueError(f"only: the server has no tool {unknown[0]}; it has {', '.join(listed)}")
    return [
        Tool(prefix + name, listed[name].description or "", listed[name].input_schema, partial(_call, connect, name))
        for name in names
    ]


@asynccontextmanager
async def _session(server: Any, headers: Mapping[str, str] | None) -> AsyncIterator[Any]:
    import httpx2
    from mcp import Client, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client

    async with AsyncExitStack() as stack:
        if isinstance(server, str):
            http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
            server = streamable_http_client(server, http_client=http)
        elif isinstance(server, Sequence):
            server = StdioServerParameters(command=str(server[0]), args=[str(word) for word in server[1:]])
        yield await stack.enter_async_context(Client(server))


async def _list_tools(connect: Any) -> list[Any]:
    with anyio.fail_after(_LISTING_SECONDS):
        async with connect() as client:
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    return [tool for page in pages for tool in page.tools]


async def _call(connect: Any, name: str, /, **arguments: Any) -> str:
    async with connect() as client:
        result = await client.call_tool(name, arguments)
    texts = [
        getattr(getattr(block, "resource", block), "text", None) or f"[{block.type} content left out]"
        for block in result.content
        if getattr(block, "text", None) != ""
    ]
    text = "\n".join(texts) or ("" if result.structured_content is None else dump(result.structured_content).decode())
    if result.is_error:
        raise ToolError(text)
    return text
