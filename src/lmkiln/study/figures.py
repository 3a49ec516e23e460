"""A study's figures, each the width of a paper's column and of a phone."""

import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, NullFormatter

from lmkiln.study.wording import Summary, direction, sizes_of
from lmkiln.system.fonts import fonts_for
from lmkiln.training.scoring import MEASURES

_WIDTH, _HEIGHT = 4.4, 3.2  # inches
_MARKERS, _DASHES = "osD^vP*X", ("-", "--", "-.", ":")  # so that print without colour can be read


class Drawn(NamedTuple):
    name: str  # of its files
    caption: str
    svg: bytes
    pdf: bytes


def _axes(height: float = _HEIGHT) -> Axes:
    axes = Figure(figsize=(_WIDTH, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _legend(axes: Axes, lines: Sequence[Line2D], labels: Sequence[str]) -> None:
    columns = 3 if max(map(len, labels), default=0) <= 11 else 2 if max(map(len, labels)) <= 20 else 1
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.set_figheight(_HEIGHT + 0.2 * -(-len(labels) // columns))
    figure.legend(lines, labels, loc="outside upper center", ncols=columns, frameon=False)


def _differences(summary: Summary, size: Summary, labels: Sequence[str]) -> Axes:
    (baseline, *others), metric = size["variants"], summary["metric"]
    axes, order = (
        _axes(0.9 + 0.4 * len(others)),
        sorted(range(1, len(labels)), key=lambda at: size["variants"][at]["rank"]),
    )
    for row, number in enumerate(order):
        each, colour = size["variants"][number], f"C{number}"
        pairs = zip(each[metric], baseline[metric], strict=True)
        points = [own - base for own, base in pairs if own is not None and base is not None]
        axes.plot(points, [row + 0.22] * len(points), ".", color=colour, alpha=0.6)
        axes.plot(each["interval"] or [], [row] * len(each["interval"] or []), color=colour, linewidth=2.5)
        axes.plot(each["difference"], row, _MARKERS[number % len(_MARKERS)], color=colour)
    axes.axvline(0, color="0.3", linewidth=1)
    axes.set_yticks(range(len(order)), [labels[number] for number in order])
    better = "right" if summary["higher_is_better"] else "left"
    axes.set(ylim=(len(order) - 0.4, -0.6), xlabel=f"difference in {MEASURES[metric].words}\n({better} is better)")
    axes.locator_params(axis="x", nbins=4)
    return axes


def _curves(summary: Summary, size: Summary, labels: Sequence[str], by_time: bool) -> Axes:
    axes, late, lines = _axes(), list[float](), {}
    for number, each in enumerate(size["variants"]):
        if longest := max(map(len, each["curves"])):
            tokens, seconds, loss = np.array([own for own in each["curves"] if len(own) == longest]).transpose(2, 0, 1)
            along, colour = (seconds if by_time else tokens).mean(0), f"C{number}"
            late += loss[:, longest // 3 :].ravel().tolist()
            (lines[labels[number]],) = axes.plot(along, loss.mean(0), _DASHES[number % 4], color=colour, linewidth=1.4)
            axes.fill_between(along, loss.min(0), loss.max(0), color=colour, alpha=0.18, linewidth=0)
    unit = "bits per byte" if summary["metric"] == "bits_per_byte" else "loss"
    axes.set(xlabel="seconds" if by_time else "tokens read", ylabel=f"held-out {unit} (lower is better)")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if late:  # the first checks would flatten the rest
        margin = 0.05 * (max(late) - min(late)) + 1e-3
        axes.set_ylim(min(late) - margin, max(late) + margin)
        _legend(axes, list(lines.values()), list(lines))
    return axes


def _against_compute(summary: Summary, labels: Sequence[str]) -> Axes:
    axes, sizes, lines = _axes(), summary["sizes"], []
    compute = np.array([max(1, size["variants"][0]["flops"]) for size in sizes])
    for number in range(1, len(labels)):
        own = [size["variants"][number] for size in sizes]
        margins = [each["interval"][1] - each["difference"] if each["interval"] else 0 for each in own]
        shifted = compute * 1.035 ** (number - len(labels) / 2)  # so that the intervals do not hide each other
        style = _MARKERS[number % len(_MARKERS)] + _DASHES[number % 4]
        means = [each["difference"] for each in own]
        lines.append(axes.errorbar(shifted, means, margins, fmt=style, color=f"C{number}", capsize=2, markersize=4)[0])
    axes.axhline(0, color="0.3", linewidth=1)
    axes.set(xscale="log", xlabel="the baseline's training compute, in FLOPs")
    axes.set_xticks(compute, [f"{flops:.1e}\n{size['size']}" for flops, size in zip(compute, sizes, strict=True)])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_ylabel(f"difference in {MEASURES[summary['metric']].words}\n({direction(summary)})")
    _legend(axes, lines, labels[1:])
    return axes


def _all_axes(summary: Summary, labels: Sequence[str]) -> Iterator[tuple[str, str, Axes]]:
    if len(sizes_of(summary)) > 1 and len(labels) > 1:
        yield (
            "scaling",
            "Differences from the baseline against compute, with their intervals",
            _against_compute(summary, labels),
        )
    for size in sizes_of(summary):
        ending = f"-{size['size']}" if size["size"] else ""
        if len(labels) > 1:
            caption = "Differences from the baseline, with their intervals and a dot for each seed"
            yield f"differences{ending}", caption, _differences(summary, size, labels)
        for along in ("tokens", "time"):
            caption = f"Held-out loss against {along}. The bands span the seeds"
            yield f"{along}{ending}", caption, _curves(summary, size, labels, along == "time")


def _saved(axes: Axes, kind: str) -> bytes:
    figure, file = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    figure.savefig(file, format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None})
    return file.getvalue()


def draw(summary: Summary) -> tuple[list[Drawn], dict[str, str]]:
    """An SVG keeps its text as text, for the reader's own fonts. A PDF needs them here: a name that no font can show
    is numbered in it instead, and those labels come second, by name."""
    names = [each["name"] for each in summary["variants"]]
    families, missing = fonts_for("".join(names))
    numbered = {name: f"variant {number}" for number, name in enumerate(names, 1) if missing.intersection(name)}
    style: Any = {"font.family": [*families, "sans-serif"], "font.size": 9, "pdf.fonttype": 42}
    with rc_context(style | {"svg.fonttype": "none", "svg.hashsalt": "lmkiln"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")  # in measuring an SVG's
        drawn = list(_all_axes(summary, names))
        printed = list(_all_axes(summary, [numbered.get(name, name) for name in names])) if numbered else drawn
        both = zip(drawn, printed, strict=True)
        return [Drawn(*one[:2], _saved(one[2], "svg"), _saved(other[2], "pdf")) for one, other in both], numbered
