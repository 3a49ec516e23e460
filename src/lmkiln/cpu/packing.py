"""A model's weights, padded and ordered for the kernels, as one file that is mapped into memory."""

import mmap
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import IO, Any, NamedTuple

import numpy as np

from lmkiln.core.blocks import Role, distance_buckets
from lmkiln.core.spec import Spec
from lmkiln.core.weights import real_dtype
from lmkiln.cpu.instructions import FLOAT_BITS, GROUP, PANEL, group_bytes
from lmkiln.cpu.places import padded, tensor_places, turned_places
from lmkiln.cpu.quantise import draft_panels, quantised_panels, quantised_rows
from lmkiln.errors import UserError
from lmkiln.jit.abi import LANES, round_up

# For each precision, the format of whatever is not quantised: tables, the cache, and float weights.
REALS = {"int8": "f16", "int4": "f16", "bf16": "bf16", "f32": "f32"}
_HUGE_WRITE = 8 << 20  # four huge pages
_DRAFTED_HEAD = 20_000_000  # weights; a smaller head is read in little more time than a draft takes to check
_BLOCK_VALUES = 1 << 17  # packed at a time, so that the work stays in the cache


class Entry(NamedTuple):
    """Where a tensor goes. `rows` and `columns` give, for each packed one, its source or -1 for padding."""

    source: str
    rows: np.ndarray
    columns: np.ndarray | None  # None for a vector
    bits: int | None  # None unless it is stored in panels
    dtype: Any
    shape: tuple[int, ...]
    offset: int


