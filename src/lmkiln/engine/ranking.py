"""A cross-encoder's scores: it reads a query and a text together, and says how well they go with each other."""

from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from lmkiln.core.checkpoint import Manifest
from lmkiln.core.tokenizer import LONGEST_PROMPT, Tokenizer
from lmkiln.engine.embedding import embed_windows
from lmkiln.engine.scheduler import Scheduler
from lmkiln.engine.scoring import runs_that_fit
from lmkiln.errors import UserError
from lmkiln.system.progress import progress_bar

_RANKED_TOGETHER = (256, 1 << 20)  # texts, and characters
_MOST_OF_QUERY = 0.75  # of a window; more would cut a long text into very many


class Ranked(NamedTuple):
    scores: np.ndarray
    tokens: int  # that the model read


class PairFrame:
    """Puts two texts' ids together as the tokenizer would."""

    def __init__(self, tokenizer: Tokenizer, manifest: Manifest) -> None:
        self._tokenizer, pooling = tokenizer, manifest.pooling
        self._prompt = pooling.prompt(None)
        self.limit = min(pooling.max_tokens or manifest.model.context, manifest.model.context)
        pair = tokenizer.backend.encode(tokenizer.checked("a"), "a")
        first, second = (
            [at for at, owner in enumerate(pair.sequence_ids) if owner == number] or [0] for number in range(2)
        )
        self._opening, self._closing = pair.ids[: first[0]], pair.ids[second[-1] + 1 :]
        self._middle = pair.ids[first[-1] + 1 : second[0]]
        self.room = self.limit - len(self._opening + self._middle + self._closing)

    def encode(self, texts: Sequence[str], queries: bool = False) -> list[list[int]]:
        if any(len(self._tokenizer.checked(text)) > LONGEST_PROMPT for text in texts):
            raise UserError(f"A text has over {LONGEST_PROMPT:,} characters, which is the limit.")
        return self._tokenizer.encode_all([self._prompt + text for text in texts] if queries else texts)

    def joined(self, query: list[int], text: list[int]) -> tuple[list[int], int]:
        """With where the second text starts."""
        first = self._opening + query + self._middle
        return first + text + self._closing or [self._tokenizer.start], len(first)

    def cut(self, query: list[int], text: list[int], room: int) -> tuple[list[int], int]:
        """The longer of the two loses its end first, as in sentence-transformers."""
        kept = max(room - len(text), (room + (len(query) > len(text))) // 2)
        return self.joined(query[:kept], text[: room - min(kept, len(query))])

    def windows(self, query: list[int], text: list[int]) -> list[tuple[list[int], int]]:
        """The whole query, beside each of as few equal parts of the text as will fit."""
        if len(query) + len(text) <= self.room:
            return [self.joined(query, text)]
        if len(query) > (most := int(_MOST_OF_QUERY * self.room)):
            raise UserError(
                f"The query has {len(query):,} tokens, and this model takes {most:,}. Shorten it, or truncate."
            )
        count = -(-len(text) // (self.room - len(query)))
        bounds = [len(text) * part // count for part in range(count + 1)]
        return [self.joined(query, text[start:end]) for start, end in pairwise(bounds)]


def rank(
    scheduler: Scheduler,
    frame: PairFrame,
    mode: str,
    scorer: Callable[[np.ndarray], np.ndarray],
    pairs: Sequence[tuple[str, str]],
    truncate: bool,
) -> Ranked:
    """A text that is too long for one window scores as its best one does."""
    scores, tokens = np.empty(len(pairs), np.float32), 0
    with progress_bar("Ranking") as show:
        for start, end in runs_that_fit([(1, len(text)) for _, text in pairs], _RANKED_TOGETHER):
            distinct = list(dict.fromkeys(query for query, _ in pairs[start:end]))
            queries = dict(zip(distinct, frame.encode(distinct, queries=True), strict=True))
            texts = frame.encode([text for _, text in pairs[start:end]])
            split = [
                [frame.cut(queries[query], text, frame.room)] if truncate else frame.windows(queries[query], text)
                for (query, _), text in zip(pairs[start:end], texts, strict=True)
            ]
            pooled: list[np.ndarray] = []
            for second, alike in groupby((window for each in split for window in each), lambda window: window[1]):
                windows = [ids for ids, _ in alike]
                pooled += embed_windows(scheduler, windows, mode, second=second)
                tokens += sum(map(len, windows))
            firsts = np.cumsum([0, *map(len, split[:-1])])
            scores[start:end] = np.maximum.reduceat(scorer(np.concatenate(pooled))[:, 0], firsts)
            show(end / len(pairs), f"{end:,} texts")
    return Ranked(scores, tokens)
