"""OpenAI's Responses API, with nothing stored: a request is a chat, and its reply a list of items."""

import json
import time
import uuid
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from pydantic import ValidationError

from lmkiln.engine.reply_parser import CallPart, Piece, Thought
from lmkiln.server import schemas
from lmkiln.server.errors import ApiError
from lmkiln.server.replies import Reply, Work

_SHARED = {"temperature", "top_p", "top_k", "seed", "stream", "faq", "chat_template_kwargs"}
_TOOLS = {"tools", "tool_choice", "parallel_tool_calls"}
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text")

Item = dict[str, Any]


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    if not all(isinstance(part, dict) for part in parts):
        raise ApiError(400, "An item's content is a text, or a list of parts.", "input")
    parts = [part | {"type": "text"} if part.get("type") in _TEXT_PARTS else part for part in parts]
    return schemas.joined_text(parts)


def _messages(items: list[Item]) -> list[Item]:
    """The reasoning, text and calls of one turn are separate items, and one message."""
    messages: list[Item] = []

    def reply(*free: str) -> Item:
        """The assistant's turn that is under way, if it has none of these yet."""
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & free:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item.get("type", "message"):
            case "message" if item.get("role") == "assistant":
                reply("content", "tool_calls")["content"] = _text(item.get("content"))
            case "message":
                messages.append({"role": item.get("role"), "content": _text(item.get("content"))})
            case "reasoning":
                thought = _text(item.get("content") or item.get("summary"))
                reply("content", "tool_calls", "reasoning_content")["reasoning_content"] = thought
            case "function_call":
                reply().setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": item})
            case "function_call_output":
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": _text(item.get("output"))}
                )
            case other:
                raise ApiError(400, f"Items of the type {str(other)[:40]!r} are not supported.", "input")
    return messages


def as_chat(body: schemas.Responses) -> schemas.Chat:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    fields = body.model_dump(include=_SHARED | _TOOLS) | {
        "messages": system + _messages(items),
        "max_tokens": body.max_output_tokens,
        "response_format": (body.text or {}).get("format"),
        "reasoning_effort": (body.reasoning or {}).get("effort"),
    }
    try:
        return schemas.Chat.model_validate(fields)
    except ValidationError as error:
        raise schemas.refusal(error) from None


def _kind(piece: Piece) -> str | int:
    return piece.number if isinstance(piece, CallPart) else "reasoning" if isinstance(piece, Thought) else "message"


class ResponsesReply(Reply):
    def __init__(self, work: Work, body: schemas.Responses) -> None:
        super().__init__(work)
        self._request, self._items, self._sent = work.choices[0].request, list[Item](), 0
        self._open: str | int | None = None  # the kind of the last item, while it may still grow
        asked = body.model_dump(include={*_TOOLS, "instructions", "max_output_tokens", "temperature", "top_p", "text"})
        self._head = work.notes | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": work.model,
            **asked,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "metadata": body.metadata or {},
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    def whole(self) -> Item:
        *_, (_, last) = self._news(over=True)
        response: Item = last["response"]
        # A call that was cut off is no call.
        kept = [item for item in self._items if item["type"] != "function_call" or item["status"] == "completed"]
        return response | {"output": kept}

    def events(self, over: bool) -> Iterator[str]:
        for name, fields in self._news(over):
            event = {"type": f"response.{name}", "sequence_number": self._sent} | fields
            self._sent += 1
            yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def _news(self, over: bool) -> Iterator[tuple[str, Item]]:
        if not self._sent:
            begun = {"response": self._head | {"status": "in_progress", "output": []}}
            yield from (("created", begun), ("in_progress", begun))
        for kind, group in groupby(self._work.choices[0].take(), _kind):
            pieces = list(group)
            if kind != self._open:
                yield from self._close("completed")
                yield from self._begin(kind, pieces[0])
            yield from self._extend("".join(each if isinstance(each, str) else each[-1] for each in pieces))
        if over:
            if not self._items:
                yield from self._begin("message", "")
            failure, cut = self._failure(), self._request.finish_reason == "length"
            called = isinstance(self._open, int) and self._open < len(self._request.tool_calls)
            yield from self._close("incomplete" if (failure or cut) and not called else "completed")
            status = "failed" if failure else "incomplete" if cut else "completed"
            ending: Item = {"status": status, "output": self._items, "usage": self._usage()}
            ending["error"] = failure and {"code": "server_error", "message": str(failure)}
            ending["incomplete_details"] = {"reason": "max_output_tokens"} if cut else None
            unread = {name: getattr(self._request, name) for name in ("messages_dropped", "tokens_forgotten")}
            yield status, {"response": self._head | ending | {name: count for name, count in unread.items() if count}}

    def _place(self) -> Item:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return place if isinstance(self._open, int) else place | {"content_index": 0}

    def _begin(self, kind: str | int, first: Piece) -> Iterator[tuple[str, Item]]:
        item: Item = {
            "type": kind,
            "content": [],
            **({"summary": []} if kind == "reasoning" else {"role": "assistant"}),
        }
        if isinstance(first, CallPart):
            item = {"type": "function_call", "call_id": first.id, "name": first.name, "arguments": ""}
        prefix = {"message": "msg", "reasoning": "rs", "function_call": "fc"}[item["type"]]
        self._open = kind
        self._items.append(item | {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress"})
        yield "output_item.added", {"output_index": len(self._items) - 1, "item": self._items[-1]}
        if not isinstance(kind, int):
            part = {"type": "output_text", "annotations": []} if kind == "message" else {"type": "reasoning_text"}
            self._items[-1]["content"].append(part | {"text": ""})
            yield "content_part.added", self._place() | {"part": part | {"text": ""}}

    def _growing(self) -> tuple[str, Item, str, Item]:
        """The events' name, where the open item's text is kept and under which key, and more fields for the events."""
        if isinstance(self._open, int):
            return "function_call_arguments", self._items[-1], "arguments", {}
        part = self._items[-1]["content"][0]
        return part["type"], part, "text", {"logprobs": []} if self._open == "message" else {}

    def _extend(self, text: str) -> Iterator[tuple[str, Item]]:
        name, holder, key, more = self._growing()
        if text:
            holder[key] += text
            yield f"{name}.delta", self._place() | more | {"delta": text}

    def _close(self, status: str) -> Iterator[tuple[str, Item]]:
        if self._open is None:
            return
        name, holder, key, more = self._growing()
        yield (
            f"{name}.done",
            self._place() | more | {key: holder[key]} | ({"name": holder["name"]} if "name" in holder else {}),
        )
        if not isinstance(self._open, int):
            yield "content_part.done", self._place() | {"part": holder}
        self._items[-1]["status"], self._open = status, None
        yield "output_item.done", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _usage(self) -> Item:
        read, written = self._work.prompt_tokens, self._work.written
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": self._request.reasoning_tokens},
            "total_tokens": read + written,
        }
