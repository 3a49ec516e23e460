"""Where and how precisely a model runs. The choice is made before torch is imported."""

from dataclasses import dataclass

from lmkiln.checkpoint import Checkpoint
from lmkiln.errors import UserError, unknown
from lmkiln.executor import PRECISIONS, Executor
from lmkiln.hardware import check_device, has_nvidia_driver, resolve_threads
from lmkiln.spec import Spec

BACKENDS = ("numba", "torch")
_WORTH_A_GPU = 400_000_000  # parameters; a CPU has finished a smaller model's reply before a GPU has started


@dataclass(frozen=True)
class Runtime:
    backend: str
    device: str
    precision: str
    threads: int

    def __str__(self) -> str:
        return f"{self.precision} on {self.device} ({self.backend})"

    @classmethod
    def choose(
        cls, spec: Spec, precision: str | None, device: str, threads: int | None, backend: str | None = None
    ) -> "Runtime":
        if precision is not None and precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        if backend is not None and backend not in BACKENDS:
            raise unknown("backend", backend, BACKENDS)
        quantised, threads = precision in ("int8", "int4"), resolve_threads(threads)
        if check_device(device) == "auto":
            large = spec.num_parameters() >= _WORTH_A_GPU and has_nvidia_driver() and not quantised
            device = "auto" if backend == "torch" or (large and backend is None) else "cpu"
        if device != "cpu" or backend == "torch":
            from lmkiln.nn.devices import fast_precision, resolve_device

            found = resolve_device(device)
            if found.type != "cpu" or backend == "torch":
                if quantised or backend == "numba":
                    raise UserError(
                        f"{precision or backend} is only for the CPU engine. Use bf16 or f32, or --device cpu."
                    )
                return cls(
                    "torch",
                    str(found),
                    precision or ("f32" if found.type == "cpu" else fast_precision(found)),
                    threads,
                )
        return cls("numba", "cpu", precision or "int8", threads)

    def executor(self, checkpoint: Checkpoint) -> Executor:
        if self.backend == "numba":
            from lmkiln.cpu.executor import CpuExecutor

            return CpuExecutor(checkpoint.spec, checkpoint.weights, self.precision, self.threads)
        from lmkiln.nn import Transformer
        from lmkiln.nn.executor import TorchExecutor

        return TorchExecutor(
            Transformer.from_weights(checkpoint.spec, checkpoint.weights).to(self.device), self.precision
        )
