"""The CPU executor's layer loop: it runs once, and writes down the instructions for every later step."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from lmkiln.core.blocks import AttentionSpec, MlpSpec, SublayerSpec
from lmkiln.core.executor import MAX_LOGIT_ROWS
from lmkiln.cpu import instructions as isa
from lmkiln.cpu.instructions import Buffer, Source
from lmkiln.cpu.packing import Packing, head_places
from lmkiln.cpu.residuals import RESIDUALS
from lmkiln.jit.abi import ACTIVATIONS, IDENTITY, LANES, SWIGLU, aligned_zeros, encode, round_up


@cache
def _padded_head_size(attention: AttentionSpec) -> int:
    return len(head_places(attention.head_size, bool(attention.rotary)))


class Program:
    """Instructions, and the memory that they work in. Memory that a step does not reach costs nothing."""

    def __init__(self, packing: Packing, weights: Mapping[str, np.ndarray], max_rows: int, threads: int) -> None:
        self.spec = spec = packing.spec
        self._packing, self.weights, self._max_rows = packing, weights, max_rows
        # Where each layer starts in one block of a KV cache, in values, and then that block's size.
        sizes = (block.mixer.kv_heads * isa.head_block_size(_padded_head_size(block.mixer)) for block in spec.blocks)
        *self._cache_offsets, self.cache_block_size = accumulate(sizes, initial=0)
        # The number of rows; the number with outputs, which come first; then the table of rows.
        self.step = aligned_zeros(2 + max_rows * isa.ROW_FIELDS, np.int64)
        self._rows = self.step[0:]
        self._instructions: list[Any] = []  # these two also keep alive every array that they point to
        self._mixes: list[isa.Mix] = []
        self._shared: dict[tuple[str, int], Buffer] = {}

        self.input, self.hidden = self.buffer(spec.width), self.buffer(spec.width)
        self.logits = aligned_zeros((MAX_LOGIT_ROWS, len(weights["head.bias"])))
        self.zeros = aligned_zeros(self.input.shape[1])
        self._scratch = aligned_zeros((threads, round_up(self._scratch_size(), 1024)))

        positions = weights.get("positions.weight")
        self._emit(isa.Embed, self.step[2:], weights["embed.weight"], positions, self.input, self.input.shape[1])
        x = RESIDUALS[spec.residual](self, self.input)
        body = self._instructions[:]
        self.norm("norm", x, self.hidden)
        self.linear("head", x, self.logits, norm="norm")
        *_, to_hidden, to_logits = self._instructions
        to_logits = to_logits._replace(shift=weights["head.shift"])
        # By whether final states are wanted, and whether every row has a cache to itself.
        self.variants = {
            (hidden, apart): _assemble([*(_fused(body) if apart else body), to_hidden if hidden else to_logits])
            for hidden in (False, True)
            for apart in (False, True)
        }

    def _scratch_size(self) -> int:
        """The floats that a thread needs for the most demanding instruction."""
        entries = self._packing.entries.values()
        widest = max(len(entry.columns) for entry in entries if entry.bits is not None and entry.columns is not None)
        needs = [(self._max_rows + 8) * (widest + LANES)]
        for attention in {block.mixer for block in self.spec.blocks}:
            size, queries = _padded_head_size(attention), max(isa.QUERY_TILE, attention.heads)
            needs.append((queries + 2) * (2 * size + self.spec.context + 3 * LANES))  # with two rows of scales
            needs.append((isa.SHORT_TEXT + 2 * LANES) * (size + LANES))
        return max(needs)

    def mix(
        self, base: Buffer, sources: Sequence[Buffer], scoring: tuple[Any, ...], scales: tuple[float, ...]
    ) -> Source:
        mix = isa.Mix(np.array([source.ctypes.data for source in sources], np.int64), len(sources), *scoring, *scales)
        self._mixes.append(mix)
        return Source(base, np.frombuffer(encode(mix), np.uint8))

    def sublayer(
        self, sublayer: SublayerSpec, x: Source, onto: Buffer | None, out: Buffer, normed: bool = False
    ) -> None:
        """Write its output for `x` to `out`, added to `onto` if given. `normed` says that `x` is past the norm."""
        layer, name, norm, part = sublayer
        if isinstance(part, MlpSpec):
            inner = self._shared_buffer("inner", part.width)
            self.linear(f"{name}.up", x, inner, None if normed else norm, activation=ACTIVATIONS[part.activation])
            self.linear(f"{name}.down", Source(inner), out, onto=onto)
        else:
            qkv = self._shared_buffer("qkv", (part.heads + 2 * part.kv_heads) * _padded_head_size(part))
            self.linear(f"{name}.qkv", x, qkv, None if normed else norm)
            self.linear(f"{name}.out", Source(self._attend(layer, name, part, qkv)), out, onto=onto)

    def _attend(self, layer: int, name: str, attention: AttentionSpec, qkv: Buffer) -> Buffer:
        head_size = _padded_head_size(attention)
        mixed = self._shared_buffer("mixed", attention.heads * head_size)
        distances = self.weights.get("distances")
        store = isa.Attention(
            self._rows,
            stores=1,
            attends=0,
            table=self.step[2:],
            qkv=qkv,
            qkv_stride=qkv.shape[1],
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_size=head_size,
            true_head_size=attention.head_size,
            q_gain=self.weights.get(f"{name}.q_norm.weight"),
            k_gain=self.weights.get(f"{name}.k_norm.weight"),
            eps=attention.norm_eps,
            rotary=self.weights[self._packing.rotary_names[attention.rotary]] if attention.rotary else None,
            distances=None if distances is None else distances[0, distances.shape[1] // 2 :],
            distance_stride=0 if distances is None else distances.shape[1],
            head_stride=isa.head_block_size(head_size),
            layer_offset=self._cache_offsets[layer],
            block_stride=self.cache_block_size,
            out=mixed,
            out_stride=mixed.shape[1],
            scratch=self._scratch,
            scratch_stride=self._scratch.shape[1],
        )
        if layer == self.spec.layers - 1:
            self._rows = self.step[1:]  # with the last keys stored, only the rows with outputs still matter
        self._instructions += [store, store._replace(rows=self._rows, stores=0, attends=1)]
        return mixed

    def _norm_fields(self, name: str | None, x: Source) -> tuple[Any, ...]:
        gain, shift = self.weights.get(f"{name}.weight"), self.weights.get(f"{name}.bias", self.zeros)
        return (*x, x.rows.shape[1], self.spec.width, gain, shift, self.spec.norm == "layer", self.spec.norm_eps)

    def norm(self, name: str | None, x: Source, out: Buffer) -> None:
        self._emit(isa.Norm, *self._norm_fields(name, x), out)

    def linear(
        self,
        name: str,
        x: Source,
        out: Buffer,
        norm: str | None = None,
        onto: Buffer | None = None,
        activation: int = IDENTITY,
    ) -> None:
        panels, entry = self.weights[f"{name}.weight"], self._packing.entries[f"{name}.weight"]
        assert entry.columns is not None and len(entry.columns) == x.rows.shape[1]
        assert len(entry.rows) <= out.shape[1] * (2 if activation == SWIGLU else 1)
        self._emit(
            isa.Linear,
            *self._norm_fields(norm, x),
            *(panels, entry.bits, len(panels), panels.strides[0], self.weights.get(f"{name}.bias")),
            *(activation, onto, out, out.shape[1], self._scratch, self._scratch.shape[1]),
        )

    def buffer(self, width: int) -> Buffer:
        return aligned_zeros((self._max_rows, round_up(width, isa.GROUP)))

    def _shared_buffer(self, purpose: str, width: int) -> Buffer:
        """One that every layer with this width uses in turn."""
        if (purpose, width) not in self._shared:
            self._shared[purpose, width] = self.buffer(width)
        return self._shared[purpose, width]

    def _emit(self, kind: Any, *fields: Any) -> None:
        self._instructions.append(kind(self._rows, *fields))


def _fused(instructions: Sequence[Any]) -> list[Any]:
    """Store and attend in one instruction, which saves the threads a synchronisation."""
    return [
        instruction._replace(attends=1) if isinstance(instruction, isa.Attention) else instruction
        for instruction in instructions
        if not isinstance(instruction, isa.Attention) or instruction.stores
    ]


def _assemble(instructions: Sequence[Any]) -> np.ndarray:
    code = aligned_zeros((len(instructions), isa.INSTRUCTION_BYTES), np.uint8)
    upcoming = next((each for each in instructions if isinstance(each, isa.Linear)), None)  # in the next step
    for row, instruction in zip(code[::-1], instructions[::-1], strict=True):
        ahead = (upcoming.weights, upcoming.panels, upcoming.panel_bytes) if upcoming else (None, 0, 0)
        encoded = encode(isa.Header(isa.KINDS.index(type(instruction)), *ahead)) + encode(instruction)
        row[: len(encoded)] = np.frombuffer(encoded, np.uint8)
        upcoming = instruction if isinstance(instruction, isa.Linear) else upcoming
    return code
