"""Compile a module of kernels to one object file: `python -m lmkiln.jit.build MODULE REAL FILE`."""

import importlib
import sys
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba

from lmkiln.jit.target import current_target
from lmkiln.system import storage


def compile_module(name: str, real: str) -> Any:
    """The optimised LLVM module for the functions that `entry_points(real)` of that module gives."""
    entries = importlib.import_module(name).entry_points(real)
    module = None
    for entry, function in entries.items():
        compiled = numba.cfunc("int64(int64)", error_model="numpy")(function)
        part = llvm.parse_assembly(compiled.inspect_llvm())
        part.get_function(compiled.native_name).name = f"lmkiln_{entry}"
        _hide_all_but_entries(part)
        if module is None:
            module = part
        else:
            module.link_in(part)
    assert module is not None
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False  # done by hand
    builder = llvm.create_pass_builder(current_target().machine(), options)
    for _ in range(2):  # the second round sees that nothing can raise, and drops Numba's error paths
        builder.getModulePassManager().run(module, builder)
    # A symbol that only Numba provides would abort the process that loads this code.
    needed = {function.name for function in module.functions if function.is_declaration}
    foreign = {symbol for symbol in needed if not symbol.startswith("llvm.")}
    if foreign:
        raise RuntimeError(f"Kernels must not raise or allocate, but {name} calls {sorted(foreign)}")
    return module


def _hide_all_but_entries(module: Any) -> None:
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and not value.name.startswith(("lmkiln_", "llvm.")):
            value.linkage = "internal"


def main(name: str, real: str, path: str) -> None:
    code = current_target().machine().emit_object(compile_module(name, real))
    try:
        storage.write_cached(Path(path), code)
    except storage.WriteFailed as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