class Packing:
    """The file's layout, which follows from the spec and the precision alone."""

    def __init__(self, spec: Spec, precision: str) -> None:
        self.spec, self.precision, self.real = spec, precision, real_dtype(REALS[precision])
        self.entries: dict[str, Entry] = {}
        self.size = 0
        self._tensors, width = spec.tensor_specs(), padded(spec.width, GROUP)
        self.rotary_names = {rotary: f"rotary.{number}" for number, rotary in enumerate(spec.rotaries)}
        for name, tensor in self._tensors.items():
            if tensor.role not in ("embedding", "positions", "distances", "head", "classifier", "dense"):  # see below
                rows, columns = tensor_places(name, tensor)
                bits = self._bits(tensor.role, name) if len(tensor.shape) == 2 else None
                self._add(name, name, rows, columns, bits, np.float32 if bits is None else None)
        outputs = padded(spec.output_vocab_size, PANEL)
        if not spec.causal:  # an encoder predicts nothing, and its head would be most of the file
            outputs = np.full(PANEL, -1)
        self._add("head.weight", spec.head_name, outputs, width, self._bits("head"))
        if (
            self._bits("head")
            and len(outputs) * len(width) >= _DRAFTED_HEAD
            and spec.output_vocab_size <= spec.vocab_size
        ):
            self._add("draft.weight", "", outputs, width, 4)
            self._add("draft.scales", "", width)
            self._add("head.rows", "", outputs, np.arange(len(width) // GROUP * (GROUP + 2)), dtype=np.uint8)
            self._add(
                "draft.errors",
                "",
                np.arange(len(width) // GROUP),
                padded(len(outputs) // PANEL, LANES),
                dtype=np.float32,
            )
        self._add("head.bias", "", outputs)
        self._add("head.shift", "", width)  # the final norm's bias, as the head sees it
        self._add("embed.weight", "embed.weight", np.arange(spec.vocab_size), width)
        if spec.positions == "learned":
            self._add("positions.weight", "positions.weight", np.arange(spec.context), width)
        for rotary, name in self.rotary_names.items():
            self._add(name, "", np.arange(spec.context), turned_places(rotary.size), dtype=np.float32)
        if spec.distance_buckets:  # with room on both sides for a whole vector to be loaded
            self._add(
                "distances", "", np.arange(2 * spec.heads), np.arange(2 * (spec.context + LANES) + 1), dtype=np.float32
            )

    def _bits(self, role: Role, name: str = "") -> int:
        """int4 spares the matrices that lose most by it: the head, and the last MLP, whose errors nothing can undo.

        A model that cannot write samples is only rounded, and then the mixers' first projections lose most.
        """
        if not self.precision.startswith("int") or role in ("depth_query", "depth_key"):
            return FLOAT_BITS
        last = name.startswith(f"{self.spec.sublayers[-1].name}.")
        spared = role == "head" or (last if self._samples_itself else role in ("qkv", "mixer_in"))
        return 4 if self.precision == "int4" and not spared else 8

    @property
    def _samples_itself(self) -> bool:
        return self.spec.causal and self.spec.output_vocab_size == self.spec.vocab_size

    @property
    def calibrated(self) -> list[str]:
        """The matrices that are fitted to samples, in the order that they run in."""
        entries = self.entries.items() if self._samples_itself and self.precision == "int4" else ()
        return [name for name, entry in entries if entry.bits and entry.source and name != "head.weight"]

    def _add(
        self,
        name: str,
        source: str,
        rows: np.ndarray,
        columns: np.ndarray | None = None,
        bits: int | None = None,
        dtype: Any = None,
    ) -> None:
        shape: tuple[int, ...]
        if columns is None:
            dtype, shape = np.float32, (len(rows),)
        elif bits:
            dtype, shape = np.uint8, (len(rows) // PANEL, len(columns) // GROUP * group_bytes(bits))
        else:
            together = 1 if bits is None else PANEL
            dtype, shape = self.real if dtype is None else dtype, (len(rows) // together, len(columns) * together)
        self.entries[name] = Entry(source, rows, columns, bits, dtype, shape, self.size)
        self.size += round_up(prod(shape) * np.dtype(dtype).itemsize, 64)

    def write(self, file: IO[bytes], weights: Mapping[str, np.ndarray], leave_out: Container[str] = ()) -> None:
        # Large writes first, so that Linux can cache the file in huge pages, which decode a little faster.
        for start in range(0, self.size, _HUGE_WRITE):
            file.write(bytes(min(_HUGE_WRITE, self.size - start)))
        for name, entry in self.entries.items():
            if entry.source and name not in leave_out:
                tensor, role = weights[entry.source], self._tensors[entry.source].role
                if role in ("depth_key", "mixer_taps") and tensor.ndim > 1:
                    tensor = tensor.reshape(len(tensor), -1).T
                self.write_entry(file, name, tensor)
                if name == "head.weight" and "draft.weight" in self.entries:
                    self._write_draft(file, tensor, weights["norm.weight"])
                del tensor  # before the next is read
        for rotary, name in self.rotary_names.items():
            self.write_entry(file, name, rotary.table(self.spec.context))
        if self.spec.distance_buckets:
            biases = weights["distances.weight"][
                distance_buckets(self.spec.distance_buckets, self.spec.context + LANES)
            ].T
            self.write_entry(file, "distances", np.vstack([biases, biases[:, ::-1]]))
        if self.spec.norm_bias:
            self.write_entry(file, "head.shift", weights["norm.bias"])

    def _write_draft(self, file: IO[bytes], head: np.ndarray, gain: np.ndarray) -> None:
        """Without the mean row, which moves all logits alike and would take up much of the 4 bits.

        Each channel is scaled up in the input and down in the weights, until the two are about alike. The errors are
        then smallest: for GPT-2, a fifth of what they would be otherwise.
        """
        entry, errors, padding = self.entries["draft.weight"], [], (0, -head.shape[1] % GROUP)
        spread, gain = head[:: len(head) // 4096 + 1].std(axis=0), np.abs(gain)
        scales = np.sqrt((spread + 0.01 * spread.mean() + 1e-9) / (gain + 0.01 * gain.mean() + 1e-9))
        self.write_entry(file, "draft.scales", scales)
        mean, factors = np.pad(head.mean(axis=0), padding), np.pad(self.spec.logit_scale / scales, padding)
        file.seek(entry.offset)
        for block in _blocks(entry, head):
            panels, own = draft_panels((block - mean) * factors)
            file.write(panels.tobytes())
            errors.append(own)
        self.write_entry(file, "draft.errors", np.concatenate(errors).T)
        file.seek(self.entries["head.rows"].offset)
        for block in _blocks(entry, head):
            file.write(quantised_rows(block * np.float32(self.spec.logit_scale)).tobytes())

    def _factor(self, name: str) -> float:
        """The spec's scales go into the last weights before them."""
        if name in ("head.weight", "head.bias"):
            return self.spec.logit_scale
        module = name.rpartition(".")[0]
        last = module.endswith("_output_norm" if self.spec.output_norms else (".out", ".down"))
        return self.spec.residual_scale if last else 1.0

    def write_entry(
        self, file: IO[bytes], name: str, tensor: np.ndarray, fit: Callable[[np.ndarray, int], np.ndarray] | None = None
    ) -> None:
        """`fit` turns the whole padded matrix into panels, in place of plain rounding."""
        entry, factor = self.entries[name], self._factor(name)
        file.seek(entry.offset)
        for block in _blocks(entry, tensor, len(entry.rows) if fit else 0):
            block = block if factor == 1 else block * np.float32(factor)
            if not np.isfinite(block).all():
                raise UserError(f"The tensor {entry.source or name} holds NaN or infinity, so the model cannot run.")
            if entry.dtype == np.float16 and np.abs(block).max() > np.finfo(np.float16).max:
                raise UserError(f"The tensor {entry.source} is too large for float16. Use the precision bf16 or f32.")
            if entry.bits:
                block = (fit or quantised_panels)(block, entry.bits)
            elif entry.bits == FLOAT_BITS:
                block = block.reshape(-1, PANEL, block.shape[1]).transpose(0, 2, 1)
            file.write(block.astype(entry.dtype, copy=False).tobytes())
        file.flush()

    def map(self, file: IO[bytes]) -> dict[str, np.ndarray]:
        memory = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return {
            name: np.frombuffer(memory, entry.dtype, prod(entry.shape), entry.offset).reshape(entry.shape)
            for name, entry in self.entries.items()
        }


def _blocks(entry: Entry, tensor: np.ndarray, height: int = 0) -> Iterator[np.ndarray]:
    """The padded tensor, some whole panels at a time."""
    columns = entry.columns
    height = height or round_up(_BLOCK_VALUES // (1 if columns is None else len(columns)) + 1, PANEL)
    reordered = columns is not None and not np.array_equal(columns, np.arange(tensor.shape[1]))
    for start in range(0, len(entry.rows), height):
        rows = entry.rows[start : start + height]
        block = tensor[rows]
        block[rows < 0] = 0
        yield (np.where(columns < 0, np.float32(0), block[:, columns]) if columns is not None and reordered else block)
