"""Intervals over rows that share pictures."""

import numpy as np
import pytest

from trierl.core.images import mark_of
from trierl.core.stats import mean_interval, paired_difference, share_interval, wilson_interval
from trierl.evaluation.clusters import clusters_of
from trierl.evaluation.items import Item
from trierl.evaluation.summary import summarize_items


def item(pictures, correct=True, source=None):
    prompt = "".join(mark_of(f"{number:015x}") for number in pictures) + "How many?"
    outcome = {"sampled": ["3"], "sampled_correct": [correct], "kl": float(correct)}
    return Item({}, prompt, "3", "3", float(correct), correct, **outcome, source=source)


def test_rows_are_linked_by_any_shared_picture_but_a_worked_example():
    rows = [[1], [2], [], [3, 1], [], [4, 3], [2]]
    assert clusters_of([item(own) for own in rows]) == [0, 1, 2, 0, 4, 0, 1]
    with_example = [item([9, *own], source="a") for own in rows]
    others = [item([2], source="b"), item([5], source="b")]
    assert clusters_of(with_example + others) == [0, 1, 2, 0, 4, 0, 1, 1, 8]


def test_asking_each_question_five_times_narrows_no_interval():
    def intervals(times):
        before = [item([n], n % 3 == 0) for n in range(60) for _ in range(times)]
        after = [item([n], n % 2 == 0) for n in range(60) for _ in range(times)]
        return {k: x for k, x in summarize_items(after, before).items() if k.endswith("ci95")}

    once, five_times = intervals(1), intervals(5)
    assert once["ci95"] == wilson_interval(0.5, 60) and len(once) == 8
    for name, interval in once.items():
        assert five_times[name] == pytest.approx(interval, abs=0.002), name


@pytest.mark.parametrize("pictures", [12, 60])
@pytest.mark.parametrize("spread", [0.3, 3, 1000])  # of a beta; the last has no clustering
def test_the_intervals_cover_the_truth(pictures, spread):
    rng, trials = np.random.default_rng(0), 400
    covered, widths = np.zeros(2), []
    for _ in range(trials):
        clusters = np.repeat(np.arange(pictures), rng.integers(2, 12, pictures))
        chances = rng.beta(spread, spread, (2, pictures))[:, clusters]
        before, after = (rng.random(chances.shape) < chances).tolist()
        low, high = share_interval(after, clusters.tolist())
        _, (least, most) = paired_difference(before, after, clusters.tolist())
        covered += [low <= 0.5 <= high, least <= 0 <= most]
        widths.append((high - low) / np.ptp(share_interval(after)))
    assert (covered / trials > 0.92).all()
    assert spread < 1000 or np.mean(widths) < 1.3


def test_equal_outcomes_count_once_for_each_picture():
    clusters = [n // 10 for n in range(50)]
    assert share_interval([True] * 50, clusters) == wilson_interval(1, 5)
    assert mean_interval([float(n) for n in clusters], clusters) == (2, None)
