"""Kernels written in Python, compiled once by Numba, and loaded later without it.

`abi`, `target` and `library` run in the user's process. The other modules import Numba, and run
only in the child process that compiles.
"""
