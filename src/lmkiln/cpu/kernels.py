"""The loop in which a team of threads runs a program.

Instructions are numbered on from step to step. Each has SLOTS slots in every thread's lane, and is over
when all are done, so DONE alone says which one is current. A thread claims slots in its own lane first,
then in those of threads that are late. No thread is ever waited for unless it holds a claim: one that is
parked, or has lost its core, only slows the others by its share.
"""

from collections.abc import Callable

from lmkiln.cpu import instructions
from lmkiln.cpu.attention_kernels import attention
from lmkiln.cpu.instructions import (
    BASE,
    CLAIM_SIZE,
    DONE,
    HEADER_BYTES,
    INSTRUCTION_BYTES,
    LANE_WORDS,
    LANES_AT,
    LENGTH,
    LIMIT,
    PROGRAM,
    SLOTS,
    STOP,
    THREADS,
    YIELD,
)
from lmkiln.cpu.linear_kernels import linear
from lmkiln.cpu.recurrent_kernels import recurrent
from lmkiln.cpu.row_kernels import embed, norm
from lmkiln.cpu.shortlist_kernels import rescore
from lmkiln.jit.atomics import atomic_add, atomic_load, atomic_replace, call_address, pause
from lmkiln.jit.emit import TARGET
from lmkiln.jit.vector import decoder, kernel, prefetch, view

# In spins of about 25 ns. They trade a decoding step's latency against sharing the cores: see bench/inference.py.
_STEAL_AFTER = 128  # 3 µs: by then, a thread that has not taken its share is probably not running
_YIELD_EVERY = 1024  # lets another process on this core go on
_PARK_AFTER = 32_768  # 0.8 ms, which outlasts Python's work between two steps
_PREFETCH_BYTES = 1 << 16  # of the next weights, while waiting; well within a core's L2 cache
_PREFETCH_BURST = 1024  # between two looks at whether the wait is over

_as_header = decoder(instructions.Header)


def entry_points(real: str) -> dict[str, Callable[[int], int]]:
    as_embed, as_norm, as_linear, as_attention, as_recurrent, as_rescore = (
        decoder(kind, real) for kind in instructions.KINDS
    )
    cached = "i32" if real == "f16" and TARGET.name.startswith("avx") else real

    @kernel
    def execute(address: int, part: int, parts: int, thread: int) -> None:
        kind, fields = _as_header(address).kind, address + HEADER_BYTES
        if kind == 0:
            embed(as_embed(fields), part, parts)
        elif kind == 1:
            norm(as_norm(fields), part, parts)
        elif kind == 2:
            linear(as_linear(fields), part, parts, thread, view(0, real))
        elif kind == 3:
            attention(as_attention(fields), part, parts, thread, view(0, cached))
        elif kind == 4:
            recurrent(as_recurrent(fields), part, parts, thread)
        else:
            rescore(as_rescore(fields), part, parts, thread)

    def work(member: int) -> int:
        """Thread 0 starts a step and returns at its end. The others return when they have long been idle."""
        control, thread = view(view(member, "i64")[0], "i64"), view(member, "i64")[1]
        threads = control[THREADS]
        if thread == 0:
            control[BASE] = control[LIMIT]
            atomic_add(control + LIMIT, control[LENGTH])
        spins, stealing, ahead, fetched = 0, False, view(0, "i8"), _PREFETCH_BYTES
        while True:
            serial = atomic_load(control + DONE) // (SLOTS * threads)
            claimed = False
            if serial < atomic_load(control + LIMIT):
                for turn in range(threads if stealing or spins % _STEAL_AFTER == _STEAL_AFTER - 1 else 1):
                    lane = (thread + turn) % threads
                    counter = control + (LANES_AT + lane * LANE_WORDS)
                    # A claim succeeds only while its step runs, so what is read for it is never stale.
                    slot, size = atomic_load(counter) - serial * SLOTS, control[CLAIM_SIZE]
                    if slot < SLOTS and atomic_replace(counter, serial * SLOTS + slot, serial * SLOTS + slot + size):
                        address = control[PROGRAM] + (serial - control[BASE]) * INSTRUCTION_BYTES
                        execute(address, (lane * SLOTS + slot) // size, threads * SLOTS // size, thread)
                        header = _as_header(address)
                        ahead = header.weights + header.panels * thread // threads * header.panel_bytes
                        fetched = 0
                        atomic_add(control + DONE, size)
                        claimed, stealing = True, stealing or turn > 0
                        break
                stealing = stealing and claimed
            elif thread == 0 or spins > _PARK_AFTER or control[STOP]:
                return 0
            spins = 0 if claimed else spins + 1
            if fetched < _PREFETCH_BYTES and (fetched == 0 or not claimed):
                for line in range(fetched, fetched + _PREFETCH_BURST, 64):
                    prefetch(ahead, line)
                fetched += _PREFETCH_BURST
            elif not claimed:
                pause()
                if spins % _YIELD_EVERY == 0:
                    call_address(control[YIELD])

    return {"work": work}
