"""Ways to join sublayers. Each takes the embeddings (batch, time, width) and returns the final norm's input."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from lmkiln.core import residuals
from lmkiln.core.spec import Spec
from lmkiln.nn import ops
from lmkiln.nn.context import Trace
from lmkiln.nn.layers import Gain, Sublayer


class Standard(nn.Module):
    """x + f(norm(x)), or where the wiring says so the normed value in place of x, as in BERT."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.normed = list(map(spec.wiring.norms_stream, range(len(spec.sublayers))))

    def forward(self, x: Tensor, sublayers: Sequence[Sublayer], trace: Trace | None) -> Tensor:
        for sublayer, normed in zip(sublayers, self.normed, strict=True):
            if normed:
                x = sublayer.norm(x)
            x = sublayer(x, onto=x, normed=normed)
        return x


class Mixer(nn.Module):
    """Moves the stream a gated step towards an attention over earlier layers' outputs."""

    def __init__(self, width: int, mixer_width: int, sources: int, gate_start: float) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.full((1,), gate_start).logit())
        if sources > 1:
            self.query = nn.Linear(width, mixer_width, bias=False)
            self.key = nn.Linear(width, mixer_width, bias=False)

    def probe(self, x: Tensor) -> Tensor:
        """(Wq x) . (Wk s) = (Wk' Wq x) . s, so one product serves every source s."""
        if not hasattr(self, "query"):
            return x.new_zeros(x.shape[-1])
        probe: Tensor = self.query(x) * self.key.out_features**-0.5 @ self.key.weight
        return probe


class Gated(nn.Module):
    """x + sigmoid(gate) * (mix - x) + f(norm(x)), mixing the earlier layers of a group of `block_size`."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        wiring = cast(residuals.Gated, spec.wiring)
        self.sources = [wiring.sources(index) for index in range(len(wiring.sublayers))]
        self.ends_layer = [wiring.ends_layer(index) for index in range(len(wiring.sublayers))]
        self.mixers = nn.ModuleDict(
            {
                str(index): Mixer(spec.width, wiring.mixer_width, count, spec.gate_start)
                for index, count in enumerate(self.sources)
                if count
            }
        )

    def forward(self, x: Tensor, sublayers: Sequence[Sublayer], trace: Trace | None) -> Tensor:
        outputs: list[Tensor] = []
        for index, (sublayer, count) in enumerate(zip(sublayers, self.sources, strict=True)):
            stream = x
            if count:
                mixer = cast(Mixer, self.mixers[str(index)])
                probe, gate = mixer.probe(x), mixer.gate.sigmoid()
                stream = ops.current().mix(outputs[-count:], probe, 0.0, x, gate)
                if trace is not None:
                    trace.depth_weights[index] = ops.PLAIN.depth_weights(outputs[-count:], probe, 0.0)
                    trace.gates[index] = gate
            x = sublayer(x, onto=stream)
            if self.ends_layer[index]:
                outputs.append(x)
        return x


class Probe(Gain):
    """A sublayer's query over depth, with the gain of its norm."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.probe = nn.Parameter(torch.zeros(width))


class OverDepth(nn.Module):
    """Attention Residuals (Kimi team, arXiv 2603.15031): a sublayer reads a softmax mix of earlier outputs.

    "full" mixes the embedding and every output; "block" first sums the outputs of each `block_size` sublayers;
    "delta" keeps the running sum, and adds the mix of the outputs to it for a sublayer's input.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        wiring = cast(residuals.OverDepth, spec.wiring)
        self.spec, self.summed = spec, wiring.summed
        places = (index for index in range(len(wiring.sublayers) + 1) if wiring.sources(index) > 1)
        self.mixers = nn.ModuleDict({str(index): Probe(spec.width) for index in places})

    def _mix(self, index: int, sources: Sequence[Tensor], base: Tensor | None, trace: Trace | None) -> Tensor:
        if len(sources) == 1:
            return sources[0] if base is None else base + sources[0]
        mixer = cast(Probe, self.mixers[str(index)])
        probe = mixer.probe * mixer.weight
        if trace is not None:
            trace.depth_weights[index] = ops.PLAIN.depth_weights(sources, probe, self.spec.norm_eps)
        return ops.current().mix(sources, probe, self.spec.norm_eps, base)

    def forward(self, x: Tensor, sublayers: Sequence[Sublayer], trace: Trace | None) -> Tensor:
        if self.spec.residual == "delta":
            outputs: list[Tensor] = []
            for index, sublayer in enumerate(sublayers):
                outputs.append(sublayer(self._mix(index, outputs, x, trace) if outputs else x))
                x = x + outputs[-1]
            return x
        sources = [x]
        for index, sublayer in enumerate(sublayers):
            x = self._mix(index, sources, None, trace)
            sources.append(sublayer(x, onto=sources.pop() if index % self.summed else None))
        return self._mix(len(sublayers), sources, None, trace)


RESIDUALS = (
    dict.fromkeys(("standard", "post_norm", "embedding_norm"), Standard)
    | {"gated": Gated}
    | dict.fromkeys(("full", "block", "delta"), OverDepth)
)
