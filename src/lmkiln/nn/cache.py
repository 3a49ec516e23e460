"""Keys and values of the tokens read so far. The caller owns the cache; the model keeps no state."""

import torch
from torch import Tensor

from lmkiln.core.blocks import AttentionSpec
from lmkiln.core.spec import Spec
from lmkiln.errors import UserError


def keeping_all_keys(spec: Spec) -> dict[int, AttentionSpec]:
    return {layer: each for layer, each in spec.attentions.items() if not (each.window and spec.causal)}


class Cache:
    """Room for `capacity` tokens (the context by default) in each of `batch` sequences of equal length.

    It takes any number of new tokens at a time. Lower `length` to forget the last ones. With windows or recurrent
    layers, which keep too little for that, it can be lowered only to 0.
    """

    def __init__(
        self,
        spec: Spec,
        batch: int = 1,
        capacity: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.capacity = capacity or spec.context
        self.states = {
            layer: torch.empty(2, batch, each.kv_heads, self.capacity, each.head_size, device=device, dtype=dtype)
            for layer, each in keeping_all_keys(spec).items()
        }
        self.carried: dict[int, tuple[Tensor, ...]] = {}
        self.length, self._carried_to, self._device = 0, 0, device

    def slots(self, count: int) -> Tensor:
        if self.length + count > self.capacity:
            raise UserError(f"The cache holds {self.length} of {self.capacity} tokens; {count} more do not fit.")
        if not self.length:
            self.carried = {}
        elif self.carried and self.length != self._carried_to:
            raise UserError("This model's cache cannot go back. Set its length to 0, and read the text again.")
        return torch.arange(self.length, self.length + count, device=self._device)[None]

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        stored = self.states[layer][:, :, :, : self.length + keys.shape[2]]
        stored[0, :, :, self.length :] = keys
        stored[1, :, :, self.length :] = values
        return stored[0], stored[1]

    def advance(self, count: int) -> None:
        self._carried_to = self.length = self.length + count
