"""Rotary positions in other projects' settings, with the ways in which they are stretched for long contexts."""

from math import log, pi
from typing import Any

import numpy as np

from lmkiln.core.spec import Spec
from lmkiln.formats.settings import Settings

STILL = 1e30  # the divisor of a frequency that does not turn, as llama.cpp has it


def scale_rotary(spec: Spec, scaling: Settings) -> Spec:
    """Every supported kind of scaling comes down to a divisor for each frequency, and a gain."""
    kinds = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
    kind = scaling.choice("rope_type", kinds, scaling.choice("type", kinds, "default"))
    if kind != "proportional":
        scaling.require({"partial_rotary_factor": (1,)})
    index = np.arange(spec.turned // 2)
    original = scaling.get("original_max_position_embeddings") or spec.context
    factor, gain = scaling.get("factor") or spec.context / original, 1.0
    slowed = np.ones(len(index))  # how far each frequency goes from as it was to divided by `factor`
    if kind == "llama3":
        turns = original / (2 * pi * spec.rotary_base ** (index / len(index)))
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        slowed = 1 - np.clip((turns - low) / (high - low), 0, 1)
    elif kind == "yarn":
        limits = (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
        low, high = (len(index) * log(original / (2 * pi * turns)) / log(spec.rotary_base) for turns in limits)
        if scaling.get("truncate", True):
            low, high = np.floor(low), np.ceil(high)
        low, high = max(low, 0), min(high, spec.turned - 1)
        slowed = np.clip((index - low) / max(high - low, 1e-3), 0, 1)
        gain = scaling.get("attention_factor", 1 + 0.1 * log(max(factor, 1)))
    divisors = 1 / (1 - slowed + slowed / factor)
    if kind == "longrope":  # only the form that does not change with the length of the text
        divisors = np.array(scaling.choice("long_factor", [scaling["short_factor"]], scaling["short_factor"]))
        gain = scaling.get("attention_factor", (1 + log(max(factor, 1)) / log(original)) ** 0.5)
    if kind == "proportional":  # only the fastest frequencies turn
        turning = int(scaling.get("partial_rotary_factor", 1) * spec.turned // 2)
        divisors = np.where(index < turning, scaling.get("factor", 1.0), STILL)
    scaling.finish("finetuned")
    if kind == "default":
        return spec
    return spec.replace(rotary_divisors=list(divisors * (spec.rotary_divisors or 1)), rotary_gain=gain)


def read_rotary(spec: Spec, values: dict[str, Any], source: object) -> Spec:
    rotary = Settings(values, f"The rotary scaling in {source}")
    return scale_rotary(spec.replace(rotary_base=rotary["rope_theta"]), rotary)


def read_two_rotaries(spec: Spec, config: Settings, full: dict[str, Any], window: dict[str, Any]) -> Spec:
    """For a family whose windows have rotary positions of their own. `full` and `window` are their defaults."""
    given = Settings(config.get("rope_parameters", {}), f"The rope_parameters in {config.source}")
    full = full | given.get("full_attention", {}) | config.get("rope_scaling", {})
    plain = Settings(window | given.get("sliding_attention", {}), f"The windows' rotary in {config.source}")
    plain.require({"rope_type": ("default",), "type": ("default",), "partial_rotary_factor": (1,)})
    spec = spec.replace(window_rotary_base=plain["rope_theta"])
    given.finish()
    plain.finish()
    return read_rotary(spec, full, config.source)


def write_scaling(spec: Spec) -> dict[str, Any]:
    """As transformers has it."""
    divisors = np.array(spec.rotary_divisors or [1.0] * (spec.turned // 2))
    turning = int(np.sum(divisors < STILL / 2))
    if spec.rotary_gain == 1 and np.all(divisors[:turning] == divisors[0]):
        if turning < len(divisors):
            return {
                "rope_type": "proportional",
                "factor": divisors[0],
                "partial_rotary_factor": turning / len(divisors),
            }
        return {"rope_type": "default"} if divisors[0] == 1 else {"rope_type": "linear", "factor": divisors[0]}
    return {
        "rope_type": "longrope",  # this kind takes any divisors
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
        "attention_factor": spec.rotary_gain,
        "factor": 1.0,
        "original_max_position_embeddings": spec.context,
    }


def write_two_rotaries(spec: Spec) -> dict[str, Any]:
    window = {"rope_type": "default", "rope_theta": spec.window_rotary_base or spec.rotary_base}
    full = write_scaling(spec) | {"rope_theta": spec.rotary_base}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": window}}
