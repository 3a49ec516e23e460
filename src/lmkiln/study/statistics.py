"""Paired differences from the baseline, and what may be concluded from them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

Verdict = Literal["baseline", "better", "worse", "inconclusive"]

ALPHA = 0.05  # the chance that a study of variants with no effect claims any
MOST_SEEDS = 1000
_POWER = 0.8  # the customary chance of finding an effect of the size that was seen


class Difference(NamedTuple):
    mean: float
    interval: tuple[float, float] | None  # None with a single seed
    verdict: Verdict
    seeds_needed: int | None  # if inconclusive: for a difference of this size to show; None if past MOST_SEEDS


def paired(
    variant: Sequence[float],
    baseline: Sequence[float],
    comparisons: int,
    higher_is_better: bool = False,
    step: float = 0.0,
) -> Difference:
    """A paired t interval with Bonferroni's correction for this many comparisons.

    A score that moves in steps, as an accuracy does, can differ by the same amount in every seed by chance. So its
    deviation is taken to be one `step` at least.
    """
    differences = np.subtract(variant, baseline)
    mean, count, level = float(differences.mean()), len(differences), 1 - ALPHA / comparisons / 2
    if count < 2:
        return Difference(mean, None, "inconclusive", None)
    deviation = max(step, float(differences.std(ddof=1)))
    margin = float(stats.t.ppf(level, count - 1)) * deviation / count**0.5
    interval = (mean - margin, mean + margin)
    if abs(mean) > margin:
        return Difference(mean, interval, "better" if (mean > 0) == higher_is_better else "worse", None)
    seeds = np.arange(count + 1, MOST_SEEDS + 1)
    enough = abs(mean) * seeds**0.5 > deviation * (stats.t.ppf(level, seeds - 1) + stats.t.ppf(_POWER, seeds - 1))
    return Difference(mean, interval, "inconclusive", int(seeds[enough][0]) if enough.any() else None)
