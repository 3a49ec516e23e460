"""Written text as OpenAI's completions and chat completions, whole or as a stream of events."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from lmkiln.engine.request import Request, TokenScore
from lmkiln.errors import UserError
from lmkiln.server.driver import Ticket
from lmkiln.server.errors import Refusal
from lmkiln.tokenizer import Tokenizer


@dataclass
class Choice:
    """One sequence, and how much of it has been sent."""

    request: Request
    echo: str = ""
    echo_scores: list[TokenScore] = field(default_factory=list)  # the first has no probability
    scored: int = 0
    offset: int = 0
    started: bool = False
    finished: bool = False


class Reply(Response):
    def __init__(
        self,
        ticket: Ticket,
        choices: Sequence[Choice],
        tokenizer: Tokenizer,
        *,
        model: str,
        chat: bool,
        logprobs: bool,
        prompt_tokens: int,
        stream_usage: bool,
        on_end: Callable[[int, int], None],
    ) -> None:
        super().__init__()
        self._ticket, self._choices, self._tokenizer = ticket, choices, tokenizer
        self._chat, self._logprobs, self._stream_usage, self._on_end = chat, logprobs, stream_usage, on_end
        self._prompt_tokens = prompt_tokens
        kind = f"chat.completion{'.chunk' * ticket.streaming}" if chat else "text_completion"
        self._head = {
            "id": f"{'chat' * chat}cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_when_gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._ticket.cancel()

        watcher = asyncio.create_task(cancel_when_gone())
        try:
            if self._ticket.streaming:
                await self._stream(send)
            else:
                await self._ticket.news.wait()
                failure = self._failure()
                whole = {"choices": self._new_parts(), "usage": self._usage()}
                await (failure.response() if failure else JSONResponse(self._head | whole))(scope, receive, send)
        finally:
            watcher.cancel()
            self._ticket.cancel()
            self._on_end(self._prompt_tokens, self._usage()["completion_tokens"])

    async def _stream(self, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        head, over = self._head | ({"usage": None} if self._stream_usage else {}), False
        while not over:
            await self._ticket.news.wait()
            self._ticket.news.clear()
            over = self._ticket.done
            events = [head | {"choices": [part]} for part in self._new_parts()]
            if over and (failure := self._failure()):
                events.append(failure.body())
            elif over and self._stream_usage:
                events.append(head | {"choices": [], "usage": self._usage()})
            text = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n" * over
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not over})

    def _failure(self) -> Refusal | None:
        error = next((choice.request.error for choice in self._choices if choice.request.error), None)
        if error is None:
            return None
        return Refusal(
            500, str(error) if isinstance(error, UserError) else f"The engine failed: {type(error).__name__}."
        )

    def _usage(self) -> dict[str, int]:
        written = sum(len(choice.request.tokens) for choice in self._choices)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": written,
            "total_tokens": self._prompt_tokens + written,
        }

    def _new_parts(self) -> list[dict[str, Any]]:
        """What each choice has written since the last call."""
        parts = []
        for index, choice in enumerate(self._choices):
            request, done = choice.request, choice.request.done  # read first: the engine goes on meanwhile
            if choice.finished or not (done or request.pieces):
                continue
            text = "".join(request.pieces.popleft() for _ in range(len(request.pieces)))
            scores = request.scores[choice.scored :]
            choice.scored += len(scores)
            if not choice.started:
                text, scores = choice.echo + text, choice.echo_scores + scores
            part: dict[str, Any] = {
                "index": index,
                "finish_reason": request.finish_reason if done else None,
                "logprobs": None,
            }
            if self._logprobs:
                part["logprobs"] = self._chat_scores(scores) if self._chat else self._text_scores(scores, choice)
            if not self._chat:
                part["text"] = text
            elif self._ticket.streaming:
                part["delta"] = {"content": text} | ({} if choice.started else {"role": "assistant"})
            else:
                part["message"] = {"role": "assistant", "content": text, "refusal": None}
            choice.started, choice.finished = True, done
            parts.append(part)
        return parts

    def _spelling(self, token: int) -> str:
        return self._tokenizer.readable([token])[0]

    def _chat_scores(self, scores: Sequence[TokenScore]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {
                "token": self._spelling(token),
                "logprob": logprob,
                "bytes": list(self._tokenizer.token_bytes(token)),
            }

        content = [
            entry(score.token, score.logprob) | {"top_logprobs": [entry(*each) for each in score.top]}
            for score in scores
        ]
        return {"content": content, "refusal": None}

    def _text_scores(self, scores: Sequence[TokenScore], choice: Choice) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for score in scores:
            known = score.logprob == score.logprob
            top = {self._spelling(token): logprob for token, logprob in [*score.top, (score.token, score.logprob)]}
            values = (
                self._spelling(score.token),
                score.logprob if known else None,
                top if known else None,
                choice.offset,
            )
            for column, value in zip(found.values(), values, strict=True):
                column.append(value)
            choice.offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(score.token))
        return found
