"""Small chat templates that behave as those of published models do, and a tokenizer for them."""

from tokenizers import pre_tokenizers
from transformers import Qwen2Tokenizer

TURN = "<|im_start|>{{ m.role }}\n{{ BODY }}<|im_end|>\n"
GENERATE = "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
REPLY = "m.content.split('</think>')[-1].lstrip()"
LAST_THINKS = (
    "('<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' "
    f"if loop.last and m.role == 'assistant' else '') + {REPLY}"
)


def template(body="m.content", opening="", start=""):
    turns = "{% for m in messages %}" + TURN.replace("BODY", body) + "{% endfor %}"
    return start + turns + GENERATE.replace("OPENING", opening)


PLAIN = template()
# As Qwen3: earlier turns lose their reasoning, and thinking can be turned off.
SWITCHED = template(
    LAST_THINKS, "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '' }}"
)
# As DeepSeek-R1: the prompt opens the block, and every finished turn loses it.
OPENS_AND_DROPS = template(REPLY, "{{ '<think>\\n' }}")
OPENS_AND_KEEPS = template(LAST_THINKS, "{{ '<think>\\n' }}")
# As gpt-oss: a reply has a channel, after the generation prompt.
CHANNELS = template(
    "('<|channel|>analysis<|message|>' + m.thinking + '<|end|>' if m.thinking else '') "
    "+ ('<|channel|>final<|message|>' if m.role == 'assistant' else '') + m.content"
)
DATED = template(start="{{ strftime_now('%d %b %Y') }}")
CALLS = template(
    "m.content + (m.tool_calls[0].function | tojson if m.tool_calls else '')",
    start="{{ tools | tojson if tools else '' }}",
)


def chat_tokenizer(chat_template=PLAIN):
    """A token for each byte, in the class that transformers insists on for Qwen's models."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = Qwen2Tokenizer(vocab={piece: n for n, piece in enumerate(pieces)}, merges=[])
    tokenizer.add_special_tokens(
        {"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]}
    )
    tokenizer.chat_template = chat_template
    return tokenizer


def tool_template(call, reasoning="", opening=""):
    """`call` is the Jinja of a call `f`, and `reasoning` what a finished turn has of its own."""
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
    turn = "<|im_start|>{{ m.role }}\n" + reasoning + "{{ " + REPLY + " }}" + calls + "<|im_end|>\n"
    turns = "{% for m in messages %}" + turn + "{% endfor %}"
    return "{{ tools | tojson if tools else '' }}" + turns + GENERATE.replace("OPENING", opening)


JSON_CALL = "<tool_call>\n{{ {'name': f.name, 'arguments': f.arguments} | tojson }}\n</tool_call>"
XML_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
THOUGHT = "{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' if m.reasoning_content }}"
TOOL_TEMPLATES = {
    "hermes": tool_template(JSON_CALL, THOUGHT),
    "xml": tool_template(XML_CALL, THOUGHT),
    "llama": tool_template("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"),
    "drops": tool_template(JSON_CALL, opening="{{ '<think>\\n' }}"),  # rewrites its history
    "no tools": PLAIN,
    "none": None,
}
# As gpt-oss: channels, and no analysis in any turn once there is a final answer.
HARMONY = (
    "{{ tools | tojson if tools else '' }}"
    "{% set is_over = messages[-1].role == 'assistant' and not messages[-1].tool_calls %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}"
    "{% if m.thinking and (loop.last or not is_over) %}"
    "<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% for c in m.tool_calls or [] %} to=functions.{{ c.function.name }}<|channel|>commentary"
    "<|message|>{{ c.function.arguments | tojson }}{% else %}"
    "{{ '<|channel|>final<|message|>' if m.role == 'assistant' }}{{ m.content }}{% endfor %}"
    "<|im_end|>{% endfor %}{{ '<|im_start|>assistant' if add_generation_prompt }}"
)
TOOL_TEMPLATES["harmony"] = HARMONY
