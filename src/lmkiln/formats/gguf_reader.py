"""Reading a GGUF file, in any quantisation that the gguf package can expand.

The header is parsed here because that package's reader makes an array of every string, which takes
seconds for one vocabulary, and trusts the counts in a damaged file.
"""

import json
import mmap
import re
import struct
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.core.checkpoint import Checkpoint, Manifest
from lmkiln.core.sampling import Sampling
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights, file_identity
from lmkiln.errors import UserError, reading, validated
from lmkiln.formats import gguf_tokenizer
from lmkiln.formats.families import families
from lmkiln.formats.family import Family
from lmkiln.formats.gguf_common import (
    LABELS_KEY,
    POOLING_KEY,
    POOLING_TYPES,
    PROVENANCE_KEY,
    RANKING,
    SIZE_KEYS,
    STOPPING_KEY,
)
from lmkiln.formats.settings import Settings

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_UINT32, _STRING, _ARRAY, _UINT64 = 4, 8, 9, 10
_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)  # as llama-gguf-split names them
# These describe the model and how it was quantised, or tune a sampler that is off.
_HARMLESS = r"""
    general\.(?!sampling\.|tensor_extra).* quantize\..* split\..* general\.sampling\.(xtc_threshold|mirostat_(tau|eta))
    [\w-]+\.vocab_size [\w-]+\.rope\.scaling\.finetuned
"""


