"""What `train` would make of a user's files, without training."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import groupby
from typing import Any

from lmkiln.core.chat import ChatFormat, Conversation
from lmkiln.core.chat_fields import fit_fields, tokenizer_for
from lmkiln.core.tokenizer import SMALLEST_VOCABULARY, Tokenizer
from lmkiln.errors import UserError, unknown
from lmkiln.readers.layouts.answered import read_answered
from lmkiln.readers.layouts.conversations import read_conversations
from lmkiln.readers.layouts.kinds import kind_of
from lmkiln.readers.layouts.pairs import read_pairs
from lmkiln.readers.layouts.preferences import read_preferences
from lmkiln.readers.layouts.texts import stream_documents
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.records import END
from lmkiln.readers.sources import Paths, Source
from lmkiln.system.progress import remarks
from lmkiln.training.data.answers import SMALL_SHEET_ROWS, infer_answers
from lmkiln.training.data.tagged import FEWEST_TO_EXTRACT, tag_rows
from lmkiln.training.tasks import learns_preferences, task_choices, task_for

_SHOWN_BYTES = 2000  # of each text's start

Description = tuple[dict[str, int], list[Any]]  # counts, and the first records


def describe(
    data: Paths, options: ReadOptions, tokenizer: Tokenizer | None, task: str | None, show: int
) -> dict[str, Any]:
    if task not in (None, *task_choices()):
        raise unknown("task", task, task_choices())
    if show < 0:
        raise UserError(f"show must be 0 or more, not {show}.")
    with remarks(quiet=True) as heard:
        source, answers = Source.find(data, options), None
        kind = kind_of(source, for_encoder=task not in (None, "lm"))
        name = task_for(kind, language_model=task == "lm") if task in (None, "lm") else task
        if task is None and name == "chat" and learns_preferences(source, tokenizer):
            name = "preference"
        if name == "preference":
            kind, (counts, records) = "conversations", _preferences(source, show)
        elif name == "text":
            kind, (counts, records) = "text", _text(source, show)
        elif name in ("chat", "extract"):
            kind, rows = "conversations", read_conversations(source)
            answers = infer_answers(rows, exact=len(rows) <= SMALL_SHEET_ROWS)
            counts, records = _conversations(rows, tokenizer, show)
            writes = tokenizer.special_tokens.ends if tokenizer else len(rows) < FEWEST_TO_EXTRACT
            if answers and (name == "extract" or not (task or writes)):
                with suppress(UserError) if name == "chat" else nullcontext():
                    tag_rows(rows, answers)
                    name, records = "extract", [_fields(row) for row in rows[:show]]
        else:
            counts, records = _pairs(source, show) if kind == "pairs" else _answered(source, show)
    return {
        "kind": kind,
        "task": name,
        "counts": {"files": len(source.files)} | counts,
        "layout": [text for text, routine in heard if routine],
        "notes": [text for text, routine in heard if not routine],
        "records": records,
    } | ({"schema": answers.json_schema} if answers else {})


def _fields(row: Conversation) -> dict[str, str]:
    return {"text": row.messages[-2]["content"], "fields": row.messages[-1]["content"]}


def _preferences(source: Source, show: int) -> Description:
    rows = read_preferences(source)
    return {"pairs": len(rows)}, [
        {
            "prompt": one.messages[-2]["content"],
            "chosen": one.messages[-1]["content"],
            "rejected": other.messages[-1]["content"],
        }
        for one, other in rows[:show]
    ]


def _text(source: Source, show: int) -> Description:
    documents, size, starts = 0, 0, [b""]
    for piece in stream_documents(source):
        ended = piece.endswith(END)
        documents, size = documents + ended, size + len(piece) - ended
        if len(starts) <= show:
            starts[-1] = (starts[-1] + piece[:_SHOWN_BYTES])[:_SHOWN_BYTES]
            starts += [b""] if ended else []
    return {"documents": documents, "bytes": size}, [{"text": each.decode(errors="ignore")} for each in starts[:-1]]


def _conversations(rows: Sequence[Conversation], tokenizer: Tokenizer | None, show: int) -> Description:
    """Each record is the text that the model reads, in parts that are learnt or not."""
    fitted = tokenizer_for(tokenizer or Tokenizer.train([], SMALLEST_VOCABULARY), rows)
    fit_fields(fitted, rows)

    def parts(tokens: list[int], loss_mask: list[bool]) -> Iterator[dict[str, Any]]:
        for learnt, run in groupby(zip(tokens, loss_mask, strict=True), key=lambda each: each[1]):
            yield {"text": fitted.decode([token for token, _ in run], special=True), "learnt": learnt}

    replies = [message for row in rows for message in row.messages[1:] if message["role"] == "assistant"]
    learnt = [reply for reply in replies if "weight" not in reply]
    counts = {
        "conversations": len(rows),
        "replies to learn": len(learnt),
        "replies only read": len(replies) - len(learnt),
    }
    counts["tool calls"] = sum(len(reply.get("tool_calls", ())) for reply in learnt)
    examples = (example for each in ChatFormat(fitted).examples(rows[:show]) for example in each)
    return {name: count for name, count in counts.items() if count}, [
        {"parts": list(parts(*each))} for each in examples
    ]


def _pairs(source: Source, show: int) -> Description:
    pairs = read_pairs(source)
    counts = {"pairs": len(pairs), "negatives": sum(len(pair.negatives) for pair in pairs)}
    shown = [{key: value for key, value in pair._asdict().items() if value or value == 0} for pair in pairs[:show]]
    return {name: count for name, count in counts.items() if count}, shown


def _answered(source: Source, show: int) -> Description:
    rows = read_answered(source)
    first, second = ("text", "label") if rows[0].is_label else ("question", "answer")
    counts = {f"{first}s": len(rows), f"{second}s": len({row.answer for row in rows})}
    return counts, [{first: row.question, second: row.answer, "source": row.source} for row in rows[:show]]
