"""The losses that are taken over whole texts' vectors."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.nn import Transformer
from lmkiln.nn.loss import head_loss
from lmkiln.training.data.batches import Batch
from lmkiln.training.objective import JointObjective, Objective

_SHARPNESS = 16.0  # multiplies cosines before a softmax; sentence-transformers has 20


def pool(model: Transformer, mode: str, tokens: Tensor, counted: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
    """A unit vector for each segment, and the places among them of the examples' first texts."""
    pooled, places = pooled_states(model.hidden(tokens, segments=segments), mode, counted, segments)
    return F.normalize(model.dense(pooled).float()), places


def pooled_states(hidden: Tensor, mode: str, counted: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
    hidden = hidden.flatten(0, 1).float()
    firsts = F.pad(segments.diff() != 0, (1, 0), value=True).flatten()
    (places,) = torch.where(counted.flatten()[firsts])
    if mode in ("first", "last"):
        return hidden[firsts if mode == "first" else firsts.roll(-1)], places
    numbers, pooled = firsts.cumsum(0) - 1, hidden.new_zeros(int(firsts.sum()), hidden.shape[1])
    if mode == "max":
        return pooled.scatter_reduce(0, numbers[:, None].expand_as(hidden), hidden, "amax", include_self=False), places
    return pooled.index_add(0, numbers, hidden) / numbers.bincount()[:, None], places


@torch.no_grad()
def class_directions(model: Transformer, pooling: str, members: Batch, shape: tuple[int, int]) -> Tensor:
    """Where a trained model already puts each class. Random directions would first undo what it knows."""
    sums = torch.zeros(shape)
    model.eval()
    for rows in np.array_split(np.arange(len(members.tokens)), 1 + members.tokens.size // 4096):
        arrays = {name: torch.from_numpy(array) for name, array in members.rows(rows).arrays().items()}
        labels = arrays.pop("labels")[arrays["counted"]]
        vectors, places = pool(model, pooling, **arrays)
        sums.index_add_(0, labels, vectors[places])
    model.train()
    return F.normalize(sums)


class ClassLoss(Objective):
    """Cross-entropy over a text's cosines with a learnt direction for each class."""

    def __init__(self, model: Transformer, pooling: str, directions: Tensor, label_smoothing: float) -> None:
        """A classifier keeps the directions. An embedder needs them only while it learns."""
        super().__init__(model)
        self.pooling, self.label_smoothing = pooling, label_smoothing
        if model.spec.classes:
            model.classifier.weight = nn.Parameter(directions)
        else:
            self.classes = nn.Parameter(directions)

    @property
    def directions(self) -> Tensor:
        return F.normalize(self.model.classifier.weight if self.model.spec.classes else self.classes)

    def forward(self, tokens: Tensor, counted: Tensor, segments: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        vectors, places = pool(self.model, self.pooling, tokens, counted, segments)
        return head_loss(vectors[places] * _SHARPNESS, self.directions, labels[counted], self.label_smoothing)


class ScoreLoss(Objective):
    """The squared difference between a pair's cosine and its score."""

    def __init__(self, model: Transformer, pooling: str) -> None:
        super().__init__(model)
        self.pooling = pooling

    def forward(self, tokens: Tensor, counted: Tensor, segments: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        vectors, places = pool(self.model, self.pooling, tokens, counted, segments)
        loss = ((vectors[places] * vectors[places + 1]).sum(-1) - scores[counted]).square().sum()
        return loss, loss.detach()


class ContrastiveLoss(JointObjective):
    """Each text of a pair must pick its partner from those of all the pairs in the batch, and from their negatives."""

    def __init__(self, model: Transformer, pooling: str, texts: int = 2) -> None:
        super().__init__(model)
        self.pooling, self.output_shape = pooling, (texts, model.spec.vector_width)

    def forward(self, tokens: Tensor, counted: Tensor, segments: Tensor) -> Tensor:
        vectors, places = pool(self.model, self.pooling, tokens, counted, segments)
        return torch.stack([vectors[places + side] for side in range(self.output_shape[0])], dim=1)

    def joint_loss(self, outputs: Tensor) -> Tensor:
        count = len(outputs)
        logits = outputs[:, 0] @ outputs[:, 1:].transpose(0, 1).flatten(0, 1).T * _SHARPNESS  # (firsts, others)
        order = torch.arange(count, device=outputs.device)
        backwards = logits[:, :count].T
        return (
            F.cross_entropy(logits, order, reduction="sum") + F.cross_entropy(backwards, order, reduction="sum")
        ) / 2
