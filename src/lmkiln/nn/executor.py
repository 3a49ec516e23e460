"""Runs a model for the engine through PyTorch, on any device."""

from collections.abc import Sequence

import numpy as np
import torch

from lmkiln.executor import Chunk, check_chunk
from lmkiln.nn.cache import Cache
from lmkiln.nn.devices import DTYPES, autocast
from lmkiln.nn.transformer import Transformer


class TorchExecutor:
    def __init__(self, model: Transformer, precision: str = "f32") -> None:
        self.spec = spec = model.spec
        self.model, self._precision, self._device = model.eval(), precision, model.head_weight.device
        self.max_rows = 512 if spec.causal else max(512, spec.context)
        self.cache_bytes_per_token = 2 * spec.layers * spec.qkv_widths[1] * DTYPES[precision].itemsize

    def new_cache(self, capacity: int) -> Cache:
        return Cache(self.spec, 1, capacity, self._device, DTYPES[self._precision])

    @torch.no_grad()
    def embeddings(self, tokens: Sequence[int]) -> np.ndarray:
        check_chunk(self.spec, Chunk(tokens, None, 0), whole=False)
        return self.model.embed.weight[list(tokens)].float().cpu().numpy()

    @torch.no_grad()
    def run(self, chunks: Sequence[Chunk], hidden: bool = False) -> np.ndarray:
        for chunk in chunks:
            check_chunk(self.spec, chunk)
        with autocast(self._device, self._precision):
            states = torch.cat([self._read(chunk) for chunk in chunks])
            outputs = states if hidden else states @ self.model.head_weight.T
        return outputs.float().cpu().numpy()

    def _read(self, chunk: Chunk) -> torch.Tensor:
        assert chunk.cache is None or isinstance(chunk.cache, Cache)
        inputs = torch.tensor(chunk.inputs, device=self._device)[None]
        embeddings = inputs.float() if inputs.ndim == 3 else self.model.embed(inputs)
        return self.model.hidden(embeddings=embeddings, cache=chunk.cache)[
            0, len(chunk.inputs) - chunk.outputs :
        ]
