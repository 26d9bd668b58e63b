"""Compiled layers and CUDA graphs, as far as a CPU can show them."""

import re
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import trierl
from tests.every_script import train, write_model
from tests.helpers import (
    CUSTOM,
    Operations,
    assert_matches_stock,
    assert_same_samples,
    random_samples,
    tiny_model,
)
from trierl.engine import builtin, graphs, kernels, layers, triton_launch
from trierl.engine.kernels import COMPILE, GRAPHS
from trierl.engine.requests import Requests
from trierl.model import lora
from trierl.model.presets import character_tokenizer

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py does this for real")
HOST_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "unique_consecutive", "equal"}


@pytest.fixture(autouse=True)
def counter(monkeypatch):
    torch._dynamo.reset()
    layers._announce.cache_clear()
    monkeypatch.setattr(layers, "BACKEND", counting := CompileCounterWithBackend("aot_eager"))
    monkeypatch.setattr(graphs, "MIN_BATCH", 2)
    for name in (
        "_check_decode",
        "_check_trie",
        "_check_draw",
    ):  # slow in the interpreter; see test_kernels.py
        monkeypatch.setattr(kernels, name, lambda *args: None)
    return counting


@pytest.fixture
def no_launches(monkeypatch):
    """For tests of shapes alone: every kernel's outputs are zeros."""
    monkeypatch.setattr(triton_launch, "launch", lambda *args, **options: None)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    monkeypatch.setattr(torch, "empty_like", torch.zeros_like)


def fused_policy(kind="llama", parts=(COMPILE,), adapter=False, **options):
    model = tiny_model(kind, num_attention_heads=2, num_key_value_heads=1, eos_token_id=999)
    policy = trierl.Policy(model, character_tokenizer(), kernels="fused", **options)
    policy.kernels.parts += parts
    if adapter:
        pytest.importorskip("peft")
        lora.add_lora(model, 2, 4, [], 0)
        for weight in lora.adapter_weights(model).values():
            weight.normal_(std=0.1)
    return policy


def assert_samples_as_plain(policy, prompts=("ab", "cde"), **how):
    plain = trierl.Policy(policy.model, policy.tokenizer, packing="none")
    how = {"max_new_tokens": 4, **how}
    assert_same_samples(*(trierl.sample(x, prompts, **how) for x in (policy, plain)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"kind": "gemma2"}, {"kind": "gpt2"}, {"adapter": True, "gradient_checkpointing": True}],
    ids=str,
)
def test_compiled_layers_match_the_stock_model_and_leave_it_stock(options, counter):
    policy = fused_policy(**options)
    assert_matches_stock(policy, random_samples(0, count=3))
    assert_samples_as_plain(policy)
    assert COMPILE in policy.kernels  # a graph break would have dropped it
    assert counter.frame_count >= 2
    for module in policy.model.modules():
        assert "forward" not in vars(module) and module._compiled_call_impl is None


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_twenty_steps_of_varied_lengths_compile_two_graphs(bf16, counter, no_launches):
    policy, rng = fused_policy(bf16=bf16, token_budget=200), np.random.default_rng(0)
    old, optimizer = policy.frozen_copy(), trierl.Optimizer(policy, grad_clip=1, weight_decay=0)
    for step in range(20):
        old.copy_from(policy)
        prompts = [f"{n}" * rng.integers(1, 90) for n in range(rng.integers(1, 6))]
        how = {"max_new_tokens": int(rng.integers(2, 12)), "samples_per_prompt": 1 + step % 5}
        for batch in policy.pack(trierl.sample(old, prompts, step=step, **how)):
            policy.logprobs(batch).sum().backward()
        optimizer.step(1e-4)
        assert counter.frame_count == 2  # one decodes and one trains, in every layer
    assert COMPILE in policy.kernels


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_neither_decoding_nor_a_training_pass_waits_for_the_host(kind, monkeypatch, no_launches):
    policy, looks, decode = fused_policy(kind, parts=()), [], builtin.BuiltinSampler._decode
    policy.model.config.pad_token_id = 0

    def watched(*args):
        with Operations() as operations:
            looks.append(operations.names)
            decode(*args)

    monkeypatch.setattr(builtin.BuiltinSampler, "_decode", watched)
    samples = trierl.sample(policy, ["ab", "c"], max_new_tokens=49, top_k=50, top_p=0.9)
    assert [Counter(names)["decode"] for names in looks] == [2 * 16] * 3  # layers, and tokens
    (batch,) = policy.pack(samples)
    with Operations() as training:
        policy.logprobs(batch).sum().backward()
    assert "trie_backward" in training.names
    assert HOST_WAITS.isdisjoint(sum(looks, training.names))


def test_the_host_reads_tokens_back_once_for_sixteen(monkeypatch, no_launches):
    reads, append = [], Requests.append
    monkeypatch.setattr(Requests, "append", lambda *x: reads.append(len(x[2])) or append(*x))
    trierl.sample(fused_policy(parts=()), ["ab"], max_new_tokens=40, samples_per_prompt=3)
    assert reads == [1, 16, 16, 7]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["no compiler", "wrong values", "wrong gradient"])
