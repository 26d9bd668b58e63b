"""The two PPO scripts, run as users run them."""

import copy
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM

import trierl
from tests.helpers import (
    GAME,
    QUIET,
    WORD,
    assert_same_run,
    command,
    error_of,
    eval_json,
    full_rows_for_step,
    read_jsonl,
    run_script,
    stock_outputs,
    wait_for_steps,
    weights_of,
)

TINY_WORD = "--model_name gpt-nano --target_regex [a-z] --max_new_tokens 5 --prompt_length 2"


def start_flags(script, game_sft):
    if script == WORD:
        return [TINY_WORD, "--batch_size 16 --minibatch_size 8", QUIET]
    return [
        "--sft_model_path",
        game_sft,
        "--num_samples_per_prompt 2 --batch_size 8 --minibatch_size 8",
        QUIET,
    ]


def textbook_run(task, is_ppo):
    """The two steps in run/, a token at a time, on unpadded rows through the stock model."""
    args = json.loads(Path("run/run.json").read_text())["flags"]
    policy = trierl.load_policy(
        args["sft_model_path"] or args["model_name"], device="cpu", seed=args["seed"]
    )
    model, mode = policy.model, args["critic"] if is_ppo else "off"
    reference, body = copy.deepcopy(model), copy.deepcopy(model) if mode == "separate" else model
    head = [torch.zeros(48, requires_grad=True), torch.zeros((), requires_grad=True)]
    critic_weights = [*head, *body.parameters()] if mode == "separate" else head
    rate, kl_coef, seed = args["learning_rate"], args["kl_coef"], args["seed"]
    groups = [{"params": model.parameters()}, {"params": head, "lr": rate * 10}]
    adamw = torch.optim.AdamW([*groups, {"params": critic_weights[2:]}], lr=rate)
    lam = 1 if mode == "off" else 0.95

    def values_of(sample):
        return (stock_outputs(body, sample)[2] @ head[0] + head[1]) * (mode != "off")

    for step in (1, 2):
        rng = trierl.generator(seed, "variants", step)
        rows = full_rows_for_step(trierl.load_splits(task, args["data"]).train, 16, seed, step)
        rows = [ways[rng.integers(len(ways))] for ways in map(task.variants_of, rows)]
        how = {name: args[name] for name in ("max_new_tokens", "top_k", "seed")}
        group = args["num_samples_per_prompt"]
        samples = trierl.sample(
            policy, task.prompts(rows), samples_per_prompt=group, step=step, **how
        )
        scores = task.score(rows, samples).flatten().tolist()
        assert len(set(scores)) > 1
        old, old_values, advantages, kls = [], [], [], []
        with torch.no_grad():
            for sample, score in zip(samples, scores, strict=True):
                old.append(stock_outputs(model, sample)[0])
                old_values.append(values_of(sample))
                kls.append(old[-1] - stock_outputs(reference, sample)[0])
                rewards, values, own = (-kl_coef * kls[-1]).tolist(), [*old_values[-1], 0], [0]
                rewards[-1] += score
                for t in reversed(range(len(rewards))):
                    own.insert(0, rewards[t] + values[t + 1] - values[t] + lam * own[0])
                advantages.append(torch.tensor(own[:-1]))
        kl = fmean(x.sum() for x in kls)
        kl_coef *= 1 + min(max(kl / 6 - 1, -0.2), 0.2) * len(samples) / 100
        mean, spread = torch.cat(advantages).mean(), torch.cat(advantages).std(correction=0)
        for chosen in trierl.minibatches(len(samples), 8, 2, seed, step):
            losses = []
            for i in chosen.nonzero()[:, 0].tolist():
                logprobs, entropy, _ = stock_outputs(model, samples[i])
                ratio, advantage = (logprobs - old[i]).exp(), (advantages[i] - mean) / spread
                loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                if not is_ppo:
                    loss = -(2.2 if scores[i] else -0.01) * logprobs
                values, returns = values_of(samples[i]), advantages[i] + old_values[i]
                clipped = old_values[i] + (values - old_values[i]).clamp(-0.2, 0.2)
                error = torch.max((values - returns) ** 2, (clipped - returns) ** 2) / 2
                losses.append(loss + args["value_coef"] * error - 0.05 * entropy)
            torch.cat(losses).mean().backward()
            if mode == "separate":
                torch.nn.utils.clip_grad_norm_(critic_weights, 1)
            torch.nn.utils.clip_grad_norm_([*model.parameters(), *head * (mode != "separate")], 1)
            adamw.step()
            adamw.zero_grad()
    return model.state_dict(), head[0], kl


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "options"),
    [
        (GAME, "--critic shared"),
        (GAME, "--critic separate --token_budget 50"),
        (GAME, "--critic off --packing none"),
        (WORD, "--critic shared --token_budget 30"),
        (WORD, "--critic separate --packing none"),
        (WORD, "--critic off"),
        (WORD, "--algorithm baseline"),
    ],
)
def test_two_steps_of_a_script_are_textbook_ppo(game_sft, script, options):
    common = (
        "--max_steps 2 --batch_size 16 --ppo_epochs 2 --learning_rate 1e-3 --lr_schedule constant "
        "--entropy_coef 0.05 --kl_coef 0.4 --kl_control adaptive --kl_horizon 100 --eval_interval 0"
    )
    run_script(script, *start_flags(script, game_sft), common, options, "--output_dir run")
    task = trierl.load_task("24game" if script == GAME else "target_word")
    task = task if script == GAME else task.with_options(target_regex="[a-z]", prompt_length=2)
    expected, head, kl = textbook_run(task, is_ppo="baseline" not in options)

    first, second = read_jsonl("run/metrics.jsonl")
    assert first["train/reference_kl"] == pytest.approx(0, abs=1e-5)
    assert second["train/reference_kl"] == pytest.approx(kl, abs=1e-3)
    assert "baseline" in options or second["train/clip_fraction"] > 0
    for name, weight in weights_of("run/final").items():
        # A key bias has no effect, so its gradient is rounding noise, which Adam magnifies.
        if "c_attn.bias" not in name:
            assert (weight - expected[name]).abs().mean() < 2e-6, name
    critic = torch.load("run/checkpoint-2/state.pt", weights_only=True)["saved"]["critic"]
    torch.testing.assert_close(critic.get("weight", torch.zeros(48)), head, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "options", "stop"),
    [
        (GAME, "--critic separate", signal.SIGKILL),
        (WORD, "--critic shared", signal.SIGKILL),
        (WORD, "--algorithm baseline", signal.SIGINT),
    ],
)
def test_a_stopped_run_resumes_exactly(game_sft, script, options, stop):
    schedule = (
        "--max_steps 14 --save_interval 4 --eval_interval 5 --learning_rate 3e-4 --ppo_epochs 2 "
        "--kl_control adaptive --kl_horizon 50"
    )
    flags = [*start_flags(script, game_sft), schedule, options]
    argv = [sys.executable, *command(script, *flags, "--output_dir run")]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as process:
        wait_for_steps(process, 6)
        process.send_signal(stop)
    assert not Path("run/final").exists()
    run_script(script, "--resume --output_dir run")
    run_script(script, *flags, "--output_dir straight")
    assert_same_run(Path("run"), Path("straight"))
    resumed, straight = (
        torch.load(f"{run}/checkpoint-14/state.pt", weights_only=True)["saved"]
        for run in ("run", "straight")
    )
    assert resumed.pop("rollouts") == straight.pop("rollouts")
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
    assert "baseline" in options or resumed["kl_control"]["scale"] != 1
    _, report = AutoModelForCausalLM.from_pretrained("run/final", output_loading_info=True)
    assert not any(report.values())


