"""The files with which sentence-transformers turns a model's states into a vector, in and out."""

import json
from pathlib import Path
from typing import Any

from tokenizers import normalizers

from lmkiln.core.checkpoint import Pooling, optional_json, read_json
from lmkiln.core.spec import Spec
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError, validated
from lmkiln.formats.settings import Settings

# Ours -> theirs, as it is spelt now and as it was in `pooling_mode_...` switches.
_MODES = {
    "mean": ("mean", "mean_tokens"),
    "first": ("cls", "cls_token"),
    "max": ("max", "max_tokens"),
    "last": ("lasttoken", "lasttoken"),
}
_MODULES = ("Transformer", "Pooling", "Normalize")
_READS_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


def read_pooling(folder: Path, name: str, tokenizer: Tokenizer) -> Pooling:
    """The default, if the folder has no such files. They may also have `tokenizer` put texts in lower case."""
    if not (folder / "modules.json").exists():
        return Pooling()

    def settings(*parts: str) -> Settings:
        return Settings(optional_json(folder.joinpath(*parts)), "/".join([name, *parts]))

    modules = json.loads((folder / "modules.json").read_bytes())
    kinds = [module["type"].rsplit(".", 1)[-1] for module in modules]
    for module, kind in zip(modules, kinds, strict=True):
        stock = kind in _MODULES and module["type"].startswith("sentence_transformers.")
        if not stock or kinds.count(kind) > 1 or module.get("kwargs"):
            raise UserError(f"{name}/modules.json has the module {module['type']}, which lmkiln does not implement.")
    paths = {kind: Path(module["path"]).name for module, kind in zip(modules, kinds, strict=True)}
    if "Pooling" not in paths or kinds != sorted(kinds, key=_MODULES.index):
        raise UserError(f"{name}/modules.json must list {', '.join(_MODULES)} in this order, the last if at all.")
    read_json(folder / paths["Pooling"] / "config.json")  # it must be there
    fields = _read_mode(settings(paths["Pooling"], "config.json")) | {"normalize": "Normalize" in paths}
    if "Normalize" in paths:
        scaler = settings(paths["Normalize"], "config.json")
        scaler.require(dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",)))
        scaler.finish()

    reader = settings("sentence_bert_config.json")
    reader.require({"transformer_task": ("feature-extraction",), "modality_config": (_READS_TEXT,)})
    reader.require({"module_output_name": ("token_embeddings",), "processing_kwargs": ({},)})
    if reader.get("do_lower_case"):
        earlier = tokenizer.backend.normalizer
        tokenizer.backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *([earlier] if earlier else [])])
    length = reader.get("max_seq_length") or optional_json(folder / "tokenizer_config.json").get("model_max_length")
    reader.finish("unpad_inputs")

    model = settings("config_sentence_transformers.json")
    model.require({"model_type": ("SentenceTransformer",)})
    fields |= {
        "max_tokens": length and int(length),
        "dimensions": model.get("truncate_dim"),
        "prompts": {key: text or "" for key, text in model.get("prompts", {}).items()},
        "default_prompt_name": model.get("default_prompt_name"),
    }
    model.finish()  # its `similarity_fn_name` says how to compare vectors, and changes none
    pooling = validated(Pooling, fields, "pooling")
    pooling.prompt(pooling.default_prompt_name)  # refuses a name that has no prompt
    return pooling


def _read_mode(settings: Settings) -> dict[str, Any]:
    switched = [key.removeprefix("pooling_mode_") for key, on in settings.matching("pooling_mode_.+").items() if on]
    given = settings.get("pooling_mode") or switched or "mean"
    mode = given if isinstance(given, str) else "+".join(given)
    ours = next((ours for ours, theirs in _MODES.items() if mode in theirs), None)
    if ours is None:
        raise UserError(f"{settings.source} sets pooling_mode to {mode}, which lmkiln does not implement.")
    fields = {"mode": ours, "include_prompt": settings.get("include_prompt", True)}
    settings.finish("(word_)?embedding_dimension")
    return fields


def pooling_files(pooling: Pooling, spec: Spec) -> dict[str, Any]:
    """The content of each JSON file, by its path in the folder."""
    paths = ["", "1_Pooling", "2_Normalize"][: 2 + pooling.normalize]
    switches = {f"pooling_mode_{theirs[1]}": ours == pooling.mode for ours, theirs in _MODES.items()}
    model = {"prompts": pooling.prompts, "default_prompt_name": pooling.default_prompt_name}
    return {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{_MODULES[index]}"}
            for index, path in enumerate(paths)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": spec.width, "include_prompt": pooling.include_prompt}
        | switches,
        "sentence_bert_config.json": {"max_seq_length": min(pooling.max_tokens or spec.context, spec.context)},
        "config_sentence_transformers.json": model | {"truncate_dim": pooling.dimensions},
    }
