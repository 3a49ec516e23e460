"""A table's rows, its cells as text, and what its columns are usually called."""

import datetime
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from lmkiln.readers.spelling import folded


def _names(listed: str) -> tuple[str, ...]:
    return tuple(listed.split(", "))


# By role, in the form that `folded` gives.
COLUMN_NAMES = {
    "question": _names(
        "question, questions, q, prompt, instruction, query, pergunta, perguntas, pregunta, preguntas, cau hoi, "
        "frage, fragen, domanda, vraag, pertanyaan, вопрос, 问题, 問題, 質問, 질문"
    ),
    "answer": _names(
        "answer, answers, a, completion, response, output, reply, resposta, respostas, respuesta, respuestas, "
        "cau tra loi, tra loi, dap an, antwort, antworten, reponse, reponses, risposta, antwoord, jawaban, ответ, "
        "答案, 回答, 답변"
    ),
    "context": _names("context, input, contexto, ngu canh"),
    "system": _names("system, system prompt"),
    "messages": _names("messages, conversations, conversation"),
    "label": _names("label, category, intent, class, gold label"),
    "score": _names("score, similarity"),
    "text": _names("text, sentence, utterance"),
    "document": _names("text, content, body, document, article, story, passage, sentence, code"),
    "first": _names("sentence1, sentence 1, text1, text 1, question1, anchor, premise"),
    "second": _names("sentence2, sentence 2, text2, text 2, question2, positive, hypothesis"),
    "other": _names("id, title"),
}
_ROLES = {name: role for role, names in COLUMN_NAMES.items() for name in names}


class Row(NamedTuple):
    number: int  # its line or row in the file
    cells: dict[str, Any]


class Number(str):
    """A workbook's number. `shown` gives it in its cell's format, which is slow to look up."""

    shown: Callable[[], str]


def column_key(name: object) -> str:
    """A header without its differences of case, spacing and Unicode form."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", unicodedata.normalize("NFC", str(name)).casefold()).strip(" :")


def known_columns(cells: Iterable[str]) -> int:
    """How many different kinds of column these cells name."""
    return len({_ROLES.get(folded(cell)) for cell in cells if len(cell) < 40} - {None})


def cell_text(value: Any) -> str:
    """A cell as its owner sees it: a spreadsheet stores 7 as 7.0, and a date as its midnight."""
    if isinstance(value, str):
        return value.shown() if isinstance(value, Number) else value.replace("\r\n", "\n")
    if isinstance(value, float):
        return "" if value != value else f"{value:.15g}" if abs(value) < 1e15 else f"{value:.0f}"
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, datetime.datetime | datetime.time):
        return str(value).removesuffix(":00") if value.tzinfo is None else str(value)
    return "" if value is None else str(value)
