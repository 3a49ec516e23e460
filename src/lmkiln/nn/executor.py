"""Runs a model for the engine through PyTorch, on any device."""

import os
from collections.abc import Sequence
from itertools import groupby
from typing import cast

import numpy as np
import torch
from torch import Tensor

from lmkiln.core.cache import KVCache
from lmkiln.core.executor import Chunk, check_chunk
from lmkiln.nn.devices import DTYPES, autocast, compiled, cpu_threads, memory_advice
from lmkiln.nn.pool import Carried, Pool, PooledCache, PoolView
from lmkiln.nn.transformer import Transformer
from lmkiln.system.processes import watch_forks

_SHORTEST_SPAN = 256  # keys; each span is another graph to capture, and attending to this few costs little
_ADVICE = "Ask for fewer or shorter sequences at once, or use --device cpu."


class InputHistory(KVCache):
    """In place of a cache, for a model with a plug-in: its parts may look back in ways that no cache holds."""

    def __init__(self, capacity: int, nbytes: int) -> None:
        super().__init__(capacity, nbytes, forgets=False)
        self.tokens: Tensor | None = None

    def _copy_keys(self, other: "InputHistory", length: int) -> None:
        self.tokens = other.tokens

    def extend(self, new: Tensor) -> Tensor:
        self.tokens = new if self.tokens is None else torch.cat([self.tokens[:, : self.length], new], dim=1)
        self.length = self.tokens.shape[1]
        return self.tokens


