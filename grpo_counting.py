"""GRPO on pictures: "How many red circles?" becomes "3".

    pip install -e ".[vision,lora]"
    python grpo_counting.py --output_dir checkpoints/counting
    python eval.py HuggingFaceTB/SmolVLM-256M-Instruct checkpoints/counting --num_samples 0
    python eval.py checkpoints/counting --num_samples 0 --task_option style=other

It draws its own pictures. The style `other` has new colours and shapes, and is for testing only.
The style `blank` has no shapes at all, and shows what the question alone gives away.

The vision tower is frozen, and runs once for each picture. A step takes all the questions about a
picture together, so its tokens run once too. For --data with your own pictures, run or copy
grpo_custom.py. docs/images.md is the guide.
"""

import re
from dataclasses import dataclass
from functools import cache
from itertools import product
from random import Random
from typing import NamedTuple

import trierl
from trierl import Row, algorithms, ppo
from trierl.config import ClipConfig, GRPOConfig, flag

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURES = {"train": 800, "dev": 40, "test": 200}
CELLS, CELL = 4, 128  # a picture is 4 x 4 cells of 128 pixels, with at most one shape in each
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
ANSWER = re.compile(
    r"(there (is|are) )?(?P<count>\w+)"
    r"( (red|blue|green|yellow|purple|orange))?( (circle|square|triangle|shape)s?)?"
    r"( in| in the| in the image)?\.?"
)


class Style(NamedTuple):
    colours: tuple[str, str, str]
    shapes: tuple[str, str]
    background: str


STYLES = {
    "usual": Style(("red", "blue", "green"), ("circle", "square"), "white"),
    "other": Style(("yellow", "purple", "orange"), ("triangle", "circle"), "lightgray"),
    "blank": Style(("red", "blue", "green"), ("circle", "square"), "white"),
}


class Thing(NamedTuple):
    colour: int  # its place in the style's colours
    shape: int
    box: tuple[int, int, int, int]  # left, top, right, bottom


def things_in(picture: str) -> list[Thing]:
    """From 3 to 9 of them. A picture's name is its random seed."""
    rng, things = Random(picture), []
    for cell in rng.sample(range(CELLS**2), rng.randint(3, 9)):
        size = rng.randint(55, 95)
        left = cell % CELLS * CELL + rng.randint(5, CELL - 5 - size)
        top = cell // CELLS * CELL + rng.randint(5, CELL - 5 - size)
        box = left, top, left + size, top + size
        things.append(Thing(rng.randrange(3), rng.randrange(2), box))
    return things


@cache
def draw(picture: str, style: str) -> str:
    """Returns a short text that stands for the picture in a prompt."""
    from PIL import Image, ImageDraw

    colours, shapes, background = STYLES[style]
    image = Image.new("RGB", (CELLS * CELL, CELLS * CELL), background)
    pen = ImageDraw.Draw(image)
    for colour, shape, box in [] if style == "blank" else things_in(picture):
        left, top, right, bottom = box
        if shapes[shape] == "circle":
            pen.ellipse(box, colours[colour])
        elif shapes[shape] == "square":
            pen.rectangle(box, colours[colour])
        else:
            apex = (left + right) // 2, top
            pen.polygon([(left, bottom), (right, bottom), apex], colours[colour])
    return trierl.add_image(image)


def questions_about(picture: str) -> list[Row]:
    """One for each colour and shape, where None is any: 12 in all."""
    things, rows = things_in(picture), []
    for colour, shape in product([0, 1, 2, None], [0, 1, None]):
        count = sum(colour in (x.colour, None) and shape in (x.shape, None) for x in things)
        rows.append({"picture": picture, "colour": colour, "shape": shape, "count": count})
    return rows


def generate(split_seed: int) -> dict[str, list[Row]]:
    return {
        split: [row for n in range(size) for row in questions_about(f"{split} {split_seed} {n}")]
        for split, size in PICTURES.items()
    }


def solution(row: Row) -> str:
    return f"{row['count']}."


def reward(row: Row, completion: str) -> float:
    """1 for the count alone or in one plain sentence, so that a list of guesses earns nothing."""
    found = ANSWER.fullmatch(completion.strip().lower())
    return float(found is not None and found["count"] in (str(row["count"]), NUMBERS[row["count"]]))


