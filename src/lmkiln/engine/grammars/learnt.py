"""The schema that a model has learnt. Unlike a user's, it knows spans of the input, and properties in any order."""

import json
import re
from collections.abc import Callable
from typing import Any

from lmkiln.core.answers import ANY_ORDER, SPAN, Answers, Schema, span_text, type_of, types_of
from lmkiln.core.spans import UNIT, occurrences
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


def fits(answers: Answers, text: str, question: str) -> bool:
    """Whether the grammar would take this reply. Checking it is many times quicker than compiling that."""
    try:
        value = json.loads(text)
        written = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=answers.separators)
    except (ValueError, RecursionError):
        return False
    return written == text and _fits(answers.json_schema, value, question)


def _fits(schema: Schema, value: Any, question: str) -> bool:
    types, kind = types_of(schema), type_of(value)
    if types and kind not in types and not (kind == "integer" and "number" in types):
        return False
    if "enum" in schema:
        return any(each == value and type(each) is type(value) for each in schema["enum"])
    if schema.get(SPAN) and value is not None:
        return bool(occurrences(span_text(value), question)) or (value == "" and not schema.get("minLength"))
    if types and kind == "array":
        return all("items" in schema and _fits(schema["items"], item, question) for item in value)
    if not types or kind != "object":
        return True
    if (properties := schema.get("properties")) is None:
        return all(_fits(schema["additionalProperties"], each, question) for each in value.values())
    return (
        value.keys() <= properties.keys()
        and all(name in value for name in schema["required"])
        and (schema.get(ANY_ORDER) or list(value) == [name for name in properties if name in value])
        and all(_fits(properties[name], each, question) for name, each in value.items())
    )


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
            elif numbers := self._numbers(kind):
                body = " | ".join(map(quoted, numbers))
        return self._once(body, self._rules.terminal)

    def _numbers(self, kind: str) -> list[str]:
        """Those that stand in the question. With none, any number has to do."""
        found = re.finditer(r"(?<![0-9])(?=(-?(?:0|[1-9][0-9]{0,30}))(?![0-9])(\.[0-9]{1,30})?)", self._question)
        forms = (text for each in found for text in (each[1], each[1] + (each[2] or "") * (kind == "number")))
        return list(dict.fromkeys(forms))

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
