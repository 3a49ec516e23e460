"""The weights that turn a search's features into scores and probabilities. bench/fit_matching.py fits them."""

from typing import NamedTuple


class Weights(NamedTuple):
    ranking: tuple[float, ...]  # of a candidate's features, for its score
    no_answer: float  # the score that a candidate has to beat, as it does the others'
    confidence: tuple[float, ...]  # of the evidence for the best candidate, for the log odds that it is right


# Ranking: the regression's vote; spelling against the nearest wording, and against the answer; then cosines with the
# nearest wording, the centroid, a label's name, an answer's text, and that text after its question.
# Confidence: 1; the lead; the question's length; how much it is the stored one with another subject put in.
ENGLISH_SHEET = Weights((5.18, 1.8, 3.17, 3.94, 5.71, 1.67, 3.71, 5.54), 3.5, (-2.63, 0.67, 0.8, -0.75))
OTHER_SHEET = Weights((7.46, 2.21, 5.81, 1.58, 3.92, 0.9, 2.75, 4.18), 6.2, (-2.29, 0.63, 0.94, -0.89))
SHEET_BY_SPELLING = Weights((5.61, 10.62, 10.4), 4.0, (-1.78, 0.57, 0.61, 0.06))
# Ranking: BM25 over words, and over pairs of them; then cosines with the nearest window, and the whole passage.
# Confidence: 1; the lead; the share of the question's words that the passage has; then the nearest window's cosine.
PASSAGES = Weights((1.24, 1.16, 7.37, 8.74), 4.8, (-2.29, 0.71, 0.1, 2.63))
PASSAGES_BY_SPELLING = Weights((2.7, 1.62), 4.3, (-0.21, 0.77, -0.96))
