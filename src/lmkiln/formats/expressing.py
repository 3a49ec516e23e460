"""Whether a target can express a model: its settings are written for the target, read back, and compared.

A setting that a family knows nothing of therefore stops an export, and cannot be lost on the way.
"""

from typing import Any

import numpy as np

from lmkiln.core.spec import Spec
from lmkiln.errors import UserError

_BIASES = ("norm_bias", "qkv_bias", "out_bias", "mlp_bias", "conv_bias")  # a target's extra ones are written as zeros
_ROTARY = ("rotary_base", "rotary_divisors", "rotary_gain", "rotary_size", "window_rotary_base", "unturned_layers")


def _effective(spec: Spec) -> dict[str, Any]:
    """The settings that change what the model computes, each in one form."""
    kinds, settings = spec.layer_kinds, spec.model_dump()
    settings |= {
        "mixers": kinds,
        "attention_scale": spec.attention_scale or spec.head_size**-0.5,
        "rotary_size": spec.turned,
        "rotary_divisors": spec.rotary_divisors or (1.0,) * (spec.turned // 2),
        "unturned_layers": tuple(sorted(set(spec.unturned_layers) & spec.attentions.keys())),
        # What the windows turn by: a base of their own, or the scaling of the others too.
        "window_rotary_base": spec.window_rotary_base
        or (-spec.rotary_base if spec.rotary_divisors or spec.rotary_gain != 1 else spec.rotary_base),
    }
    idle = {
        ("dropout", "block_size", "gate_start"): True,  # the last two count only in residuals that no target has
        ("window", "window_rotary_base"): "window" not in kinds,
        ("conv_taps",): not spec.recurrent,
        ("conv_bias",): "conv" not in kinds,
        tuple(name for name in settings if name.startswith("deltanet")): "deltanet" not in kinds,
        _ROTARY: spec.positions != "rotary",
    }
    return {name: value for name, value in settings.items() if not any(idle[names] for names in idle if name in names)}


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, float) or (isinstance(first, tuple) and first and isinstance(first[0], float)):
        return np.shape(first) == np.shape(second) and bool(np.allclose(first, second, rtol=1e-6, atol=0))
    return bool(first == second)


def inexpressible(spec: Spec, stock: Spec) -> list[str]:
    """The settings in which `stock` would compute something else."""
    theirs = _effective(stock)
    return [
        name
        for name, value in _effective(spec).items()
        if name in theirs and not _same(value, theirs[name]) and not (name in _BIASES and theirs[name])
    ]


def added_biases(spec: Spec, stock: Spec) -> int:
    return sum(getattr(stock, name) > getattr(spec, name) for name in _BIASES)


def refuse_inexpressible(spec: Spec, stock: Spec, target: str) -> None:
    for name in inexpressible(spec, stock):
        value = getattr(spec, name)
        shown = "+".join(value) if name == "mixers" else "set" if isinstance(value, tuple) and value else value
        raise UserError(f"This model cannot be exported: its {name} is {shown}, which {target} cannot express.")
