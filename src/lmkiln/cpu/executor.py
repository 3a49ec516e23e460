"""Runs a model on the CPU. Everything that a kernel will index is checked here first."""

import logging
import struct
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np

from lmkiln.core.executor import MAX_LOGIT_ROWS, Chunk, check_chunk
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.cpu.instructions import BLOCK, END, POSITION, ROW_FIELDS, SHORT_TEXT, TOKEN
from lmkiln.cpu.packing import REALS, Packing
from lmkiln.cpu.program import Program
from lmkiln.cpu.team import get_team
from lmkiln.jit.abi import LANES, aligned_zeros, round_up
from lmkiln.jit.library import library
from lmkiln.jit.target import current_target
from lmkiln.system import storage

log = logging.getLogger(__name__)

_STEP_ROWS = 512  # enough for a prompt's products to be bound by arithmetic; the work buffers grow with it
_FINE_ROWS = 64  # for each thread: from here on, a step is worth sharing out in smaller parts
_CACHED_PARAMETERS = 25_000_000  # a smaller model stays in the CPU's cache, and is bound by arithmetic
# See `Executor.extra_token_cost`; bench/lookup.py shows the effect. Arm's is a guess: it has not been timed.
_EXTRA_TOKEN_COSTS = {"avx512": 0.15, "avxvnni": 0.2, "avx2": 0.35, "neon": 0.35, "generic": float("inf")}
_SLOW_TO_PACK = 50_000_000  # parameters; from about here, the wait is long enough to need a message


class CpuKVCache:
    def __init__(self, capacity: int, block_bytes: int) -> None:
        self.length, self.capacity, self.block_bytes = 0, capacity, block_bytes
        self.blocks = aligned_zeros((-(-capacity // BLOCK), block_bytes), np.uint8)
        self.address = self.blocks.ctypes.data

    def trim(self, length: int) -> None:
        self.length = min(self.length, length)

    def copy_from(self, other: "CpuKVCache", length: int) -> None:
        count = -(-length // BLOCK)
        self.blocks[:count] = other.blocks[:count]
        self.length = length


class CpuExecutor:
    def __init__(self, spec: Spec, weights: Weights, precision: str, threads: int) -> None:
        self.spec, self._threads = spec, threads
        self._library = library("lmkiln.cpu.kernels", REALS[precision])
        self._packing = Packing(spec, precision)
        self.max_rows = _STEP_ROWS if spec.causal else max(_STEP_ROWS, spec.context)
        waits_for_memory = spec.num_parameters(non_embedding=True) > _CACHED_PARAMETERS
        self.extra_token_cost = _EXTRA_TOKEN_COSTS[current_target().name] if waits_for_memory else float("inf")
        if weights.identity is None:
            with tempfile.TemporaryFile() as file:
                self._pack(file, weights)
                self._attach(file)
            return
        code = storage.source_code("cpu", "core", "formats", "jit")
        name = storage.digest(weights.identity, spec, precision, current_target().weight_offset, code)
        path = storage.cache_path("weights", f"{name}.{precision}")
        if not storage.is_cached(path):
            if spec.num_parameters() > _SLOW_TO_PACK:
                log.info(f"Packing the weights as {precision}. This is done once.")
            with storage.caching(path) as partial, partial.open("w+b") as written:
                self._pack(written, weights)
        with path.open("rb") as packed:
            self._attach(packed)

    def _pack(self, file: IO[bytes], weights: Mapping[str, np.ndarray]) -> None:
        self._packing.write(file, weights)
        if self._packing.precision.startswith("int") and self.spec.norm == "layer" and self.spec.causal:
            self._center_head(file, weights)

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
        self._block_bytes = program.cache_block_size * np.dtype(self._packing.real).itemsize
        self.cache_bytes_per_token = self._block_bytes // BLOCK
        self._shared_cache = self.new_cache(0)

    def new_cache(self, capacity: int) -> CpuKVCache:
        return CpuKVCache(capacity, self._block_bytes)

    def release_memory(self) -> None:
        """Each cache has its own memory, which goes with it."""

    def embeddings(self, tokens: Sequence[int]) -> np.ndarray:
        check_chunk(self.spec, Chunk(tokens, None, 0), whole=False)
        return self._weights["embed.weight"][list(tokens), : self.spec.width].astype(np.float32)

    def run(self, chunks: Sequence[Chunk], hidden: bool = False) -> np.ndarray:
        if not (hidden or self.spec.causal):
            raise ValueError("A model that is not causal has no logits.")
        program, causal = self._program, self.spec.causal
        wanted: list[int] = []  # the table's rows: those with outputs, then the rest
        rest: list[int] = []
        embedded, shared_slot = [], 0
        for chunk in chunks:
            check_chunk(self.spec, chunk)
            inputs, cache, outputs = chunk
            count = len(inputs)
            if not causal and cache is None and outputs == count <= SHORT_TEXT:
                start = address = first = 0
            elif cache is None:
                # A sequence gets the same sums wherever it lies, if they are cut at the same places.
                first = round_up(shared_slot, LANES)
                first = first if first % BLOCK + count <= BLOCK else round_up(first, BLOCK)
                start, address, shared_slot = 0, self._shared_address(chunks, first), first + count
            elif isinstance(cache, CpuKVCache) and cache.block_bytes == self._block_bytes:
                start, address, first = cache.length, cache.address, 0
            else:
                raise TypeError("The cache was made by another model.")
            if isinstance(inputs, np.ndarray):
                embedded.append((inputs, len(wanted) // ROW_FIELDS, len(rest) // ROW_FIELDS, count - outputs))
                inputs = [-1] * count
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
        for vectors, wanted_at, rest_at, unwanted in embedded:
            places = np.r_[outputs + rest_at + np.arange(unwanted), wanted_at + np.arange(len(vectors) - unwanted)]
            program.input[places] = np.pad(vectors, ((0, 0), (0, program.input.shape[1] - self.spec.width)))

        code, length = self._variants[hidden, rows == len(chunks)]
        get_team(self._library, self._threads).run(code, length, rows >= _FINE_ROWS * self._threads)
        for chunk in chunks:
            if chunk.cache is not None:
                chunk.cache.length += len(chunk.inputs)
        if hidden:
            return program.hidden[:outputs, : self.spec.width]
        return program.logits[:outputs, : self.spec.output_vocab_size]

    def _shared_address(self, chunks: Sequence[Chunk], slot: int) -> int:
        """The cache that whole sequences share, grown at a run's first one to hold them all."""
        if slot == 0:
            needed = sum(2 * round_up(len(chunk.inputs), LANES) for chunk in chunks if chunk.cache is None)
            if needed > self._shared_cache.capacity:
                self._shared_cache = self.new_cache(needed + needed // 2)
        return int(self._shared_cache.address)
