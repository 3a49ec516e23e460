"""Written text as OpenAI's completions and chat completions."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from lmkiln.engine.reply_parser import CallPart, Piece, Thought
from lmkiln.server.logprobs import LogprobWriter, Span, json_parts
from lmkiln.server.replies import Choice, Reply, Work


def _calls(pieces: Sequence[Piece]) -> list[dict[str, Any]]:
    calls: dict[int, dict[str, Any]] = {}
    for number, call_id, name, arguments in (piece for piece in pieces if isinstance(piece, CallPart)):
        call = calls.setdefault(number, {"index": number, "function": {"arguments": ""}})
        call["function"]["arguments"] += arguments
        if name is not None:
            call |= {"id": call_id, "type": "function", "function": {"name": name} | call["function"]}
    return list(calls.values())


class CompletionReply(Reply):
    def __init__(self, work: Work, chat: bool, logprobs: LogprobWriter | None, stream_usage: bool) -> None:
        super().__init__(work)
        self._chat, self._logprobs, self._stream_usage = chat, logprobs, stream_usage
        kind = "chat.completion.chunk" if work.ticket.streaming else "chat.completion"
        self._head = work.notes | {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": work.model,
        }

    def whole(self) -> dict[str, Any] | Iterator[str]:
        whole = self._head | {"choices": self._new_parts(), "usage": self._usage()}
        return whole if self._logprobs is None else json_parts(whole)

    def events(self, over: bool) -> Iterator[str]:
        head = self._head | ({"usage": None} if self._stream_usage else {})
        events = [head | {"choices": [part]} for part in self._new_parts()]
        if over and (failure := self._failure()):
            events.append(failure.body())
        elif over and self._stream_usage:
            events.append(head | {"choices": [], "usage": self._usage()})
        for event in events:
            yield "data: "
            yield from json_parts(event) if self._logprobs else [json.dumps(event)]
            yield "\n\n"
        if over:
            yield "data: [DONE]\n\n"

    def _usage(self) -> dict[str, int]:
        read, written = self._work.prompt_tokens, self._work.written
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _new_parts(self) -> list[dict[str, Any]]:
        """What each choice has written since the last call."""
        parts = []
        for index, choice in enumerate(self._work.choices):
            request, done = choice.request, choice.request.done  # read first: the engine goes on meanwhile
            if choice.finished or not (done or request.pieces):
                continue
            pieces = choice.take()
            text = "".join(piece for piece in pieces if isinstance(piece, str))
            part: dict[str, Any] = {
                "index": index,
                "finish_reason": request.finish_reason if done else None,
                "logprobs": self._new_logprobs(choice, index),
            }
            if self._chat:
                part["delta" if self._ticket.streaming else "message"] = self._message(choice, text, pieces)
            else:
                part["text"] = text if choice.started else choice.echo + text
            if done:
                unread = {"messages_dropped": request.messages_dropped, "tokens_forgotten": request.tokens_forgotten}
                part |= {name: count for name, count in unread.items() if count}
            choice.started, choice.finished = True, done
            parts.append(part)
        return parts

    def _message(self, choice: Choice, text: str, pieces: Sequence[Piece]) -> dict[str, Any]:
        calls, reasoning = _calls(pieces), "".join(piece.text for piece in pieces if isinstance(piece, Thought))
        message: dict[str, Any] = {} if choice.started else {"role": "assistant"}
        if not self._ticket.streaming:  # a call that was cut off is no call
            calls = [call for call in calls if call.pop("index") < len(choice.request.tool_calls)]
            message["refusal"] = None
        message["content"] = None if calls and not text else text
        return message | {
            name: each for name, each in (("reasoning_content", reasoning), ("tool_calls", calls)) if each
        }

    def _new_logprobs(self, choice: Choice, index: int) -> dict[str, Any] | None:
        written = choice.request.logprobs
        if self._logprobs is None or written is None:
            return None
        spans = [Span(written, choice.scored, len(written))]
        choice.scored = spans[0].end
        if choice.echo_logprobs is not None and not choice.started:
            spans.insert(0, Span(choice.echo_logprobs, 0, len(choice.echo_logprobs)))
        return self._logprobs.for_chat(spans) if self._chat else self._logprobs.for_completion(spans, index)