def test_a_compiler_that_fails_or_differs_is_dropped_in_one_line(fault, monkeypatch, capsys):
    def backend(graph, inputs):
        if fault == "no compiler":
            raise RuntimeError("no working C++ compiler")
        if fault == "wrong values":
            return lambda *args: [1.1 * x for x in graph(*args)]
        return lambda *args: [2 * x - x.detach() for x in graph(*args)]

    monkeypatch.setattr(layers, "BACKEND", backend)
    policy = fused_policy()
    assert_matches_stock(policy, random_samples(0, count=2))
    assert_samples_as_plain(policy)
    announcement, line = capsys.readouterr().err.splitlines()
    assert announcement.startswith("compiling the layers for training")
    assert line.startswith("warning: going on without compiled layers")


def with_fault(fault):
    """A compiler whose graphs give `fault(output)`."""

    def backend(graph, inputs):
        return lambda *args: [fault(x) if x.dim() == 3 else x for x in graph(*args)]

    return backend


@pytest.mark.parametrize("is_padding", [False, True])
def test_in_bf16_one_wrong_row_shows_beside_huge_padding_rows(is_padding, monkeypatch):
    def fault(output):
        wrong = torch.arange(output.shape[1])[:, None] == (3 if is_padding else 1)
        return output * torch.where(wrong, 1.2, 1.0).to(output.dtype)

    monkeypatch.setattr(layers, "BACKEND", with_fault(fault))
    policy = fused_policy(bf16=True).frozen_copy()
    policy.model.get_input_embeddings().weight[0] *= 3000  # as a real model's first position is
    trierl.sample(policy, ["ab", "cd", "ef"], max_new_tokens=2)  # a batch of 4
    assert (COMPILE in policy.kernels) == is_padding


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [None, "lora_A", "input_layernorm"])
def test_in_bf16_one_wrong_gradient_shows_even_in_a_new_adapter(wrong, monkeypatch):
    pytest.importorskip("peft")

    def backend(graph, inputs):
        names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        is_wrong = [bool(wrong) and wrong.lower() in name.lower() for name in names]
        assert any(is_wrong) or not wrong
        return lambda *args: graph(
            *(
                x + 0.5 * (x - x.detach()) if bad else x
                for x, bad in zip(args, is_wrong, strict=True)
            )
        )

    monkeypatch.setattr(layers, "BACKEND", backend)
    policy = fused_policy(bf16=True)
    if wrong != "input_layernorm":
        lora.add_lora(policy.model, 2, 4, [], 0)
    before = dict(policy.model.named_parameters())
    with patch("trierl.engine.kernels.warn") as warn:
        policy.logprobs(policy.pack(random_samples(0, count=2))[0])
    assert ["off from the plain" in call.args[0] for call in warn.mock_calls] == [True] * bool(
        wrong
    )
    assert all(before[name] is weight for name, weight in policy.model.named_parameters())


@pytest.mark.slow
@pytest.mark.parametrize("own", ["", "--lora_rank 2"])
def test_a_whole_run_with_its_scores_compiles_two_graphs_and_says_so(
    own, counter, no_launches, monkeypatch, capsys
):
    pytest.importorskip("peft")
    parts = kernels.DECODE, kernels.TRIE, COMPILE
    monkeypatch.setattr("trierl.model.policy.choose_kernels", lambda *x: kernels.Kernels(*parts))
    write_model(tiny_model("llama"))
    train(CUSTOM, own, "--precision bf16 --eval_interval 1 --eval_limit 2")
    said = capsys.readouterr().err
    assert Path("run/result.json").exists() and "going on with" not in said
    assert re.findall(r"compiling the layers for (\w+)", said) == ["decoding", "training"]
    assert counter.frame_count == 2


class TracedGraph:
    """Like a CUDA graph, it repeats fixed operations on the tensors that it was captured with."""

    def __init__(self, run):
        self.traced = make_fx(run)()
        self.output = [torch.zeros_like(x) for x in self.traced()]

    def replay(self):
        torch._foreach_copy_(self.output, self.traced())

    def pool(self):
        return None


@pytest.fixture
def captured(monkeypatch):
    made = []

    def capture(run, device, pool):
        made.append(TracedGraph(run))
        return made[-1], made[-1].output

    monkeypatch.setattr(graphs, "warm_up", lambda run, device: run())
    monkeypatch.setattr(graphs, "capture", capture)
    return made


@pytest.mark.slow
def test_a_graph_outlives_the_cache_and_follows_the_weights(captured):
    policy = fused_policy(parts=[GRAPHS])
    assert_samples_as_plain(policy)
    with torch.no_grad():
        policy.model.model.layers[0].mlp.up_proj.weight.mul_(2)
    assert_samples_as_plain(policy, ["wxyz"])
    assert len(captured) == 1
    for weight in policy.model.parameters():
        weight.data = weight.data * 1.5  # at a new address
    assert_samples_as_plain(policy)
    assert_samples_as_plain(policy, ["a longer prompt", "b", "c"])
    assert len(captured) == 3 and GRAPHS in policy.kernels


def test_a_graph_that_differs_is_dropped_in_one_line(captured, monkeypatch, capsys):
    monkeypatch.setattr(TracedGraph, "replay", lambda graph: None)
    assert_samples_as_plain(fused_policy(parts=[GRAPHS]))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: going on without CUDA graphs")
