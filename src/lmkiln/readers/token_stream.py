"""Tokenizing a corpus quickly: each distinct word of a block goes through the tokenizer once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain

import numpy as np

from lmkiln.core.tokenizer import Tokenizer
from lmkiln.readers.documents import END

SEPARATOR = -1  # stands for END among tokens
BLOCK_BYTES = 8 << 20  # tokenized at a time, which bounds the memory
_PROBE = "It's  a\u00a0 test: 12 345,\n\n b\t c (x) .\n \n é 你好 。 \u0301e ' s  \n"

# Bytes that can end a white-space character, so that a cut after them might split a run of spaces.
_MAY_END_SPACE = np.zeros(256, bool)
_MAY_END_SPACE[[*range(33), *range(0x80, 0x8B), 0x9F, 0xA0, 0xA8, 0xA9, 0xAF]] = True


def _word_starts(data: np.ndarray) -> np.ndarray:
    """Places where byte-level tokenizers always cut, and around each END."""
    ends = data == END[0]
    cuts = ends[1:] | ends[:-1] | ((data[1:] == ord(" ")) & ~_MAY_END_SPACE[data[:-1]])
    return np.flatnonzero(cuts) + 1


def _encode_pieces(tokenizer: Tokenizer, data: bytes, starts: np.ndarray) -> np.ndarray:
    import pyarrow as pa

    offsets = np.concatenate([[0], starts, [len(data)]]).astype(np.int64)
    pieces = pa.Array.from_buffers(
        pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    )
    distinct = pieces.dictionary_encode()
    words = distinct.dictionary.to_pylist()
    encoded: list[list[int]] = []
    for start in range(0, len(words), 20_000):
        encoded += tokenizer.encode_all(
            ["" if word == END else word.decode() for word in words[start : start + 20_000]]
        )
    if END in words:
        encoded[words.index(END)] = [SEPARATOR]
    bounds = np.cumsum([0, *map(len, encoded)])
    flat = np.fromiter(chain.from_iterable(encoded), np.int32, bounds[-1])
    # Through buffers: pyarrow's conversions from and to NumPy import pandas, if it is there.
    values = pa.Array.from_buffers(pa.int32(), len(flat), [None, pa.py_buffer(flat)])
    lists = pa.Array.from_buffers(
        pa.large_list(pa.int32()), len(words), [None, pa.py_buffer(bounds)], children=[values]
    )
    tokens = lists.take(distinct.indices).flatten()
    return np.frombuffer(tokens.buffers()[1], np.int32, len(tokens), 4 * tokens.offset).copy()


@cache
def _cuts_at_words(tokenizer: Tokenizer) -> bool:
    """Whether encoding word by word gives this tokenizer's ids for the whole."""
    splitter = tokenizer.backend.pre_tokenizer
    if not tokenizer.byte_level or splitter is None or len(splitter.pre_tokenize_str("of the")) != 2:
        return False
    probe = _PROBE.encode()
    return bool(
        _encode_pieces(tokenizer, probe, _word_starts(np.frombuffer(probe, np.uint8))).tolist()
        == tokenizer.encode(_PROBE)
    )


def encode_stream(tokenizer: Tokenizer, pieces: Iterable[bytes]) -> Iterator[np.ndarray]:
    """Int32 ids for a stream of UTF-8, the same as for each document alone, with SEPARATOR for each END."""
    by_words, waiting, size, limit = _cuts_at_words(tokenizer), [], 0, BLOCK_BYTES
    for piece in chain(pieces, [None]):
        if piece is not None:
            waiting.append(piece)
            size += len(piece)
            if size < limit:
                continue
        block = b"".join(waiting)
        data = np.frombuffer(block, np.uint8)
        ends = data == END[0]
        starts = _word_starts(data) if by_words else np.flatnonzero(ends[1:] | ends[:-1]) + 1
        if piece is not None and not len(starts) and size > 2 * BLOCK_BYTES:
            # Nowhere safe to cut. One token may come out differently, where the whole would take gigabytes.
            starts = np.flatnonzero(data[-8:] & 0xC0 != 0x80)[-1:] + len(data) - 8
        cut = len(block) if piece is None else int(starts[-1]) if len(starts) else 0
        if cut:
            yield _encode_pieces(tokenizer, block[:cut], starts[starts < cut])
        waiting, size = [block[cut:]], len(block) - cut
        limit = size + BLOCK_BYTES


@dataclass(frozen=True)
class ScoredText:
    """Tokens to measure a model on. The first is only read; special tokens between documents are not `counted`."""

    tokens: np.ndarray
    counted: np.ndarray
    size: int  # of the text, in UTF-8 bytes

    @classmethod
    def of(cls, tokenizer: Tokenizer, pieces: Iterable[bytes]) -> "ScoredText":
        sizes = []

        def measured() -> Iterator[bytes]:
            for piece in pieces:
                sizes.append(len(piece) - piece.count(END))
                yield piece

        tokens = np.concatenate([np.int32([SEPARATOR]), *encode_stream(tokenizer, measured())])  # type: ignore[arg-type]
        tokens = tokens[:-1] if tokens[-1] == SEPARATOR else tokens
        counted = tokens != SEPARATOR
        return cls(np.where(counted, tokens, tokenizer.start), counted, sum(sizes))
