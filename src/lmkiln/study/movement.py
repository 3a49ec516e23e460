"""Whether the parameters that only a variant has were learnt. If they stayed put, its idea was not tried."""

import re
from collections import defaultdict
from collections.abc import Sequence

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from lmkiln.nn import Transformer

# They have moved once they change by this share of their size. Sizes are root mean squares.
MOVED = 0.2
_LEAST_SIZE = 0.05  # stands in for the size of what starts near 0
_GATE_SIZE = 0.25  # a gate is judged by how far it opens: by 0.05, wherever it starts
_NEARLY_CLOSED = 0.1
GATES = "residual.mixers.*.gate"


class Movement(BaseModel):
    """Of the tensors whose names differ only by a number. For gates, the figures are of how far they are open."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    start: float
    end: float
    change: float

    @property
    def shuts_out_the_rest(self) -> bool:
        return self.name == GATES and not self.moved and self.end < _NEARLY_CLOSED

    @property
    def moved(self) -> bool:
        return self.change >= MOVED * (_GATE_SIZE if self.name == GATES else max(self.start, _LEAST_SIZE))


def grouped_values(model: Transformer, names: Sequence[str]) -> dict[str, Tensor]:
    """A flat copy for each group."""
    groups, weights = defaultdict(list), dict(model.named_parameters())
    for name in filter(weights.__contains__, names):
        groups[re.sub(r"\.\d+(?=\.|$)", ".*", name)].append(weights[name].detach().flatten().float().cpu())
    return {name: torch.cat(parts).sigmoid() if name == GATES else torch.cat(parts) for name, parts in groups.items()}


def movements(before: dict[str, Tensor], after: dict[str, Tensor]) -> list[Movement]:
    def size(values: Tensor) -> float:
        return float(values.square().mean().sqrt())

    return [
        Movement(name=name, start=size(start), end=size(after[name]), change=size(after[name] - start))
        for name, start in before.items()
    ]
