"""How good a model is on a user's files. What the files hold decides the measure."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkiln.errors import UserError, unknown
from lmkiln.evaluation.answering import have_one_form, outcomes
from lmkiln.evaluation.classification import measure
from lmkiln.evaluation.fields import measure_answers
from lmkiln.evaluation.likelihood import likelihood, scored_answers
from lmkiln.evaluation.prediction import predict, results_path, write_records
from lmkiln.evaluation.quizzes import grade_choices, grade_last_words
from lmkiln.evaluation.similarity import ranking, similarity
from lmkiln.readers.layouts.answered import read_answered
from lmkiln.readers.layouts.conversations import read_conversations
from lmkiln.readers.layouts.kinds import kind_of, read_ranked
from lmkiln.readers.layouts.pairs import read_pairs
from lmkiln.readers.layouts.quizzes import quiz_kind, read_last_words, read_quizzes
from lmkiln.readers.layouts.texts import stream_documents
from lmkiln.readers.sources import Source
from lmkiln.readers.token_stream import ScoredText

if TYPE_CHECKING:
    from lmkiln.model import Model

log = logging.getLogger(__name__)

TASKS = ("lm", "choices", "last-word")  # for a model that writes, in place of what the files look like


def evaluate(model: "Model", source: Source, task: str | None, out: str | Path | None) -> dict[str, Any]:
    """`out` gets each row with its result."""
    if task is not None and task not in TASKS:
        raise unknown("task", task, TASKS)
    writes = model.checkpoint.manifest.writes
    if task is not None and not writes:
        raise UserError(f"{model.short_name} does not write text, so --task does not apply to it.")
    if task is None and writes and (task := quiz_kind(source)):
        what = "the choice that the model finds likeliest" if task == "choices" else "each passage's last word"
        log.info(f"Scoring {what}. --task lm would score the file as text or answers.")
    if task in (None, "lm"):
        if out is not None:
            predict(model, source, out, None, {})
        return _measure(model, source)
    path = None if out is None else results_path(out)
    if task == "choices":
        figures, results = grade_choices(model, read_quizzes(source))
    else:
        figures, results = grade_last_words(model, read_last_words(source))
    if path:
        write_records(path, list(results[0]), results)
    return figures


def _measure(model: "Model", source: Source) -> dict[str, Any]:
    if model.checkpoint.manifest.extracts:
        return measure_answers(list(outcomes(model, read_conversations(source))))
    if model.checkpoint.manifest.reranks:
        return ranking(model, read_ranked(source))
    if model.checkpoint.manifest.labels.names:
        return measure(model, read_answered(source))
    kind = kind_of(source, for_encoder=not model.checkpoint.manifest.writes)
    if kind == "pairs":
        return similarity(model, read_pairs(source))
    if not model.checkpoint.manifest.writes:
        raise UserError(f"{model.name} is an encoder. Measure it on scored pairs, or on matching with --faq.")
    if kind != "conversations":
        return likelihood(model, [ScoredText.of(model.tokenizer, stream_documents(source))])
    if not model.tokenizer.special_tokens.chat_template:
        raise UserError(f"{model.name} has no chat template to answer with. Name a --column to score as text.")
    rows = read_conversations(source)
    scores = likelihood(model, scored_answers(model, rows))
    return measure_answers(list(outcomes(model, rows))) | scores if model.schema or have_one_form(rows) else scores
