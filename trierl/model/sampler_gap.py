"""Checking that an external sampler computes the log-probs that the policy does."""

import torch

from trierl.config import ModelConfig, SamplingConfig
from trierl.core import ranks
from trierl.core.batch import Sample
from trierl.core.errors import SharedError, join_shares
from trierl.core.seeds import generator
from trierl.model.completions import Request
from trierl.model.policy import Policy
from trierl.model.sampling import complete, sampling_from, sampling_params

PROBES = ["Once upon a time", "1, 2, 3,", "def main():", "The answer is"]
PROBE_TOKENS = 8


def gap_limit(config: ModelConfig, policy: Policy) -> float:
    return config.part(SamplingConfig).max_sampler_gap or (
        0.01 if policy.precision == "fp32" else 0.2
    )


def gap_causes(name: str) -> str:
    return (
        f"{name}'s version of this model differs from transformers', or some weights did not reach "
        "it. Try --sampler builtin; if only rounding is to blame, --precision fp32 or a higher "
        "--max_sampler_gap will do"
    )


def check_gap_at_start(config: ModelConfig, policy: Policy) -> None:
    params = sampling_params(policy, PROBE_TOKENS)
    uniforms = generator(0, "sampler gap").random((len(PROBES), PROBE_TOKENS), "f4")
    requests = list(map(Request, policy.encode(PROBES), [params] * len(PROBES), uniforms))
    own = requests[policy.sampling_share(len(requests))]
    with sampling_from(policy) as fast:
        samples = join_shares(lambda: complete(fast, own), Sample)
    name = policy.sampler().name
    with torch.no_grad():
        gaps = [policy.logprobs(batch) - batch.old_logprobs for batch in policy.pack(samples)]
    total = sum(ranks.gather(sum(gap.abs().sum().item() for gap in gaps)))
    gap = total / sum(len(x.completion_ids) for x in samples)
    if not gap <= gap_limit(config, policy):
        raise SharedError(
            f"{name}'s log-probs are {gap:.3g} from the model's own: {gap_causes(name)}"
        )


def check_gap_at_step(config: ModelConfig, policy: Policy, gap: float, step: int) -> None:
    if (sampler := policy.external_sampler) and gap > gap_limit(config, policy):
        raise SharedError(
            f"train/sampler_gap is {gap:.3g} at step {step}: {gap_causes(sampler.name)}"
        )
