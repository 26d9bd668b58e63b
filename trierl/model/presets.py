"""Small GPT-2 models with new weights and a character-level tokenizer: nothing to download."""

from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

PRESETS = {
    "gpt-nano": {"n_layer": 3, "n_head": 3, "n_embd": 48},
    "gpt-micro": {"n_layer": 4, "n_head": 4, "n_embd": 128},
    "gpt-mini": {"n_layer": 6, "n_head": 6, "n_embd": 192},
}


def character_tokenizer() -> PreTrainedTokenizerFast:
    """One token per UTF-8 byte: an ASCII character is one token, and no character is unknown."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


def build_preset(
    name: str, vocabulary: Sequence[str] = ()
) -> tuple[GPT2LMHeadModel, PreTrainedTokenizerFast]:
    """Each string in `vocabulary` becomes one token; where several fit, the longest is used."""
    tokenizer = character_tokenizer()
    tokenizer.add_tokens(list(vocabulary))
    config = GPT2Config.from_dict(
        {
            **PRESETS[name],
            "vocab_size": len(tokenizer),
            "n_positions": 1024,
            "activation_function": "gelu",
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
            **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
        }
    )
    return GPT2LMHeadModel(config), tokenizer
