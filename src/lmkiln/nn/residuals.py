"""Ways to join sublayers. Each takes the embeddings (batch, time, width) and returns the final norm's input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lmkiln.nn.context import Trace
from lmkiln.nn.layers import Sublayer
from lmkiln.spec import Spec


class Standard(nn.Module):
    """x + f(norm(x)), or with `post_norm` the normed value in place of x, as in BERT."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.post_norm = spec.residual == "post_norm"

    def forward(self, x: Tensor, sublayers: Sequence[Sublayer], trace: Trace | None) -> Tensor:
        for sublayer in sublayers:
            if self.post_norm:
                x = sublayer.norm(x)
            x = sublayer(x, onto=x, normed=self.post_norm)
        return x


class Mixer(nn.Module):
    """Moves the stream a gated step towards an attention over earlier layers' outputs."""

    def __init__(self, spec: Spec, sources: int) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.full((1,), -4.0))
        if sources > 1:
            self.query = nn.Linear(spec.width, spec.mixer_width, bias=False)
            self.key = nn.Linear(spec.width, spec.mixer_width, bias=False)

    def forward(self, x: Tensor, sources: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The moved stream, and the weights (batch, time, sources)."""
        if len(sources) == 1:
            mix, weights = sources[0], torch.ones_like(x[..., :1])
        else:
            # (Wq x) . (Wk s) = (Wk' Wq x) . s: one product serves every source.
            probe = self.query(x) @ self.key.weight * self.key.out_features**-0.5
            stacked = torch.stack(list(sources), dim=-2)
            weights = (stacked * probe[..., None, :]).sum(-1).softmax(-1)
            mix = (stacked * weights[..., None]).sum(-2)
        return x + self.gate.sigmoid() * (mix - x), weights


class Gated(nn.Module):
    """x + sigmoid(gate) * (mix - x) + f(norm(x)), mixing the earlier layers of a group of `block_size`."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.sources = [spec.earlier_layers(index) for index in range(2 * spec.layers)]
        self.mixers = nn.ModuleDict(
            {str(index): Mixer(spec, count) for index, count in enumerate(self.sources) if count}
        )

    def forward(self, x: Tensor, sublayers: Sequence[Sublayer], trace: Trace | None) -> Tensor:
        outputs: list[Tensor] = []
        for index, (sublayer, count) in enumerate(zip(sublayers, self.sources, strict=True)):
            stream = x
            if count:
                mixer = self.mixers[str(index)]
                stream, weights = mixer(x, outputs[-count:])
                if trace is not None:
                    trace.depth_weights[index] = weights
                    trace.gates[index] = mixer.get_parameter("gate").sigmoid()
            x = sublayer(x, onto=stream)
            if index % 2:
                outputs.append(x)
        return x


RESIDUALS = {"standard": Standard, "post_norm": Standard, "gated": Gated}
