"""The ways in which other projects stretch rotary positions for long contexts."""

from math import log, pi

import numpy as np

from lmkiln.core.spec import Spec
from lmkiln.formats.settings import Settings


def scale_rotary(spec: Spec, scaling: Settings) -> Spec:
    """Every supported kind of scaling comes down to a divisor for each frequency, and a gain."""
    kinds = ("default", "linear", "llama3", "yarn", "longrope")
    kind = scaling.choice("rope_type", kinds, scaling.choice("type", kinds, "default"))
    scaling.require({"partial_rotary_factor": (1,)})
    index = np.arange(spec.head_size // 2)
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
        low, high = max(low, 0), min(high, spec.head_size - 1)
        slowed = np.clip((index - low) / max(high - low, 1e-3), 0, 1)
        gain = scaling.get("attention_factor", 1 + 0.1 * log(max(factor, 1)))
    divisors = 1 / (1 - slowed + slowed / factor)
    if kind == "longrope":  # only the form that does not change with the length of the text
        divisors = np.array(scaling.choice("long_factor", [scaling["short_factor"]], scaling["short_factor"]))
        gain = scaling.get("attention_factor", (1 + log(max(factor, 1)) / log(original)) ** 0.5)
    scaling.finish("finetuned")
    if kind == "default":
        return spec
    return spec.replace(rotary_divisors=list(divisors * (spec.rotary_divisors or 1)), rotary_gain=gain)
