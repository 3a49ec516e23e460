"""LoRA adapters in peft's format, in and out."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.core.adapters import ADAPTERS, SCALE
from lmkiln.core.checkpoint import Checkpoint, optional_json, read_json, write_tensors
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights, open_safetensors, real_dtype, refuse_extra
from lmkiln.errors import UserError, reading
from lmkiln.formats import hub, huggingface_writer
from lmkiln.formats.families import families, plan_export
from lmkiln.formats.family import Family
from lmkiln.formats.generation_config import read_generation
from lmkiln.formats.huggingface import read_answers
from lmkiln.formats.huggingface_tokenizer import read_tokenizer
from lmkiln.formats.layout import Layout, Part
from lmkiln.formats.settings import Settings
from lmkiln.system import storage

CONFIG, _WEIGHTS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_FIXED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS"),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others also change the base
    "use_qalora": (False,),
    "lora_bias": (False,),
    "loftq_config": ({},),
    "target_parameters": ([],),
}
# The tensors say which modules have adapters. The rest concerns training.
_HARMLESS = """
    auto_mapping inference_mode (target|exclude)_modules modules_to_save layers_(to_transform|pattern) r rank_pattern
    bias lora_dropout fan_in_fan_out megatron_core qalora_group_size eva_config runtime_config
"""
_SUFFIXES = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")


def write_peft(checkpoint: Checkpoint, out: Path, precision: str) -> None:
    dtype, manifest = real_dtype(huggingface_writer.checked_precision(precision)), checkpoint.manifest
    path, spec, training = Path(checkpoint.name) / ADAPTERS, checkpoint.spec, manifest.training or {}
    if not (training.get("lora") and path.is_file()):
        raise UserError(
            f"{checkpoint.name} holds no adapters. `train --from MODEL --lora RANK` keeps them from version 0.2 on, "
            "unless tuning only made the model worse. Export it with --format hf."
        )
    family, trained = plan_export(spec, manifest.provenance.architecture).family, open_safetensors([path])
    layout, bare = family.layout(spec), huggingface_writer.is_bare(spec, manifest.headless)
    tensors, adapted, whole = dict[str, np.ndarray](), list[str](), list[str]()
    for name, described in spec.tensor_specs().items():
        module, start = name.removesuffix(".weight"), 0
        for part in layout.parts(name, described) if f"{module}.up" in trained or name in trained else ():
            theirs = part.name.removesuffix(".weight").removeprefix(family.prefix if bare else "")
            rows = slice(start, start := start + part.rows)
            if f"{module}.up" in trained:  # parts that we stack share their `down`
                tensors[f"{theirs}.lora_A.weight"] = trained[f"{module}.down"]
                tensors[f"{theirs}.lora_B.weight"] = layout.convert(name, described, trained[f"{module}.up"], True)[
                    rows
                ]
                adapted.append(theirs)
            else:
                owners = [theirs, *([str(layout.modules["head"])] if spec.tied and manifest.writes else [])]
                tensors |= {f"{owner}.weight": trained[name] for owner in owners}
                whole += [owner.rpartition(".")[2] for owner in owners]
    origin = manifest.provenance
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if spec.scorer else "FEATURE_EXTRACTION" if bare else "CAUSAL_LM",
        "base_model_name_or_path": training["asked"]["base"] if origin.stages or not origin.base else origin.base,
        "r": training["lora"],
        "lora_alpha": round(SCALE * training["lora"]),
        "target_modules": adapted,
        "modules_to_save": whole or None,
        "fan_in_fan_out": layout.transposed,
        "inference_mode": True,
    }
    texts = huggingface_writer.chat_files(checkpoint, "peft") | {CONFIG: json.dumps(config, indent=2) + "\n"}
    with storage.new_folder(out) as folder:
        for name, text in texts.items():
            storage.write_text(folder / name, text)
        stored = {_PREFIX + name: tensor.astype(dtype) for name, tensor in tensors.items()}
        write_tensors(folder / _WEIGHTS, stored, {"format": "pt"})


def base_of(folder: Path) -> str:
    """The model that an adapter names: beside it, at a path, or on the hub."""
    config = read_json(folder / CONFIG)
    name, revision = str(config.get("base_model_name_or_path") or ""), config.get("revision")
    for path in (folder.resolve().parent / name, Path(name)) if name else ():
        if path.exists() and not (path / CONFIG).exists():
            return str(path)
    if hub.full_id(name) is None:
        raise UserError(f"The adapter in {folder} is for the model {name!r}, which is not here. Name it with --from.")
    return f"{name}@{revision}" if revision else name


def _family(base: Checkpoint) -> Family:
    return families().get(base.manifest.provenance.architecture or "") or plan_export(base.spec).family


def _open_tensors(folder: Path, family: Family) -> Weights:
    """Under the names of the model with its head."""
    if (folder / _WEIGHTS).exists():
        stored = open_safetensors([folder / _WEIGHTS])
    else:
        from lmkiln.formats.torch_files import open_torch_files

        stored = open_torch_files([folder / "adapter_model.bin"])[0]
    plain = stored.renamed(lambda name: name.removeprefix(_PREFIX).replace(".base_layer.", "."))
    return plain.renamed(family.own_name)


def _scaling(config: Settings) -> Callable[[str, int], float]:
    """From a module's name and its rank."""
    usual, own, stabilised = config.get("lora_alpha", 8), config.get("alpha_pattern", {}), config.get("use_rslora")

    def scale(module: str, rank: int) -> float:
        alpha = next((alpha for pattern, alpha in own.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)), usual)
        return float(alpha / (rank**0.5 if stabilised else rank))

    return scale


