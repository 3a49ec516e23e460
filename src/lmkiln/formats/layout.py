"""How another project names our tensors. One map serves reading and writing."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lmkiln.core.blocks import AttentionSpec, Shape, TensorSpec
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights, refuse_extra


class Part(NamedTuple):
    """A foreign tensor: some rows of one of ours."""

    name: str
    rows: int
    shape: Shape
    transposed: bool


@dataclass(frozen=True)
class Layout:
    # Our module (inside a layer, its name within it) -> theirs. Several are stacked by rows, in order.
    modules: Mapping[str, str | tuple[str, ...]]
    layer: str  # their prefix for layer {}
    transposed: bool = False  # their layers' matrices are (inputs, outputs)
    ignored: str = "(?!)"  # a pattern for their tensors that we derive or do not need
    fixed: Mapping[str, str] = field(default_factory=dict)  # whole names that follow no rule

    def parts(self, name: str, tensor: TensorSpec) -> list[Part]:
        shape = tensor.shape
        if name in self.fixed:
            return [Part(self.fixed[name], shape[0], shape, False)]
        module, kind = name.rsplit(".", 1)
        prefix = ""
        if inside := re.fullmatch(r"layers\.(\d+)\.(.+)", module):
            prefix, module = self.layer.format(inside[1]), inside[2]
        theirs = self.modules[module]
        names = (theirs,) if isinstance(theirs, str) else theirs
        heights = (shape[0] // len(names),) * len(names)
        if len(names) == 3 and isinstance(tensor.part, AttentionSpec):
            heights = tensor.part.qkv_widths
        flip = self.transposed and bool(prefix) and len(shape) == 2
        return [
            Part(f"{prefix}{part}.{kind}", rows, (rows, *shape[1:])[:: -1 if flip else 1], flip)
            for part, rows in zip(names, heights, strict=True)
        ]

    def count_layers(self, theirs: Weights) -> int:
        pattern = re.compile(re.escape(self.layer).replace(r"\{\}", r"(\d+)"))
        return 1 + max((int(found[1]) for found in map(pattern.match, theirs) if found), default=0)

    def to_ours(self, spec: Spec, theirs: Weights, source: object) -> Weights:
        """Check that they have exactly the tensors of `spec`, and read them under our names."""
        shapes = spec.tensors()
        parts = {name: self.parts(name, tensor) for name, tensor in spec.tensor_specs().items()}
        unused = {name for name in theirs if not re.search(self.ignored, name)}
        for part in (part for group in parts.values() for part in group):
            theirs.require(part.name, part.shape, source)
            unused.discard(part.name)
        if spec.tied and "head" in self.modules:
            unused.discard(f"{self.modules['head']}.weight")
        refuse_extra(unused, source)

        def read(name: str) -> np.ndarray:
            arrays = [theirs.read(part.name).T if part.transposed else theirs.read(part.name) for part in parts[name]]
            return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

        return Weights(shapes, read, theirs.identity)

    def to_theirs(self, spec: Spec, ours: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        for name, described in spec.tensor_specs().items():
            tensor, start = ours[name], 0
            for part in self.parts(name, described):
                rows = tensor[start : start + part.rows]
                start += part.rows
                yield part.name, np.ascontiguousarray(rows.T if part.transposed else rows)


def with_zero_biases(spec: Spec, weights: Weights) -> Weights:
    """`weights` for a stock `spec` that has biases where they have none."""
    shapes = spec.tensors()
    return Weights(shapes, lambda name: weights.read(name) if name in weights else np.zeros(shapes[name]))
