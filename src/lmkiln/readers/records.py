"""What users' files are read as. The fourth kind, `Conversation`, is in `core/chat.py`."""

from collections.abc import Sequence
from typing import NamedTuple

END = b"\xff"  # follows each document in a stream of text; UTF-8 never holds this byte
MOST_RECORDS = 2_000_000  # that are held in memory; text to train on is a stream, and has no limit


class Passage(NamedTuple):
    """A row or line, or a few paragraphs of a document."""

    text: str
    source: str  # the file, with the row, line, heading or page
    heading: str = ""


class Answered(NamedTuple):
    """A question with its answer, or a text with its label."""

    question: str
    answer: str
    source: str
    is_label: bool = False


class Pair(NamedTuple):
    first: str
    second: str
    score: float | None = None  # higher is more alike; None if every pair is alike
    negatives: Sequence[str] = ()  # texts that the first is not like
