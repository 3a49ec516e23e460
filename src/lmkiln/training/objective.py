"""A model with the loss that training makes smaller."""

import torch
from torch import Tensor, nn

from lmkiln.core.spec import IGNORED
from lmkiln.nn import Transformer
from lmkiln.nn.lora import merged_weights
from lmkiln.nn.loss import head_loss


class Objective(nn.Module):
    """`forward` takes a micro-batch's arrays by name. Any parameters beside the model's are trained, but not saved.

    It returns two sums over the counted places: the loss to train on, and the loss to report.
    """

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model

    def weights(self) -> dict[str, Tensor]:
        """The model's tensors as they are to be saved."""
        return merged_weights(self.model)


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

    def __init__(self, model: Transformer, label_smoothing: float = 0.0) -> None:
        super().__init__(model)
        self.label_smoothing = label_smoothing

    def forward(
        self, tokens: Tensor, counted: Tensor, targets: Tensor, segments: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        hidden = self.model.hidden(tokens, segments=segments)
        if segments is not None and tokens.is_cpu:  # questions need no logits; a GPU would wait for the count
            hidden, targets = hidden[counted], targets[counted]
        else:
            targets = torch.where(counted, targets, IGNORED)
        return head_loss(hidden, self.model.head_weight, targets.long(), self.label_smoothing)
