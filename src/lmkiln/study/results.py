"""A finished study as data."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from lmkiln.study import wording
from lmkiln.study.command import reproducing_command
from lmkiln.study.control import judge
from lmkiln.study.movement import Movement
from lmkiln.study.runner import Score
from lmkiln.study.statistics import ALPHA, paired
from lmkiln.study.study import Run, Study
from lmkiln.training.config import RunConfig
from lmkiln.training.planner import flops_per_token

_LONGEST_REACH = 3  # doublings; the half-budget runs say nothing about more


def summarise(studies: Sequence[Study], options: RunConfig) -> dict[str, Any]:
    """With several sizes, each is under `sizes`, and the other figures are those of the largest."""
    design, measure = studies[0].design, studies[0].measure
    comparisons = (len(design.variants) - 1) * len(studies)
    sizes = sorted((_summarise(study, comparisons) for study in studies), key=lambda each: each["parameters"])
    summary = {"metric": measure.key, "higher_is_better": measure.higher_is_better, **sizes[-1]}
    summary |= {"informative": all(each["informative"] for each in sizes), "seeds": design.seeds}
    summary |= {"confidence": 1 - ALPHA, "command": reproducing_command(studies, options)}
    summary |= {"sizes": sizes} if studies[0].size else {}
    return {"conclusion": wording.conclusion(summary)} | summary


def _summarise(study: Study, comparisons: int) -> dict[str, Any]:
    def finished(runs: Sequence[Run]) -> list[Score]:
        return [result for run in runs if (result := study.result(run))]

    measure, sign = study.measure, 1 if study.measure.higher_is_better else -1
    baseline, halves = (finished(study.runs(study.baseline, control)) for control in (None, "half"))
    control = judge(study, baseline, finished(study.runs(study.baseline, "frozen")))
    doubling = fmean(
        [sign * (whole.counted - half.counted) for half, whole in zip(halves, baseline, strict=False)] or [0]
    )
    variants = []
    for variant in study.design.variants:
        results, plan = finished(study.runs(variant)), study.plans[variant.name]
        medians = ("tokens", "seconds", "tokens_per_second", "peak_memory")
        entry: dict[str, Any] = {
            "name": variant.name,
            "changes": variant.changes(),
            measure.key: [each.score for each in results],
            "diverged": [seed for seed, each in enumerate(results) if each.score is None],
            "mean": fmean(each.counted for each in results),
            "verdict": "baseline",
            "parameters": plan.spec.num_parameters(),
            "trained_parameters": results[0].trained_parameters or plan.spec.num_parameters(),
            "rate": study.rate(variant),
            "sweep": {f"{rate:g}": score for rate, score in study.swept(variant).items()},
            **{name: median(getattr(each, name) for each in results) for name in medians},
            "budget": plan.settings.model_dump(include={"steps", "seconds"}, exclude_none=True),
            "curves": [each.curve for each in results],
        }
        entry["flops"] = entry["tokens"] * flops_per_token(plan.spec, plan.sequence_length, bool(plan.lora))
        if variant is not study.baseline:
            scores, baseline_scores = ([each.counted for each in some] for some in (results, baseline))
            step = 1 / (baseline[0].rows or float("inf"))
            difference = paired(scores, baseline_scores, comparisons, measure.higher_is_better, step)
            gain = sign * difference.mean
            entry |= {"difference": difference.mean, "interval": difference.interval, "verdict": difference.verdict}
            entry["seeds_needed"] = difference.seeds_needed
            entry["share_of_layers"] = gain / control["gain"] + 0.0 if control["gain"] > 0 else None
            entry["baseline_compute_to_match"] = (
                2 ** (gain / doubling) if abs(gain) < _LONGEST_REACH * doubling else None
            )
            entry["own_parameters"] = own = _own_parameters(results)
            entry["moved"] = (
                any(each["moved"] for each in own) and not any(each["closed"] for each in own) if own else None
            )
        variants.append(entry)
    for entry in variants:
        entry["rank"] = 1 + sum(sign * other["mean"] > sign * entry["mean"] for other in variants)
    spec = study.spec
    summary = {name: control.pop(name) for name in ("informative", "budget_needed")}
    summary |= {"variants": variants, "control": control, "size": study.size, "parameters": spec.num_parameters()}
    summary["shape"] = spec.model_dump(include={"layers", "width", "heads", "context", "vocab_size"})
    return summary | {"scope": wording.scope(summary, study.shape, study.design.seeds, baseline[0].rows)}


def _own_parameters(results: Sequence[Score]) -> list[dict[str, Any]]:
    """The mean over the seeds, for each group."""
    groups = defaultdict(list)
    for movement in (movement for result in results for movement in result.movements):
        groups[movement.name].append(movement)
    means = [
        Movement(name=name, **{key: fmean(getattr(each, key) for each in seeds) for key in ("start", "end", "change")})
        for name, seeds in groups.items()
    ]
    return [each.model_dump() | {"moved": each.moved, "closed": each.shuts_out_the_rest} for each in means]
