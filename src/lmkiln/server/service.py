"""What the server does for each kind of request."""

import base64
import time
from collections.abc import Callable
from math import nan
from pathlib import Path
from typing import Any, TypeVar

from anyio import CapacityLimiter, to_thread
from pydantic_core import to_json
from starlette.responses import Response

from lmkiln.checkpoint import curve, read_metrics
from lmkiln.engine import reading
from lmkiln.engine.request import TokenScore, score_token
from lmkiln.formats import model_card
from lmkiln.match.faq import Faq
from lmkiln.model import Model
from lmkiln.server import limits, schemas
from lmkiln.server.driver import Driver
from lmkiln.server.errors import Refusal, busy
from lmkiln.server.metrics import Metrics
from lmkiln.server.replies import Choice, Reply
from lmkiln.tokenizer import CHARACTERS_PER_TOKEN

Result = TypeVar("Result")

_COMPLETION_TOKENS, _CHAT_TOKENS = 16, 1024  # if the request names no limit; the first is OpenAI's
_QUICK_CHARACTERS = 8000  # up to here, a prompt is tokenized without leaving the event loop
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop", "ignore_eos"}


class Service:
    def __init__(self, model: Model | None, faq: Faq | None, embedder: Model | None) -> None:
        self.model, self.faq, self.embedder = (
            model,
            faq,
            embedder or (faq.embedder if faq is not None else None) or model,
        )
        self.driver = Driver(model.scheduler) if model and model.spec.causal else None
        self.metrics = Metrics(self.driver.scheduler if self.driver else None)
        self._models = {each.short_name: each for each in (model, self.embedder) if each}
        self._started, self._jobs, self._threads = int(time.time()), 0, CapacityLimiter(4)
        self._inspecting = CapacityLimiter(1)  # each one can take hundreds of megabytes

    async def _compute(self, work: Callable[[], Result], threads: CapacityLimiter | None = None) -> Result:
        if self._jobs >= limits.JOBS:
            raise busy()
        self._jobs += 1
        try:
            return await to_thread.run_sync(work, limiter=threads or self._threads)
        finally:
            self._jobs -= 1

    async def _answer(self, work: Callable[[], Any], threads: CapacityLimiter | None = None) -> Response:
        """A reply can be megabytes of numbers, which the standard library writes several times as slowly."""
        body = await self._compute(lambda: to_json(work(), inf_nan_mode="null"), threads)
        return Response(body, media_type="application/json")

    def models(self) -> list[dict[str, Any]]:
        return [
            {"id": name, "object": "model", "created": self._started, "owned_by": "lmkiln"} for name in self._models
        ]

    def about(self) -> dict[str, Any]:
        """What the page needs to lay itself out."""
        model, shown = self.model, self.model or self.embedder
        metrics = read_metrics(Path(shown.name)) if shown and shown.checkpoint.manifest.training else []
        curves = {key: curve(metrics, key) for key in ("loss", "val_loss")}
        return {
            "name": shown.short_name if shown else "Questions and answers",
            "writes": self.driver is not None,
            "chats": bool(model and self.driver and model.tokenizer.markers.chat_template),
            "embeds": self.embedder is not None,
            "inspects": model is not None,
            "questions": None if self.faq is None else len(self.faq),
            "sampling": model and model.checkpoint.manifest.sampling.model_dump(),
            "facts": shown and model_card.facts(shown.checkpoint) | {"Runs as": str(shown.runtime)},
            "curves": {key: points[:: len(points) // 500 + 1] for key, points in curves.items()},
        }

    async def write(self, body: schemas.Completion | schemas.Chat) -> Reply:
        if self.model is None or self.driver is None:
            raise Refusal(400, "This server has no model that writes text.", "model")
        model, started, copies = self.model, time.monotonic(), body.n or 1
        given: list[Any] = [body.messages] if isinstance(body, schemas.Chat) else schemas.as_list(body.prompt or "")
        if len(given) * copies > limits.SEQUENCES:
            raise Refusal(400, f"Prompts times n may be at most {limits.SEQUENCES}.", "prompt")
        self.driver.check_room(len(given) * copies)
        limits_given = {limit for limit in (body.max_tokens, body.max_completion_tokens) if limit is not None}
        if len(limits_given) > 1:
            raise Refusal(400, "max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        if isinstance(body, schemas.Chat):
            if body.top_logprobs and not body.logprobs:
                raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
            messages = [turn.message() for turn in body.messages]
            size, echo = sum(len(message["content"]) + 20 for message in messages), False
            most, logprobs = (
                next(iter(limits_given), _CHAT_TOKENS),
                (body.top_logprobs or 0) if body.logprobs else None,
            )
            lengths = [len(message["content"]) for message in messages[-1:]]
        else:
            lengths, echo = list(map(len, given)), bool(body.echo)
            size, most, logprobs = sum(lengths), next(iter(limits_given), _COMPLETION_TOKENS), body.logprobs
        too_long = Refusal(
            400,
            f"The prompt is longer than this model's context of {model.spec.context} tokens.",
            "messages" if isinstance(body, schemas.Chat) else "prompt",
            "context_length_exceeded",
        )
        if max(lengths, default=0) > CHARACTERS_PER_TOKEN * model.spec.context:
            raise too_long

        def prepare() -> tuple[list[Choice], int]:
            prompts = (
                [model.chat_prompt(messages, most)]
                if isinstance(body, schemas.Chat)
                else list(map(model.prompt_tokens, given))
            )
            if max(map(len, prompts)) > model.spec.context:
                raise too_long
            options: Any = body.model_dump(include=_SAMPLING) | {"max_tokens": most, "logprobs": logprobs}
            choices = []
            for prompt, tokens in zip(given, prompts, strict=True):
                text = "" if not echo else prompt if isinstance(prompt, str) else model.tokenizer.decode(tokens)
                scores = _prompt_scores(model, tokens, logprobs) if echo and logprobs is not None else []
                for copy in range(copies):
                    seed = None if body.seed is None else body.seed + copy
                    choices.append(Choice(model.request(tokens, seed=seed, **options), text, scores))
            return choices, sum(map(len, prompts))

        slow = size > _QUICK_CHARACTERS or (echo and logprobs is not None)
        choices, prompt_tokens = await self._compute(prepare) if slow else prepare()
        return Reply(
            self.driver.submit([choice.request for choice in choices], bool(body.stream)),
            choices,
            model.tokenizer,
            model=model.short_name,
            chat=isinstance(body, schemas.Chat),
            logprobs=logprobs is not None,
            prompt_tokens=prompt_tokens,
            stream_usage=bool(body.stream_options and body.stream_options.include_usage),
            on_end=lambda *counts: self.metrics.wrote(time.monotonic() - started, *counts),
        )

    async def embed(self, body: schemas.Embeddings) -> Response:
        embedder, texts = self._models.get(body.model or "", self.embedder), schemas.as_list(body.input)
        if embedder is None:
            raise Refusal(400, "This server has no model to embed with.", "model")
        if not 0 < len(texts) <= limits.TEXTS:
            raise Refusal(400, f"input must hold 1 to {limits.TEXTS} texts.", "input")
        if body.dimensions not in (None, embedder.spec.width):
            raise Refusal(400, f"This model's vectors have {embedder.spec.width} dimensions.", "dimensions")

        def work() -> dict[str, Any]:
            ids = embedder.embedding_tokens(texts)[0]
            vectors, count = embedder.embed(ids).astype("<f4"), sum(map(len, ids))
            encoded = (
                base64.b64encode(row).decode() if body.encoding_format == "base64" else row.tolist() for row in vectors
            )
            data = [
                {"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(encoded)
            ]
            return {
                "object": "list",
                "data": data,
                "model": embedder.short_name,
                "usage": {"prompt_tokens": count, "total_tokens": count},
            }

        return await self._answer(work)

    async def match(self, body: schemas.Matching) -> Response:
        if (faq := self.faq) is None:
            raise Refusal(400, "This server has no sheet to match against. Start it with --faq FILE.")
        query, top = body.query, body.top
        return await self._answer(
            lambda: faq.match(query, top) if isinstance(query, str) else {"results": faq.match(query, top)}
        )

    async def attention(self, body: schemas.Attention) -> Response:
        if (model := self.model) is None:
            raise Refusal(400, "This server has no model to look inside.")
        tokens = model.prompt_tokens(body.text[: CHARACTERS_PER_TOKEN * limits.INSPECTED_TOKENS + 1])
        if len(tokens) > limits.INSPECTED_TOKENS or len(body.text) > CHARACTERS_PER_TOKEN * limits.INSPECTED_TOKENS:
            raise Refusal(400, f"The text may have at most {limits.INSPECTED_TOKENS} tokens.", "text")
        return await self._answer(lambda: model.inspect(tokens).payload(), self._inspecting)


def _prompt_scores(model: Model, tokens: list[int], top: int) -> list[TokenScore]:
    if max(tokens) >= model.scheduler.choices:
        raise Refusal(400, "The prompt has tokens that this model gives no probability.", "prompt")
    rows = (row for some in reading.read(model.scheduler, tokens[:-1]) for row in some)
    return [
        TokenScore(tokens[0], nan, []),
        *(score_token(row, token, top) for row, token in zip(rows, tokens[1:], strict=True)),
    ]
