"""What the server does for each kind of request."""

import base64
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

from anyio import CapacityLimiter, move_on_after, to_thread
from pydantic_core import to_json
from starlette.responses import Response

from lmkiln.engine.request import Answered
from lmkiln.evaluation.decisions import decide
from lmkiln.match.conversation import answer_in_chat, reply_text
from lmkiln.match.faq import Faq
from lmkiln.match.results import Matches
from lmkiln.model import Model
from lmkiln.server import about, limits, markdown, schemas
from lmkiln.server.completions import CompletionReply
from lmkiln.server.driver import Driver, Ticket
from lmkiln.server.errors import ApiError, busy
from lmkiln.server.generation import GenerationJob
from lmkiln.server.logprobs import LogprobWriter
from lmkiln.server.metrics import Metrics
from lmkiln.server.replies import Choice, Reply, Work
from lmkiln.server.responses import ResponsesReply, as_chat

Result = TypeVar("Result")

_HEALTH_SECONDS = 0.5  # for a look at the sheet's files; after an edit, indexing goes on in the background
_FOREIGN_IDS = (
    "input holds token ids, which as a rule are OpenAI's and mean nothing to this model. Send text: in LangChain, use "
    "OpenAIEmbeddings(check_embedding_ctx_length=False). If they are this model's ids, add own_token_ids: true."
)


