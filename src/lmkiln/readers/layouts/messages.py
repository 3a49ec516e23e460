"""The turns of a conversation, in any of the shapes that they are published in, as transformers' messages."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

from lmkiln.core.chat import MOST_MESSAGES, ROLES, Message
from lmkiln.errors import UserError, unknown
from lmkiln.readers.layouts.transcripts import parse_transcript
from lmkiln.readers.layouts.verdicts import Judge, polarity
from lmkiln.readers.names import role_of
from lmkiln.readers.tables.cells import cell_text
from lmkiln.readers.tally import LeftOut, Tally

_SPEAKERS = {role: role for role in ROLES} | {
    **dict.fromkeys(("human", "prompter", "customer"), "user"),
    **dict.fromkeys(("gpt", "bot", "model", "ai", "chatgpt", "bing", "bard", "agent"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "developer": "system",
}
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MEDIA = ("image", "audio", "video", "file", "inline")
_SHAPE = "expected a list of messages, each with a role and text."


def as_json(value: Any) -> str:
    return cell_text(json.dumps(value, ensure_ascii=False, default=_plain))


def _plain(value: Any) -> Any:
    """JSON's decimals are read exactly, and Parquet has dates."""
    return float(value) if hasattr(value, "as_integer_ratio") else str(value)


