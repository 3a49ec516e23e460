"""Runs a model for the engine through PyTorch, on any device."""

from collections.abc import Sequence

import numpy as np
import torch

from lmkiln.executor import Chunk, check_chunk
from lmkiln.nn.cache import Cache
from lmkiln.nn.devices import DTYPES, autocast
from lmkiln.nn.transformer import Transformer


class Inputs:
    """In place of a cache, for a model with a plug-in: its parts may look back in ways that no cache holds."""

    def __init__(self, capacity: int) -> None:
        self.length, self.capacity = 0, capacity
        self.embeddings: torch.Tensor | None = None

    def copy_from(self, other: "Inputs", length: int) -> None:
        self.embeddings, self.length = other.embeddings, length

    def extend(self, new: torch.Tensor) -> torch.Tensor:
        self.embeddings = new if self.embeddings is None else torch.cat([self.embeddings[:, : self.length], new], dim=1)
        self.length = self.embeddings.shape[1]
        return self.embeddings


class TorchExecutor:
    def __init__(self, model: Transformer, precision: str = "f32") -> None:
        self.spec = spec = model.spec
        self.model, self._precision, self._device = model.eval(), precision, model.head_weight.device
        self.max_rows = 512 if spec.causal else max(512, spec.context)
        self.cache_bytes_per_token = 2 * spec.layers * spec.qkv_widths[1] * DTYPES[precision].itemsize

    def new_cache(self, capacity: int) -> Cache | Inputs:
        if self.spec.plugins:
            return Inputs(capacity)
        return Cache(self.spec, 1, capacity, self._device, DTYPES[self._precision])

    @torch.no_grad()
    def embeddings(self, tokens: Sequence[int]) -> np.ndarray:
        check_chunk(self.spec, Chunk(tokens, None, 0), whole=False)
        return np.asarray(self.model.embed.weight[list(tokens)].float().cpu())

    @torch.no_grad()
    def run(self, chunks: Sequence[Chunk], hidden: bool = False) -> np.ndarray:
        for chunk in chunks:
            check_chunk(self.spec, chunk)
        with autocast(self._device, self._precision):
            states = torch.cat([self._read(chunk) for chunk in chunks])
            outputs = states if hidden else states @ self.model.head_weight.T
        return outputs.float().cpu().numpy()

    def _read(self, chunk: Chunk) -> torch.Tensor:
        inputs, cache = torch.tensor(chunk.inputs, device=self._device)[None], chunk.cache
        embeddings = inputs.float() if inputs.ndim == 3 else self.model.embed(inputs)
        if isinstance(cache, Inputs):
            embeddings, cache = cache.extend(embeddings), None
        assert cache is None or isinstance(cache, Cache)
        return self.model.hidden(embeddings=embeddings, cache=cache)[0, embeddings.shape[1] - chunk.outputs :]
