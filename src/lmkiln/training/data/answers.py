"""The schema that a sheet's JSON answers have in common."""

import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, NamedTuple

from lmkiln.core.answers import ANY_ORDER, SPAN, Answers, Schema, span_text, type_of
from lmkiln.core.chat import Conversation, Message, question_of
from lmkiln.core.spans import occurrences
from lmkiln.evaluation.fields import parsed_answer

log = logging.getLogger(__name__)

SMALL_SHEET_ROWS = 1000  # up to here, every row is there to be learnt
_DEEPEST = 8  # below this, any JSON will do
_MOST_VALUES, _MOST_PROPERTIES = 1000, 500
# A set of values is taken for closed if under this share of them occurs only once. That share is the chance that the
# next one is new (Good and Turing).
_NOVELTY = 0.02
_FEWEST_REPEATS = 4  # of each value, on average
_STRAY_SHARE = 0.01  # of a field's values in a large sheet, which may be mistyped and still leave it a span
_FEWEST_SPANS = 3  # in a smaller sample, a value may be in its input by chance


class Sample(NamedTuple):
    value: Any
    question: str


def _replies(rows: Sequence[Conversation]) -> list[tuple[Message, str]]:
    return [
        (message, question_of(row.messages[:place]))
        for row in rows
        for place, message in enumerate(row.messages)
        if message["role"] == "assistant" and place and message.get("weight") != 0
    ]


def infer_answers(rows: Sequence[Conversation], exact: bool) -> Answers | None:
    """None unless every reply is a JSON object or list. Each is then rewritten in one style, on one line.

    `exact` says that the schema must let a model give every one of them.
    """
    replies, samples, others = _replies(rows), list[Sample](), list[str]()
    for message, question in replies:
        if (value := parsed_answer(message["content"])) is None or "tool_calls" in message:
            others.append(message["content"])
            if len(others) > len(replies) / 10:
                return None
        samples.append(Sample(value, question))
    if others:
        log.warning(
            f"{len(others):,} of {len(replies):,} answers are not JSON, such as {others[0][:80]!r}. "
            "Without them, the model would be held to the schema of the rest."
        )
    if others or not replies:
        return None
    compact = not any(re.match(r'[^:]*":\s', message["content"]) for message, _ in replies) and any(
        '":' in message["content"] for message, _ in replies
    )
    answers = Answers(json_schema=_schema(samples, 0.0 if exact else _STRAY_SHARE, 0), compact=compact)
    write = json.JSONEncoder(ensure_ascii=False, separators=answers.separators).encode
    for (message, _), sample in zip(replies, samples, strict=True):
        message["content"] = write(sample.value)
    return answers


def _is_closed(counts: Counter[Any], most: int) -> bool:
    total, singles = counts.total(), sum(count == 1 for count in counts.values())
    return len(counts) <= most and total >= _FEWEST_REPEATS * len(counts) and singles <= _NOVELTY * total


def _schema(samples: Sequence[Sample], strays: float, depth: int) -> Schema:
    if depth > _DEEPEST:
        return {}
    types = {type_of(sample.value) for sample in samples}
    types = types - {"integer"} if "number" in types else types
    schema: Schema = {"type": sorted(types) if len(types) > 1 else next(iter(types))}
    if "object" in types:
        schema |= _object([each for each in samples if isinstance(each.value, dict)], strays, depth)
    if "array" in types:
        items = [Sample(item, question) for value, question in samples if isinstance(value, list) for item in value]
        schema |= {"items": _schema(items, strays, depth + 1)} if items else {"maxItems": 0}
    if types & {"object", "array"}:
        return schema
    filled = [sample for sample in samples if sample.value not in (None, "")]
    if filled and types - {"null"} in ({"string"}, {"integer"}, {"number"}):
        missed, allowed = 0, strays * len(filled)
        for value, question in filled:
            if (missed := missed + (not occurrences(span_text(value), question))) > allowed:
                break
        if missed <= allowed and (len(filled) >= _FEWEST_SPANS or strays):
            never_empty = "string" in types and all(sample.value != "" for sample in samples)
            return schema | {SPAN: True} | ({"minLength": 1} if never_empty else {})
    counts = Counter((type(sample.value), sample.value) for sample in samples)
    if types <= {"boolean", "null"}:
        return schema | {"enum": [False, True] * ("boolean" in types) + [None] * ("null" in types)}
    # A number that was always one of a few may still be any other, if those are many.
    if _is_closed(counts, _MOST_VALUES if "string" in types else 12):
        return schema | {"enum": [value for (_, value), _ in counts.most_common()]}
    return schema


def _object(samples: Sequence[Sample], strays: float, depth: int) -> Schema:
    values: dict[str, list[Sample]] = {}
    for whole, question in samples:
        for name, value in whole.items():
            values.setdefault(name, []).append(Sample(value, question))
    counts = Counter({name: len(some) for name, some in values.items()})
    singles = sum(count == 1 for count in counts.values())
    if len(values) > _MOST_PROPERTIES or (singles > 20 and singles > 0.1 * counts.total()):  # its keys are data too
        return {"additionalProperties": _schema([each for some in values.values() for each in some], strays, depth + 1)}
    earlier: dict[str, dict[str, None]] = {name: {} for name in values}
    for order in dict.fromkeys(tuple(sample.value) for sample in samples):
        for first, second in pairwise(order):
            earlier[second][first] = None
    try:
        names, marks = list(TopologicalSorter(earlier).static_order()), {}
    except CycleError:
        names, marks = list(values), {ANY_ORDER: True}
    return marks | {
        "properties": {name: _schema(values[name], strays, depth + 1) for name in names},
        "required": [name for name in names if counts[name] == len(samples)],
        "additionalProperties": False,
    }
