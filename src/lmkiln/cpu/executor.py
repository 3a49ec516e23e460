"""Runs a model on the CPU. Everything that a kernel will index is checked here first."""

import logging
import struct
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import IO

import numpy as np

from lmkiln.core.executor import MAX_LOGIT_ROWS, Chunk, Executor, check_chunk
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.cpu.cache import CpuKVCache
from lmkiln.cpu.calibration import readings
from lmkiln.cpu.gptq import fitted_panels
from lmkiln.cpu.instructions import BLOCK, END, POSITION, ROW_FIELDS, SEQUENCE_FIELDS, SHORT_TEXT, TOKEN, UNWANTED_AT
from lmkiln.cpu.packing import REALS, Packing
from lmkiln.cpu.program import Piece, Program
from lmkiln.cpu.team import get_team
from lmkiln.jit.abi import LANES, round_up
from lmkiln.jit.library import library
from lmkiln.jit.target import current_target
from lmkiln.system import storage
from lmkiln.system.progress import progress_bar

log = logging.getLogger(__name__)

_STEP_ROWS = 512  # enough for a prompt's products to be bound by arithmetic; the work buffers grow with it
_FINE_ROWS = 64  # for each thread: from here on, a step is worth sharing out in smaller parts
_CACHED_PARAMETERS = 25_000_000  # a smaller model stays in the CPU's cache, and is bound by arithmetic
# See `Executor.extra_token_cost`. Arm's is a guess: it has not been timed.
_EXTRA_TOKEN_COSTS = {"avx512": 0.15, "avxvnni": 0.2, "avx2": 0.35, "i8mm": 0.35, "neon": 0.35, "generic": float("inf")}
_SLOW_TO_PACK = 50_000_000  # parameters; from about here, the wait is long enough to need a message

Sample = Callable[[Executor], Sequence[Sequence[int]]]


