"""The decoder that every preset runs on."""

import zlib
from collections.abc import Collection, Mapping
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from lmkiln.core.blocks import distance_buckets
from lmkiln.core.spec import IGNORED, Spec
from lmkiln.errors import UserError
from lmkiln.nn import ops
from lmkiln.nn.context import Context, KeyValueStore, Trace
from lmkiln.nn.layers import Embedding, Layer, Norm, Parts, dense_stages
from lmkiln.nn.lora import FrozenMatrix
from lmkiln.nn.loss import head_loss
from lmkiln.nn.residuals import RESIDUALS


class Transformer(nn.Module):
    """Its parameters are exactly `spec.tensors()`. `seed` fixes their first values.

    `plugin` has the classes for the parts that `spec.plugins` names.
    """

    def __init__(self, spec: Spec, seed: int | None = None, plugin: Parts | None = None) -> None:
        super().__init__()
        if set(plugin or ()) != set(spec.plugins):
            raise UserError(
                f"This model's own parts are: {', '.join(spec.plugins) or 'none'}. Loading never runs code by itself, "
                "so name the file that defines exactly those with --plugin FILE."
            )
        plugin = plugin or {}
        self.spec = spec
        self.recompute = False  # activation checkpointing
        self.kept_tokens: int | None = None  # past this many in a pass, only the last layers keep their activations
        self.frozen_head: FrozenMatrix | None = None  # a faster copy for training
        self.embed = plugin.get("embed", Embedding)(spec)
        if spec.tied and getattr(self.embed, "weight", torch.empty(0)).shape != (spec.vocab_size, spec.width):
            raise UserError(
                "A tied head is the embedding's `weight`. Give the plug-in's one, or set model.tied to false."
            )
        if spec.positions == "learned":
            self.positions = nn.Embedding.from_pretrained(torch.empty(spec.context, spec.width), freeze=False)
        if spec.distance_buckets:
            self.distances = nn.Embedding.from_pretrained(torch.empty(spec.distance_buckets, spec.heads), freeze=False)
            buckets = torch.from_numpy(distance_buckets(spec.distance_buckets, spec.context))
            self.register_buffer("buckets", buckets, persistent=False)
        self._rotary_tables = [f"rotary_{number}" for number in range(len(spec.rotaries))]
        for name, rotary in zip(self._rotary_tables, spec.rotaries, strict=True):
            self.register_buffer(name, torch.from_numpy(rotary.table(spec.context)), persistent=False)
        self.layers = nn.ModuleList(Layer(spec, index, plugin) for index in range(spec.layers))
        self.residual = plugin.get("residual", RESIDUALS[spec.residual])(spec)
        self.norm = plugin.get("norm", Norm)(spec)
        if not spec.tied:
            self.head = nn.Linear(spec.width, spec.output_vocab_size, bias=False)
        if spec.classes:
            self.classifier = nn.Linear(spec.vector_width, spec.classes, bias=False)
        if spec.second_text:
            self.second_text = nn.Parameter(torch.zeros(spec.width))
        self.dense, self.scorer = dense_stages(spec, spec.dense), dense_stages(spec, spec.scorer)
        if not self.head_weight.is_meta:
            self._initialize(int(torch.randint(1 << 31, ())) if seed is None else seed)

    @classmethod
    def from_weights(
        cls, spec: Spec, weights: Mapping[str, np.ndarray], plugin: Parts | None = None, without: Collection[str] = ()
    ) -> Self:
        """The tensors that are named in `without` are not read, and the caller must replace their modules."""
        with torch.device("cpu" if plugin else "meta"):  # a plug-in may compute buffers that are not saved
            model = cls(spec, 0, plugin)
        if {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()} != spec.tensors():
            raise UserError("The plug-in's tensors are not the ones that this model was trained with.")
        tensors = {name: torch.tensor(weights[name]) for name in spec.tensors() if name not in without}
        model.load_state_dict(tensors, strict=False, assign=not plugin)
        return model

    @torch.no_grad()
    def _initialize(self, seed: int) -> None:
        """Each matrix has a generator of its own, so two architectures agree on those that they share."""
        usual = self.spec.model_copy(update={"plugins": ()}).tensors()
        for name, weight in self.named_parameters():
            if (shape := tuple(weight.shape)) != usual.get(name):
                continue  # a plug-in's own
            if len(shape) > 1:
                spread = 0.02 if len(shape) == 2 else shape[2] ** -0.5  # a convolution keeps its input's size
                generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
                weight.copy_(torch.randn(shape, generator=generator, device="cpu") * spread)
            elif name.endswith(".bias"):
                weight.zero_()

    @property
    def head_weight(self) -> Tensor:
        return cast(Tensor, self.embed.weight) if self.spec.tied else self.head.weight

    @property
    def working_head(self) -> Tensor | FrozenMatrix:
        return self.frozen_head or self.head_weight

    def for_head(self, hidden: Tensor) -> Tensor:
        """The states that the head's matrix turns into logits."""
        return hidden if self.spec.logit_scale == 1 else hidden * self.spec.logit_scale

    def forward(
        self,
        tokens: Tensor | None = None,
        *,
        embeddings: Tensor | None = None,
        positions: Tensor | None = None,
        segments: Tensor | None = None,
        cache: KeyValueStore | None = None,
        trace: Trace | None = None,
    ) -> Tensor:
        """Logits (batch, time, output_vocab_size). The arguments are those of `hidden`."""
        hidden = self.hidden(
            tokens, embeddings=embeddings, positions=positions, segments=segments, cache=cache, trace=trace
        )
        return self.for_head(hidden) @ self.head_weight.T

    def loss(
        self, tokens: Tensor, targets: Tensor, segments: Tensor | None = None, label_smoothing: float = 0.0
    ) -> Tensor:
        """The mean cross-entropy of the targets (batch, time) other than -1."""
        hidden = self.hidden(tokens, segments=segments)
        objective, _ = head_loss(self.for_head(hidden), self.head_weight, targets, label_smoothing)
        return objective / (targets != IGNORED).sum().clamp(min=1)

    def hidden(
        self,
        tokens: Tensor | None = None,
        *,
        embeddings: Tensor | None = None,
        positions: Tensor | None = None,
        segments: Tensor | None = None,
        cache: KeyValueStore | None = None,
        trace: Trace | None = None,
        shared: int = 0,
        second: Tensor | None = None,
    ) -> Tensor:
        """The states (batch, time, width) after the final norm.

        Give `tokens` (batch, time), or their `embeddings` (batch, time, width).
        `positions` (batch or 1, time) default to counting on from the `cache`, or from each segment's start.
        `segments` (batch, time) numbers packed texts: a token attends only within its run of one number.
        With `shared`, a row's first segment has so many tokens, and is the start of each of the others.
        `second` (batch, time) is true for the tokens of a pair's second text.
        """
        if (tokens is None) == (embeddings is None):
            raise UserError("Give either tokens or embeddings.")
        if segments is not None and cache is not None:
            raise UserError("Packed segments cannot be read on top of a cache.")
        x: Tensor = self.embed(tokens) if embeddings is None else embeddings
        if self.frozen_head is not None:  # its table may be in 16 bits
            x = x.float()
        if self.spec.embedding_scale != 1:
            x = x * self.spec.embedding_scale
        if second is not None and self.spec.second_text:
            x = x + second[..., None] * self.second_text
        time = x.shape[1]
        slots = torch.arange(time, device=x.device)[None] if cache is None else cache.slots(time)
        context = Context(self.spec.causal, slots, [], segments, cache, trace, shared=shared)
        if positions is None:
            positions = slots if segments is None else slots - context.visible[0] + shared * (slots >= shared)
        self._check_positions(positions)
        if self.spec.positions == "learned":
            x = x + self.positions(positions)
        context.rotaries = [getattr(self, name)[positions] for name in self._rotary_tables]
        if self.spec.distance_buckets:
            context.distances = self.distances(self.buckets).T
        dropout = self.spec.dropout if self.training else 0.0
        if dropout:
            x = ops.current().add(None, x, dropout)

        context.embeddings, layers = x, cast(list[Layer], self.layers)
        recomputed = self._recomputed(len(x) * time) if self.training else 0
        sublayers = [
            each for at, layer in enumerate(layers) for each in layer.sublayers(context, dropout, at < recomputed)
        ]
        x = self.residual(x, sublayers, trace)

        if trace is not None:
            trace.hidden.append(x)
        if cache is not None:
            cache.advance(time)
        normed: Tensor = self.norm(x)
        return normed

    def _recomputed(self, tokens: int) -> int:
        """How many of the first layers keep only their inputs for the backward pass."""
        if self.recompute or self.kept_tokens is None or tokens <= self.kept_tokens:
            return self.spec.layers * self.recompute
        learning = sum(any(weight.requires_grad for weight in layer.parameters()) for layer in self.layers)
        # A layer's inputs are about a quarter of what it would keep.
        return self.spec.layers - max(0, int(learning * (4 * self.kept_tokens / tokens - 1) / 3))

    def _check_positions(self, positions: Tensor) -> None:
        too_many = positions.shape[-1] > self.spec.context
        # Reading values back would stall a GPU and split a compiled graph.
        if (positions.is_cpu and not torch.compiler.is_compiling()) or too_many:
            lowest, highest = (int(bound) for bound in positions.aminmax())
            if lowest < 0 or highest >= self.spec.context:
                raise UserError(
                    f"Positions {lowest} to {highest} do not fit the model's context of {self.spec.context}."
                )
