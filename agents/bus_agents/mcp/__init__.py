"""`bus mcp`: the team's tools for any MCP client."""