class CpuExecutor:
    """`sample` has a model write texts, to which int4 weights are fitted. Without it, they are only rounded."""

    def __init__(
        self,
        spec: Spec,
        weights: Weights,
        precision: str,
        threads: int,
        sample: Sample | None = None,
    ) -> None:
        self.spec, self._threads = spec, threads
        self._library = library("lmkiln.cpu.kernels", REALS[precision])
        self._packing = Packing(spec, precision)
        self._sample = sample if self._packing.calibrated else None
        self.max_rows = _STEP_ROWS if spec.causal else max(_STEP_ROWS, spec.context)
        # An encoder's texts of up to so many tokens take a shorter way, which knows of no windows or gates.
        limits = (0 if each.gate_size else each.window or SHORT_TEXT for each in spec.attentions.values())
        self._short_text = min(SHORT_TEXT, *limits) if not spec.causal else 0
        waits_for_memory = spec.num_parameters(non_embedding=True) > _CACHED_PARAMETERS
        self.extra_token_cost = _EXTRA_TOKEN_COSTS[current_target().name] if waits_for_memory else float("inf")
        if weights.identity is None:
            with tempfile.TemporaryFile() as file:
                self._pack(file, weights)
                self._attach(file)
            return
        code = storage.source_code("cpu", "core", "formats", "jit", "engine/samples.py")
        name = storage.digest(weights.identity, spec, precision, current_target().name, bool(self._sample), code)
        path = storage.cache_path("weights", f"{name}.{precision}")
        if not storage.is_cached(path):
            if spec.num_parameters() > _SLOW_TO_PACK:
                log.info(f"Packing the weights as {precision}. This is done once.")
            with storage.caching(path) as unfinished, unfinished.open("w+b") as written:
                self._pack(written, weights)
        with path.open("rb") as packed:
            self._attach(packed)

    def _pack(self, file: IO[bytes], weights: Weights) -> None:
        self._packing.write(file, weights, leave_out=self._packing.calibrated if self._sample else ())
        if self._sample:
            self._fit(file, weights, self._sample)
        if self._packing.precision.startswith("int") and self.spec.norm == "layer" and self.spec.causal:
            self._center_head(file, weights)

    def _fit(self, file: IO[bytes], weights: Weights, sample: Sample) -> None:
        """Round each matrix in turn so that, after those before it, it comes closest to the int8 model."""
        reference = CpuExecutor(self.spec, Weights(weights.shapes, weights.read), "int8", self._threads)
        texts, names = sample(reference), self._packing.calibrated
        self._attach(file)
        with progress_bar("Rounding") as update:
            both = zip(names, readings(self, texts, names), readings(reference, texts, names), strict=True)
            for number, (name, own, wanted) in enumerate(both):
                update(number / len(names), name)
                self._packing.write_entry(file, name, weights[name], partial(fitted_panels, own=own, wanted=wanted))
        del self._weights, self._program  # Windows cannot rename a mapped file

    def _center_head(self, file: IO[bytes], weights: Mapping[str, np.ndarray]) -> None:
        """Take the usual final state out of the head's input, and put its exact logits into a bias.

        In GPT-2 a few channels of that state are huge and nearly constant, and would magnify the rounding
        of the head's weights. Any tokens reveal them.
        """
        count = min(self.spec.context, 128)
        tokens = (np.arange(2 * count) * 2_654_435_761 % min(self.spec.vocab_size, 5000)).reshape(2, -1)
        self._attach(file)
        center = self.run([Chunk(row.tolist(), None, count - 1) for row in tokens], hidden=True).mean(axis=0)
        del self._weights, self._program  # Windows cannot rename a mapped file
        self._packing.write_entry(file, "head.bias", weights[self.spec.head_name] @ center)
        self._packing.write_entry(file, "head.shift", weights.get("norm.bias", 0) - center)

    def _attach(self, file: IO[bytes]) -> None:
        self._weights = self._packing.map(file)
        self._program = program = Program(self._packing, self._weights, self.max_rows, self._threads)
        self._variants = {key: (code.ctypes.data, len(code)) for key, code in program.variants.items()}
        self._layout = program.cache_layout
        self._shared_cache = CpuKVCache(self._layout, 0, shared=True)

    def new_cache(self, capacity: int) -> CpuKVCache:
        return CpuKVCache(self._layout, capacity)

    def cache_bytes(self, capacity: int) -> int:
        return sum(count * size for count, size in self._layout.shapes(capacity))

    def release_memory(self) -> None:
        """Each cache has its own memory, which goes with it unless it is kept among the `SpareBlocks`."""

    def embeddings(self, tokens: Sequence[int]) -> np.ndarray:
        check_chunk(self.spec, Chunk(tokens, None, 0), whole=False)
        return self._weights["embed.weight"][list(tokens), : self.spec.width].astype(np.float32)

    def run(self, chunks: Sequence[Chunk], hidden: bool = False) -> np.ndarray:
        if not (hidden or self.spec.causal):
            raise ValueError("A model that is not causal has no logits.")
        program, (rows, outputs) = self._program, self._describe(chunks, hidden)
        short = not hidden and program.shortlist is not None and program.shortlist.suits(chunks, outputs)
        code, length = self._variants["hidden" if hidden else "shortlist" if short else "logits", rows == len(chunks)]
        ends = [(each.cache, each.cache.begin_run() + len(each.inputs), each.unsure) for each in chunks if each.cache]
        get_team(self._library, self._threads).run(code, length, rows >= _FINE_ROWS * self._threads)
        for cache, end, unsure in ends:
            cache.end_run(end, self._layout.earliest(end, unsure) if cache.forgets else 0)
        if hidden:
            return program.hidden[:outputs, : self.spec.width]
        return program.logits[:outputs, : self.spec.output_vocab_size]

    def pieces(self, matrices: Sequence[str]) -> Iterator[Piece]:
        return self._program.pieces(matrices)

    def run_piece(self, chunks: Sequence[Chunk], piece: Piece) -> None:
        """For whole sequences, with an output for each token."""
        self._describe(chunks, hidden=True)
        get_team(self._library, self._threads).run(piece.code.ctypes.data, len(piece.code), True)

    def _describe(self, chunks: Sequence[Chunk], hidden: bool) -> tuple[int, int]:
        """Write a step's tables. Return its number of rows, and of outputs."""
        program, causal, recurrent = self._program, self.spec.causal, bool(self._layout.state_size)
        wanted: list[int] = []  # the table's rows: those with outputs, then the rest
        rest: list[int] = []
        embedded, sequences, shared_slot = [], list[int](), 0
        for chunk in chunks:
            check_chunk(self.spec, chunk)
            inputs, cache, outputs, unsure, second, _ = chunk
            count = len(inputs)
            if cache is None and outputs == count <= self._short_text:
                start = address = first = 0
            elif cache is None:
                # A sequence gets the same sums wherever it lies, if they are cut at the same places.
                first = round_up(shared_slot, LANES)
                first = first if first % BLOCK + count <= BLOCK else round_up(first, BLOCK)
                start, address, shared_slot = 0, self._shared_address(chunks, first), first + count
            elif isinstance(cache, CpuKVCache) and cache.layout is self._layout:
                start, address, first = cache.length, cache.address, 0
            else:
                raise TypeError("The cache was made by another model.")
            if recurrent:
                places = (start, start + count, count - outputs, len(rest) // ROW_FIELDS, len(wanted) // ROW_FIELDS)
                if isinstance(cache, CpuKVCache):
                    sequences += [cache.state_address, *places, min(start, cache.earliest), start + count - unsure]
                else:
                    sequences += [0, *places, 0, count]
            if isinstance(inputs, np.ndarray):
                embedded.append((inputs, len(wanted) // ROW_FIELDS, len(rest) // ROW_FIELDS, count - outputs))
                inputs = [-1] * count
            elif second:
                inputs = [*inputs[:second], *(token + self.spec.vocab_size for token in inputs[second:])]
            if count == 1:
                fields = [inputs[0], start, address, first, first + start + 1]
            else:
                fields = [0, 0, address, first, first + start + count] * count
                fields[TOKEN::ROW_FIELDS], fields[POSITION::ROW_FIELDS] = inputs, range(start, start + count)
                if causal:
                    fields[END::ROW_FIELDS] = range(first + start + 1, first + start + count + 1)
            rest += fields[: (count - outputs) * ROW_FIELDS]
            wanted += fields[(count - outputs) * ROW_FIELDS :]
        outputs, rows = len(wanted) // ROW_FIELDS, (len(wanted) + len(rest)) // ROW_FIELDS
        if rows > self.max_rows or (outputs > MAX_LOGIT_ROWS and not hidden):
            raise ValueError(f"{rows} tokens with {outputs} outputs are too many for one run.")
        struct.pack_into(f"{2 + rows * ROW_FIELDS}q", program.step.data, 0, rows, outputs, *wanted, *rest)
        if recurrent:
            program.sequences[: 1 + len(sequences)] = [len(chunks), *sequences]
            program.sequences[1 + UNWANTED_AT : 1 + len(sequences) : SEQUENCE_FIELDS] += outputs
        for vectors, wanted_at, rest_at, unwanted in embedded:
            places = np.r_[outputs + rest_at + np.arange(unwanted), wanted_at + np.arange(len(vectors) - unwanted)]
            program.input[places] = np.pad(vectors, ((0, 0), (0, program.input.shape[1] - self.spec.width)))
        return rows, outputs

    def _shared_address(self, chunks: Sequence[Chunk], slot: int) -> int:
        """The cache that whole sequences share, grown at a run's first one to hold them all."""
        if slot == 0:
            needed = sum(2 * round_up(len(chunk.inputs), LANES) for chunk in chunks if chunk.cache is None)
            if needed > self._shared_cache.capacity:
                self._shared_cache = CpuKVCache(self._layout, needed + needed // 2, shared=True)
        return int(self._shared_cache.address)