def structured(value: Any) -> Any:
    """A cell of a CSV file holds a list as JSON, or as pandas writes it. Any other text stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return parse(value.strip())
    return value


def is_turns(value: Any) -> bool:
    """Whether this is a message or a list of them."""
    first = structured(value[0]) if isinstance(value, list) and value else value
    return (
        isinstance(first, dict)
        and ("role" in first or "from" in first)
        and not first.keys().isdisjoint((*_CONTENT_KEYS, "tool_calls"))
    )


def tool_list(value: Any) -> list[dict[str, Any]]:
    """Tools' descriptions, in the form that OpenAI and transformers have."""
    tools = structured(value)
    tools = [structured(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise UserError("its tools are not a JSON list of descriptions.")
    wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return list(json.loads(as_json(wrapped)))


class MessageReader:
    def __init__(self, judge: Judge, tally: Tally, ignored: set[str], name: str) -> None:
        self._judge, self._tally, self._ignored, self._name = judge, tally, ignored, name

    def read(self, value: Any) -> list[Message]:
        turns = value if type(value) is list else structured(value)
        if isinstance(turns, str):
            turns = parse_transcript(turns)
        elif isinstance(turns, dict):
            # A list of objects is often stored as an object of lists.
            by_field = (
                all(isinstance(each, list) for each in turns.values()) and len(set(map(len, turns.values()))) == 1
            )
            turns = (
                [dict(zip(turns, each, strict=True)) for each in zip(*turns.values(), strict=True)]
                if by_field
                else [turns]
            )
        if not isinstance(turns, list):
            raise UserError(_SHAPE)
        if len(turns) > MOST_MESSAGES:
            raise UserError(f"it has more than the limit of {MOST_MESSAGES:,} messages.")
        messages: list[Any] = []
        for turn in turns:
            if type(turn) is dict and len(turn) == 2 and turn.get("role") in ROLES and type(turn.get("content")) is str:
                turn["content"] = cell_text(turn["content"])
                messages.append(turn)
                continue
            for message in self._messages(turn, len(messages)):
                last = messages[-1] if messages else {}
                if "tool_calls" in message and not message["content"] and last.get("role") == "assistant":
                    last["tool_calls"] = [*last.get("tool_calls", ()), *message.pop("tool_calls")]  # one reply
                    last |= {key: each for key, each in message.items() if key != "content"}
                else:
                    messages.append(message)
        return cast(list[Message], messages)

    def _messages(self, turn: Any, place: int) -> Iterator[dict[str, Any]]:
        if isinstance(turn, str) and is_turns(parsed := structured(turn)):  # Parquet stores mixed fields as JSON
            turn = parsed
        if isinstance(turn, str):  # the speakers take turns
            yield {"role": "assistant" if place % 2 else "user", "content": cell_text(turn)}
        elif isinstance(turn, list | tuple) and len(turn) == 2:  # Alpaca's history
            yield from ({"role": role, "content": cell_text(text)} for role, text in zip(ROLES[1:3], turn, strict=True))
        elif not isinstance(turn, dict):
            raise UserError(_SHAPE)
        elif not turn.keys().isdisjoint(_ROLE_KEYS):
            yield self._message({key: value for key, value in turn.items() if value is not None})
        else:  # an exchange, such as {"human": ..., "assistant": ...}
            sides = {"question": "user", "context": "user", "answer": "assistant"}
            roles = {key: _SPEAKERS.get(str(key).lower()) or sides.get(role_of(str(key)) or "") for key in turn}
            if not all(roles.values()):
                raise UserError(_SHAPE)
            ordered = sorted(turn, key=lambda key: (roles[key] != "system", roles[key] != "user"))
            yield from (self._message({"role": roles[key], "content": turn[key]}) for key in ordered if turn[key])

    def _message(self, turn: dict[str, Any]) -> dict[str, Any]:
        speaker = str(_take(turn, _ROLE_KEYS)).strip().lower().replace("-", "_")
        if (role := _SPEAKERS.get(speaker)) is None:
            raise unknown("role", speaker, ROLES)
        content = _take(turn, _CONTENT_KEYS)
        message: dict[str, Any] = {"role": "assistant" if role == "call" else role, "content": ""}
        calls = [call for key in ("tool_calls", "function_call") for call in _listed(turn.pop(key, ()))]
        if role == "call":
            calls += _listed(content)
        else:
            calls += self._parts(content, message, "content")
        if reasoning := _take(turn, _REASONING_KEYS):
            self._parts(reasoning, message, "reasoning_content")
        if calls:
            message["tool_calls"] = list(map(_tool_call, calls))
        if any(part.get("train") is False for part in turn.pop("train_detail", ()) if isinstance(part, dict)):
            self._mask_whole(message)
        if not self._is_good(turn):
            message["weight"] = 0
        for key, value in turn.items():
            if any(kind in str(key) for kind in _MEDIA) and value:
                raise LeftOut("with a picture, a sound or a file")
            if key in ("name", "tool_call_id"):
                message[key] = cell_text(value)
            else:
                self._tally.unread({f"{key} (of a message)": value})
        return message

    def _is_good(self, turn: dict[str, Any]) -> bool:
        try:
            self._judge.check(turn, [key for key in turn if polarity(key) is not None and key not in self._ignored])
        except LeftOut:
            return False
        return True

    def _mask_whole(self, message: dict[str, Any]) -> None:
        if message["role"] == "assistant" and "weight" not in message:
            self._tally.leave_out("message", "whole, where only a part is marked as not to be learnt", self._name)
        message["weight"] = 0

    def _parts(self, content: Any, message: dict[str, Any], key: str) -> list[Any]:
        """Puts the text under `key`, and returns any tool calls that stood among it."""
        if isinstance(content, dict) and "parts" in content:
            content = content["parts"]
        if not isinstance(content, list) or not all(map(_is_part, content)):
            message[key] = as_json(content) if isinstance(content, list | dict) else cell_text(content)
            return []
        calls = []
        for part in content:
            part = (
                {"text": part}
                if isinstance(part, str)
                else {name: each for name, each in part.items() if each is not None}
            )
            kind = str(part.pop("type", next(iter(part), "text")))
            if not self._is_good(part):
                self._mask_whole(message)
            if any(each in kind for each in _MEDIA):
                raise LeftOut("with a picture, a sound or a file")
            if kind in ("tool_call", "tool_use", "functionCall"):
                calls += _listed(_take(part, ("value", kind)) or part)
                continue
            place = "reasoning_content" if kind in _REASONING_KEYS else key
            text = _take(part, (*_CONTENT_KEYS, kind))
            if kind == "tool_result":
                message["role"] = "tool"
            elif place == key and not kind.endswith(("text", "refusal")):
                raise UserError(f"a message has a part of the type {kind!r}, which lmkiln does not know.")
            message[place] = message.get(place, "") + (
                as_json(text) if isinstance(text, list | dict) else cell_text(text)
            )
        return calls


def _is_part(value: Any) -> bool:
    """A piece of a message's content. A reply may also be a JSON list."""
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type") or next(iter(value), ""))
    return any(word in kind for word in ("text", "tool_", "functionCall", "refusal", *_REASONING_KEYS, *_MEDIA))


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _listed(value: Any) -> list[Any]:
    value = structured(value)
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _tool_call(call: Any) -> dict[str, Any]:
    call = structured(call)
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise LeftOut("with a tool call that is not JSON with a name")
    given: Any = next((function[key] for key in ("arguments", "parameters", "input", "args") if function.get(key)), {})
    if not isinstance(arguments := structured(given), dict):
        raise LeftOut("with a tool call whose arguments are not a JSON object")
    named = {"id": str(call["id"])} if call.get("id") else {}
    return named | {
        "type": "function",
        "function": {"name": str(function["name"]), "arguments": json.loads(as_json(arguments))},
    }
