"""Splits a chat reply, as it is written, into reasoning, content and tool calls."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lmkiln.core.reply_syntax import CallSyntax, KeyedArguments, ReasoningSyntax
from lmkiln.core.tools import NAME, ToolCall, new_call_id
from lmkiln.engine.grammars.calls import takes_text
from lmkiln.engine.grammars.lark import split_at_tokens

# A control token within a delimiter is followed as a lone surrogate, as in `stopping`, which takes the lower ones.
# The same letters in ordinary tokens then stay text.
_STAND_INS = range(0xDF00, 0xE000)
_WITHOUT_STAND_INS = dict.fromkeys(_STAND_INS)
_JSON_MARK = re.compile(r'\\.?|["{}]', re.DOTALL)
_PYTHON_CONSTANT = re.compile("True|False")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class Thought(NamedTuple):
    text: str


class CallPart(NamedTuple):
    """A call's first part has its name. Its arguments come as pieces of JSON text."""

    number: int
    id: str
    name: str | None
    arguments: str


Piece = str | Thought | CallPart


class Delimiters:
    """A model's syntax, with stand-ins for its control tokens."""

    def __init__(self, reasoning: ReasoningSyntax, calls: CallSyntax | None, control_ids: Mapping[str, int]) -> None:
        self.stand_ins: dict[int, str] = {}
        self._control_ids = control_ids
        self.reasoning: ReasoningSyntax = self._marked(reasoning)
        self.calls: CallSyntax | None = self._marked(calls)
        self.trigger: str = self._marked(calls.trigger) if calls else ""
        self.follows_text = calls is not None and calls.follows_text

    def _marked(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return type(value)(*map(self._marked, value))
        if not isinstance(value, str):
            return value
        parts = split_at_tokens(value, self._control_ids)
        for at in range(1, len(parts), 2):
            parts[at] = self.stand_ins.setdefault(self._control_ids[parts[at]], chr(_STAND_INS[len(self.stand_ins)]))
        return "".join(parts)


def _certain(text: str, delimiter: str) -> int:
    """How much of the text cannot be the start of the delimiter, or the white space before it."""
    ends = range(max(0, len(text) - len(delimiter) + 1), len(text))
    return len(text[: next((at for at in ends if delimiter.startswith(text[at:])), len(text))].rstrip())


class ReplyParser:
    """Calls are read only under a grammar, so each one is well formed, unless the reply ends within it.

    Each state takes what it can from the start of the text, and says whether it has moved on to another.
    """

    def __init__(
        self, delimiters: Delimiters, functions: Sequence[Mapping[str, Any]], thinking: bool, may_think: bool
    ) -> None:
        """`thinking` says that the prompt has opened the reasoning."""
        self.stand_ins, self._delimiters = delimiters.stand_ins, delimiters
        self._schemas = {function["name"]: function.get("parameters", {}) for function in functions}
        self._state: Callable[[], bool] = self._thinking if thinking else self._start if may_think else self._answer
        self._text, self._pieces, self._strips = "", list[Piece](), thinking
        self.reasoning: str | None = "" if thinking else None
        self.calls: list[ToolCall] = []

    @property
    def is_free(self) -> bool:
        """Whether the reply is in its prose, and not in a call."""
        return self._state in (self._start, self._thinking, self._answer, self._content)

    @property
    def is_thinking(self) -> bool:
        return self._state == self._thinking

    def add(self, text: str, last: bool = False) -> list[Piece]:
        self._text += text
        while self._state():
            pass
        if last and self.is_free:
            self._give(len(self._text.rstrip() if self.is_thinking else self._text))
        pieces, self._pieces = self._pieces, []
        return pieces

    def _give(self, count: int, skip: int = 0) -> None:
        text, self._text = self._text[:count].translate(_WITHOUT_STAND_INS), self._text[count + skip :]
        if text := text.lstrip() if self._strips else text:
            self._strips = False
            if self.is_thinking:
                self.reasoning = (self.reasoning or "") + text
            self._pieces.append(Thought(text) if self.is_thinking else text)

    def _take(self, literal: str, state: Callable[[], bool]) -> bool:
        if found := self._text.startswith(literal):
            self._text, self._state = self._text[len(literal) :], state
        return found

    def _start(self) -> bool:
        opening, text = self._delimiters.reasoning.opening, self._text.lstrip()
        if text.startswith(opening):
            self._text, self._state, self._strips, self.reasoning = text[len(opening) :], self._thinking, True, ""
        elif not opening.startswith(text):
            self._state = self._answer
        return self._state != self._start

    def _thinking(self) -> bool:
        closing = self._delimiters.reasoning.closing
        if (at := self._text.find(closing)) < 0:
            self._give(_certain(self._text, closing))
            return False
        self._give(kept := len(self._text[:at].rstrip()), at - kept + len(closing))
        self._state, self._strips = self._answer, True
        return True

    def _answer(self) -> bool:
        trigger, text = self._delimiters.trigger, self._text.lstrip()
        if self._schemas and text.startswith(trigger):
            self._text, self._state = text, self._opening
        elif not (self._schemas and trigger.startswith(text)):
            self._state = self._content
        return self._state != self._answer

    def _content(self) -> bool:
        trigger = self._delimiters.trigger
        if not (self._schemas and self._delimiters.follows_text):
            self._give(len(self._text))
        elif (at := self._text.find(trigger)) < 0:
            self._give(_certain(self._text, trigger))
        else:
            self._give(kept := len(self._text[:at].rstrip()), at - kept)
            self._state = self._opening
        return self._state != self._content

    @property
    def _syntax(self) -> CallSyntax:
        assert self._delimiters.calls
        return self._delimiters.calls

    def _opening(self) -> bool:
        return self._take(self._syntax.opening, self._name)

    def _name(self) -> bool:
        found = NAME.match(self._text)
        if found is None or found.end() == len(self._text):
            return False
        self._tool, self._id = found[0], new_call_id()
        self._arguments, self._depth, self._in_string, self._values = "", 0, False, dict[str, Any]()
        self._pieces.append(CallPart(len(self.calls), self._id, self._tool, ""))
        return self._take(self._tool, self._before_arguments)

    def _before_arguments(self) -> bool:
        if self._syntax.keyed is None:
            return self._take(self._syntax.before_arguments, self._json)
        return self._next_argument(self._syntax.before_arguments, self._syntax.keyed.empty)

    def _json(self) -> bool:
        end = len(self._text)
        for mark in _JSON_MARK.finditer(self._text):
            if mark[0] == "\\":  # the letter that it escapes is still to come
                end -= 1
            elif mark[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if not self._depth:
                    end = mark.end()
                    break
        self._give_arguments(self._text[:end])
        self._text = self._text[end:]
        return bool(self._arguments and not self._depth) and self._finish(json.loads(self._arguments))

    def _give_arguments(self, text: str) -> None:
        if text:
            self._arguments += text
            self._pieces.append(CallPart(len(self.calls), self._id, None, text))

    def _finish(self, arguments: dict[str, Any]) -> bool:
        self.calls.append(ToolCall(self._id, self._tool, arguments))
        self._state = self._after_call
        return True

    def _after_call(self) -> bool:
        return self._syntax.between is not None and self._take(self._syntax.between, self._name)

    def _next_argument(self, lead: str, ending: str) -> bool:
        """Either `lead` and a key come next, or `ending` and the call's end."""
        keyed, schema = self._syntax.keyed, self._schemas[self._tool]
        assert keyed
        properties = dict.fromkeys(schema.get("required", ()), True) | schema.get("properties", {})
        for key, own in properties.items():
            bare = keyed.quote != '"' and takes_text(own, schema) is not None
            before = keyed.before_string if bare else keyed.before_other
            if self._take(lead + key + before, self._string if bare else self._other):
                self._key = key
                return True
        if self._text.startswith(tuple(ending + end for end in (self._syntax.closing, self._syntax.between) if end)):
            self._give_arguments(json.dumps(self._values, ensure_ascii=False))
            return self._take(ending, self._after_call) and self._finish(self._values)
        return False

    def _after_value(self) -> bool:
        return self._next_argument(self._keyed.after_value + self._keyed.separator, self._keyed.after_value)

    @property
    def _keyed(self) -> KeyedArguments:
        assert self._syntax.keyed
        return self._syntax.keyed

    def _got(self, value: Any, end: int) -> bool:
        self._values[self._key], self._text, self._state = value, self._text[end:], self._after_value
        return True

    def _string(self) -> bool:
        quote = self._keyed.quote
        if quote == "'":
            found = re.match(r"((?:[^'\\]|\\.)*+)'", self._text)
            return found is not None and self._got(
                re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), found[1]), found.end()
            )
        at = self._text.find(quote + self._keyed.after_value)
        return at >= 0 and self._got(self._text[:at], at + len(quote))

    def _other(self) -> bool:
        if constant := _PYTHON_CONSTANT.match(self._text):
            return self._got(constant[0] == "True", constant.end())
        try:
            value, end = json.JSONDecoder().raw_decode(self._text)
        except ValueError:
            return False
        return self._text[end : end + 1] not in ".eE" and self._got(value, end)  # a number may go on
