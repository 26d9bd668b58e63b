"""Scripts under a real torchrun, against the same commands in one process."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.helpers import (
    COUNTDOWN,
    CUSTOM,
    GAME,
    GRPO,
    QUIET,
    ROOT,
    TAXI,
    WORD,
    assert_same_run,
    command,
    eval_json,
    random_samples,
    read_jsonl,
    run_script,
    tiny_model,
    wait_for_steps,
    weights_of,
    write_noisy_task,
)
from trierl import UserError, ranks
from trierl.core.trie import cut_evenly
from trierl.model.devices import choose_device
from trierl.model.presets import character_tokenizer

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
EVALUATION = "--eval_limit 2 --eval_interval 1"
COMMON = f"{QUIET} --max_steps 2 --learning_rate 1e-4 --max_new_tokens 6 {EVALUATION}"
# A small budget gives the ranks different numbers of micro-batches.
LLAMA, NANO = "--model_name llama --token_budget 40", "--model_name gpt-nano"
CASES = {
    "sft": ("sft_train.py", f"{LLAMA} --batch_size 7 --grad_clip 0.1"),
    "sft_idle_rank": ("sft_train.py", f"{NANO} --batch_size 1"),
    "grpo": (GRPO, f"{LLAMA} --batch_size 3 --num_samples_per_prompt 3 --ppo_epochs 2"),
    # No KL: with a reward of 0 the critic's gradient would be its rounding, which Adam scales up.
    "ppo_idle_rank": (GAME, f"{NANO} --batch_size 2 --minibatch_size 1 --kl_coef 0"),
    "ppo_stop_kl": (GAME, f"{LLAMA} --batch_size 6 --minibatch_size 3 --stop_kl 2e-5"),
    "ppo_padded": (GAME, f"{LLAMA} --batch_size 5 --critic separate --packing none"),
    "ppo_lora": (WORD, f"{LLAMA} --batch_size 5 --ppo_epochs 1 --lora_rank 2 --critic separate"),
    "dapo": (
        CUSTOM,
        f"{LLAMA} --batch_size 1 --algorithm dapo --kl_coef 0.1 --gradient_checkpointing",
    ),
    "taxi_sft": ("sft_train.py", f"{NANO} --task taxi --batch_size 3"),
    # A new model's returns are nearly equal at the default gamma, and whitening scales up rounding.
    "taxi": (
        TAXI,
        f"{NANO} --env taxi --batch_size 9 --ppo_epochs 1 --value_head mlp --token_budget 20 "
        "--gamma 1 --value_head_lr_scale 1",
    ),
    "countdown": (COUNTDOWN, f"{LLAMA} --batch_size 3 --max_staleness 0"),
}
ASYNC = (COUNTDOWN, f"{LLAMA} --batch_size 3 --max_staleness 1")
RESUMED = (GAME, f"{LLAMA} --batch_size 5 --critic separate --lr_schedule constant")


def words_for(case, name):
    return case[0], f"--task task.py {COMMON} {case[1]} --output_dir {name}"


def prepare_folder():
    write_noisy_task("if row['name'] == 'faulty' and text: raise ValueError('no good')")
    tiny_model("llama").save_pretrained("llama")
    character_tokenizer().save_pretrained("llama")


def run_on_two_ranks(commands):
    Path("commands.json").write_text(json.dumps(commands))
    job = [*TORCHRUN, "-m", "tests.run_commands", "commands.json"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(job, capture_output=True, text=True, timeout=600, env=environment)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stderr


def assert_same_update(alone, shared, steps=2):
    """Adam's first moment is the gradient itself, where the weights show mostly its sign."""
    torch.testing.assert_close(
        weights_of(f"{shared}/final"), weights_of(f"{alone}/final"), rtol=0, atol=1e-5
    )
    states = [torch.load(f"{run}/checkpoint-{steps}/state.pt") for run in (alone, shared)]
    moments = [
        torch.cat([x["exp_avg"].flatten() for x in state["optimizer"]["state"].values()])
        for state in states
    ]
    assert moments[0].norm() > 0
    assert (moments[1] - moments[0]).norm() <= 1e-5 * moments[0].norm(), shared
    logs = [read_jsonl(f"{run}/metrics.jsonl") for run in (alone, shared)]
    for expected, found in zip(*logs, strict=True):
        untimed = [
            {k: x for k, x in line.items() if "time/" not in k} for line in (expected, found)
        ]
        assert untimed[1] == pytest.approx(untimed[0], rel=1e-4, abs=1e-5), shared
    assert read_jsonl(f"{shared}/samples.jsonl") == read_jsonl(f"{alone}/samples.jsonl")


