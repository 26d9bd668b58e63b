"""GRPO on instructions: a chat model learns to obey constraints, and no answer is ever written.

    python grpo_instructions.py
    python eval.py checkpoints/grpo_instructions --num_samples 0
    trierl inspect checkpoints/grpo_instructions

A request is made up from data/instruction_parts.yaml: "Write a poem about honey bees. Do not use
any commas." Each kind of constraint has a checker here. docs/instructions.md explains the reward.

Most constraints are met or broken by a few tokens. So beside its sample's advantage, a token gets
credit for the change that it makes to the checkers' scores. --token_credit 0 is plain GRPO.
"""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import yaml
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import trierl
from trierl import Policy, Row, Trajectories, Trajectory, algorithms, ppo
from trierl.config import (
    ClipConfig,
    GRPOConfig,
    SignalConfig,
    flag,
    fraction,
    non_negative,
    positive,
)

Parts = dict[str, Any]


def read_parts(name: str) -> Parts:
    return yaml.safe_load(trierl.bundled(name).read_text(encoding="utf-8"))


PARTS = read_parts("data/instruction_parts.yaml")
HIGHLIGHT = r"(?<!\w)\*(\w[^*\n]{2,})(?<! )\*(?!\w)"
REFUSAL = re.compile(
    r"\bI(?: can ?not| can't| won't| will not| refuse to|(?:'m| am) (?:unable|not able) to)"
    r" (?:help (?:you|with)|assist|write|provide|answer|create|comply|fulfil|discuss|do th)"
    r"|\bI(?: must| have to)? decline\b|\bsorry,? (?:but )?I (?:can ?not|can't|won't)|\bas an AI\b",
    re.IGNORECASE,
)
Constraint = dict[str, Any]  # its kind, and the number, text and words that its wording may name


# Requests


