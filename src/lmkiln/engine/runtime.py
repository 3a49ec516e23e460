"""Where and how precisely a model runs. The choice is made before torch is imported."""

from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from lmkiln.core.checkpoint import Checkpoint
from lmkiln.core.executor import PRECISIONS, Executor
from lmkiln.core.spec import Spec
from lmkiln.engine.samples import own_samples
from lmkiln.errors import UserError, unknown
from lmkiln.system.hardware import check_device, has_nvidia_driver, resolve_threads

if TYPE_CHECKING:
    from lmkiln.nn import Transformer

BACKENDS = ("numba", "torch")
_WORTH_A_GPU = 400_000_000  # parameters; a CPU has finished a smaller model's reply before a GPU has started


@dataclass(frozen=True)
class Runtime:
    backend: str
    device: str
    precision: str
    threads: int
    plugin: Path | None = None

    def __str__(self) -> str:
        return f"{self.precision} on {self.device} ({self.backend})"

    @classmethod
    def choose(
        cls,
        spec: Spec,
        precision: str | None,
        device: str,
        threads: int | None,
        backend: str | None = None,
        plugin: str | PathLike[str] | None = None,
        heavy: bool = False,
    ) -> "Runtime":
        """`heavy` work is worth starting a GPU for, whatever the model's size."""
        if precision is not None and precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        if backend is not None and backend not in BACKENDS:
            raise unknown("backend", backend, BACKENDS)
        needs_torch = backend == "torch" or bool(spec.plugins or plugin)
        needs_numba, threads = backend == "numba" or precision in ("int8", "int4"), resolve_threads(threads)
        large = (heavy or spec.num_parameters() >= _WORTH_A_GPU) and has_nvidia_driver() and not needs_numba
        if check_device(device) == "auto" and not (needs_torch or large):
            device = "cpu"
        if device != "cpu" or needs_torch:
            from lmkiln.nn.devices import fast_precision, resolve_device

            found = resolve_device(device)
            if found.type != "cpu" or needs_torch:
                if needs_numba:
                    raise UserError(
                        f"{precision or backend} needs the CPU engine, but this runs through torch. Use bf16 or f32."
                    )
                precision = precision or ("f32" if found.type == "cpu" else fast_precision(found))
                return cls("torch", str(found), precision, threads, Path(plugin) if plugin else None)
        return cls("numba", "cpu", precision or "int8", threads)

    def module(self, checkpoint: Checkpoint) -> "Transformer":
        from lmkiln.nn import Transformer
        from lmkiln.nn.plugins import load_plugin

        plugin = load_plugin(self.plugin, dict(checkpoint.spec.plugin_settings)) if self.plugin else None
        parts = plugin.parts if plugin else None
        return Transformer.from_weights(checkpoint.spec, checkpoint.weights, parts).to(self.device).eval()

    def executor(self, checkpoint: Checkpoint) -> Executor:
        if self.backend == "numba":
            from lmkiln.cpu.executor import CpuExecutor

            sample = partial(own_samples, tokenizer=checkpoint.tokenizer)
            return CpuExecutor(checkpoint.spec, checkpoint.weights, self.precision, self.threads, sample)
        from lmkiln.nn.executor import TorchExecutor

        return TorchExecutor(self.module(checkpoint), self.precision, self.threads)
