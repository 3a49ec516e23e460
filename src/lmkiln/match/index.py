"""What is slow to make for a search is cached, and an edit embeds only the texts that it touched."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from lmkiln.match.embedders import Embedder
from lmkiln.match.lexical import InvertedIndex, Splitter
from lmkiln.system import storage
from lmkiln.system.progress import progress_bar

_BLOCK, _EMBEDDED = 8192, 512  # vectors that are copied, and texts that are embedded, at a time


@cache
def _code() -> str:
    return storage.digest(storage.source_code("match"))


def text_hashes(texts: Sequence[str]) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(text.encode(errors="replace")) for text in texts], np.uint64)


def _save(path: Path, arrays: Sequence[np.ndarray]) -> None:
    # A read-only cache may hold an earlier version under this name.
    with suppress(storage.WriteFailed), storage.caching(path) as partial, partial.open("wb") as file:
        for array in arrays:
            np.save(file, array)


def cached_arrays(name: object, count: int, make: Callable[[], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
    """`name` must change with whatever `make` reads, apart from this package's code."""
    path = storage.cache_path("matching", f"{storage.digest(name, _code())}.arrays")
    if not storage.is_cached(path):
        _save(path, arrays := make())
        return arrays
    with path.open("rb") as file:
        return [np.load(file) for _ in range(count)]


def inverted_index(keys: Sequence[str], split: Splitter, bm25: bool = False) -> InvertedIndex:
    name = (xxhash.xxh3_128_hexdigest(text_hashes(keys).tobytes()), split.__name__, bm25)
    return InvertedIndex(
        *cached_arrays(name, len(InvertedIndex._fields), lambda: InvertedIndex.build(keys, split, bm25))
    )


def stored_vectors(embedder: Embedder, texts: Sequence[str], owner: object) -> np.ndarray:
    """Unit vectors. Those that an earlier version of this `owner` had are taken from the cache."""
    path = storage.cache_path("matching", f"{storage.digest(owner, embedder.identity)}.vectors")
    keys, width = text_hashes(texts), embedder.model.dimensions
    vectors, missing = np.empty((len(texts), width), np.float32), np.ones(len(texts), bool)
    if embedder.identity and storage.is_cached(path):
        with path.open("rb") as file:
            known = np.load(file)
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            if np.array_equal(keys, known):
                file.readinto(vectors.data)
                return vectors
            for start in range(0, len(known), _BLOCK):
                some = known[start : start + _BLOCK]
                block, order = np.fromfile(file, np.float32, len(some) * width).reshape(-1, width), np.argsort(some)
                places = order[np.searchsorted(some, keys, sorter=order).clip(max=len(some) - 1)]
                found = np.flatnonzero(some[places] == keys)
                vectors[found], missing[found] = block[places[found]], False
    rows = np.flatnonzero(missing)
    _, firsts, copies = np.unique(keys[rows], return_index=True, return_inverse=True)
    with progress_bar("Indexing") as show:
        for start in range(0, len(firsts), _EMBEDDED):
            some = rows[firsts[start : start + _EMBEDDED]]
            vectors[some] = embedder.stored([texts[row] for row in some.tolist()])
            show((start + len(some)) / len(firsts), f"{start + len(some):,} texts")
    repeats = np.flatnonzero(firsts[copies] != np.arange(len(rows)))
    vectors[rows[repeats]] = vectors[rows[firsts[copies[repeats]]]]
    if embedder.identity:
        _save(path, [keys, vectors])
    return vectors
