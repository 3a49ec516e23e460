"""How each kind of residual is wired: what a sublayer mixes, and the tensors that takes.

The arithmetic is in `nn/residuals.py` and `cpu/residuals.py`. Sublayers are numbered from 0, and the number after
the last one stands for the final norm.
"""

from collections.abc import Sequence

from lmkiln.core.blocks import MlpSpec, SublayerSpec, TensorSpec, module_tensors


class Residual:
    """The plain sum, which mixes nothing. `block_size` means what each of the other kinds says."""

    def __init__(self, sublayers: Sequence[SublayerSpec], width: int, block_size: int) -> None:
        self.sublayers, self.width, self.block_size = sublayers, width, block_size

    def sources(self, sublayer: int) -> int:
        """How many earlier states this sublayer mixes."""
        return 0

    def source_names(self, sublayer: int) -> list[str]:
        return []

    def norms_stream(self, sublayer: int) -> bool:
        """Whether the sublayer's output is added to its normed input, in place of the input itself."""
        return False

    def tensors(self) -> dict[str, TensorSpec]:
        return {}

    def name(self, sublayer: int) -> str:
        if sublayer == len(self.sublayers):
            return "output"
        layer, _, _, part, _ = self.sublayers[sublayer]
        return f"{'MLP' if isinstance(part, MlpSpec) else part.module} {layer}"

    def ends_layer(self, sublayer: int) -> bool:
        return (
            sublayer + 1 == len(self.sublayers) or self.sublayers[sublayer + 1].layer > self.sublayers[sublayer].layer
        )


class PostNorm(Residual):
    """As in BERT."""

    def norms_stream(self, sublayer: int) -> bool:
        return True


class EmbeddingNorm(Residual):
    """As in ModernBERT, whose first sublayer has no norm but that of the embeddings."""

    def norms_stream(self, sublayer: int) -> bool:
        return sublayer == 0


class Gated(Residual):
    """A sublayer mixes the outputs of the earlier layers in its group of `block_size` layers."""

    @property
    def mixer_width(self) -> int:
        return max(self.width // 8, 16)

    def sources(self, sublayer: int) -> int:
        return self.sublayers[sublayer].layer % self.block_size if sublayer < len(self.sublayers) else 0

    def source_names(self, sublayer: int) -> list[str]:
        own = self.sublayers[sublayer].layer
        return [f"layer {layer}" for layer in range(own - self.sources(sublayer), own)]

    def tensors(self) -> dict[str, TensorSpec]:
        tensors, shape = {}, (self.mixer_width, self.width)
        for sublayer in range(len(self.sublayers)):
            mixer = f"residual.mixers.{sublayer}"
            if self.sources(sublayer) > 0:
                tensors[f"{mixer}.gate"] = TensorSpec((1,), "depth_vector")
            if self.sources(sublayer) > 1:  # with one source there is nothing to choose
                tensors |= module_tensors(f"{mixer}.query", TensorSpec(shape, "depth_query"))
                tensors |= module_tensors(f"{mixer}.key", TensorSpec(shape, "depth_key"))
        return tensors


class OverDepth(Residual):
    """A sublayer reads a mix of the embedding and of every earlier sublayer's output."""

    @property
    def summed(self) -> int:
        """How many sublayers' outputs are summed into one source."""
        return 1

    def sources(self, sublayer: int) -> int:
        return 1 + -(-sublayer // self.summed)

    def source_names(self, sublayer: int) -> list[str]:
        return ["embedding", *map(self.name, range(sublayer))]

    def tensors(self) -> dict[str, TensorSpec]:
        choosing = (sublayer for sublayer in range(len(self.sublayers) + 1) if self.sources(sublayer) > 1)
        names = (f"residual.mixers.{sublayer}.{name}" for sublayer in choosing for name in ("probe", "weight"))
        return dict.fromkeys(names, TensorSpec((self.width,), "depth_vector"))


class OverBlocks(OverDepth):
    """The same over sums of `block_size` sublayers."""

    @property
    def summed(self) -> int:
        return self.block_size

    def source_names(self, sublayer: int) -> list[str]:
        return ["embedding", *(f"block {index}" for index in range(self.sources(sublayer) - 1))]


class Delta(OverDepth):
    """The running sum stays, and a sublayer reads it plus a mix of the earlier outputs."""

    def sources(self, sublayer: int) -> int:
        return sublayer if sublayer < len(self.sublayers) else 0

    def source_names(self, sublayer: int) -> list[str]:
        return list(map(self.name, range(self.sources(sublayer))))


RESIDUALS: dict[str, type[Residual]] = {
    "standard": Residual,
    "post_norm": PostNorm,
    "embedding_norm": EmbeddingNorm,
    "gated": Gated,
    "full": OverDepth,
    "block": OverBlocks,
    "delta": Delta,
}
