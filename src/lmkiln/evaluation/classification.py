"""A classifier's labels and probabilities, and how good they are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.engine.pooling import sigmoid
from lmkiln.errors import UserError
from lmkiln.readers.records import Answered

if TYPE_CHECKING:
    from lmkiln.model import Model

SURE = 0.7  # the probability from which a label is not "unsure", as in matching
_BINS = 15  # of the expected calibration error, as in Guo et al. (2017)
_DOUBT = 0.3  # of the usual sharpness, as a standard deviation of its logarithm. It steadies a fit to a few texts
_MOST_CONFUSIONS = 10


@dataclass(frozen=True)
class Classification:
    label: str  # the likeliest
    probability: float
    probabilities: dict[str, float]  # of every label, the likeliest first
    unsure: bool


def probabilities(cosines: np.ndarray, sharpness: float) -> np.ndarray:
    odds = np.exp(sharpness * (cosines - cosines.max(axis=1, keepdims=True)), dtype=np.float64)
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def fit_sharpness(cosines: np.ndarray, truths: np.ndarray, usual: float) -> float:
    """The one under which the held-out labels are likeliest: temperature scaling."""
    factors = np.linspace(-2, 2, 161)
    losses = [
        -np.log(probabilities(cosines, usual * np.exp(each))[np.arange(len(truths)), truths] + 1e-12).sum()
        for each in factors
    ]
    return round(float(usual * np.exp(factors[np.argmin(losses + (factors / _DOUBT) ** 2 / 2)])), 3)


def calibration_error(chances: np.ndarray, truths: np.ndarray) -> float:
    """The mean gap between the likeliest label's probability and how often such labels are right."""
    confidence, right = chances.max(axis=1), chances.argmax(axis=1) == truths
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(truths))


def class_probabilities(model: "Model", texts: Sequence[str]) -> np.ndarray:
    """(texts, classes)"""
    labels = model.checkpoint.manifest.labels
    if model.checkpoint.manifest.reranks:
        raise UserError(f"{model.short_name} is a cross-encoder: it has no labels, and scores pairs with `rerank`.")
    if not labels.names:
        raise UserError(f"{model.short_name} is not a classifier. `lmkiln train` makes one of texts with labels.")
    if not all(isinstance(text, str) for text in texts):
        raise UserError("Give a text, or a list of texts.")
    if model.spec.scorer:
        scores = model.pooler.label_scores(model.scheduler, texts).astype(np.float64)
        return sigmoid(scores) if labels.activation == "sigmoid" else probabilities(scores, 1.0)
    vectors, directions = model.embed(texts, normalize=True, prompt_name="query"), model.pooler.class_directions
    # Row by row, so that a text's figures do not depend on its batch.
    return probabilities(np.einsum("tw,cw->tc", vectors, directions), labels.sharpness)


def classify(model: "Model", texts: Sequence[str]) -> list[Classification]:
    names, found = model.checkpoint.manifest.labels.names, []
    for chances in class_probabilities(model, texts):
        order = np.argsort(-chances, kind="stable").tolist()
        ranked = dict(zip(map(names.__getitem__, order), chances[order].tolist(), strict=True))
        found.append(Classification(names[order[0]], ranked[names[order[0]]], ranked, ranked[names[order[0]]] < SURE))
    return found


def measure(model: "Model", rows: Sequence[Answered]) -> dict[str, Any]:
    """A label that the model does not have counts as one that it got wrong."""
    names = model.checkpoint.manifest.labels.names
    spelt = {name.casefold(): name for name in names}  # a pretrained model's POSITIVE is a sheet's positive
    rows = [
        row if row.answer in names else row._replace(answer=spelt.get(row.answer.casefold(), row.answer))
        for row in rows
    ]
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*names, *(row.answer for row in rows)]))}
    if all(numbers[row.answer] >= len(names) for row in rows):
        own = ", ".join(names[:10])
        raise UserError(f"None of the data's labels, such as {rows[0].answer[:60]!r}, is one of the model's: {own}.")
    chances, truths = (
        class_probabilities(model, [row.question for row in rows]),
        np.array([numbers[row.answer] for row in rows]),
    )
    chosen, sure = chances.argmax(axis=1), chances.max(axis=1) >= SURE
    right = chosen == truths
    hits, given, wanted = (np.bincount(each, minlength=len(numbers)) for each in (truths[right], chosen, truths))
    wrong = [
        (row.answer, names[label], row.question)
        for row, label in zip(rows, chosen.tolist(), strict=True)
        if names[label] != row.answer
    ]
    examples = {each[:2]: each[2] for each in reversed(wrong)}
    return {
        "texts": len(rows),
        "accuracy": float(right.mean()),
        "macro_f1": float(np.mean(2 * hits[given + wanted > 0] / (given + wanted)[given + wanted > 0])),
        "calibration_error": calibration_error(chances, truths),
        "unsure": float(1 - sure.mean()),
        "accuracy_when_sure": float(right[sure].mean()) if sure.any() else None,
        "confusions": [
            {"expected": pair[0], "got": pair[1], "count": count, "example": examples[pair]}
            for pair, count in Counter(each[:2] for each in wrong).most_common(_MOST_CONFUSIONS)
        ],
    }
