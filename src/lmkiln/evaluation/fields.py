"""How right a model's answers are: whole, and where they are JSON, field by field."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL | re.IGNORECASE)
_WORST = 10

Facts = Counter[tuple[str, str]]  # each a field's path, and a value as JSON


class Outcome(NamedTuple):
    question: str
    expected: str
    got: str


def _refuse(constant: str) -> None:
    raise ValueError(constant)


_read = json.JSONDecoder(parse_constant=_refuse).decode


def parsed_answer(text: str) -> Any:
    """The object or list that a text holds, alone or in a code fence. None for any other text."""
    text = text.strip()
    text = fenced[1] if text[:1] == "`" and (fenced := _FENCE.fullmatch(text)) else text
    try:
        return _read(text) if text[:1] in ("{", "[") else None
    except (ValueError, RecursionError):
        return None


def _plain(value: Any) -> Any:
    """So that 2.0 equals 2."""
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _spelt(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=False, sort_keys=True)


def _facts(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """An item of a list is one fact. An empty value is none."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _facts(each, f"{path}.{name}" if path else name)
    elif isinstance(value, list):
        yield from ((f"{path}[]", _spelt(item)) for item in value)
    elif value not in (None, ""):
        yield path, _spelt(value)


def _f1(right: int, expected: int, got: int) -> float:
    return 2 * right / (expected + got) if expected + got else 1.0


def measure_answers(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """JSON is compared by value, whatever its spacing and the order of its keys."""
    right, expected, got, rows_with, rows_wrong = (Counter[str]() for _ in range(5))
    wrong: list[tuple[int, Outcome]] = []
    structured = valid = 0
    for outcome in outcomes:
        if (truth := parsed_answer(outcome.expected)) is None:
            wrong += [(1, outcome)] if outcome.got.strip() != outcome.expected.strip() else []
            continue
        answer = parsed_answer(outcome.got)
        structured, valid = structured + 1, valid + (answer is not None)
        wanted = Facts(_facts(truth))
        given = wanted if outcome.got == outcome.expected else Facts(_facts(answer))
        for counts, facts in ((right, wanted & given), (expected, wanted), (got, given)):
            counts.update(path for path, _ in facts.elements())
        errors = (wanted - given) + (given - wanted)
        rows_with.update({path for path, _ in wanted})
        rows_wrong.update({path for path, _ in errors})
        if given is not wanted and _spelt(truth) != _spelt(answer):
            wrong.append((errors.total(), outcome))
    scores: dict[str, Any] = {"rows": len(outcomes), "exact_match": 1 - len(wrong) / len(outcomes)}
    if structured:
        scores |= {"valid_json": valid / structured, "f1": _f1(right.total(), expected.total(), got.total())}
        scores["fields"] = [
            {
                "field": path,
                "rows": rows_with[path],
                "accuracy": 1 - rows_wrong[path] / structured if rows_with[path] == structured else None,
                "precision": right[path] / got[path] if got[path] else None,
                "recall": right[path] / expected[path] if expected[path] else None,
                "f1": _f1(right[path], expected[path], got[path]),
            }
            for path, _ in (expected + got).most_common()
        ]
    wrong.sort(key=lambda each: -each[0])
    return scores | {"worst": [outcome._asdict() for _, outcome in wrong[:_WORST]]}
