"""What training makes smaller."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.nn import Transformer
from lmkiln.nn.lora import merged_weights
from lmkiln.nn.loss import head_loss
from lmkiln.spec import IGNORED, SCORE_STEPS

_SHARPNESS = 16.0  # cosines are multiplied by it before a softmax


class Objective(nn.Module):
    """Predict each target token."""

    def __init__(self, model: Transformer, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.model, self.label_smoothing = model, label_smoothing

    @property
    def contrastive(self) -> bool:
        """If so, `forward` gives the vectors of each pair's two texts, for `contrastive_loss` over the whole batch."""
        return False

    def forward(self, tokens: Tensor, targets: Tensor, segments: Tensor | None) -> tuple[Tensor, Tensor]:
        """Sums over the targets: the loss to train on, and the loss to report."""
        hidden = self.model.hidden(tokens, segments=segments)
        if segments is not None and tokens.is_cpu:  # questions need no logits; a GPU would wait for the count
            hidden, targets = hidden[targets != IGNORED], targets[targets != IGNORED]
        return head_loss(hidden, self.model.head_weight, targets, self.label_smoothing)

    def weights(self) -> dict[str, Tensor]:
        """The model's tensors as they are to be saved."""
        return merged_weights(self.model)


class Likeness(Objective):
    """Bring the vectors of texts that are alike together. A text's target stands at its first token.

    With `classes`, a target is the text's class, and each class has a learnt direction that is not saved.
    Otherwise a target is on the first text of a pair: its score, or if not `scored` just a mark, and the
    other pairs of the batch serve as what is unlike.
    """

    def __init__(
        self, model: Transformer, label_smoothing: float, pooling: str, classes: Tensor | None, scored: bool
    ) -> None:
        super().__init__(model, label_smoothing)
        self.pooling, self.scored = pooling, scored
        self.classes = None if classes is None else nn.Parameter(classes)
        if not model.spec.tied:
            model.head.requires_grad_(False)

    @property
    def contrastive(self) -> bool:
        return self.classes is None and not self.scored

    def vectors(self, tokens: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
        """A unit vector for each segment, and which tokens are the first of one."""
        hidden = self.model.hidden(tokens, segments=segments).flatten(0, 1).float()
        firsts = F.pad(segments.diff() != 0, (1, 0), value=True).flatten()
        if self.pooling in ("first", "last"):
            return F.normalize(hidden[firsts if self.pooling == "first" else firsts.roll(-1)]), firsts
        numbers, pooled = firsts.cumsum(0) - 1, hidden.new_zeros(int(firsts.sum()), hidden.shape[1])
        if self.pooling == "max":
            return F.normalize(
                pooled.scatter_reduce(0, numbers[:, None].expand_as(hidden), hidden, "amax", include_self=False)
            ), firsts
        return F.normalize(pooled.index_add(0, numbers, hidden)), firsts

    def forward(self, tokens: Tensor, targets: Tensor, segments: Tensor | None) -> tuple[Tensor, Tensor]:
        assert segments is not None
        vectors, firsts = self.vectors(tokens, segments)
        targets = targets.flatten()[firsts]
        (places,) = torch.where(targets != IGNORED)
        own, targets = vectors[places], targets[places]
        if self.classes is not None:
            return head_loss(own * _SHARPNESS, F.normalize(self.classes), targets, self.label_smoothing)
        partners = vectors[places + 1]
        if self.contrastive:
            return own, partners
        loss = ((own * partners).sum(-1) - targets / SCORE_STEPS).square().sum()
        return loss, loss.detach()


def contrastive_loss(pairs: Tensor) -> Tensor:
    """Summed over pairs of unit vectors (pairs, 2, width): each text must pick its partner from all the others'."""
    logits, order = pairs[:, 0] @ pairs[:, 1].T * _SHARPNESS, torch.arange(len(pairs), device=pairs.device)
    return (F.cross_entropy(logits, order, reduction="sum") + F.cross_entropy(logits.T, order, reduction="sum")) / 2
