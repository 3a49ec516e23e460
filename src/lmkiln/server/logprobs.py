"""Log probabilities in OpenAI's two forms. They can run to hundreds of megabytes, and so are written in parts."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from math import isnan
from typing import Any, NamedTuple

from lmkiln.core.tokenizer import Tokenizer
from lmkiln.engine.logprobs import Logprobs, TokenScore

_ITEMS_AT_ONCE = 64  # about 2 ms of work, with 20 alternatives to each


class Span(NamedTuple):
    logprobs: Logprobs
    start: int
    end: int


def json_parts(value: Any) -> Iterator[str]:
    """JSON in which an iterator stands for a list. It is read only as the parts are."""
    if isinstance(value, dict):
        yield "{"
        for number, (key, item) in enumerate(value.items()):
            yield f"{', ' if number else ''}{json.dumps(key)}: "
            yield from json_parts(item)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for number, item in enumerate(value):
            yield ", " if number else ""
            yield from json_parts(item)
        yield "]"
    elif isinstance(value, Iterator):
        opening = "["
        while items := list(islice(value, _ITEMS_AT_ONCE)):
            yield opening + json.dumps(items)[1:-1]
            opening = ", "
        yield "[]" if opening == "[" else "]"
    else:
        yield json.dumps(value)


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._spelling = cache(lambda token: tokenizer.readable([token])[0])
        self._bytes = cache(lambda token: list(tokenizer.token_bytes(token)))
        self._offsets: dict[int, int] = {}  # for each choice, its characters so far

    def for_chat(self, spans: Sequence[Span]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._spelling(token), "logprob": logprob, "bytes": self._bytes(token)}

        def item(score: TokenScore) -> dict[str, Any]:
            return entry(score.token, score.logprob) | {"top_logprobs": [entry(*each) for each in score.top]}

        return {"content": _column(spans, item), "refusal": None}

    def for_completion(self, spans: Sequence[Span], choice: int) -> dict[str, Any]:
        def top(score: TokenScore) -> dict[str, float] | None:
            found: dict[str, float] = {}
            for token, logprob in [*score.top, (score.token, score.logprob)]:
                found.setdefault(self._spelling(token), logprob)  # of two that are spelt alike, the likelier
            return None if isnan(score.logprob) else found

        def offset(score: TokenScore) -> int:
            before = self._offsets.get(choice, 0)
            self._offsets[choice] = before + sum(byte & 0xC0 != 0x80 for byte in self._bytes(score.token))
            return before

        return {
            "tokens": _column(spans, lambda score: self._spelling(score.token)),
            "token_logprobs": _column(spans, lambda score: None if isnan(score.logprob) else score.logprob),
            "top_logprobs": _column(spans, top),
            "text_offset": _column(spans, offset),
        }


def _column(spans: Sequence[Span], item: Callable[[TokenScore], Any]) -> Iterator[Any]:
    return map(item, chain.from_iterable(logprobs.scores(start, end) for logprobs, start, end in spans))
