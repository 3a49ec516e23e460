"""A study's summary in sentences and tables, for the terminal and the report alike."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from lmkiln.study.statistics import MOST_SEEDS
from lmkiln.system.progress import counted, duration, quantity
from lmkiln.training.scoring import MEASURES

Summary = dict[str, Any]  # of a whole study, or of one of its sizes

CONTROL = "(layers frozen)"
_EQUAL = 0.02  # rounding to whole batches leaves budgets this far apart


def sizes_of(summary: Summary) -> list[Summary]:
    sizes: list[Summary] = summary.get("sizes", [summary])
    return sizes


def ranked(size: Summary) -> list[dict[str, Any]]:
    return sorted(size["variants"], key=lambda each: each["rank"])


def direction(summary: Summary) -> str:
    return f"{'higher' if summary['higher_is_better'] else 'lower'} is better"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _unequal(size: Summary) -> dict[str, str]:
    """By variant, how its budget differed from the baseline's."""
    baseline, found = size["variants"][0], {}
    for each in size["variants"][1:]:
        if seconds := baseline["budget"].get("seconds"):
            if each["budget"] != baseline["budget"]:
                own = each["seconds"] if "steps" in each["budget"] else each["budget"]["seconds"]
                found[each["name"]] = f"had {own / seconds:.2g} times as much time"
        elif not (each["diverged"] or baseline["diverged"]) and abs(each["tokens"] / baseline["tokens"] - 1) > _EQUAL:
            found[each["name"]] = f"read {each['tokens'] / baseline['tokens']:.3g} times as many tokens"
    return found


def scope(size: Summary, shape: str, seeds: int, rows: int | None) -> str:
    baseline = size["variants"][0]
    tokens, seconds = f"{quantity(baseline['tokens'])} tokens", baseline["budget"].get("seconds")
    if unequal := _unequal(size):
        own = f"had {duration(seconds)} a run" if seconds else f"read {tokens}"
        budget = f"at unequal budgets: the baseline {own}, and {_listed(list(map(' '.join, unequal.items())))}"
    elif seconds:
        budget = f"at equal time ({duration(seconds)} a run; the baseline read {tokens})"
    else:
        budget = f"at equal tokens ({tokens})"
    scored = f" and {counted(rows, 'held-out row')}" if rows else ""
    model = f"{quantity(size['parameters'])} parameters ({shape})"
    return f"This holds for {model}, over {counted(seeds, 'seed')}{scored}, {budget}."


def _blindness(summary: Summary, size: Summary) -> str:
    """Why a size is not informative, and what would help."""
    control, words = size["control"], MEASURES[summary["metric"]].words
    if size["variants"][0]["diverged"]:
        return "the baseline diverged, so lower its rates, or begin with --sweep 0.25,0.5,1"
    gain = f"only {control['gain']:.2g}" if control["gain"] > 0 else "nothing"
    cause = f"its layers add {gain} in {words} to a control in which they are frozen"
    cause += f", where {control['least_gain']:.2g} is needed"
    if not (needed := size["budget_needed"]):
        return f"{cause}, and that takes more or harder data, not a larger budget"
    if "steps" in needed:
        return f"{cause}; try --steps {needed['steps']}"
    given = sizes_of(summary)[0]["variants"][0]["budget"]["seconds"] / size["variants"][0]["budget"]["seconds"]
    return f"{cause}; try --time {round(needed['seconds'] * given)}s"


def conclusion(summary: Summary) -> str:
    sizes, baseline = sizes_of(summary), summary["variants"][0]
    words = MEASURES[summary["metric"]].words
    if blind := [size for size in sizes if not size["informative"]]:
        where = f" at {_listed([size['size'] for size in blind])}" if len(sizes) > 1 else ""
        return f"This study is not informative{where}: {_blindness(summary, blind[0])}."
    if len(summary["variants"]) == 1:
        return f"{baseline['name']} scores {baseline['mean']:.4f} in {words}, and is the only variant."
    if summary["seeds"] == 1:
        return f"{ranked(summary)[0]['name']} scored best, but one seed cannot tell a difference from noise."
    alike = defaultdict(list)
    for each in (each for each in ranked(summary) if each is not baseline):
        place = summary["variants"].index(each)
        alike[tuple(size["variants"][place]["verdict"] for size in sizes)].append(each)
    clauses = []
    for verdicts in sorted(alike, key=lambda verdicts: (-verdicts.count("better"), -verdicts.count("worse"))):
        named = _listed([_with_margin(each, summary) for each in alike[verdicts]])
        clauses.append(f"{named} {'is' if len(alike[verdicts]) == 1 else 'are'} {_over_sizes(verdicts, sizes)}")
    return f"Against {baseline['name']}, in {words}: {'; '.join(clauses)}."


def _with_margin(variant: dict[str, Any], summary: Summary) -> str:
    remarks = [_unequal(summary).get(variant["name"])]
    if len(sizes_of(summary)) == 1 and variant["verdict"] != "inconclusive":
        remarks.insert(0, f"{variant['difference']:+.4f}")
    return f"{variant['name']} ({', '.join(filter(None, remarks))})" if any(remarks) else variant["name"]


