"""How one arm of a study departs from what they all share."""

import unicodedata
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from lmkiln.errors import UserError, validated
from lmkiln.system import storage
from lmkiln.training.config import RunConfig
from lmkiln.training.settings import TrainSettings, normalise_keys

_SECTIONS = {"model": "model", "train": "train", "plugin": "plugin_settings"}


def _is_name(name: str) -> bool:
    """Letters of any script, with their marks, and digits. It is also a folder's name."""
    kinds = [letter == "_" or unicodedata.category(letter)[0] in "LMN" for letter in name]
    return (
        0 < len(name) <= 40 and kinds[0] and all(kind or each in ".+-" for kind, each in zip(kinds, name, strict=True))
    )


class Variant(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    preset: str | None = None
    model: dict[str, str] = {}
    train: dict[str, str] = {}
    lora: int | None = Field(default=None, ge=0, le=1024)  # 0 tunes the whole model, where the others have adapters
    plugin: str | None = None
    plugin_settings: dict[str, str] = {}
    plugin_checksum: str | None = None

    @field_validator("name")
    @classmethod
    def _named(cls, name: str) -> str:
        if not _is_name(name):
            raise ValueError("it must be a short name")
        return name

    @classmethod
    def parse(cls, text: str, options: RunConfig) -> "Variant":
        """From NAME, or NAME:key=value,key=value. Unless it names a plug-in of its own, it has that of `options`."""
        name, _, listed = text.partition(":")
        if not _is_name(name):
            raise UserError(f"A variant starts with a short name, as in gated:model.residual=gated; not {text!r}.")
        fields: dict[str, Any] = {section: {} for section in _SECTIONS.values()}
        for change in filter(None, listed.split(",")):
            key, equals, value = map(str.strip, change.partition("="))
            section, dot, setting = key.partition(".")
            if not equals:
                raise UserError(f"In the variant {name}, {change!r} must be key=value.")
            if dot and section in _SECTIONS:
                own = {setting: value}
                fields[_SECTIONS[section]] |= own if section == "plugin" else normalise_keys(own, section)
            elif key in ("preset", "plugin", "lora"):
                fields[key] = 0 if key == "lora" and value.lower() == "none" else value
            else:
                raise UserError(
                    f"In the variant {name}, the key {key!r} must be "
                    f"model.{setting or key}, train.{setting or key}, plugin.{setting or key}, preset, plugin or lora."
                )
        if "plugin" not in fields:
            common = {key: str(value) for key, value in options.plugin_settings.items()}
            fields["plugin"] = options.plugin and str(options.plugin)
            fields["plugin_settings"] = common | fields["plugin_settings"]
        if plugin := fields["plugin"]:
            if not Path(plugin).is_file():
                raise UserError(f"There is no Python file {plugin} to plug in.")
            fields["plugin_checksum"] = storage.checksum(Path(plugin)).hex()
        validated(TrainSettings, fields["train"], "train")
        return validated(cls, fields | {"name": name}, "")

    def changes(self) -> list[str]:
        listed = [f"{key}={value}" for key in ("preset", "lora", "plugin") if (value := getattr(self, key)) is not None]
        return listed + [
            f"{section}.{key}={value}"
            for section, field in _SECTIONS.items()
            for key, value in getattr(self, field).items()
        ]

    def __str__(self) -> str:
        """As --variant takes it."""
        return ":".join(filter(None, [self.name, ",".join(self.changes())]))


def merged(known: list[Variant], given: list[Variant]) -> list[Variant]:
    """A study's variants, with any new ones after them."""
    if len({variant.name.lower() for variant in given}) < len(given):
        raise UserError("Two variants have the same name.")
    variants = {variant.name.lower(): variant for variant in known}
    for variant in given:
        if variants.setdefault(variant.name.lower(), variant) != variant:
            raise UserError(
                f"The study has run {variant.name} with other settings or plug-in code. Give this one a new name."
            )
    # A file that the study only remembers is not run: the folder may have come from someone else.
    for variant in (variant for variant in known if variant.plugin and variant not in given):
        raise UserError(f"Name --variant {variant} again, to let its plug-in run.")
    if not variants:
        raise UserError("Name the variants, baseline first: --variant baseline --variant gated:model.residual=gated")
    return list(variants.values())
