"""Fits the weights in lmkiln/match/weights.py, and prints them.

python bench/fit_matching.py FOLDER

The folder holds NAME-sheet.csv and NAME-asked.csv for each set, as `lmkiln eval --faq` takes them. A sheet with only a
`text` column stands for documents. Sets whose names start alike, up to a hyphen, share one set's weight. Fit on other
sets than those that are reported.
"""

import logging
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp

import lmkiln
from lmkiln.core import encoders
from lmkiln.match.calibration import fit_logistic, sigmoid
from lmkiln.match.weights import Weights
from lmkiln.readers.layouts.answered import read_asked
from lmkiln.readers.sources import Source

DECAY = 1e-4  # of the ranking weights, which only keeps those of features that say the same from drifting apart


class SheetTrials:
    def __init__(self, search, asked):
        self.search, self.questions = search, search.questions([row.question for row in asked])
        self.shortlists = list(map(search.shortlist, self.questions))
        self.answers, self.expected = [row.answer for row in search.sheet.rows], [row.answer for row in asked]
        self.choices = [
            (each.features, np.array([self.answers[rows[0]] == expected for rows in each.wordings]))
            for each, expected in zip(self.shortlists, self.expected, strict=True)
        ]

    def evidence(self, weights):
        self.search.weights = weights
        ranked = list(map(self.search.rank, self.questions, self.shortlists))
        right = [self.answers[each.rows[0]] == expected for each, expected in zip(ranked, self.expected, strict=True)]
        return self.search.evidence(self.questions, ranked), np.array(right)


class PassageTrials:
    def __init__(self, search, asked):
        self.search, self.features = search, list(search.features([row.question for row in asked]))
        self.right = [
            np.array([bool(row.answer) and each.text in row.answer for each in search.passages.rows]) for row in asked
        ]
        self.choices = [(features, right) for (features, _), right in zip(self.features, self.right, strict=True)]

    def evidence(self, weights):
        self.search.weights = weights
        rows, _, evidence = zip(*(self.search.rank(*each, 1) for each in self.features), strict=True)
        return np.array(evidence), np.array([right[best[0]] for right, best in zip(self.right, rows, strict=True)])


def padded(choices):
    """The questions that have a right candidate, as arrays (questions, candidates, ...)."""
    choices = [each for each in choices if each[1].any()]
    features = np.zeros((len(choices), max(len(right) for _, right in choices), choices[0][0].shape[1]))
    present, rights = np.zeros((2, *features.shape[:2]), bool)
    for row, (some, right) in enumerate(choices):
        features[row, : len(right)], present[row, : len(right)], rights[row, : len(right)] = some, True, right
    return features, present, rights


def fit(sets):
    """The ranking is a softmax over each question's candidates. The confidence is a logistic fit for the best one."""
    arrays, total = [(padded(trials.choices), share) for trials, share in sets], sum(share for _, share in sets)

    def loss(ranking):
        value, gradient = DECAY * ranking @ ranking, 2 * DECAY * ranking
        for (features, present, right), share in arrays:
            for sign, among in ((1, present), (-1, right)):
                scores = np.where(among, features @ ranking, -np.inf)
                sums = logsumexp(scores, axis=1, keepdims=True)
                value += sign * share / total * sums.mean()
                gradient += sign * share / total * np.einsum("qc,qcf->f", np.exp(scores - sums), features) / len(sums)
        return value, gradient

    count = arrays[0][0][0].shape[2]
    ranking = tuple(minimize(loss, np.ones(count), jac=True, bounds=[(0, None)] * count).x.round(2).tolist())
    usual = np.median(np.concatenate([(features @ ranking)[right] for (features, _, right), _ in arrays]))
    fits = []
    for no_answer in (usual * np.array([0.3, 0.45, 0.6])).round(1).tolist():
        parts = [trials.evidence(Weights(ranking, no_answer, ())) for trials, _ in sets]
        evidence, right = map(np.concatenate, zip(*parts, strict=True))
        shares = np.concatenate(
            [np.full(len(part[1]), each[1] / total / len(part[1])) for part, each in zip(parts, sets, strict=True)]
        )
        zeros = np.zeros(evidence.shape[1])
        confidence = fit_logistic(evidence, right, zeros, zeros + 1e-5, shares)
        chances = sigmoid(evidence @ confidence)
        error = -shares @ np.log(np.where(right, chances, 1 - chances))
        fits.append((error, Weights(ranking, no_answer, tuple(confidence.round(2).tolist()))))
    return min(fits)


def main(folder):
    logging.disable(logging.WARNING)
    sheets = sorted(Path(folder).glob("*-sheet.csv"))
    families = Counter(path.name.partition("-")[0] for path in sheets)
    models = {name: lmkiln.load(name) for name in (encoders.FAST_ENGLISH, encoders.MULTILINGUAL)}
    tables = {}
    for path in sheets:
        asked = read_asked(Source.find(path.with_name(path.name.replace("-sheet", "-asked"))))
        english = encoders.is_english([row.question for row in asked])
        for name in [None, *(models if english else ()), "none"]:
            faq = lmkiln.load_faq(path, embedder=models.get(name, name))
            of_sheet, of_passages = faq.searches()
            trials = SheetTrials(of_sheet, asked) if of_sheet else PassageTrials(of_passages, asked)
            table = "SHEET" if of_sheet else "PASSAGES"
            if name == "none":
                table += "_BY_SPELLING"
            elif of_sheet:  # the multilingual encoder's ways show on English sheets too
                table = "ENGLISH_SHEET" if english and name != encoders.MULTILINGUAL else "OTHER_SHEET"
            share = (3 if name is None else 1) / families[path.name.partition("-")[0]]
            tables.setdefault(table, []).append((trials, share))
    for table, sets in sorted(tables.items()):
        error, weights = fit(sets)
        print(f"{table} = Weights{tuple(weights)}  # log loss {error:.4f}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
