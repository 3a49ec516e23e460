"""One reply in the making."""

import json
import logging
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from lmkiln.core.cache import KVCache
from lmkiln.core.tokenizer import TextStream
from lmkiln.core.tools import ToolCall
from lmkiln.engine.constraints import Constraint
from lmkiln.engine.logprobs import Logprobs, TokenScore
from lmkiln.engine.proposers import Proposer
from lmkiln.engine.reply_form import ReplyForm
from lmkiln.engine.reply_parser import Piece
from lmkiln.engine.sampler import Sampler
from lmkiln.engine.stopping import StopFilter
from lmkiln.errors import UserError

log = logging.getLogger(__name__)

FinishReason = Literal["stop", "length", "tool_calls"]
_MOST_FORCED = 48  # tokens at a time; fewer than the smallest cache gains when it doubles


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
    parsed: Any = None  # the value of a reply that was held to a format, unless it is unfinished
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)  # those that are complete

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """As the assistant's turn in a history."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {name: each for name, each in extras.items() if each}


class Request:
    """With `keep_first`, the prompt's first token stays when others are cut: a model that was trained with a BOS
    token rests its attention on it, and writes nonsense without.

    Whoever makes one may then give it a `proposer`.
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
        form: ReplyForm = ReplyForm(),  # noqa: B008
    ) -> None:
        self._context, self._kept = context, int(keep_first)
        self.prompt_tokens, self.prompt_tokens_cut = len(prompt), max(0, len(prompt) - context)
        self.messages_dropped, self.tokens_forgotten, self.reasoning_tokens = messages_dropped, 0, 0
        self.window = prompt[: self._kept] + prompt[self._kept + self.prompt_tokens_cut :]  # what the model sees
        self.most_cached = min(context, len(self.window) + max_tokens)
        self.proposer: Proposer | None = None
        self.constraint: Constraint | None = form.constraint
        self._parser, self._parse, self._whole = form.parser, form.parse, False
        self._forced = deque(form.constraint.forced() if form.constraint else ())
        self.cache: KVCache | None = None
        self.branches: set[int] = set()  # where other prompts part from this one, for a cache that needs snapshots
        self.tokens: list[int] = []
        self.logprobs = None if logprobs is None else Logprobs(logprobs)
        self.pieces: deque[Piece] = deque()  # that nobody has taken yet
        self.finish_reason: FinishReason | None = None if max_tokens else "length"
        self.error: Exception | None = None
        self.done = not max_tokens  # set last, so that another thread sees all the rest first
        self._max_tokens, self._ends = max_tokens, ends
        self._sampler, self._decoder, self._stops = sampler, decoder, stops
        self._text: list[str] = []

    @property
    def top(self) -> int:
        """See `Chunk.top`."""
        return self._sampler.top if self.constraint is None and self.logprobs is None else 0

    def slide(self) -> None:
        """Forget the older half of a window that has outgrown the context.

        Every cached key has seen the tokens that go, so the rest is read again. Dropping half at once makes that
        one token read for each token written.
        """
        assert self.cache is not None
        count = len(self.window) - max(self._context // 2, self._kept + 1)
        self.cache.trim(0)
        self.branches.clear()
        del self.window[self._kept : self._kept + count]
        self.tokens_forgotten += count

    def advance(self, logits: np.ndarray) -> None:
        """Take the next token from the logits after the window."""
        token = self._sampler.draw(logits) if self.constraint is None else self._draw_within(self.constraint, logits)
        if self.logprobs is not None:
            self.logprobs.add(token, logits)
        self._append(token)

    def _draw_within(self, constraint: Constraint, logits: np.ndarray) -> int:
        sampler, parser = self._sampler, self._parser
        if self._forced:
            token = self._forced.popleft()
        elif sampler.greedy or (parser and (parser.is_thinking or (constraint.loose and parser.is_free))):
            if constraint.accept(token := sampler.draw(logits)):
                return token
            token = sampler.draw_again(logits, constraint.mask())
        else:
            token = sampler.draw(logits, constraint.mask())
        return _accepted(constraint, token)

    def fast_forward(self) -> None:
        """Add the tokens that are forced, for the next step to read at once. Scoring them would take their logits."""
        if not self._forced or self.logprobs is not None or self.done or self.constraint is None:
            return
        if self.cache is not None:
            self.cache.trim(len(self.window) - 1)  # past that, it may hold wrong guesses
        for _ in range(min(_MOST_FORCED, self._context + 1 - len(self.window))):
            if self._forced and not self.done:
                self._append(_accepted(self.constraint, self._forced.popleft()))

    def _append(self, token: int) -> None:
        self._sampler.take(token)
        self.tokens.append(token)
        self.window.append(token)
        text = "" if (ended := token in self._ends) else self._decoder.add(token)
        if self.constraint is not None and not (ended or self._forced):
            ended = self.constraint.exhausted()
            self._forced.extend(() if ended else self.constraint.forced())
        last, stops = ended or len(self.tokens) >= self._max_tokens, self._stops
        if self._parser is None:
            self._add_content(text + stops.stand_ins.get(token, "") if stops.active else text)
        else:
            marked = self._parser.stand_ins.get(token) or text + stops.stand_ins.get(token, "")
            self.reasoning_tokens += self._parser.is_thinking
            for piece in self._parser.add(marked, last):
                if not stops.stopped:
                    self._add_content(piece) if isinstance(piece, str) else self.pieces.append(piece)
        if last or stops.stopped:
            self._whole = ended and not stops.stopped
            called = self._whole and self.tool_calls
            self.finish_reason = "tool_calls" if called else "stop" if ended or stops.stopped else "length"
            self._give(stops.held)
            self.done = True

    def _add_content(self, text: str) -> None:
        self._give(self._stops.add(text) if self._stops.active else text)

    def _give(self, text: str) -> None:
        if text:
            self._text.append(text)
            self.pieces.append(text)

    def cancel(self) -> None:
        self.finish_reason, self.done = self.finish_reason or "stop", True

    def fail(self, error: Exception) -> None:
        self.error, self.done = error, True

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._parser.calls if self._parser else []

    def result(self) -> Generation:
        if self.error:
            raise self.error
        assert self.finish_reason
        text, parser = "".join(self._text), self._parser
        return Generation(
            text=text,
            tokens=self.tokens,
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_tokens,
            prompt_tokens_cut=self.prompt_tokens_cut,
            scores=[] if self.logprobs is None else list(self.logprobs.scores()),
            messages_dropped=self.messages_dropped,
            tokens_forgotten=self.tokens_forgotten,
            parsed=self._parsed(text),
            reasoning=parser.reasoning if parser else None,
            tool_calls=self.tool_calls,
        )

    def _parsed(self, text: str) -> Any:
        if self._parse is None or not self._whole or self.finish_reason != "stop":
            return None
        try:
            return self._parse(text)
        except (ValueError, RecursionError) as error:  # a class's own validators are no part of its schema
            log.warning(f"A reply fits its schema, but cannot be parsed: {error}")
            return None


class Answered(Request):
    """A reply that is whole before any step: an extractor's, or a sheet's."""

    def __init__(self, text: str, prompt_tokens: int, messages_dropped: int) -> None:
        self.prompt_tokens, self.messages_dropped = prompt_tokens, messages_dropped
        self.prompt_tokens_cut = self.tokens_forgotten = 0
        self.tokens, self.pieces, self._text = [], deque([text]), [text]
        self.reasoning_tokens = 0
        self.logprobs = self.error = self._parser = None
        self.finish_reason, self.done, self._whole, self._parse = "stop", True, True, json.loads


def _accepted(constraint: Constraint, token: int) -> int:
    if not constraint.accept(token):
        raise UserError("The reply cannot be held to its format with this model's tokens.")
    return token
