"""The CPU executor. It imports neither torch nor, once its kernels are cached, Numba.

`program` turns a spec into a list of `instructions` over weights that `packing` laid out. A `team` of
threads runs the list inside compiled code. The `*kernels` modules run only in the process that compiles.
"""
