"""From a conversation to the text that a model reads."""

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trierl.core.chat import Chat
from trierl.core.errors import UserError, summarize


def is_templated(tokenizer: PreTrainedTokenizerBase, prompt: str) -> bool:
    return isinstance(prompt, Chat) and prompt.uses_template and bool(tokenizer.chat_template)


def render(tokenizer: PreTrainedTokenizerBase, prompt: str) -> str:
    """The prompt with every special token that it needs spelled out."""
    if not isinstance(prompt, Chat):
        return prompt
    if not is_templated(tokenizer, prompt):
        bos = tokenizer.bos_token
        adds_bos = bos and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        return bos + prompt if adds_bos and not prompt.startswith(bos) else str(prompt)
    try:
        return str(
            tokenizer.apply_chat_template(
                prompt.messages, add_generation_prompt=True, tokenize=False
            )
        )
    except TemplateError as error:
        raise UserError(
            f"the model's chat template refuses the prompt {prompt[:80]!r} ({summarize(error)})"
        ) from error


def end_of_turn(tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> int:
    """The stop token that the chat template puts after an answer, which may not be end-of-text."""
    exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
    ending = str(tokenizer.apply_chat_template(exchange, tokenize=False)).rpartition("Goodbye")[2]
    ids = tokenizer(ending, add_special_tokens=False)["input_ids"]
    return next((token for token in ids if token in stop_ids), stop_ids[0])