class _Header:
    def __init__(self, memory: mmap.mmap) -> None:
        self._memory, self.position = memory, 4
        if memory[:4] != b"GGUF" or self.value(_UINT32) not in (2, 3):
            raise ValueError("it is not a little-endian GGUF file of version 2 or 3")

    def _take(self, size: int) -> bytes:
        self.position += size
        if self.position > len(self._memory):
            raise ValueError("it is cut short")
        return self._memory[self.position - size : self.position]

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")
        if kind != _ARRAY:
            return self._numbers(kind, 1)[0]
        kind, count = self.value(_UINT32), self.value(_UINT64)
        return self._numbers(kind, count) if kind in _NUMBERS else [self.value(kind) for _ in range(count)]

    def _numbers(self, kind: int, count: int) -> list[Any]:
        if kind not in _NUMBERS:
            raise ValueError(f"it has a value of the unknown type {kind}")
        data = self._take(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        return list(struct.unpack(f"<{count}{_NUMBERS[kind]}", data))


def _open(path: Path) -> tuple[dict[str, Any], Weights]:
    import gguf

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
        header, fields, places, shapes = _Header(memory), {}, {}, {}
        tensor_count, field_count = header.value(_UINT64), header.value(_UINT64)
        for _ in range(field_count):
            key = header.value(_STRING)
            fields[key] = header.value(header.value(_UINT32))
        for _ in range(tensor_count):
            name = header.value(_STRING)
            shapes[name] = tuple(reversed([header.value(_UINT64) for _ in range(header.value(_UINT32))]))
            kind = gguf.GGMLQuantizationType(header.value(_UINT32))
            places[name] = (kind, gguf.quant_shape_to_byte_shape(shapes[name], kind), header.value(_UINT64))
        start = header.position + -header.position % fields.get("general.alignment", 32)
        if any(start + offset + prod(shape) > len(memory) for _, shape, offset in places.values()):
            raise ValueError("it is cut short")

    def read(name: str) -> np.ndarray:
        kind, shape, offset = places[name]
        with reading(f"{name} in {path}", kind.name):
            return gguf.dequantize(np.fromfile(path, np.uint8, prod(shape), offset=start + offset).reshape(shape), kind)

    return fields, Weights(shapes, read, file_identity(path))


def _open_parts(path: Path) -> tuple[dict[str, Any], Weights]:
    """A model in several files opens by the name of any. The first has the metadata."""
    fields, weights = _open(path)
    if (count := fields.get("split.count", 1)) <= 1:
        return fields, weights
    name = _PART.fullmatch(path.name)
    if name is None or int(name[2]) != count:
        raise UserError(f"{path} is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf.")
    parts = []
    for file in (path.with_name(f"{name[1]}-{number + 1:05}-of-{name[2]}{name[3]}") for number in range(count)):
        with reading(file, "GGUF"):
            parts.append((fields, weights) if file == path else _open(file))
    owners = {tensor: part for _, part in parts for tensor in part}
    shapes = {tensor: part.shapes[tensor] for tensor, part in owners.items()}
    identity = "\n".join(str(part.identity) for _, part in parts)
    return parts[0][0], Weights(shapes, lambda tensor: owners[tensor].read(tensor), identity)


def read_gguf(path: Path) -> Checkpoint:
    with reading(path, "GGUF"):
        values, theirs = _open_parts(path)
        fields = Settings(values, path)
        fields.require({"general.architecture": tuple(gguf_families()), "general.type": ("model",)})
        name = fields["general.architecture"]
        family, own = gguf_families()[name], fields.within(f"{name}.")
        spec, tokenizer = read_spec(family, own, theirs), gguf_tokenizer.read_tokenizer(fields)
        modes = {0: "mean"} | {number: mode for mode, number in POOLING_TYPES.items()}
        mode = own.choice("pooling_type", [*modes, RANKING] if spec.scorer else modes, 0)
        ranking = own.choice("classifier.pooling_type", modes, 1 if name == "modern-bert" else 2)
        labels = own.get("classifier.output_labels")
        described = {"base": fields.get("general.name", path.stem), "license": fields.get("general.license")}
        parts = {
            "model": spec,
            "special_tokens": tokenizer.special_tokens,
            "sampling": _sampling(fields),
            "stopping": json.loads(fields.get(STOPPING_KEY, "{}")),
            "pooling": json.loads(fields.get(POOLING_KEY, "{}")) | {"mode": modes[ranking if spec.scorer else mode]},
            "encoder_logits": family.has_head and not spec.causal,
            "provenance": json.loads(fields[PROVENANCE_KEY]) if PROVENANCE_KEY in fields else described,
        }
        if spec.scorer:
            names = labels or [f"LABEL_{label}" for label in range(spec.scorer[-1].width)]
            parts["labels"] = {"names": names, "activation": fields.get(LABELS_KEY, "softmax" if names[1:] else "none")}
        manifest = validated(Manifest, parts, str(path))
        if "window" not in spec.mixers and "attention.sliding_window_pattern" not in own:
            own.require({"attention.sliding_window": (0,)})
        fields.finish(_HARMLESS + gguf_tokenizer.HARMLESS)
    if len(theirs.shapes.get("cls.output.weight", (0, 0))) == 1:  # a matrix of one row may be stored as a vector
        theirs.shapes["cls.output.weight"] = (1, *theirs.shapes["cls.output.weight"])
    return Checkpoint(str(path), manifest, tokenizer, family.gguf_layout(spec, theirs).to_ours(spec, theirs, path))


def _sampling(fields: Settings) -> Sampling:
    prefix = "general.sampling."
    fields.require({f"{prefix}xtc_probability": (0,), f"{prefix}mirostat": (0,), f"{prefix}penalty_last_n": (-1,)})
    given = {name: fields.get(prefix + _SAMPLING_KEYS.get(name, name)) for name in Sampling.model_fields}
    return Sampling().replace(**{name: value and round(value, 6) for name, value in given.items()})


def gguf_families() -> dict[str, Family]:
    return {name: family for family in families().values() for name in family.gguf_names}


def read_spec(family: Family, fields: Settings, theirs: Weights) -> Spec:
    """`fields` are those within the architecture's name."""
    sizes = {setting: fields[key] for setting, key in SIZE_KEYS.items() if key in fields}
    sizes["vocab_size"] = theirs.require("token_embd.weight", None, fields.source)[0]
    sizes |= {"norm_eps": fields[family.gguf_eps_key], "tied": "output.weight" not in theirs}
    spec = family.read_gguf(sizes | {"causal": fields.get("attention.causal", True)}, fields, theirs)
    fixed: dict[str, tuple[Any, ...]] = {
        **dict.fromkeys(("attention.key_length", "attention.value_length"), (spec.head_size,)),
        **dict.fromkeys(("expert_count", "expert_used_count"), (0,)),
        "rope.dimension_count": (spec.turned,),
        "rope.scaling.attn_factor": (1,),
        "embedding_length_out": (spec.width,),
    }
    fields.require(fixed)
    return spec
