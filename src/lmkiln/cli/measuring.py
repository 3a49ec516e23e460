"""The commands that run a model, or a sheet, over a file."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import lmkiln
from lmkiln.cli.common import Data, Format, Json, Loading, Matching, ModelName, Name, Reading, print_json
from lmkiln.readers.options import ReadOptions

_MODEL_FILES = ("lmkiln.json", "config.json", "adapter_config.json")


def evaluate(
    *names: Annotated[Name, Parameter(name="model-and-data")],
    faq: Name | None = None,
    out: Path | None = None,
    task: str | None = None,
    matching: Matching = Matching(),
    reading: Reading = ReadOptions(),
    loading: Loading = Loading(),
    as_json: Json = False,
) -> None:
    """Measure a model on your files, or a sheet on your questions.

    Text gives bits per byte: lower is better, and any two models can be compared. Scored pairs give a correlation, and
    labels a classifier's accuracy. Answers of one right form give exact match, and JSON a figure for each field.
    Multiple-choice and last-word files, such as HellaSwag and LAMBADA, give an accuracy. A model runs in f32
    unless --precision says otherwise.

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
        A new file for every row and its result.
    task
        choices, last-word or lm (text or answers), in place of what the files look like.
    """
    model, data = (names[0], names[1:]) if names and (faq is None or _is_model(names[0])) else (None, names)
    if faq is not None and task is not None:
        raise lmkiln.UserError("--task is for a model, not for --faq.")
    if faq is not None:
        embedder = loading.load(model, precision="f32") if model and model != "none" else None
        chosen = Matching(model or matching.embedder, matching.threshold)
        scores = chosen.load(faq, reading, loading, embedder).accuracy(data or None, out)
    elif model is None or not data:
        raise lmkiln.UserError("Name a model and the data to measure it on, or a sheet with --faq.")
    elif matching != Matching():
        raise lmkiln.UserError("--embedder and --threshold are for --faq.")
    else:
        scores = loading.load(model, precision="f32").evaluate(data, task=task, out=out, **reading.given())
    if as_json:
        print_json(scores)
    else:
        from lmkiln.evaluation.summary import score_lines

        print("\n".join(score_lines(scores)))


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


def predict(
    model: ModelName,
    /,
    *data: Data,
    out: Path,
    system: str | None = None,
    format: Format = Format(),
    max_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    resume: bool = False,
    reading: Reading = ReadOptions(),
    loading: Loading = Loading(),
) -> None:
    """Write every row of a file with the model's label, fields or answer beside it.

    After an interruption, the same command goes on where it was.

    ```
    lmkiln predict my-router tickets.csv --out routed.csv
    lmkiln predict my-model mail.csv --system "Is this urgent?" --choice yes --choice no --out labelled.csv
    ```

    Parameters
    ----------
    data
        A table, or a file with a text on each line.
    out
        A new .csv, .tsv or .jsonl file.
    system
        A system prompt, which says what to do with each row.
    max_tokens
        The most tokens in a reply. 1,024 by default.
    temperature
        0 by default, which always takes the likeliest token.
    seed
        Makes sampled replies repeatable.
    resume
        Do nothing if --out is there already, in place of refusing.
    """
    if resume and out.expanduser().exists():
        print(f"{out} is already finished.", file=sys.stderr)
        return
    options = format.given() | reading.given() | {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    count = loading.load(model).predict(data, out, system=system, **options)
    print(f"Saved {count:,} rows in {out}", file=sys.stderr)
