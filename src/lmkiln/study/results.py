"""A finished study as data, and as a table for the terminal."""

import shlex
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from lmkiln.study.design import Score
from lmkiln.study.statistics import ALPHA, MOST_SEEDS, paired
from lmkiln.study.study import Run, Study
from lmkiln.system.progress import counted, duration, quantity

COLUMNS = (
    "variant",
    "bits per byte",
    "difference",
    "95% interval",
    "verdict",
    "parameters",
    "tokens/s",
    "peak memory",
    "baseline needs",
)
_LONGEST_REACH = 3  # doublings; the half-budget runs say nothing about more


def _scores(results: Sequence[Score]) -> list[float]:
    """A run that diverged counts as a model that learnt nothing."""
    return [each.bits_per_byte or each.untrained_bits_per_byte for each in results]


def summarise(study: Study, arguments: Sequence[str]) -> dict[str, Any]:
    """`arguments` are the data's, as the user gave them."""
    design = study.design

    def finished(runs: Sequence[Run]) -> list[Score]:
        return [result for run in runs if (result := study.result(run))]

    first = design.variants[0]
    baseline = finished(study.runs(first))
    halves = _scores(finished(study.runs(first, 0.5)))
    doubling = fmean(half - whole for half, whole in zip(halves, _scores(baseline), strict=False)) if halves else 0.0
    variants = []
    for variant in design.variants:
        results = finished(study.runs(variant))
        entry: dict[str, Any] = {
            "name": variant.name,
            "changes": variant.changes(),
            "bits_per_byte": [each.bits_per_byte for each in results],
            "diverged": [seed for seed, each in enumerate(results) if each.bits_per_byte is None],
            "mean": fmean(_scores(results)),
            "verdict": "baseline",
            "parameters": study.specs[variant.name].num_parameters(),
            "rate": study.rate(variant),
            **{
                name: median(getattr(each, name) for each in results)
                for name in ("tokens", "seconds", "tokens_per_second", "peak_memory")
            },
            "curves": [each.curve for each in results],
        }
        if variant is not first:
            difference = paired(_scores(results), _scores(baseline), len(design.variants) - 1)
            entry |= {"difference": difference.mean, "interval": difference.interval, "verdict": difference.verdict}
            within_reach = abs(difference.mean) < _LONGEST_REACH * doubling
            entry["seeds_needed"] = difference.seeds_needed
            entry["baseline_compute_to_match"] = 2 ** (-difference.mean / doubling) if within_reach else None
        variants.append(entry)

    spec, seconds = study.specs[first.name], design.train.get("seconds")
    tokens = f"{quantity(variants[0]['tokens'])} tokens"
    budget = f"time ({duration(seconds)} a run; the baseline read {tokens})" if seconds else f"tokens ({tokens})"
    scope = (
        f"This holds for {quantity(spec.num_parameters())} parameters ({counted(spec.layers, 'layer')}, "
        f"width {spec.width}) at equal {budget}, over {counted(design.seeds, 'seed')}."
    )
    command = [
        "lmkiln",
        "compare",
        *arguments,
        "--out",
        str(study.folder),
        "--seeds",
        str(design.seeds),
        "--preset",
        design.preset,
    ]
    for section in ("model", "train"):
        command += [
            word for key, value in getattr(design, section).items() for word in (f"--{section}.{key}", str(value))
        ]
    command += ["--sweep", ",".join(f"{rate:g}" for rate in design.sweep)] if design.sweep else []
    for variant in design.variants:
        command += ["--variant", ":".join(filter(None, [variant.name, ",".join(variant.changes())]))]
    return {
        "variants": variants,
        "scope": scope,
        "seeds": design.seeds,
        "confidence": 1 - ALPHA,
        "command": shlex.join(command),
    }


def table(summary: dict[str, Any]) -> list[list[str]]:
    """A row of COLUMNS for each variant."""
    rows = []
    for each in summary["variants"]:
        verdict, interval, compute = (each["verdict"], each.get("interval"), each.get("baseline_compute_to_match"))
        if verdict == "inconclusive" and interval and each["difference"]:
            verdict += (
                f" (about {each['seeds_needed']} seeds)" if each["seeds_needed"] else f" (over {MOST_SEEDS} seeds)"
            )
        if each["diverged"]:
            verdict += f", diverged in {len(each['diverged'])} of {summary['seeds']}"
        rows.append(
            [
                each["name"] + (f" (rates x{each['rate']:g})" if each["rate"] != 1 else ""),
                f"{each['mean']:.4f}",
                f"{each['difference']:+.4f}" if "difference" in each else "",
                f"{interval[0]:+.4f} to {interval[1]:+.4f}" if interval else "",
                verdict,
                quantity(each["parameters"]),
                quantity(each["tokens_per_second"]),
                f"{quantity(each['peak_memory'])}B",
                f"{compute:.2f}x" if compute else "",
            ]
        )
    return rows


def as_text(summary: dict[str, Any]) -> str:
    rows = [list(COLUMNS), *table(summary)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "", summary["scope"]])
