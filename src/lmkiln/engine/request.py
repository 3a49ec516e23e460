"""One reply in the making."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lmkiln.core.executor import KVCache
from lmkiln.core.tokenizer import TextStream
from lmkiln.engine.constraints import Constraint
from lmkiln.engine.logprobs import Logprobs, TokenScore
from lmkiln.engine.proposers import Proposer
from lmkiln.engine.sampler import Sampler
from lmkiln.engine.stopping import StopFilter

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: list[int]  # the new ids, with the end token if one came
    finish_reason: FinishReason
    prompt_tokens: int
    prompt_tokens_cut: int  # from the prompt's start, to fit the context
    scores: list[TokenScore]  # for each new token, if `logprobs` was set
    messages_dropped: int = 0  # of a chat's history, which the model did not read
    tokens_forgotten: int = 0  # the oldest ones, which left the context while the reply was written

    def __str__(self) -> str:
        return self.text


class Request:
    """With `keep_first`, the prompt's first token stays when others are cut: a model that was trained with a BOS
    token rests its attention on it, and writes nonsense without.

    Whoever makes one may then give it a `proposer` and a `constraint`.
    """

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
        keep_first: bool = False,
        messages_dropped: int = 0,
    ) -> None:
        self._context, self._kept = context, int(keep_first)
        self.prompt_tokens, self.prompt_tokens_cut = len(prompt), max(0, len(prompt) - context)
        self.messages_dropped, self.tokens_forgotten = messages_dropped, 0
        self.window = prompt[: self._kept] + prompt[self._kept + self.prompt_tokens_cut :]  # what the model sees
        self.most_cached = min(context, len(self.window) + max_tokens)
        self.proposer: Proposer | None = None
        self.constraint: Constraint | None = None
        self.cache: KVCache | None = None
        self.tokens: list[int] = []
        self.logprobs = None if logprobs is None else Logprobs(logprobs)
        self.pieces: deque[str] = deque()  # text that nobody has taken yet
        self.finish_reason: FinishReason | None = None if max_tokens else "length"
        self.error: Exception | None = None
        self.done = not max_tokens  # set last, so that another thread sees all the rest first
        self._max_tokens, self._ends = max_tokens, ends
        self._sampler, self._decoder, self._stops = sampler, decoder, stops
        self._text: list[str] = []

    def slide(self) -> None:
        """Forget the older half of a window that has outgrown the context.

        Every cached key has seen the tokens that go, so the rest is read again. Dropping half at once makes that
        one token read for each token written.
        """
        assert self.cache is not None
        count = len(self.window) - max(self._context // 2, self._kept + 1)
        self.cache.trim(0)
        del self.window[self._kept : self._kept + count]
        self.tokens_forgotten += count

    def advance(self, logits: np.ndarray) -> None:
        """Take the next token from the logits after the window."""
        if self.constraint is None:
            token = self._sampler.draw(logits)
        else:
            self.constraint.accept(token := self._sampler.draw(logits, self.constraint.mask()))
        if self.logprobs is not None:
            self.logprobs.add(token, logits)
        self.tokens.append(token)
        self.window.append(token)
        ended = token in self._ends
        text = "" if ended else self._decoder.add(token)
        piece = self._stops.add(text + self._stops.stand_ins.get(token, "")) if self._stops.active else text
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
        return Generation(
            text="".join(self._text),
            tokens=self.tokens,
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_tokens,
            prompt_tokens_cut=self.prompt_tokens_cut,
            scores=[] if self.logprobs is None else list(self.logprobs.scores()),
            messages_dropped=self.messages_dropped,
            tokens_forgotten=self.tokens_forgotten,
        )
