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
from argparse import Namespace
from collections.abc import Callable
from itertools import islice

import torch
from torch import Tensor

import trierl
from trierl import Batch, Critic, Outputs, Rollout, Row, Run, Sample, flags, ppo, ranks

Objective = Callable[[Batch, Outputs], Tensor]  # the loss of each of a batch's [T] tokens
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
        fields=("text",),
        aliases={"text": ("review", "prompt", "query", "sentence", "content")},
        parse=require_text,
        keep=lambda row: len(row["text"]) > min_chars,
        prompt=prompt,
        reward=reward,
        correct_reward=FULL_REWARD,
        default_data=(trierl.bundled("data/review_openings.txt"),),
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


def parse_flags() -> Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("target word").add_argument
    add("--target_word", default="it", help="rewarded as a whole word, in any case")
    add("--target_regex", default="", help="reward this pattern instead (default: none)")
    add("--prompt_length", type=flags.at_least(1), default=16, help="in words and marks")
    add("--min_chars", type=flags.at_least(0), help="use longer texts (default: 200 for hf:, or 0)")
    add("--algorithm", choices=["ppo", "baseline"], default="ppo", help="baseline: no critic or KL")
    add("--correct_scale", type=flags.number, default=2.2, help="baseline: w at the full reward")
    add("--incorrect_scale", type=flags.number, default=-0.01, help="baseline: w with no reward")
    flags.add_ppo(
        parser, minibatch_size=128, ppo_epochs=4, value_coef=0.1, kl_coef=0.4, kl_control="adaptive"
    )
    flags.add_sampling(parser, top_k=50)
    flags.add_optimizer(
        parser, batch_size=128, learning_rate=5e-6, max_steps=100, lr_schedule="constant"
    )
    flags.add_model(parser, model_name="openai-community/gpt2")
    flags.add_memory(parser, lora_learning_rate=1e-4)
    flags.add_task(parser)
    flags.add_data(parser)
    flags.add_run(parser, wandb_project="target-word", interval=25)
    parser.fixed.append("algorithm")
    args = flags.parse_training(parser, needs_sft=False, task_options=list(TASK.options))
    if args.min_chars is None:
        args.min_chars = 200 if str(args.data).startswith("hf:") else 0
    return args


def ppo_objective(
    args: Namespace, run: Run, critic: Critic, scores: Tensor, rollout: Rollout, kl_coef: float
) -> Objective:
    mask, old_values = rollout.mask, rollout.values  # [samples, tokens]
    rewards = ppo.token_rewards(scores, kl_coef * rollout.kl, mask)
    lam = 1.0 if critic.mode == "off" else args.gae_lambda  # below 1, GAE leans on the values
    advantages, returns = ppo.gae(rewards, old_values, mask, args.gamma, lam)
    advantages = ppo.whiten(advantages, mask) if args.whiten else advantages
    explained = ppo.explained_variance(rewards, old_values, mask, args.gamma)
    run.log(kl_coef=kl_coef, explained_variance=explained)

    def token_loss(batch: Batch, output: Outputs) -> Tensor:
        log_ratio, advantage = output.logprobs - batch.old_logprobs, batch.select(advantages)
        loss, is_clipped = ppo.policy_loss(log_ratio, advantage, args.clip_low, args.clip_high)
        run.log(policy_loss=loss, clip_fraction=is_clipped)
        if critic.mode == "off":
            return loss
        values, old = critic(batch, output.hidden), batch.select(old_values)
        error = ppo.value_loss(values, old, batch.select(returns), args.value_clip)
        run.log(value_loss=error)
        return loss + args.value_coef * error

    return token_loss


def baseline_objective(args: Namespace, scores: Tensor, full: float = FULL_REWARD) -> Objective:
    """-w * log p. A rewarded sample's w follows its score, so that a graded reward works too."""
    weights = torch.where(scores > 0, args.correct_scale * scores / full, args.incorrect_scale)
    return lambda batch, output: -batch.per_token(weights) * output.logprobs


def log_game(run: Run, prompts: list[str], samples: list[Sample], scores: Tensor) -> None:
    """The published script's logs, and one example on the console."""
    queries = [prompt for prompt in prompts for _ in range(scores.shape[1])]
    responses, rewards = [sample.text for sample in samples], scores.flatten().tolist()
    run.log_table("game_log", query=queries, response=responses, reward=rewards)
    run.log_histogram("env/reward_dist", scores)
    run.log_as("env/reward_mean", scores)
    run.log_as("env/reward_std", scores.std(correction=0))
    trierl.note(f"{queries[0]!r} -> {responses[0]!r} (reward {rewards[0]:g})")


def main() -> None:
    args = parse_flags()
    task = make_task(args.target_word, args.target_regex, args.prompt_length, args.min_chars)
    if args.task and (args.target_word != "it" or args.target_regex):
        trierl.note("warning: --target_word and --target_regex do not apply with --task")
    task = trierl.chosen_task(args, task)
    is_ppo = args.algorithm == "ppo"
    splits, policy = trierl.prepare(args, task)
    old_policy, reference = policy.frozen_copy(), trierl.Reference(args, task, policy)
    critic = Critic(policy, args.critic if is_ppo else "off")
    optimizer = trierl.Optimizer.from_flags(args, policy, critic)
    kl_control = ppo.KLController.from_flags(args)
    saved = {"reference": reference, "critic": critic, "kl_control": kl_control}

    with Run(args, task, splits, optimizer, saved, full_batches=True) as run:
        for step, rows in run.steps():
            with run.timer("get_response"):
                old_policy.copy_from(policy)
                samples = trierl.sample(
                    old_policy,
                    task.prompts(rows),
                    samples_per_prompt=args.num_samples_per_prompt,
                    max_new_tokens=args.max_new_tokens,
                    top_k=args.top_k,
                    seed=args.seed,
                    step=step,
                )

            with run.timer("get_rewards"):
                scores = task.score(rows, samples)  # [prompts, samples of each]
                log_game(run, task.prompts(rows), samples, scores)
                run.log_rollouts(rows, samples, scores)

            with run.timer("optimization"):
                rollout = trierl.measure_rollout(samples, reference.policy, critic)
                run.log(reference_kl=rollout.mean_kl)  # the baseline only watches it
                objective = (
                    ppo_objective(args, run, critic, scores, rollout, kl_control.coefficient)
                    if is_ppo
                    else baseline_objective(args, scores, task.correct_reward or 1)
                )
                minibatches = trierl.minibatches(
                    len(samples), args.minibatch_size, args.ppo_epochs, args.seed, step
                )
                for updates, chosen in enumerate(minibatches):
                    tokens, drift = int(rollout.mask[chosen].sum()), torch.zeros(())
                    for batch in policy.pack(samples, keep=chosen):  # their gradients add up
                        output = policy.outputs(batch, entropy=args.entropy_coef > 0)
                        loss = objective(batch, output) - args.entropy_coef * output.entropy
                        (loss.sum() / tokens).backward()
                        kl = ppo.kl_estimate(output.logprobs.detach() - batch.old_logprobs)
                        drift = drift + kl.sum() / tokens
                        run.log(loss=loss, kl=kl)
                    if updates > 0 and args.stop_kl and ranks.total(drift) > args.stop_kl:
                        optimizer.discard()
                        break
                    run.log(grad_norm=optimizer.step(run.learning_rate))
                    run.count("updates")
                kl_control.update(rollout.mean_kl, len(samples))


if __name__ == "__main__":
    trierl.run_script(main)
