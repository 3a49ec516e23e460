"""The model families that lmkiln opens. Each module here has one, as `FAMILY`, and is found by being here."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

from lmkiln.core.spec import Spec
from lmkiln.errors import UserError
from lmkiln.formats.family import Family, Needs, refuse_inexpressible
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
"""


@cache
def families() -> dict[str, Family]:
    found = (import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__))
    return {family.name: family for family in found}


def read_config(config: Settings) -> tuple[Family, Spec]:
    """It refuses every key of config.json that neither the family nor the caller before it has read."""
    name = config.get("model_type")
    if not isinstance(name, str) or name not in families():
        raise UserError(f"{config.source} has model_type {name!r}. lmkiln runs these: {', '.join(families())}.")
    config.require(_FIXED)
    spec = families()[name].read_config(config)
    config.finish(_HARMLESS)
    return families()[name], spec


def family_to_export(spec: Spec) -> Family:
    """The stock decoder that can express `spec`."""
    (family,) = (each for each in families().values() if each.is_nearest(spec))
    needs: Needs = {"plugins": ((),), "residual": ("standard",), "causal": (True,), "classes": (0,)}
    needs |= {"output_vocab_size": (spec.vocab_size,)} | family.needs(spec)
    refuse_inexpressible(spec, needs, f"the stock {family.name} architecture, the nearest one,")
    return family
