"""One small task, and one way to train on it, for tests that go over all the training scripts."""

from pathlib import Path

import torch
from helpers import (
    COUNTDOWN,
    CUSTOM,
    GAME,
    GRPO,
    QUIET,
    TAXI,
    WORD,
    read_jsonl,
    run_script,
    tiny_model,
)

from trierl.model.presets import character_tokenizer

SFT = "sft_train.py"
GROUPED, TOKEN_PPO = [GRPO, CUSTOM, COUNTDOWN], [GAME, WORD]
RL = [*GROUPED, *TOKEN_PPO, TAXI]
TRAINING = [SFT, *RL]
ONE_TURN = [script for script in TRAINING if script != TAXI]
# One update a step, so that a step's figures are those of its first update.
OWN_FLAGS = {
    SFT: "",
    GRPO: "--ppo_epochs 1 --num_samples_per_prompt 4",
    CUSTOM: "--num_samples_per_prompt 4 --test_limit 2",
    COUNTDOWN: "--num_samples_per_prompt 4 --max_staleness 0 --reward_workers 1",
    GAME: "--ppo_epochs 1",
    WORD: "--ppo_epochs 1 --top_k 0",
    TAXI: "--ppo_epochs 1 --replay_size 0",
}
TASK_FILE = """
from pathlib import Path
import trierl

def prompt(row):
    return {prompt}

def reward(row, text):
    return {reward}

class OneTurn:
    def reset(self, *, options):
        self.row = options
        return prompt(options), {{}}

    def step(self, action):
        return "Done.", reward(self.row, action), True, False, {{}}

rows = [{{"name": "n" * (n % 9) + str(n)}} for n in range(40)]
own = dict(fields=("name",), generate=lambda seed: rows)
TASK = trierl.environment_task(__file__, OneTurn, **own) if {is_env} else trierl.Task(
    source=__file__, prompt=prompt, reward=reward, solution=lambda row: "ab", **own
)
"""


def write_task(
    script, prompt="row['name'] + ': '", reward="sum(text.encode()) % 3", path="task.py"
):
    """The same prompts and reward for any script: the taxi's gets them as an environment."""
    Path(path).write_text(TASK_FILE.format(prompt=prompt, reward=reward, is_env=script == TAXI))


def write_model(model=None, tokenizer=None, path="model"):
    """By default a GPT-2 with dropout, whose pad token is its end-of-text token."""
    model = model or tiny_model("gpt2")
    tokenizer = tokenizer or character_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)


def flags_of(script, *more, run="run"):
    """Later flags outrank earlier ones."""
    common = "--task task.py --model_name model --max_steps 1 --batch_size 6 --max_new_tokens 5"
    return [common, QUIET, OWN_FLAGS[script], "--eval_interval 0 --output_dir", run, *more]


def train(script, *more, run="run"):
    """The run's metrics. It uses task.py and model/, and writes the usual ones if need be."""
    if not Path("task.py").exists():
        write_task(script)
    if not Path("model").exists():
        write_model()
    run_script(script, *flags_of(script, *more, run=run))
    return read_jsonl(f"{run}/metrics.jsonl")


def state_of(checkpoint):
    return torch.load(Path(checkpoint) / "state.pt", weights_only=True)
