"""Running a model over a file, and writing each row with the model's result beside it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pydantic import BaseModel

from lmkiln.core.chat import Conversation, Message
from lmkiln.engine.options import ChatOptions, GenerationOptions
from lmkiln.engine.request import Generation
from lmkiln.errors import UserError
from lmkiln.evaluation.answering import batch_size, replies
from lmkiln.evaluation.classification import SURE, class_probabilities
from lmkiln.readers.layouts.messages import as_json
from lmkiln.readers.layouts.rows import WholeRow, read_rows
from lmkiln.readers.sources import Source
from lmkiln.readers.tables.cells import cell_text
from lmkiln.system import spreadsheets, storage
from lmkiln.system.journal import open_journal
from lmkiln.system.progress import counted, progress_bar

if TYPE_CHECKING:
    from lmkiln.model import Model

log = logging.getLogger(__name__)

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_MOST_TOKENS = 1024  # of a reply, as over HTTP, unless the user or the model says otherwise
_MOST_FIELD_COLUMNS = 200

Result = dict[str, Any]


def results_path(out: str | Path) -> Path:
    path = storage.unused_path(out)
    if path.suffix.lower() not in (*_SEPARATORS, ".jsonl"):
        raise UserError(f"Name a .csv, .tsv or .jsonl file to write, not {path.name}.")
    return path


def predict(model: "Model", source: Source, out: str | Path, system: str | None, given: dict[str, Any]) -> int:
    path, manifest = results_path(out), model.checkpoint.manifest
    given = {name: value for name, value in given.items() if value is not None}
    writes = manifest.writes or manifest.extracts
    if not writes:
        class_probabilities(model, [])  # refuses a plain encoder, before the file is read
        for name in [*given, *(["system"] if system else [])]:
            raise UserError(f"{model.short_name} is a classifier, to which {name} does not apply.")
    elif system:
        model.check_chats()
    rows, size = read_rows(source, as_chats=writes), batch_size(model) if writes else 1024
    options = cast(ChatOptions, {"temperature": 0, "max_tokens": manifest.stopping.max_tokens or _MOST_TOKENS} | given)
    identity = (model.checkpoint.weights.identity or model.checkpoint.fingerprint(), model.runtime.precision)
    asked = [(name, getattr(each, "model_fields", each)) for name, each in sorted(given.items())]
    job = storage.digest(source.fingerprint(), source.options, identity, system, asked)
    with open_journal(path, job) as journal, progress_bar("Predicting") as show:
        if journal.entries:
            log.info(f"Going on after {counted(len(journal.entries), 'row')}.")
        for start in range(len(journal.entries), len(rows), size):
            some = rows[start : start + size]
            journal.extend(_answers(model, some, system, options) if writes else _labels(model, some))
            show(len(journal.entries) / len(rows), counted(len(journal.entries), "row"))
        _write(path, rows, journal.entries)
        if unfinished := sum("unfinished" in result for result in journal.entries):
            log.warning(
                f"{unfinished:,} of {len(rows):,} replies ran out of tokens, so they have no prediction. Their text is "
                "under 'unfinished'. Raise --max-tokens, or bound the schema's strings and lists."
            )
    return len(rows)


def _labels(model: "Model", rows: Sequence[WholeRow]) -> Iterator[Result]:
    """A row with no text gets no label."""
    names = model.checkpoint.manifest.labels.names
    for row, chances in zip(rows, class_probabilities(model, [row.text for row in rows]), strict=True):
        best = float(chances.max())
        found = (names[chances.argmax()], round(best, 4), best < SURE) if row.text else (None, None, True)
        yield dict(zip(("prediction", "probability", "unsure"), found, strict=True))


def _chat(row: WholeRow, system: str | None) -> Conversation:
    chat = row.chat or Conversation([Message(role="user", content=row.text)])
    if not system:
        return chat
    own = [each["content"] for each in chat.messages[:1] if each["role"] == "system"]
    return chat._replace(
        messages=[Message(role="system", content="\n\n".join([system, *own])), *chat.messages[len(own) :]]
    )


def _answers(model: "Model", rows: Sequence[WholeRow], system: str | None, options: ChatOptions) -> Iterator[Result]:
    asked = [row for row in rows if row.text]
    if model.schema or model.tokenizer.special_tokens.chat_template:
        found = replies(model, [_chat(row, system) for row in asked], options)
    else:
        found = iter(model.generate([row.text for row in asked], **cast(GenerationOptions, options)))
    return (_result(next(found)) if row.text else {"prediction": None} for row in rows)


def _result(reply: Generation) -> Result:
    value = reply.parsed.model_dump(mode="json") if isinstance(reply.parsed, BaseModel) else reply.parsed
    if reply.finish_reason == "length":
        result: Result = {"prediction": None, "unfinished": reply.text}
    else:
        result = {"prediction": reply.text if value is None else value}
    unread = reply.prompt_tokens_cut + reply.tokens_forgotten
    extras = {"reasoning": reply.reasoning, "tool_calls": reply.tool_calls, "tokens_unread": unread}
    return result | {name: each for name, each in extras.items() if each}


def _write(path: Path, rows: Sequence[WholeRow], results: list[Result]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    is_table = path.suffix.lower() in _SEPARATORS
    if is_table:  # each field also gets a column of its own
        fields = dict.fromkeys(
            name for each in results if isinstance(each["prediction"], dict) for name in each["prediction"]
        )
        if len(fields) <= _MOST_FIELD_COLUMNS:
            results = [each | _fields(each["prediction"]) for each in results]
    names = dict.fromkeys(name for result in results for name in result)
    # A file that has been through this before keeps its earlier results.
    endings = (f" {number}" if number > 1 else "" for number in count(1))
    ending = next(each for each in endings if not any(name + each in columns for name in names))
    filled = (
        row.cells | {name + ending: value for name, value in result.items()}
        for row, result in zip(rows, results, strict=True)
    )
    write_records(path, [*columns, *(name + ending for name in names)], filled)


def write_records(path: Path, header: Sequence[str], records: Iterable[Result]) -> None:
    separator = _SEPARATORS.get(path.suffix.lower())
    encoding = spreadsheets.ENCODING if separator else "utf-8"
    with storage.replacing(path) as partial, partial.open("w", encoding=encoding, newline="") as file:
        if separator:
            spreadsheets.write_rows(file, [header], separator)
            spreadsheets.write_rows(file, ([_cell(cells.get(name)) for name in header] for cells in records), separator)
        else:
            file.writelines(f"{as_json(cells)}\n" for cells in records)


def _fields(prediction: Any) -> Result:
    return {f"prediction.{name}": value for name, value in prediction.items()} if isinstance(prediction, dict) else {}


def _cell(value: Any) -> Any:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return as_json(value) if isinstance(value, list | dict) else cell_text(value)
