"""Written text as OpenAI's completions and chat completions, whole or as a stream of events."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from lmkiln.engine.logprobs import Logprobs
from lmkiln.engine.request import Request
from lmkiln.errors import UserError
from lmkiln.server.driver import Ticket
from lmkiln.server.errors import ApiError
from lmkiln.server.logprobs import LogprobWriter, Span, json_parts

_PART_CHARACTERS = 1 << 15  # after this much of a reply, other clients get a turn


@dataclass
class Choice:
    """One sequence, and how much of it has been sent."""

    request: Request
    echo: str = ""
    echo_logprobs: Logprobs | None = None
    scored: int = 0
    started: bool = False
    finished: bool = False


def reply_head(model: str, chat: bool, streaming: bool) -> dict[str, Any]:
    return {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": "text_completion" if not chat else "chat.completion.chunk" if streaming else "chat.completion",
        "created": int(time.time()),
        "model": model,
    }


class Reply(Response):
    def __init__(
        self,
        ticket: Ticket,
        choices: Sequence[Choice],
        *,
        model: str,
        chat: bool,
        logprobs: LogprobWriter | None,
        prompt_tokens: int,
        stream_usage: bool,
        notes: dict[str, Any],
        on_end: Callable[[int, int], None],
    ) -> None:
        super().__init__()
        self._ticket, self._choices = ticket, choices
        self._chat, self._logprobs, self._stream_usage, self._on_end = chat, logprobs, stream_usage, on_end
        self._prompt_tokens, self._client_left = prompt_tokens, False
        self._head = notes | reply_head(model, chat, ticket.streaming)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_when_gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._client_left = True
            self._ticket.cancel()

        watcher = asyncio.create_task(cancel_when_gone())
        try:
            await (self._stream(send) if self._ticket.streaming else self._whole(scope, receive, send))
        finally:
            watcher.cancel()
            self._ticket.cancel()
            self._on_end(self._prompt_tokens, self._usage()["completion_tokens"])

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._ticket.news.wait()
        if failure := self._failure():
            return await failure.response()(scope, receive, send)
        whole = self._head | {"choices": self._new_parts(), "usage": self._usage()}
        if self._logprobs is None:
            return await JSONResponse(whole)(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        return await self._send(send, json_parts(whole), last=True)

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
            await self._send(send, self._event_texts(events, over), over)

    def _event_texts(self, events: Iterable[dict[str, Any]], last: bool) -> Iterator[str]:
        for event in events:
            yield "data: "
            yield from json_parts(event) if self._logprobs else [json.dumps(event)]
            yield "\n\n"
        if last:
            yield "data: [DONE]\n\n"

    async def _send(self, send: Send, texts: Iterable[str], last: bool) -> None:
        waiting = ""
        for text in texts:
            waiting += text
            if len(waiting) > _PART_CHARACTERS:
                await send({"type": "http.response.body", "body": waiting.encode(), "more_body": True})
                await asyncio.sleep(0)
                waiting = ""
                if self._client_left:
                    break
        await send({"type": "http.response.body", "body": waiting.encode(), "more_body": not last})

    def _failure(self) -> ApiError | None:
        error = next((choice.request.error for choice in self._choices if choice.request.error), None)
        if error is None:
            return None
        return ApiError(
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
            part: dict[str, Any] = {
                "index": index,
                "finish_reason": request.finish_reason if done else None,
                "logprobs": self._new_logprobs(choice, index),
            }
            if not self._chat:
                part["text"] = text if choice.started else choice.echo + text
            elif self._ticket.streaming:
                part["delta"] = {"content": text} | ({} if choice.started else {"role": "assistant"})
            else:
                part["message"] = {"role": "assistant", "content": text, "refusal": None}
            if done:
                unread = {"messages_dropped": request.messages_dropped, "tokens_forgotten": request.tokens_forgotten}
                part |= {name: count for name, count in unread.items() if count}
            choice.started, choice.finished = True, done
            parts.append(part)
        return parts

    def _new_logprobs(self, choice: Choice, index: int) -> dict[str, Any] | None:
        written = choice.request.logprobs
        if self._logprobs is None or written is None:
            return None
        spans = [Span(written, choice.scored, len(written))]
        choice.scored = spans[0].end
        if choice.echo_logprobs is not None and not choice.started:
            spans.insert(0, Span(choice.echo_logprobs, 0, len(choice.echo_logprobs)))
        return self._logprobs.for_chat(spans) if self._chat else self._logprobs.for_completion(spans, index)
