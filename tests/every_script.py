"""One small task, and one way to train on it, for tests that go over all the training scripts."""

from pathlib import Path

import torch

from tests.helpers import (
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

SFT, TOOLS, INSTRUCTIONS = "sft_train.py", "grpo_tools.py", "grpo_instructions.py"
GROUPED, TOKEN_PPO = [GRPO, CUSTOM, COUNTDOWN, TOOLS, INSTRUCTIONS], [GAME, WORD]
RL = [*GROUPED, *TOKEN_PPO, TAXI]
TRAINING = [SFT, *RL]
ONE_TURN = [script for script in TRAINING if script not in (TAXI, TOOLS)]
# One update a step, so that a step's figures are those of its first update.
OWN_FLAGS = {
    SFT: "",
    GRPO: "--ppo_epochs 1 --num_samples_per_prompt 4",
    CUSTOM: "--num_samples_per_prompt 4 --test_limit 2",
    COUNTDOWN: "--num_samples_per_prompt 4 --max_staleness 0 --reward_workers 1",
    TOOLS: "--num_samples_per_prompt 4 --test_limit 2",
    INSTRUCTIONS: "--token_credit 0 --kl_coef 0 --cut_off_penalty 0 --lora_rank 0 --warmup_steps 0",
    GAME: "--ppo_epochs 1",
    WORD: "--ppo_epochs 1 --top_k 0",
    TAXI: "--ppo_epochs 1 --replay_size 0",
}
CALL = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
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

def ping() -> str:
    "Ping."
    return "pong"

rows = [{{"name": "n" * (n % 9) + str(n)}} for n in range(40)]
own = dict(fields=("name",), generate=lambda seed: rows)
TASK = trierl.environment_task(__file__, OneTurn, **own) if {is_env} else trierl.Task(
    source=__file__, prompt=prompt, reward=reward, solution=lambda row: "ab", {tools}**own
)
"""


def write_task(
    script, prompt="row['name'] + ': '", reward="sum(text.encode()) % 3", path="task.py"
):
    """The same prompts and reward for any script, as an environment or with a tool if need be."""
    tools = "tools=trierl.Tools([ping], max_turns=3), " * (script == TOOLS)
    text = TASK_FILE.format(prompt=prompt, reward=reward, is_env=script == TAXI, tools=tools)
    Path(path).write_text(text)


def write_model(model=None, tokenizer=None, path="model"):
    """By default a GPT-2 with dropout, whose pad token is its end-of-text token."""
    model = model or tiny_model("gpt2")
    tokenizer = tokenizer or character_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)


def write_calling_model(**shape):
    """A GPT-2 with one token for a whole call. It often calls, and often ends its turn."""
    tokenizer = character_tokenizer()
    tokenizer.add_tokens([CALL])
    model = tiny_model("gpt2", vocab_size=len(tokenizer), tie_word_embeddings=False, **shape)
    with torch.no_grad():  # the first feature is always 1, and so acts as a bias of the logits
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 1
        model.lm_head.weight[-2:] = 0
        model.lm_head.weight[-2:, 0] = 6
    write_model(model, tokenizer)


def write_model_for(script):
    return write_calling_model() if script == TOOLS else write_model()


def flags_of(script, *more, run="run"):
    """Later flags outrank earlier ones."""
    common = "--task task.py --model_name model --max_steps 1 --batch_size 6 --max_new_tokens 5"
    return [common, QUIET, OWN_FLAGS[script], "--eval_interval 0 --output_dir", run, *more]


def train(script, *more, run="run"):
    """The run's metrics. It uses task.py and model/, and writes the usual ones if need be."""
    if not Path("task.py").exists():
        write_task(script)
    if not Path("model").exists():
        write_model_for(script)
    run_script(script, *flags_of(script, *more, run=run))
    return read_jsonl(f"{run}/metrics.jsonl")


def state_of(checkpoint):
    return torch.load(Path(checkpoint) / "state.pt", weights_only=True)
