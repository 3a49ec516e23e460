"""From a request for a completion or a chat to the engine's requests."""

from math import nan
from typing import Any

from lmkiln.engine import reading
from lmkiln.engine.request import TokenScore, score_token
from lmkiln.model import Model
from lmkiln.server import limits, schemas
from lmkiln.server.errors import Refusal
from lmkiln.server.replies import Choice
from lmkiln.tokenizer import CHARACTERS_PER_TOKEN

_COMPLETION_TOKENS, _CHAT_TOKENS = 16, 1024  # if the request names no limit; the first is OpenAI's
_QUICK_CHARACTERS = 8000
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop", "ignore_eos"}


class Order:
    """What either kind of body asks for. Making one does the checks that need no tokenizing."""

    def __init__(self, model: Model, body: schemas.Completion | schemas.Chat) -> None:
        self._model, self._body, self._copies = model, body, body.n or 1
        self.chat = isinstance(body, schemas.Chat)
        self._prompts: list[Any]
        if isinstance(body, schemas.Chat):
            if body.top_logprobs and not body.logprobs:
                raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
            messages = [turn.message() for turn in body.messages]
            self._prompts, self._echo = [messages], False
            self.logprobs = (body.top_logprobs or 0) if body.logprobs else None
            size = sum(len(message["content"]) + 20 for message in messages)
            longest = len(messages[-1]["content"]) if messages else 0  # earlier turns can be dropped
        else:
            self._prompts = schemas.as_list(body.prompt or "")
            self._echo, self.logprobs = bool(body.echo), body.logprobs
            size, longest = sum(map(len, self._prompts)), max(map(len, self._prompts))
        self.sequences = len(self._prompts) * self._copies
        if self.sequences > limits.SEQUENCES:
            raise Refusal(400, f"Prompts times n may be at most {limits.SEQUENCES}.", "prompt")
        given = {limit for limit in (body.max_tokens, body.max_completion_tokens) if limit is not None}
        if len(given) > 1:
            raise Refusal(400, "max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        self._max_tokens = next(iter(given), _CHAT_TOKENS if self.chat else _COMPLETION_TOKENS)
        self._check_length(longest / CHARACTERS_PER_TOKEN)
        self._scores_prompt = self._echo and self.logprobs is not None
        self.quick = size <= _QUICK_CHARACTERS and not self._scores_prompt  # enough for the event loop

    def _check_length(self, tokens: float) -> None:
        if tokens > (context := self._model.spec.context):
            message = f"The prompt is longer than this model's context of {context} tokens."
            raise Refusal(400, message, "messages" if self.chat else "prompt", "context_length_exceeded")

    def prepare(self) -> tuple[list[Choice], int]:
        """Each choice, and the number of tokens in the prompts."""
        model, seed, most = self._model, self._body.seed, self._max_tokens
        encoded = [model.chat_prompt(each, most) if self.chat else model.prompt_tokens(each) for each in self._prompts]
        self._check_length(max(map(len, encoded)))
        options: Any = self._body.model_dump(include=_SAMPLING) | {"max_tokens": most, "logprobs": self.logprobs}
        choices = []
        for prompt, tokens in zip(self._prompts, encoded, strict=True):
            echo = "" if not self._echo else prompt if isinstance(prompt, str) else model.tokenizer.decode(tokens)
            scores = _prompt_scores(model, tokens, self.logprobs or 0) if self._scores_prompt else []
            for copy in range(self._copies):
                request = model.request(tokens, seed=None if seed is None else seed + copy, **options)
                choices.append(Choice(request, echo, scores))
        return choices, sum(map(len, encoded))


def _prompt_scores(model: Model, tokens: list[int], top: int) -> list[TokenScore]:
    if max(tokens) >= model.scheduler.choices:
        raise Refusal(400, "The prompt has tokens that this model gives no probability.", "prompt")
    rows = (row for some in reading.read(model.scheduler, tokens[:-1]) for row in some)
    return [
        TokenScore(tokens[0], nan, []),
        *(score_token(row, token, top) for row, token in zip(rows, tokens[1:], strict=True)),
    ]
