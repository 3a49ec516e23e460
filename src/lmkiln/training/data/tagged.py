"""Texts with tagged spans, and batches of them in which spans are exchanged between texts."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lmkiln.core.answers import OMITTED, TAGS_PER_SPAN, Answers, Fields, Path, fields_of, span_text
from lmkiln.core.chat import Conversation
from lmkiln.core.spans import UNIT, occurrences
from lmkiln.core.spec import IGNORED
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.engine.span_search import FIRST, INSIDE, LAST, ONLY
from lmkiln.engine.tagging import UnitEncoder
from lmkiln.errors import UserError
from lmkiln.evaluation.fields import parsed_answer
from lmkiln.training.data.batches import Batch, Noise
from lmkiln.training.data.packing import EpochRows

FEWEST_TO_EXTRACT = 200  # rows; a smaller sheet is more likely there to be recalled
_MOST_UNTAGGED = 0.03  # of the rows: about what a model that writes its answers loses beside an extractor
_MOST_ROWS = 8192  # of the head


class Tagged(NamedTuple):
    units: list[str]
    spans: list[tuple[int, int, int]]  # in order: the first unit, the one after the last, and the field's number
    classes: list[int]


class Aligner:
    """Finds an answer's values in its text."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._spans: dict[Path, list[int]] = {}
        for number, field in enumerate(fields.spans):
            self._spans.setdefault(field.path, []).append(number)

    def _values(self, value: Any, path: Path, found: dict[Path, Any]) -> dict[Path, Any]:
        if not isinstance(value, dict):
            found[path] = value
        for name, each in value.items() if isinstance(value, dict) else ():
            self._values(each, (*path, name), found)
        return found

    def _wanted(self, values: dict[Path, Any]) -> list[tuple[int, str]]:
        wanted = []
        for path, value in values.items():
            for number in self._spans.get(path, ()):
                field = self._fields.spans[number]
                items = (value or []) if field.several else [value]
                if field.wrapper:
                    key, rest = field.wrapper
                    items = [item[key] for item in items if item | {key: None} == rest]
                wanted += [(number, span_text(item)) for item in items if item not in (None, "")]
        return wanted

    def tagged(self, text: str, answer: Any) -> Tagged | None:
        """None if a value is not in the text, or only where another is."""
        values = self._values(answer, (), {})
        wanted = self._wanted(values)
        options = [occurrences(value, text) for _, value in wanted]
        taken: dict[int, tuple[int, int]] = {}
        # Those with the least choice come first. Of several places, a value takes the first after its predecessor's.
        for index in sorted(range(len(wanted)), key=lambda index: (len(options[index]), -len(wanted[index][1]))):
            size, after = len(wanted[index][1]), taken.get(index - 1, (0, 0))[1]
            free = [
                at for at in options[index] if all(at >= end or at + size <= start for start, end in taken.values())
            ]
            if not free:
                return None
            at = next((at for at in free if at >= after), free[0])
            taken[index] = (at, at + size)
        units = list(UNIT.finditer(text))
        starts = [unit.start() for unit in units]
        spans = [
            (bisect_left(starts, at), bisect_left(starts, end), wanted[index][0]) for index, (at, end) in taken.items()
        ]
        classes = [
            field.values.index(values.get(field.path, OMITTED))
            if field.member is OMITTED
            else int(field.member in (values.get(field.path) or ()))
            for field in self._fields.classes
        ]
        return Tagged([unit[0] for unit in units], sorted(spans), classes) if units else None


def tag_rows(rows: Sequence[Conversation], answers: Answers, strictly: bool = True) -> list[Tagged | None]:
    """None for a row that cannot be tagged. If `strictly`, more than a few of those raise UserError."""
    advice = "To learn to write these answers, use --task lm."
    if (fields := fields_of(answers.json_schema)) is None or fields.size > _MOST_ROWS:
        raise UserError(f"An extractor needs each value to be a span of the text, or one of a few. {advice}")
    systems = {row.messages[0]["content"] if len(row.messages) == 3 else "" for row in rows}
    shapes = {tuple(message["role"] for message in row.messages) for row in rows}
    if len(systems) > 1 or shapes - {("user", "assistant"), ("system", "user", "assistant")}:
        raise UserError(f"An extractor reads one text, with no history or system prompts that differ. {advice}")
    aligner, tagged = Aligner(fields), list[Tagged | None]()
    for row in rows:
        try:
            tagged.append(aligner.tagged(row.messages[-2]["content"], parsed_answer(row.messages[-1]["content"])))
        except (ValueError, TypeError, KeyError):  # a row to validate on need not fit the schema
            tagged.append(None)
    if strictly and tagged.count(None) > _MOST_UNTAGGED * len(rows):
        raise UserError(
            f"In {tagged.count(None):,} rows, two values overlap, and an extractor needs them apart. {advice}"
        )
    return tagged


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """All the indices in these ranges, one range after another."""
    return np.asarray(np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum()))


