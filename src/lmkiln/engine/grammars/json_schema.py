"""A user's JSON schema as one that llguidance can enforce.

Every rewriting here narrows: whatever the new schema accepts, the user's does. A keyword that cannot be rewritten so
is left for llguidance to refuse.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Any

from lmkiln.engine.grammars.one_of import separated, without
from lmkiln.errors import UserError

MOST_SCHEMA_BYTES = 1 << 20
DEEPEST = 100  # levels of the schema's own JSON; llguidance's parser takes 128
# llguidance follows $ref by recursion. A chain passes each one once at most, so their depths bound its stack.
MOST_REFERENCE_LEVELS = 10_000

_ONE = ("additionalProperties", "additionalItems", "items", "contains", "propertyNames", "not", "if", "then", "else")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas")
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NARROWER_FORMATS = {"iri": "uri", "idn-email": "email", "idn-hostname": "hostname"}
_FORMAT_PATTERNS = {
    **dict.fromkeys(("uri-reference", "iri-reference", "uri-template"), r"^([a-z]+://)?[A-Za-z0-9_.~/-]*$"),
    "json-pointer": r"^(/[^~]*)?$",
    "relative-json-pointer": r"^[0-9](/[^~]*)?$",
    "regex": r"^\^?([A-Za-z0-9 _.-][*+?]?)*\$?$",
}
_MOST_DEPENDENCIES, _MOST_UNIQUE_VALUES = 6, 8  # each one more doubles the alternatives
# One line, as json.dumps writes it. The more that is fixed, the more tokens are forced, and so read in one step.
_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}

Schema = dict[str, Any]


def checked_schema(schema: Any) -> Any:
    """A copy, of a size that is safe to work on."""
    if not isinstance(schema, Mapping) and schema is not True:
        raise UserError(f"A schema is a dict or a pydantic class, not {type(schema).__name__}.")
    try:
        text = json.dumps(schema, allow_nan=False, default=_as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"The schema is not plain JSON: {error}.") from None
    if len(text) > MOST_SCHEMA_BYTES:
        raise UserError(f"The schema is over the limit of {MOST_SCHEMA_BYTES >> 20} MiB.")
    level, references = [copy := json.loads(text)], list[int]()
    for depth in range(1, DEEPEST + 1):
        found = {str(each["$ref"]) for each in level if isinstance(each, dict) and "$ref" in each}
        references += [depth] * len(found)
        parts = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [part for some in parts for part in some]
    if level:
        raise UserError(f"The schema is nested more than {DEEPEST} levels deep. Name its parts with $ref.")
    if sum(references) > MOST_REFERENCE_LEVELS:
        raise UserError(f"The schema has {len(references):,} uses of $ref, which is too many to follow.")
    return {} if copy is True else copy


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def subschemas(schema: Any) -> Iterator[Schema]:
    """The schema and all within it, each after its own parts."""
    if not isinstance(schema, dict):
        return
    parts = [schema.get(keyword) for keyword in _ONE]
    parts += [part for keyword in _LISTS if isinstance(schema.get(keyword), list) for part in schema[keyword]]
    parts += [part for keyword in _MAPS if isinstance(schema.get(keyword), dict) for part in schema[keyword].values()]
    for part in parts:
        yield from subschemas(part)
    yield schema


def json_rule(schema: Any, lenient: bool = False) -> str:
    """A rule's body. With `lenient`, keywords that cannot be enforced are passed over."""
    original, schema = checked_schema(schema), checked_schema(schema)
    nodes = list(subschemas(schema))
    composed = any(map(_is_composed, nodes))
    rewritings: list[Callable[[Schema], None]] = [_format, _unique, _trivial, _negation, _dependencies, _property_count]
    try:
        for node in nodes:
            if not composed:
                _close(node)
            for rewrite in rewritings:
                rewrite(node)
            if "oneOf" in node and (branches := separated(node, original)) is not None:
                del node["oneOf"]
                _also(node, {"anyOf": branches})
    except (TypeError, AttributeError, KeyError, ValueError) as error:
        raise UserError(f"The schema is malformed where it has {', '.join(map(repr, list(node)[:8]))}.") from error
    return "%json " + json.dumps(schema | {"x-guidance": _STYLE | {"lenient": lenient}})


