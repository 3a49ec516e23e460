"""One reply in the making."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from lmkiln.engine.lookup import Lookup
from lmkiln.engine.sampler import Sampler, log_normalisers
from lmkiln.engine.stopping import StopFilter
from lmkiln.executor import SequenceCache
from lmkiln.tokenizer import TextStream

FinishReason = Literal["stop", "length"]


class TokenScore(NamedTuple):
    """Natural logs of the model's own probabilities, before any sampling setting."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at this place, best first


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: list[int]  # the new ids, with the end marker if one came
    finish_reason: FinishReason
    prompt_tokens: int
    prompt_tokens_cut: int  # from the prompt's start, to fit the context
    scores: list[TokenScore]  # for each new token, if `logprobs` was set

    def __str__(self) -> str:
        return self.text


def score_token(logits: np.ndarray, token: int, top: int) -> TokenScore:
    logs, top = logits - log_normalisers(logits[None]), min(top, len(logits))
    best = np.argpartition(-logs, top - 1)[:top] if top else ()
    ranked = sorted(((int(index), float(logs[index])) for index in best), key=lambda pair: (-pair[1], pair[0]))
    return TokenScore(token, float(logs[token]), ranked)


class Request:
    def __init__(
        self,
        prompt: list[int],
        context: int,
        max_tokens: int,
        ends: Collection[int],
        sampler: Sampler,
        decoder: TextStream,
        stops: StopFilter,
        logprobs: int | None = None,
    ) -> None:
        self.window = prompt[-context:]  # the tokens that the model sees
        self.capacity = min(context, len(self.window) + max_tokens)
        self.lookup = Lookup(self.window)
        self.cache: SequenceCache | None = None
        self.prompt_tokens, self.prompt_tokens_cut = len(prompt), len(prompt) - len(self.window)
        self.tokens: list[int] = []
        self.scores: list[TokenScore] = []
        self.pieces: deque[str] = deque()  # text that nobody has taken yet
        self.finish_reason: FinishReason | None = None if max_tokens else "length"
        self.error: Exception | None = None
        self.done = not max_tokens  # set last, so that another thread sees all the rest first
        self._max_tokens, self._ends, self._logprobs = max_tokens, ends, logprobs
        self._sampler, self._decoder, self._stops = sampler, decoder, stops
        self._text: list[str] = []

    def advance(self, logits: np.ndarray) -> None:
        """Take the next token from the logits after the window."""
        token = self._sampler.draw(logits)
        if self._logprobs is not None:
            self.scores.append(score_token(logits, token, self._logprobs))
        self.tokens.append(token)
        self.window.append(token)
        ended = token in self._ends
        piece = "" if ended else self._stops.add(self._decoder.add(token))
        if ended or self._stops.stopped:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self._max_tokens:
            self.finish_reason = "length"
        if self.finish_reason:
            piece += self._stops.held
        if piece:
            self._text.append(piece)
            self.pieces.append(piece)
        if self.finish_reason:
            self.done = True

    def cancel(self) -> None:
        self.finish_reason, self.done = self.finish_reason or "stop", True

    def fail(self, error: Exception) -> None:
        self.error, self.done = error, True

    def result(self) -> Generation:
        if self.error:
            raise self.error
        assert self.finish_reason
        counts = (self.prompt_tokens, self.prompt_tokens_cut)
        return Generation("".join(self._text), self.tokens, self.finish_reason, *counts, self.scores)
