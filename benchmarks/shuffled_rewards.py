"""The control for grpo_instructions.py: each reply is trained on the advantages of a random one.

    python benchmarks/shuffled_rewards.py --max_steps 30 --output_dir checkpoints/shuffled

It takes that script's flags. What the model gains here does not come from the checkers.
"""

import runpy
from typing import Any

from torch import Tensor

import trierl

script = runpy.run_path(str(trierl.bundled("grpo_instructions.py")))
true_advantages = script["token_advantages"]


def shuffled_advantages(args: Any, policy: trierl.Policy, trajectories: Any, step: int) -> Tensor:
    advantages = true_advantages(args, policy, trajectories, step)  # [samples, tokens]
    rng = trierl.generator(args.seed, "shuffle", step)
    return advantages[rng.permutation(len(advantages))]


if __name__ == "__main__":
    script["main"].__globals__["token_advantages"] = shuffled_advantages
    trierl.run_script(script["main"])
