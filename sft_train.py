"""Supervised fine-tuning on a task's reference solutions: the starting point for RL.

    python sft_train.py --task name_reversal --output_dir checkpoints/sft
    python eval.py checkpoints/sft

The loss is the mean over the batch's answer tokens, end-of-text included. Prompts are not trained.
"""

from argparse import Namespace

import trierl
from trierl import flags


def parse_flags() -> Namespace:
    parser = flags.Parser(__doc__)
    parser.add_argument("--task", default="name_reversal", help="a bundled task, or FILE.py")
    flags.add_optimizer(parser, batch_size=16, learning_rate=5e-5, num_epochs=1)
    flags.add_model(parser, model_name="HuggingFaceTB/SmolLM2-135M")
    flags.add_data(parser)
    flags.add_run(parser, wandb_project="sft", interval=500)
    return flags.parse_training(parser)


def main() -> None:
    args = parse_flags()
    task = trierl.load_task(args.task)
    if task.solution is None:
        raise trierl.UserError(f"--task {args.task} has no `solution` for SFT to train on")
    splits, policy = trierl.prepare(args, task)
    optimizer = trierl.Optimizer(policy, grad_clip=args.grad_clip, weight_decay=args.weight_decay)

    with trierl.Run(args, task, splits, optimizer) as run:
        for _, rows in run.steps():
            samples = policy.written_samples(task.prompts(rows), task.solutions(rows))
            answer_tokens = sum(len(sample.completion_ids) for sample in samples)
            for batch in policy.pack(samples):  # micro-batches, whose gradients add up
                loss = -policy.logprobs(batch).sum() / answer_tokens
                loss.backward()
                run.log_sum(loss=loss)
            run.log(grad_norm=optimizer.step(run.learning_rate))


if __name__ == "__main__":
    trierl.run_script(main)
