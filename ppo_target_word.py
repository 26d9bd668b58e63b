"""PPO, or a fixed-weight baseline, teaches GPT-2 to use a word when it continues a review.

    python ppo_target_word.py --data hf:stanfordnlp/imdb --output_dir checkpoints/word
    python ppo_target_word.py --data reviews.txt --target_word plot --algorithm baseline
    python eval.py openai-community/gpt2 checkpoints/word --top_k 50 --limit 400 --examples 3 \\
        --reference openai-community/gpt2

The defaults suit a GPU; docs/tasks.md has flags for a CPU. Unlike in the published script
that this replaces, a token is scored among the top k that it was drawn from, and prompts are cut
between words, so that they are the same for every tokenizer.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

import trierl
from trierl import Batch, Critic, Outputs, Rollout, Row, Sample, TrainingRun, algorithms, ppo, ranks
from trierl.config import PPOConfig, at_least, flag

Loss = tuple[Tensor, Tensor | None]  # of each of [T] tokens, and which were clipped if any can be
Objective = Callable[[Batch, Outputs], Loss]
FULL_REWARD = 10.0
WORD_OR_MARK = re.compile(r"\s*(?:'?\w{1,24}|\S)")  # bounded, for scripts written without spaces


def require_text(row: Row) -> Row:
    if not isinstance(row["text"], str):
        raise ValueError(f"expected text, found {row['text']!r:.60}")
    return row


def make_task(
    target_word: str = "it", target_regex: str = "", prompt_length: int = 16, min_chars: int = 0
) -> trierl.Task:
    if target_regex and target_word not in ("it", ""):
        raise trierl.UserError(
            f"--target_word {target_word} would be ignored, as --target_regex is {target_regex!r}: "
            "give one, or set the other to '' if it is the checkpoint's"
        )
    # Not \b, which never matches after a word such as "C++".
    whole_word = rf"(?i)(?<!\w){re.escape(target_word.strip())}(?!\w)"
    try:
        target = re.compile(target_regex or whole_word)
    except (re.error, OverflowError) as error:
        raise trierl.UserError(f"--target_regex {target_regex!r}: {error}") from error
    if target.search(""):
        flag = "--target_regex" if target_regex else "--target_word"
        raise trierl.UserError(f"{flag} matches empty text, so writing nothing would be rewarded")

    def prompt(row: Row) -> str:
        return "".join(x[0] for x in islice(WORD_OR_MARK.finditer(row["text"]), prompt_length))

    def reward(row: Row, completion: str) -> float:
        return FULL_REWARD if target.search(completion) else 0.0

    return trierl.Task(
        source=__file__,
        rows=trierl.bundled("data/review_openings.txt"),
        fields=("text",),
        aliases={"text": ("review", "prompt", "query", "sentence", "content")},
        parse=require_text,
        keep=lambda row: len(row["text"]) > min_chars,
        prompt=prompt,
        reward=reward,
        correct_reward=FULL_REWARD,
        max_new_tokens=16,
        open_ended=True,
        options={
            "target_word": target_word,
            "target_regex": target_regex,
            "prompt_length": prompt_length,
            "min_chars": min_chars,
        },
        with_options=make_task,
    )


TASK = make_task()


@dataclass(frozen=True)
class Config(PPOConfig):
    target_word: str = flag("it", "the word to reward, as a whole word in any case")
    target_regex: str = flag("", "a pattern to reward in place of the word", unset="none")
    prompt_length: int = flag(16, "words and marks in a prompt", at_least(1))
    min_chars: int = flag(None, "use only longer texts", at_least(0), unset="200 for hf:, else 0")
    algorithm: str = flag("ppo", "baseline has no critic or KL", ["ppo", "baseline"], fixed=True)
    correct_scale: float = flag(2.2, "the baseline's weight for a sample with the full reward")
    incorrect_scale: float = flag(-0.01, "the baseline's weight for a sample with no reward")
    model_name: str | None = "openai-community/gpt2"
    batch_size: int = 128
    max_steps: int | None = 100
    learning_rate: float = 5e-6
    lr_schedule: str = "constant"
    top_k: int = 50
    ppo_epochs: int = 4
    value_coef: float = 0.1
    kl_coef: float = 0.4
    kl_control: str = "adaptive"
    dev_decoding: str = "sampled"
    save_interval: int = 25
    eval_interval: int = 25
    wandb_project: str = "target-word"
    lora_learning_rate = 1e-4  # no flag: the default of --learning_rate under LoRA
    needs_sft = False  # no flag: --model_name may be the start


def parse_flags(argv: list[str] | None = None) -> Config:
    args = trierl.parse_config(Config, __doc__, argv, task_options=list(TASK.options))
    default = 200 if str(args.data).startswith("hf:") else 0
    return replace(args, min_chars=default) if args.min_chars is None else args


def ppo_objective(
    args: Config, run: TrainingRun, critic: Critic, scores: Tensor, rollout: Rollout, kl_coef: float
) -> Objective:
    mask, old_values = rollout.mask, rollout.values  # [samples, tokens]
    rewards = ppo.token_rewards(scores, kl_coef * rollout.kl, mask)
    lam = 1.0 if critic.mode == "off" else args.gae_lambda  # below 1, GAE leans on the values
    advantages, returns = ppo.gae(rewards, old_values, mask, args.gamma, lam)
    advantages = ppo.whiten(advantages, mask) if args.whiten else advantages
    explained = ppo.explained_variance(rewards, old_values, mask, args.gamma)
    run.log(kl_coef=kl_coef, explained_variance=explained)

    def token_loss(batch: Batch, output: Outputs) -> Loss:
        log_ratio = output.logprobs - batch.old_logprobs
        advantage = batch.select(advantages) * batch.behaviour_weight
        loss, is_clipped = ppo.policy_loss(log_ratio, advantage, args.clip_low, args.clip_high)
        run.log(policy_loss=loss)
        if critic.mode != "off":
            values = critic(batch, output.hidden)
            old = batch.select(old_values)
            error = ppo.value_loss(values, old, batch.select(returns), args.value_clip)
            loss = loss + args.value_coef * error
            run.log(value_loss=error)
        return loss, is_clipped

    return token_loss


def baseline_objective(args: Config, scores: Tensor, full: float = FULL_REWARD) -> Objective:
    """-w * log p. A rewarded sample's w follows its score, so that a graded reward works too."""
    weights = torch.where(scores > 0, args.correct_scale * scores / full, args.incorrect_scale)

    def token_loss(batch: Batch, output: Outputs) -> Loss:
        advantage = batch.per_token(weights) * batch.behaviour_weight
        return -advantage * output.logprobs, None

    return token_loss


