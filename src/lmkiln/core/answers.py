"""The form of a model's answers, where they were JSON in its training data."""

import json
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, model_validator

# Our keywords in a schema.
SPAN = "x-span"  # the value is a span of the input. A string may also be empty, unless it has a minLength
ANY_ORDER = "x-any-order"  # the properties come in no fixed order, but as their spans do

Path = tuple[str, ...]
Schema = dict[str, Any]
OMITTED: Any = ...  # a field's value when its key is left out
TAGS_PER_SPAN = 4  # for its first unit, one inside, its last, and its only one
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


class SpanField(NamedTuple):
    path: Path
    types: tuple[str, ...]
    several: bool = False  # its spans are the items of a list
    wrapper: tuple[str, dict[str, Any]] | None = None  # each item is this object, with the span under this key


class ClassField(NamedTuple):
    path: Path
    values: tuple[Any, ...]
    member: Any = OMITTED  # if given, the field is a list, and `values` say whether this is in it


class Fields(NamedTuple):
    """An extractor's head has a row for "no span", then the spans' tags, then the classes' values."""

    spans: list[SpanField]
    classes: list[ClassField]

    @property
    def tags(self) -> int:
        return 1 + TAGS_PER_SPAN * len(self.spans)

    @property
    def class_bounds(self) -> list[tuple[int, int]]:
        bounds = [(0, self.tags)]
        for field in self.classes:
            bounds.append((bounds[-1][1], bounds[-1][1] + len(field.values)))
        return bounds[1:]

    @property
    def size(self) -> int:
        return self.tags + sum(len(field.values) for field in self.classes)


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "object")


def span_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def types_of(schema: Schema) -> tuple[str, ...]:
    named = schema.get("type", ())
    return (named,) if isinstance(named, str) else tuple(named)


def fields_of(schema: Schema) -> Fields | None:
    """None unless every value is a span of the input, or one of a few."""
    fields = Fields([], [])
    return fields if _collect(schema, (), True, fields) and fields.size > 1 else None


def _collect(schema: Schema, path: Path, required: bool, fields: Fields) -> bool:
    kinds, items = set(types_of(schema)) - {"null"}, schema.get("items", {})
    if schema.get(SPAN):
        fields.spans.append(SpanField(path, types_of(schema)))
    elif "enum" in schema:
        fields.classes.append(ClassField(path, (*schema["enum"], *([] if required else [OMITTED]))))
    elif kinds == {"object"} and schema.get("additionalProperties") is False:
        always = schema["required"] if required and "null" not in types_of(schema) else ()
        return all(_collect(own, (*path, name), name in always, fields) for name, own in schema["properties"].items())
    elif kinds != {"array"}:
        return False
    elif items.get(SPAN):
        fields.spans.append(SpanField(path, types_of(items), several=True))
    elif "enum" in items:
        fields.classes.extend(ClassField(path, (False, True), value) for value in items["enum"])
    elif schema.get("maxItems") != 0:
        return _collect_entities(items, path, fields)
    return True


def _collect_entities(items: Schema, path: Path, fields: Fields) -> bool:
    """A list of objects that each hold a span and its kind."""
    properties = items.get("properties", {})
    spans = [name for name, own in properties.items() if own.get(SPAN)]
    kinds = [name for name, own in properties.items() if "enum" in own]
    if (
        types_of(items) != ("object",)
        or len(spans) != 1
        or len(kinds) > 1
        or set(items["required"]) != {*spans, *kinds}
    ):
        return False
    for rest in [{name: value} for name in kinds for value in properties[name]["enum"]] or [{}]:
        wrapper = (spans[0], dict.fromkeys(properties) | rest)
        fields.spans.append(SpanField(path, types_of(properties[spans[0]]), True, wrapper))
    return len(properties) == len(spans) + len(kinds)


class Answers(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    json_schema: Schema
    compact: bool = False  # written with no space after commas and colons
    tagged: bool = False  # the model is an extractor: it tags its input, and writes no tokens
    marks_capitals: bool = False  # its vocabulary is uncased, so a token goes before each unit that has a capital

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        try:
            if fields_of(self.json_schema) is None and self.tagged:
                raise ValueError("an extractor cannot give answers of this schema")
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError("the schema is damaged") from error
        return self

    @property
    def separators(self) -> tuple[str, str]:
        return (",", ":") if self.compact else (", ", ": ")

    @property
    def fields(self) -> Fields:
        fields = fields_of(self.json_schema)
        assert fields is not None
        return fields
