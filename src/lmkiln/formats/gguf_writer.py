"""Writing a GGUF file that stock llama.cpp loads."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from gguf import LlamaFileType

from lmkiln.core.checkpoint import Checkpoint, Pooling
from lmkiln.core.sampling import Stopping
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.errors import UserError, unknown
from lmkiln.formats import model_card
from lmkiln.formats.expressing import refuse_inexpressible
from lmkiln.formats.families import plan_export
from lmkiln.formats.gguf_common import (
    LABELS_KEY,
    POOLING_KEY,
    POOLING_TYPES,
    PROVENANCE_KEY,
    RANKING,
    SIZE_KEYS,
    STOPPING_KEY,
    add_field,
)
from lmkiln.formats.gguf_reader import gguf_families, read_spec
from lmkiln.formats.gguf_tokenizer import write_tokenizer
from lmkiln.formats.layout import with_zero_biases
from lmkiln.formats.settings import Settings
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
    manifest = checkpoint.manifest
    if manifest.headless and not manifest.model.scorer and manifest.pooling == Pooling():
        raise UserError("This model cannot be exported as GGUF: it was saved without its head.")
    if manifest.pooling.mode not in POOLING_TYPES:
        raise UserError(f"This model cannot be exported as GGUF: llama.cpp has no {manifest.pooling.mode} pooling.")
    name, spec, keys, extra = _plan(checkpoint)
    layout = gguf_families()[name].gguf_layout(spec)

    with storage.replacing(out) as partial:
        writer = gguf.GGUFWriter(partial, name)
        try:
            _add_settings(writer, checkpoint, _FORMATS[precision][1])
            for key, value in keys.items():
                add_field(writer, f"{name}.{key}", value)
            write_tokenizer(writer, checkpoint.tokenizer, spec.vocab_size, name)
            for theirs, tensor in chain(
                layout.to_theirs(spec, with_zero_biases(spec, checkpoint.weights)), extra.items()
            ):
                kind = _format_of(theirs, tensor, _FORMATS[precision][0], spec.tied)
                writer.add_tensor(theirs, gguf.quantize(tensor, kind), raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _plan(checkpoint: Checkpoint) -> tuple[str, Spec, dict[str, Any], dict[str, np.ndarray]]:
    """The architecture, the spec that llama.cpp will run, the architecture's keys, and tensors that hold settings."""
    manifest, spec = checkpoint.manifest, checkpoint.spec
    export = plan_export(spec, manifest.provenance.architecture)
    if (name := export.family.gguf_name(spec)) is None:
        raise UserError(f"This model cannot be exported as GGUF: llama.cpp has no {export.family.name} architecture.")
    family = gguf_families()[name]
    keys: dict[str, Any] = {key: getattr(spec, setting) for setting, key in SIZE_KEYS.items()}
    keys |= {
        "attention.value_length": spec.head_size,
        "vocab_size": spec.vocab_size,
        family.gguf_eps_key: spec.norm_eps,
    }
    if spec.positions == "rotary":
        keys |= {"rope.freq_base": spec.rotary_base, "rope.dimension_count": spec.turned}
    if not spec.causal:
        keys["attention.causal"] = False
    if spec.scorer:
        keys |= {"pooling_type": RANKING, "classifier.pooling_type": POOLING_TYPES[manifest.pooling.mode]}
        keys["classifier.output_labels"] = list(manifest.labels.names)
        keys |= {"classifier.activation": spec.scorer[0].activation} if spec.scorer[1:] else {}
    elif manifest.pooling != Pooling() or not spec.causal:
        keys["pooling_type"] = POOLING_TYPES[manifest.pooling.mode]
    own, extra = family.write_gguf(spec)
    keys |= own
    shapes = family.gguf_layout(spec).their_shapes(spec) | {key: tensor.shape for key, tensor in extra.items()}
    fields = Settings({f"{name}.{key}": value for key, value in keys.items()}, "The export")
    try:
        stock = read_spec(family, fields.within(f"{name}."), Weights(shapes, extra.__getitem__))
    except UserError as error:
        raise UserError(f"This model cannot be exported: llama.cpp's {name} has no such shape. {error}") from error
    refuse_inexpressible(spec, stock, f"llama.cpp's {name}")
    return name, stock, keys, extra


def _format_of(name: str, tensor: np.ndarray, wanted: Format, tied: bool) -> Format:
    """As llama.cpp's own quantiser chooses, except that the head's 6 bits are 8 here."""
    if tensor.ndim == 1 or re.search(r"^(position_embd|cls)\.|\.(shortconv\.conv|ssm_conv1d)\.", name):
        return Format.F32
    if tensor.shape[1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Format.F16
    is_head = name == ("token_embd.weight" if tied else "output.weight")
    return Format.Q8_0 if is_head and wanted == Format.Q4_0 else wanted


def _add_settings(writer: gguf.GGUFWriter, checkpoint: Checkpoint, file_type: LlamaFileType) -> None:
    manifest = checkpoint.manifest
    sampling, pooling = manifest.sampling, manifest.pooling
    writer.add_name(Path(checkpoint.name).name or "model")
    writer.add_description("; ".join(f"{name}: {value}" for name, value in model_card.facts(checkpoint).items()))
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_sampling_temp(sampling.temperature)
    writer.add_sampling_top_k(sampling.top_k)
    writer.add_sampling_top_p(sampling.top_p)
    writer.add_sampling_min_p(sampling.min_p)
    writer.add_sampling_penalty_repeat(sampling.repetition_penalty)
    if pooling != Pooling():
        writer.add_string(POOLING_KEY, pooling.model_dump_json(exclude={"mode"}))
    if manifest.model.scorer:
        writer.add_string(LABELS_KEY, manifest.labels.activation)
    if manifest.stopping != Stopping():
        writer.add_string(STOPPING_KEY, manifest.stopping.model_dump_json())
    history = manifest.history
    writer.add_string(PROVENANCE_KEY, history.model_dump_json(exclude_defaults=True))
    if history.license:
        writer.add_license(history.license)
    if history.base:
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, history.base)