def update(
    args: Config, run: TrainingRun, samples: list[Sample], rollout: Rollout, objective: Objective
) -> None:
    """An optimizer step for each minibatch of each PPO epoch, unless --stop_kl ends them."""
    policy, optimizer = run.policy, run.optimizer
    proximal = trierl.ProximalPolicy(policy, samples, args.max_behaviour_weight, minibatches=True)
    minibatches = trierl.minibatches(
        len(samples), args.minibatch_size, args.ppo_epochs, args.seed, run.step + 1
    )
    for updates, chosen in enumerate(minibatches):
        tokens = int(rollout.mask[chosen].sum())
        drift = torch.zeros(())  # the minibatch's mean KL from the old policy
        for batch in policy.pack(samples, keep=chosen):  # micro-batches, whose gradients add up
            output = policy.outputs(batch, entropy=args.entropy_coef > 0)
            batch = proximal.decouple(batch, output.logprobs)  # corrects for stale samples
            loss, is_clipped = objective(batch, output)
            loss = loss - args.entropy_coef * output.entropy
            (loss.sum() / tokens).backward()
            log_ratio = output.logprobs - batch.old_logprobs
            run.log_update(loss, log_ratio, is_clipped)
            drift = drift + ppo.kl_estimate(log_ratio.detach()).sum() / tokens
        if updates > 0 and args.stop_kl and ranks.total(drift) > args.stop_kl:
            optimizer.discard()
            break
        run.log(grad_norm=optimizer.step(run.learning_rate))
        run.count("updates")


def log_game(run: TrainingRun, prompts: list[str], samples: list[Sample], scores: Tensor) -> None:
    """The published script's logs, and one example on the console."""
    queries = [prompt for prompt in prompts for _ in range(scores.shape[1])]
    responses = [sample.text for sample in samples]
    rewards = scores.flatten().tolist()
    run.log_table("game_log", query=queries, response=responses, reward=rewards)
    run.log_histogram("env/reward_dist", scores)
    run.log_as("env/reward_mean", scores)
    run.log_as("env/reward_std", scores.std(correction=0))
    trierl.note(f"{queries[0]!r} -> {responses[0]!r} (reward {rewards[0]:g})")


def main(args: Config | None = None) -> None:
    args = args or parse_flags()
    task = make_task(args.target_word, args.target_regex, args.prompt_length, args.min_chars)
    if args.task and (args.target_word != "it" or args.target_regex):
        trierl.note("warning: --target_word and --target_regex do not apply with --task")
    task = trierl.choose_task(args, task)
    args, splits, policy = trierl.setup(args, task)
    collector = trierl.Collector(args, task, policy, allow_unscored=True)  # a frozen old policy
    reference = trierl.ReferenceModel(args, task, policy)
    critic = Critic(policy, args.critic if args.algorithm == "ppo" else "off", args.value_head)
    optimizer = trierl.Optimizer.from_config(args, policy, critic)
    kl_control = ppo.KLController.from_config(args)
    saved = {  # what checkpoints hold beside the model
        "reference": reference,
        "critic": critic,
        "kl_control": kl_control,
        "rollouts": collector,
    }
    run = trierl.TrainingRun(args, task, splits, optimizer, saved, full_batches=True)

    with collector, run:
        while not run.is_finished:
            trajectories = collector.collect(run)
            samples = trajectories.samples
            # [prompts, group]. Where a reward gives None, the sample gets the mean.
            scores = algorithms.fill_unscored(trajectories.rewards)
            run.log_trajectories(trajectories)
            log_game(run, task.prompts(trajectories.rows), samples, scores)
            run.log_seconds("get_response", trajectories.seconds.get("sample", 0))
            run.log_seconds("get_rewards", trajectories.seconds["reward"])

            with run.timer("optimization"):
                rollout = trierl.measure_rollout(samples, reference.policy, critic)
                run.log(reference_kl=rollout.mean_kl)  # the baseline only watches it
                if args.algorithm == "ppo":
                    kl_coef = kl_control.coefficient
                    objective = ppo_objective(args, run, critic, scores, rollout, kl_coef)
                else:
                    objective = baseline_objective(args, scores, task.correct_reward or 1)
                update(args, run, samples, rollout, objective)
                kl_control.update(rollout.mean_kl, len(samples))
            run.end_step()


if __name__ == "__main__":
    trierl.run_script(main)
