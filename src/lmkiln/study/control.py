"""Whether a study could see anything: what the layers add to a control in which they are frozen."""

from collections.abc import Sequence
from math import ceil
from statistics import fmean, stdev
from typing import Any

from lmkiln.study.runner import Score
from lmkiln.study.study import Study

# The least share of the control's loss, or of its errors, that the layers must take away. Tuning has less to gain.
_LEAST_GAIN, _LEAST_TUNING_GAIN = 0.05, 0.01
_LEAST_DEVIATIONS = 3  # of the baseline between seeds
# From scratch, the layers add next to nothing at first. docs/benchmarks.md has the figures behind these two.
_ENOUGH_TOKENS, _ENOUGH_STEPS = 1_000_000, 500
_MOST_GROWTH = 8  # a tuning budget is extrapolated no further
_WORN_OUT = 20  # epochs, after which a larger budget would not help


def judge(study: Study, baseline: Sequence[Score], frozen: Sequence[Score]) -> dict[str, Any]:
    """`gain` is positive where the layers help."""
    measure, scores = study.measure, [each.counted for each in baseline]
    control = fmean(each.counted for each in frozen)
    gain = (fmean(scores[: len(frozen)]) - control) * (1 if measure.higher_is_better else -1)
    room = 1 - control if measure.higher_is_better else control
    noise = max(stdev(scores) if len(scores) > 1 else 0.0, 1 / (baseline[0].rows or float("inf")))
    least = max((_LEAST_TUNING_GAIN if study.design.base else _LEAST_GAIN) * room, _LEAST_DEVIATIONS * noise)
    judged = {"scores": [each.score for each in frozen], "mean": control, "gain": gain, "least_gain": least}
    informative = gain >= least and gain > 0
    hopeless = informative or room < least or any(each.score is None for each in baseline)
    return judged | {
        "informative": informative,
        "budget_needed": None if hopeless else _budget(study, baseline, gain, least),
    }


def _budget(study: Study, baseline: Sequence[Score], gain: float, least: float) -> dict[str, int] | None:
    """Steps or seconds, with room to spare. None if the data has been read too often already."""
    tokens, steps = (fmean(getattr(each, name) for each in baseline) for name in ("tokens", "steps"))
    if tokens * study.design.data.share > _WORN_OUT * study.design.data_tokens or not steps:
        return None
    growth = min(_MOST_GROWTH, max(2, 1.5 * least / gain)) if gain > 0 else _MOST_GROWTH
    if study.design.base is None:
        growth = max(2, min(2 * _ENOUGH_STEPS / steps, max(_ENOUGH_STEPS / steps, _ENOUGH_TOKENS / tokens)))
    name = "seconds" if study.design.train.get("seconds") else "steps"
    needed = ceil(growth * study.design.train[name])
    unit = 10 ** max(0, len(str(needed)) - 2)
    return {name: ceil(needed / unit) * unit}
