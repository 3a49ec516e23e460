"""The schema that a model has learnt. Unlike a user's, it knows spans of the input, and properties in any order."""

import json
import re
from collections.abc import Callable

from lmkiln.core.answers import ANY_ORDER, SPAN, Answers, Schema, types_of
from lmkiln.core.spans import UNIT
from lmkiln.engine.grammars.lark import Rules, quoted

_MOST_UNITS = 2000  # a longer input would take llguidance past its limits, so its spans are not checked
_MOST_TRACKED = 64  # properties in any order, each of which has a bit that says whether it has come
_STRING = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00[01][0-9a-f])*"/'
_SCALARS = {
    "null": '"null"',
    "boolean": '"true" | "false"',
    "integer": "/-?(0|[1-9][0-9]{0,30})/",
    "number": r"/-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?(e[-+]?[0-9]{1,2})?/",
    "string": _STRING,
}


def has_spans(answers: Answers) -> bool:
    return f'"{SPAN}": true' in json.dumps(answers.json_schema)


class LearntRules:
    def __init__(self, rules: Rules, answers: Answers, question: str) -> None:
        self._rules, self._question = rules, question
        self._comma, self._colon = map(quoted, answers.separators)
        self._known: dict[str, str] = {}

    def _once(self, body: str, add: Callable[[str], str]) -> str:
        if body not in self._known:
            self._known[body] = add(body)
        return self._known[body]

    def value(self, schema: Schema) -> str:
        """A rule's name."""
        if "enum" in schema:
            body = self._rules.terminal(" | ".join(quoted(quoted(value)) for value in schema["enum"]))
        else:
            body = " | ".join(self._of_type(kind, schema) for kind in types_of(schema)) or "%json {}"
        return self._once(body, self._rules.add)

    def _of_type(self, kind: str, schema: Schema) -> str:
        if kind == "object":
            return f'"{{" {self._members(schema)} "}}"'
        if kind == "array":
            item = self.value(schema["items"]) if "items" in schema else None
            return f'"[" ({item} ({self._comma} {item})*)? "]"' if item else '"[]"'
        body = _SCALARS[kind]
        if schema.get(SPAN) and kind != "null" and (span := self._once("span", lambda _: self._span())):
            if kind == "string":
                body = f'"\\"" {span}{"" if schema.get("minLength") else "?"} "\\""'
            elif re.search("[0-9]", self._question):
                body = f"{span} & {body}"
        return self._once(body, self._rules.terminal)

    def _span(self) -> str:
        """A terminal for any span of the question, as JSON spells it, or "" if there is to be no such limit."""
        chunks = [quoted(chunk)[1:-1] for chunk in re.findall(f"{UNIT.pattern}|\\s+", self._question.strip())]
        if not 0 < len(chunks) <= 2 * _MOST_UNITS:
            return ""
        return self._rules.terminal(f"%regex {json.dumps({'substring_chunks': chunks})} & /[^ ](.*[^ ])?/")

    def _members(self, schema: Schema) -> str:
        if "properties" not in schema:
            member = f"{self._of_type('string', {})} {self._colon} {self.value(schema['additionalProperties'])}"
            return f"({member} ({self._comma} {member})*)?"
        required, comma = schema["required"], self._comma
        members = {
            name: f"{quoted(quoted(name))} {self._colon} {self.value(own)}"
            for name, own in schema["properties"].items()
        }
        if schema.get(ANY_ORDER):
            return self._in_any_order(members, required)
        rest, may_end = self._rules.in_order(members, required, comma)
        return f"{rest}?" if rest and may_end else rest

    def _in_any_order(self, members: dict[str, str], required: list[str]) -> str:
        """The required ones have the lowest bits. Those past the last bit could come twice."""
        names, after = sorted(members, key=lambda name: name not in required), self._rules.name(1)
        some = self._rules.add(
            "\n | ".join(
                f"{members[name]} {after}::" + (f"set_bit({bit}) %if bit_clear({bit})" if bit < _MOST_TRACKED else "_")
                for bit, name in enumerate(names)
            ),
            "::_",
        )
        complete = f" %if is_ones([0:{min(len(required), _MOST_TRACKED)}])" if required else ""
        more = f" %if not(is_ones([0:{len(names)}]))" if len(names) <= _MOST_TRACKED else ""
        self._rules.add(f'{self._comma} {some}::_{more}\n | ""{complete}', "::_")
        return self._rules.add(f"{some}::0x0" + ("" if required else ' | ""'))
