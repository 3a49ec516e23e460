"""An extractor's answers: it tags the units of its input, and picks each class from all of them together."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from lmkiln.core.answers import ANY_ORDER, OMITTED, SPAN, Answers, Path, Schema, types_of
from lmkiln.core.checkpoint import Checkpoint
from lmkiln.core.executor import Chunk
from lmkiln.core.spans import UNIT
from lmkiln.core.tokenizer import LONGEST_PROMPT, TURN_START, Tokenizer
from lmkiln.engine.scheduler import Scheduler
from lmkiln.engine.scoring import runs_that_fit
from lmkiln.engine.span_search import Span, SpanSearch
from lmkiln.errors import UserError

_MOST_KNOWN = 1 << 18  # units whose ids are remembered
_UNIT_TOKENS = 8  # a longer unit is known well enough by its start and its end
_TOGETHER = 512  # texts
_NUMBERS = {"integer": re.compile(r"-?[0-9]{1,30}"), "number": re.compile(r"-?[0-9]{1,30}(\.[0-9]{1,30})?")}


class UnitEncoder:
    """Each unit has tokens of its own, which are the same wherever it stands."""

    def __init__(self, tokenizer: Tokenizer, answers: Answers) -> None:
        self._tokenizer, self._known = tokenizer, dict[str, list[int]]()
        self._before = " " if tokenizer.byte_level and not answers.marks_capitals else ""
        self._capital = [tokenizer.special_ids[TURN_START]] if answers.marks_capitals else []

    def encode(self, units: Sequence[str]) -> list[list[int]]:
        known = self._known = self._known if len(self._known) < _MOST_KNOWN else {}
        if new := list({unit for unit in units if unit not in known}):
            for unit, ids in zip(new, self._tokenizer.encode_all([self._before + each for each in new]), strict=True):
                ids = ids if len(ids) <= _UNIT_TOKENS else ids[: _UNIT_TOKENS - 2] + ids[-2:]
                known[unit] = (self._capital if unit != unit.lower() else []) + (ids or [self._tokenizer.start])
        return [known[unit] for unit in units]


class Tagger:
    def __init__(self, checkpoint: Checkpoint) -> None:
        answers, tokenizer = checkpoint.manifest.answers, checkpoint.tokenizer
        assert answers is not None
        self._schema, self._fields = answers.json_schema, answers.fields
        self._write = json.JSONEncoder(ensure_ascii=False, separators=answers.separators).encode
        self._encoder, self._search = UnitEncoder(tokenizer, answers), SpanSearch(self._fields, _needed(answers))
        self._opening, self._closing = tokenizer.frame
        self._blank = [tokenizer.start]
        limit = min(checkpoint.manifest.pooling.max_tokens or checkpoint.spec.context, checkpoint.spec.context)
        self._window = max(2, limit - len(self._opening) - len(self._closing))
        self._head = np.ascontiguousarray(checkpoint.weights["classifier.weight"].T)
        self._numeric = [
            (number, _NUMBERS[kind])
            for number, field in enumerate(self._fields.spans)
            for kind in field.types
            if kind in _NUMBERS
        ]

    def answers(self, scheduler: Scheduler, texts: Sequence[str]) -> Iterator[tuple[str, int]]:
        """For each text, its answer as JSON, and the number of its tokens."""
        if any(len(text) > LONGEST_PROMPT for text in texts):
            raise UserError(f"A text has over {LONGEST_PROMPT:,} characters, which is the limit.")
        for start, end in runs_that_fit([(1, len(text)) for text in texts], (_TOGETHER, 1 << 18)):
            units = [list(UNIT.finditer(text)) for text in texts[start:end]]
            encoded = iter(self._encoder.encode([unit[0] for some in units for unit in some]))
            ids = [[next(encoded) for _ in some] for some in units]
            tokens = [list(chain.from_iterable(some)) or self._blank for some in ids]
            for text, some, own, states in zip(
                texts[start:end], units, ids, self._states(scheduler, tokens), strict=True
            ):
                yield self._write(self._answer(text, some, own, states @ self._head)), len(states)

    def _states(self, scheduler: Scheduler, texts: Sequence[list[int]]) -> Iterator[np.ndarray]:
        """A long text is read in windows that overlap by half, each of which gives the states of its middle."""
        size, chunks, kept, counts = self._window, list[Chunk](), list[slice](), list[int]()
        for tokens in texts:
            starts = [*range(0, len(tokens) - size, size // 2), max(0, len(tokens) - size)]
            cuts = [0, *((first + second + size) // 2 for first, second in pairwise(starts)), len(tokens)]
            for start, (low, high) in zip(starts, pairwise(cuts), strict=True):
                window = self._opening + tokens[start : start + size] + self._closing
                chunks.append(Chunk(window, None, len(window)))
                kept.append(slice(len(self._opening) + low - start, len(self._opening) + high - start))
            counts.append(len(starts))
        parts = []
        for start, end in runs_that_fit([(chunk.outputs,) for chunk in chunks], (scheduler.max_rows,)):
            with scheduler.exclusive() as executor:
                states = executor.run(chunks[start:end], hidden=True).copy()
            for chunk, own in zip(chunks[start:end], kept[start:end], strict=True):
                parts.append(states[own])
                states = states[chunk.outputs :]
        at = 0
        for count in counts:
            yield parts[at] if count == 1 else np.concatenate(parts[at : at + count])
            at += count

    def _answer(self, text: str, units: list[re.Match[str]], ids: list[list[int]], logits: np.ndarray) -> Any:
        fields, found = self._fields, dict[Path, Any]()
        places: dict[Path, int] = {}  # of each field's first span
        pooled = logits.sum(axis=0)
        for field, (low, high) in zip(fields.classes, self._search.class_bounds, strict=True):
            value = field.values[int(pooled[low:high].argmax())]
            if field.member is OMITTED:
                found[field.path] = value
            elif value:
                found.setdefault(field.path, []).append(field.member)
        scores = logits[: len(logits) if units else 0, : fields.tags]
        if len(scores) > len(units):
            counts = np.array(list(map(len, ids)))
            scores = np.add.reduceat(scores, counts.cumsum() - counts) / counts[:, None]

        def spelt(span: Span) -> str:
            return text[units[span.first].start() : units[span.last].end()]

        def fits(span: Span) -> bool:
            return all(pattern.fullmatch(spelt(span)) for number, pattern in self._numeric if number == span.field)

        for span in self._search.best(scores, fits):
            own = fields.spans[span.field]
            value = spelt(span) if "string" in own.types else (float if "." in spelt(span) else int)(spelt(span))
            value = own.wrapper[1] | {own.wrapper[0]: value} if own.wrapper else value
            found[own.path] = [*found.get(own.path, ()), value] if own.several else value
            places.setdefault(own.path, span.first)
        return _assembled(self._schema, (), found, places)


def _needed(answers: Answers) -> list[int]:
    """The span fields that every answer has a value for."""
    needed = []
    for number, field in enumerate(answers.fields.spans):
        schema, always = answers.json_schema, not field.several
        for name in field.path:
            always &= name in schema["required"] and "null" not in types_of(schema)
            schema = schema["properties"][name]
        if always and "null" not in field.types and ("string" not in field.types or schema.get("minLength")):
            needed.append(number)
    return needed


def _assembled(schema: Schema, path: Path, found: dict[Path, Any], places: dict[Path, int]) -> Any:
    """The value at this path. One that was not found is empty, or null where the schema has no other way."""
    if (value := found.get(path, OMITTED)) is not OMITTED:
        return value
    types = types_of(schema)
    if "properties" in schema:
        within = {own[len(path)] for own, value in found.items() if value is not OMITTED and own[: len(path)] == path}
        if within or "null" not in types:
            names = [name for name in schema["properties"] if name in within or name in schema["required"]]
            if schema.get(ANY_ORDER):
                names.sort(key=lambda name: places.get((*path, name), -1))
            return {name: _assembled(schema["properties"][name], (*path, name), found, places) for name in names}
    if "array" in types:
        return []
    if "enum" in schema and "null" not in types:
        return schema["enum"][0]
    return "" if schema.get(SPAN) and types == ("string",) else None
