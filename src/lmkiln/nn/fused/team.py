"""Runs a kernel on all of torch's threads."""

import ctypes
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from lmkiln.jit.abi import encode
from lmkiln.jit.library import Library


@cache
def openmp_entry() -> Callable[[int, int, int, int], None] | None:
    """The call that starts torch's own OpenMP team, if its runtime has it (Windows' does not).

    Between matrix products those threads spin, so threads of our own would compete with them.
    """
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start is not None:
        start.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        start.restype = None
    return start


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="lmkiln-train")


def run(library: Library, arguments: tuple[Any, ...], tasks: int) -> None:
    job = ctypes.create_string_buffer(struct.pack("3q", 0, 0, tasks) + encode(arguments))
    name, threads = type(arguments).__name__, torch.get_num_threads()
    if start := openmp_entry():
        start(library.address(name), ctypes.addressof(job), threads, 0)
        return
    member = library.kernel(name)
    helpers = [_pool(threads).submit(member, ctypes.addressof(job)) for _ in range(min(threads, tasks) - 1)]
    try:
        member(ctypes.addressof(job))
    finally:  # the tensors must outlive every thread's work
        for helper in helpers:
            helper.result()
