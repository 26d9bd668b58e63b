"""An agent of the OpenAI Agents SDK, whose tool is on a local MCP server."""

import sys
from pathlib import Path

from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from agents.mcp import MCPServerStdio

set_tracing_disabled(True)
SERVER = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py"))]}


async def agent(client, row):
    model = OpenAIChatCompletionsModel(model="policy", openai_client=client)
    async with MCPServerStdio(SERVER, client_session_timeout_seconds=120) as server:
        assistant = Agent(name="assistant", model=model, mcp_servers=[server])
        result = Runner.run_streamed(assistant, row["question"])
        async for _ in result.stream_events():
            pass
    return result.final_output
