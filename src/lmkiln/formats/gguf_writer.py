"""Writing a GGUF file that stock llama.cpp loads."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from gguf import LlamaFileType, TokenType

from lmkiln import storage
from lmkiln.checkpoint import Checkpoint
from lmkiln.errors import UserError, unknown
from lmkiln.formats import model_card
from lmkiln.formats.families import refuse_inexpressible, stock_family
from lmkiln.formats.gguf_common import ARCHITECTURES, PRE_TOKENIZERS, SIZE_KEYS, eps_key, reorder_rotary
from lmkiln.formats.names import with_zero_biases
from lmkiln.tokenizer import GPT2_PATTERN, Tokenizer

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
    spec, architecture = checkpoint.spec, stock_family(checkpoint.spec)
    needs: dict[str, tuple[Any, ...]] = {"rotary_gain": (1,)}
    if architecture == "gpt2":
        needs["mlp"], spec = ("gelu_tanh",), spec.replace(bias=True)
    elif architecture != "llama":
        needs |= {"out_bias": (False,), "rotary_divisors": ((),)}
    if architecture == "qwen2":
        needs["head_size"] = (spec.width / spec.heads,)
    refuse_inexpressible(spec, needs, f"llama.cpp's {architecture}")

    with storage.replacing(out) as partial:
        writer = gguf.GGUFWriter(partial, architecture)
        try:
            _add_settings(writer, checkpoint, architecture, _FORMATS[precision][1])
            _add_tokenizer(writer, checkpoint.tokenizer, spec.vocab_size)
            for name, tensor in ARCHITECTURES[architecture].to_theirs(spec, with_zero_biases(spec, checkpoint.weights)):
                kind = _format_of(name, tensor, _FORMATS[precision][0], spec.tied)
                ordered = reorder_rotary(architecture, spec, name, tensor, writing=True)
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


def _add_settings(writer: gguf.GGUFWriter, checkpoint: Checkpoint, architecture: str, file_type: LlamaFileType) -> None:
    spec, sampling = checkpoint.spec, checkpoint.manifest.sampling
    writer.add_name(Path(checkpoint.name).name or "model")
    writer.add_description("; ".join(f"{name}: {value}" for name, value in model_card.facts(checkpoint).items()))
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for setting, key in SIZE_KEYS.items():
        writer.add_uint32(f"{architecture}.{key}", getattr(spec, setting))
    writer.add_value_length(spec.head_size)
    writer.add_vocab_size(spec.vocab_size)
    writer.add_float32(f"{architecture}.{eps_key(architecture)}", spec.norm_eps)
    if spec.positions == "rotary":
        writer.add_rope_freq_base(spec.rotary_base)
        writer.add_rope_dimension_count(spec.head_size)
    writer.add_sampling_temp(sampling.temperature)
    writer.add_sampling_top_k(sampling.top_k)
    writer.add_sampling_top_p(sampling.top_p)
    writer.add_sampling_min_p(sampling.min_p)
    writer.add_sampling_penalty_repeat(sampling.repetition_penalty)


def _patterns(splitter: dict[str, Any] | None) -> list[str | None]:
    """What a pre-tokenizer splits by, with None for a step that llama.cpp has no equal of."""
    match splitter:
        case {"type": "Sequence", "pretokenizers": steps}:
            return [pattern for step in steps for pattern in _patterns(step)]
        case {"type": "ByteLevel", "add_prefix_space": False, **rest}:
            return [GPT2_PATTERN] if rest.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [r"\p{N}"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
    return [None]


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    description, markers = tokenizer.description, tokenizer.markers
    patterns, model = tuple(_patterns(description["pre_tokenizer"])), description["model"]
    pre = next((name for name, known in PRE_TOKENIZERS.items() if known == patterns), None)
    plain = description["normalizer"] in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
    if pre is None or model["type"] != "BPE" or not tokenizer.byte_level or not plain:
        raise UserError(
            "This model cannot be exported as GGUF: its tokenizer is not a byte-level BPE that splits text as one of "
            f"{', '.join(PRE_TOKENIZERS)} does, so llama.cpp would give other ids."
        )
    if tokenizer.size > size:
        raise UserError(f"This model cannot be exported: it has {size} ids, and its tokenizer {tokenizer.size}.")
    added = {token["id"]: token["special"] for token in description["added_tokens"]}
    spellings = [tokenizer.backend.id_to_token(token) for token in range(size)]
    kinds = [TokenType.UNUSED if spelling is None else TokenType.NORMAL for spelling in spellings]
    for token, special in added.items():
        kinds[token] = TokenType.CONTROL if special else TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(
        [f"[PAD{token}]" if spelling is None else spelling for token, spelling in enumerate(spellings)]
    )
    writer.add_token_types(kinds)
    # llama.cpp insists on a merge; that of two markers can never apply.
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or [f"{spellings[0]} {spellings[0]}"])
    writer.add_bos_token_id(tokenizer.start)
    for add, token in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id), markers.ends or [tokenizer.start], strict=False
    ):
        add(token)
    writer.add_add_bos_token(tokenizer.encode("", framed=True)[:1] == [tokenizer.start])
    if markers.chat_template:
        writer.add_chat_template(markers.chat_template)
