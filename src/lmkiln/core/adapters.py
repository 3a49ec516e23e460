"""LoRA adapters as data: for a linear module, `NAME.down` (rank, inputs) and `NAME.up` (outputs, rank)."""

from collections.abc import Mapping

import numpy as np

from lmkiln.core.weights import Weights

SCALE = 2.0  # alpha over the rank; twice the rank is the usual alpha
ADAPTERS = "adapters.safetensors"  # in a model's folder, with whatever else was trained beside them


def merged(base: Weights, trained: Mapping[str, np.ndarray]) -> Weights:
    """Each tensor is made when it is read. One that was trained whole takes the place of the base's."""

    def read(name: str) -> np.ndarray:
        module = name.removesuffix(".weight")
        if f"{module}.up" in trained and module != name:
            change: np.ndarray = (np.float32(SCALE) * trained[f"{module}.up"]) @ trained[f"{module}.down"]
            change += base[name]
            return change
        return trained[name] if name in trained else base.read(name)

    return Weights(base.shapes, read)
