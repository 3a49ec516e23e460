"""Running a model over a file, and writing each row with the model's result beside it."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkiln.errors import UserError
from lmkiln.evaluation.classification import SURE, class_probabilities
from lmkiln.readers.layouts.messages import as_json
from lmkiln.readers.layouts.rows import WholeRow, read_rows
from lmkiln.readers.sources import Source
from lmkiln.readers.tables.cells import cell_text
from lmkiln.system import spreadsheets, storage
from lmkiln.system.progress import counted, progress_bar

if TYPE_CHECKING:
    from lmkiln.model import Model

_FIELDS = ("prediction", "probability", "unsure")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_BATCH = 1024


def predict(model: "Model", source: Source, out: str | Path) -> int:
    path = storage.unused_path(out)
    if (kind := path.suffix.lower()) not in (*_SEPARATORS, ".jsonl"):
        raise UserError(f"Name a .csv, .tsv or .jsonl file to write, not {path.name}.")
    class_probabilities(model, [])  # refuses another kind of model, before the file is read
    rows = read_rows(source)
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    # A file that has been through this before keeps its earlier results.
    ending = next(
        each
        for each in (f" {n}" if n > 1 else "" for n in count(1))
        if not any(name + each in columns for name in _FIELDS)
    )
    added = [name + ending for name in _FIELDS]
    filled = (
        row.cells | dict(zip(added, result, strict=True))
        for row, result in zip(rows, _results(model, rows), strict=True)
    )
    encoding = "utf-8" if kind == ".jsonl" else spreadsheets.ENCODING
    with storage.replacing(path) as partial, partial.open("w", encoding=encoding, newline="") as file:
        if kind == ".jsonl":
            file.writelines(f"{as_json(cells)}\n" for cells in filled)
        else:
            spreadsheets.write_rows(file, [[*columns, *added]], _SEPARATORS[kind])
            lines = ([_cell(cells.get(name)) for name in (*columns, *added)] for cells in filled)
            spreadsheets.write_rows(file, lines, _SEPARATORS[kind])
    return len(rows)


def _results(model: "Model", rows: Sequence[WholeRow]) -> Iterator[tuple[Any, ...]]:
    """A row with no text gets no label."""
    names = model.checkpoint.manifest.labels.names
    with progress_bar("Predicting") as show:
        for start in range(0, len(rows), _BATCH):
            texts = [row.text for row in rows[start : start + _BATCH]]
            for text, chances in zip(texts, class_probabilities(model, texts), strict=True):
                best = float(chances.max())
                yield (names[chances.argmax()], round(best, 4), best < SURE) if text else (None, None, True)
            show((start + len(texts)) / len(rows), counted(start + len(texts), "row"))


def _cell(value: Any) -> Any:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return as_json(value) if isinstance(value, list | dict) else cell_text(value)
