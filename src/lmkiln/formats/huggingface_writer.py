"""Writing a folder that stock transformers loads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.core.checkpoint import Checkpoint, Pooling, write_tensors
from lmkiln.core.weights import real_dtype
from lmkiln.errors import unknown
from lmkiln.formats import model_card
from lmkiln.formats.families import family_to_export
from lmkiln.formats.generation_config import generation_config
from lmkiln.formats.huggingface import ANSWERS
from lmkiln.formats.layout import with_zero_biases
from lmkiln.formats.sentence_transformers import pooling_files
from lmkiln.formats.settings import Settings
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
    return {"bos_token_id": start, "eos_token_id": ends if len(ends) > 1 else ends[0] if ends else None}


def chat_files(checkpoint: Checkpoint, library: str | None = None) -> dict[str, str]:
    """The tokenizer, the settings for generating and the card, which go with weights and with adapters alike."""
    manifest, tokenizer = checkpoint.manifest, checkpoint.tokenizer
    special_tokens, named = tokenizer.special_tokens, tokenizer.named_tokens()
    # The generic class takes tokenizer.json as it is; a family's own class would put its own rules in.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    settings |= {"model_max_length": checkpoint.spec.context, "model_input_names": ["input_ids", "attention_mask"]}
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


def write_huggingface(checkpoint: Checkpoint, out: Path, precision: str) -> None:
    dtype, family = real_dtype(checked_precision(precision)), family_to_export(checkpoint.spec)
    config = {"model_type": family.name} | family.write_config(checkpoint.spec)
    stock, pooling = family.read_config(Settings(config, "the export")), checkpoint.manifest.pooling
    files = {"config.json": config | _token_ids(checkpoint) | {"dtype": dtype.name}}
    texts = _as_texts(files | (pooling_files(pooling, stock) if pooling != Pooling() else {})) | chat_files(checkpoint)
    with storage.new_folder(out) as folder:
        for name, text in texts.items():
            storage.write_text(folder / name, text)
        theirs = family.layout.to_theirs(stock, with_zero_biases(stock, checkpoint.weights))
        tensors = {name: tensor.astype(dtype, copy=False) for name, tensor in theirs}
        write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
