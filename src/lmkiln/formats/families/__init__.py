"""The model families that lmkiln opens. Each module here has one, as `FAMILY`, and is found by being here."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from lmkiln.core.spec import Spec
from lmkiln.errors import UserError
from lmkiln.formats.expressing import added_biases, inexpressible, refuse_inexpressible
from lmkiln.formats.family import Family
from lmkiln.formats.settings import Settings

# Settings that we implement only at these values.
_FIXED: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "pruned_heads": ({},),
    "add_cross_attention": (False,),
    "is_encoder_decoder": (False,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "position_embedding_type": ("absolute",),
    "auto_map": (),  # the model's own code, which may compute anything
}
# These concern training, other heads, a runtime's memory and speed, or what the tensors' shapes say anyway.
_HARMLESS = r"""
    architectures (torch_)?dtype .*dropout.* .*_pdrop initializer_range gradient_checkpointing use_cache return_dict
    output_(attentions|hidden_states|past) torchscript use_bfloat16 tf_legacy_loss chunk_size_feed_forward
    attn_implementation use_flash_attention(_2)? pretraining_tp reorder_and_upcast_attn tie_encoder_decoder
    id2label label2id num_labels problem_type finetuning_task task_specific_params summary_.* pooler_.* prefix
    n_ctx n_special predict_special_tokens directionality type_vocab_size is_llama_config transformers\.js_config
    (pad|sep|cls|unk|mask|decoder_start)_token_id tokenizer_class max_window_layers
    cache_implementation sbert_ce_default_activation_function sentence_transformers
"""
_CLASSIFIER = "ForSequenceClassification"
_USUAL = ("llama", "qwen2", "qwen3", "gpt2", "bert", "granite", "lfm2")  # before others that would do as well


@cache
def families() -> dict[str, Family]:
    found = (import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__))
    return {family.name: family for family in found}


def read_config(config: Settings) -> tuple[Family, Spec]:
    """It refuses every key of config.json that neither the family nor the caller before it has read."""
    name = config.get("model_type")
    if not isinstance(name, str) or name not in families():
        raise UserError(f"{config.source} has model_type {name!r}. lmkiln runs these: {', '.join(families())}.")
    family = families()[name]
    config.require({key: allowed for key, allowed in _FIXED.items() if key not in family.implements})
    spec = family.read_config(config)
    if labels := label_names(config):
        spec = family.with_scorer(spec, config, len(labels))
    config.finish(_HARMLESS)
    return family, spec


def label_names(config: Settings) -> list[str]:
    """Of a sequence classifier, and none for any other model."""
    if not any(name.endswith(_CLASSIFIER) for name in config.get("architectures", ())):
        return []
    names = config.get("id2label") or {str(label): f"LABEL_{label}" for label in range(config.get("num_labels", 2))}
    return [str(names[str(label)]) for label in range(len(names))]


class Export(NamedTuple):
    family: Family
    config: dict[str, Any]
    stock: Spec  # as the family has it: without dense stages, and perhaps with more biases


def _attempt(family: Family, spec: Spec) -> Export | None:
    ending = _CLASSIFIER if spec.scorer else "ForCausalLM" if family.has_head and spec.causal else "Model"
    config: dict[str, Any] = {"model_type": family.name, "architectures": [family.class_name + ending]}
    config |= {"num_labels": spec.scorer[-1].width} if spec.scorer else {}
    config |= family.write_config(spec)
    try:
        return Export(family, config, read_config(Settings(config, "the export"))[1])
    except UserError:  # its sizes are impossible there
        return None


def plan_export(spec: Spec, preferred: str | None = None) -> Export:
    """The stock architecture that can express `spec`: the `preferred` model_type if it can, and else the plainest."""
    spec = spec.replace(dense=())

    def distance(export: Export) -> tuple[int, ...]:
        name = export.family.name
        usual = _USUAL.index(name) if name in _USUAL else len(_USUAL)
        missing = inexpressible(spec, export.stock)
        return "mixers" in missing, len(missing), name != preferred, added_biases(spec, export.stock), usual

    attempts = (_attempt(family, spec) for family in families().values() if family.class_name)
    nearest = min(filter(None, attempts), key=distance)
    refuse_inexpressible(spec, nearest.stock, f"the stock {nearest.family.name} architecture, the nearest one,")
    return nearest