def test_a_resume_keeps_its_reference_and_its_kind_of_critic(game_sft, capsys):
    shutil.copytree(game_sft, "sft")
    run_script(GAME, "--sft_model_path sft --max_steps 1 --output_dir run", QUIET)
    record, resume = Path("run/run.json").read_text(), "--resume --output_dir run --max_steps 2"
    assert "--critic shared, which cannot change" in error_of(capsys, GAME, resume, "--critic off")
    moved = "far/away/moved"  # one beside the run would be found by its content
    shutil.move("sft", moved)
    assert "the model that the run started from" in error_of(capsys, GAME, resume)
    shutil.copytree("run/final", "sft")
    assert "is no longer the model" in error_of(capsys, GAME, resume)
    assert Path("run/run.json").read_text() == record
    run_script(GAME, resume, "--sft_model_path", moved)
    assert len(read_jsonl("run/metrics.jsonl")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shared", "separate"])
def test_the_critic_learns(game_sft, mode):
    """The policy barely moves, and the critic comes to see which answers are going wrong."""
    flags = "--max_steps 25 --batch_size 64 --minibatch_size 32 --ppo_epochs 2 --eval_interval 0"
    rates = "--learning_rate 1e-5 --value_head_lr_scale 1000 --reward plain --output_dir run"
    run_script(GAME, "--sft_model_path", game_sft, flags, rates, QUIET, "--critic", mode)
    metrics = read_jsonl("run/metrics.jsonl")
    explained = [line["train/explained_variance"] for line in metrics]
    assert explained[0] == 0
    assert fmean(explained[-5:]) > 0.2


@pytest.mark.parametrize("algorithm", ["ppo", "baseline"])
def test_the_target_is_learned_on_held_out_prompts(algorithm, capsys):
    flags = "--max_steps 15 --batch_size 32 --ppo_epochs 2 --learning_rate 2e-3 --output_dir run"
    run_script(WORD, TINY_WORD, flags, "--target_regex [0-4] --algorithm", algorithm, QUIET)
    before, after = eval_json(
        capsys, "gpt-nano run/final --num_samples 8 --top_k 50 --reference gpt-nano"
    )
    assert after["sampled_difference_ci95"][0] > 0.3
    assert before["kl"] == pytest.approx(0, abs=1e-5)
    assert after["kl_ci95"][0] > 0


def test_early_stop_on_kl_applies_nothing_past_the_limit():
    flags = [TINY_WORD, QUIET, "--max_steps 2 --learning_rate 1e-2 --eval_interval 0"]
    run_script(WORD, *flags, "--ppo_epochs 5 --stop_kl 1e-30 --output_dir stopped")
    run_script(WORD, *flags, "--ppo_epochs 1 --output_dir one_pass")
    assert [line["train/updates"] for line in read_jsonl("stopped/metrics.jsonl")] == [1, 1]
    torch.testing.assert_close(
        weights_of("stopped/final"), weights_of("one_pass/final"), rtol=0, atol=0
    )


def test_an_error_in_a_steps_first_update_leaves_the_kl_coefficient_as_it_was(capsys, monkeypatch):
    flags = [TINY_WORD, QUIET, "--max_steps 3 --ppo_epochs 1 --batch_size 8 --kl_horizon 10"]
    step = trierl.Optimizer.step

    def fails_the_second_time(optimizer, learning_rate):
        if optimizer.policy.version == 1:
            raise trierl.UserError("no update")
        return step(optimizer, learning_rate)

    with monkeypatch.context() as patch:
        patch.setattr(trierl.Optimizer, "step", fails_the_second_time)
        assert "no update" in error_of(capsys, WORD, *flags, "--output_dir run")
    assert Path("run/checkpoint-1").is_dir()
    run_script(WORD, "--resume --output_dir run")
    run_script(WORD, *flags, "--output_dir straight")
    assert_same_run(Path("run"), Path("straight"))


@pytest.mark.slow
def test_the_plain_reward_is_accuracy_and_tensorboard_is_the_default(game_sft):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    flags = "--max_steps 2 --reward plain --num_samples_per_prompt 8 --output_dir run --device cpu"
    run_script(GAME, "--sft_model_path", game_sft, flags)
    metrics = read_jsonl("run/metrics.jsonl")
    assert all(0 < line["train/reward"] == line["train/accuracy"] for line in metrics)
    logged = events.EventAccumulator("run/tensorboard").Reload().Scalars("train/explained_variance")
    expected = [line["train/explained_variance"] for line in metrics]
    assert [event.value for event in logged] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("decoding", "key"), [("sampled", "sampled_accuracy"), ("greedy", "variant_accuracy")]
)
def test_dev_accuracy_is_what_eval_measures(game_sft, capsys, decoding, key):
    hands = trierl.load_splits(trierl.load_task("24game"), game_sft.parent / "hands.txt").train
    Path("seen.json").write_text(json.dumps({"train": ["2 4 6 8"], "dev": hands}))
    start = Path(shutil.copytree(game_sft / "final", "start"))
    (start / "trierl.json").unlink()  # so that the hands which it can solve count as unseen
    flags = "--max_steps 1 --batch_size 8 --seed 5 --data seen.json --output_dir run"
    run_script(GAME, "--sft_model_path", start, flags, QUIET, "--dev_decoding", decoding)
    (result,) = eval_json(capsys, "run --split dev --seed 5")
    assert result[key] > 0
    assert read_jsonl("run/metrics.jsonl")[0]["dev/accuracy"] == pytest.approx(result[key])


def test_the_default_tracker_may_be_missing(game_sft, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    flags = ["--sft_model_path", game_sft, "--max_steps 1 --device cpu"]
    run_script(GAME, *flags)
    assert "pip install tensorboard" in capsys.readouterr().err
    assert 'pip install "tensorboard>=' in error_of(capsys, GAME, *flags, "--report_to tensorboard")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("mode", ["off", "shared", "separate"])
def test_ppo_learns_and_resumes_on_a_gpu(mode):
    flags = "--batch_size 32 --ppo_epochs 2 --learning_rate 2e-3 --output_dir run --report_to none"
    run_script(WORD, TINY_WORD, flags, "--target_regex [0-4] --max_steps 8 --critic", mode)
    run_script(WORD, "--resume --output_dir run --max_steps 15")
    metrics = read_jsonl("run/metrics.jsonl")
    assert metrics[0]["train/reference_kl"] == pytest.approx(0, abs=0.02)
    assert metrics[-1]["train/reward"] > metrics[0]["train/reward"] + 3
