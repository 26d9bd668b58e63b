"""A model that is done with is freed before the next is read, and not at some later collection."""

import gc
import weakref

import pytest

from tests.every_script import train, write_model
from tests.helpers import CUSTOM, run_script, tiny_model
from tests.pretend_gpu import T4, pretend_gpu
from trierl import Policy
from trierl.model import loading


@pytest.fixture
def alive_at_each_load(monkeypatch):
    """How many weights of earlier policies are alive as each model is read."""
    counts, weights, start, read = [], [], Policy.__init__, loading._load_pretrained

    def watched_start(policy, model, *args, **options):
        weights.extend(weakref.ref(weight.untyped_storage()) for weight in model.parameters())
        start(policy, model, *args, **options)

    def watched_read(*args):
        counts.append(sum(weight() is not None for weight in weights))
        return read(*args)

    monkeypatch.setattr(Policy, "__init__", watched_start)
    monkeypatch.setattr(loading, "_load_pretrained", watched_read)
    write_model(tiny_model("llama", hidden_size=64, num_hidden_layers=1))
    gc.disable()
    yield counts
    gc.enable()


@pytest.mark.parametrize("own", ["", "--lora_rank 2 --kl_coef 0.1", "--lora_rank 2 --load_in_4bit"])
def test_the_closing_score_and_eval_hold_one_model_at_a_time(own, alive_at_each_load):
    pytest.importorskip("bitsandbytes")
    train(CUSTOM, own, "--eval_interval 1 --eval_limit 1")
    in_4_bits = "--load_in_4bit" * ("4bit" in own)
    run_script("eval.py", "model run run/final --task task.py --limit 1 --device cpu", in_4_bits)
    assert len(alive_at_each_load) >= 8 and not any(alive_at_each_load)


def test_nor_do_cuda_graphs_or_loss_scaling_keep_one(alive_at_each_load):
    with pretend_gpu(T4):
        train(CUSTOM, "--device cuda --batch_size 2 --max_new_tokens 3")
    assert alive_at_each_load == [0, 0, 0]
