import json
import runpy
import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from trierl import Policy, Sample
from trierl.engine.scheduler import Scheduler
from trierl.model.presets import character_tokenizer
from trierl.run.order import Order

ROOT = Path(__file__).resolve().parents[1]
GRPO = "grpo_name_reversal.py"
GAME, WORD, TAXI = "ppo_24game.py", "ppo_target_word.py", "ppo_taxi.py"
CUSTOM, COUNTDOWN = "grpo_custom.py", "grpo_countdown.py"
QUIET = "--report_to none --device cpu"

SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
LLAMA_SHAPE = {**SHAPE, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
EXACT = {
    "gpt2": SHAPE,  # with its default dropout of 0.1
    "llama": LLAMA_SHAPE,
    "qwen2": LLAMA_SHAPE,
    "qwen3": LLAMA_SHAPE,
    "gpt_neox": {**SHAPE, "intermediate_size": 48},
    "mixtral": {**LLAMA_SHAPE, "num_local_experts": 3},
    "mistral": {**LLAMA_SHAPE, "sliding_window": 9},
    "gemma2": {
        **LLAMA_SHAPE,
        "sliding_window": 9,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
        "attn_implementation": "eager",
    },
    "gemma3_text": {
        **LLAMA_SHAPE,
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
HYBRID = {
    "lfm2": {**LLAMA_SHAPE, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        **LLAMA_SHAPE,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}
INEXACT = {
    "gpt_neo": {**SHAPE, "attention_types": [[["global", "local"], 1]], "window_size": 9},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mpt": {"d_model": 32, "n_layers": 2, "n_heads": 4},
    "granite": {**LLAMA_SHAPE, "logits_scaling": 4.0},
}


def tiny_model(kind, **overrides):
    torch.manual_seed(0)
    settings = {**{**EXACT, **HYBRID, **INEXACT}.get(kind, LLAMA_SHAPE), **overrides}
    attention = settings.pop("attn_implementation", None)
    tokens = {"vocab_size": 257, "eos_token_id": 256, "bos_token_id": None, "pad_token_id": None}
    # Wide initial weights, so that attending to a wrong token shows.
    config = AutoConfig.for_model(kind, **{**tokens, "initializer_range": 0.2, **settings})
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def tiny_policy(kind="llama", **options):
    return Policy(tiny_model(kind), character_tokenizer(), **options)


def fixed_policy(logits, stop_ids=(256,), vocab_size=257, **options):
    """A real GPT-2 whose logits are `logits` (token: value) everywhere, and tiny for the rest."""
    model = tiny_model("gpt2", tie_word_embeddings=False, vocab_size=vocab_size)
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.zero_()[0] = 1
        model.lm_head.weight[:, 0] = -1000.0 if logits else 0.0
        for token, value in logits.items():
            model.lm_head.weight[token, 0] = value
    model.generation_config.eos_token_id = list(stop_ids)
    return Policy(model, character_tokenizer(), **options)


def watch_preemptions(monkeypatch):
    """How many requests each decoding step has sent back to wait."""
    counts, schedule = [], Scheduler.schedule_decode

    def watched(scheduler):
        before, batch = len(scheduler.running), schedule(scheduler)
        counts.append(before - len(batch.requests))
        return batch

    monkeypatch.setattr(Scheduler, "schedule_decode", watched)
    return counts


def stopping_policy(kind="llama", every=20, device="cpu", **options):
    """Its samples end at many lengths."""
    model = tiny_model(kind).to(device)
    model.generation_config.eos_token_id = list(range(0, 256, every))
    return Policy(model, character_tokenizer(), **options)


def watch_widths(policy):
    """The number of positions in each forward pass from now on."""
    widths, embedding = [], policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].numel()))
    return widths


def assert_same_samples(ours, plain):
    for first, second in zip(ours, plain, strict=True):
        assert (first.completion_ids, first.text) == (second.completion_ids, second.text)
        assert first.stop_reason == second.stop_reason
        assert first.logprobs == pytest.approx(second.logprobs, abs=1e-3)
        assert first.entropy == pytest.approx(second.entropy, abs=1e-2)
        np.testing.assert_array_equal(first.candidates, second.candidates)


class Operations(TorchDispatchMode):
    """Notes each operation that runs, and the largest tensor that one makes."""

    def __init__(self):
        super().__init__()
        self.names, self.largest_made = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.names.append(str(function).split(".")[1])
        returned = function._schema.returns
        if torch.is_tensor(result) and returned[0].alias_info is None:
            size = (result.values() if result.layout == torch.sparse_csr else result).numel()
            self.largest_made = max(self.largest_made, size)
        return result


def random_samples(seed, count=24, longest=30):
    """Sequences that branch off each other anywhere, with repeats and prefixes among them."""
    rng = np.random.default_rng(seed)
    sequences = [()]
    for _ in range(count):
        parent = sequences[rng.integers(len(sequences))]
        stem = parent[: rng.integers(len(parent) + 1)]
        length = rng.integers(max(2, len(stem)), longest + 1)
        sequences.append(stem + tuple(rng.integers(4, size=length - len(stem)).tolist()))
    sequences += [sequences[1], sequences[2][:2]]
    cuts = [(ids, rng.integers(1, len(ids))) for ids in sequences[1:]]
    return [Sample(ids[:cut], ids[cut:]) for ids, cut in cuts]


def stock_logprobs(model, sample, temperature=1.0):
    """The oracle: one unpadded row through the stock forward pass."""
    ids = torch.tensor([sample.prompt_ids + sample.completion_ids], device=model.device)
    logits = model(input_ids=ids).logits[0, len(sample.prompt_ids) - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(1, ids[0, len(sample.prompt_ids) :, None])[:, 0]


def stock_outputs(model, sample, temperature=1.0):
    """The oracle's log-probs, entropies and hidden states, among any top k of the sample."""
    ids = torch.tensor([sample.prompt_ids + sample.completion_ids], device=model.device)
    own = slice(len(sample.prompt_ids) - 1, -1)
    logits = model(input_ids=ids).logits[0, own] / temperature
    if sample.candidates is not None:
        kept = torch.as_tensor(sample.candidates, device=model.device)
        logits = logits + torch.full_like(logits, -1e9).scatter(1, kept, 0.0)
    distribution = torch.distributions.Categorical(logits=logits)
    hidden = model.base_model(input_ids=ids).last_hidden_state[0, own]
    return distribution.log_prob(ids[0, len(sample.prompt_ids) :]), distribution.entropy(), hidden


def packed_logprobs(policy, samples, per_token=None):
    """Log-probs, or `per_token` of each batch, in the order of `samples`."""
    by_sample = {}
    for batch in policy.pack(samples):
        logprobs = (per_token or policy.logprobs)(batch)
        for index in batch.sample_index.unique().tolist():
            by_sample[index] = logprobs[batch.sample_index == index]
    return torch.cat([by_sample[index] for index in range(len(samples))])


def values_and_gradient(policy, logprobs):
    weights = torch.randn(len(logprobs), generator=torch.Generator().manual_seed(1))
    gradients = torch.autograd.grad(
        (logprobs * weights.to(logprobs.device)).mean(),
        [weight for weight in policy.model.parameters() if weight.requires_grad],
        materialize_grads=True,
    )
    return logprobs.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_matches_stock(policy, samples):
    stock = torch.cat([stock_logprobs(policy.model, s, policy.temperature) for s in samples])
    expected = values_and_gradient(policy, stock)
    actual = values_and_gradient(policy, packed_logprobs(policy, samples))
    assert expected[1].abs().max() > 1e-3
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def assert_logits_match_stock(policy, samples):
    """With the log-probs of the same pass."""

    def stock(sample):
        ids = torch.tensor([sample.prompt_ids + sample.completion_ids])
        logits = policy.model(input_ids=ids).logits[0, len(sample.prompt_ids) - 1 : -1]
        logprobs = stock_logprobs(policy.model, sample, policy.temperature)
        return torch.column_stack([logits, logprobs])

    def ours(batch):
        output = policy.outputs(batch, logits=True)
        return torch.column_stack([output.logits, output.logprobs])

    expected = values_and_gradient(policy, torch.cat([stock(x) for x in samples]).flatten())
    actual = values_and_gradient(policy, packed_logprobs(policy, samples, ours).flatten())
    assert expected[1].abs().max() > 1e-3
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def command(script, *words):
    """Strings are split on spaces, and paths are kept whole."""
    parts = [word.split() if isinstance(word, str) else [str(word)] for word in words]
    return [str(ROOT / script), *(part for group in parts for part in group)]


def run_script(script, *words):
    argv = command(script, *words)
    with patch.object(sys, "argv", argv):
        runpy.run_path(argv[0], run_name="__main__")


def error_of(capsys, script, *words):
    """The one line that a failing command prints as its error."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run_script(script, *words)
    assert stop.value.code
    message = stop.value.code if isinstance(stop.value.code, str) else capsys.readouterr().err
    assert message.startswith("error: ")
    assert len(message.strip().splitlines()) == 1
    return message


def eval_json(capsys, *words):
    capsys.readouterr()
    run_script("eval.py", *words, "--json --device cpu")
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def weights_of(folder):
    return load_file(Path(folder) / "model.safetensors")


def wait_for_steps(process, steps):
    log = Path("run/metrics.jsonl")
    while not log.exists() or log.read_text().count("\n") < steps:
        assert process.poll() is None
        time.sleep(0.002)


def assert_same_run(first, second):
    for name in ("final", "best"):
        torch.testing.assert_close(
            weights_of(first / name), weights_of(second / name), rtol=0, atol=0
        )
    untimed = [
        [{k: v for k, v in line.items() if "time/" not in k} for line in read_jsonl(path)]
        for path in (first / "metrics.jsonl", second / "metrics.jsonl")
    ]
    assert untimed[0] == untimed[1]
    for name in ("samples.jsonl", "dev_samples.jsonl"):
        assert read_jsonl(first / name) == read_jsonl(second / name)


NOISY_TASK = """
import os, re, signal, subprocess, sys, time
from pathlib import Path
import trierl

def reward(row, text):
    FAULT
    return float(sum(text.encode()) % 3)

TASK = trierl.Task(
    source=__file__,
    fields=("name",),
    generate=lambda seed: [{"name": "n" * (n % 5) + str(n)} for n in range(40)],
    prompt=lambda row: f"Say {row['name']}: ",
    solution=lambda row: row["name"],
    reward=reward,
)
"""


def write_noisy_task(fault="pass"):
    """task.py, whose rewards differ even for a new model. Its reward first runs `fault`."""
    Path("task.py").write_text(NOISY_TASK.replace("FAULT", fault))


def rows_for_step(rows, batch_size, seed, step, full_batches=False):
    """The rows of a task that is no mixture."""
    return Order(None, rows, seed).rows_for_step(batch_size, step, full_batches=full_batches)


def full_rows_for_step(rows, batch_size, seed, step):
    return rows_for_step(rows, batch_size, seed, step, full_batches=True)
