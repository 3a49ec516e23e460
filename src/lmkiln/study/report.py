"""A study's report: one HTML file that needs nothing else."""

import base64
import io
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from lmkiln.study.results import COLUMNS, table


def draw(summary: dict[str, Any]) -> bytes:
    """A PNG: the differences, then the held-out loss against tokens and against time."""
    variants = summary["variants"]
    figure = Figure(figsize=(12, 3.9), dpi=120, layout="constrained")
    differences, by_tokens, by_time = figure.subplots(1, 3)
    late = []
    for number, each in enumerate(variants):
        colour = f"C{number}"
        if number:
            pairs = zip(each["bits_per_byte"], variants[0]["bits_per_byte"], strict=True)
            points = [own - base for own, base in pairs if own is not None and base is not None]
            differences.plot(points, [number + 0.18] * len(points), ".", color=colour, alpha=0.6)
            differences.plot(
                each["interval"] or [], [number] * len(each["interval"] or []), color=colour, linewidth=2.5
            )
            differences.plot(each["difference"], number, "o", color=colour)
        longest = max(map(len, each["curves"]))
        if not longest:
            continue
        tokens, seconds, bits = np.array([curve for curve in each["curves"] if len(curve) == longest]).transpose(
            2, 0, 1
        )
        late += bits[:, longest // 3 :].ravel().tolist()
        for axes, along in ((by_tokens, tokens), (by_time, seconds)):
            axes.plot(along.mean(0), bits.mean(0), color=colour, linewidth=1.4, label=each["name"].lstrip("_"))
            axes.fill_between(along.mean(0), bits.min(0), bits.max(0), color=colour, alpha=0.18, linewidth=0)
    differences.axvline(0, color="0.3", linewidth=1)
    differences.set_yticks(range(1, len(variants)), [each["name"] for each in variants[1:]])
    differences.set(
        ylim=(max(1.5, len(variants) - 0.4), 0.5), xlabel="bits per byte, less the baseline's (left is better)"
    )
    differences.locator_params(axis="x", nbins=5)
    by_tokens.set(xlabel="tokens read", ylabel="held-out bits per byte")
    by_tokens.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel="seconds")
    for axes in (differences, by_tokens, by_time):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if late and axes is not differences:  # the first checks would flatten the rest
            axes.set_ylim(min(late) - 0.02, max(late) + 0.05)
    if late:
        by_time.legend(frameon=False)
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()


def as_html(summary: dict[str, Any], picture: bytes) -> str:
    template: jinja2.Template = jinja2.Template(
        files("lmkiln.study").joinpath("report.html").read_text("utf-8"), autoescape=True
    )
    return template.render(summary, columns=COLUMNS, rows=table(summary), picture=base64.b64encode(picture).decode())
