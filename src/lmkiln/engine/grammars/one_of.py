"""`oneOf` as `anyOf`, which is the same once no value can fit two branches."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from lmkiln.core.answers import type_of

_TYPES = frozenset(("null", "boolean", "number", "string", "array", "object"))
_MOST_BRANCHES = 200  # every pair is compared
_MOST_PARTS = 50  # that are followed through $ref and allOf, which may go round in a circle


@dataclass
class _Facts:
    """What holds for every value that a schema accepts."""

    types: frozenset[str] = _TYPES
    values: list[Any] | None = None
    required: dict[str, None] = field(default_factory=dict)
    properties: dict[str, Any] = field(default_factory=dict)
    only: set[str] | None = None  # the properties that it may have, if it may have no others


def without(*names: str) -> dict[str, Any]:
    return {"properties": dict.fromkeys(names, False)}


def _target(reference: str, root: Any) -> Any:
    """True, of which nothing is known, for anything but a pointer into the schema itself."""
    found = root if reference.startswith("#/") or reference == "#" else True
    for step in unquote(reference).split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~"), True) if isinstance(found, dict) else True
    return found


def _types(schema: dict[str, Any], root: Any, depth: int) -> frozenset[str]:
    named = schema.get("type", list(_TYPES))
    types = frozenset(
        "number" if each == "integer" else each for each in ([named] if isinstance(named, str) else named)
    )
    for branches in (schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema and depth < 2):
        types &= frozenset().union(*(_facts(root, each, depth=depth + 1).types for each in branches))
    return types


def _facts(root: Any, *schemas: Any, depth: int = 0) -> _Facts:
    facts, waiting = _Facts(), list(schemas)
    for schema in (waiting.pop() for _ in range(_MOST_PARTS) if waiting):
        if not isinstance(schema, dict):
            continue
        if "$ref" in schema:  # older drafts ignore what stands beside it
            waiting.append(_target(schema["$ref"], root))
            continue
        waiting += schema.get("allOf", ())
        facts.types &= _types(schema, root, depth)
        if (values := [schema["const"]] if "const" in schema else schema.get("enum")) is not None:
            facts.values = values
            facts.types &= {type_of(value).replace("integer", "number") for value in values}
        if isinstance(required := schema.get("required"), list):
            facts.required |= dict.fromkeys(required)
        facts.properties = schema.get("properties", {}) | facts.properties
        if schema.get("additionalProperties") is False and not schema.get("patternProperties"):
            facts.only = set(schema.get("properties", ()))
    return facts


def _are_apart(one: _Facts, other: _Facts) -> bool:
    if one.values is not None and other.values is not None:
        return not any(value in other.values for value in one.values)
    return not one.types & other.types


def _keep_apart(own: _Facts, other: _Facts, root: Any, absent: list[str]) -> bool:
    """Have an object of `own` fail `other`, by what it lacks or requires. False if there is no such way."""
    differing = [
        name
        for name in own.properties
        if name in other.properties
        and _are_apart(_facts(root, own.properties[name]), _facts(root, other.properties[name]))
    ]
    foreign = [] if other.only is None else [name for name in own.properties | own.required if name not in other.only]
    lacking = [name for name in other.required if name not in own.required]
    if any(name in own.required for name in (*differing, *foreign)) or any(name in differing for name in lacking):
        return True
    if any(name in absent or (own.only is not None and name not in own.only) for name in lacking):
        return True
    if lacking:
        absent.append(min(lacking, key=own.properties.__contains__))
    elif telling := [name for name in (*differing, *foreign) if name not in absent]:
        own.required[telling[0]] = None
    return bool(lacking or telling)


def separated(node: dict[str, Any], root: Any) -> list[Any] | None:
    """The branches of the node's `oneOf`, each narrowed so as to fit no other. None if that cannot be done."""
    branches = node["oneOf"]
    if len(branches) > _MOST_BRANCHES:
        return None
    shared = {name: value for name, value in node.items() if name not in ("oneOf", "$ref")}
    alone, narrowed = [_facts(root, branch) for branch in branches], []
    for number, branch in enumerate(branches):
        own, absent, more = _facts(root, shared, branch), list[str](), dict[str, Any]()
        required = len(own.required)
        for other in (each for place, each in enumerate(alone) if place != number):
            if not _are_apart(own, other) and own.types == _TYPES and (own.properties or own.required):
                own.types, more["type"] = frozenset(["object"]), "object"  # which is what its author meant
            if not _are_apart(own, other) and not (
                own.types & other.types == {"object"} and _keep_apart(own, other, root, absent)
            ):
                return None
        more |= without(*absent) if absent else {}
        more |= {"required": list(own.required)} if len(own.required) > required else {}
        narrowed.append({"allOf": [branch, more]} if more else branch)
    return narrowed
