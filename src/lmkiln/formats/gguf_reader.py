"""Reading a GGUF file, in any quantisation that the gguf package can expand.

The header is parsed here because that package's reader makes an array of every string, which takes
seconds for one vocabulary, and trusts the counts in a damaged file.
"""

import mmap
import struct
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from lmkiln.checkpoint import Checkpoint, Manifest
from lmkiln.errors import reading, validated
from lmkiln.formats.families import refuse_settings, scale_rotary
from lmkiln.formats.gguf_common import ARCHITECTURES, PRE_TOKENIZERS, SIZE_KEYS, eps_key, reorder_rotary
from lmkiln.sampling import Sampling
from lmkiln.spec import Spec
from lmkiln.tokenizer import Markers, Tokenizer
from lmkiln.weights import Weights, file_identity

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_UINT32, _STRING, _ARRAY, _UINT64 = 4, 8, 9, 10
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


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


def read_gguf(path: Path) -> Checkpoint:
    with reading(path, "GGUF"):
        fields, theirs = _open(path)
        refuse_settings(fields, {"general.architecture": tuple(ARCHITECTURES), "split.count": (0, 1)}, path)
        architecture = fields["general.architecture"]
        own = {key.removeprefix(f"{architecture}."): value for key, value in fields.items()}
        spec, tokenizer = _spec(architecture, own, theirs, path), _tokenizer(fields, path)
        given = {
            name: fields.get(f"general.sampling.{_SAMPLING_KEYS.get(name, name)}") for name in Sampling.model_fields
        }
        sampling = Sampling().replace(**{name: value and round(value, 6) for name, value in given.items()})
        manifest = validated(Manifest, {"model": spec, "markers": tokenizer.markers, "sampling": sampling}, str(path))

    def read(name: str) -> np.ndarray:
        return reorder_rotary(architecture, spec, name, theirs.read(name), writing=False)

    weights = ARCHITECTURES[architecture].to_ours(spec, Weights(theirs.shapes, read, theirs.identity), path)
    return Checkpoint(str(path), manifest, tokenizer, weights)


def _spec(architecture: str, fields: dict[str, Any], theirs: Weights, path: Path) -> Spec:
    settings = {setting: fields[key] for setting, key in SIZE_KEYS.items() if key in fields}
    settings["vocab_size"] = theirs.require("token_embd.weight", None, path)[0]
    settings |= {"norm_eps": fields[eps_key(architecture)], "tied": "output.weight" not in theirs}
    if architecture == "gpt2":
        return validated(
            Spec, settings | {"norm": "layer", "positions": "learned", "mlp": "gelu_tanh", "bias": True}, "model"
        )
    biases = {"qkv_bias": "attn_q", "out_bias": "attn_output", "mlp_bias": "ffn_up"}
    settings |= {setting: f"blk.0.{module}.bias" in theirs for setting, module in biases.items()}
    settings |= {"qk_norm": architecture == "qwen3", "rotary_base": fields.get("rope.freq_base", 10_000.0)}
    if "rope_freqs.weight" in theirs:
        settings["rotary_divisors"] = theirs["rope_freqs.weight"].tolist()
    spec = validated(Spec, settings, "model")
    fixed: dict[str, tuple[Any, ...]] = dict.fromkeys(
        ("rope.dimension_count", "attention.value_length"), (spec.head_size,)
    )
    fixed |= {"expert_count": (0,), "attention.sliding_window": (0,), "rope.scaling.attn_factor": (1,)}
    refuse_settings(fields, fixed | {"attention.causal": (True,)}, path)
    kind = fields.get("rope.scaling.type", "linear" if "rope.scaling.factor" in fields else "none")
    scaling = {"rope_type": "default" if kind == "none" else kind, "factor": fields.get("rope.scaling.factor")}
    scaling["original_max_position_embeddings"] = fields.get("rope.scaling.original_context_length")
    return scale_rotary(spec, scaling, path)


def _tokenizer(fields: dict[str, Any], path: Path) -> Tokenizer:
    refuse_settings(fields, {"tokenizer.ggml.model": ("gpt2", "llama")}, path)
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in fields.items()}
    spellings, bytewise = own["tokens"], own["model"] == "gpt2"
    kinds = own.get("token_type") or [1] * len(spellings)
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    pre = own.get("pre", "gpt-2") if bytewise else None
    if bytewise:
        refuse_settings(fields, {"tokenizer.ggml.pre": tuple(PRE_TOKENIZERS)}, path)
        merges = [tuple(merge.split(" ", 1)) for merge in own["merges"]]
        merges = [pair for pair in merges if "".join(pair) in vocabulary]
        options = {"normalized": str(pre).startswith("qwen"), "whole_words": pre == "llama-bpe"}
        backend = Tokenizer.from_merges(vocabulary, merges, PRE_TOKENIZERS[str(pre)], None, (), **options).backend
    else:
        backend = _sentencepiece(vocabulary, own["scores"], own.get("add_space_prefix", True))
    backend.add_special_tokens(
        [each for each, kind in zip(spellings, kinds, strict=True) if kind in (_UNKNOWN, _CONTROL)]
    )
    backend.add_tokens([each for each, kind in zip(spellings, kinds, strict=True) if kind == _USER_DEFINED])
    ends = tuple(dict.fromkeys(own[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in own))
    start = own.get("bos_token_id", ends[0] if ends else None)
    if start is not None and own.get("add_bos_token", pre in (None, "llama-bpe")):
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=["start", "$A"], special_tokens=[{"id": "start", "ids": [start], "tokens": [spellings[start]]}]
        )
    return Tokenizer(backend, Markers(start=start, ends=ends, chat_template=fields.get("tokenizer.chat_template")))


def _sentencepiece(vocabulary: dict[str, int], scores: list[float], space_first: bool) -> Any:
    """Llama 2's kind: of the neighbours that make a known piece, those with the best score merge first."""
    from tokenizers import decoders, models, normalizers

    pairs = [(piece[:at], piece[at:]) for piece in vocabulary for at in range(1, min(len(piece), 64))]
    merges = [pair for pair in pairs if pair[0] in vocabulary and pair[1] in vocabulary]
    merges.sort(key=lambda pair: -scores[vocabulary["".join(pair)]])
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * space_first + [normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * space_first)
    return backend
