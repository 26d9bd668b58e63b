"""A verifiers environment: tasks, a reward, and a harness that runs in this process.

verifiers' bundled harnesses would download uv and their own packages.
"""

import json

import verifiers.v1 as vf
from openai import AsyncOpenAI

__all__ = ["DoublingHarness", "DoublingTaskset"]

NUMBER = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "multiply", "parameters": NUMBER}}]


class DoublingData(vf.TaskData):
    answer: str


class DoublingTask(vf.Task[DoublingData]):
    @vf.reward(weight=1.0)
    async def is_right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == self.data.answer)


class DoublingTaskset(vf.Taskset[DoublingTask, vf.TasksetConfig]):
    def load(self):
        data = [DoublingData(idx=n, prompt="Double it.", answer="6") for n in range(20)]
        return [DoublingTask(own, self.config.task) for own in data]


class DoublingHarness(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data, **others):
        messages = [{"role": "user", "content": data.prompt}]
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            while messages[-1]["role"] != "assistant":
                fields = {"model": ctx.model, "messages": messages, "tools": TOOLS}
                message = (await client.chat.completions.create(**fields)).choices[0].message
                messages.append(message.model_dump(exclude_none=True))
                for call in message.tool_calls or []:
                    result = str(2 * json.loads(call.function.arguments)["a"])
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
