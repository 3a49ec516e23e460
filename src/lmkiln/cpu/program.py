"""The CPU executor's layer loop: it runs once, and writes down the instructions for every later step."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmkiln.core.blocks import AttentionSpec, ConvSpec, DeltaNetSpec, MlpSpec, SublayerSpec
from lmkiln.core.executor import MAX_LOGIT_ROWS
from lmkiln.cpu import instructions as isa
from lmkiln.cpu.cache import CacheLayout, matrix_size, recent_rows
from lmkiln.cpu.instructions import Buffer, Source
from lmkiln.cpu.packing import Packing
from lmkiln.cpu.places import head_places, mixed_places, turned_places, unit_places
from lmkiln.cpu.residuals import RESIDUALS
from lmkiln.cpu.shortlist import MOST_ROWS, Shortlist
from lmkiln.jit.abi import ACTIVATIONS, GATED, IDENTITY, LANES, aligned_zeros, encode, round_up

_RECURRENT_WEIGHTS = ("taps.weight", "taps.bias", "log_decay", "rate_bias", "norm.weight")


class Piece(NamedTuple):
    """The instructions from one matrix up to a later one."""

    code: np.ndarray
    kept: list[Buffer]  # that hold, at its end, all that later pieces need
    inputs: Buffer  # of the later matrix, after any norm
    onto: Buffer | None


class Program:
    """Instructions, and the memory that they work in. Memory that a step does not reach costs nothing."""

    def __init__(self, packing: Packing, weights: Mapping[str, np.ndarray], max_rows: int, threads: int) -> None:
        self.spec = spec = packing.spec
        self._packing, self.weights, self._max_rows = packing, weights, max_rows
        self.cache_layout = CacheLayout(spec, np.dtype(packing.real).itemsize, max_rows)
        # The number of rows; the number with outputs, which come first; then the table of rows.
        self.step = aligned_zeros(2 + max_rows * isa.ROW_FIELDS, np.int64)
        self._rows = self.step[0:]
        self.sequences = aligned_zeros(1 + max_rows * isa.SEQUENCE_FIELDS, np.int64)
        self._instructions: list[Any] = []  # these two also keep alive every array that they point to
        self._matrices: dict[str, int] = {}  # the place of each one's instruction
        self._mixes: list[isa.Mix] = []
        self._shared: dict[tuple[str, int], Buffer] = {}

        self.input, self.hidden = self.buffer(spec.width), self.buffer(spec.width)
        self.logits = aligned_zeros((MAX_LOGIT_ROWS, len(weights["head.bias"])))
        self.zeros = aligned_zeros(self.input.shape[1])
        self._scratch = aligned_zeros((threads, round_up(self._scratch_size(), 1024)))

        tables = (weights["embed.weight"], spec.embedding_scale, weights.get("positions.weight"))
        pairs = (spec.vocab_size, weights.get("second_text", self.zeros))
        self._emit(isa.Embed, self.step[2:], *tables, *pairs, self.input, self.input.shape[1])
        x = RESIDUALS[spec.residual](self, self.input)
        body = self._instructions[:]
        self.norm("norm", x, self.hidden)
        self.linear("head", x, self.logits, norm="norm")
        *_, to_hidden, to_logits = self._instructions
        to_logits = to_logits._replace(shift=weights["head.shift"])
        endings = {"hidden": [to_hidden], "logits": [to_logits]}
        self.shortlist: Shortlist | None = None
        if "draft.weight" in weights:
            self.shortlist = Shortlist(spec.output_vocab_size)
            endings["shortlist"] = self._drafted(to_logits, self.shortlist)
            self._instructions += endings["shortlist"]
        # By what is wanted, and whether every row has a cache to itself.
        self.variants = {
            (name, apart): _assemble([*(_fused(body) if apart else body), *ending])
            for name, ending in endings.items()
            for apart in (False, True)
        }

    def _drafted(self, head: isa.Linear, shortlist: Shortlist) -> list[Any]:
        panels, errors, scales = (self.weights[f"draft.{name}"] for name in ("weight", "errors", "scales"))
        draft = head._replace(weights=panels, bits=4, panel_bytes=panels.strides[0], gain=head.gain * scales)
        peaks, drafts = (aligned_zeros((MOST_ROWS, each.shape[1])) for each in (errors, self.logits))
        draft = draft._replace(shift=head.shift * scales, peaks=peaks, drafts=drafts)
        encoded, tokens = np.frombuffer(encode(draft), np.uint8), self.spec.output_vocab_size
        tables = (self.weights["head.rows"], tokens, shortlist.words, errors, errors.shape[1])
        return [draft, isa.Rescore(self._rows, encoded, np.frombuffer(encode(head), np.uint8), *tables)]

    def pieces(self, matrices: Sequence[str]) -> Iterator[Piece]:
        """The layers, cut before each of these matrices."""
        start, streams = 0, list[Buffer]()
        passing = {id(buffer) for buffer in self._shared.values()}  # nothing stays in those from one matrix to the next
        for end in map(self._matrices.__getitem__, matrices):
            linear, own, start = self._instructions[end], self._instructions[start:end], end
            streams += [each.out for each in own if id(each.out) not in passing]
            inputs = linear.source
            if linear.gain is not None or linear.mix is not None:
                inputs = self.hidden
                own.append(isa.Norm._make((*linear[: isa.Linear._fields.index("weights")], None, inputs)))
            kept = {id(buffer): buffer for buffer in (*streams, linear.source, inputs)}
            yield Piece(_assemble(own), list(kept.values()), inputs, linear.onto)

    def _scratch_size(self) -> int:
        """The floats that a thread needs for the most demanding instruction."""
        entries = self._packing.entries.values()
        widest = max(len(entry.columns) for entry in entries if entry.bits is not None and entry.columns is not None)
        needs = [
            (self._max_rows + 8) * (widest + LANES + isa.PANEL),
            20 * widest + self.spec.output_vocab_size // 8 + 1024,  # Rescore: a panel twice, two floats for each panel
        ]
        for part in {block.mixer for block in self.spec.blocks if isinstance(block.mixer, DeltaNetSpec)}:
            needs.append(part.heads * matrix_size(part) + isa.STRIP_TOKENS * (unit_places(part).shape[1] + LANES))
        for attention in set(self.spec.attentions.values()):
            size, queries = len(head_places(attention)), max(isa.QUERY_TILE, attention.heads)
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
        layer, name, norm, part, output_norm = sublayer
        if isinstance(part, MlpSpec):
            inner, last = self._shared_buffer("inner", part.width), f"{name}.down"
            self.linear(f"{name}.up", x, inner, None if normed else norm, activation=ACTIVATIONS[part.activation])
        else:
            first, last = f"{name}.{'qkv' if isinstance(part, AttentionSpec) else 'input'}", f"{name}.out"
            joint = self._shared_buffer("joint", len(self._packing.entries[f"{first}.weight"].rows))
            self.linear(first, x, joint, None if normed else norm)
            if isinstance(part, AttentionSpec):
                inner = self._attend(layer, name, part, joint)
            else:
                inner = self._recur(layer, name, part, joint)
        if output_norm is None:
            self.linear(last, Source(inner), out, onto=onto)
        else:
            self.linear(last, Source(inner), unnormed := self._shared_buffer("unnormed", self.spec.width))
            self.norm(output_norm, Source(unnormed), out, onto)

    def _attend(self, layer: int, name: str, attention: AttentionSpec, qkv: Buffer) -> Buffer:
        head_size, layout = len(head_places(attention)), self.cache_layout
        ringed = bool(attention.window) and self.spec.causal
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
            scale=attention.scale,
            window=attention.window,
            ringed=ringed,
            gate_size=head_size if attention.gate_size > 1 else attention.gate_size,
            q_gain=self.weights.get(f"{name}.q_norm.weight"),
            k_gain=self.weights.get(f"{name}.k_norm.weight"),
            eps=attention.norm_eps,
            rotary=self.weights[self._packing.rotary_names[attention.rotary]] if attention.rotary else None,
            turned=len(turned_places(attention.turned)),
            distances=None if distances is None else distances[0, distances.shape[1] // 2 :],
            distance_stride=0 if distances is None else distances.shape[1],
            head_stride=isa.head_block_size(head_size),
            layer_offset=layout.offsets[layer],
            block_stride=layout.ring_block_size if ringed else layout.block_size,
            out=mixed,
            out_stride=mixed.shape[1],
            scratch=self._scratch,
            scratch_stride=self._scratch.shape[1],
        )
        self._past_mixing(layer)
        self._instructions += [store, store._replace(rows=self._rows, stores=0, attends=1)]
        return mixed

    def _recur(self, layer: int, name: str, part: ConvSpec | DeltaNetSpec, source: Buffer) -> Buffer:
        mixed, (units, unit_width) = self._shared_buffer("recurred", len(mixed_places(part))), unit_places(part).shape
        sizes: tuple[int, ...] = (0,) * 5
        if isinstance(part, DeltaNetSpec):
            padded = round_up(part.key_size, LANES), round_up(part.value_size, isa.STRIP)
            sizes = (part.heads // part.key_heads, *padded, part.key_size, part.value_size)
        weights = {key: self.weights.get(f"{name}.{key}") for key in _RECURRENT_WEIGHTS}
        self._emit(
            isa.Recurrent,
            *(self.sequences, source, source.shape[1], units, unit_width),
            *(part.taps, weights["taps.weight"], weights["taps.bias"], aligned_zeros(unit_width)),
            *(recent_rows(part), self.cache_layout.offsets[layer], *sizes),
            *(weights["log_decay"], weights["rate_bias"], weights["norm.weight"], self.spec.norm_eps),
            *(mixed, mixed.shape[1], self._scratch, self._scratch.shape[1]),
        )
        self._past_mixing(layer)
        return mixed

    def _past_mixing(self, layer: int) -> None:
        """Once the last layer has stored what it keeps of each token, only the rows with outputs still matter."""
        if layer == self.spec.layers - 1:
            self._rows = self.step[1:]

    def _norm_fields(self, name: str | None, x: Source) -> tuple[Any, ...]:
        gain, shift = self.weights.get(f"{name}.weight"), self.weights.get(f"{name}.bias", self.zeros)
        return (*x, x.rows.shape[1], self.spec.width, gain, shift, self.spec.norm == "layer", self.spec.norm_eps)

    def norm(self, name: str | None, x: Source, out: Buffer, onto: Buffer | None = None) -> None:
        self._emit(isa.Norm, *self._norm_fields(name, x), onto, out)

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
        assert len(entry.rows) <= out.shape[1] * (2 if activation >= GATED else 1)
        self._matrices[f"{name}.weight"] = len(self._instructions)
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
