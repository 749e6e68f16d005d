"""Tools from an MCP server that the operator names. Nothing that a client sends is ever contacted."""

import json
import re
import zlib
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import anyio

from ..wire.values import Object, dump
from .run import Caller, current_run
from .tools import NAME, Tool, ToolError

_LISTING_SECONDS = 30
_NAME_LENGTH = 64  # the most that every vendor takes


class ServerTool(Tool):
    """A server must check its own input, so a schema that Python cannot apply is left to it."""

    label = ""
    own_name = ""
    """What the server calls it."""

    def _validator_for(self, schema: Object) -> Any:
        try:
            return super()._validator_for(schema)
        except Exception:  # such as an ECMAScript pattern, or a keyword from an older draft
            return super()._validator_for({})

    def _check(self, arguments: Object) -> None:
        try:
            super()._check(arguments)
        except ToolError:
            raise
        except Exception:  # some faults show only in use, such as a `$ref` to another document
            return


def mcp_tools(
    server: Any,
    *,
    only: Iterable[str] | None = None,
    prefix: str = "",
    label: str = "",
    headers: Mapping[str, str] | None = None,
    caller_headers: Callable[[Caller], Mapping[str, str]] | None = None,
) -> list[Tool]:
    """List a server's tools now, and return them for `tools=`.

    `server` is a Streamable HTTP URL, a command as a list, or the SDK's `StdioServerParameters`.
    A loop has one session, and shares it with no other request. `label` is the `server_label` by which a Responses
    client can ask for these tools. `caller_headers` gives more headers for each request.
    """
    if find_spec("mcp") is None:
        raise ImportError("mcp_tools needs this package's `mcp` extra")
    if prefix and not NAME.fullmatch(prefix):
        raise ValueError("prefix must be letters, digits, dots, dashes or underscores")
    if caller_headers and not (callable(caller_headers) and isinstance(server, str)):
        raise ValueError("caller_headers must be a function, and needs a server with a URL")

    def connect() -> AbstractAsyncContextManager[Any]:
        run = current_run()
        return _session(server, {**(headers or {}), **(caller_headers(run.caller) if run and caller_headers else {})})

    try:
        with ThreadPoolExecutor(1) as thread:  # servers import the app while their event loop runs
            listed = {tool.name: tool for tool in thread.submit(anyio.run, _list_tools, connect).result()}
    except Exception as error:
        raise ValueError(f"server: cannot list the MCP server's tools ({type(_cause(error)).__name__})") from None
    names = list(listed if only is None else only)
    if unknown := [name for name in names if name not in listed]:
        raise ValueError(f"only: the server has no tool {unknown[0]}; it has {', '.join(listed)}")
    renamed = _usable_names(listed, prefix)
    tools: list[Tool] = []
    for name in names:
        tool = ServerTool(
            renamed[name], listed[name].description or "", listed[name].input_schema, partial(_call, connect, name)
        )
        tool.label, tool.own_name = label, name
        tools.append(tool)
    return tools


def _usable_names(names: Collection[str], prefix: str) -> dict[str, str]:
    """A distinct name for each tool, whatever the order in which the server lists them."""
    usable = {name: prefix + name for name in names if NAME.fullmatch(prefix + name)}
    for name in sorted(set(names) - set(usable)):
        plain = re.sub(r"[^\w-]", "_", prefix + name, flags=re.ASCII)
        if not 0 < len(plain) <= _NAME_LENGTH or plain in usable.values():
            suffix = f"_{zlib.crc32(name.encode(errors='replace')):08x}"
            plain = plain[: _NAME_LENGTH - len(suffix)] + suffix
        usable[name] = plain
    return usable


def _cause(error: Exception) -> Exception:
    """The SDK's task groups wrap whatever goes wrong in a session."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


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
        # By the time a result fails its output schema the tool has run, and the model can still read it.
        yield await stack.enter_async_context(Client(server, validate_tool_results=False))


async def _list_tools(connect: Any) -> list[Any]:
    with anyio.fail_after(_LISTING_SECONDS):
        async with connect() as client:
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    return [tool for page in pages for tool in page.tools]


async def _call(connect: Any, name: str, /, **arguments: Any) -> str:
    from mcp import MCPError
    from mcp.types import CONNECTION_CLOSED

    run = current_run()
    try:
        async with nullcontext(await run.keep_open(connect)) if run else connect() as client:
            result = await client.call_tool(name, arguments)
    except Exception as error:
        cause = _cause(error)
        if run and (not isinstance(cause, MCPError) or cause.code == CONNECTION_CLOSED):
            run.drop(connect)
        # The model must not learn the server's URL, which can hold a key. The SDK names it in its own redirect error.
        if not isinstance(cause, MCPError) or cause.message.startswith("Redirect to "):
            raise cause from None
        details = "" if cause.data in (None, "") else f"\n{dump(cause.data).decode()}"
        raise ToolError(cause.message + details) from None
    texts = [text for text in map(_block_text, result.content) if text]
    if result.structured_content is not None and not _repeats(result.structured_content, texts):
        texts.append(dump(result.structured_content).decode())
    if result.is_error:
        raise ToolError("\n".join(texts))
    return "\n".join(texts)


def _block_text(block: Any) -> str:
    match block.type:
        case "text":
            return str(block.text)
        case "resource_link":
            link = f"[{block.title or block.name}]({block.uri})"
            return f"{link}: {block.description}" if block.description else link
        case "resource":
            return f"{block.resource.uri}\n{getattr(block.resource, 'text', '[binary content left out]')}"
        case _:
            return f"[{block.type} content left out]"


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Most servers send their data as text too, and the model should not pay for it twice."""
    values = list(map(_parsed, texts))
    if structured in values:
        return True
    # The Python SDK wraps what is not an object, and writes a text for each item of a list.
    wrapped = [texts, values, *texts, *values] if texts else []
    return any(structured == {"result": each} for each in wrapped)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