@pytest.mark.slow
def test_ranks_that_share_no_folder_stop_before_the_first_step():
    prepare_folder()
    case = "sft_train.py", NANO
    run_on_two_ranks({"apart": words_for(case, "disk$RANK"), "shared": words_for(case, "run")})
    said = Path("apart.out0").read_text() + Path("apart.out1").read_text()
    assert "rank 1 does not see what rank 0 writes in --output_dir disk1" in said
    assert [path.name for path in Path().glob("disk*/*")] == [".lock"]
    assert Path("run/final").is_dir() and not list(Path("run").glob(".shared*"))


@pytest.mark.slow
def test_two_ranks_in_fp16_skip_the_same_updates_and_make_the_gradient_of_one():
    prepare_folder()
    # One rank is idle, and so has no overflow of its own. The large entropy term overflows.
    flags = "--precision fp16 --batch_size 2 --minibatch_size 1 --critic separate --ppo_epochs 4"
    case = GAME, f"{LLAMA} {flags} --entropy_coef 300 --max_steps 1"
    run_script(*words_for(case, "alone"))
    runs = {"shared": "", "sharded": "--fsdp"}
    run_on_two_ranks({name: words_for((GAME, f"{case[1]} {x}"), name) for name, x in runs.items()})
    (alone,) = read_jsonl("alone/metrics.jsonl")
    assert 0 < alone["train/skipped_updates"] < 8
    for name in runs:
        (line,) = read_jsonl(f"{name}/metrics.jsonl")
        for key in ("train/skipped_updates", "train/loss_scale", "train/grad_norm"):
            assert line[key] == pytest.approx(alone[key], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", ["", "--fsdp"])
def test_two_ranks_make_the_update_of_one_in_every_script(fsdp, capsys):
    prepare_folder()
    cases = {**CASES, "async": ASYNC} if fsdp else CASES
    for name, case in cases.items():
        run_script(*words_for(case, name))
    commands = {name: words_for((s, f"{x} {fsdp}"), f"{name}_2") for name, (s, x) in cases.items()}

    # One step on one rank, one on two, and one on one again.
    run_script(*words_for(RESUMED, "straight"), "--max_steps 3")
    run_script(*words_for(RESUMED, "moved"), "--max_steps 1")
    commands["resume"] = (GAME, f"--resume --output_dir moved --max_steps 2 {fsdp}")
    commands["lora"] = (WORD, "--resume --output_dir ppo_lora_2b --max_steps 2 " + fsdp)
    script, words = words_for(CASES["ppo_lora"], "ppo_lora_2b")
    run_script(script, words, "--max_steps 1")

    scoring = "grpo --split all --reference llama --max_new_tokens 6 --num_samples 3"
    commands["eval"] = ("eval.py", f"{scoring} --json --device cpu --items items.jsonl {fsdp}")
    rows = [{"name": name} for name in ("a", "b", "c", "d", "e", "faulty")]
    Path("faulty.json").write_text(json.dumps({"train": rows}))
    faulty = f"{NANO} --data faulty.json --batch_size 1 --max_steps 6 --seed 1 {fsdp}"
    commands["faulty"] = words_for((GRPO, faulty), "faulty")
    commands["export"] = words_for(("sft_train.py", f"{NANO} --save_path raw.pt {fsdp}"), "export")

    commands["flags_differ"] = words_for(("sft_train.py", f"{NANO} --seed $RANK"), "none")
    for rank in (0, 1):
        tiny_model("llama", initializer_range=0.1 + rank / 10).save_pretrained(f"model{rank}")
        character_tokenizer().save_pretrained(f"model{rank}")
    commands["models_differ"] = words_for(("sft_train.py", "--model_name model$RANK"), "none")

    stderr = run_on_two_ranks(commands)

    assert stderr.count("finished sft_2") == 1
    assert "Warning" not in stderr
    assert ("sharded over 2 ranks" if fsdp else "on each of 2 ranks") in stderr
    for name in cases:
        assert "exit" not in Path(f"{name}.out0").read_text()
        assert_same_update(name, f"{name}_2")
    assert read_jsonl("ppo_stop_kl_2/metrics.jsonl")[0]["train/updates"] < 6
    assert_same_update("ppo_lora", "ppo_lora_2b")
    run_script(GAME, "--resume --output_dir moved --max_steps 3")
    assert_same_update("straight", "moved", steps=3)

    stock = AutoModelForCausalLM.from_pretrained("export/final").state_dict()
    torch.testing.assert_close(torch.load("raw.pt"), stock, rtol=0, atol=0)

    (alone,), shared = eval_json(capsys, scoring), json.loads(Path("eval.out0").read_text())
    assert Path("eval.out1").read_text() == ""
    assert len(read_jsonl("items.jsonl")) == 40
    for key in ("accuracy", "reward", "sampled_accuracy", "kl"):
        assert shared[key] == pytest.approx(alone[key], abs=1e-5)

    for name, cause in [("flags", "--seed (0 and 1)"), ("models", "their model's weights")]:
        assert any(cause in path.read_text() for path in Path().glob(f"{name}_differ.out*"))

    # Only one rank scores the faulty row. Both stop, one speaks, and progress is saved.
    endings = sorted(Path(f"faulty.out{rank}").read_text() for rank in (0, 1))
    assert endings[0] == "exit: 1"
    assert "{'name': 'faulty'}, the task's function `reward` raised ValueError" in endings[1]
    steps = len(read_jsonl("faulty/metrics.jsonl"))
    assert steps > 0
    assert Path(f"faulty/checkpoint-{steps}/state.pt").is_file()


@pytest.mark.slow
def test_killing_one_rank_ends_the_job_and_it_resumes_exactly():
    after_step_3 = "Path('run/metrics.jsonl').read_text().count('\\n') == 3"
    write_noisy_task(f"while not Path('killed').exists() and {after_step_3}: time.sleep(0.01)")
    case = (GRPO, f"{NANO} --batch_size 2 --ppo_epochs 1 --max_steps 6 --save_interval 2 --fsdp")
    script, words = words_for(case, "run")
    with subprocess.Popen([*TORCHRUN, *command(script, words)], stderr=subprocess.PIPE) as job:
        wait_for_steps(job, 3)
        workers = psutil.Process(job.pid).children()
        os.kill(workers[-1].pid, signal.SIGKILL)
        Path("killed").touch()
        stderr = job.communicate(timeout=120)[1].decode()
    assert job.returncode != 0
    assert "error: another rank has stopped" in stderr  # by itself, not at torchrun's deadline
    assert not any(worker.is_running() for worker in workers)
    assert not Path("run/final").exists()

    shutil.copytree("run", "alone")
    resume = (GRPO, "--resume --output_dir run")
    run_on_two_ranks({"straight": words_for(case, "straight"), "resume": resume})
    assert_same_run(Path("straight"), Path("run"))
    run_script(GRPO, "--resume --output_dir alone")
    assert read_jsonl("alone/samples.jsonl") == read_jsonl("run/samples.jsonl")


@pytest.mark.parametrize("seed", range(20))
def test_shares_cover_every_sample_once_and_are_about_even(seed):
    rng = np.random.default_rng(seed)
    inputs = [sample.input_ids for sample in random_samples(seed)][: rng.integers(27)]
    parts = int(rng.integers(1, 9))
    shares = cut_evenly(inputs, parts)
    assert len(shares) == parts
    assert sorted(index for share in shares for index in share) == list(range(len(inputs)))

    def nodes(indices):
        return len({inputs[i][:n] for i in indices for n in range(1, len(inputs[i]) + 1)})

    longest = max(map(len, inputs), default=0)
    assert max(map(nodes, shares)) <= nodes(range(len(inputs))) / parts + 2 * longest


def test_each_rank_of_a_machine_takes_the_next_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(ranks, "count", lambda: 2)
    monkeypatch.setattr(ranks, "local_rank", lambda: 1)
    assert choose_device("auto") == torch.device("cuda:1")
    assert choose_device("cuda:2") == torch.device("cuda:3")
    with pytest.raises(UserError, match=r"--rollout_device cuda:3: .* each rank needs its own"):
        choose_device("cuda:3", flag="--rollout_device")
