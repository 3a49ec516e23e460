"""Writing a GGUF file that stock llama.cpp loads."""

from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from gguf import LlamaFileType

from lmkiln.core.checkpoint import Checkpoint, Pooling
from lmkiln.core.sampling import Stopping
from lmkiln.errors import UserError, unknown
from lmkiln.formats import model_card
from lmkiln.formats.families import family_to_export
from lmkiln.formats.family import Family
from lmkiln.formats.gguf_common import (
    POOLING_KEY,
    POOLING_TYPES,
    PROVENANCE_KEY,
    SIZE_KEYS,
    STOPPING_KEY,
)
from lmkiln.formats.gguf_tokenizer import write_tokenizer
from lmkiln.formats.layout import with_zero_biases
from lmkiln.system import storage

_FORMATS = {
    "f32": (Format.F32, LlamaFileType.ALL_F32),
    "f16": (Format.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (Format.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (Format.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "q4_0": (Format.Q4_0, LlamaFileType.MOSTLY_Q4_0),
}
_SYNONYMS = {"int8": "q8_0", "int4": "q4_0"}


def write_gguf(checkpoint: Checkpoint, out: Path, precision: str) -> None:
    precision = _SYNONYMS.get(precision.lower(), precision.lower())
    if precision not in _FORMATS:
        raise unknown("precision for GGUF", precision, [*_FORMATS, "int8", "int4"])
    out = storage.unused_path(out)
    family = family_to_export(checkpoint.spec)
    spec, layout = family.as_gguf(checkpoint.spec), family.gguf_layout
    assert layout is not None
    if (mode := checkpoint.manifest.pooling.mode) not in POOLING_TYPES:
        raise UserError(f"This model cannot be exported as GGUF: llama.cpp has no {mode} pooling.")

    with storage.replacing(out) as partial:
        writer = gguf.GGUFWriter(partial, family.name)
        try:
            _add_settings(writer, checkpoint, family, _FORMATS[precision][1])
            write_tokenizer(writer, checkpoint.tokenizer, spec.vocab_size)
            for name, tensor in layout.to_theirs(spec, with_zero_biases(spec, checkpoint.weights)):
                kind = _format_of(name, tensor, _FORMATS[precision][0], spec.tied)
                ordered = family.reorder_gguf(spec, name, tensor, writing=True)
                writer.add_tensor(name, gguf.quantize(ordered, kind), raw_dtype=kind)
            if spec.rotary_divisors:
                writer.add_tensor("rope_freqs.weight", np.array(spec.rotary_divisors, np.float32))
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _format_of(name: str, tensor: np.ndarray, wanted: Format, tied: bool) -> Format:
    """As llama.cpp's own quantiser chooses, except that the head's 6 bits are 8 here."""
    if tensor.ndim == 1 or name.startswith("position_embd"):
        return Format.F32
    if tensor.shape[1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Format.F16
    is_head = name == ("token_embd.weight" if tied else "output.weight")
    return Format.Q8_0 if is_head and wanted == Format.Q4_0 else wanted


def _add_settings(writer: gguf.GGUFWriter, checkpoint: Checkpoint, family: Family, file_type: LlamaFileType) -> None:
    spec, manifest = checkpoint.spec, checkpoint.manifest
    sampling, pooling = manifest.sampling, manifest.pooling
    writer.add_name(Path(checkpoint.name).name or "model")
    writer.add_description("; ".join(f"{name}: {value}" for name, value in model_card.facts(checkpoint).items()))
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for setting, key in SIZE_KEYS.items():
        writer.add_uint32(f"{family.name}.{key}", getattr(spec, setting))
    writer.add_value_length(spec.head_size)
    writer.add_vocab_size(spec.vocab_size)
    writer.add_float32(f"{family.name}.{family.gguf_eps_key}", spec.norm_eps)
    if spec.positions == "rotary":
        writer.add_rope_freq_base(spec.rotary_base)
        writer.add_rope_dimension_count(spec.head_size)
    writer.add_sampling_temp(sampling.temperature)
    writer.add_sampling_top_k(sampling.top_k)
    writer.add_sampling_top_p(sampling.top_p)
    writer.add_sampling_min_p(sampling.min_p)
    writer.add_sampling_penalty_repeat(sampling.repetition_penalty)
    if pooling != Pooling():
        writer.add_uint32(f"{family.name}.pooling_type", POOLING_TYPES[pooling.mode])
        writer.add_string(POOLING_KEY, pooling.model_dump_json(exclude={"mode"}))
    if manifest.stopping != Stopping():
        writer.add_string(STOPPING_KEY, manifest.stopping.model_dump_json())
    history = manifest.history
    writer.add_string(PROVENANCE_KEY, history.model_dump_json(exclude_defaults=True))
    if history.license:
        writer.add_license(history.license)
    if history.base:
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, history.base)
