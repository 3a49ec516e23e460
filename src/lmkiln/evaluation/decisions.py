"""Typed questions about a state, each answered with probabilities by one pass of a chat model.

The prompt and the answers are those of System One in `transformers serve`, so that both give the same figures.
"""

import json
from collections.abc import Mapping
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lmkiln.engine.scoring import next_logits
from lmkiln.errors import UserError, unknown

if TYPE_CHECKING:
    from lmkiln.model import Model

_CRITERIA = {
    "choice": (Mapping, "its options, each with a description or null"),
    "score": (list, "a list of its levels, from the lowest"),
    "noul": (Mapping, 'descriptions of "true" and "false", if any'),
}


class _Question(NamedTuple):
    kind: str
    options: dict[str, Any]  # with their descriptions
    labels: list[str]
    text: str


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _question(name: str, given: Any) -> _Question:
    if not isinstance(given, Mapping) or not isinstance(kind := given.get("type"), str) or kind not in _CRITERIA:
        raise UserError(f"The question {name!r} needs a type: {', '.join(_CRITERIA)}.")
    for field in given.keys() - {"type", "instructions", "criteria"}:
        raise unknown(f"field of the question {name!r}:", field, ("type", "instructions", "criteria"))
    criteria: Any = given.get("criteria") or {}
    yes_or_no, (shape, wanted) = kind == "noul", _CRITERIA[kind]
    if not isinstance(criteria, shape) or (set(criteria) - {"true", "false"} if yes_or_no else not criteria):
        raise UserError(f"The criteria of the question {name!r} must be {wanted}.")
    if len(criteria) > len(ascii_uppercase):
        raise UserError(f"The question {name!r} has {len(criteria)} options, and the limit is {len(ascii_uppercase)}.")
    if yes_or_no:
        options, labels = {option: criteria.get(option) for option in ("true", "false")}, ["Yes", "No"]
        lines = [
            f"{label}: {_text(about)}" for label, about in zip(labels, options.values(), strict=True) if _text(about)
        ]
        lines.append("Answer Yes or No only.")
    else:
        options = dict(criteria) if kind == "choice" else {str(level): about for level, about in enumerate(criteria)}
        labels, noun = list(ascii_uppercase[: len(options)]), "option" if kind == "choice" else "level"
        lines = [
            f"{label}. " + ": ".join(filter(None, [option if kind == "choice" else "", _text(about)]))
            for label, (option, about) in zip(labels, options.items(), strict=True)
        ]
        lines.append(f"Answer with the letter of the {noun} that fits best (A to {labels[-1]}) only.")
    return _Question(kind, options, labels, "\n".join(filter(None, [_text(given.get("instructions")), *lines])))


def _answer(question: _Question, logits: np.ndarray) -> dict[str, Any]:
    """Confidence is 0 for an even guess, and 1 for certainty."""
    odds = np.exp(logits - logits.max(), dtype=float)
    chances, best, levels = odds / odds.sum(), int(odds.argmax()), np.arange(len(odds))
    if question.kind == "noul":
        return {"type": "noul", "noul": float(chances[0])}
    if question.kind == "choice":
        own: dict[str, Any] = {"choice": list(question.options)[best]}
        doubt, guessing = 1 - chances[best], 1 - 1 / len(odds)
    else:
        own = {"score": float(chances @ levels), "legend": question.options}
        doubt, guessing = chances @ np.abs(levels - best), np.abs(levels - levels.mean()).mean()
    confidence = max(0.0, float(1 - doubt / guessing)) if guessing else 1.0
    probabilities = dict(zip(question.options, chances.tolist(), strict=True))
    return {"type": question.kind, **own, "confidence": confidence, "probabilities": probabilities}


def decide(model: "Model", state: Any, questions: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """The answers by name, and the number of tokens in their prompts."""
    if not isinstance(questions, Mapping) or not questions:
        raise UserError("Give one or more questions, by name.")
    asked, prompts = [_question(*each) for each in questions.items()], []
    for question in asked:
        rendered = model.chat_format.render(
            [{"role": "user", "content": f"{_text(state)}\n\n{question.text}"}], True, {"enable_thinking": False}
        )
        prompts.append(model.chat_format.encode(rendered))
        if len(prompts[-1]) > model.spec.context:
            raise UserError(
                f"The state and a question take {len(prompts[-1])} tokens, and the context is {model.spec.context}."
            )
    labels = [model.tokenizer.encode_all(question.labels) for question in asked]
    if any(len(ids) != 1 for some in labels for ids in some):
        raise UserError("This model has no single token for each of the answers Yes, No and A to Z.")
    rows = zip(questions, asked, labels, next_logits(model.scheduler, prompts), strict=True)
    answers = {name: _answer(question, logits[np.ravel(ids)]) for name, question, ids, logits in rows}
    return answers, sum(map(len, prompts))
