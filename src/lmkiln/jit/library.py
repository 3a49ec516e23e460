"""Compiled kernels: built in a child process, cached on disk, and called through ctypes.

Loading cached machine code takes milliseconds and little memory, where importing and starting
Numba takes most of a second. The cache's name covers every source file that went into it.
"""

import ctypes
import logging
import os
import subprocess
from collections.abc import Callable

import llvmlite
import llvmlite.binding as llvm

from lmkiln.jit.target import Target, current_target
from lmkiln.system import storage
from lmkiln.system.processes import ForkSafeLock, python_module

log = logging.getLogger(__name__)


_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class Library:
    """The entry points of one module of kernels. Constructing it starts a build if one is needed."""

    def __init__(self, module: str, real: str, target: Target) -> None:
        code = storage.source_code("jit", "/".join(module.split(".")[1:-1]))
        name = storage.digest(module, real, target, llvm.get_process_triple(), llvmlite.__version__, code)
        self._path = storage.cache_path("kernels", f"{name}.o")
        self._target = target
        self._engine: llvm.ExecutionEngine | None = None
        self._addresses: dict[str, int] = {}
        self._lock = ForkSafeLock()
        self._build: subprocess.Popen[bytes] | None = None
        if not storage.is_cached(self._path):
            _announce_build()
            self._build = python_module(
                "lmkiln.jit.build",
                module,
                real,
                str(self._path),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                environment=_build_environment(target),
                start_new_session=True,  # a Ctrl-C meant for us must not spoil the build
            )

    @property
    def ready(self) -> bool:
        """Whether asking for a kernel would return at once."""
        return self._build is None or self._build.poll() is not None

    def load(self) -> llvm.ExecutionEngine:
        """Wait for the build, if there is one."""
        with self._lock:
            self._engine = self._engine or self._load()
            return self._engine

    def address(self, name: str) -> int:
        if name not in self._addresses:
            self._addresses[name] = self.load().get_function_address(f"lmkiln_{name}")
        return self._addresses[name]

    def kernel(self, name: str) -> Callable[[int | bytes], int]:
        """A kernel, called with its encoded arguments or their address. It releases the GIL."""
        return _KERNEL(self.address(name))

    def _load(self) -> llvm.ExecutionEngine:
        if self._build is not None:
            _, messages = self._build.communicate()
            if self._build.returncode:
                raise OSError(f"Compiling the CPU kernels failed:\n{messages.decode(errors='replace')}")
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._target.machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(storage.read_cached(self._path)))
        engine.finalize_object()
        return engine


# Never emptied: machine code lives only as long as its Library.
_libraries: dict[tuple[str, str, Target], Library] = {}
_libraries_lock = ForkSafeLock()


def library(module: str, real: str = "f32") -> Library:
    """The kernels of `module` for this CPU, with `real` as the format of their `Real` pointers."""
    key = (module, real, current_target())
    with _libraries_lock:
        if key not in _libraries:
            _libraries[key] = Library(*key)
        return _libraries[key]


def _announce_build() -> None:
    if all(other.ready for other in _libraries.values()):
        log.info("Compiling kernels for this CPU. This takes a few seconds, once.")


def _build_environment(target: Target) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    if "neon" in target.features:  # Numba assembles each function too, and LLVM may not know an Arm chip's features
        inherited["NUMBA_CPU_FEATURES"] = ",".join(f"+{name}" for name in target.features)
    # Numba only translates: `build` optimises the whole library once, instead of at every level of calls.
    return inherited | {"LMKILN_CPU": target.name, "NUMBA_OPT": "0"}
