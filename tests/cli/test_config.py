import json
import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest

import trierl
from tests.helpers import (
    COUNTDOWN,
    CUSTOM,
    GAME,
    GRPO,
    QUIET,
    ROOT,
    TAXI,
    WORD,
    error_of,
    eval_json,
    run_script,
)
from trierl.config import CustomTaskConfig, PPOConfig

TINY = "model_name: gpt-nano\nmax_steps: 1\nbatch_size: 2\neval_interval: 0\noutput_dir: run\n"


def flags_of_run():
    return json.loads(Path("run/run.json").read_text())["flags"]


@dataclass(frozen=True)
class Config(PPOConfig, CustomTaskConfig):
    num_epochs: int | None = 1
    lora_learning_rate = 0.5


def parse(text, *words, encoding="utf-8"):
    Path("a.yaml").write_text(text, encoding=encoding)
    argv = ["mine.py", "--model_name", "gpt-nano", "--config", "a.yaml", *words]
    return trierl.parse_config(Config, "", argv)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["sft_train.py", GRPO, GAME, WORD, CUSTOM, COUNTDOWN, TAXI])
def test_every_script_reads_a_config_and_resumes_without_it(script, names):
    extra = {CUSTOM: "test_limit: 0", COUNTDOWN: "max_staleness: 0"}.get(script, "")
    task = "env: taxi" if script == TAXI else f"task: name_reversal\ndata: {names}"
    Path("a.yaml").write_text(f"{TINY}{task}\nseed: 5\n{extra}")
    run_script(script, "--seed 6 --config a.yaml", QUIET)
    assert (flags_of_run()["batch_size"], flags_of_run()["seed"]) == (2, 6)
    Path("a.yaml").unlink()
    run_script(script, "--resume --output_dir run --max_steps 2")
    assert Path("run/checkpoint-2").is_dir()


def test_eval_reads_its_checkpoints_from_a_config(capsys, sft_run):
    Path("a.yaml").write_text(f"checkpoints: [{sft_run}]\nlimit: 3\nnum_samples: 0")
    assert [line["n"] for line in eval_json(capsys, "--config a.yaml")] == [3]
    (line,) = eval_json(capsys, sft_run / "final", "--config=a.yaml --limit 4")
    assert (line["n"], line["checkpoint"]) == (4, str(sft_run / "final"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_mean_what_they_would_on_the_command_line(encoding):
    text = """
    learning_rate: 1e-5   # text, to YAML 1.1
    lora_rank: 4
    critic: off
    report_to: none
    whiten: no
    gradient_checkpointing: true
    wandb_run_name: 007
    system_prompt: "-é: be brief"
    reward: [exact, number]
    reward_weights: [1, -0.5]
    stop_kl:
    """
    args = parse(text, encoding=encoding)
    assert (args.learning_rate, args.critic, args.report_to) == (1e-5, "off", "none")
    assert (args.whiten, args.gradient_checkpointing, args.stop_kl) == (False, True, None)
    assert (args.wandb_run_name, args.system_prompt) == ("007", "-é: be brief")
    assert (args.reward, args.reward_weights) == (["exact", "number"], [1, -0.5])


def test_the_command_line_overrides_lists_switches_and_rival_flags():
    text = "reward: exact\nwhiten: true\nmax_steps: 9"
    args = parse(text, "--reward", "number", "--no-whiten", "--num_epochs=2")
    assert (args.reward, args.whiten, args.max_steps) == (["number"], False, None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "seed: 1\nlearning_rat: 1",
            "line 2: unknown key 'learning_rat'; did you mean learning_rate?",
        ),
        ("actor:\n  lr: 1", "line 1: unknown key 'actor'"),
        ("config: a.yaml", "unknown key 'config'"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("data: a\ndata_split_path: b", "set twice"),
        ("batch_size: 0", "line 1: batch_size: expected a whole number of at least 1"),
        ("packing: tree", "packing: invalid choice"),
        ("seed: [1, 2]", "seed: expected one value"),
        ("resume: maybe", "expected true or false"),
        ("seed: 1\n\tmax_steps: 2", "line 2: not valid YAML"),
        ("- seed", "expected a line for each flag"),
        ("seed: !!python/object/apply:os.system ['touch ran']", "expected one value"),
        pytest.param("seed: " + "[" * 5000, "not valid YAML", id="deep"),
        (None, "cannot read the file"),
    ],
)
def test_a_bad_config_is_named_with_its_line(capsys, text, cause):
    if text:
        Path("a.yaml").write_text(text)
    message = error_of(capsys, GRPO, "--config a.yaml")
    assert message.startswith("error: a.yaml")
    assert cause in message
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("script", "words", "warning"),
    [
        (
            "grpo_custom.py",
            "--data a --data b",
            "--data is repeated: only 'b' is used, and not 'a'",
        ),
        (
            "grpo_custom.py",
            "--data_split_path=a --seed 1 --data b",
            "only 'b' is used, and not 'a'",
        ),
        (
            "grpo_custom.py",
            "--reward_weights 1 2 --reward_weights -3",
            "'-3' is used, and not '1 2'",
        ),
        ("eval.py", "--data a one --data b two", "only 'b' is used, and not 'a'"),
        ("grpo_custom.py", "--data a --data=a --reward exact --reward number --check --check", ""),
    ],
)
def test_a_repeated_flag_that_drops_a_value_gets_a_warning(script, words, warning, capsys):
    runpy.run_path(str(ROOT / script))["parse_flags"]([script, *words.split()])
    said = capsys.readouterr().err
    assert warning in said and said.count("warning") == bool(warning)
