"""What one forward pass shares between its layers."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor


@dataclass
class Trace:
    """Pass one to the model to have it filled."""

    attention: list[Tensor] = field(default_factory=list)  # for each layer that attends (batch, heads, queries, keys)
    hidden: list[Tensor] = field(default_factory=list)  # each layer's input, then the last one's output
    gates: dict[int, Tensor] = field(default_factory=dict)  # by sublayer, for residuals that have them
    depth_weights: dict[int, Tensor] = field(default_factory=dict)  # by sublayer (batch, time, sources)


class KeyValueStore(Protocol):
    # By layer, what windows and recurrent layers keep in place of all keys: tensors (batch, ...) of a fixed size,
    # which are replaced and never changed. A layer that is missing has seen nothing yet.
    carried: dict[int, tuple[Tensor, ...]]

    def slots(self, count: int) -> Tensor:
        """Where the next `count` tokens go: (batch or 1, count)."""

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values (batch, kv_heads, count, head_size), and return all so far."""

    def advance(self, count: int) -> None:
        """Called after the last layer."""


@dataclass
class Context:
    """A plug-in's modules are given it too. docs/reference/plugins.md lists what they may rely on."""

    causal: bool
    slots: Tensor  # (batch or 1, time): each token's index among the keys
    rotaries: list[Tensor]  # for each of `Spec.rotaries`, (batch or 1, time, size): cosines, then sines
    segments: Tensor | None  # (batch, time): tokens attend within a run of equal numbers
    cache: KeyValueStore | None
    trace: Trace | None
    distances: Tensor | None = None  # (heads, 2 * context + 1): added to a score, by its key's slot less its query's
    shared: int = 0  # the first tokens of each row, which every later segment also attends to
    embeddings: Tensor | None = None  # (batch, time, width): the first layer's input
    store: dict[str, Any] = field(default_factory=dict)  # what a plug-in's layers leave for later ones

    def __post_init__(self) -> None:
        self.visible = self._visible()
        self._biases: dict[tuple[int, torch.dtype, int], Tensor] = {}

    def _visible(self) -> Tensor:
        """(2, batch or 1, time) int32: the first key that each token sees, and the one after its last."""
        first = torch.zeros_like(self.slots)
        end = self.slots + 1 if self.causal else (self.slots[:, -1:] + 1).expand_as(first)
        if self.segments is not None:
            runs = (self.segments.diff(prepend=self.segments[:, :1]) != 0).cumsum(-1)
            first = torch.searchsorted(runs, runs)
            end = torch.minimum(end, torch.searchsorted(runs, runs, right=True))
        return torch.stack([first, end]).int()

    def within(self, window: int) -> Tensor:
        """`visible`, for a layer with this window or none."""
        if not window:
            return self.visible
        first, end = self.visible
        return torch.stack([first.maximum(self.slots + 1 - window), end.minimum(self.slots + window)]).int()

    def mask(self, keys: int, window: int = 0) -> Tensor:
        """(batch or 1, 1, time, keys): which keys each token attends to."""
        first, end = self.within(window)[:, :, None, :, None].unbind()
        index = torch.arange(keys, device=first.device)
        if window and self.cache is not None and self.causal:  # it has only the last keys
            index = index + (self.slots[:, -1:] + 1 - keys)[:, None, None]
        return ((index >= first) | ((index >= 0) & (index < self.shared))) & (index < end)

    def bias(self, keys: int, dtype: torch.dtype, window: int = 0) -> Tensor:
        """The mask as 0 and minus infinity, with any bias. The layers share it, or each would make and keep one."""
        if (keys, dtype, window) not in self._biases:
            bias = torch.where(self.mask(keys, window), 0.0, -torch.inf).to(dtype)
            self._biases[keys, dtype, window] = (
                bias if self.distances is None else bias + self.distance_bias(keys).to(dtype)
            )
        return self._biases[keys, dtype, window]

    def carried(self, layer: int) -> tuple[Tensor, ...]:
        return () if self.cache is None else self.cache.carried.get(layer, ())

    def carry(self, layer: int, *state: Tensor) -> None:
        if self.cache is not None:
            self.cache.carried[layer] = tuple(each.clone() for each in state)  # a view would keep a whole chunk alive

    def distance_bias(self, keys: int) -> Tensor:
        """(batch or 1, heads, time, keys). Texts that are packed together may lie further apart than the table goes."""
        assert self.distances is not None
        reach = self.distances.shape[1] // 2
        offsets = torch.arange(keys, device=self.slots.device) - self.slots[:, :, None]
        return self.distances[:, offsets.clamp(-reach, reach) + reach].transpose(0, 1)
