"""A few of the starting model's samples, drawn in a bounded time."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trierl.config import RLConfig
from trierl.core import ranks
from trierl.core.batch import Sample
from trierl.core.errors import note
from trierl.data.files import Row
from trierl.engine.kernels import COMPILE
from trierl.model.policy import Policy
from trierl.rollouts.one_turn.episode import sample
from trierl.run.order import Shuffle
from trierl.tasks.task import Task

SECONDS = 55.0  # after which the samples that are still running are cut off
CPU_SAMPLES, GPU_SAMPLES = 32, 256


@dataclass(frozen=True)
class Probe:
    rows: list[Row]
    samples: list[Sample]  # a row's are adjacent
    limit: int
    seconds: float

    @property
    def is_whole(self) -> bool:
        """Did every sample reach its end, or the limit, in time?"""
        cut_off = (x for x in self.samples if x.stop_reason == "length")
        return all(len(x.completion_ids) == self.limit for x in cut_off)

    def cut_to(self, limit: int, policy: Policy) -> "Probe":
        """What a lower limit would have given. A CPU's time goes mostly with the tokens drawn."""

        def cut(whole: Sample) -> Sample:
            if len(ids := whole.completion_ids[:limit]) == len(whole.completion_ids):
                return whole
            text, plain = (
                str(policy.tokenizer.decode(list(ids), skip_special_tokens=skips))
                for skips in (False, True)
            )
            short = Sample(whole.prompt_ids, ids, text, whole.logprobs[:limit], plain_text=plain)
            return replace(short, stop_reason="length", opening=whole.opening)

        samples = [*map(cut, self.samples)]
        now, before = (sum(len(x.completion_ids) for x in own) for own in (samples, self.samples))
        return Probe(self.rows, samples, limit, self.seconds * now / before)


def probe_rows(config: RLConfig, train: list[Row], policy: Policy) -> list[Row]:
    """The first step's rows, or as many of them as one batch of samples holds."""
    most = GPU_SAMPLES if policy.device.type == "cuda" else CPU_SAMPLES
    rows = Shuffle(train, config.seed).take(0, config.batch_size)
    return rows[: max(1, most // config.num_samples_per_prompt)]


def run_probe(
    policy: Policy, task: Task, rows: Sequence[Row], limit: int, *, group: int = 1, seed: int = 0
) -> Probe:
    prompts = task.prompts(rows)
    if COMPILE in policy.kernels:  # so that compiling is not timed
        sample(policy, prompts, max_new_tokens=min(2, limit), samples_per_prompt=group)
    note(f"sampling {len(prompts) * group} answers, for at most {SECONDS:.0f} s")
    start = time.perf_counter()
    samples = sample(
        policy,
        prompts,
        max_new_tokens=limit,
        samples_per_prompt=group,
        seed=seed,
        progress="sampling",
        seconds=SECONDS,
    )
    # Every rank must come to the same conclusions.
    return Probe(list(rows), samples, limit, max(ranks.gather(time.perf_counter() - start)))
