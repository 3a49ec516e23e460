"""A model with the loss that training makes smaller."""

import torch
from torch import Tensor, nn

from lmkiln.core.spec import IGNORED
from lmkiln.jit.abi import round_up
from lmkiln.nn import Transformer
from lmkiln.nn.loss import head_loss

_LENGTH_STEP = 32  # torch prepares its matrix products anew for each shape, and keeps them all


class Objective(nn.Module):
    """`forward` takes a micro-batch's arrays by name. Any parameters beside the model's are trained, but not saved.

    It returns two sums over the counted places: the loss to train on, and the loss to report.
    """

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model


class JointObjective(Objective):
    """One in which each example's loss depends on all the others in the batch, as in a contrastive loss.

    Its `forward` returns an output for each counted place, and `joint_loss` sees those of the whole batch.
    """

    output_shape: tuple[int, ...]  # of each

    def joint_loss(self, outputs: Tensor) -> Tensor:
        """Summed over the examples."""
        raise NotImplementedError


class NextToken(Objective):
    """The cross-entropy of each target token."""

    def __init__(self, model: Transformer, label_smoothing: float = 0.0, shared: int = 0) -> None:
        """`shared` is the length of the prefix that packed rows start with."""
        super().__init__(model)
        self.label_smoothing, self.shared = label_smoothing, shared

    def forward(
        self, tokens: Tensor, counted: Tensor, targets: Tensor, segments: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if segments is not None and tokens.is_cpu:  # a GPU would wait for the count
            hidden, targets = counted_states(self.model, tokens, counted, segments, self.shared), targets[counted]
        else:
            hidden = self.model.hidden(tokens, segments=segments, shared=self.shared)
            targets = torch.where(counted, targets, IGNORED)
        return head_loss(self.model.for_head(hidden), self.model.working_head, targets.long(), self.label_smoothing)


def counted_states(model: Transformer, tokens: Tensor, counted: Tensor, segments: Tensor, shared: int) -> Tensor:
    """(counted, width). The padding after the last of them is not read."""
    end = tokens.shape[1]
    if not torch.compiler.is_compiling():
        last = int((counted.any(0) * torch.arange(1, end + 1, device=tokens.device)).max())
        end = round_up(max(shared + 1, last), _LENGTH_STEP)
    return model.hidden(tokens[:, :end], segments=segments[:, :end], shared=shared)[counted[:, :end]]


def freeze_tables(model: Transformer, tuning: bool) -> None:
    """Those that an encoder does not learn."""
    # A large table is most of the encoder, and few of its rows would see any data.
    if tuning and model.spec.vocab_size * model.spec.width > 5e6:
        model.embed.requires_grad_(False)
    if tuning and model.spec.distance_buckets:  # the fused kernel gives them no gradient
        model.distances.requires_grad_(False)
    if not model.spec.tied:
        model.head.requires_grad_(False)
