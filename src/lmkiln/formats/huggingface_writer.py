"""Writing a folder that stock transformers loads."""

import json
from pathlib import Path

from lmkiln import storage
from lmkiln.checkpoint import Checkpoint, Pooling, write_tensors
from lmkiln.errors import unknown
from lmkiln.formats import model_card, names
from lmkiln.formats.families import config_from_spec, spec_from_config
from lmkiln.formats.generation_config import generation_config
from lmkiln.formats.names import with_zero_biases
from lmkiln.formats.sentence_transformers import pooling_files
from lmkiln.formats.settings import Settings
from lmkiln.weights import real_dtype

_PRECISIONS = ("f32", "f16", "bf16")


def write_huggingface(checkpoint: Checkpoint, out: Path, precision: str) -> None:
    if precision not in _PRECISIONS:
        raise unknown("precision for a Hugging Face folder", precision, _PRECISIONS)
    config, tokenizer = config_from_spec(checkpoint.spec), checkpoint.tokenizer
    stock, manifest = spec_from_config(Settings(config, "the export")), checkpoint.manifest
    layout = names.GPT2 if config["model_type"] == "gpt2" else names.LLAMA
    markers, named = tokenizer.markers, tokenizer.named_markers()
    ends = list(markers.ends)
    ids = {"bos_token_id": markers.start, "eos_token_id": ends if len(ends) > 1 else ends[0] if ends else None}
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
    if markers.chat_template:
        texts["chat_template.jinja"] = markers.chat_template
    with storage.new_folder(out) as folder:
        for name, text in texts.items():
            storage.write_text(folder / name, text)
        theirs = layout.to_theirs(stock, with_zero_biases(stock, checkpoint.weights))
        tensors = {name: tensor.astype(real_dtype(precision), copy=False) for name, tensor in theirs}
        write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