class TaggedTexts:
    """Flat arrays of tokens. A text is a run of pieces, each a span or what lies between two."""

    def __init__(self, rows: Sequence[Tagged], encoder: UnitEncoder, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._noise = tokenizer, Noise(tokenizer)
        ids = encoder.encode([unit for row in rows for unit in row.units])
        sizes = np.array(list(map(len, ids)))
        tags, pieces, first_pieces, offset = np.zeros(len(ids), np.int64), list[tuple[int, int]](), [0], 0
        for row in rows:
            at = 0
            for start, end, field in row.spans:
                pieces += [(offset + at, -1), (offset + start, field)]
                base, at = 1 + TAGS_PER_SPAN * field, end
                tags[offset + start : offset + end] = base + INSIDE
                tags[offset + start], tags[offset + end - 1] = base + FIRST, base + (LAST if end - start > 1 else ONLY)
            pieces.append((offset + at, -1))
            offset += len(row.units)
            first_pieces.append(len(pieces))
        self._tokens, self._tags = np.array([token for some in ids for token in some]), np.repeat(tags, sizes)
        units, self._fields = np.array(pieces).T
        self._bounds = np.r_[0, sizes.cumsum()][np.r_[units, offset]]  # of the pieces, in tokens
        self._first_pieces = np.array(first_pieces)
        self._classes = np.array([row.classes for row in rows], np.int64).reshape(len(rows), -1)
        self.size, self.lengths = len(self._tokens), np.diff(self._bounds[self._first_pieces])
        numbers: dict[tuple[int, ...], int] = {}
        kinds = [numbers.setdefault(tuple(row.classes), len(numbers)) for row in rows]
        self._groups = self._fields * len(numbers) + np.repeat(kinds, np.diff(first_pieces))

    def _exchanged(self, pieces: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
        """About this share of spans gives way to another of its field, from a text of the same classes."""
        groups = self._groups
        partners = np.empty(len(groups), int)
        partners[np.argsort(groups, kind="stable")] = np.lexsort((random.random(len(groups)), groups))
        return np.where((self._fields[pieces] >= 0) & (random.random(len(pieces)) < share), partners[pieces], pieces)

    def packed(self, length: int, noise: float = 0.0, exchange: float = 0.0, seed: Sequence[int] = (0,)) -> Batch:
        """All the texts in a random order, in rows of this length. A longer text is cut into several."""
        random = np.random.default_rng(seed)
        order = random.permutation(len(self.lengths))
        counts = np.diff(self._first_pieces)[order]
        pieces = self._exchanged(_ranges(self._first_pieces[order], counts), exchange, random)
        sizes = np.diff(self._bounds)[pieces]
        places = _ranges(self._bounds[pieces], sizes)
        tokens, tags, texts = self._tokens[places], self._tags[places], np.repeat(np.repeat(order, counts), sizes)
        if noise:
            halves = self._noise.split(tokens, noise, random)
            replaced = random.random(len(tokens)) < noise * np.where(tags, 1.0, 0.25)
            halves[replaced] = np.stack([random.choice(self._tokens, replaced.sum()), np.full(replaced.sum(), -1)], 1)
            kept = (halves >= 0).sum(axis=1)
            tokens, tags, texts = halves[halves >= 0], np.repeat(tags, kept), np.repeat(texts, kept)
        return self._rows(tokens, tags, texts, length)

    def _rows(self, tokens: np.ndarray, tags: np.ndarray, texts: np.ndarray, length: int) -> Batch:
        opening, closing = self._tokenizer.frame
        frame, starts = len(opening) + len(closing), np.flatnonzero(np.diff(texts, prepend=-1))
        within = np.arange(len(texts)) - np.repeat(starts, np.diff(starts, append=len(texts)))
        starts = np.flatnonzero(within % (length - frame) == 0)
        sizes, places, at = np.diff(starts, append=len(texts)), [], 0
        for size in (sizes + frame).tolist():
            at += -at % length if size > length - at % length else 0
            places.append(at)
            at += size
        firsts, shape = np.array(places), (-(-at // length), length)
        flat = {name: np.full(shape[0] * length, fill) for name, fill in (("tokens", 0), ("tags", IGNORED), ("new", 1))}
        own = _ranges(firsts + len(opening), sizes)
        flat["tokens"][own], flat["tags"][own] = tokens, tags
        for place, token in enumerate(opening):
            flat["tokens"][firsts + place] = token
        for place, token in enumerate(closing):
            flat["tokens"][firsts + len(opening) + sizes + place] = token
        flat["new"][_ranges(firsts + 1, sizes + frame - 1)] = 0
        classes = np.zeros((shape[0] * length, self._classes.shape[1]), np.int16)
        classes[own] = self._classes[texts]
        arrays = {name: array.reshape(shape) for name, array in flat.items()}
        fields = {"tags": arrays["tags"], "classes": classes.reshape(*shape, -1), "segments": arrays["new"].cumsum(1)}
        return Batch(arrays["tokens"], arrays["tags"] != IGNORED, fields)


class TaggedBatches:
    def __init__(
        self, texts: TaggedTexts, length: int, sequences: int, seed: int, noise: float, exchange: float
    ) -> None:
        self.size, self._sequences = texts.size, sequences
        self._epoch = lru_cache(2)(lambda epoch: texts.packed(length, noise, exchange, (seed, epoch)))
        self._rows = EpochRows(lambda epoch: len(self._epoch(epoch).tokens))

    def epochs(self, steps: int) -> float:
        return self._rows.epochs(steps * self._sequences)

    def at(self, step: int, progress: float) -> Batch:
        places = [self._rows.place(step * self._sequences + row) for row in range(self._sequences)]
        parts = [
            self._epoch(epoch).rows(np.array([row for own, row in places if own == epoch])).arrays()
            for epoch in sorted({epoch for epoch, _ in places})
        ]
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return Batch(arrays.pop("tokens"), arrays.pop("counted"), arrays)