class TorchExecutor:
    """With LMKILN_COMPILE=1 the decode step is compiled, and on CUDA captured as a graph, for each shape."""

    extra_token_cost = float("inf")

    def __init__(self, model: Transformer, precision: str, threads: int) -> None:
        self.spec = spec = model.spec
        self.model, self._precision, self._device = model.eval(), precision, model.head_weight.device
        self.max_rows = max(512 if self._device.type == "cpu" else 4096, 0 if spec.causal else spec.context)
        for weight in (weight for weight in model.parameters() if weight.ndim == 2 and not spec.plugins):
            weight.data = weight.data.to(DTYPES[precision])  # autocast would do it again at every step
        self._pool = Pool(spec, self._device, DTYPES[precision])
        self.cache_bytes = self._pool.cache_bytes
        self._threads = threads
        watch_forks(self)
        self._compiled = os.environ.get("LMKILN_COMPILE") == "1" and spec.all_attention
        self._decode = compiled(self.decode, self._device) if self._compiled else self.decode

    def after_fork(self) -> None:
        """OpenMP's threads do not survive a fork, and torch would wait for them for ever."""
        self._threads = 1

    def release_memory(self) -> None:
        if not self._compiled:  # a captured graph holds the pool's address
            with cpu_threads(self._threads):
                self._pool.shrink()

    def new_cache(self, capacity: int) -> PooledCache | InputHistory:
        with memory_advice(_ADVICE), cpu_threads(self._threads):
            return (
                InputHistory(capacity, self.cache_bytes(capacity)) if self.spec.plugins else self._pool.take(capacity)
            )

    @torch.no_grad()
    def embeddings(self, tokens: Sequence[int]) -> np.ndarray:
        check_chunk(self.spec, Chunk(tokens, None, 0), whole=False)
        return np.asarray(self._embedded(tokens).cpu())

    @torch.no_grad()
    def run(self, chunks: Sequence[Chunk], hidden: bool = False) -> np.ndarray:
        for chunk in chunks:
            check_chunk(self.spec, chunk)
        with memory_advice(_ADVICE), cpu_threads(self._threads), autocast(self._device, self._precision):
            parts = [self._forward(kind, list(alike)) for kind, alike in groupby(chunks, self._kind)]
            states = torch.cat(parts)
            return (states if hidden else self.model.for_head(states) @ self.model.head_weight.T).float().cpu().numpy()

    def _kind(self, chunk: Chunk) -> str:
        """Neighbours of the first two kinds run as one batch."""
        if isinstance(chunk.cache, PooledCache) and len(chunk.inputs) == 1 and not isinstance(chunk.inputs, np.ndarray):
            return "token" if chunk.outputs and (chunk.cache.length or not chunk.cache.forgets) else "other"
        return "whole" if chunk.cache is None and not self.spec.plugins else "other"

    def _forward(self, kind: str, chunks: list[Chunk]) -> Tensor:
        if kind == "token":
            return self._next_tokens(chunks)
        if kind == "other":
            return torch.cat([self._alone(chunk) for chunk in chunks])
        lengths = [len(chunk.inputs) for chunk in chunks]
        segments = torch.tensor(np.repeat(np.arange(len(chunks)), lengths), device=self._device)[None]
        embeddings = torch.cat([self._embedded(chunk.inputs) for chunk in chunks])[None]
        second = torch.cat(list(map(self._second, chunks)), dim=1)
        states = self.model.hidden(embeddings=embeddings, segments=segments, second=second)[0].split(lengths)
        return torch.cat([own[len(own) - chunk.outputs :] for own, chunk in zip(states, chunks, strict=True)])

    def _embedded(self, inputs: Sequence[int] | np.ndarray) -> Tensor:
        given = torch.tensor(inputs, device=self._device)
        embedded: Tensor = given if given.ndim == 2 else self.model.embed(given.long()[None])[0]
        return embedded.float()

    def _second(self, chunk: Chunk) -> Tensor:
        return torch.arange(len(chunk.inputs), device=self._device)[None] >= (chunk.second or len(chunk.inputs))

    def _alone(self, chunk: Chunk) -> Tensor:
        cache = chunk.cache
        if isinstance(cache, InputHistory):  # a plug-in's embedding, too, may read earlier tokens
            tokens = cache.extend(torch.tensor(chunk.inputs, device=self._device).long()[None])
            return self.model.hidden(tokens)[0, tokens.shape[1] - chunk.outputs :]
        embeddings = self._embedded(chunk.inputs)[None]
        if isinstance(cache, PooledCache):
            start, length = torch.tensor([[cache.start], [cache.length]], device=self._device)
            carried, end = dict(cache.carried) if cache.length else {}, cache.begin_run() + len(chunk.inputs)
            view = PoolView(self._pool.states, start, length, len(chunk.inputs), end, carried)
            states = self.model.hidden(embeddings=embeddings, cache=view, second=self._second(chunk))
            _finish(cache, end, carried)
        else:
            states = self.model.hidden(embeddings=embeddings, second=self._second(chunk))
        return states[0, states.shape[1] - chunk.outputs :]

    def _next_tokens(self, chunks: list[Chunk]) -> Tensor:
        caches = [cast(PooledCache, chunk.cache) for chunk in chunks]
        rows = [(chunk.inputs[0], each.start, each.begin_run()) for chunk, each in zip(chunks, caches, strict=True)]
        span = 1 + max(length for _, _, length in rows)
        if self._compiled:  # a few shapes, so that each is compiled once
            rows += [(0, 0, 0)] * (_power_of_two(len(rows)) - len(rows))
            span = max(_SHORTEST_SPAN, _power_of_two(span))
            for states in self._pool.states.values():
                torch._dynamo.mark_static_address(states)
        carried = {
            layer: tuple(map(torch.cat, zip(*(each.carried[layer] for each in caches), strict=True)))
            for layer in caches[0].carried
        }
        hidden = self._decode(self._pool.states, torch.tensor(rows, device=self._device), span, carried)
        for at, (each, (_, _, length)) in enumerate(zip(caches, rows, strict=False)):
            own = {layer: tuple(part[at : at + 1].clone() for part in parts) for layer, parts in carried.items()}
            _finish(each, length + 1, own)
        return hidden[: len(chunks)].clone()  # a captured graph writes over its output

    def decode(self, states: dict[int, Tensor], rows: Tensor, span: int, carried: Carried) -> Tensor:
        """One token for each of `rows`: its id, where its sequence starts in `states`, and that one's length."""
        view = PoolView(states, rows[:, 1], rows[:, 2], 1, span, carried)
        return self.model.hidden(embeddings=self.model.embed(rows[:, :1]).float(), cache=view)[:, 0]


def _finish(cache: PooledCache, length: int, carried: Carried) -> None:
    cache.carried = carried
    cache.end_run(length, length if cache.forgets else 0)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
