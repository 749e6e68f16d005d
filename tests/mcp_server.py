"""A real MCP server, over stdio when run as a script."""

import itertools

from mcp import MCPError, types
from mcp.server import Server
from mcp.server.mcpserver import MCPServer

server = MCPServer("arithmetic")


@server.tool()
def divide(a: int, name: int) -> float:
    """Divide a by name."""
    return a / name


@server.tool()
def factors(a: int) -> list[int]:
    """The numbers that divide a."""
    return [each for each in range(1, a + 1) if a % each == 0]


calls = itertools.count(1)


@server.tool()
def count() -> str:
    """How many times this process has been asked."""
    return f"call {next(calls)}"


def scripted(tools, reply=None):
    """An app that lists `tools`. A call gets `reply`, a result or an error, or else the name that the server saw."""

    async def list_tools(context, params):
        return types.ListToolsResult.model_validate({"tools": tools})

    async def call_tool(context, params):
        if isinstance(reply, MCPError):
            raise reply
        return types.CallToolResult.model_validate(reply or {"content": [{"type": "text", "text": params.name}]})

    return Server("scripted", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app()


if __name__ == "__main__":
    server.run()
