"""`trierl.train` on a loaded model that has a peft adapter."""

import copy
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import trierl
from tests.cli.test_api import ROWS, noisy
from tests.cli.test_api import train as train_any
from tests.helpers import tiny_model, weights_of
from trierl.model.presets import character_tokenizer

peft = pytest.importorskip("peft")
ADAPTED = {f"model.layers.{n}.self_attn.q_proj.weight" for n in range(2)}


def lora_config(**settings):
    return peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"], **settings)


def adapted_model(**settings):
    return peft.get_peft_model(tiny_model("llama"), lora_config(**settings))


def train(model, **flags):
    quick = {"max_steps": 1, "eval_interval": 0, "test_limit": 0, **flags}
    return train_any(model_name=model, tokenizer=character_tokenizer(), **quick)


def logits_of(model):
    return model.eval()(input_ids=torch.arange(8)[None]).logits


def changed_weights():
    start, final = tiny_model("llama").state_dict(), weights_of("run/final")
    return {name for name in final if not torch.equal(final[name], start[name])}


def test_a_new_adapter_is_trained_as_its_folder_would_be_and_is_left_as_it_was():
    tiny_model("llama").save_pretrained("base"), character_tokenizer().save_pretrained("base")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), lora_config())
    model.save_pretrained("adapter")
    before = copy.deepcopy(model.state_dict())
    train(model, learning_rate=None, test_limit=1)
    assert changed_weights() == ADAPTED
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.peft_config["default"].base_model_name_or_path == "base"

    named = {"model_name": "adapter", "lora_rank": 2, "learning_rate": None, "output_dir": "named"}
    train_any(**named, max_steps=1, eval_interval=0, test_limit=0)
    torch.testing.assert_close(weights_of("run/final"), weights_of("named/final"), atol=0, rtol=0)
    theirs = peft.PeftModel.from_pretrained(tiny_model("llama"), "run/final/adapter")
    assert (theirs.peft_config["default"].r, theirs.peft_config["default"].lora_alpha) == (2, 6)
    merged = AutoModelForCausalLM.from_pretrained("run/final")
    torch.testing.assert_close(logits_of(theirs), logits_of(merged), atol=1e-5, rtol=1e-4)


def test_its_run_resumes_exactly_and_without_the_model_even_when_moved():
    train(adapted_model(), max_steps=2, lr_schedule="constant", output_dir="straight")
    train(adapted_model(), lr_schedule="constant")
    Path("run").rename("moved")
    trierl.train(resume=True, output_dir="moved", data=ROWS, reward=noisy, max_steps=2)
    ends = weights_of("moved/final"), weights_of("straight/final")
    torch.testing.assert_close(*ends, atol=0, rtol=0)


def added_by_transformers():
    model = tiny_model("llama")
    model.add_adapter(lora_config(init_lora_weights=False), "mine")
    return model


def merged_in_place():
    model = adapted_model(init_lora_weights=False, use_rslora=True)
    model.merge_adapter()
    return model


@pytest.mark.parametrize(
    "make",
    [added_by_transformers, merged_in_place, lambda: adapted_model(init_lora_weights="pissa")],
    ids=["add_adapter", "merge_adapter", "pissa"],
)
def test_training_starts_from_what_the_loaded_model_computes(make):
    model = make()
    train(model, learning_rate=1e-12)
    final = AutoModelForCausalLM.from_pretrained("run/final")
    torch.testing.assert_close(logits_of(final), logits_of(model), atol=1e-4, rtol=1e-4)
    assert json.loads(Path("run/final/adapter/adapter_config.json").read_text())["r"] == 2


@pytest.mark.parametrize(("is_frozen", "rank"), [(False, 0), (True, None), (False, 4)])
def test_an_adapter_that_is_frozen_or_of_another_rank_is_merged(is_frozen, rank):
    model = adapted_model(init_lora_weights=False).requires_grad_(False) if is_frozen else None
    model = model or adapted_model(init_lora_weights=False)
    train(model, lora_rank=rank)
    merged = dict(model.merge_and_unload().state_dict())
    torch.testing.assert_close(weights_of("run/start"), merged, atol=0, rtol=0)
    assert "model.layers.0.mlp.up_proj.weight" in changed_weights()
    assert ("model.norm.weight" in changed_weights()) == (not rank)


@pytest.mark.parametrize(
    "config",
    [
        lora_config(use_dora=True),
        lora_config(modules_to_save=["lm_head"]),
        peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]),
    ],
    ids=["dora", "modules_to_save", "ia3"],
)
def test_any_other_trainable_adapter_is_refused(config):
    with pytest.raises(trierl.UserError, match=r"plain LoRA.*lora_rank=0"):
        train(peft.get_peft_model(tiny_model("llama"), config))
    assert not Path("run").exists()
