"""The files with which sentence-transformers turns a model's states into a vector, in and out."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import normalizers

from lmkiln.core.checkpoint import Labels, Pooling, optional_json, read_json
from lmkiln.core.dense import Dense
from lmkiln.core.spec import Spec
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.core.weights import Weights, refuse_extra
from lmkiln.errors import UserError, validated
from lmkiln.formats.families import label_names
from lmkiln.formats.settings import Settings

# Ours -> theirs, as it is spelt now and as it was in `pooling_mode_...` switches.
_MODES = {
    "mean": ("mean", "mean_tokens"),
    "first": ("cls", "cls_token"),
    "max": ("max", "max_tokens"),
    "last": ("lasttoken", "lasttoken"),
}
_MODULES = ("Transformer", "Pooling", "Dense", "Normalize")
_READS_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_SCORES_TEXT = {"text": {"method": "forward", "method_output_name": "logits"}}
_FUNCTIONS = {
    "none": "linear.Identity",
    "tanh": "activation.Tanh",
    "relu": "activation.ReLU",
    "gelu": "activation.GELU",
}
_FUNCTIONS = {
    ours: f"torch.nn.modules.{theirs}" for ours, theirs in (_FUNCTIONS | {"sigmoid": "activation.Sigmoid"}).items()
}
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))


class Stages(NamedTuple):
    layers: list[Dense]
    weights: Weights


def _settings(folder: Path, name: str, *parts: str) -> Settings:
    return Settings(optional_json(folder.joinpath(*parts)), "/".join([name, *parts]))


def _modules(folder: Path, name: str, known: Sequence[str]) -> list[tuple[str, str]]:
    """The kind and the folder of each."""
    modules = json.loads((folder / "modules.json").read_bytes()) if (folder / "modules.json").exists() else []
    kinds = [module["type"].rsplit(".", 1)[-1] for module in modules]
    for module, kind in zip(modules, kinds, strict=True):
        stock = kind in known and module["type"].startswith("sentence_transformers.")
        if not stock or (kinds.count(kind) > 1 and kind != "Dense") or module.get("kwargs"):
            raise UserError(f"{name}/modules.json has the module {module['type']}, which lmkiln does not implement.")
    return [(kind, Path(module["path"]).name) for module, kind in zip(modules, kinds, strict=True)]


def _read_length(folder: Path, reader: Settings, tokenizer: Tokenizer) -> int | None:
    """These settings may also have `tokenizer` put texts in lower case."""
    if reader.get("do_lower_case"):
        earlier = tokenizer.backend.normalizer
        tokenizer.backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *([earlier] if earlier else [])])
    length = reader.get("max_seq_length") or optional_json(folder / "tokenizer_config.json").get("model_max_length")
    reader.require({"processing_kwargs": ({},)})
    reader.finish("unpad_inputs")
    return length and int(length)


def _function(settings: Settings, key: str, allowed: Sequence[str], default: str) -> str:
    """Ours, for one of torch's modules."""
    names = {
        spelling: ours
        for ours in allowed
        for spelling in (_FUNCTIONS[ours], re.sub(r"modules\.\w+\.", "", _FUNCTIONS[ours]))
    }
    return names[settings.choice(key, names, _FUNCTIONS[default])]


def read_pooling(
    folder: Path, name: str, tokenizer: Tokenizer, width: int, open_weights: Callable[[Path], Weights]
) -> tuple[Pooling, Stages | None]:
    """The default, if the folder has no such files."""
    if not (modules := _modules(folder, name, _MODULES)):
        return Pooling(), None
    kinds, paths, settings = [kind for kind, _ in modules], dict(modules), partial(_settings, folder, name)
    if "Pooling" not in paths or kinds != sorted(kinds, key=_MODULES.index):
        raise UserError(f"{name}/modules.json must list {', '.join(_MODULES)} in this order, the last two if at all.")
    read_json(folder / paths["Pooling"] / "config.json")  # it must be there
    fields = _read_mode(settings(paths["Pooling"], "config.json")) | {"normalize": "Normalize" in paths}
    if "Normalize" in paths:
        scaler = settings(paths["Normalize"], "config.json")
        scaler.require(_ON_THE_VECTOR)
        scaler.finish()

    stages = None
    for number, path in enumerate(path for kind, path in modules if kind == "Dense"):
        stage, stored = _read_dense(settings(path, "config.json"), width, open_weights(folder / path))
        own, width = stored.renamed(partial(re.sub, "^linear", f"dense.{number}")), stage.width
        stages = Stages([*stages.layers, stage], stages.weights.joined(own)) if stages else Stages([stage], own)

    reader = settings("sentence_bert_config.json")
    reader.require({"transformer_task": ("feature-extraction",), "modality_config": (_READS_TEXT,)})
    reader.require({"module_output_name": ("token_embeddings",)})
    model = settings("config_sentence_transformers.json")
    model.require({"model_type": ("SentenceTransformer",)})
    fields |= {"max_tokens": _read_length(folder, reader, tokenizer), "dimensions": model.get("truncate_dim")}
    return _with_prompts(fields, model), stages


