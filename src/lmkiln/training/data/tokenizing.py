"""A corpus as memory-mapped token ids, with text held out for validation."""

import re
from collections.abc import Iterator

import numpy as np

from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError
from lmkiln.readers.records import END
from lmkiln.readers.token_stream import SEPARATOR, encode_stream
from lmkiln.system import storage
from lmkiln.training.data.corpus import Corpus, Progress, code_identity

_SAMPLE_BYTES_PER_ID = 400  # the rarest merges then still occur several times
_TELLING_LINE_BYTES = 40  # shorter lines repeat by chance


def count_letters(corpus: Corpus) -> int:
    """How many characters beyond ASCII are common enough to deserve an id of their own."""
    sample = b"".join(corpus.read(corpus.spread(corpus.hashes >= 0, min(1.0, 1e6 / corpus.size), run=8)))
    codes = np.frombuffer(sample.decode(errors="ignore").encode("utf-32-le"), np.uint32)
    return int((np.bincount(codes)[128:] >= 8).sum())


def train_tokenizer(corpus: Corpus, among: np.ndarray, size: int) -> Tokenizer:
    """From an even sample of the passages, large enough to count this many merges reliably."""
    path = storage.cache_path("data", f"{storage.digest(corpus.path.name, _digest(among), size)}.tokenizer")
    if not storage.is_cached(path):
        sample = corpus.spread(among, min(1.0, max(2e6, size * _SAMPLE_BYTES_PER_ID) / corpus.size), run=8)
        text = b"".join(corpus.read(sample)).replace(END, b"\n").decode()
        lines = re.findall(r"(?s).{1,1500}[^ ]{0,200}", text)  # many short texts keep all cores busy
        storage.write_cached(path, Tokenizer.train(lines, size).to_json().encode())
    return Tokenizer.from_json(storage.read_cached(path).decode())


def _digest(chosen: np.ndarray) -> str:
    return storage.digest(np.packbits(chosen).tobytes())


def training_tokens(
    corpus: Corpus, among: np.ndarray, tokenizer: Tokenizer, progress: Progress = lambda count: None
) -> np.ndarray:
    """The passages' ids one after another, with the end token after each document."""
    dtype = np.uint16 if tokenizer.size <= 1 << 16 else np.uint32
    name = storage.digest(
        corpus.path.name, _digest(among), tokenizer.to_json(), tokenizer.special_tokens, code_identity()
    )
    path = storage.cache_path("data", f"{name}.tokens")
    ends, start = tokenizer.special_tokens.ends, tokenizer.start
    between = list(dict.fromkeys([*ends[:1], start]))

    def reported() -> Iterator[bytes]:
        for piece in corpus.read(among):
            yield piece.replace(END, END * len(between))
            progress(len(piece))

    if not storage.is_cached(path):
        with storage.caching(path) as partial, partial.open("wb") as file:
            seen = 0
            for tokens in encode_stream(tokenizer, reported()):
                places = np.flatnonzero(tokens == SEPARATOR)
                tokens[places] = np.take(between, seen + np.arange(len(places)), mode="wrap")
                seen = (seen + len(places)) % len(between)
                file.write(tokens.astype(dtype).tobytes())
    count = storage.cached_size(path) // np.dtype(dtype).itemsize
    if count < 2:
        raise UserError("The text makes fewer than 2 tokens. It takes about 100 KB to learn anything of use.")
    return np.asarray(np.memmap(path, dtype, "r", shape=(count,)))


def unseen_text(corpus: Corpus, held_out: np.ndarray, trained_on: np.ndarray) -> list[bytes]:
    """The held-out passages once each, less any long line that training will also see."""
    firsts = np.zeros_like(held_out)
    firsts[np.flatnonzero(held_out)[np.unique(corpus.hashes[held_out], return_index=True)[1]]] = True
    passages = [piece.splitlines(keepends=True) for piece in corpus.read(firsts)]
    telling = {
        part for lines in passages for line in lines for part in _lines(line) if len(part) >= _TELLING_LINE_BYTES
    }
    leaked: set[bytes] = set()
    for piece in corpus.read(trained_on) if telling else ():
        leaked |= telling.intersection(_lines(piece))
    return [b"".join(line for line in lines if leaked.isdisjoint(_lines(line))) for lines in passages]


def _lines(text: bytes) -> list[bytes]:
    return text.replace(END, b"\n").split(b"\n")
