"""One version of the files: their questions and passages, searched together."""

from collections.abc import Sequence
from dataclasses import replace

from lmkiln.match.embedders import Embedder
from lmkiln.match.passage_search import Passages, PassageSearch
from lmkiln.match.results import Candidate
from lmkiln.match.sheet import Sheet
from lmkiln.match.sheet_search import SheetSearch
from lmkiln.readers.layouts.knowledge import Entry
from lmkiln.readers.records import Answered, Passage
from lmkiln.system.processes import ForkSafeLock

Searches = tuple[SheetSearch | None, PassageSearch | None]


class Knowledge:
    def __init__(self, entries: Sequence[Entry], owner: object) -> None:
        """`owner` is the same for each version of the files, which can then reuse the last one's vectors."""
        rows = [each for each in entries if isinstance(each, Answered)]
        texts = [each for each in entries if isinstance(each, Passage)]
        self.sheet, self.passages = Sheet(rows) if rows else None, Passages(texts) if texts else None
        self._owner, self._lock = owner, ForkSafeLock()
        self._searches: dict[Embedder | None, Searches] = {}

    def __len__(self) -> int:
        return len(self.sheet or ()) + len(self.passages or ())

    def searches(self, embedder: Embedder | None) -> Searches:
        if embedder not in self._searches:
            with self._lock:
                if embedder not in self._searches:
                    self._searches[embedder] = (
                        SheetSearch(self.sheet, embedder, self._owner) if self.sheet else None,
                        PassageSearch(self.passages, embedder, self._owner) if self.passages else None,
                    )
        return self._searches[embedder]

    def candidates(self, queries: Sequence[str], embedder: Embedder | None, top: int) -> list[list[Candidate]]:
        of_sheet, of_passages = self.searches(embedder)
        found = of_sheet.candidates(of_sheet.questions(queries), top) if of_sheet else [[] for _ in queries]
        if of_passages:
            both = zip(found, of_passages.candidates(queries, top), strict=True)
            found = [sorted(one + other, key=lambda each: -each.match.score) for one, other in both]
        return list(map(self._with_stored_first, queries, found))

    def _with_stored_first(self, query: str, candidates: list[Candidate]) -> list[Candidate]:
        rows = self.sheet.stored_rows(query) if self.sheet else []
        if not (self.sheet and rows):
            return candidates
        by_answer = {self.sheet.rows[row].answer: row for row in rows}
        stored = [
            Candidate(self.sheet.match(row, 1 / len(by_answer)), len(by_answer) > 1) for row in by_answer.values()
        ]
        others = (each.match for each in candidates if each.match.answer not in by_answer)
        return stored + [Candidate(replace(match, score=0.0)) for match in others]
