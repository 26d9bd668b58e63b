"""The task of grpo_tools.py, played by an agent on the plain `openai` client.

    python sft_train.py --task tools --output_dir checkpoints/tools_sft
    python grpo_tools.py --sft_model_path checkpoints/tools_sft --task examples/openai_agent.py

It tells the model what the built-in tool loop would, and so it gets the same gradient.
"""

import json
from collections.abc import Sequence
from typing import Any

import openai

import trierl
from trierl import Row

BUNDLED = trierl.load_task("tools")
TOOLS: Any = BUNDLED.tools


def call_tool(staff: Any, name: str, arguments: Any) -> str:
    if not (tool := TOOLS.bound(staff).get(name)):
        return str({"error": f"Tool {name} not found."})
    try:
        arguments = TOOLS.check_arguments(name, tool, arguments)
    except TypeError as error:
        return str({"error": f"{name}: {error}"})
    try:
        return str(tool(**arguments))
    except Exception as error:
        return str({"error": str(error)})


async def agent(client: openai.AsyncOpenAI, row: Row, examples: Sequence[Row] = ()) -> str:
    staff = TOOLS.environment()
    staff.reset(**row)
    messages: list[Any] = [*examples, {"role": "user", "content": row["question"]}]
    while True:
        try:
            reply = await client.chat.completions.create(
                model="policy", messages=messages, tools=TOOLS.schemas
            )
        except openai.BadRequestError:  # it is out of turns or of tokens, and has no answer
            return ""
        message: Any = reply.choices[0].message
        is_malformed = not message.tool_calls and "<tool_call>" in message.content
        if not message.tool_calls and not is_malformed:
            return message.content
        if reply.choices[0].finish_reason == "length":
            return ""
        messages.append(message)
        if is_malformed:
            error = str({"error": "The tool call is malformed."})
            messages.append({"role": "tool", "tool_call_id": "none", "content": error})
        for call in message.tool_calls or []:
            result = call_tool(staff, call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


TASK = trierl.agent_task(
    agent,
    rows=BUNDLED.generate,
    reward=BUNDLED.reward,
    solution=BUNDLED.solution,
    question=BUNDLED.question,
    max_turns=TOOLS.max_turns,
    max_new_tokens=BUNDLED.max_new_tokens,
)
