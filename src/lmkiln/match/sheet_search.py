"""How likely each of a sheet's answers is to be the right one for a question."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lmkiln.match import weights
from lmkiln.match.calibration import Correction, fit_correction, leads, sigmoid
from lmkiln.match.conflicts import conflict
from lmkiln.match.embedders import Embedder
from lmkiln.match.index import cached_arrays, stored_vectors, text_hashes
from lmkiln.match.lexical import gram_matrix
from lmkiln.match.results import THRESHOLD, Candidate
from lmkiln.match.sheet import Sheet
from lmkiln.match.wording import bare, search_key, words

_NEIGHBOURS = 64  # wordings near the question, whose answers are the ones that get scored
_FURTHER = 6  # answers by their own text, and as many by their nearest wording
_MOST_ANSWERS = 200  # that a caller can ask for; the regression's time grows as their cube
# The kernel of the regression over them: spelling's share, and a power that keeps far rows from mattering.
_SPELLING_SHARE, _KERNEL_POWER, _RIDGE = 0.25, 1.5, 0.15
_CHECKED = 4  # of the best answers, for conflicts
_WORDINGS_CHECKED = 8
_CONFLICT_PENALTY = 3.0  # on a score, so that a row that differs only in having the right number wins clearly
_SAME_QUESTION = 0.8  # the scaled cosine that a question keeps when one of its words is changed for a synonym
_SAME_MEANING = 0.7  # the scaled cosine of two words that mean the same
_MOST_BARRED, _SUREST = THRESHOLD - 0.1, 0.99  # only a stored question scores 1
_SELF_TESTS = 200  # of a sheet's own wordings, for its calibration


class Question(NamedTuple):
    text: str
    vector: np.ndarray | None
    cosines: np.ndarray | None  # with the wordings, then with the answers' joint texts
    restored: bool = False  # whether its vector is of the text with guessed diacritics
    without: range = range(0)  # rows to do without: one, or all of an answer's


class Shortlist(NamedTuple):
    answers: np.ndarray
    features: np.ndarray  # (answers, features), in the order of `weights.Weights.ranking`
    wordings: list[np.ndarray]  # for each answer, its rows near the question, the nearest first


class Ranked(NamedTuple):
    """The best answer comes first."""

    rows: list[int]  # for each answer, the wording to show
    scores: np.ndarray
    barred: list[bool]


class SheetSearch:
    def __init__(self, sheet: Sheet, embedder: Embedder | None, owner: object) -> None:
        self.sheet, self.embedder = sheet, embedder
        by_meaning = weights.ENGLISH_SHEET if sheet.is_english else weights.OTHER_SHEET
        self.weights = by_meaning if embedder else weights.SHEET_BY_SPELLING
        texts = [row.question for row in sheet.rows]
        texts += [text(answer) for text in (sheet.joint_text, sheet.own_text) for answer in range(sheet.answers)]
        if embedder:
            vectors = stored_vectors(embedder, texts, (owner, "sheet"))
            self._vectors, self._own_vectors = np.split(vectors, [len(sheet) + sheet.answers])
            self._squared_sums = self._sum_lengths()
        self.correction = Correction()
        # Where few answers have several wordings, those are likely a "Yes" to questions that have nothing in common.
        if sheet.answers > 2 and len(sheet) >= 1.5 * sheet.answers:
            name = (text_hashes(texts).tobytes(), sheet.bounds.tobytes(), embedder and embedder.identity)
            if embedder and not embedder.identity:
                self.correction = self._calibrate()
            else:
                self.correction = Correction(*cached_arrays(name, 1, lambda: [np.array(self._calibrate())])[0].tolist())

    def _sum_lengths(self) -> np.ndarray:
        """For each answer, the squared length of the sum of its wordings' vectors and its joint text's."""
        bounds, lengths = self.sheet.bounds, []
        for first in range(0, self.sheet.answers, 4096):
            some = bounds[first : first + 4097]
            sums = np.add.reduceat(self._vectors[some[0] : some[-1]], some[:-1] - some[0])
            sums += self._vectors[len(self.sheet) + first :][: len(sums)]
            lengths.append(np.einsum("ij,ij->i", sums, sums))
        return np.concatenate(lengths)

    def questions(self, texts: Sequence[str]) -> list[Question]:
        if self.embedder is None:
            return [Question(text, None, None) for text in texts]
        spelt = list(map(self.sheet.accents.restore, texts)) if not self.sheet.is_english else texts
        vectors, restored = self.embedder.asked(spelt), map(operator.ne, texts, spelt)
        return list(map(Question, texts, vectors, vectors @ self._vectors.T, restored))

    def held_out(self, row: int, whole_answer: bool) -> Question:
        """One of the sheet's own wordings, to be asked of the sheet without it, or without its answer at all."""
        without = self.sheet.wordings(row) if whole_answer else range(row, row + 1)
        vector = self._vectors[row] if self.embedder else None
        return Question(
            self.sheet.rows[row].question, vector, None if vector is None else self._vectors @ vector, False, without
        )

    def shortlist(self, question: Question, top: int = 0) -> Shortlist:
        sheet, count, without = self.sheet, len(self.sheet), question.without
        spelling = sheet.lexical.tf_idf(search_key(question.text), count)
        nearness, by_own_text = sheet.lexical.cosines(*spelling, count), np.zeros(0, np.intp)
        if self.embedder and question.cosines is not None:
            nearness = _SPELLING_SHARE * nearness + (1 - _SPELLING_SHARE) * self.embedder.scaled(
                question.cosines[:count]
            )
            by_own_text = _greatest(question.cosines[count:], _FURTHER)
        nearness[without.start : without.stop] = -np.inf
        nearest = np.maximum.reduceat(nearness, sheet.bounds[:-1])  # one answer's wordings may be all the neighbours
        further = np.concatenate([by_own_text, _greatest(nearest, min(max(top, _FURTHER), _MOST_ANSWERS))])
        extra = [
            first + int(nearness[first:end].argmax())
            for first, end in sheet.bounds[np.add.outer(further, [0, 1])].tolist()
        ]
        rows = np.union1d(_greatest(nearness, _NEIGHBOURS), extra).astype(np.intp)
        rows = rows[np.argsort(-nearness[rows], kind="stable")]
        rows = rows[np.isfinite(nearness[rows])]
        answers, places = np.unique(sheet.owners[rows], return_inverse=True)
        members: np.ndarray = np.concatenate([rows, count + answers])
        belongs = np.concatenate([places, np.arange(len(answers))])[:, None] == np.arange(len(answers))

        spelt = gram_matrix([spelling, *map(sheet.tf_idf, members.tolist())])
        features = [_best_of_each(spelt[0, 1:], belongs, len(rows)), spelt[0, 1 + len(rows) :]]
        kernel, meanings = spelt, []
        if self.embedder and question.vector is not None:
            vectors = np.vstack([question.vector, self._vectors[members]])
            meant = self.embedder.scaled(vectors @ vectors.T)
            kernel = _SPELLING_SHARE * spelt + (1 - _SPELLING_SHARE) * meant
            own = self.embedder.scaled(self._own_vectors[answers] @ question.vector)
            labels = np.array([sheet.rows[row].is_label for row in sheet.bounds[answers].tolist()], bool)
            meanings = [_best_of_each(meant[0, 1:], belongs, len(rows)), self._centroid_cosines(question, answers)]
            meanings += [own * labels, own * ~labels, meant[0, 1 + len(rows) :] * ~labels]
        # Kernel ridge regression finds what sets an answer's wordings apart from those of its neighbours.
        kernel = kernel.clip(min=0) ** _KERNEL_POWER
        votes = np.linalg.solve(kernel[1:, 1:] + _RIDGE * np.eye(len(members)), kernel[0, 1:]) @ belongs
        wordings = [rows[places == place] for place in range(len(answers))]
        return Shortlist(answers, np.stack([votes, *features, *meanings], axis=1), wordings)

    def _centroid_cosines(self, question: Question, answers: np.ndarray) -> np.ndarray:
        assert self.embedder and question.cosines is not None
        cosines, bounds = question.cosines, self.sheet.bounds
        sums = np.array([cosines[bounds[answer] : bounds[answer + 1]].sum() for answer in answers.tolist()])
        sums, squared = sums + cosines[len(self.sheet) + answers], self._squared_sums[answers]
        if question.without:  # then the question's own vector is one of those in a sum
            own = answers == self.sheet.owners[question.without.start]
            sums, squared = sums - own, squared + own * (1 - 2 * sums)
        return self.embedder.scaled(sums / np.sqrt(squared.clip(min=1e-6)))

    def rank(self, question: Question, shortlist: Shortlist) -> Ranked:
        scores, asked = shortlist.features @ self.weights.ranking, words(question.text)
        rows, barred = [int(each[0]) for each in shortlist.wordings], [False] * len(scores)
        for number, place in enumerate(np.argsort(-scores).tolist()):
            if number >= _CHECKED and scores[place] < scores.max():
                break
            fitting = self._fitting(asked, shortlist.wordings[place][:_WORDINGS_CHECKED].tolist())
            if fitting is None:
                scores[place] -= _CONFLICT_PENALTY
            else:
                rows[place] = fitting
            twins = sum(
                row not in question.without for row in self.sheet.stored_rows(self.sheet.rows[rows[place]].question)
            )
            barred[place] = fitting is None or twins > 1 or self._swaps_subject(question, asked, rows[place])
        order = np.argsort(-scores, kind="stable").tolist()
        return Ranked([rows[place] for place in order], scores[order], [barred[place] for place in order])

    def _fitting(self, asked: Sequence[str], near: list[int]) -> int | None:
        """The nearest wording, unless it conflicts. Another will do only if the answer spans such differences."""
        nearest, *others = (words(self.sheet.rows[row].question) for row in near)
        if not conflict(asked, nearest):
            return near[0]
        if not any(conflict(nearest, other) for other in others):
            return None
        return next((row for row, other in zip(near[1:], others, strict=True) if not conflict(asked, other)), None)

    def _swaps_subject(self, question: Question, asked: Sequence[str], row: int) -> bool:
        """Nearly the same words, and yet another meaning: "How hot does the sun get?" for "... the kiln get?"."""
        if not self.embedder or question.cosines is None or question.restored or len(self.sheet.wordings(row)) > 2:
            return False
        stored = words(self.sheet.rows[row].question)
        own, other = _only_in(asked, stored), _only_in(stored, asked)
        swapped = 0 < len(own) <= len(asked) / 4 and 0 < len(other) <= len(stored) / 4
        return swapped and bool(self.embedder.scaled(question.cosines[row]) < _SAME_QUESTION)

    def evidence(self, questions: Sequence[Question], ranked: Sequence[Ranked]) -> np.ndarray:
        """(questions, features) for each best answer, in the order of `weights.Weights.confidence`."""
        found = np.zeros((len(questions), 4))
        differences: dict[int, tuple[str, str]] = {}
        for number, (question, (rows, scores, _)) in enumerate(zip(questions, ranked, strict=True)):
            asked, stored = words(question.text), words(self.sheet.rows[rows[0]].question)
            own, other = _only_in(asked, stored), _only_in(stored, asked)
            found[number, :3] = 1, leads(scores, self.weights.no_answer)[0], np.log1p(min(len(asked), 12))
            if own and other:
                found[number, 3] = 1 - len(own) / len(asked)
                differences[number] = " ".join(own), " ".join(other)
        # "Do you sell pizza?" is nearly "Do you sell clay?". What counts is if the words that differ mean the same.
        if self.embedder and differences:
            vectors = self.embedder.asked([text for pair in differences.values() for text in pair])
            for number, own_vector, other_vector in zip(differences, vectors[::2], vectors[1::2], strict=True):
                answer = self._own_vectors[self.sheet.owners[ranked[number].rows[0]]]
                likeness = self.embedder.scaled(np.array([own_vector @ other_vector, own_vector @ answer])).max()
                found[number, 3] *= 1 - min(1.0, max(0.0, likeness) / _SAME_MEANING)
        return found

    def candidates(self, questions: Sequence[Question], top: int) -> list[list[Candidate]]:
        ranked = [self.rank(question, self.shortlist(question, top)) for question in questions]
        found = []
        for (rows, scores, barred), logit in zip(
            ranked, self.evidence(questions, ranked) @ self.weights.confidence, strict=True
        ):
            ahead = leads(scores, self.weights.no_answer)
            chances = sigmoid(self.correction(logit + self.weights.confidence[1] * (ahead - ahead[0])))
            chances = np.minimum(chances / max(1.0, chances.sum()), _MOST_BARRED if barred[0] else _SUREST)
            found.append(
                [
                    Candidate(self.sheet.match(*each[:2]), each[2])
                    for each in zip(rows[:top], chances.tolist(), barred, strict=False)
                ]
            )
        return found

    def _calibrate(self) -> Correction:
        """Ask the sheet some of its own wordings, each without itself, and a third also without its answer."""
        sheet = self.sheet
        several = np.flatnonzero(np.diff(sheet.bounds)[sheet.owners] > 1)
        # An answer's first wording is also in its joint text, so that it would be found too easily.
        rows = [row for row in several.tolist() if sheet.rows[row].is_label or row != sheet.bounds[sheet.owners[row]]]
        rows = np.random.default_rng(0).permutation(rows)[:_SELF_TESTS].tolist()
        logits, right = [], []
        for number, row in enumerate(rows):
            questions = [self.held_out(row, whole) for whole in (False, True)[: 1 + number % 2]]
            ranked = [self.rank(question, self.shortlist(question)) for question in questions]
            logits += (self.evidence(questions, ranked) @ self.weights.confidence).tolist()
            right += [sheet.owners[each.rows[0]] == sheet.owners[row] for each in ranked]
        tuned = bool(self.embedder and self.embedder.model.checkpoint.manifest.history.stages)
        return fit_correction(np.array(logits), np.array(right), tuned)


def _greatest(values: np.ndarray, count: int) -> np.ndarray:
    return np.argpartition(-values, count)[:count] if len(values) > count else np.arange(len(values))


def _best_of_each(values: np.ndarray, belongs: np.ndarray, wordings: int) -> np.ndarray:
    """For each answer, the greatest value among its wordings, which come first."""
    return np.asarray(np.where(belongs[:wordings], values[:wordings, None], -np.inf).max(axis=0))


def _only_in(one: Sequence[str], other: Sequence[str]) -> list[str]:
    stems = {bare(word)[:5].removesuffix("s") for word in other}
    return [word for word in one if bare(word)[:5].removesuffix("s") not in stems]