def _changed(rows: np.ndarray, part: Part, tensors: Weights, scale: Callable[[str, int], float]) -> np.ndarray:
    module = part.name.removesuffix(".weight")
    if part.name in tensors:
        rows = tensors[part.name].T if part.transposed else tensors[part.name]
    down, up, table_down, table_up, lengths = (tensors.get(f"{module}.{suffix}") for suffix in _SUFFIXES)
    if down is not None and up is not None:
        rows = rows + scale(module, len(down)) * up @ down
    if table_down is not None and table_up is not None:
        rows = rows + scale(module, len(table_down)) * table_down.T @ table_up.T
    if lengths is not None:  # DoRA
        rows = rows * (lengths / np.linalg.norm(rows, axis=1))[:, None]
    return rows


def _check(tensors: Weights, parts: list[Part], source: str) -> None:
    unused = set(tensors)
    for part in parts:
        module, (outputs, inputs) = part.name.removesuffix(".weight"), (*part.shape, 0)[:2]
        outputs, inputs = (inputs, outputs) if part.transposed else (outputs, inputs)
        down, up, table_down, table_up, lengths = (f"{module}.{suffix}" for suffix in _SUFFIXES)
        wanted = {part.name: part.shape} if part.name in tensors else {}
        if down in tensors:
            wanted |= {down: (rank := tensors.shapes[down][0], inputs), up: (outputs, rank)}
            wanted |= {lengths: (outputs,)} if lengths in tensors else {}
        if table_down in tensors:
            wanted |= {table_down: (rank := tensors.shapes[table_down][0], outputs), table_up: (inputs, rank)}
        for name, shape in wanted.items():
            tensors.require(name, shape, f"{source}, on this base,")
        unused -= wanted.keys()
    refuse_extra(unused, source)


def read_peft(folder: Path, name: str, base: Checkpoint) -> Checkpoint:
    """The base with the adapters merged in, and with any tokenizer and settings that came with them."""
    with reading(name, "a peft adapter"):
        config, family = Settings(read_json(folder / CONFIG), f"{name}/{CONFIG}"), _family(base)
        config.require(_FIXED)
        scale, stays_tied = _scaling(config), config.get("ensure_weight_tying")
        config.matching("revision|use_dora")
        config.finish(_HARMLESS)
        tensors, spec, manifest, tokenizer = _open_tensors(folder, family), base.spec, base.manifest, base.tokenizer
        layout = family.layout(spec)
        tables = tuple(f"{layout.modules.get(table)}." for table in ("embed", "head"))
        if spec.tied and spec.causal and any(each.startswith(tables) for each in tensors):
            spec = spec.replace(tied=False)
        outside = {*spec.tensors()} - {*spec.replace(dense=(), second_text=False).tensors()}  # of the family's layout
        parts = {own: layout.parts(own, tensor) for own, tensor in spec.tensor_specs().items() if own not in outside}
        _check(tensors, [part for some in parts.values() for part in some], name)
        if stays_tied and spec != base.spec:
            parts["head.weight"] = parts["embed.weight"]
        generation = Settings(optional_json(folder / "generation_config.json"), f"{name}/generation_config.json")
        changes: dict[str, Any] = {"model": spec, "training": None, "answers": read_answers(folder)}
        if (folder / "generation_config.json").exists():
            changes |= dict(zip(("sampling", "stopping"), read_generation(generation), strict=True))
        if (folder / "tokenizer.json").exists():
            ends = {"eos_token_id": list(tokenizer.special_tokens.ends), "vocab_size": spec.vocab_size}
            tokenizer = read_tokenizer(folder, [generation, Settings(ends, name)], family.tokenizer_class)
        changes |= {"special_tokens": tokenizer.special_tokens, "provenance": manifest.history}
        weights = _merged(base, spec, layout, parts, tensors, scale, storage.checksum(folder / CONFIG).hex())
        return Checkpoint(name, manifest.model_copy(update=changes), tokenizer, weights)


def _merged(
    base: Checkpoint,
    spec: Spec,
    layout: Layout,
    parts: dict[str, list[Part]],
    tensors: Weights,
    scale: Callable[[str, int], float],
    settings: str,
) -> Weights:
    described = spec.tensor_specs()

    def read(name: str) -> np.ndarray:
        whole = base.weights[name if name in base.weights else "embed.weight"]
        if name not in parts:
            return whole
        pieces = np.split(
            layout.convert(name, described[name], whole, True), np.cumsum([part.rows for part in parts[name]])[:-1]
        )
        changed = [_changed(*each, tensors, scale) for each in zip(pieces, parts[name], strict=True)]
        return layout.convert(name, described[name], np.concatenate(changed), False)

    known = base.weights.identity and tensors.identity
    return Weights(spec.tensors(), read, known and f"{base.weights.identity}\n{tensors.identity}\n{settings}")
