"""Small dense layers on a text's pooled vector: a sentence encoder's last stages, or a classifier's head."""

from collections.abc import Callable, Mapping, Sequence
from math import erf
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from lmkiln.core.blocks import TensorSpec, module_tensors

_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": np.asarray,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.frompyfunc(erf, 1, 1)(x / 2**0.5).astype(np.float32)) / 2,
}


class Dense(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    width: Annotated[int, Field(ge=1, le=1 << 16)]
    bias: bool = True
    activation: Literal["none", "tanh", "relu", "gelu"] = "none"
    normed: bool = False  # by a layer norm after the activation, as in ModernBERT's head


def dense_tensors(name: str, stages: Sequence[Dense], width: int, norm_bias: bool) -> dict[str, TensorSpec]:
    tensors: dict[str, TensorSpec] = {}
    for number, stage in enumerate(stages):
        tensors |= module_tensors(f"{name}.{number}", TensorSpec((stage.width, width), "dense"), stage.bias)
        if stage.normed:
            tensors |= module_tensors(f"{name}.{number}.norm", TensorSpec((stage.width,), "dense"), norm_bias)
        width = stage.width
    return tensors


class DenseStages:
    def __init__(self, name: str, stages: Sequence[Dense], weights: Mapping[str, np.ndarray], eps: float) -> None:
        self._stages, self._eps = stages, eps
        self._weights = {each.partition(".")[2]: weights[each] for each in weights if each.startswith(f"{name}.")}

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        weights = self._weights
        for number, stage in enumerate(self._stages):
            # Unlike a BLAS product, this sums in one order whatever the batch, and starts no threads.
            vectors = np.einsum("ti,oi->to", vectors, weights[f"{number}.weight"]) + weights.get(f"{number}.bias", 0)
            vectors = _FUNCTIONS[stage.activation](vectors)
            if stage.normed:
                vectors = (vectors - vectors.mean(1, keepdims=True)) / np.sqrt(vectors.var(1)[:, None] + self._eps)
                vectors = vectors * weights[f"{number}.norm.weight"] + weights.get(f"{number}.norm.bias", 0)
        return vectors
