"""Writing a folder that stock transformers loads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.core.checkpoint import Checkpoint, Pooling, write_tensors
from lmkiln.core.spec import Spec
from lmkiln.core.weights import real_dtype
from lmkiln.errors import unknown
from lmkiln.formats import model_card
from lmkiln.formats.families import plan_export
from lmkiln.formats.generation_config import generation_config
from lmkiln.formats.huggingface import ANSWERS
from lmkiln.formats.layout import with_zero_biases
from lmkiln.formats.sentence_transformers import dense_files, pooling_files, scoring_config
from lmkiln.system import storage

_PRECISIONS = ("f32", "f16", "bf16")


def checked_precision(precision: str) -> str:
    if precision not in _PRECISIONS:
        raise unknown("precision for a Hugging Face folder", precision, _PRECISIONS)
    return precision


def _as_texts(files: Mapping[str, Any]) -> dict[str, str]:
    return {name: json.dumps(content, indent=2, ensure_ascii=False) + "\n" for name, content in files.items()}


def _token_ids(checkpoint: Checkpoint) -> dict[str, Any]:
    start, ends = checkpoint.tokenizer.special_tokens.start, list(checkpoint.tokenizer.special_tokens.ends)
    # Each family has a padding id of its own, which another vocabulary may not reach.
    named = checkpoint.tokenizer.named_tokens()
    padding = named.get("pad_token", named.get("eos_token"))
    return {
        "bos_token_id": start,
        "eos_token_id": ends if len(ends) > 1 else ends[0] if ends else None,
        "pad_token_id": padding and checkpoint.tokenizer.backend.token_to_id(padding),
    }


def chat_files(checkpoint: Checkpoint, library: str | None = None) -> dict[str, str]:
    """The tokenizer, the settings for generating and the card, which go with weights and with adapters alike."""
    manifest, tokenizer = checkpoint.manifest, checkpoint.tokenizer
    special_tokens, named = tokenizer.special_tokens, tokenizer.named_tokens()
    # The generic class takes tokenizer.json as it is; a family's own class would put its own rules in.
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    settings["model_max_length"] = min(checkpoint.spec.context, manifest.pooling.max_tokens or checkpoint.spec.context)
    settings["model_input_names"] = ["input_ids", *["token_type_ids"] * checkpoint.spec.second_text, "attention_mask"]
    if special_tokens.response_template:
        settings["response_template"] = special_tokens.response_template
    files = {
        "generation_config.json": generation_config(manifest.sampling, manifest.stopping) | _token_ids(checkpoint),
        "tokenizer_config.json": settings | {"pad_token": named.get("eos_token")} | named,
    }
    if manifest.answers:
        files[ANSWERS] = manifest.answers.model_dump()
    texts = _as_texts(files) | {"tokenizer.json": tokenizer.to_json()}
    if special_tokens.chat_template:
        texts["chat_template.jinja"] = special_tokens.chat_template
    return texts | {"README.md": model_card.markdown(checkpoint, library)}


def is_bare(spec: Spec, headless: bool) -> bool:
    """Whether transformers has it as a model with no head, whose tensors' names have no prefix."""
    return not spec.scorer and (headless or not spec.causal)


def write_huggingface(checkpoint: Checkpoint, out: Path, precision: str) -> None:
    dtype, spec, manifest = real_dtype(checked_precision(precision)), checkpoint.spec, checkpoint.manifest
    family, config, stock = plan_export(spec, manifest.provenance.architecture)
    files = {"config.json": _token_ids(checkpoint) | config | {"dtype": dtype.name}}
    if spec.scorer:
        files["config.json"] |= scoring_config(manifest.pooling, manifest.labels)
    elif manifest.pooling != Pooling() or spec.dense:
        files |= pooling_files(manifest.pooling, spec)
    prefix = family.prefix if is_bare(spec, manifest.headless) else ""
    if prefix and spec.causal:
        files["config.json"] |= {"architectures": [f"{family.class_name}Model"], "tie_word_embeddings": False}
    with storage.new_folder(out) as folder:
        for name, text in (_as_texts(files) | chat_files(checkpoint)).items():
            storage.write_text(folder / name, text)
        theirs = family.layout(stock).to_theirs(stock, with_zero_biases(stock, checkpoint.weights))
        tensors = {name.removeprefix(prefix): tensor.astype(dtype, copy=False) for name, tensor in theirs}
        for name, some in ({"model.safetensors": tensors} | dense_files(spec, checkpoint.weights)).items():
            write_tensors(folder / name, some, {"format": "pt"})