def _is_composed(node: Schema) -> bool:
    """Whether it joins several descriptions of one object, each of which may know other properties."""
    if isinstance(parts := node.get("allOf"), list) and len(parts) > 1:
        return True
    joins = node.keys() & {"allOf", "anyOf", "oneOf", "$ref", "dependencies", "dependentRequired", "dependentSchemas"}
    return len(joins) + bool(node.keys() & {"properties", "required"}) > 1


def _close(node: Schema) -> None:
    """Where properties are listed, a model is not to make up more, unless the schema says that it may."""
    opens = node.keys() & {"additionalProperties", "patternProperties", "minProperties"}
    listed, required = node.get("properties"), node.get("required", [])
    if listed and not opens and isinstance(required, list) and set(required) <= listed.keys():
        node["additionalProperties"] = False


def _also(node: Schema, more: Schema) -> None:
    if node.keys().isdisjoint(more) and more.keys() == {"anyOf"}:
        node.update(more)
    else:
        node["allOf"] = [*node.get("allOf", ()), more]


def _format(node: Schema) -> None:
    """A format that the standard does not name is only a remark."""
    if "format" in node and node["format"] not in _ENFORCED_FORMATS:
        name = str(node.pop("format"))
        if name in _NARROWER_FORMATS:
            node["format"] = _NARROWER_FORMATS[name]
        elif name in _FORMAT_PATTERNS and not node.keys() & {"pattern", "enum", "const"}:
            node["pattern"] = _FORMAT_PATTERNS[name]


def _unique(node: Schema) -> None:
    """Distinct items out of a few values become a choice among their subsets."""
    items = node.get("items")
    values = items.get("enum", ()) if isinstance(items, dict) and "prefixItems" not in node else ()
    if not node.get("uniqueItems") or node.get("maxItems", 2) < 2 or node.get("type", "array") in ("string", "object"):
        node.pop("uniqueItems", None)
    elif 0 < len(values) <= _MOST_UNIQUE_VALUES and "enum" not in node:
        distinct = [value for place, value in enumerate(values) if value not in values[:place]]
        node["enum"] = [some for size in range(len(distinct) + 1) for some in combinations(distinct, size)]
        del node["uniqueItems"]


def _trivial(node: Schema) -> None:
    """Drop what asks for nothing, and say `propertyNames` in other words."""
    if "if" not in node or not node.keys() & {"then", "else"}:
        for keyword in ("if", "then", "else"):
            node.pop(keyword, None)
    names = node.get("propertyNames")
    if isinstance(names, dict) and not node.keys() & {"properties", "patternProperties"}:
        rest, values = names.keys() - {"type", "title", "description"}, node.get("additionalProperties", True)
        if rest == {"pattern"}:
            node |= {"patternProperties": {names["pattern"]: values}, "additionalProperties": False}
        elif rest == {"enum"}:
            node |= {"properties": dict.fromkeys(names["enum"], values), "additionalProperties": False}
        if rest in (set(), {"pattern"}, {"enum"}):
            del node["propertyNames"]


def _negation(node: Schema) -> None:
    """`not` of `required`, alone or among alternatives, rules a property out."""
    if not isinstance(negated := node.get("not"), dict):
        return
    parts = negated["anyOf"] if negated.keys() == {"anyOf"} else [negated]
    if all(isinstance(part, dict) and part.keys() - {"type"} == {"required"} and part["required"] for part in parts):
        del node["not"]
        for part in parts:
            _also(node, {"type": "object", "anyOf": [without(name) for name in part["required"]]})


def _dependencies(node: Schema) -> None:
    """Either a property is absent, or what it depends on holds."""
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        if keyword in node and len(node[keyword]) <= _MOST_DEPENDENCIES:
            for name, needs in node.pop(keyword).items():
                present = needs if isinstance(needs, dict | bool) else {"required": list(needs)}
                _also(node, {"anyOf": [present, without(name)]})


def _property_count(node: Schema) -> None:
    """A bound that the listed properties meet anyway."""
    if "minProperties" in node and node["minProperties"] <= len(set(node.get("required") or ())):
        del node["minProperties"]
    listed = node.get("properties", ())
    if listed and node.get("maxProperties", -1) >= len(listed) and "patternProperties" not in node:
        node["additionalProperties"] = False
        del node["maxProperties"]
