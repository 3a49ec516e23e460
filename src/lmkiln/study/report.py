"""A study's report: one HTML file that needs nothing else, and beside it the tables and figures for a paper."""

import base64
import io
import json
import logging
import re
from importlib.resources import files
from pathlib import Path

import jinja2

from lmkiln.study import figures, wording
from lmkiln.study.wording import Summary
from lmkiln.system import spreadsheets, storage
from lmkiln.training.scoring import MEASURES

log = logging.getLogger(__name__)

_FIGURES = ("parameters", "trained_parameters", "tokens", "flops", "seconds", "tokens_per_second", "peak_memory")


def write(summary: Summary, folder: Path) -> None:
    storage.write_text(folder / "results.json", json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
    storage.write_bytes(folder / "results.csv", _as_csv(_variant_rows(summary)))
    storage.write_bytes(folder / "runs.csv", _as_csv(_run_rows(summary)))
    storage.write_text(folder / "table.tex", _as_latex(summary))
    drawn, numbered = figures.draw(summary)
    for each in drawn:
        storage.write_bytes(folder / "figures" / f"{each.name}.svg", each.svg)
        storage.write_bytes(folder / "figures" / f"{each.name}.pdf", each.pdf)
    for name, label in numbered.items():
        log.info(f"No font on this machine has the letters of {name}, so the PDF figures call it {label}.")
    storage.write_text(folder / "report.html", _as_html(summary, drawn))


def _variant_rows(summary: Summary) -> list[dict[str, object]]:
    return [
        {"size": size["size"], "rank": each["rank"], "variant": each["name"], "changes": ",".join(each["changes"])}
        | {summary["metric"]: each["mean"], "difference": each.get("difference")}
        | dict(zip(("interval_low", "interval_high"), each.get("interval") or (None, None), strict=True))
        | {name: each.get(name) for name in ("share_of_layers", "verdict", "seeds_needed", "moved", "rate", *_FIGURES)}
        | {"seeds": summary["seeds"], "diverged": len(each["diverged"]), "informative": size["informative"]}
        for size in wording.sizes_of(summary)
        for each in wording.ranked(size)
    ]


def _run_rows(summary: Summary) -> list[dict[str, object]]:
    metric = summary["metric"]
    return [
        {"size": size["size"], "variant": each["name"], "seed": seed, metric: score}
        for size in wording.sizes_of(summary)
        for each in (*size["variants"], {"name": wording.CONTROL, metric: size["control"]["scores"]})
        for seed, score in enumerate(each[metric])
    ]


def _as_csv(rows: list[dict[str, object]]) -> bytes:
    columns = [name for name in rows[0] if name != "size" or rows[0]["size"]]
    spreadsheets.write_rows(file := io.StringIO(), [columns, *([row[name] for name in columns] for row in rows)])
    return file.getvalue().encode(spreadsheets.ENCODING)


def _latex(text: str) -> str:
    """Names hold no backslash, tilde or caret. A sign becomes a true minus, and a double hyphen stays one."""
    text = re.sub(r"([&%$#_{}])", r"\\\1", text).replace("--", "-{}-")
    return re.sub(r"(?<![^\s(])([-+]\d+\.\d+)", r"$\1$", text)


def _as_latex(summary: Summary) -> str:
    sizes, words = wording.sizes_of(summary), MEASURES[summary["metric"]].words
    columns = ["variant", words, "difference", "95% interval", "of layers' gain", "verdict"]
    lines = [" & ".join(_latex(column[0].upper() + column[1:]) for column in columns) + r" \\"]
    for size in sizes:
        lines.append(r"\midrule")
        if size["size"]:
            title = f"{size['size']}: {size['parameters']:,} parameters, {size['variants'][0]['tokens']:,.0f} tokens"
            lines.append(rf"\multicolumn{{{len(columns)}}}{{l}}{{\emph{{{title}}}}} \\")
        for row in wording.table(summary, size):
            row["verdict"] = re.sub(r":[^,]*", "", row["verdict"])
            lines.append(" & ".join(_latex(row.get(column, "")) for column in columns) + r" \\")
    scope = size["scope"] if len(sizes) == 1 else f"Each figure is over {summary['seeds']} seeds."
    caption = f"{summary['conclusion']} {wording.direction(summary).capitalize()}. {scope}"
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}. Names in other scripts also need XeLaTeX or LuaLaTeX, and a font.",
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{_latex(caption)} Intervals are paired $t$ intervals, with Bonferroni's correction.}}",
            r"\begin{tabular}{lrrrrl}",
            r"\toprule",
            *lines,
            r"\bottomrule",
            r"\end{tabular}",
            "\\end{table}\n",
        ]
    )


def _as_html(summary: Summary, drawn: list[figures.Drawn]) -> str:
    source = files("lmkiln.study").joinpath("report.html").read_text("utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True)
    sections = [
        size | {"rows": wording.table(summary, size), "notes": wording.notes(summary, size)}
        for size in wording.sizes_of(summary)
    ]
    pictures = {each.name: (each.caption, base64.b64encode(each.svg).decode()) for each in drawn}
    words = MEASURES[summary["metric"]].words
    return template.render(
        summary, sections=sections, pictures=pictures, words=words, direction=wording.direction(summary)
    )
