"""The ways in which a file marks a row or a reply as one that should not be learnt."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from lmkiln.errors import UserError
from lmkiln.readers.names import column_key
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.tables.cells import as_number
from lmkiln.readers.tally import LeftOut


def _words(listed: str) -> frozenset[str]:
    return frozenset(listed.split(", "))


WEIGHTS = _words("weight, loss weight, sample weight")
# Fields in which true or a high number is good, and those in which it is bad. An "is" before the name makes no odds.
_APPROVING = WEIGHTS | _words(
    "label, labels, kto tag, train, training, trainable, loss, learn, correct, correctness, good, valid, approved, "
    "accepted, helpful, helpfulness, preferred, desirable, chosen, quality, rating, score, overall score, reward, "
    "stars, grade, feedback, thumbs, thumbs up, liked, vote, verdict, status, active, enabled, published, safe, "
    "verified, success, passed, keep, include"
)
_DISAPPROVING = _words(
    "bad, rejected, flagged, toxic, harmful, unsafe, spam, deleted, incorrect, wrong, invalid, hallucination, "
    "hallucinated, skip, exclude, excluded, ignore, mask, masked, disabled, archived, draft, outdated, thumbs down"
)
_YES, _NO = _words("true, yes, y, sim, sí, oui, ja, có, да, 是"), _words("false, no, n, não, non, nein, không, нет, 否")
_GOOD = _words(
    "good, correct, right, ok, positive, up, thumbs up, 👍, like, liked, helpful, desirable, chosen, accept, accepted, "
    "approved, pass, passed, success, safe, valid, active, enabled, published, live, high, excellent"
)
_BAD = _DISAPPROVING | _words(
    "negative, down, 👎, dislike, disliked, unhelpful, not helpful, undesirable, reject, fail, failed, failure, "
    "inactive, unpublished, obsolete, deprecated, hidden, low, poor"
)


def label_meanings(options: ReadOptions) -> dict[str, str]:
    """From --label-values. Labels are in the form that `label_key` gives."""
    parts = [part.partition("=") for part in (options.label_values or "").split(",") if part.strip()]
    if not all(label.strip() and meaning.strip() for label, _, meaning in parts):
        raise UserError("--label-values takes a meaning for each label, as in 0=entailment,1=neutral,2=contradiction.")
    return {label_key(label): meaning.strip() for label, _, meaning in parts}


def label_key(value: Any) -> str:
    """1, 1.0 and "1" are one label, as are True and "TRUE"."""
    number = None if isinstance(value, bool) else as_number(value)
    return column_key(value) if number is None else f"{number:g}"


@lru_cache(maxsize=4096)
def polarity(field: str) -> bool | None:
    """Whether true is good in a field of this name. None if it is no verdict."""
    name = column_key(field).removeprefix("is ")
    return True if name in _APPROVING else False if name in _DISAPPROVING else None


class Judge:
    def __init__(self, options: ReadOptions) -> None:
        self._least, self._meanings = options.min_score, label_meanings(options)
        self._numbers: dict[str, set[float]] = {}  # by field, those seen so far

    def check(self, cells: dict[str, Any], fields: Iterable[str]) -> None:
        """Takes the verdicts out of the row, and raises LeftOut if one is against it."""
        for field in fields:
            if (good := self.is_good(field, cells.get(field))) is not None:
                del cells[field]
                if not good:
                    raise LeftOut(f"that {field!r} marks as not to be used")

    def check_within(self, field: str, value: Any) -> None:
        """The same for words and booleans in an object. Its numbers are too often counts or another tool's scores."""
        for key, each in value.items() if isinstance(value, dict) else ():
            is_word = isinstance(each, bool) or (isinstance(each, str) and as_number(each) is None)
            if is_word and polarity(key) is not None and self.is_good(key, each) is False:
                raise LeftOut(f"that {key!r} in {field!r} marks as not to be used")

    def is_good(self, field: str, value: Any) -> bool | None:
        """None for a value that is no verdict, such as the name of a topic."""
        approving = polarity(field) is not False
        if value is None or value == "" or isinstance(value, dict):
            return None
        if isinstance(value, list):  # one for each step of an answer
            verdicts = [self.is_good(field, each) for each in value]
            return False if False in verdicts else True if True in verdicts else None
        if isinstance(value, str) and len(value) > 40:
            return None
        key = label_key(value)
        key = label_key(self._meanings.get(key, key))
        if key in _YES or key in _NO:
            return (key in _YES) == approving
        if key in _GOOD or key in _BAD:
            return key in _GOOD
        if (number := as_number(key)) is None:
            return None
        if self._least is not None and approving:
            return number >= self._least
        seen = self._numbers.setdefault(field, set())
        seen.add(number)
        if len(seen) > 1 and not seen <= {-1, 0, 1}:
            keep = "Keep only the good ones with --min-score N, or use" if approving else "Use"
            raise UserError(
                f"{field!r} has values such as {min(seen):g} and {max(seen):g}, which may rate the answers. "
                f"{keep} them all with --ignore-column {field!r}."
            )
        return (number > 0) == approving
