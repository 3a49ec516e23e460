"""The CPU executor's layer loop: it runs once, and writes down the instructions for every later step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmkiln.cpu import instructions as isa
from lmkiln.cpu.packing import Packing, head_places
from lmkiln.executor import MAX_LOGIT_ROWS
from lmkiln.jit.abi import ACTIVATIONS, IDENTITY, LANES, SWIGLU, aligned_zeros, encode, round_up

Buffer = np.ndarray  # (rows, padded width) float32


class Source(NamedTuple):
    rows: Buffer
    mix: np.ndarray | None = None  # an encoded Mix, with `rows` as its base


class Program:
    """Instructions, and the memory that they work in. Memory that a step does not reach costs nothing."""

    def __init__(self, packing: Packing, weights: Mapping[str, np.ndarray], max_rows: int, threads: int) -> None:
        self.spec = spec = packing.spec
        self._packing, self._weights, self._max_rows = packing, weights, max_rows
        self.head_size = len(head_places(spec))
        self.layer_stride = spec.kv_heads * isa.head_block_size(self.head_size)
        # The number of rows; the number with outputs, which come first; then the table of rows.
        self.step = aligned_zeros(2 + max_rows * isa.ROW_FIELDS, np.int64)
        self._rows = self.step[0:]
        self._instructions: list[Any] = []  # these two also keep alive every array that they point to
        self._mixes: list[isa.Mix] = []

        self._qkv = self._buffer((spec.heads + 2 * spec.kv_heads) * self.head_size)
        self._mixed = self._buffer(spec.heads * self.head_size)
        self._inner = self._buffer(spec.mlp_width)
        self.input, self.hidden = self._buffer(spec.width), self._buffer(spec.width)
        self.logits = aligned_zeros((MAX_LOGIT_ROWS, len(weights["head.bias"])))
        self._zeros = aligned_zeros(self.input.shape[1])
        widest = max(buffer.shape[1] for buffer in (self._mixed, self._inner, self.input))
        queries = max(isa.QUERY_TILE, spec.heads) + 2  # and two rows of scales
        room = max((max_rows + 8) * (widest + LANES), queries * (2 * self.head_size + spec.context + 3 * LANES))
        room = max(room, (isa.SHORT_TEXT + 2 * LANES) * (self.head_size + LANES))
        self._scratch = aligned_zeros((threads, round_up(room, 1024)))

        positions = weights.get("positions.weight")
        self._emit(isa.Embed, self.step[2:], weights["embed.weight"], positions, self.input, self.input.shape[1])
        joins = {"standard": self._standard, "post_norm": self._standard, "gated": self._gated}
        x = joins.get(spec.residual, self._over_depth)(self.input)
        body = self._instructions[:]
        self._norm("norm", x, self.hidden)
        self._linear("head", x, self.logits, norm="norm")
        *_, to_hidden, to_logits = self._instructions
        to_logits = to_logits._replace(shift=weights["head.shift"])
        # By whether final states are wanted, and whether every row has a cache to itself.
        self.variants = {
            (hidden, apart): _assemble([*(_fused(body) if apart else body), to_hidden if hidden else to_logits])
            for hidden in (False, True)
            for apart in (False, True)
        }

    def _standard(self, x: Buffer) -> Source:
        post_norm = self.spec.residual == "post_norm"
        for index in range(2 * self.spec.layers):
            if post_norm:
                self._norm(self._norm_name(index), Source(x), x)
            self._sublayer(index, Source(x), onto=x, out=x, normed=post_norm)
        return Source(x)

    def _gated(self, x: Buffer) -> Source:
        spec = self.spec
        query, probe, moved, halfway = map(self._buffer, (spec.mixer_width, *[spec.width] * 3))
        outputs = [self._buffer(spec.width) for _ in range(min(spec.block_size, spec.layers))]
        for index in range(2 * spec.layers):
            onto, count, mixer = x, spec.earlier_layers(index), f"residual.mixers.{index}"
            if count > 1:
                self._linear(f"{mixer}.query", Source(x), query)
                self._linear(f"{mixer}.key", Source(query), probe)
            if count:
                gate = float(1 + np.tanh(self._weights[f"{mixer}.gate"][0] / 2)) / 2
                scoring = (probe, probe.shape[1], spec.mixer_width**-0.5, 0.0)
                self._norm(None, self._mix(x, outputs[:count], scoring, (1 - gate, 0, gate)), moved)
                onto = moved
            out = outputs[count] if index % 2 else halfway
            self._sublayer(index, Source(x), onto, out)
            x = out
        return Source(x)

    def _over_depth(self, embedded: Buffer) -> Source:
        """Each sublayer mixes its own input, which costs the threads no meeting."""
        spec, delta = self.spec, self.spec.residual == "delta"
        sources = [] if delta else [embedded]

        def mixed(index: int) -> Source:
            mixer, probe = f"residual.mixers.{index}", self._zeros
            if spec.depth_sources(index) > 1:
                probe = self._weights[f"{mixer}.probe"] * self._weights[f"{mixer}.weight"]
            # Delta's running sum is the embedding plus all of its sources.
            scales = (delta, delta, spec.depth_sources(index) > 0)
            return self._mix(embedded, sources, (probe, 0, 1.0, spec.norm_eps), scales) if index else Source(embedded)

        for index in range(2 * spec.layers):
            x, starts_block = mixed(index), index % spec.block_sublayers == 0
            sources += [self._buffer(spec.width)] if starts_block else []
            self._sublayer(index, x, None if starts_block else sources[-1], sources[-1])
        return mixed(2 * spec.layers)

    def _mix(
        self, base: Buffer, sources: Sequence[Buffer], scoring: tuple[Any, ...], scales: tuple[float, ...]
    ) -> Source:
        mix = isa.Mix(np.array([source.ctypes.data for source in sources], np.int64), len(sources), *scoring, *scales)
        self._mixes.append(mix)
        return Source(base, np.frombuffer(encode(mix), np.uint8))

    def _sublayer(self, index: int, x: Source, onto: Buffer | None, out: Buffer, normed: bool = False) -> None:
        spec, layer = self.spec, f"layers.{index // 2}"
        norm = None if normed else self._norm_name(index)
        if index % 2:
            self._linear(f"{layer}.mlp.up", x, self._inner, norm, activation=ACTIVATIONS[spec.mlp])
            self._linear(f"{layer}.mlp.down", Source(self._inner), out, onto=onto)
            return
        self._linear(f"{layer}.attention.qkv", x, self._qkv, norm)
        store = isa.Attention(
            self._rows,
            stores=1,
            attends=0,
            table=self.step[2:],
            qkv=self._qkv,
            qkv_stride=self._qkv.shape[1],
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=self.head_size,
            true_head_size=spec.head_size,
            q_gain=self._weights.get(f"{layer}.attention.q_norm.weight"),
            k_gain=self._weights.get(f"{layer}.attention.k_norm.weight"),
            eps=spec.norm_eps,
            rotary=self._weights.get("rotary"),
            head_stride=isa.head_block_size(self.head_size),
            layer_offset=index // 2 * self.layer_stride,
            block_stride=spec.layers * self.layer_stride,
            out=self._mixed,
            out_stride=self._mixed.shape[1],
            scratch=self._scratch,
            scratch_stride=self._scratch.shape[1],
        )
        if index // 2 == spec.layers - 1:
            self._rows = self.step[1:]  # with the last keys stored, only the rows with outputs still matter
        self._instructions += [store, store._replace(rows=self._rows, stores=0, attends=1)]
        self._linear(f"{layer}.attention.out", Source(self._mixed), out, onto=onto)

    @staticmethod
    def _norm_name(index: int) -> str:
        return f"layers.{index // 2}.{'mlp' if index % 2 else 'attention'}_norm"

    def _norm_fields(self, name: str | None, x: Source) -> tuple[Any, ...]:
        gain, shift = self._weights.get(f"{name}.weight"), self._weights.get(f"{name}.bias", self._zeros)
        return (*x, x.rows.shape[1], self.spec.width, gain, shift, self.spec.norm == "layer", self.spec.norm_eps)

    def _norm(self, name: str | None, x: Source, out: Buffer) -> None:
        self._emit(isa.Norm, *self._norm_fields(name, x), out)

    def _linear(
        self,
        name: str,
        x: Source,
        out: Buffer,
        norm: str | None = None,
        onto: Buffer | None = None,
        activation: int = IDENTITY,
    ) -> None:
        panels, entry = self._weights[f"{name}.weight"], self._packing.entries[f"{name}.weight"]
        assert entry.columns is not None and len(entry.columns) == x.rows.shape[1]
        assert len(entry.rows) <= out.shape[1] * (2 if activation == SWIGLU else 1)
        self._emit(
            isa.Linear,
            *self._norm_fields(norm, x),
            *(panels, entry.bits, len(panels), panels.strides[0], self._weights.get(f"{name}.bias")),
            *(activation, onto, out, out.shape[1], self._scratch, self._scratch.shape[1]),
        )

    def _buffer(self, width: int) -> Buffer:
        return aligned_zeros((self._max_rows, round_up(width, isa.GROUP)))

    def _emit(self, kind: Any, *fields: Any) -> None:
        self._instructions.append(kind(self._rows, *fields))


def _fused(instructions: Sequence[Any]) -> list[Any]:
    """Store and attend in one instruction, which saves the threads a meeting."""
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