def _over_sizes(verdicts: Sequence[str], sizes: Sequence[Summary]) -> str:
    if set(verdicts) == {"inconclusive"}:
        return "not clearly different" + (" at any size" if len(sizes) > 1 else "")
    if len(set(verdicts)) == 1:
        return verdicts[0] + (" at every size" if len(sizes) > 1 else "")
    where = {
        kind: [size["size"] for size, own in zip(sizes, verdicts, strict=True) if own == kind]
        for kind in ("better", "worse")
    }
    only = "" if all(where.values()) else "only "
    return ", but ".join(f"{kind} {only}at {_listed(names)}" for kind, names in where.items() if names)


def _verdict(variant: dict[str, Any], seeds: int) -> str:
    verdict: str = variant["verdict"]
    if verdict == "inconclusive" and variant["interval"] and variant["difference"]:
        needed = variant["seeds_needed"]
        verdict += f": would need {f'about {needed}' if needed else f'over {MOST_SEEDS}'} seeds"
    return f"{verdict}, diverged in {len(variant['diverged'])} of {seeds}" if variant["diverged"] else verdict


def table(summary: Summary, size: Summary) -> list[dict[str, str]]:
    """A row for each variant, the best first, and one for the control. Columns that would be empty are left out."""
    words, rows = MEASURES[summary["metric"]].words, []
    partly_trained = any(each["trained_parameters"] < 0.9 * each["parameters"] for each in size["variants"])
    for each in ranked(size):
        interval, share, compute = map(each.get, ("interval", "share_of_layers", "baseline_compute_to_match"))
        compared = "difference" in each
        rows.append(
            {
                "rank": str(each["rank"]),
                "variant": each["name"],
                words: f"{each['mean']:.4f}",
                "difference": f"{each['difference']:+.4f}" if compared else "",
                "95% interval": f"{interval[0]:+.4f} to {interval[1]:+.4f}" if interval else "needs 2 seeds" * compared,
                "of layers' gain": f"{share:+.1%}" if share is not None and size["informative"] else "",
                "verdict": _verdict(each, summary["seeds"]),
                "rates": f"x{each['rate']:g}" if each["sweep"] else "",
                "parameters": quantity(each["parameters"]),
                "trained": quantity(each["trained_parameters"]) if partly_trained else "",
                "tokens/s": quantity(each["tokens_per_second"]),
                "peak memory": f"{quantity(each['peak_memory'])}B",
                "baseline needs": f"{compute:.2f}x" if compute else "",
            }
        )
    rows.append(
        dict.fromkeys(rows[0], "") | {"variant": CONTROL, words: f"{size['control']['mean']:.4f}", "verdict": "control"}
    )
    return [{column: cell for column, cell in row.items() if any(other[column] for other in rows)} for row in rows]


def notes(summary: Summary, size: Summary) -> list[str]:
    """What a reader must know before trusting a row."""
    said = [size["scope"]]
    if size["informative"]:
        said.append(f"The layers add {size['control']['gain']:.4f} to the control, so the study is informative.")
    elif len(sizes_of(summary)) > 1:
        said.append(f"This size is not informative: {_blindness(summary, size)}.")
    if summary["seeds"] == 1 and len(size["variants"]) > 1:
        said.append("An interval takes two seeds or more, since one shows nothing of the noise. Add some with --seeds.")
    for each in size["variants"]:
        still = [own for own in each.get("own_parameters", ()) if not own["moved"]]
        if shut := next((own for own in still if own["closed"]), None):
            said.append(
                f"The gates of {each['name']} stayed nearly closed (from {shut['start']:.2g} to {shut['end']:.2g}), "
                "so its idea has hardly been tried. Open them with model.gate_start=0.5."
            )
        elif still and not each["moved"]:
            figures = _listed([f"{own['name']} (from {own['start']:.2g} to {own['end']:.2g})" for own in still])
            said.append(f"In {each['name']}, {figures} barely moved, so its score is that of their starting values.")
    if moved := [each["name"] for each in size["variants"] if each.get("moved")]:
        said.append(f"The parameters of {_listed(moved)} that the baseline lacks did move.")
    rates = list(map(float, size["variants"][0]["sweep"]))
    if len(rates) > 2 and (
        edge := [each["name"] for each in size["variants"] if each["rate"] in (rates[0], rates[-1])]
    ):
        said.append(
            f"The best rates for {_listed(edge)} were at an end of the sweep, so better ones may lie beyond it."
        )
    return said


def as_text(summary: Summary) -> str:
    lines = [summary["conclusion"]]
    for size in sizes_of(summary):
        cells = table(summary, size)
        rows = [list(cells[0]), *(list(row.values()) for row in cells)]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *([size["size"]] if size["size"] else [])]
        for row in rows:
            padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
            lines.append("  ".join(padded).rstrip())
        lines += ["", f"{direction(summary).capitalize()}. " + "\n".join(notes(summary, size))]
    return "\n".join(lines)
