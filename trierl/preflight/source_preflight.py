"""The preflight of a mixture: that of each source which is trained on."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trierl.config import RLConfig
from trierl.core.errors import note, on_main
from trierl.model.policy import Policy
from trierl.run.checkpoints import write_record
from trierl.run.order import count_steps
from trierl.run.sources import each_source, shares_of
from trierl.tasks.mixture import Mixture, naming_source
from trierl.tasks.splits import Splits


def preflight_sources(
    preflight: Callable[..., dict[str, Any]],
    config: RLConfig,
    task: Mixture,
    splits: Splits,
    policy: Policy,
) -> dict[str, Any]:
    """Each source's estimate of time is for its share of the steps."""
    earlier, plan, shares = policy.preflight, policy.memory_plan, shares_of(task, splits)
    steps = count_steps(config, len(splits.train), full_batches=True)
    findings, policy.memory_plan = {}, None  # the plan is shown once, at the end
    for name, own, source, own_splits in each_source(config, task, splits):
        if not shares[name]:
            continue
        note(f"source {name}")
        own = replace(own, max_steps=max(1, round(shares[name] * steps)))
        policy.preflight = earlier.get("sources", {}).get(name, {})
        with naming_source(name):
            findings[name] = preflight(own, source, own_splits, policy)
    policy.memory_plan = plan
    if plan:
        note(plan.describe())
    warnings = [f"source {name}: {x}" for name, own in findings.items() for x in own["warnings"]]
    record = {"sources": findings, "warnings": warnings}
    on_main(lambda: write_record(Path(config.output_dir) / "preflight.json", record))
    return record
