"""Low-rank adapters on the layers' matrices (Hu et al., 2021)."""

import torch
from torch import Tensor, nn

from lmkiln.nn.transformer import Transformer

_SCALE = 2.0  # alpha over the rank; twice the rank is the usual alpha


class Adapted(nn.Module):
    """A frozen linear layer plus `up @ down`, which starts at zero."""

    working: Tensor

    def __init__(self, linear: nn.Linear, rank: int, dtype: torch.dtype, generator: torch.Generator) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.register_buffer("working", linear.weight.detach().to(dtype), persistent=False)  # cast once
        self.down = nn.Parameter(torch.randn(rank, linear.in_features, generator=generator) * linear.in_features**-0.5)
        self.up = nn.Parameter(torch.zeros(linear.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        output = nn.functional.linear(rows, self.working, self.bias)
        output.addmm_(rows @ self.down.T, self.up.T.to(output.dtype), alpha=_SCALE)
        return output.view(*x.shape[:-1], -1)


def add_adapters(model: Transformer, rank: int, dtype: torch.dtype, seed: int) -> None:
    """Freeze the model, and adapt every linear layer inside its layers."""
    model.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, module in list(model.layers.named_modules()):
        if isinstance(module, nn.Linear):
            model.layers.set_submodule(name, Adapted(module, rank, dtype, generator))


@torch.no_grad()
def merged_weights(model: Transformer) -> dict[str, Tensor]:
    """The model's tensors with any adapters added in."""
    weights = dict(model.state_dict())
    for name, module in model.named_modules():
        if isinstance(module, Adapted):
            up, down = weights.pop(f"{name}.up"), weights.pop(f"{name}.down")
            weights[f"{name}.weight"] = torch.addmm(module.weight, up, down, alpha=_SCALE)
    return weights
