"""Fused forward and backward kernels for training on a CPU. They need no C++ compiler.

`ops` wraps them for autograd. The `*_kernels` modules run only in the process that compiles.
"""
