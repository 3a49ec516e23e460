"""The commands that run a model, or a sheet, over a file."""

import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import lmkiln
from lmkiln.cli.common import Data, Json, Loading, Matching, ModelName, Name, Reading, print_json, printable
from lmkiln.readers.options import ReadOptions

_MODEL_FILES = ("lmkiln.json", "config.json")
_SHOWN = 60  # characters of a text in a table


def evaluate(
    *names: Annotated[Name, Parameter(name="model-and-data")],
    faq: Name | None = None,
    out: Path | None = None,
    matching: Matching = Matching(),
    reading: Reading = ReadOptions(),
    loading: Loading = Loading(),
    as_json: Json = False,
) -> None:
    """Measure a model on your files, or a sheet on your questions.

    Text gives bits per byte: lower is better, and any two models can be compared. Scored pairs give a correlation, and
    labels a classifier's accuracy. A model runs in f32 unless --precision says otherwise.

    With --faq, the data holds questions with their right answers, and a blank one should not be answered. With no data,
    the sheet's wordings are tested against each other.

    ```
    lmkiln eval my-model held-out.txt
    lmkiln eval test.csv --faq faq.csv --out results.csv
    ```

    Parameters
    ----------
    names
        A model, then files, folders or globs. With --faq both are optional, and the model (or none) is the embedder.
    faq
        A sheet, or documents, to answer from.
    out
        With --faq or a classifier: a new file for every row and its result.
    """
    model, data = (names[0], names[1:]) if names and (faq is None or _is_model(names[0])) else (None, names)
    if faq is not None:
        embedder = loading.load(model, precision="f32") if model and model != "none" else None
        chosen = Matching(model or matching.embedder, matching.threshold)
        scores = chosen.load(faq, reading, loading, embedder).accuracy(data or None, out)
    elif model is None or not data:
        raise lmkiln.UserError("Name a model and the data to measure it on, or a sheet with --faq.")
    elif matching != Matching():
        raise lmkiln.UserError("--embedder and --threshold are for --faq.")
    else:
        loaded = loading.load(model, precision="f32")
        if out is not None:
            loaded.predict(data, out, **reading.given())
        scores = loaded.evaluate(data, **reading.given())
    if as_json:
        print_json(scores)
    else:
        print(printable("\n".join(_lines(scores))))


def _is_model(name: Name) -> bool:
    """Data is there on this machine. A model is a hub id, or else is known by its files."""
    path = Path(name).expanduser()
    if path.is_dir():
        return any((path / each).exists() for each in _MODEL_FILES)
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".txt") or any(
        each in str(name) for each in "*?["
    ):
        return False
    return path.suffix == ".gguf" or not path.exists()


def _lines(scores: dict[str, Any]) -> list[str]:
    lines = [
        f"{name.replace('_', ' '):20}{_cell(value)}" for name, value in scores.items() if not isinstance(value, list)
    ]
    if rows := scores.get("thresholds"):
        lines += ["", "".join(f"{name:12}" for name in rows[0]).rstrip()]
        lines += ["".join(f"{_cell(value, 2):12}" for value in row.values()).rstrip() for row in rows]
    if rows := scores.get("confusions"):
        lines += ["", "Most confused:"]
        for row in rows:
            lines.append(f"{row['count']:4}  {_cell(row['expected'] or '(no answer)')}  ->  {_cell(row['got'])}")
            taken = f", taken for: {_cell(row['matched_question'])}" if "matched_question" in row else ""
            lines.append(f"      as in: {_cell(row['example'])}{taken}")
    return lines


def _cell(value: Any, decimals: int = 4) -> str:
    if isinstance(value, str):
        text = " ".join(value.split())
        return f"{text[: _SHOWN - 3]}..." if len(text) > _SHOWN else text
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.{decimals}f}"


def predict(
    model: ModelName, /, *data: Data, out: Path, reading: Reading = ReadOptions(), loading: Loading = Loading()
) -> None:
    """Write every row of a file with a classifier's label beside it.

    ```
    lmkiln predict my-router tickets.csv --out routed.csv
    ```

    Parameters
    ----------
    data
        A table, or a file with a text on each line.
    out
        A new .csv, .tsv or .jsonl file.
    """
    count = loading.load(model).predict(data, out, **reading.given())
    print(f"Saved {count:,} rows in {out}", file=sys.stderr)
