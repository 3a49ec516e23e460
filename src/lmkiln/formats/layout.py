"""How another project names our tensors. One map serves reading and writing."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lmkiln.core.blocks import MlpSpec, Shape, TensorSpec
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights, refuse_extra
from lmkiln.errors import UserError


class Part(NamedTuple):
    """A foreign tensor: some rows of one of ours, once that is converted."""

    name: str
    rows: int
    shape: Shape
    transposed: bool


Modules = dict[str, Sequence[str]]  # see `Layout`
# From our tensor's name, its description, its values, and whether they are going out or coming in.
Conversion = Callable[[str, TensorSpec, np.ndarray, bool], np.ndarray]


def unchanged(name: str, described: TensorSpec, tensor: np.ndarray, writing: bool) -> np.ndarray:
    return tensor


def reordered(tensor: np.ndarray, order: np.ndarray, writing: bool, axis: int = 0) -> np.ndarray:
    """`order` has our row for each of theirs."""
    return tensor.take(order if writing else order.argsort(), axis)


def gains_from_zero(name: str, described: TensorSpec, tensor: np.ndarray, writing: bool) -> np.ndarray:
    """For norms that multiply by 1 + weight."""
    if described.role not in ("norm", "qk_norm"):
        return tensor
    return tensor.astype(np.float32) + np.float32(-1 if writing else 1)


@dataclass(frozen=True)
class Layout:
    # Our module, or a tensor that is in none (inside a layer, its name within it) -> theirs. Several are stacked by
    # rows. For a mixer's joint projection there is then a name for each of its `in_widths`, and a name may recur.
    modules: Mapping[str, Sequence[str]]
    layer: str  # their prefix for layer {}
    transposed: bool = False  # their layers' matrices are (inputs, outputs)
    ignored: str = "(?!)"  # a pattern for their tensors that we derive or do not need
    fixed: Mapping[str, str] = field(default_factory=dict)  # whole names that follow no rule
    convert: Conversion = unchanged
    flat_taps: bool = False  # their convolutions are (channels, taps)

    def parts(self, name: str, tensor: TensorSpec) -> list[Part]:
        shape = tensor.shape[::2] if self.flat_taps and len(tensor.shape) == 3 else tensor.shape
        if name in self.fixed:
            return [Part(self.fixed[name], shape[0], shape, False)]
        found = re.fullmatch(r"(?:layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?", name)
        if not found or found[2] not in self.modules:
            raise UserError(f"This format has no place for the tensor {name}.")
        prefix, theirs = self.layer.format(found[1]) if found[1] else "", self.modules[found[2]]
        names: Sequence[str] = (theirs,) if isinstance(theirs, str) else theirs
        widths = (shape[0] // len(names),) * len(names)
        if len(names) > 2 and tensor.part and not isinstance(tensor.part, MlpSpec):
            widths = tensor.part.in_widths
        heights = Counter[str]()
        for part, rows in zip(names, widths, strict=False):
            heights[part] += rows
        flip = self.transposed and bool(prefix) and len(shape) == 2
        return [
            Part(f"{prefix}{part}{found[3] or ''}", rows, (rows, *shape[1:])[:: -1 if flip else 1], flip)
            for part, rows in heights.items()
        ]

    def count_layers(self, theirs: Weights) -> int:
        pattern = re.compile(re.escape(self.layer).replace(r"\{\}", r"(\d+)"))
        return 1 + max((int(found[1]) for found in map(pattern.match, theirs) if found), default=0)

    def to_ours(self, spec: Spec, theirs: Weights, source: object) -> Weights:
        """Check that they have exactly the tensors of `spec`, and read them under our names."""
        tensors = spec.tensor_specs()
        parts = {name: self.parts(name, tensor) for name, tensor in tensors.items()}
        unused = {name for name in theirs if not re.search(self.ignored, name)}
        for part in (part for group in parts.values() for part in group):
            theirs.require(part.name, part.shape, source)
            unused.discard(part.name)
        if spec.tied and "head" in self.modules:
            unused.discard(f"{self.modules['head']}.weight")
        refuse_extra(unused, source)

        def read(name: str) -> np.ndarray:
            arrays = [theirs.read(part.name).T if part.transposed else theirs.read(part.name) for part in parts[name]]
            joined = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
            return self.convert(name, tensors[name], joined.reshape(tensors[name].shape), False)

        return Weights(spec.tensors(), read, theirs.identity)

    def their_shapes(self, spec: Spec) -> dict[str, Shape]:
        return {part.name: part.shape for each in spec.tensor_specs().items() for part in self.parts(*each)}

    def to_theirs(self, spec: Spec, ours: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        for name, described in spec.tensor_specs().items():
            tensor, start = self.convert(name, described, ours[name], True), 0
            for part in self.parts(name, described):
                rows = tensor[start : start + part.rows]
                start += part.rows
                yield part.name, np.ascontiguousarray(rows.T if part.transposed else rows).reshape(part.shape)


def with_zero_biases(spec: Spec, weights: Weights) -> Weights:
    """`weights` for a stock `spec` that has biases where they have none."""
    shapes = spec.tensors()
    return Weights(shapes, lambda name: weights.read(name) if name in weights else np.zeros(shapes[name]))
