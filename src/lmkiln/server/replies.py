"""The HTTP reply to requests that are being written, whole or as a stream of events."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from lmkiln.engine.logprobs import Logprobs
from lmkiln.engine.reply_parser import Piece
from lmkiln.engine.request import Request
from lmkiln.errors import UserError
from lmkiln.server.driver import Ticket
from lmkiln.server.errors import ApiError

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

    def take(self) -> list[Piece]:
        return [self.request.pieces.popleft() for _ in range(len(self.request.pieces))]


class Work(NamedTuple):
    """What is being written for one HTTP request."""

    ticket: Ticket
    choices: Sequence[Choice]
    model: str
    prompt_tokens: int
    notes: dict[str, Any]  # fields of our own for the reply
    on_end: Callable[[int, int], None]  # gets the numbers of tokens in the prompts and in the replies

    @property
    def written(self) -> int:
        return sum(len(choice.request.tokens) for choice in self.choices)


class Reply(Response):
    """A subclass words it for one API."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work, self._ticket, self._client_left = work, work.ticket, False

    def whole(self) -> dict[str, Any] | Iterator[str]:
        """The body, or if it may be very long, its JSON in parts."""
        raise NotImplementedError

    def events(self, over: bool) -> Iterable[str]:
        """The text of the events for what has been written since the last call."""
        raise NotImplementedError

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
            self._work.on_end(self._work.prompt_tokens, self._work.written)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._ticket.news.wait()
        if failure := self._failure():
            return await failure.response()(scope, receive, send)
        if isinstance(whole := self.whole(), dict):
            return await JSONResponse(whole)(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        return await self._send(send, whole, last=True)

    async def _stream(self, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        over = False
        while not over:
            await self._ticket.news.wait()
            self._ticket.news.clear()
            over = self._ticket.done
            await self._send(send, self.events(over), over)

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
        error = next((choice.request.error for choice in self._work.choices if choice.request.error), None)
        if error is None:
            return None
        return ApiError(
            500, str(error) if isinstance(error, UserError) else f"The engine failed: {type(error).__name__}."
        )
