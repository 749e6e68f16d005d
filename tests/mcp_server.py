"""A real MCP server, over stdio when run as a script."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("arithmetic")


@server.tool()
def divide(a: int, name: int) -> float:
    """Divide a by name."""
    return a / name


if __name__ == "__main__":
    server.run()
