"""A model that is merged and written a shard at a time."""

import json
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import trierl
from tests.every_script import SFT, train, write_model
from tests.helpers import run_script, tiny_model, weights_of
from tests.model.test_models import write_multimodal
from trierl.model import lora, saving
from trierl.run.damage import find_damage

pytest.importorskip("peft")

EXPERTS = {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "tied": lambda: write_model(tiny_model("qwen2", tie_word_embeddings=True)),
    "gpt2": write_model,
    "adapted experts": lambda: write_model(tiny_model("glm4_moe", **EXPERTS)),
    "multimodal": lambda: write_multimodal("gemma4/E2B"),
}


def adapted(**options):
    policy = trierl.load_policy("model", device="cpu", frozen=True, **options)
    lora.add_lora(policy.model, 2, 4, [], 0)
    for weight in lora.adapter_weights(policy.model).values():
        weight.normal_(std=0.1)
    return policy


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {"precision": "fp16"}) for kind in MODELS), ("tied", {"load_in_4bit": True})],
    ids=str,
)
def test_shards_hold_the_tensors_of_one_file(kind, options, dtype, monkeypatch):
    if "load_in_4bit" in options:
        pytest.importorskip("bitsandbytes")
    MODELS[kind]()
    policy = adapted(**options)
    saving.save_merged(policy, Path("whole"), dtype)
    monkeypatch.setattr(saving, "SHARD_BYTES", 1)
    saving.save_merged(policy, Path("shards"), dtype)

    files = {file.name: load_file(file) for file in Path("shards").glob("*.safetensors")}
    tensors = {name: x for held in files.values() for name, x in held.items()}
    assert len(files) > 2 and sum(map(len, files.values())) == len(tensors)
    torch.testing.assert_close(tensors, weights_of("whole"), rtol=0, atol=0)
    index = json.loads(Path("shards/model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: file for file, held in files.items() for name in held}
    whole, shards = (type(policy.model).from_pretrained(x) for x in ("whole", "shards"))
    torch.testing.assert_close(shards.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_one_shard_is_freed_before_the_next_is_merged(monkeypatch):
    write_model(tiny_model("llama", num_hidden_layers=6))
    policy, merge, made, held = adapted(), lora._merged, [], []

    def watched(layer):
        weight = merge(layer)
        made.append(weakref.ref(weight))
        held.append(sum(x().nbytes for x in made if x() is not None))
        return weight

    layer_bytes = sum(x.nbytes for x in policy.model.model.layers[0].parameters())
    monkeypatch.setattr(lora, "_merged", watched)
    monkeypatch.setattr(saving, "SHARD_BYTES", 2 * layer_bytes)
    saving.save_merged(policy, Path("saved"))
    assert len(made) == 6 * 7 and layer_bytes < max(held) <= 2 * layer_bytes


def test_a_run_in_shards_is_a_start_and_a_lost_shard_is_noticed(monkeypatch):
    monkeypatch.setattr(saving, "SHARD_BYTES", 1)
    train(SFT, "--lora_rank 2 --eval_interval 1 --eval_limit 1", run="first")
    train(SFT, "--lora_rank 2 --model_name first/best")
    assert find_damage(Path("first/best")) is None
    next(Path("first/best").glob("model-00002-*")).unlink()
    assert "damaged" in find_damage(Path("first/best"))


def test_a_checkpoint_in_one_file_is_whole_beside_one_in_shards(monkeypatch):
    train(SFT, "--lora_rank 2 --model_name gpt-nano")  # a preset's checkpoints are merged
    monkeypatch.setattr(saving, "SHARD_BYTES", 1)
    run_script(SFT, "--resume --output_dir run --max_steps 2")
    assert [find_damage(Path(f"run/checkpoint-{step}")) for step in (1, 2)] == [None, None]
    Path("run/checkpoint-2/model.safetensors.index.json").unlink()
    assert "index.json is missing" in find_damage(Path("run/checkpoint-2"))
