"""Named architectures: values for a `Spec`, and the habits that go with each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lmkiln.core.sampling import Sampling
from lmkiln.core.spec import Spec, expand_shorthands
from lmkiln.errors import unknown, validated


@dataclass(frozen=True)
class Preset:
    model: Mapping[str, Any]
    train: Mapping[str, Any] = field(default_factory=dict)
    sampling: Sampling = field(default_factory=Sampling)


_CLASSIC = {"norm": "layer", "norm_bias": True, "positions": "learned", "mlp": "gelu"}
_BIASED = _CLASSIC | {"qkv_bias": True, "out_bias": True, "mlp_bias": True}

DEFAULT_PRESET = "kiln"
PRESETS = {
    # Qwen2's block. The biases let a head attend by distance alone, which a short run needs early.
    "kiln": Preset({"qkv_bias": True, "tied": False, "norm_eps": 1e-6, "rotary_base": 1000.0}),
    "rotary": Preset(
        {"norm": "layer", "norm_bias": True},
        train={"label_smoothing": 0.1},
        sampling=Sampling(temperature=1.0, top_k=0, repetition_penalty=1.3),
    ),
    "bark": Preset(_BIASED | {"tied": False}),
    "gated": Preset(_CLASSIC | {"residual": "gated"}),
    "gpt2": Preset(_BIASED | {"mlp": "gelu_tanh"}),
    "llama": Preset({}),
    "qwen3": Preset({"qk_norm": True, "norm_eps": 1e-6, "rotary_base": 1e6}),
}

SIZES = {
    "small": {"layers": 8, "width": 256, "heads": 8},
    "medium": {"layers": 12, "width": 512, "heads": 8},
    "large": {"layers": 16, "width": 768, "heads": 8},
}


def get_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return PRESETS[name]


def get_size(name: str | None) -> dict[str, int]:
    if name is not None and name not in SIZES:
        raise unknown("size", name, SIZES)
    return SIZES[name] if name else {}


def make_spec(preset: str = DEFAULT_PRESET, size: str | None = None, **settings: Any) -> Spec:
    """A preset's architecture, at a named size or the one that `settings` give."""
    defaults = dict(get_preset(preset).model)
    norm = settings.get("norm", defaults.get("norm", "rms"))
    if norm == "rms":
        defaults.pop("norm_bias", None)
    given = expand_shorthands({"norm": norm} | settings)
    if str(given.get("output_vocab_size", given.get("vocab_size"))) != str(given.get("vocab_size")):
        defaults["tied"] = False
    return validated(Spec, defaults | get_size(size) | given, "model")
