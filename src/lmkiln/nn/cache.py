"""Keys and values of the tokens read so far. The caller owns the cache; the model keeps no state."""

import torch
from torch import Tensor

from lmkiln.core.spec import Spec
from lmkiln.errors import UserError


class Cache:
    """Room for `capacity` tokens (the context by default) in each of `batch` sequences of equal length.

    It takes any number of new tokens at a time. Lower `length` to forget the last ones.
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
        shapes = [(2, batch, block.mixer.kv_heads, self.capacity, block.mixer.head_size) for block in spec.blocks]
        self.states = [torch.empty(shape, device=device, dtype=dtype) for shape in shapes]
        self.length = 0

    def slots(self, count: int) -> Tensor:
        if self.length + count > self.capacity:
            raise UserError(f"The cache holds {self.length} of {self.capacity} tokens; {count} more do not fit.")
        return torch.arange(self.length, self.length + count, device=self.states[0].device)[None]

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        stored = self.states[layer][:, :, :, : self.length + keys.shape[2]]
        stored[0, :, :, self.length :] = keys
        stored[1, :, :, self.length :] = values
        return stored[0], stored[1]

    def advance(self, count: int) -> None:
        self.length += count
