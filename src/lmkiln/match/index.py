"""A sheet's questions, ready to search. What is slow to make is cached, and an edit redoes only what it touched."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from lmkiln.match.lexical import LexicalIndex
from lmkiln.model import Model
from lmkiln.system import storage


def _load(path: Path, count: int) -> list[np.ndarray] | None:
    if not storage.is_cached(path):
        return None
    with path.open("rb") as file:
        return [np.load(file) for _ in range(count)]


def _save(path: Path, arrays: Sequence[np.ndarray]) -> None:
    # A read-only cache may hold an earlier version under this name.
    with suppress(storage.WriteFailed), storage.caching(path) as partial, partial.open("wb") as file:
        for array in arrays:
            np.save(file, array)


def lexical_index(folded_questions: Sequence[str]) -> LexicalIndex:
    code = storage.source_code("match/lexical.py")
    path = storage.cache_path("matching", f"{storage.digest(folded_questions, code)}.lexical")
    if arrays := _load(path, len(LexicalIndex._fields)):
        return LexicalIndex(*arrays)
    index = LexicalIndex.build(folded_questions)
    _save(path, index)
    return index


def question_vectors(embedder: Model, questions: Sequence[str], sheet: object) -> np.ndarray:
    """Unit vectors. Those that an earlier version of this `sheet` had are taken from the cache."""
    identity, manifest = embedder.checkpoint.weights.identity, embedder.checkpoint.manifest
    if identity is None:
        return embedder.embed(questions, normalize=True, prompt_name="document")
    name = storage.digest(
        sheet,
        identity,
        manifest.model,
        manifest.pooling,
        embedder.runtime.precision,
        storage.source_code("cpu", "core", "formats", "jit", "engine/embedding.py"),
    )
    path = storage.cache_path("matching", f"{name}.vectors")
    keys = np.array([xxhash.xxh3_64_intdigest(question.encode()) for question in questions], np.uint64)
    known_keys, known = _load(path, 2) or (keys[:0], np.empty((0, embedder.dimensions), np.float32))
    if np.array_equal(keys, known_keys):
        return known
    rows = {key: row for row, key in enumerate(known_keys.tolist())}
    places = np.array([rows.get(key, -1) for key in keys.tolist()])
    vectors = np.empty((len(questions), embedder.dimensions), np.float32)
    vectors[places >= 0] = known[places[places >= 0]]
    vectors[places < 0] = embedder.embed(
        [questions[row] for row in np.flatnonzero(places < 0).tolist()], normalize=True, prompt_name="document"
    )
    _save(path, [keys, vectors])
    return vectors
