"""What each matrix of a model reads while the model goes over texts of its own, for GPTQ."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.core.executor import Chunk
from lmkiln.cpu.packing import Packing
from lmkiln.system.progress import Update

if TYPE_CHECKING:
    from lmkiln.cpu.executor import CpuExecutor

_HELD_BYTES = 1 << 29  # of moments. Past that, the texts are read again for the next matrices


class Moments:
    """The sum of the outer products of a 4-bit matrix's inputs. Ask in the order of the packing's entries.

    Each text's first token counts like any other. Its huge activations are what attention rests on, and a rounding
    that has not seen them raises perplexity by half.
    """

    def __init__(self, reader: "CpuExecutor", texts: Sequence[Sequence[int]], packing: Packing, update: Update) -> None:
        self._reader, self._texts, self._update = reader, texts, update
        self._left = {
            name: len(entry.columns) for name, entry in packing.calibrated.items() if entry.columns is not None
        }
        self._count, self._held = len(self._left), dict[str, np.ndarray]()

    def __call__(self, name: str) -> np.ndarray:
        if name not in self._held:
            self._gather()
        del self._left[name]
        self._report(name)
        return self._held.pop(name)

    def _report(self, words: str) -> None:
        self._update(1 - len(self._left) / self._count, words)

    def _gather(self) -> None:
        room = _HELD_BYTES
        for name, size in self._left.items():
            if (room := room - 4 * size * size) < 0 and self._held:
                break
            self._held[name] = np.zeros((size, size), np.float32)
        together = self._reader.max_rows // max(map(len, self._texts))
        for start in range(0, len(self._texts), together):
            self._report(f"reading sample {start + 1} of {len(self._texts)}")
            chunks = [Chunk(text, None, len(text)) for text in self._texts[start : start + together]]
            for name, inputs in self._reader.matrix_inputs(chunks, self._held.keys()):
                self._held[name] += inputs.T @ inputs
