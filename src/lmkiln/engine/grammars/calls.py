"""Tool calls, with each tool's arguments held to its schema."""

import json
from typing import Any

from lmkiln.core.reply_syntax import CallSyntax, KeyedArguments
from lmkiln.engine.grammars.json_schema import checked_schema, json_rule
from lmkiln.engine.grammars.lark import ANY_TEXT, Rules, pattern, quoted
from lmkiln.errors import UserError

_REMARKS = {"type", "title", "description", "default", "examples"}


def arguments_rule(rules: Rules, syntax: CallSyntax, function: dict[str, Any], lenient: bool) -> str:
    """What follows a tool's name. With `lenient`, keywords that cannot be enforced are passed over."""
    schema = {"type": "object"} | checked_schema(function.get("parameters", {}))
    if not schema.keys() - _REMARKS - {"properties", "required"} and not schema.get("properties"):
        schema["additionalProperties"] = bool(schema.get("required"))  # it takes no arguments
    if schema["type"] != "object":
        raise UserError("its parameters must be an object")
    if syntax.keyed is None:
        return f"{rules.literal(syntax.before_arguments)} {rules.add(json_rule(schema, lenient))}"
    return _keyed(rules, syntax, syntax.keyed, schema, lenient)


def _keyed(rules: Rules, syntax: CallSyntax, keyed: KeyedArguments, schema: dict[str, Any], lenient: bool) -> str:
    """The arguments in the schema's order, of which the optional ones may be left out."""
    definitions = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
    known = {*_REMARKS, *definitions, "properties", "required", "additionalProperties", "$schema"}
    for keyword in () if lenient else schema.keys() - known:
        raise UserError(f"this model writes arguments one by one, where {keyword} cannot be enforced")
    required, properties = schema.get("required", []), schema.get("properties", {})
    if not isinstance(required, list) or not isinstance(properties, dict):
        raise UserError("its properties or required are malformed")
    members = {
        name: f"{quoted(name)} {_value(rules, keyed, checked_schema(own) | definitions, lenient)}"
        for name, own in (properties | {str(name): properties.get(name, {}) for name in required}).items()
    }
    rest, may_end = rules.in_order(members, required, rules.literal(keyed.separator))
    forms = [f"{rules.literal(syntax.before_arguments)} {rest}"] if rest else []
    return rules.add(" | ".join([*forms, rules.literal(keyed.empty) or '""'] if may_end else forms))


def takes_text(schema: Any, root: dict[str, Any]) -> dict[str, Any] | None:
    """The part of a parameter's schema that describes strings, if it takes them."""
    if not isinstance(schema, dict):
        return {}
    place, _, name = str(schema.get("$ref", "")).removeprefix("#/").partition("/")
    if place in ("$defs", "definitions"):
        return takes_text(root.get(place, {}).get(name), {})
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return next((found for each in branches if (found := takes_text(each, root)) is not None), None)
    values = [schema["const"]] if "const" in schema else schema.get("enum", [""])
    is_text = "string" in schema.get("type", "string") and any(isinstance(value, str) for value in values)
    return schema if is_text and ("type" in schema or not schema.keys() & {"properties", "items"}) else None


def _value(rules: Rules, keyed: KeyedArguments, schema: dict[str, Any], lenient: bool) -> str:
    end, before_string = keyed.quote + keyed.after_value, rules.literal(keyed.before_string)
    before, after = rules.literal(keyed.before_other), rules.literal(keyed.after_value)
    if (text := takes_text(schema, schema)) is None:
        if schema.get("type") == "boolean" and keyed.python and not schema.keys() & {"enum", "const"}:
            return f'{before} ("True" | "False") {after}'
        return f"{before} {rules.add(json_rule(schema, lenient))} {after}"
    if keyed.quote == '"':
        return f"{rules.literal(keyed.before_string[:-1])} {rules.add(json_rule(schema, lenient))} {after}"
    if values := [text["const"]] if "const" in text else text.get("enum"):
        choices = " | ".join(quoted(_written_text(keyed, value)) for value in values if isinstance(value, str))
        return f"{before_string} ({choices}) {rules.literal(end)}"
    for keyword in () if lenient else text.keys() & {"format", "not", "allOf", "if"}:
        raise UserError(f"this model writes strings bare, where {keyword} cannot be enforced")
    limits = [f"/(?s:.{{{text.get('minLength', 0)},{text.get('maxLength', '')}}})/"]
    if "pattern" in text and not lenient:
        regex = text["pattern"]
        start, stop = ("" if anchored else "(?s:.*)" for anchored in (regex[:1] == "^", regex[-1:] == "$"))
        limits.append(pattern(f"{start}(?:{regex.removeprefix('^').removesuffix('$')}){stop}"))
    if keyed.quote == "'":  # an escape would count as two characters, and fit other patterns
        plain = len(limits) > 1 or "minLength" in text
        limits.append(r"/[^'\\\n]*/" if plain else r"/([^'\\\n]|\\['\\nrt])*/")
        whole = rules.terminal(f"({' & '.join(limits)}) {quoted(keyed.quote)}")
        return f"{before_string} {whole} {after}"
    if text.keys() & {"minLength", "maxLength", "pattern"}:
        return f"{before_string} {rules.until(end, ' & '.join([*limits, f'~({ANY_TEXT} {quoted(end)} {ANY_TEXT})']))}"
    return f"{before_string} {rules.until(end)}"


def _written_text(keyed: KeyedArguments, text: str) -> str:
    return (
        json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', '"').replace("'", "\\'")
        if keyed.quote == "'"
        else text
    )
