"""On-policy distillation: the student samples, and a teacher's log-probs reward each token.

    python sft_train.py --model_name gpt-micro --max_steps 1200 --batch_size 32 \\
        --learning_rate 2e-3 --warmup_steps 20 --output_dir checkpoints/teacher
    trierl demo   # its checkpoints/demo/sft is the student
    python examples/distill.py --teacher checkpoints/teacher --learning_rate 2e-3 \\
        --max_steps 450 --warmup_steps 20 --lr_schedule linear --adam_beta2 0.99 \\
        --sft_model_path checkpoints/demo/sft --output_dir checkpoints/distilled
    python eval.py checkpoints/demo/sft checkpoints/distilled checkpoints/teacher

A token's advantage is log p_teacher - log p_student, so the update follows the gradient of
KL(student || teacher) at each prefix that the student wrote (Agarwal et al. 2024). The task's
reward is only logged. The two models must have the same tokens, also for any images.
"""

from dataclasses import dataclass

import trierl
from trierl.config import CustomTaskConfig, RLConfig, flag
from trierl.model.presets import PRESETS


@dataclass(frozen=True)
class Config(RLConfig, CustomTaskConfig):
    teacher: str | None = flag(None, "the model to imitate: a run folder, a folder or a hub id")
    task: str = "name_reversal"
    batch_size: int = 64
    max_steps: int | None = 500
    wandb_project: str = "distill"
    lora_learning_rate = 3e-4
    learns_from_rewards = False

    def validate(self) -> None:
        super().validate()
        if self.ppo_epochs > 1:
            raise trierl.UserError("--ppo_epochs: distillation makes one pass over its samples")
        if not self.teacher:
            raise trierl.UserError("--teacher is needed: the model to imitate")
        if self.teacher in PRESETS:
            raise trierl.UserError(f"--teacher {self.teacher} has random weights: train it first")


def parse_flags(argv: list[str] | None = None) -> Config:
    return trierl.parse_config(Config, __doc__, argv)


def main(args: Config | None = None) -> None:
    args = args or parse_flags()
    task = trierl.with_settings(args, trierl.load_task(args.task))
    args, splits, student = trierl.setup(args, task)
    teacher = trierl.build_policy(args, task, str(args.teacher), frozen=True)
    if teacher.tokenizer.get_vocab() != student.tokenizer.get_vocab():
        raise trierl.UserError(f"--teacher {args.teacher} has other tokens than the student")
    collector = trierl.Collector(args, task, student)
    optimizer = trierl.Optimizer.from_config(args, student)
    run = trierl.TrainingRun(args, task, splits, optimizer, saved={"rollouts": collector})

    with collector, run:
        while not run.is_finished:
            trajectories = collector.collect(run)
            run.log_trajectories(trajectories)
            samples = trajectories.samples
            kl = trierl.measure_rollout(samples, teacher).kl  # as sampled, minus the teacher's
            tokens = sum(len(sample.completion_ids) for sample in samples)
            proximal = trierl.ProximalPolicy(student, samples, args.max_behaviour_weight)
            for batch in student.pack(samples):  # micro-batches, whose gradients add up
                logprobs = student.logprobs(batch)  # [T] completion tokens
                batch = proximal.decouple(batch, logprobs)  # corrects for stale samples
                teacher_logprobs = batch.behaviour_logprobs - batch.select(kl)
                advantage = teacher_logprobs - logprobs.detach()
                token_loss = -advantage * batch.behaviour_weight * logprobs
                (token_loss.sum() / tokens).backward()
                run.log(teacher_kl=-advantage)
            run.log(grad_norm=optimizer.step(run.learning_rate))
            run.end_step()


if __name__ == "__main__":
    trierl.run_script(main)
