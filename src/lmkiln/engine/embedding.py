"""One vector for each text, the same whatever other texts are read with it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lmkiln.core.checkpoint import Pooling
from lmkiln.core.executor import Chunk
from lmkiln.core.tokenizer import LONGEST_PROMPT, Tokenizer
from lmkiln.engine.scheduler import Scheduler
from lmkiln.engine.scoring import prefill, runs_that_fit
from lmkiln.errors import UserError
from lmkiln.system.progress import progress_bar

Windows = list[list[int]]  # of one text: as a rule, one
_EMBEDDED_TOGETHER = (4096, 1 << 22)  # texts, and characters: as Python lists, their ids take much more room


class Embedded(NamedTuple):
    vectors: np.ndarray  # (texts, dimensions)
    tokens: int  # that the model read


class Splitter:
    """Texts as ids, in windows that fit the model. Each has the tokenizer's special tokens and the prompt."""

    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, context: int, prompt_name: str | None = None) -> None:
        self._tokenizer, self.pooling, self._prompt = tokenizer, pooling, pooling.prompt(prompt_name)
        self.limit = min(pooling.max_tokens or context, context)
        prompt = tokenizer.encode(self._prompt) if self._prompt else []
        self._opening, self._closing = tokenizer.frame[0] + prompt, tokenizer.frame[1]
        self.unpooled = len(self._opening) if prompt and not pooling.include_prompt else 0  # first tokens
        if len(self._opening) + len(self._closing) >= self.limit:
            raise UserError(f"This model's prompt leaves no room for a text in its {self.limit} tokens.")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text whole, however long."""
        if any(len(text) > LONGEST_PROMPT for text in texts):
            raise UserError(f"A text has over {LONGEST_PROMPT:,} characters, which is the limit.")
        encoded = self._tokenizer.encode_all([self._prompt + text for text in texts], framed=True)
        return [ids or [self._tokenizer.start] for ids in encoded]

    def cut(self, ids: list[int], limit: int) -> list[int]:
        """A text's start, with its closing tokens."""
        return ids if len(ids) <= limit else ids[: limit - len(self._closing)] + self._closing

    def split(self, ids: list[int]) -> Windows:
        """As few windows as will hold the text, of equal length."""
        if len(ids) <= self.limit:
            return [ids]
        # A prompt's last space may have merged with the text's first word, and ids may come with no frame.
        start = next((at for at, token in enumerate(self._opening) if ids[at] != token), len(self._opening))
        closing = self._closing if ids[len(ids) - len(self._closing) :] == self._closing else []
        body = ids[start : len(ids) - len(closing)]
        count = -(-len(body) // (self.limit - start - len(closing)))
        bounds = [len(body) * part // count for part in range(count + 1)]
        return [ids[:start] + body[first:end] + closing for first, end in pairwise(bounds)]


def unit(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12))


def embed_texts(
    scheduler: Scheduler,
    splitter: Splitter,
    texts: Sequence[Any],
    checked_ids: Callable[[Any], list[int]],
    dimensions: int,
    normalize: bool | None,
    truncate: bool,
    stages: Callable[[np.ndarray], np.ndarray],
) -> Embedded:
    """Each text is a string, or ids that `checked_ids` takes. Its pooled states pass through `stages`."""
    vectors, row, tokens = np.empty((len(texts), dimensions), np.float32), 0, 0
    sizes = [(1, len(text) if isinstance(text, str) else 0) for text in texts]
    with progress_bar("Embedding") as show:
        for start, end in runs_that_fit(sizes, _EMBEDDED_TOGETHER):
            some = texts[start:end]
            strings = iter(splitter.encode([text for text in some if isinstance(text, str)]))
            ids = [next(strings) if isinstance(text, str) else checked_ids(text) for text in some]
            windows = [splitter.split(splitter.cut(each, splitter.limit) if truncate else each) for each in ids]
            tokens += sum(len(window) for each in windows for window in each)
            for pooled in map(stages, _embed(scheduler, windows, splitter.pooling.mode, splitter.unpooled)):
                # sentence-transformers shortens a vector after its own normalising, and before the caller's.
                if splitter.pooling.normalize and normalize is None:
                    pooled = unit(pooled)
                pooled = pooled[:, :dimensions]
                vectors[row : row + len(pooled)] = unit(pooled) if normalize else pooled
                row += len(pooled)
                show(row / len(texts), f"{row:,} texts")
    return Embedded(vectors, tokens)


def _embed(scheduler: Scheduler, texts: Sequence[Windows], mode: str, unpooled: int = 0) -> Iterator[np.ndarray]:
    """Vectors for the texts in order, some at a time. A text's windows are pooled in their turn."""
    counts = np.array(list(map(len, texts)))
    ends, done, waiting = np.cumsum(counts), 0, list[np.ndarray]()
    ready = 0  # windows so far
    for vectors in embed_windows(scheduler, [window for text in texts for window in text], mode, unpooled):
        waiting.append(vectors)
        ready += len(vectors)
        whole = int(np.searchsorted(ends, ready, side="right"))
        if whole > done:
            rows, used = np.concatenate(waiting), int(counts[done:whole].sum())
            waiting = [rows[used:]]
            if used == whole - done:
                yield rows[:used]
            else:
                yield _pooled(rows, counts[done:whole].tolist(), "max" if mode == "max" else "mean")
            done = whole


def embed_windows(
    scheduler: Scheduler, windows: Windows, mode: str, unpooled: int = 0, second: int = 0
) -> Iterator[np.ndarray]:
    """Nothing is padded. If they are pairs, their second texts all start at `second`."""
    for start, end in runs_that_fit([(len(window),) for window in windows], (scheduler.max_rows,)):
        some = windows[start:end]
        lengths = [1 if mode == "last" else max(1, len(window) - unpooled) for window in some]
        if len(some[0]) > scheduler.max_rows:
            states = np.concatenate(list(prefill(scheduler, some[0], len(some[0]) - lengths[0], hidden=True)))
            vectors = _pooled(states, lengths, mode)
        else:
            chunks = [Chunk(window, None, length, second=second) for window, length in zip(some, lengths, strict=True)]
            with scheduler.exclusive() as executor:
                vectors = _pooled(executor.run(chunks, hidden=True), lengths, mode)
        yield vectors


def _pooled(states: np.ndarray, lengths: Sequence[int], mode: str) -> np.ndarray:
    ends = np.cumsum(lengths)
    if mode in ("first", "last"):
        return np.asarray(states[ends - (lengths if mode == "first" else 1)])
    reduce = np.maximum.reduce if mode == "max" else np.add.reduce
    pooled = np.stack([reduce(states[end - length : end]) for end, length in zip(ends.tolist(), lengths, strict=True)])
    return pooled if mode == "max" else pooled / np.array(lengths, np.float32)[:, None]
