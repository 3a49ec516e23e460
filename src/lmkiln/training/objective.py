"""What training makes smaller."""

from torch import Tensor, nn

from lmkiln.nn import Transformer
from lmkiln.nn.loss import head_loss


class Objective(nn.Module):
    """Predict each target token. Other tasks override `forward`, and may add parameters that are not saved."""

    def __init__(self, model: Transformer, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.model, self.label_smoothing = model, label_smoothing

    def forward(self, tokens: Tensor, targets: Tensor, segments: Tensor | None) -> tuple[Tensor, Tensor]:
        """Sums over the targets: the loss to train on, and the loss to report."""
        hidden = self.model.hidden(tokens, segments=segments)
        return head_loss(hidden, self.model.head_weight, targets, self.label_smoothing)

    def weights(self) -> dict[str, Tensor]:
        """The model's tensors as they are to be saved."""
        return dict(self.model.state_dict())