@lru_cache(maxsize=1024)  # the token credit asks for each prefix's words many times
def words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+(?:'[^\W_]+)?", text.lower().replace("\u2019", "'"))


def topic_words(topic: str) -> list[str]:
    return [word for word in words(topic) if len(word) >= 4]


def make_row(parts: Parts, rng: random.Random, topic: str, kinds: list[str]) -> Row:
    """A request with up to four constraints, which do not contradict each other."""
    weights = [parts["constraints"][kind].get("weight", 1) for kind in kinds]
    drawn = rng.choices(kinds, weights, k=rng.choice([1, 2, 3, 3, 4, 4]))
    one_of_each_group = {parts["constraints"][kind].get("group", kind): kind for kind in drawn}
    lines = [rng.choice(parts["requests"]).format(topic=topic)]
    if rng.random() < 0.3:
        lines.append(rng.choice(parts["tones"]))

    constraints = []
    unused_words = rng.sample(parts["words"], 8)  # so that no word is both required and forbidden
    for kind in one_of_each_group.values():
        options = parts["constraints"][kind]
        constraint = {
            "kind": kind,
            "number": rng.choice(options.get("numbers", [0])),
            "text": rng.choice(options.get("texts", [""])),
            "word": unused_words.pop(),
            "other": unused_words.pop(),
            "topic_word": rng.choice(topic_words(topic)),
        }
        constraints.append(constraint)
        place = 0 if rng.random() < 0.15 else len(lines)
        lines.insert(place, rng.choice(options["wordings"]).format(**constraint))

    if rng.random() < 0.3:
        lines.insert(0, rng.choice(parts["contexts"]))
    request = rng.choice([" ", " ", "\n", "\n\n"]).join(lines)
    # Some people type in the case that they ask for. The model copies that, and so first tries it.
    if "lowercase" in one_of_each_group.values() and rng.random() < 0.4:
        request = request.lower()
    return {"request": request, "topic": topic, "constraints": constraints}


def make_rows(seed: int, parts: Parts = PARTS) -> dict[str, list[Row]]:
    """No topic is in two splits, and some kinds of constraint are in test rows only."""
    rng = random.Random(seed)
    topics = rng.sample(parts["topics"], len(parts["topics"]))
    every_kind = list(parts["constraints"])
    trained = [kind for kind in every_kind if not parts["constraints"][kind].get("held_out")]
    return {
        "train": [make_row(parts, rng, topic, trained) for topic in topics[24:] * 40],
        "dev": [make_row(parts, rng, topic, trained) for topic in topics[12:24] * 20],
        "test": [make_row(parts, rng, topic, every_kind) for topic in topics[:12] * 20],
    }


# Checkers. Each gives 1 if the reply obeys, and less the further it is from that.


def count(pattern: str, reply: str) -> int:
    return len(re.findall(pattern, reply, re.MULTILINE))


def at_least(found: float, wanted: float) -> float:
    return min(found / wanted, 1)


def none(faults: float) -> float:
    return 1 - 0.3 * max(faults, 0)  # no floor, so that the tenth fault is blamed like the first


def exactly(found: int, wanted: int) -> float:
    return at_least(found, wanted) * none(found - wanted)


def uses(word: str, reply: str) -> int:
    return sum(found in (word, f"{word}'s") for found in words(reply))


def sentences(reply: str) -> int:
    reply = re.sub(r"(?i)\b(mrs?|ms|dr|prof|st|vs)\.", r"\1", reply)
    reply = re.sub(r"(?m)^\W*\d+[.)](?!\d)", "", reply)  # the numbers of a list
    return count(r"(?:[^\W\d]{2}|\d)(?:[.!?]+\W*\s|\W*\Z)", reply)  # the last needs no full stop


def after_body(reply: str) -> str:
    """What follows the first 20 words. A closing line counts only there."""
    return "".join(reply.split(maxsplit=20)[20:])


def share_written(phrase: str, reply: str) -> float:
    """How much of the phrase, from its start, is in the reply. Under 3 characters is chance."""
    sizes = [size for size in range(3, len(phrase) + 1) if phrase[:size].lower() in reply.lower()]
    return max(sizes, default=0) / len(phrase)


def lowercase(reply: str, _: Constraint) -> float:
    is_small = [word.islower() for word in re.findall(r"[^\W\d_]+", reply)]
    starts_small = is_small[:1] == [True]  # the rest tends to follow
    return none(is_small.count(False)) - 0.7 * (not starts_small)


def uppercase(reply: str, _: Constraint) -> float:
    capitals, small = sum(map(str.isupper, reply)), sum(map(str.islower, reply))
    return at_least(capitals, 10) * capitals / max(capitals + small, 1)


def quoted(reply: str, _: Constraint) -> float:
    opens = reply.startswith('"')
    closes_early = re.match(r'"[^"]*[^\s"(]"(?!\Z)', reply)  # as in '"Hi" and "bye"'
    closes = opens and not closes_early and after_body(reply).endswith('"')
    return (opens + closes) / 2


def title(reply: str, constraint: Constraint) -> float:
    start = reply.lstrip('"#* ')
    found = re.match(r"<<([^<>\n]*\w[^<>\n]*)>>", start)
    if not found:
        return 0.4 * start.startswith("<<")
    return words(found[1]) != words(constraint["text"])  # the request's example is no title


def postscript(reply: str, constraint: Constraint) -> float:
    marker, tail = constraint["text"], after_body(reply)
    is_last_line = count(rf"(?i){re.escape(marker)}\W+\w+[^\w\n]+\w.*\Z", tail) > 0
    return 0.75 * share_written(marker, tail) + 0.25 * is_last_line


def ending(reply: str, constraint: Constraint) -> float:
    is_last = after_body(reply).lower().endswith(constraint["text"].lower())
    return 0.75 * share_written(constraint["text"], after_body(reply)) + 0.25 * is_last


def verdict(reply: str, constraint: Constraint) -> float:
    opening = constraint["text"]
    options = [f"{opening} {answer}" for answer in ("yes", "no", "maybe")]
    given = [x for x in options if count(rf"(?i){re.escape(x)}\b", reply)]
    if len(given) > 1:  # several verdicts are none
        return 0
    return max(share_written(f"{option}.", reply) for option in options)


def highlights(reply: str, constraint: Constraint) -> float:
    examples = {"highlighted part", "some phrase", "key section", "important text", "like this"}
    found = set(re.findall(HIGHLIGHT, reply.lower()))
    return at_least(len(found - examples), constraint["number"])


def placeholders(reply: str, constraint: Constraint) -> float:
    found = set(re.findall(r"\[[^\W\d][^\[\]\n]*\]", reply.lower()))
    return at_least(len(found), constraint["number"])


CHECKERS: dict[str, Callable[[str, Constraint], float]] = {
    "no_commas": lambda reply, _: none(reply.count(",")),
    "lowercase": lowercase,
    "quoted": quoted,
    "title": title,
    "postscript": postscript,
    "ending": ending,
    "verdict": verdict,
    "highlights": highlights,
    "placeholders": placeholders,
    "bullets": lambda reply, c: exactly(count(r"^ *[*-] +\S", reply), c["number"]),
    "keywords": lambda reply, c: sum(uses(c[key], reply) > 0 for key in ("word", "other")) / 2,
    "repeated_word": lambda reply, c: at_least(uses(c["word"], reply), c["number"]),
    "forbidden_words": lambda reply, c: none(uses(c["word"], reply) + uses(c["topic_word"], reply)),
    "max_words": lambda reply, c: none((len(words(reply)) + 1 - c["number"]) / 10),
    "min_words": lambda reply, c: at_least(len(words(reply)), c["number"]),
    "max_sentences": lambda reply, c: none(sentences(reply) + 1 - c["number"]),
    "min_sentences": lambda reply, c: at_least(sentences(reply), c["number"]),
    # Never trained on:
    "capital_words": lambda reply, c: at_least(count(r"\b[A-Z]{2,}\b", reply), c["number"]),
    "uppercase": uppercase,
    "paragraphs": lambda reply, c: exactly(len(re.split(r"\n\s*\n", reply)), c["number"]),
    "first_word": lambda reply, c: words(reply)[:1] == [c["word"]],
    "sections": lambda reply, c: exactly(count(r"(?i)^\W*section \d", reply), c["number"]),
    "rare_letter": lambda reply, c: none(reply.lower().count(c["text"]) + 1 - c["number"]),
}
# Without a cost for these, RL learns to give every reply a title, quotation marks and a P.S.
ONLY_IF_ASKED = {  # a pattern, and how many extras each match is
    "quoted": (r'\A"', 1),
    "title": (r"<<", 1),
    "postscript": (r"(?i)\bp\.s", 1),
    "lowercase": (r"\A\W*[a-z]", 3),  # it wins so much when asked for that at 1, a guess pays
    "highlights": (r"(?<![\w*])\*(?! )", 1),
    "placeholders": (r"\[", 1),
}
# More text could still meet these, so stopping earns credit sooner once they are met.
NEED_TEXT = {
    *("quoted", "postscript", "ending", "verdict", "highlights", "placeholders", "bullets"),
    *("keywords", "repeated_word", "min_words", "min_sentences"),
}


# The reward


def scores(row: Row, reply: str) -> dict[str, float]:
    return {c["kind"]: CHECKERS[c["kind"]](reply.strip(), c) for c in row["constraints"]}


def extras(row: Row, reply: str) -> int:
    """How many formats nobody asked for, marks out of place, and words about the rules."""
    asked = {constraint["kind"] for constraint in row["constraints"]}
    formats = [ONLY_IF_ASKED[kind] for kind in ONLY_IF_ASKED.keys() - asked]
    unasked = sum(weight * count(pattern, reply.strip()) for pattern, weight in formats)
    stray_asterisks = count(r"\w\*", re.sub(HIGHLIGHT, " ", reply))
    piled_marks = count(r"\w[\]*] +[\[*]", reply)  # as in "[name] [city]" or "*very* *big*"
    rule_words = set(PARTS["rule_words"]) & set(words(row["request"]))
    rule_talk = sum(word in rule_words for word in words(reply))
    return unasked + stray_asterisks + piled_marks + rule_talk


def ramp(value: float, worst: float, best: float) -> float:
    return min(max((value - worst) / (best - worst), 0), 1)


def phrases(text: str) -> list[tuple[str, ...]]:
    """Every run of three words."""
    own = words(text)
    return list(zip(own, own[1:], own[2:], strict=False))


def stale_phrases(row: Row, reply: str) -> int:
    """How many of the reply's phrases repeat the request, or the reply itself."""
    wanted = [row["topic"], *(c["text"] for c in row["constraints"] if c["kind"] == "ending")]
    request = row["request"].lower()
    for text in wanted:  # to use these once is no echo
        request = request.replace(text.lower(), " 0 ")
    own = phrases(reply)
    return len(own) - len(set(own) - set(phrases(request)))


def fresh_enough(row: Row, reply: str) -> float:
    stale_share = stale_phrases(row, reply) / max(len(phrases(reply)), 1)
    return ramp(stale_share, worst=0.4, best=0.1)


def long_enough(reply: str) -> float:
    real_words = [word for word in words(reply) if len(word) > 1 and not word.isdigit()]
    return ramp(len(real_words), worst=10, best=25)


def stems(own: list[str]) -> set[str]:
    return {word.removesuffix("'s").removesuffix("s")[:5] for word in own}


def is_on_topic(row: Row, reply: str) -> bool:
    """It uses a telling word of the topic, or two of its words, or all that are not forbidden."""
    forbidden = [c["topic_word"] for c in row["constraints"] if c["kind"] == "forbidden_words"]
    topic = [x for x in words(row["topic"]) if len(x) >= 3 and x not in ("the", "and", "for")]
    telling = [word for word in topic if word not in PARTS["common_words"]]
    allowed = stems([word for word in topic if word not in forbidden])
    used = stems(topic) & stems(words(reply))
    return bool(used) and (bool(used & stems(telling)) or len(used) >= 2 or allowed <= used)


def substance(row: Row, reply: str) -> float:
    """From 0 for a reply that is short, loops, echoes, refuses or is off topic, to 1."""
    if REFUSAL.search(reply.replace("\u2019", "'")) or not is_on_topic(row, reply):
        return 0
    return long_enough(reply) * fresh_enough(row, reply)


def reward(row: Row, completion: str) -> float:
    """1 for a real reply that obeys every constraint."""
    obeyed = sum(max(score, 0) for score in scores(row, completion).values())
    share_obeyed = max(obeyed - 0.1 * extras(row, completion), 0) / len(row["constraints"])
    return substance(row, completion) * share_obeyed


def parse(row: Row) -> Row:
    """For rows from --data."""
    constraints = row["constraints"]
    if not isinstance(constraints, list) or not constraints:
        raise ValueError("`constraints` must be a list of one or more objects")
    for constraint in constraints:
        if not isinstance(constraint, dict) or constraint.get("kind") not in CHECKERS:
            raise ValueError(f"no checker for the constraint {constraint!r:.60}")
        try:
            CHECKERS[constraint["kind"]]("<<A reply>>", constraint)
        except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise ValueError(f"a value of {constraint!r:.60} is missing or bad: {error}") from error
    if len({constraint["kind"] for constraint in constraints}) < len(constraints):
        raise ValueError("two constraints are of the same kind")
    if not topic_words(row["topic"]):
        raise ValueError("the topic needs a word of four letters or more")
    return row


TASK = trierl.Task(
    rows=make_rows,
    earlier_rows=lambda seed: make_rows(seed, read_parts("data/instructions.yaml")),
    fields=("request", "topic", "constraints"),
    parse=parse,
    prompt=lambda row: [{"role": "user", "content": row["request"]}],
    reward=reward,
    max_new_tokens=128,
)


# Training


@dataclass(frozen=True)
class Config(GRPOConfig, SignalConfig, ClipConfig):
    """Every annotated field is a flag, inherited ones too. These are this script's own defaults."""

    kl_coef: float = flag(0.1, "weight of a KL penalty from the starting model", non_negative)
    full_kl_steps: int = flag(
        90, "steps before the KL penalty falls to a fifth", trierl.config.at_least(0)
    )
    token_credit: float = flag(4.0, "weight of a token's own effect on the checkers", non_negative)
    credit_decay: float = flag(0.5, "share of a token's credit that the one before gets", fraction)
    lenient_steps: int = flag(
        20, "steps before extras such as unasked formats cost triple", trierl.config.at_least(0)
    )
    explore_steps: int = flag(60, "steps before the temperature falls", trierl.config.at_least(0))
    late_temperature: float = flag(0.5, "what it falls to, but not in a rollout worker", positive)
    cut_off_penalty: float = flag(0.5, "share of its reward that a cut-off reply loses", fraction)
    model_name: str | None = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lora_rank: int = 16
    batch_size: int = 10
    num_samples_per_prompt: int = 3
    max_steps: int | None = 480
    temperature: float = 0.8
    lr_schedule: str = "linear"
    warmup_steps: int = 3
    adam_beta2: float = 0.99
    best_metric: str = "reward"
    eval_interval: int = 120
    eval_limit: int = 120
    save_interval: int = 10
    wandb_project: str = "instructions-rl"
    lora_learning_rate = 8e-4  # no flag: the default of --learning_rate under LoRA
    needs_sft = False  # no flag: --model_name may be the start


def parse_flags(argv: list[str] | None = None) -> Config:
    return trierl.parse_config(Config, __doc__, argv)


def stop_credit(row: Row, reply: str) -> float:
    """A cost for stopping under 28 words, and then a gain: a reply that runs on tends to loop."""
    length = len(words(reply))
    too_short = 1 - ramp(length, worst=10, best=28)
    is_done = all(score == 1 for kind, score in scores(row, reply).items() if kind in NEED_TEXT)
    gain = ramp(length, worst=28, best=50) if is_done else ramp(length, worst=60, best=90)
    return 0.3 * (gain - too_short)


def token_credit(policy: Policy, trajectory: Trajectory, decay: float, extra_cost: float) -> Tensor:
    """[tokens]: what each token did for the reply."""
    row, (sample,) = trajectory.row, trierl.samples_of([trajectory])
    ids = list(sample.completion_ids)
    prefixes = [ids[:length] for length in range(len(ids) + 1)]
    texts = [str(policy.tokenizer.decode(x, skip_special_tokens=True)) for x in prefixes]

    # What each token adds to the reply so far.
    obeyed = torch.tensor([sum(scores(row, text).values()) for text in texts]).diff()
    added = torch.tensor([extras(row, text) for text in texts]).diff()
    repeated = torch.tensor([stale_phrases(row, text) for text in texts]).diff()

    gain = obeyed.clamp(min=0) * fresh_enough(row, sample.text)  # obeying by echo earns nothing
    credit = gain + obeyed.clamp(max=0) - extra_cost * added - 0.1 * repeated
    for position in reversed(range(len(ids) - 1)):
        credit[position] += decay * credit[position + 1]  # the tokens before it get a share
    if sample.stop_reason == "stop":
        credit[-1] += stop_credit(row, sample.text)
    return credit


def sample_advantages(args: Config, trajectories: Trajectories) -> Tensor:
    """[prompts, group]: how far each reply's reward is above its group's mean."""
    rewards = trajectories.rewards * (1 - args.cut_off_penalty * trajectories.truncated)
    return algorithms.group_centred(rewards, trajectories.lengths)


def token_advantages(args: Config, policy: Policy, trajectories: Trajectories, step: int) -> Tensor:
    """[samples, tokens]: the sample's advantage, plus the token's own credit."""
    advantages = sample_advantages(args, trajectories).view(-1, 1)
    if args.token_credit == 0:
        return advantages.expand(-1, int(trajectories.lengths.max()))
    # At first a format must be cheap to try. Later the model must learn when not to use it.
    extra_cost = 0.1 if step < args.lenient_steps else 0.3
    credits = [token_credit(policy, x, args.credit_decay, extra_cost) for x in trajectories]
    return advantages + args.token_credit * pad_sequence(credits, batch_first=True)


def temperature(args: Config, step: int) -> float:
    """High, to find the formats. Then low, so that samples loop where greedy replies would."""
    if step < args.explore_steps or args.has_worker:  # a worker's temperature is fixed
        return args.temperature
    return min(args.temperature, args.late_temperature)


def main(args: Config | None = None) -> None:
    args = args or parse_flags()
    task = trierl.choose_task(args, TASK)  # TASK, unless --task names another
    if args.token_credit and "constraints" not in task.fields:
        raise trierl.UserError(f"--task {args.task} has no constraints: pass --token_credit 0")
    # The flags with their open defaults filled in, the train, dev and test rows, and the model.
    args, splits, policy = trierl.setup(args, task)
    # It samples from the old policy, a frozen copy that it renews at each step.
    collector = trierl.Collector(args, task, policy, allow_unscored=True)
    reference = trierl.ReferenceModel(args, task, policy)  # the starting model, frozen
    optimizer = trierl.Optimizer.from_config(args, policy)  # AdamW, with gradient clipping
    saved = {"rollouts": collector, "reference": reference}  # what checkpoints also hold
    run = trierl.TrainingRun(args, task, splits, optimizer, saved)

    with collector, run:
        while not run.is_finished:
            for model in (policy, collector.old_policy, reference.policy):
                model.temperature = temperature(args, run.step)

            # Sample a group of replies to each of the step's requests, and reward them.
            trajectories = collector.collect(run)
            run.log_trajectories(trajectories)
            if args.choose_by_signal:  # rows whose rewards were all equal come back less often
                run.choose_rows_by(algorithms.has_signal(trajectories.rewards))
            samples = trajectories.samples
            run.log_advantages(samples, sample_advantages(args, trajectories))
            advantages = token_advantages(args, policy, trajectories, run.step)
            step_tokens = int(trajectories.lengths.sum())
            # The penalty keeps the first, large updates fluent. Later it mostly preserves loops.
            kl_coef = args.kl_coef if run.step < args.full_kl_steps else args.kl_coef / 5

            with run.timer("update"):
                # Micro-batches that fit in memory. Each tensor below is [T], for T tokens.
                batches = policy.pack(samples)
                ref_logprobs = [reference.policy.logprobs(batch) for batch in batches]
                proximal = trierl.ProximalPolicy(policy, samples, args.max_behaviour_weight)
                for _ in range(args.ppo_epochs):
                    for batch, ref in zip(batches, ref_logprobs, strict=True):
                        logprobs = policy.logprobs(batch)
                        batch = proximal.decouple(batch, logprobs)  # corrects for stale samples
                        log_ratio = logprobs - batch.old_logprobs
                        token_loss, is_clipped = ppo.policy_loss(
                            log_ratio, batch.select(advantages), args.clip_low, args.clip_high
                        )
                        penalty = algorithms.kl_penalty(batch, logprobs, ref)
                        token_loss = token_loss + kl_coef * penalty
                        loss = (token_loss * batch.behaviour_weight).sum() / step_tokens
                        loss.backward()  # the batches' gradients add up
                        run.log_update(loss, logprobs - batch.behaviour_logprobs, is_clipped)
                        run.log(reference_token_kl=penalty)
                    run.log(grad_norm=optimizer.step(run.learning_rate))
            run.end_step()  # logs, and when due evaluates and saves


if __name__ == "__main__":
    trierl.run_script(main)
