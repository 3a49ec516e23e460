"""Accuracy on multiple-choice and last-word files, as lm-evaluation-harness measures it."""

import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from math import exp, sqrt
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.engine.scoring import Scores, score_choices
from lmkiln.errors import UserError
from lmkiln.readers.layouts.quizzes import LastWord, Quiz
from lmkiln.system.progress import counted, progress_bar

if TYPE_CHECKING:
    from lmkiln.model import Model

log = logging.getLogger(__name__)

_TOGETHER = 64  # rows that are tokenized at once

Graded = tuple[dict[str, Any], list[dict[str, Any]]]  # the figures, and each row's result


def _scores(model: "Model", rows: Sequence[tuple[str, Sequence[str], str]]) -> Iterator[list[Scores]]:
    """For each context, its endings and its source. An ending's tokens are those that the whole text has beyond the
    context's, and white space between them belongs to the ending."""
    waiting, limit, done, cut = iter(rows), model.spec.context, 0, 0
    opening = list(model.tokenizer.frame[0])
    with progress_bar("Scoring") as show:
        while some := list(islice(waiting, _TOGETHER)):
            texts = [text for start, endings, _ in some for text in (start.rstrip(), *(start + end for end in endings))]
            encoded, questions = iter(model.tokenizer.encode_all(texts)), []
            for _, endings, source in some:
                start = next(encoded)
                ends = [whole[len(start) :] for whole in islice(encoded, len(endings))]
                if not all(0 < len(end) <= limit for end in ends):
                    raise UserError(f"{source}: an ending is empty, or longer than the context of {limit} tokens.")
                questions.append(([*opening, *start], ends))
                cut += len(opening) + len(start) + max(map(len, ends)) > limit + 1
            yield from score_choices(model.scheduler, questions, limit)
            done += len(some)
            show(done / len(rows), counted(done, "row"))
    if cut:
        log.warning(f"{cut:,} of {len(rows):,} rows lost their start, to fit the context of {limit} tokens.")


def _accuracy(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    share, count = sum(each["correct"] for each in results) / len(results), len(results)
    return {"rows": count, "accuracy": share, "standard_error": sqrt(share * (1 - share) / max(1, count - 1))}


def grade_choices(model: "Model", quizzes: Sequence[Quiz]) -> Graded:
    """The likeliest choice, and the likeliest for each of its characters: the harness's acc and acc_norm."""
    rows = [(each.context, [f" {choice}" for choice in each.choices], each.source) for each in quizzes]
    results, normalised = [], 0
    for scores, quiz in zip(_scores(model, rows), quizzes, strict=True):
        logprobs = np.array([each.logprobs.sum(dtype=float) for each in scores])
        best, by_length = int(logprobs.argmax()), int((logprobs / list(map(len, quiz.choices))).argmax())
        normalised += by_length == quiz.right
        results.append(
            {"source": quiz.source, "context": quiz.context, "expected": quiz.choices[quiz.right]}
            | {"prediction": quiz.choices[best], "correct": best == quiz.right}
            | {"prediction_normalised": quiz.choices[by_length]}
        )
    chance = sum(1 / len(each.choices) for each in quizzes) / len(quizzes)
    return _accuracy(results) | {"accuracy_normalised": normalised / len(quizzes), "chance": chance}, results


def grade_last_words(model: "Model", passages: Sequence[LastWord]) -> Graded:
    """A word is right if each of its tokens is the likeliest. The perplexity is for a whole word."""
    found = _scores(model, [(each.context, [each.word], each.source) for each in passages])
    results: list[dict[str, Any]] = [
        {"source": each.source, "context": each.context, "expected": each.word.strip()}
        | {"correct": bool(scores.likeliest.all()), "logprob": float(scores.logprobs.sum(dtype=float))}
        for (scores,), each in zip(found, passages, strict=True)
    ]
    perplexity = exp(min(700, -sum(each["logprob"] for each in results) / len(results)))
    return _accuracy(results) | {"perplexity": perplexity}, results
