"""How a chat model writes tool calls and reasoning.

The chat template is the authority, since the model was trained on what it writes: made-up replies are rendered, and
the text between their values is the syntax. What it does not show comes from the `response_template`.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

from lmkiln.core.chat_preambles import REASONING_NAMES
from lmkiln.errors import UserError

Reply = Callable[[Mapping[str, Any]], str]  # from an assistant's fields to its turn's text, without the end token

_NAME, _SECOND_NAME, _KEY, _TEXT, _NUMBER = "probe_tool", "probe_other", "probe_key", "probe_text", 7351
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}},
    }
    for name in (_NAME, _SECOND_NAME)
]


class KeyedArguments(NamedTuple):
    """Arguments that are written one by one, as in Python or XML. Values other than strings are JSON."""

    before_string: str  # after the key, with any opening quote
    quote: str  # that closes a string
    before_other: str
    after_value: str
    separator: str  # then, before the next key
    empty: str  # after the name of a call with no arguments
    python: bool  # whether it writes True, False and None


class CallSyntax(NamedTuple):
    """Calls are: opening, name, before_arguments, arguments, then `between` and another name, or else closing."""

    opening: str
    before_arguments: str
    closing: str
    between: str | None  # None if a reply holds only one call
    keyed: KeyedArguments | None = None  # None if the arguments are one JSON object

    @property
    def trigger(self) -> str:
        """The start of the opening, from which on a reply is a call."""
        return tag[0] if (tag := re.match(r"<[^<>]+>|\[[^][]+]", self.opening)) else self.opening

    @property
    def follows_text(self) -> bool:
        """A call that opens with no tag is one only at a reply's start. Further in, it is quoted JSON."""
        return self.trigger[0] in "<["

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        texts = [call["function"]["name"] + self._arguments(call["function"]["arguments"]) for call in calls]
        return self.opening + (self.between or self.closing + self.opening).join(texts) + self.closing

    def _arguments(self, arguments: Any) -> str:
        if (keyed := self.keyed) is None or isinstance(arguments, str):
            return self.before_arguments + json.dumps(arguments, ensure_ascii=False)
        written = [
            f"{key}{keyed.before_string}{value}{keyed.quote}{keyed.after_value}"
            if isinstance(value, str)
            else f"{key}{keyed.before_other}{repr(value) if keyed.python else json.dumps(value)}{keyed.after_value}"
            for key, value in arguments.items()
        ]
        return self.before_arguments + keyed.separator.join(written) if written else keyed.empty


class ReasoningSyntax(NamedTuple):
    opening: str
    closing: str


def _json_calls(opening: str, closing: str) -> CallSyntax:
    opening, closing = opening + '{"name": "', "}" + closing
    return CallSyntax(opening, '", "arguments": ', closing, f"{closing}\n{opening}")


HERMES = _json_calls("<tool_call>\n", "\n</tool_call>")
# LFM2's template lists tools, and leaves it to the caller to write earlier calls.
_PYTHONIC = CallSyntax(
    "<|tool_call_start|>[", "(", ")]<|tool_call_end|>", "), ", KeyedArguments('="', '"', "=", "", ", ", "(", True)
)
THINK = ReasoningSyntax("<think>", "</think>")


def _calling(reply: Reply, *arguments: Mapping[str, Any]) -> str:
    functions = [
        {"name": name, "arguments": each} for name, each in zip((_NAME, _SECOND_NAME), arguments, strict=False)
    ]
    return reply({"tool_calls": [{"id": "call12345", "type": "function", "function": each} for each in functions]})


def _gaps(text: str, *values: object) -> list[str]:
    """What stands before, between and after these values. It raises ValueError if one is missing."""
    gaps: list[str] = []
    for value in map(str, values):
        at = text.index(value)
        gaps, text = [*gaps, text[:at]], text[at + len(value) :]
    return [*gaps, text]