class Service:
    def __init__(self, model: Model | None, faq: Faq | None, embedder: Model | None, invent: bool = False) -> None:
        """With `invent`, the model writes the answers that the sheet does not have."""
        self.model, self.faq, self._invent = model, faq, invent
        self.embedder = embedder or (faq.embedder if faq is not None else None) or model
        writes = model and (model.checkpoint.manifest.writes or model.checkpoint.manifest.extracts)
        self.driver = Driver(model.scheduler) if model and writes else None
        self.metrics = Metrics(self.driver.scheduler if self.driver else None)
        self._models = {
            each.short_name: each
            for each in (model, self.embedder, faq.other_languages_embedder if faq is not None else None)
            if each
        }
        self._started, self._jobs, self._threads = int(time.time()), 0, CapacityLimiter(4)
        self._inspecting = CapacityLimiter(1)  # each one can take hundreds of megabytes
        self._watching, self._sheet_is_stale = CapacityLimiter(1), False

    async def _compute(
        self, work: Callable[[], Result], threads: CapacityLimiter | None = None, most: int | None = None
    ) -> Result:
        if self._jobs >= (most or limits.JOBS):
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

    async def health(self) -> dict[str, str]:
        """Anyone may ask, so it gives no path or cell. The log has those."""
        faq = self.faq
        if faq is not None and self._watching.available_tokens:
            with move_on_after(_HEALTH_SECONDS):
                problem = await to_thread.run_sync(lambda: faq.problem, limiter=self._watching, abandon_on_cancel=True)
                self._sheet_is_stale = problem is not None
        if self._sheet_is_stale:
            return {
                "status": "degraded",
                "sheet": "It cannot be read, so its last good version is in use. See the log.",
            }
        return {"status": "ok"}

    def _writer(self) -> Model:
        if self.model is None or self.driver is None:
            raise ApiError(400, "This server has no model that writes text.", "model")
        return self.model

    def tokenizer_info(self) -> dict[str, str | None]:
        """This and the next two are as in vLLM. lm-eval looks for them, and then needs no tokenizer of its own."""
        tokenizer = self._writer().tokenizer
        return {"eos_token": None, "chat_template": tokenizer.special_tokens.chat_template, **tokenizer.named_tokens()}

    async def tokenize(self, body: schemas.Tokenizing) -> Response:
        model = self._writer()

        def work() -> dict[str, Any]:
            encode = model.tokenizer.encode_prompt if body.add_special_tokens else model.tokenizer.encode
            tokens = encode(body.prompt, special=True)
            return {"count": len(tokens), "max_model_len": model.spec.context, "tokens": tokens}

        return await self._answer(work)

    async def detokenize(self, body: schemas.Detokenizing) -> Response:
        model = self._writer()
        return await self._answer(
            lambda: {"prompt": model.tokenizer.decode(body.tokens and model.prompt_tokens(body.tokens), special=True)}
        )

    def models(self) -> list[dict[str, Any]]:
        """A chat client takes the first, so a sheet that is served alone goes by its own name."""
        names = [*([self.faq.name] if self.faq is not None and self.model is None else []), *self._models]
        return [{"id": name, "object": "model", "created": self._started, "owned_by": "lmkiln"} for name in names]

    def about(self) -> dict[str, Any]:
        return about.describe(self.model, self.faq, self.embedder)

    async def render(self, body: schemas.Markdown) -> Response:
        return await self._answer(lambda: {"nodes": markdown.render(body.text)})

    async def complete(self, body: schemas.Completion | schemas.Chat) -> Reply:
        work, scored = await (self._chat(body) if isinstance(body, schemas.Chat) else self._write(body))
        logprobs = LogprobWriter(self._writer().tokenizer) if scored else None
        usage = bool(body.stream_options and body.stream_options.include_usage)
        return CompletionReply(_noted(work, body), isinstance(body, schemas.Chat), logprobs, usage)

    async def respond(self, body: schemas.Responses) -> Reply:
        work, _ = await self._chat(as_chat(body))
        return ResponsesReply(_noted(work, body), body)

    async def _chat(self, body: schemas.Chat) -> tuple[Work, bool]:
        if (faq := self.faq) is None or body.faq is False:
            return await self._write(body)
        if body.format() or body.must_call:
            raise ApiError(400, "A sheet's answers have no format, and call no tools. For the model, send faq: false.")
        found = await self._compute(lambda: _look_up(faq, body))
        if self._invent and found.outcome == "none":
            work, scored = await self._write(body)
            return work._replace(notes=work.notes | {"match": asdict(found)}), scored
        # No tokens are written, so the sampling settings and the token limit do not apply.
        requests = [Answered(reply_text(found), 0, 0) for _ in range(body.n or 1)]
        name, ticket = self.model.short_name if self.model else faq.name, Ticket(requests, bool(body.stream))
        return Work(ticket, list(map(Choice, requests)), name, 0, {"match": asdict(found)}, lambda *_: None), False

    async def _write(self, body: schemas.Completion | schemas.Chat) -> tuple[Work, bool]:
        """With whether the reply has log probabilities."""
        model, started = self._writer(), time.monotonic()
        job = GenerationJob(model, body)
        assert self.driver is not None
        self.driver.check_room(job.sequences)
        choices, prompt_tokens = job.prepare() if job.quick else await self._compute(job.prepare, most=limits.QUEUE)
        ticket = self.driver.submit([choice.request for choice in choices], bool(body.stream))

        def on_end(read: int, written: int) -> None:
            self.metrics.wrote(time.monotonic() - started, read, written)

        return Work(ticket, choices, model.short_name, prompt_tokens, job.notes, on_end), job.logprobs is not None

    async def decide(self, body: schemas.Decisions) -> Response:
        model = self._writer()

        def work() -> dict[str, Any]:
            answers, tokens = decide(model, body.state, body.questions)
            return {
                "model": model.short_name,
                "answers": answers,
                "usage": {"input_tokens": tokens, "output_tokens": 0},
            }

        return await self._answer(work)

    async def embed(self, body: schemas.Embeddings) -> Response:
        embedder, texts = self._models.get(body.model or "", self.embedder), schemas.as_list(body.input)
        if embedder is None:
            raise ApiError(400, "This server has no model to embed with.", "model")
        if not 0 < len(texts) <= limits.TEXTS:
            raise ApiError(400, f"input must hold 1 to {limits.TEXTS} texts.", "input")
        if body.dimensions not in (None, embedder.dimensions):
            raise ApiError(400, f"This model's vectors have {embedder.dimensions} dimensions.", "dimensions")
        if not (isinstance(texts[0], str) or body.own_token_ids):
            raise ApiError(400, _FOREIGN_IDS, "input")

        def work() -> dict[str, Any]:
            vectors, count = embedder.embed_and_count(texts, normalize=True, prompt_name=body.prompt_name)
            vectors = vectors.astype("<f4", copy=False)
            encoded = (
                base64.b64encode(row).decode() if body.encoding_format == "base64" else row.tolist() for row in vectors
            )
            data = [
                {"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(encoded)
            ]
            return _notes(body) | {
                "object": "list",
                "data": data,
                "model": embedder.short_name,
                "usage": {"prompt_tokens": count, "total_tokens": count},
            }

        return await self._answer(work)

    async def match(self, body: schemas.Matching) -> Response:
        if (faq := self.faq) is None:
            raise ApiError(400, "This server has no sheet to match against. Start it with --faq FILE.")
        query, top = body.query, body.top
        return await self._answer(
            lambda: faq.match(query, top) if isinstance(query, str) else {"results": faq.match(query, top)}
        )

    async def classify(self, body: schemas.Classifying) -> Response:
        if (model := self.model) is None:
            raise ApiError(400, "This server has no model to classify with.")
        texts = body.input
        return await self._answer(
            lambda: model.classify(texts) if isinstance(texts, str) else {"results": model.classify(texts)}
        )

    async def rerank(self, body: schemas.Ranking) -> Response:
        """As llama-server has it: Jina's form for `documents`, and that of Hugging Face's TEI for `texts`."""
        if (model := self._models.get(body.model or "", self.model)) is None:
            raise ApiError(400, "This server has no model to rerank with.", "model")
        if (body.documents is None) == (body.texts is None):
            raise ApiError(400, "Give either documents or texts.", "documents")
        texts = [each if isinstance(each, str) else each.text for each in body.documents or body.texts or ()]
        if len(body.query) * len(texts) > limits.BODY_BYTES:
            raise ApiError(400, "The query is too long for so many texts.", "query")

        def work() -> Any:
            scores, count = model.pooler.rank(model.scheduler, [(body.query, text) for text in texts], body.truncate)
            best = [(index, float(scores[index])) for index in (-scores).argsort(kind="stable")[: body.top_n].tolist()]
            if body.texts:
                return [
                    {"index": at, "score": score} | ({"text": texts[at]} if body.return_text else {})
                    for at, score in best
                ]
            results = [
                {"index": at, "relevance_score": score}
                | ({"document": {"text": texts[at]}} if body.return_documents else {})
                for at, score in best
            ]
            usage = {"prompt_tokens": count, "total_tokens": count}
            return _notes(body) | {"model": model.short_name, "object": "list", "usage": usage, "results": results}

        return await self._answer(work)

    async def attention(self, body: schemas.Attention) -> Response:
        if (model := self.model) is None:
            raise ApiError(400, "This server has no model to look inside.")

        def work() -> dict[str, Any]:
            from lmkiln.inspection.capture import check_length  # it brings torch

            tokens = model.prompt_tokens(body.text)
            check_length(model.spec, len(tokens), limits.INSPECTED_TOKENS)
            return model.inspect(tokens).payload()

        return await self._answer(work, self._inspecting)


def _notes(body: schemas.Body) -> dict[str, Any]:
    return {"ignored_parameters": names} if (names := body.ignored()) else {}


def _noted(work: Work, body: schemas.Body) -> Work:
    ignored = [*body.ignored(), *work.notes.get("ignored_parameters", ())]
    return work._replace(notes=work.notes | {"ignored_parameters": ignored}) if ignored else work


def _look_up(faq: Faq, body: schemas.Chat) -> Matches:
    turns = [turn.message() for turn in body.messages[-3:]]
    if not turns or turns[-1]["role"] != "user":
        raise ApiError(400, "A sheet answers the last message, which must be the user's.", "messages")
    follows = [turn["role"] for turn in turns] == ["user", "assistant", "user"]
    return answer_in_chat(faq, turns[-1]["content"], (turns[0]["content"], turns[1]["content"]) if follows else None)
