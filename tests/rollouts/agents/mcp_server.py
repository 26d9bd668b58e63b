"""An MCP server with one tool, over standard input and output."""

from mcp.server import MCPServer

server = MCPServer("arithmetic", log_level="ERROR")


@server.tool()
def multiply(a: int, b: int = 2) -> int:
    """Multiply."""
    return a * b


if __name__ == "__main__":
    server.run()
