"""What asking a question gives."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Outcome = Literal["answer", "unsure", "none"]

THRESHOLD = 0.7  # the probability from which an answer is given outright
OFFERED = 3
# Below this probability for the best answer, none is offered. On the sheets that the weights were fitted on, that loses
# under 1% of the right answers that are among the first three.
_WORTH_OFFERING = 0.08


@dataclass(frozen=True)
class Match:
    question: str  # the stored one; for a passage, its heading, or else its first words
    answer: str
    score: float  # the estimated probability that the answer is right; 1 for a stored question
    source: str  # the file, with the row, heading or page


@dataclass(frozen=True)
class Matches:
    query: str
    outcome: Outcome
    matched: bool  # whether the outcome is "answer"
    matches: list[Match]  # different answers, the likeliest first


class Candidate(NamedTuple):
    match: Match
    barred: bool = False  # it may be offered, but never given outright


def decide(query: str, candidates: list[Candidate], top: int, threshold: float) -> Matches:
    """`candidates` are in order."""
    outcome: Outcome = "none"
    if candidates and candidates[0].match.score >= threshold and not candidates[0].barred:
        outcome = "answer"
    elif candidates and candidates[0].match.score >= _WORTH_OFFERING:
        outcome = "unsure"
    return Matches(query, outcome, outcome == "answer", [each.match for each in candidates[:top]])
