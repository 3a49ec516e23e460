"""Tokenizing a corpus quickly: each distinct word of a block goes through the tokenizer once."""

import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, pairwise

import numpy as np

from lmkiln.core.tokenizer import Tokenizer
from lmkiln.readers.records import END

SEPARATOR = -1  # stands for END among tokens
BLOCK_BYTES = 8 << 20  # tokenized at a time, which bounds the memory
_LONGEST_WORD = 1 << 18  # bytes. The tokenizer takes over 100 times a word's size, so a longer one is cut regardless
_BATCH_BYTES = 1 << 19  # of words that go through the tokenizer together
_PROBE = (
    "It's  a\u00a0 test: 12 345,\n\n b\t c (x) .\n \n é 你好 。 \u0301e ' s  \n"
    'f(a,1);{"k":2.5,"s_t":"u"}.\nz\n好。\n/x a-b I\'m\n'
)


def _byte_table(values: Iterable[int]) -> np.ndarray:
    return np.isin(np.arange(256), list(values))


# Bytes that can end a white-space character, so that a cut after them might split a run of spaces.
_MAY_END_SPACE = _byte_table([*range(33), *range(0x80, 0x8B), 0x9F, 0xA0, 0xA8, 0xA9, 0xAF])
_ALPHANUMERIC = _byte_table((string.ascii_letters + string.digits).encode())
_BRACKET_OR_QUOTE = _byte_table(b'(){}[]";=')  # what code and JSON have in place of spaces; prose has few
_STARTS_IDEOGRAPH = _byte_table(range(0xE4, 0xEA))


def _word_starts(data: np.ndarray, dense: bool = False) -> np.ndarray:
    """Places where byte-level tokenizers always cut, and around each END."""
    ends, before, after = data == END[0], data[:-1], data[1:]
    cuts = ends[1:] | ends[:-1] | ((after == ord(" ")) & ~_MAY_END_SPACE[before])
    if dense or np.count_nonzero(cuts) < len(data) / 20:  # too few spaces for prose
        cuts |= _ALPHANUMERIC[before] & _BRACKET_OR_QUOTE[after]
        cuts[1:] |= (before[1:] == ord("\n")) & ~_MAY_END_SPACE[before[:-1]] & _STARTS_IDEOGRAPH[after[1:]]
    starts = np.flatnonzero(cuts) + 1
    bounds = np.concatenate([[0], starts, [len(data)]])
    overlong = np.flatnonzero(np.diff(bounds) > _LONGEST_WORD)
    if not len(overlong):
        return starts
    forced = np.concatenate(
        [np.arange(bounds[at] + _LONGEST_WORD, bounds[at + 1] - 4, _LONGEST_WORD) for at in overlong]
    )
    for _ in range(3):  # back to the start of a character
        forced -= data[forced] & 0xC0 == 0x80
    return np.union1d(starts, forced)


def _encode_pieces(tokenizer: Tokenizer, data: bytes, starts: np.ndarray) -> np.ndarray:
    import pyarrow as pa

    offsets = np.concatenate([[0], starts, [len(data)]]).astype(np.int64)
    pieces = pa.Array.from_buffers(
        pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    )
    distinct = pieces.dictionary_encode()
    words = distinct.dictionary.to_pylist()
    encoded: list[list[int]] = []
    batches = np.cumsum([len(word) + 16 for word in words]) // _BATCH_BYTES
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(batches)) + 1).tolist(), len(words)]):
        encoded += tokenizer.encode_all(["" if word == END else word.decode() for word in words[start:end]])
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
    starts = _word_starts(np.frombuffer(probe, np.uint8), dense=True)
    return bool(_encode_pieces(tokenizer, probe, starts).tolist() == tokenizer.encode(_PROBE))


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