def make_task(style: str = "usual") -> trierl.Task:
    if style not in STYLES:
        raise trierl.UserError(f"style={style}: expected one of {', '.join(STYLES)}")
    colours, shapes, _ = STYLES[style]

    def prompt(row: Row) -> list[dict[str, str]]:
        shape = "shape" if row["shape"] is None else shapes[row["shape"]]
        what = shape if row["colour"] is None else f"{colours[row['colour']]} {shape}"
        # What differs comes last, as all that is before it runs once for the picture.
        text = f"{draw(row['picture'], style)}Answer with a number. How many {what}s?"
        return [{"role": "user", "content": text}]

    return trierl.Task(
        source=__file__,
        rows=generate,
        fields=("picture", "colour", "shape", "count"),
        question=lambda row: row["picture"],  # a picture's rows stay on one side of a split
        prompt=prompt,
        reward=reward,
        solution=solution,
        max_new_tokens=8,
        sft_defaults={
            "model_name": MODEL,
            "max_image_tokens": 64,
            "lora_rank": 16,
            "batch_size": 48,
            "rows_per_image": 12,
            "eval_limit": 480,
        },
        options={"style": style},
        with_options=make_task,
    )


TASK = make_task()


@dataclass(frozen=True)
class Config(GRPOConfig, ClipConfig):
    """Every annotated field is a flag, inherited ones too. These are this script's own defaults."""

    algorithm: str = flag("maxrl", "maxrl's advantage is (reward - mean) / mean", ["grpo", "maxrl"])
    model_name: str | None = MODEL
    max_image_tokens: int | None = 64  # one tile, where the processor would cut 17
    lora_rank: int = 16
    batch_size: int = 48
    rows_per_image: int = 12
    num_samples_per_prompt: int = 16
    max_steps: int | None = 200
    warmup_steps: int = 10
    lr_schedule: str = "linear"
    adam_beta2: float = 0.99
    eval_interval: int = 50
    eval_limit: int = 480
    wandb_project: str = "counting"
    lora_learning_rate = 1e-3  # no flag: the default of --learning_rate under LoRA
    needs_sft = False  # no flag: --model_name may be the start


def parse_flags(argv: list[str] | None = None) -> Config:
    return trierl.parse_config(Config, __doc__, argv)


def main(args: Config | None = None) -> None:
    args = args or parse_flags()
    task = trierl.choose_task(args, TASK)
    args, splits, policy = trierl.setup(args, task)
    collector = trierl.Collector(args, task, policy)
    optimizer = trierl.Optimizer.from_config(args, policy)
    run = trierl.TrainingRun(args, task, splits, optimizer, {"rollouts": collector})

    with collector, run:
        while not run.is_finished:
            # Sample a group of answers to each of the step's questions, and reward them.
            trajectories = collector.collect(run)
            run.log_trajectories(trajectories)
            samples, rewards = trajectories.samples, trajectories.rewards  # [questions, group]

            if args.algorithm == "maxrl":
                advantages = algorithms.mean_normalized(rewards)  # (reward - mean) / mean, or 0
            else:
                advantages = algorithms.group_normalized(rewards)  # (reward - mean) / std
            run.log_advantages(samples, advantages)

            with run.timer("update"):
                # Nothing here is special to pictures: they are in the samples' prompts.
                batches = policy.pack(samples, keep=advantages != 0)
                proximal = trierl.ProximalPolicy(policy, samples, args.max_behaviour_weight)
                run.log_sum(loss=0.0)  # logged even when no sample is run
                for _ in range(args.ppo_epochs):
                    for batch in batches:  # micro-batches, whose gradients add up
                        logprobs = policy.logprobs(batch)  # [T] completion tokens
                        batch = proximal.decouple(batch, logprobs)  # corrects for 16-bit sampling
                        log_ratio = logprobs - batch.old_logprobs
                        advantage = batch.per_token(advantages) * batch.behaviour_weight
                        token_loss, is_clipped = ppo.policy_loss(
                            log_ratio, advantage, args.clip_low, args.clip_high
                        )
                        # The mean over each sample's tokens, and then over all the step's samples.
                        loss = (token_loss / batch.sample_length).sum() / len(samples)
                        loss.backward()
                        run.log_update(loss, log_ratio, is_clipped)
                    run.log(grad_norm=optimizer.step(run.learning_rate))
            run.end_step()  # logs, and when due evaluates and saves


if __name__ == "__main__":
    trierl.run_script(main)