def rendered_calls(reply: Reply, reasoning: ReasoningSyntax) -> CallSyntax | None:
    """As the chat template writes them, if it does."""
    try:
        single = _calling(reply, {_KEY: _NUMBER}).rpartition(reasoning.closing)[2].lstrip()
        opening, before, before_other, closing = _gaps(single, _NAME, _KEY, _NUMBER)
    except (UserError, ValueError):
        return None
    between = None
    with suppress(UserError, ValueError):
        between = _gaps(_calling(reply, {_KEY: _NUMBER}, {}), _NUMBER, _SECOND_NAME)[1]
    if not opening:
        return None
    if before.endswith('{"') and before_other.strip() == '":' and closing.startswith("}"):
        return CallSyntax(opening, before[:-2], closing[1:], between and between[1:])
    with suppress(UserError, ValueError):
        several = _calling(reply, {f"{_KEY}1": _TEXT, f"{_KEY}2": _NUMBER, f"{_KEY}3": True})
        _, before_string, after_string, _, after_other, last = _gaps(
            several, f"{_KEY}1", _TEXT, f"{_KEY}2", _NUMBER, f"{_KEY}3"
        )
        after_value, bare = commonprefix([after_other, closing]), _gaps(_calling(reply, {}), _NAME)[1]
        skip, quote = len(after_value), after_string.removesuffix(after_other)
        if after_string.endswith(after_other) and bare.endswith(closing[skip:]) and (quote or after_value):
            empty = bare.removesuffix(closing[skip:])
            keyed = KeyedArguments(
                before_string, quote, before_other, after_value, after_other[skip:], empty, "True" in last
            )
            return CallSyntax(opening, before, closing[skip:], between and between[skip:], keyed)
    return None


def _delimiter(field: Any, side: str) -> str | None:
    """A text that fits a field's `open` or `close`, or its pattern if that is plain. It keeps a group called name."""
    if not isinstance(field, dict):
        return None
    if side in field:
        return str(field[side][0] if isinstance(field[side], list) and field[side] else field[side])
    plain = re.sub(r"\(\?P<name>[^()]*\)", _NAME, str(field.get(f"{side}_pattern", "")))
    plain = re.sub(r"\\s\*|\\n\?", "", re.sub(r"(?<=[:,])\\s\*|\\s\+", " ", plain)).replace(r"\n", "\n")
    if not plain or re.search(r"[][()*+?|.^$]|\\\w", re.sub(r"\\\W", "", plain)):
        return None
    return re.sub(r"\\(\W)", r"\1", plain)


def _fields(response_template: Mapping[str, Any] | None) -> dict[str, Any]:
    fields = (response_template or {}).get("fields")
    return fields if isinstance(fields, dict) else {}


def described_calls(response_template: Mapping[str, Any] | None, control_tokens: Mapping[str, int]) -> CallSyntax:
    """For a chat template that writes none."""
    field: Any = _fields(response_template).get("tool_calls")
    opening, closing = _delimiter(field, "open"), _delimiter(field, "close")
    if opening and closing and field.get("content") == "json":
        opening, named, before = opening.partition(_NAME)
        if named:
            found = CallSyntax(opening, before, closing, closing + opening)
        elif field.get("transform_each"):
            found = _json_calls(opening + "[", "]" + closing)
            return found._replace(between='}, {"name": "')
        else:
            found = HERMES if opening == HERMES.trigger else _json_calls(opening, closing)
        return found if field.get("repeats") else found._replace(between=None)
    return _PYTHONIC if _PYTHONIC.trigger in control_tokens else HERMES


def reasoning_syntax(reply: Reply, response_template: Mapping[str, Any] | None) -> ReasoningSyntax | None:
    for field in map(_fields(response_template).get, REASONING_NAMES):
        if (opening := _delimiter(field, "open")) and (closing := _delimiter(field, "close")):
            return ReasoningSyntax(opening.strip(), closing.strip())
    with suppress(UserError, ValueError):
        opening, closing, _ = _gaps(reply(dict.fromkeys(REASONING_NAMES, _KEY) | {"content": _TEXT}), _KEY, _TEXT)
        if opening.strip() and closing.strip():
            return ReasoningSyntax(opening.strip(), closing.strip())
    return None