def _with_prompts(fields: dict[str, Any], model: Settings) -> Pooling:
    fields["prompts"] = {key: text or "" for key, text in model.get("prompts", {}).items()}
    pooling = validated(Pooling, fields | {"default_prompt_name": model.get("default_prompt_name")}, "pooling")
    model.finish()  # its `similarity_fn_name` says how to compare vectors, and changes none
    pooling.prompt(pooling.default_prompt_name)  # refuses a name that has no prompt
    return pooling


def _read_dense(settings: Settings, width: int, stored: Weights) -> tuple[Dense, Weights]:
    settings.require(_ON_THE_VECTOR | {"use_residual": (False,), "in_features": (width,)})
    activation = _function(settings, "activation_function", ("none", "tanh", "relu", "gelu"), "tanh")
    fields = {"width": settings["out_features"], "bias": settings.get("bias", True), "activation": activation}
    stage = validated(Dense, fields, "dense")
    settings.finish()
    shapes = {"linear.weight": (stage.width, width)} | ({"linear.bias": (stage.width,)} if stage.bias else {})
    for name, shape in shapes.items():
        stored.require(name, shape, settings.source)
    refuse_extra(stored.keys() - shapes.keys(), settings.source)
    return stage, stored


def read_scoring(folder: Path, name: str, tokenizer: Tokenizer, config: Settings, mode: str) -> tuple[Pooling, Labels]:
    """For a sequence classifier, which with one label is a cross-encoder. Its scores are those of CrossEncoder."""
    _modules(folder, name, _MODULES[:1])
    reader, model = (
        _settings(folder, name, file) for file in ("sentence_bert_config.json", "config_sentence_transformers.json")
    )
    reader.require({"transformer_task": ("sequence-classification",), "modality_config": (_SCORES_TEXT,)})
    reader.require({"module_output_name": ("scores",)})
    model.require({"model_type": ("CrossEncoder",)})
    names, own = label_names(config), Settings(config.get("sentence_transformers", {}), config.source)
    activation = "sigmoid"
    for settings, key in (
        (config, "sbert_ce_default_activation_function"),
        (own, "activation_fn"),
        (model, "activation_fn"),
    ):
        activation = _function(settings, key, ("sigmoid", "none"), activation)
    if len(names) > 1:
        kinds = {"single_label_classification": "softmax", "multi_label_classification": "sigmoid"}
        activation = kinds[config.choice("problem_type", kinds, "single_label_classification")]
        if len(set(names)) < len(names):
            raise UserError(f"{config.source} gives two labels the same name in id2label.")
    pooling = _with_prompts({"mode": mode, "max_tokens": _read_length(folder, reader, tokenizer)}, model)
    return pooling, validated(Labels, {"names": names, "activation": activation}, "labels")


def scoring_config(pooling: Pooling, labels: Labels) -> dict[str, Any]:
    """The keys of config.json that `read_scoring` reads."""
    config: dict[str, Any] = {
        "id2label": dict(enumerate(labels.names)),
        "label2id": {name: label for label, name in enumerate(labels.names)},
    }
    if len(labels.names) == 1:
        config["sentence_transformers"] = {"activation_fn": _FUNCTIONS[labels.activation]}
    elif labels.activation == "sigmoid":
        config["problem_type"] = "multi_label_classification"
    return config | ({"classifier_pooling": "mean"} if pooling.mode == "mean" else {})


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
    kinds = [*_MODULES[:2], *["Dense"] * len(spec.dense), *["Normalize"] * pooling.normalize]
    switches = {f"pooling_mode_{theirs[1]}": ours == pooling.mode for ours, theirs in _MODES.items()}
    model = {"prompts": pooling.prompts, "default_prompt_name": pooling.default_prompt_name}
    files: dict[str, Any] = {
        "modules.json": [
            {
                "idx": at,
                "name": str(at),
                "path": f"{at}_{kind}" if at else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for at, kind in enumerate(kinds)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": spec.width, "include_prompt": pooling.include_prompt}
        | switches,
        "sentence_bert_config.json": {"max_seq_length": min(pooling.max_tokens or spec.context, spec.context)},
        "config_sentence_transformers.json": model | {"truncate_dim": pooling.dimensions},
    }
    for number, stage in enumerate(spec.dense):
        files[f"{2 + number}_Dense/config.json"] = {
            "in_features": spec.dense[number - 1].width if number else spec.width,
            "out_features": stage.width,
            "bias": stage.bias,
            "activation_function": _FUNCTIONS[stage.activation],
        }
    return files


def dense_files(spec: Spec, weights: Weights) -> dict[str, dict[str, np.ndarray]]:
    return {
        f"{2 + number}_Dense/model.safetensors": {
            f"linear.{kind}": tensor for kind, tensor in weights.under(f"dense.{number}.").items()
        }
        for number in range(len(spec.dense))
    }
