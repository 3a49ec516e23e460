"""A user's text as passages on disk, cached by the content of its files.

Where a passage ends depends only on the bytes just before, so a text that occurs twice is cut the same way
twice. Passages are held out by their hash, which puts all copies on one side of the split.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from lmkiln.errors import UserError
from lmkiln.readers.layouts.texts import stream_documents
from lmkiln.readers.records import END
from lmkiln.readers.sources import Source
from lmkiln.system import storage
from lmkiln.system.progress import remark, remarks

Progress = Callable[[int], None]  # is told of each further count of bytes

_PASSAGE_BYTES = 700  # on average, where lines allow: about a paragraph, the unit that is held out
_LONGEST_PASSAGE = 4096  # so that a text with no line breaks can still be split
_BLOCK_BYTES = 4 << 20  # read at a time, which bounds the memory
_VALIDATION_SHARE = 0.02  # on a small corpus, whatever is held out is missed in training
_VALIDATION_BYTES = (1500, 200_000)  # the least that gives a usable loss, and the most that is worth its time


def code_identity() -> list[bytes]:
    return storage.source_code("readers", "training/data", "core/tokenizer.py")


@dataclass(frozen=True)
class Corpus:
    """The file holds the text, then the passages' bounds and hashes, then their number and a flag."""

    path: Path
    bounds: np.ndarray  # (passages + 1,)
    hashes: np.ndarray
    complete: bool  # False if reading stopped early

    @classmethod
    def open(cls, path: Path) -> "Corpus":
        end = storage.cached_size(path) - 16
        count, complete = map(int, np.fromfile(path, np.int64, 2, offset=end))
        index = np.fromfile(path, np.int64, 2 * count + 1, offset=end - 8 * (2 * count + 1))
        return cls(path, index[: count + 1], index[count + 1 :].view(np.uint64), bool(complete))

    @property
    def size(self) -> int:
        return int(self.bounds[-1])

    def read(self, chosen: np.ndarray) -> Iterator[bytes]:
        """The passages where `chosen` is true, in order, in pieces of any size."""
        edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2)
        with self.path.open("rb") as file:
            for start, end in self.bounds[edges].tolist():
                file.seek(start)
                for at in range(start, end, _BLOCK_BYTES):
                    yield file.read(min(_BLOCK_BYTES, end - at))

    def held_out(self) -> np.ndarray:
        """Which passages are for validation. None are if that would take a fifth of the text."""
        sizes = np.diff(self.bounds)
        wanted = np.clip(_VALIDATION_SHARE * self.size, *_VALIDATION_BYTES)
        distinct, inverse = np.unique(self.hashes, return_inverse=True)
        totals = np.bincount(inverse, sizes, len(distinct))
        totals[totals > max(wanted, 0.1 * self.size)] = 0  # a passage that is much of the corpus stays in
        chosen = (np.cumsum(totals) - totals < wanted) & (totals > 0)
        return np.asarray(chosen[inverse] & (totals[chosen].sum() <= self.size / 5))

    def spread(self, among: np.ndarray, share: float, run: int = 64) -> np.ndarray:
        """About this share of the passages in `among`, in runs that are spread evenly over the corpus."""
        number = np.arange(len(among)) // run
        return np.asarray(among & (np.ceil((number + 1) * share) > np.ceil(number * share)))


def read_corpus(
    source: Source,
    identity: str,
    progress: Progress = lambda count: None,
    deadline: float = float("inf"),
    limit: int | None = None,
) -> Corpus:
    """Reading stops at `deadline` (by `time.monotonic`), or at the size where an earlier read stopped."""
    name = storage.digest(identity, code_identity())
    path = storage.cache_path("data", f"{name}-{limit}.text")
    said = storage.cache_path("data", f"{storage.digest(name, source.files)}.remarks")
    if storage.is_cached(path) and storage.is_cached(said):
        for each in json.loads(storage.read_cached(said)):
            remark(*each)
    else:
        partial = storage.cache_path("data", f"{name}-{time.monotonic_ns()}.text")

        def enough(size: int) -> bool:
            return time.monotonic() > deadline if limit is None else size >= limit

        with storage.caching(partial) as writing, writing.open("wb") as file, remarks() as heard:
            size, complete = _write_corpus(file, stream_documents(source), enough, progress)
        path = partial.with_name(f"{name}-{limit if complete else size}.text")
        storage.move(partial, path)
        storage.write_cached(partial.with_name(said.name), json.dumps(heard).encode())
    corpus = Corpus.open(path)
    if corpus.size < 3:
        names = ", ".join(map(str, source.paths[:3]))
        raise UserError(f"There is no text to learn from in {names}. It takes 2 bytes, and 100 KB to be of use.")
    return corpus


def _write_corpus(
    file: IO[bytes], pieces: Iterable[bytes], enough: Callable[[int], bool], progress: Progress
) -> tuple[int, bool]:
    bounds, hashes, size, complete = [np.zeros(1, np.int64)], [], 0, True
    for block, ends, last in _passage_blocks(pieces):
        passages = map(block.__getitem__, map(slice, [0, *ends[:-1].tolist()], ends.tolist()))
        keys = (xxhash.xxh3_64_intdigest(passage.strip(b" \t\n" + END).lower()) for passage in passages)
        hashes.append(np.fromiter(keys, np.uint64, len(ends)))
        bounds.append(ends + size)
        size += file.write(block)
        progress(len(block))
        if not last and enough(size):
            complete = False
            break
    for part in (*bounds, *hashes, np.array([sum(map(len, hashes)), complete], np.int64)):
        file.write(part.tobytes())
    return size, complete


def _passage_blocks(pieces: Iterable[bytes]) -> Iterator[tuple[bytes, np.ndarray, bool]]:
    """Blocks of whole passages, with the passages' ends, and whether the block is the last."""
    waiting = bytearray()
    for piece in pieces:
        waiting += piece
        while len(waiting) > _BLOCK_BYTES:
            ends = _passage_ends(np.frombuffer(waiting[:_BLOCK_BYTES], np.uint8))[:-1]
            yield bytes(waiting[: ends[-1]]), ends, False
            del waiting[: ends[-1]]
    if waiting:
        yield bytes(waiting), _passage_ends(np.frombuffer(waiting, np.uint8)), True


def _passage_ends(data: np.ndarray) -> np.ndarray:
    """After each document, and after some lines: the longer a line, the likelier."""
    newline = data == ord("\n")
    lines = np.flatnonzero(newline[:-1] & ~newline[1:] & (data[1:] != END[0])) + 1
    documents = np.flatnonzero(data == END[0]) + 1
    starts = np.sort(np.concatenate([[0], lines, documents]))
    lengths = lines - starts[np.searchsorted(starts, lines) - 1]
    mixed = np.zeros(len(lines), np.uint32)
    for back in range(1, 13):
        mixed = (mixed + data[lines - np.minimum(back, lengths)]) * np.uint32(0x9E3779B1)
    ends = np.union1d(np.append(documents, len(data)), lines[mixed / 2**32 < lengths / _PASSAGE_BYTES])
    # Text with very long lines is cut at fixed distances, moved back to the start of a character.
    gaps = np.diff(ends, prepend=0)
    forced = [
        np.arange(end - gap + _LONGEST_PASSAGE, end - 4, _LONGEST_PASSAGE)
        for end, gap in zip(ends[gaps > _LONGEST_PASSAGE], gaps[gaps > _LONGEST_PASSAGE], strict=True)
    ]
    cuts = np.concatenate([ends[:0], *forced])
    for _ in range(3):
        cuts -= data[cuts] & 0xC0 == 0x80
    return np.union1d(ends, cuts)
