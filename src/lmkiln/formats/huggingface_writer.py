"""Writing a folder that stock transformers loads."""

import json
from pathlib import Path

from lmkiln.core.checkpoint import Checkpoint, Pooling, write_tensors
from lmkiln.core.weights import real_dtype
from lmkiln.errors import unknown
from lmkiln.formats import model_card
from lmkiln.formats.families import family_to_export
from lmkiln.formats.generation_config import generation_config
from lmkiln.formats.layout import with_zero_biases
from lmkiln.formats.sentence_transformers import pooling_files
from lmkiln.formats.settings import Settings
from lmkiln.system import storage

_PRECISIONS = ("f32", "f16", "bf16")


def write_huggingface(checkpoint: Checkpoint, out: Path, precision: str) -> None:
    if precision not in _PRECISIONS:
        raise unknown("precision for a Hugging Face folder", precision, _PRECISIONS)
    family, tokenizer = family_to_export(checkpoint.spec), checkpoint.tokenizer
    config = {"model_type": family.name} | family.write_config(checkpoint.spec)
    stock, manifest = family.read_config(Settings(config, "the export")), checkpoint.manifest
    special_tokens, named = tokenizer.special_tokens, tokenizer.named_tokens()
    ends = list(special_tokens.ends)
    ids = {"bos_token_id": special_tokens.start, "eos_token_id": ends if len(ends) > 1 else ends[0] if ends else None}
    # The generic class takes tokenizer.json as it is; a family's own class would put its own rules in.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    settings |= {"model_max_length": stock.context, "model_input_names": ["input_ids", "attention_mask"]}
    files = {
        "config.json": config | ids | {"dtype": real_dtype(precision).name},
        "generation_config.json": generation_config(manifest.sampling, manifest.stopping) | ids,
        "tokenizer_config.json": settings | {"pad_token": named.get("eos_token")} | named,
    }
    if manifest.pooling != Pooling():
        files |= pooling_files(manifest.pooling, stock)
    texts = {name: json.dumps(content, indent=2, ensure_ascii=False) + "\n" for name, content in files.items()}
    texts |= {"tokenizer.json": tokenizer.to_json(), "README.md": model_card.markdown(checkpoint)}
    if special_tokens.chat_template:
        texts["chat_template.jinja"] = special_tokens.chat_template
    with storage.new_folder(out) as folder:
        for name, text in texts.items():
            storage.write_text(folder / name, text)
        theirs = family.layout.to_theirs(stock, with_zero_biases(stock, checkpoint.weights))
        tensors = {name: tensor.astype(real_dtype(precision), copy=False) for name, tensor in theirs}
        write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
