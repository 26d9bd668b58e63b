"""Supervised fine-tuning on a task's reference solutions: the starting point for RL.

    python sft_train.py --task name_reversal --output_dir checkpoints/sft
    python eval.py checkpoints/sft

The loss is the mean over the batch's answer tokens, end-of-text included. Prompts are not trained.
A task may have its own defaults for these flags: `--task NAME --help` shows them.
"""

import sys
from argparse import Namespace
from functools import cache

import trierl
from trierl import flags

load_task = cache(trierl.load_task)  # a task's file runs once


def parse_flags() -> Namespace:
    parser = flags.Parser(__doc__)
    parser.add_argument("--task", default="name_reversal", help="a bundled task, or FILE.py")
    about = "in an environment: learn the expert's actions, or its reflections"
    parser.add_argument("--role", choices=["policy", "reflection"], default="policy", help=about)
    parser.fixed.append("role")
    flags.add_optimizer(parser, batch_size=16, learning_rate=5e-5, num_epochs=1)
    flags.add_model(parser, model_name="HuggingFaceTB/SmolLM2-135M")
    flags.add_memory(parser, lora_learning_rate=3e-4)
    flags.add_data(parser)
    flags.add_custom_task(parser)
    flags.add_run(parser, wandb_project="sft", interval=500)
    named = parser.parse_args([word for word in sys.argv[1:] if word not in ("-h", "--help")])
    if not named.resume:  # a resume has its saved flags
        flags.use_task_defaults(parser, load_task(named.task).sft_defaults)
    return flags.parse_training(parser)


def main() -> None:
    args = parse_flags()
    task = trierl.configure_task(args, load_task(args.task), for_sft=True)
    task = trierl.in_role(task, args.role)
    if task.solution is None and task.env is None:
        raise trierl.UserError(f"--task {args.task} has no `solution` for SFT to train on")
    splits, policy = trierl.prepare(args, task, multi_turn=True)
    if task.env is None:
        task.check_solutions(splits.train)
    optimizer = trierl.Optimizer(policy, grad_clip=args.grad_clip, weight_decay=args.weight_decay)

    with trierl.Run(args, task, splits, optimizer) as run:
        for step, rows in run.steps():
            rng = trierl.generator(args.seed, "solutions", step)
            if task.env:  # a sample for each of the expert's turns
                samples = trierl.demonstrate(policy, task, rows, rng, args.max_new_tokens)
            else:
                samples = policy.written_samples(task.prompts(rows), task.solutions(rows, rng))
            answer_tokens = sum(len(sample.completion_ids) for sample in samples)
            for batch in policy.pack(samples):  # micro-batches, whose gradients add up
                loss = -policy.logprobs(batch).sum() / answer_tokens
                loss.backward()
                run.log_sum(loss=loss)
            run.log(grad_norm=optimizer.step(run.learning_rate))


if __name__ == "__main__":
    trierl.run_script(main)
