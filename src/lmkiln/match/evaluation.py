"""How often a sheet's answers are right, and where they go wrong."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lmkiln.errors import UserError
from lmkiln.match.results import OFFERED, Candidate, Match, decide
from lmkiln.readers.layouts.answered import read_asked
from lmkiln.readers.records import Answered
from lmkiln.readers.sources import Paths, Source
from lmkiln.system import spreadsheets, storage
from lmkiln.system.progress import counted, progress_bar, remark

if TYPE_CHECKING:
    from lmkiln.match.faq import Faq

_THRESHOLDS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_MOST_CONFUSIONS = 10
_BATCH = 64
_HEADER = ("question", "expected", "result", "outcome", "score", "matched question", "answer", "source", "asked in")


class Trial(NamedTuple):
    asked: Answered  # with a blank answer if it should get none
    candidates: list[Candidate]
    right: list[bool]  # for each candidate

    def is_given(self, threshold: float) -> bool:
        return decide("", self.candidates, 1, threshold).matched

    def result(self, threshold: float) -> str:
        outcome = decide("", self.candidates, 1, threshold).outcome
        if outcome == "answer":
            return "right" if self.right[0] else "wrong" if self.asked.answer else "should not be answered"
        if not self.asked.answer:
            return "rightly not answered"
        return "offered" if outcome == "unsure" and any(self.right[:OFFERED]) else "missed"


def evaluate(faq: "Faq", data: Paths | None, out: str | Path | None) -> dict[str, Any]:
    path = None if out is None else storage.unused_path(out)
    trials = _ask(faq, read_asked(Source.find(data, faq.reading))) if data else _ask_itself(faq)
    results = [trial.result(faq.threshold) for trial in trials]
    if path:
        with storage.replacing(path) as partial, partial.open("w", encoding=spreadsheets.ENCODING, newline="") as file:
            spreadsheets.write_rows(file, [_HEADER, *(_row(trial, faq.threshold) for trial in trials)])
    answerable = [trial for trial in trials if trial.asked.answer]
    return {
        "queries": len(trials),
        "answerable": len(answerable),
        "accuracy": _share(sum(any(trial.right[:1]) for trial in answerable), len(answerable)),
        **_at_threshold(trials, faq.threshold),
        "given_or_offered": _share(results.count("right") + results.count("offered"), len(answerable)),
        "thresholds": [
            {"threshold": each, **_at_threshold(trials, each)} for each in sorted({*_THRESHOLDS, faq.threshold})
        ],
        "confusions": _confusions(trials, faq.threshold),
    }


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _at_threshold(trials: Sequence[Trial], threshold: float) -> dict[str, float | None]:
    given = [trial for trial in trials if trial.is_given(threshold)]
    right = sum(trial.right[0] for trial in given)
    answerable = sum(bool(trial.asked.answer) for trial in trials)
    return {
        "precision": _share(right, len(given)),
        "recall": _share(right, answerable),
        "matched": len(given) / len(trials),
    }


def _confusions(trials: Sequence[Trial], threshold: float) -> list[dict[str, Any]]:
    """The commonest pairs of a right answer and another that was put first, each with its surest question."""
    wrong = [
        each
        for each in trials
        if each.candidates and not each.right[0] and (each.asked.answer or each.is_given(threshold))
    ]
    wrong.sort(key=lambda trial: -trial.candidates[0].match.score)
    pairs = [(trial.asked.answer, trial.candidates[0].match.answer) for trial in wrong]
    examples = dict(zip(reversed(pairs), reversed(wrong), strict=True))
    return [
        {"expected": pair[0], "got": pair[1], "count": count, "example": examples[pair].asked.question}
        | {"matched_question": examples[pair].candidates[0].match.question}
        for pair, count in Counter(pairs).most_common(_MOST_CONFUSIONS)
    ]


def _row(trial: Trial, threshold: float) -> tuple[Any, ...]:
    found = decide("", trial.candidates, 1, threshold)
    best = found.matches[0] if found.matches else Match("", "", 0.0, "")
    given = (found.outcome, best.score, best.question, best.answer, best.source)
    return trial.asked.question, trial.asked.answer, trial.result(threshold), *given, trial.asked.source


def _ask(faq: "Faq", rows: list[Answered]) -> list[Trial]:
    """A passage is right if it holds the expected text, or if its source starts with it."""
    knowledge = faq.knowledge
    answers = {" ".join(row.answer.split()) for row in knowledge.sheet.rows} if knowledge.sheet else set()
    if not knowledge.passages:
        unknown = {
            number for number, row in enumerate(rows) if row.answer and " ".join(row.answer.split()) not in answers
        }
        if unknown:
            first = rows[min(unknown)]
            remark(
                f"Counted as questions that should not be answered: {counted(len(unknown), 'row')} whose answer is not "
                f"on the sheet (the first: {first.source}, {first.answer[:60]!r})."
            )
        rows = [row._replace(answer="") if number in unknown else row for number, row in enumerate(rows)]

    def is_right(expected: str, match: Match) -> bool:
        wanted, given = " ".join(expected.split()), " ".join(match.answer.split())
        if wanted in answers or not wanted:
            return given == wanted
        return (
            wanted in given or (given in wanted and given not in answers) or f"{match.source},".startswith(f"{wanted},")
        )

    trials = []
    with progress_bar("Asking") as show:
        for start in range(0, len(rows), _BATCH):
            some = rows[start : start + _BATCH]
            for row, found in zip(some, faq.candidates([row.question for row in some], OFFERED), strict=True):
                trials.append(Trial(row, found, [is_right(row.answer, each.match) for each in found]))
            show(len(trials) / len(rows), counted(len(trials), "question"))
    return trials


def _ask_itself(faq: "Faq") -> list[Trial]:
    """Each wording is asked of the sheet without it. If it is its answer's only one, it should get no answer."""
    search = faq.searches()[0]
    if search is None or search.sheet.answers < 2:
        raise UserError("Only a sheet with several answers can be tested against itself. Name a file of questions.")
    sheet, trials = search.sheet, list[Trial]()
    with progress_bar("Asking") as show:
        for start in range(0, len(sheet), _BATCH):
            rows = range(start, min(len(sheet), start + _BATCH))
            for row, found in zip(
                rows, search.candidates([search.held_out(row, False) for row in rows], OFFERED), strict=True
            ):
                asked = sheet.rows[row] if len(sheet.wordings(row)) > 1 else sheet.rows[row]._replace(answer="")
                trials.append(Trial(asked, found, [each.match.answer == asked.answer for each in found]))
            show(len(trials) / len(sheet), counted(len(trials), "question"))
    return trials
