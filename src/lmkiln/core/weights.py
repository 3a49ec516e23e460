"""Named tensors that are read only when asked for."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from safetensors import safe_open

from lmkiln.core.blocks import Shape
from lmkiln.core.spec import Spec
from lmkiln.errors import UserError, reading

_READ_WHOLE_BYTES = 64 << 20  # a larger file is read a tensor at a time, so that it is never in memory twice
_WRITTEN_VALUES = 1 << 20  # at a time


def real_dtype(name: str) -> np.dtype[Any]:
    """NumPy learns bfloat16 from ml_dtypes, whose import can take longer than all the rest of a command."""
    if name != "bf16":
        return np.dtype({"f32": np.float32, "f16": np.float16}[name])
    import ml_dtypes

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


class Weights(Mapping[str, np.ndarray]):
    """Values come out as float32. `identity` changes whenever the files behind them do."""

    def __init__(
        self, shapes: Mapping[str, Shape], read: Callable[[str], np.ndarray], identity: str | None = None
    ) -> None:
        self.shapes, self.read, self.identity = dict(shapes), read, identity

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.shapes:
            raise KeyError(name)
        return self.read(name).astype(np.float32, copy=False)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray], identity: str | None = None) -> "Weights":
        return cls({name: tuple(array.shape) for name, array in arrays.items()}, arrays.__getitem__, identity)

    def renamed(self, rename: Callable[[str], str]) -> "Weights":
        originals = {rename(name): name for name in self.shapes}
        shapes = {name: self.shapes[original] for name, original in originals.items()}
        return Weights(shapes, lambda name: self.read(originals[name]), self.identity)

    def under(self, prefix: str) -> "Weights":
        """The tensors whose names start with `prefix`, without it."""
        shapes = {name.removeprefix(prefix): shape for name, shape in self.shapes.items() if name.startswith(prefix)}
        return Weights(shapes, lambda name: self.read(prefix + name), self.identity)

    def joined(self, other: "Weights") -> "Weights":
        identity = self.identity and other.identity and f"{self.identity}\n{other.identity}"
        return Weights(self.shapes | other.shapes, lambda name: (other if name in other else self).read(name), identity)

    def require(self, name: str, shape: Shape | None, source: object) -> Shape:
        if name not in self.shapes:
            raise UserError(f"{source} lacks the tensor {name}.")
        if shape is not None and self.shapes[name] != shape:
            raise UserError(f"{source}: {name} has shape {self.shapes[name]}, but the settings need {shape}.")
        return self.shapes[name]

    def check(self, spec: Spec, source: object) -> None:
        shapes = spec.tensors()
        for name, shape in shapes.items():
            self.require(name, shape, source)
        refuse_extra(self.shapes.keys() - shapes.keys(), source)


def refuse_extra(names: set[str], source: object) -> None:
    if names:
        raise UserError(f"{source} holds the tensor {min(names)}, which this architecture has no place for.")


def file_identity(path: Path) -> str:
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def open_safetensors(paths: Sequence[Path]) -> Weights:
    """No file stays open or mapped, so that a training run can replace it on any system."""
    shapes: dict[str, Shape] = {}
    readers: dict[str, Callable[[], np.ndarray]] = {}
    identities = []
    for path in paths:
        with reading(path, "safetensors"), safe_open(path, "numpy") as file:
            identities.append(identity := file_identity(path))
            names = file.keys()
            shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in names}
        readers |= {name: partial(read, name) for read in [_reader(path, identity, names)] for name in names}
    return Weights(shapes, lambda name: readers[name](), "\n".join(identities))


def stream_safetensors(file: IO[bytes], weights: Weights) -> None:
    """As float32, a tensor at a time. The library's own writer needs them all in memory."""
    header, offset = {}, 0
    for name, shape in weights.shapes.items():
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": (offset, offset := offset + 4 * prod(shape))}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in weights:
        values = weights.read(name).ravel()
        for start in range(0, len(values), _WRITTEN_VALUES):
            file.write(values[start : start + _WRITTEN_VALUES].astype("<f4", copy=False).data)


def _reader(path: Path, identity: str, names: Sequence[str]) -> Callable[[str], np.ndarray]:
    def read(wanted: Sequence[str]) -> dict[str, np.ndarray]:
        with reading(path, "safetensors"), safe_open(path, "numpy") as file:
            if file_identity(path) != identity:
                raise UserError(f"{path} changed while it was being read. Load the model again.")
            if any(file.get_slice(name).get_dtype() == "BF16" for name in wanted):
                real_dtype("bf16")
            return {name: file.get_tensor(name) for name in wanted}

    if path.stat().st_size > _READ_WHOLE_BYTES:
        return lambda name: read([name])[name]
    everything = cache(lambda: read(names))
    return lambda name: everything()[name]
