"""From scores to probabilities."""

from typing import NamedTuple

import numpy as np

_LONGEST_LEAD = 12.0  # past this, a lead says no more
# How many self-tests the general weights are worth. A sheet's wordings are only somewhat like what people ask.
_TRUST_IN_GENERAL = 30.0
# On six sheets, the log odds of right and of wrong self-tests lay up to 4 apart, and 6 to 8 after tuning on the sheet.
# Tuning also made those of new questions about 1 too high.
_USUAL_GAP, _OVERCONFIDENCE = 4.0, 0.3


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))


def leads(scores: np.ndarray, no_answer: float) -> np.ndarray:
    """The log odds of each candidate against all the others, and against no answer, which has this score."""
    odds = np.exp(np.append(scores, no_answer).astype(np.float64) - max(scores.max(), no_answer))
    return np.asarray(np.log(odds[:-1] + 1e-30) - np.log(odds.sum() - odds[:-1] + np.exp(-_LONGEST_LEAD)))


def fit_logistic(
    features: np.ndarray, right: np.ndarray, prior: np.ndarray, pull: np.ndarray, shares: np.ndarray | float = 1.0
) -> np.ndarray:
    """Weights that are drawn towards `prior`, by Newton's method. `shares` weigh the examples."""
    found = prior.astype(np.float64)
    for _ in range(30):
        chances = sigmoid(features @ found)
        curvature = (features.T * (shares * chances * (1 - chances))) @ features + np.diag(pull)
        step = np.linalg.solve(curvature, features.T @ (shares * (chances - right)) + pull * (found - prior))
        found -= step / max(1.0, np.abs(step).max())
    return np.asarray(found)


class Correction(NamedTuple):
    """Of the general weights' log odds, for one sheet and its embedder."""

    shift: float = 0.0
    slope: float = 1.0

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(self.shift + self.slope * logits)


def fit_correction(logits: np.ndarray, right: np.ndarray, tuned: bool) -> Correction:
    """From self-tests. A `tuned` embedder may have learnt these very wordings, and is then surer than it should be."""
    features = np.stack([np.ones_like(logits), logits], axis=1)
    shift, slope = fit_logistic(features, right, np.array(Correction()), _TRUST_IN_GENERAL * np.array([0.2, 1.0]))
    if tuned and right.any() and not right.all():
        shift -= _OVERCONFIDENCE * max(0.0, np.median(logits[right]) - np.median(logits[~right]) - _USUAL_GAP)
    return Correction(float(shift), max(0.2, float(slope)))
