"""LangChain's own tool-calling agent, as a plain function."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI


def multiply(a: int, b: int = 2) -> int:
    """Multiply."""
    return a * b


def agent(client, row):
    model = ChatOpenAI(model="policy", base_url=str(client.base_url), api_key=client.api_key)
    result = create_agent(model, [multiply]).invoke({"messages": [("user", row["question"])]})
    return result["messages"][-1].content
