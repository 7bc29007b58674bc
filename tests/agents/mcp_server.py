"""An MCP server with one tool, on standard input and output."""

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("docs")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def look_up(word: str) -> str:
    """Look a word up in the project's glossary."""
    return f"The glossary spells it {word[::-1]}."


if __name__ == "__main__":
    server.run()
