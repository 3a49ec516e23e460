"""Bark's three stages: text to semantic tokens, those to two codebooks, and those to all eight."""

from collections.abc import Callable, Sequence
from math import floor
from typing import NamedTuple

import numpy as np

from lmkiln.core.cache import KVCache
from lmkiln.core.executor import Chunk, Executor
from lmkiln.engine.prefix_cache import shared_length
from lmkiln.engine.sampler import log_normalisers

# All of these are Bark's own, as its generation config gives them.
SEMANTIC_SIZE, CODEBOOK_SIZE, CODEBOOKS = 10_000, 1024, 8
TEXT_TOKENS, SEMANTIC_STEPS = 256, 768
_TEXT_OFFSET, _TEXT_PAD, _SEMANTIC_START = 10_048, 129_595, 129_599
_END_PROBABILITY = 0.2
_COARSE_PAD, _COARSE_START = 12_048, 12_050
_COARSE_HISTORY, _COARSE_STRIDE = 630, 60
_COARSE_PER_SEMANTIC = 75 / 49.9 * 2  # frames a second, over tokens a second, times codebooks
_SEMANTIC_HISTORY = floor(_COARSE_HISTORY / _COARSE_PER_SEMANTIC)
_FINE_WINDOW, _FINE_HOP = 1024, 512

# The least that each stage's model must have.
NEEDS = {
    "semantic": {"vocab_size": _SEMANTIC_START + 1, "output_vocab_size": SEMANTIC_SIZE + 1, "context": 1024},
    "coarse": {"vocab_size": _COARSE_START + 1, "output_vocab_size": _COARSE_PAD, "context": 1024},
    "fine": {"vocab_size": CODEBOOKS * (CODEBOOK_SIZE + 1), "context": _FINE_WINDOW},
}

Draw = Callable[[np.ndarray], int]  # chooses an index from logits
Report = Callable[[float], None]  # is told the share of a stage that is done


class Voice(NamedTuple):
    semantic: np.ndarray  # (tokens,)
    coarse: np.ndarray  # (2, frames)
    fine: np.ndarray  # (8, frames)


SILENT = Voice(np.zeros(0, np.int64), np.zeros((2, 0), np.int64), np.zeros((CODEBOOKS, 0), np.int64))


def _next_logits(executor: Executor, cache: KVCache, inputs: Sequence[int] | np.ndarray) -> np.ndarray:
    for start in range(0, len(inputs), executor.max_rows):
        last = start + executor.max_rows >= len(inputs)
        logits = executor.run([Chunk(inputs[start : start + executor.max_rows], cache, int(last))])
    return np.asarray(logits[0])


def _padded(tokens: Sequence[int], pad: int) -> list[int]:
    return [*tokens[:TEXT_TOKENS], *[pad] * (TEXT_TOKENS - len(tokens))]


def semantic(
    executor: Executor,
    text: Sequence[int],
    voice: Voice,
    draw: Draw,
    temperature: float,
    report: Report,
    steps: int = SEMANTIC_STEPS,
) -> np.ndarray:
    """The prompt is the text and the voice's last tokens, summed place by place."""
    words = executor.embeddings(_padded([token + _TEXT_OFFSET for token in text], _TEXT_PAD))
    history = executor.embeddings(_padded(voice.semantic[-TEXT_TOKENS:].tolist(), SEMANTIC_SIZE))
    inputs: Sequence[int] | np.ndarray = np.concatenate([words + history, executor.embeddings([_SEMANTIC_START])])
    cache, tokens = executor.new_cache(TEXT_TOKENS + steps), list[int]()
    while len(tokens) < steps:
        logits = _next_logits(executor, cache, inputs)[: SEMANTIC_SIZE + 1]  # the last one is the end
        token = draw(logits)
        tempered = logits / (temperature or 1)
        if token == SEMANTIC_SIZE or tempered[-1] - log_normalisers(tempered[None])[0] >= np.log(_END_PROBABILITY):
            break
        tokens.append(token)
        inputs = [token]
        report(len(tokens) / steps)
    return np.array(tokens, np.int64)


def coarse(executor: Executor, meaning: np.ndarray, voice: Voice, draw: Draw, report: Report) -> np.ndarray:
    """(2, frames). The two codebooks take turns, and the window is built anew every few tokens."""
    offsets = SEMANTIC_SIZE + CODEBOOK_SIZE * np.arange(2)
    heard = min(_SEMANTIC_HISTORY, len(voice.semantic) // 2 * 2, floor(voice.coarse.size / _COARSE_PER_SEMANTIC))
    source = [*voice.semantic[len(voice.semantic) - heard :].tolist(), *meaning.tolist()]
    # Suno leaves the voice's last frame out, to line the two up.
    tokens = (voice.coarse.T + offsets).ravel()[voice.coarse.size - round(heard * _COARSE_PER_SEMANTIC) : -2].tolist()
    given, wanted = len(tokens), 2 * floor(len(meaning) * _COARSE_PER_SEMANTIC / 2)
    cache, window = executor.new_cache(executor.spec.context), list[int]()
    for step in range(wanted):
        if step % _COARSE_STRIDE == 0:
            start = max(0, heard + round(step / _COARSE_PER_SEMANTIC) - _SEMANTIC_HISTORY)
            rebuilt = [*_padded(source[start:], _COARSE_PAD), _COARSE_START, *tokens[-_COARSE_HISTORY:]]
            cache.trim(min(shared_length(window, rebuilt), len(rebuilt) - 1))
            window = rebuilt
        first = int(offsets[step % 2])
        tokens.append(
            first + draw(_next_logits(executor, cache, window[cache.length :])[first : first + CODEBOOK_SIZE])
        )
        window.append(tokens[-1])
        report(step / wanted)
    return np.asarray((np.array(tokens[given:], np.int64).reshape(-1, 2) - offsets).T)


def fine(
    executor: Executor, heads: np.ndarray, rough: np.ndarray, voice: Voice, draw: Draw, report: Report
) -> np.ndarray:
    """(8, frames). Each pass sees a whole window, and fills one more codebook from the sum of those so far."""
    history, frames = voice.fine[:, -_FINE_HOP:], rough.shape[1]
    known = history.shape[1]
    codes = np.full((CODEBOOKS, max(_FINE_WINDOW, known + frames)), CODEBOOK_SIZE)
    codes[:, :known], codes[:2, known : known + frames] = history, rough
    length, table_rows = codes.shape[1], executor.spec.vocab_size // CODEBOOKS
    hops = range(0, length - _FINE_WINDOW + _FINE_HOP, _FINE_HOP)
    for hop in hops:
        start, fill = min(hop, length - _FINE_WINDOW), min(known + hop, length - _FINE_HOP)
        window = codes[:, start : start + _FINE_WINDOW]

        def embedded(book: int, window: np.ndarray = window) -> np.ndarray:
            return executor.embeddings((window[book] + book * table_rows).tolist())

        filled = embedded(0) + embedded(1)
        for book in range(2, CODEBOOKS):
            states = executor.run([Chunk(filled + embedded(book), None, start + _FINE_WINDOW - fill)], hidden=True)
            window[book, fill - start :] = list(map(draw, states @ heads[book - 1, :CODEBOOK_SIZE].T))
            filled += embedded(book)
            report((hop / _FINE_HOP + (book - 1) / (CODEBOOKS - 2)) / len(hops))
    return codes[:, known : known + frames]
