"""A sheet of questions and answers, or some documents, that can be asked."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, overload

from lmkiln.core import encoders
from lmkiln.errors import UserError
from lmkiln.match.embedders import Embedder
from lmkiln.match.knowledge import Knowledge, Searches
from lmkiln.match.results import OFFERED, THRESHOLD, Candidate, Matches, decide
from lmkiln.match.watching import Watched
from lmkiln.match.wording import words
from lmkiln.model import Model
from lmkiln.readers.layouts.knowledge import read_knowledge
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.records import Passage
from lmkiln.readers.sources import Paths, Source, as_list
from lmkiln.system.processes import ForkSafeLock

log = logging.getLogger(__name__)

MOST_QUERY_CHARACTERS = 20_000
_LARGE = 2_000_000  # characters to embed, which take the larger encoders about a minute on two cores
_COMMON_WORDS = 6000  # short words past this rank in the English vocabulary are mostly those of other languages
_BATCH = 64  # questions whose cosines are held at a time

Loader = Callable[[str], Model]


def _letter_words(query: str) -> list[str]:
    return [word for word in words(query[:1000]) if word[0].isalpha()]


def _has_foreign_letters(text: str) -> bool:
    return encoders.has_foreign_letters(_letter_words(text))


def _best_score(candidates: Sequence[Candidate]) -> float:
    return candidates[0].match.score if candidates else -1.0


def _default_model(load: Loader, english: bool, large: bool) -> Model:
    """The smaller encoder also stands in on a machine that has it and cannot download the other."""
    best, fast = (
        (encoders.ENGLISH, encoders.FAST_ENGLISH) if english else (encoders.MULTILINGUAL, encoders.FAST_MULTILINGUAL)
    )
    if large:
        return load(fast)
    try:
        return load(best)
    except UserError as error:
        model = load(encoders.FAST_MULTILINGUAL)
        log.warning(f"Matching with {model.name}, which is less accurate. {error}")
        return model


class Faq:
    """Made by `lmkiln.load_faq`. It follows edits to its files, and several threads may use it."""

    def __init__(
        self, data: Paths, embedder: Model | Loader | None, reading: ReadOptions, threshold: float | None
    ) -> None:
        """`embedder` is a model, or a way to load the ones that suit the files' language."""
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"threshold is a probability, from 0 to 1, not {threshold}.")
        self.threshold, self.reading = THRESHOLD if threshold is None else threshold, reading
        self.name = Path(as_list(data)[0]).expanduser().resolve().name.partition(".")[0].strip("*") or "faq"
        self._load = None if isinstance(embedder, Model) else embedder
        self._main = Embedder(embedder) if isinstance(embedder, Model) else None
        self._knows_only_english, self._lock = False, ForkSafeLock()
        self._files = Watched(data, self._read)

    def _read(self, paths: list[Path]) -> Knowledge:
        entries = read_knowledge(Source.find(paths, self.reading))
        if self._load and self._main is None:
            self._knows_only_english = encoders.is_english([each[0] for each in entries])
            size = sum(
                len(each.text) if isinstance(each, Passage) else 2 * len(each.question + each.answer[:600])
                for each in entries
            )
            self._main = Embedder(_default_model(self._load, self._knows_only_english, large=size > _LARGE))
        knowledge = Knowledge(entries, ([str(path.resolve()) for path in paths], self.reading))
        knowledge.searches(self._main)
        return knowledge

    @property
    def embedder(self) -> Model | None:
        return self._main.model if self._main else None

    @cached_property
    def _multilingual(self) -> Embedder | None:
        """For questions in other languages than an English sheet's. It is loaded when the first comes."""
        assert self._load is not None
        try:
            return Embedder(self._load(encoders.FAST_MULTILINGUAL))
        except UserError as error:
            log.warning(f"Questions in other languages are matched by spelling alone. {error}")
            return None

    @property
    def other_languages_embedder(self) -> Model | None:
        """That of `_multilingual`, if it has been loaded."""
        loaded: Embedder | None = vars(self).get("_multilingual")
        return loaded.model if loaded else None

    def _might_be_foreign(self, query: str) -> bool:
        """Misspelt English looks like this too, so the English encoder has the first try."""
        assert self._main is not None
        asked = _letter_words(query)
        # The English encoder's vocabulary has whole words in the order of how common they are.
        places = map(self._main.model.tokenizer.backend.token_to_id, asked)
        unknown = sum(
            place is None or (place > _COMMON_WORDS and len(word) < 5)
            for word, place in zip(asked, places, strict=True)
        )
        return unknown > sum(word in encoders.ENGLISH_WORDS for word in asked) and unknown >= 0.4 * len(asked)

    def prepare_other_languages(self) -> None:
        """Do now what the first question in another language would wait for."""
        if self._knows_only_english:
            self.knowledge.searches(self._embedder_for(foreign=True))

    def _embedder_for(self, foreign: bool) -> Embedder | None:
        if not foreign:
            return self._main
        with self._lock:
            return self._multilingual

    @property
    def knowledge(self) -> Knowledge:
        return self._files.current()

    def searches(self) -> Searches:
        """Of the sheet and of the passages, with the main embedder."""
        return self.knowledge.searches(self._main)

    @property
    def problem(self) -> str | None:
        """Why the files as they are now cannot be used, if so. Their last good version then still answers."""
        self._files.current()
        return self._files.problem

    @property
    def last_size(self) -> int:
        """`len`, as it was when the files were last read."""
        return len(self._files.last)

    def __len__(self) -> int:
        """The stored questions and passages."""
        return len(self.knowledge)

    @overload
    def match(self, query: str, top: int = 3) -> Matches: ...  # type: ignore[overload-overlap]

    @overload
    def match(self, query: Sequence[str], top: int = 3) -> list[Matches]: ...

    def match(self, query: str | Sequence[str], top: int = 3) -> Matches | list[Matches]:
        """The outcome and the `top` likeliest answers, for a question or for each of a list."""
        queries = [query] if isinstance(query, str) else list(query)
        found = self.candidates(queries, top)
        results = [
            decide(each, candidates, top, self.threshold) for each, candidates in zip(queries, found, strict=True)
        ]
        return results[0] if isinstance(query, str) else results

    def candidates(self, queries: Sequence[str], top: int) -> list[list[Candidate]]:
        if top < 1:
            raise UserError(f"top must be 1 or more, not {top}.")
        if any(not isinstance(each, str) or len(each) > MOST_QUERY_CHARACTERS for each in queries):
            raise UserError(f"A question must be text of at most {MOST_QUERY_CHARACTERS:,} characters.")
        knowledge, found = self.knowledge, [list[Candidate]() for _ in queries]

        def ask(numbers: list[int], foreign: bool) -> None:
            for some in (numbers[start : start + _BATCH] for start in range(0, len(numbers), _BATCH)):
                answers = knowledge.candidates(
                    [queries[number] for number in some], self._embedder_for(foreign), max(top, OFFERED)
                )
                for number, candidates in zip(some, answers, strict=True):
                    found[number] = max(found[number], candidates, key=_best_score)

        numbers = [number for number, each in enumerate(queries) if words(each)]
        if not self._knows_only_english:
            ask(numbers, foreign=False)
            return found
        foreign = {number for number in numbers if _has_foreign_letters(queries[number])}
        ask([number for number in numbers if number not in foreign], foreign=False)
        again = []
        for number in numbers:
            query, nearest = queries[number], found[number][0].match.question if found[number] else ""
            if _has_foreign_letters(nearest) or (self._might_be_foreign(nearest) and self._might_be_foreign(query)):
                # To the English encoder, all texts in another language are alike, so its score means nothing here.
                found[number] = []
                again.append(number)
            elif _best_score(found[number]) < self.threshold and (number in foreign or self._might_be_foreign(query)):
                again.append(number)
        ask(again, foreign=True)
        return found

    def accuracy(self, data: Paths | None = None, out: str | Path | None = None) -> dict[str, Any]:
        """Precision, recall and more, for a sheet of other questions with their right answers, or with none.

        Without `data`, the sheet's wordings are tested against each other. `out` is a CSV file for every row's result.
        """
        from lmkiln.match.evaluation import evaluate

        return evaluate(self, data, out)
