"""The CPU executor's ways to join sublayers. Each writes a program's layers, and returns the final norm's input."""

from typing import TYPE_CHECKING, cast

import numpy as np

from lmkiln.core import residuals
from lmkiln.cpu.instructions import Buffer, Source

if TYPE_CHECKING:
    from lmkiln.cpu.program import Program


def standard(program: "Program", x: Buffer) -> Source:
    wiring = program.spec.wiring
    for index, sublayer in enumerate(wiring.sublayers):
        if normed := wiring.norms_stream(index):
            program.norm(sublayer.norm, Source(x), x)
        program.sublayer(sublayer, Source(x), onto=x, out=x, normed=normed)
    return Source(x)


def gated(program: "Program", x: Buffer) -> Source:
    spec = program.spec
    wiring = cast(residuals.Gated, spec.wiring)
    query, probe, moved, halfway = map(program.buffer, (wiring.mixer_width, *[spec.width] * 3))
    outputs = [program.buffer(spec.width) for _ in range(min(spec.block_size, spec.layers))]
    for index, sublayer in enumerate(wiring.sublayers):
        onto, count, mixer = x, wiring.sources(index), f"residual.mixers.{index}"
        if count > 1:
            program.linear(f"{mixer}.query", Source(x), query)
            program.linear(f"{mixer}.key", Source(query), probe)
        if count:
            gate = float(1 + np.tanh(program.weights[f"{mixer}.gate"][0] / 2)) / 2  # the sigmoid
            scoring = (probe, probe.shape[1], wiring.mixer_width**-0.5, 0.0)
            program.norm(None, program.mix(x, outputs[:count], scoring, (1 - gate, 0, gate)), moved)
            onto = moved
        out = outputs[count] if wiring.ends_layer(index) else halfway
        program.sublayer(sublayer, Source(x), onto, out)
        x = out
    return Source(x)


def over_depth(program: "Program", embedded: Buffer) -> Source:
    """Each sublayer mixes its own input, which saves the threads a synchronisation."""
    spec, delta = program.spec, program.spec.residual == "delta"
    wiring = cast(residuals.OverDepth, spec.wiring)
    sources = [] if delta else [embedded]

    def mixed(index: int) -> Source:
        if index == 0:
            return Source(embedded)
        mixer, probe = f"residual.mixers.{index}", program.zeros
        if wiring.sources(index) > 1:
            probe = program.weights[f"{mixer}.probe"] * program.weights[f"{mixer}.weight"]
        # Delta's running sum is the embedding plus all of its sources.
        scales = (delta, delta, wiring.sources(index) > 0)
        return program.mix(embedded, sources, (probe, 0, 1.0, spec.norm_eps), scales)

    for index, sublayer in enumerate(wiring.sublayers):
        x, starts_source = mixed(index), index % wiring.summed == 0
        if starts_source:
            sources.append(program.buffer(spec.width))
        program.sublayer(sublayer, x, None if starts_source else sources[-1], sources[-1])
    return mixed(len(wiring.sublayers))


RESIDUALS = (
    dict.fromkeys(("standard", "post_norm", "embedding_norm"), standard)
    | {"gated": gated}
    | dict.fromkeys(("full", "block", "delta"), over_depth)
)
