"""The instruction set that kernels are specialised for."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from lmkiln.errors import UserError, unknown

# Best first, each with the CPU features that it needs.
_NEEDS = {
    "avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"),
    "avxvnni": ("avx2", "fma", "f16c", "avxvnni"),
    "avx2": ("avx2", "fma", "f16c"),
    "i8mm": ("neon", "dotprod", "i8mm"),
    "neon": ("neon", "dotprod"),
    "generic": (),
}


class Target(NamedTuple):
    name: str
    cpu: str
    features: tuple[str, ...]

    @property
    def accumulators(self) -> int:
        """How many vectors of sums a tile can hold in registers."""
        return 24 if self.name == "avx512" else 6

    @property
    def weight_offset(self) -> int:
        """x86 multiplies unsigned by signed bytes, so weights are stored with 128 added."""
        return 128 if self.name.startswith("avx") else 0

    @property
    def short_sums(self) -> bool:
        """Whether products of bytes are summed in int16."""
        return self.name == "avx2"

    @property
    def gains_by_int16(self) -> bool:
        """Whether training's products are faster in int16 than in torch's float32."""
        return self.name in ("avx2", "avxvnni")

    def machine(self) -> Any:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = ",".join(f"+{name}" for name in self.features)
        return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=self.cpu, features=features, opt=3, codemodel="jitdefault", jit=True
        )


@cache
def _host_features() -> frozenset[str]:
    features: set[str] = set()
    with suppress(RuntimeError):  # on some systems LLVM cannot tell
        features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    # LLVM does not list Arm's products of bytes. Every Apple chip has the dot product, and Linux names it "asimddp".
    with suppress(OSError):
        triple = llvm.get_process_triple()
        if triple.startswith(("arm64", "aarch64")):
            flags = ["asimddp"] if "apple" in triple else Path("/proc/cpuinfo").read_text().split()
            features |= {"neon", "dotprod"} if "asimddp" in flags else set()
            features |= {"i8mm"}.intersection(flags)
    return frozenset(features)


def available_targets() -> list[str]:
    return [name for name, needs in _NEEDS.items() if _host_features().issuperset(needs)]


def current_target() -> Target:
    """The best target for this CPU, or the one that LMKILN_CPU names."""
    available = available_targets()
    name = os.environ.get("LMKILN_CPU") or available[0]
    if name not in _NEEDS:
        raise unknown("LMKILN_CPU", name, _NEEDS)
    if name not in available:
        raise UserError(f"This CPU cannot run LMKILN_CPU={name}. Choose from: {', '.join(available)}.")
    wanted = ("prfchw", "avx512bf16") if name == "avx512" else ("prfchw",)
    extras = tuple(feature for feature in wanted if feature in _host_features())
    # Features, not a CPU model: a virtual machine may hide some of its model's instructions.
    return Target(name, "generic", _NEEDS[name] + extras)
