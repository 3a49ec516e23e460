"""Muon for the layers' matrices, and AdamW for everything else.

Weights of one shape live in one stack, so an update is a few large operations instead of many small ones.
Groups are independent, so that several threads can each update their own.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmkiln.nn.plugins import MakeOptimizer, Plugin
from lmkiln.training.settings import TrainSettings

# The last three quintic steps of Amsel et al., "The Polar Express" (2025). They bring singular values from a
# few hundredths of the largest up to about 1; two more steps for the rest cost more time than they gain.
_POLAR_STEPS = ((3.8917, -2.7725, 0.5061), (3.2858, -2.3681, 0.4645), (2.3465, -1.7098, 0.4232))
_NEGLIGIBLE = 1e-16  # of a Gram matrix, whose norm would underflow not far below
# Both are below the usual 0.95 and 0.999: a run of a few hundred steps cannot afford a long memory.
_MOMENTUM = 0.9
_ADAM_BETAS = (0.9, 0.99)
_TABLE_RATES = {"model.embed.weight": 2.0, "model.head.weight": 0.5}  # times adam_lr, where they are apart
_TABLE_DECAY = 2.5  # times weight_decay: rare tokens' rows are where a small model memorises


def orthogonalise(x: Tensor) -> Tensor:
    """For each of the matrices (count, rows, columns), about U @ V.T of its singular value decomposition."""
    tall = x.shape[1] > x.shape[2]
    for number, (linear, cubic, quintic) in enumerate(_POLAR_STEPS):
        gram = x.mT @ x if tall else x @ x.mT
        if number == 0:  # this bounds the largest singular value more tightly than the norm of x
            bound = torch.linalg.matrix_norm(gram.float(), keepdim=True) * 1.04 + _NEGLIGIBLE
            gram = (gram / bound).to(x.dtype)
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        if number == 0:
            factor *= bound.rsqrt()
        x = x @ factor if tall else factor @ x
    return x


class Group:
    """Parameters as views of one flat tensor, with a flat gradient for each replica of the model."""

    def __init__(self, members: Mapping[str, Sequence[nn.Parameter]], rate: float, decay: float) -> None:
        self.rate, self.decay = rate, decay
        self._shapes = {name: copies[0].shape for name, copies in members.items()}
        self.weights = torch.cat([copies[0].detach().flatten() for copies in members.values()])
        self.gradients = [torch.zeros_like(self.weights) for _ in next(iter(members.values()))]
        self.momentum = torch.zeros_like(self.weights)
        for replica, gradients in enumerate(self.gradients):
            for (name, weight), (_, gradient) in zip(self._split(self.weights), self._split(gradients), strict=True):
                members[name][replica].data, members[name][replica].grad = weight, gradient

    def _split(self, flat: Tensor) -> Iterator[tuple[str, Tensor]]:
        parts = flat.split([shape.numel() for shape in self._shapes.values()])
        return ((name, part.view(shape)) for (name, shape), part in zip(self._shapes.items(), parts, strict=True))

    def gather(self) -> Tensor:
        """Sum the replicas' gradients into the first, and return its squared norm."""
        total, *others = self.gradients
        for other in others:
            total += other
        return total @ total

    def update(self, step: int, schedule: float, scale: Tensor) -> None:
        """`schedule` multiplies the learning rate, and `scale` the gradient, which this uses up."""
        if self.decay:
            self.weights.mul_(1 - self.rate * schedule * self.decay)
        self._descend(self.gradients[0].mul_(scale), step, self.rate * schedule)

    def _descend(self, gradient: Tensor, step: int, rate: float) -> None:
        raise NotImplementedError

    def state(self) -> dict[str, Tensor]:
        """By parameter, so that a run can go on with other groups, on another device."""
        return {f"{name}/momentum": part for name, part in self._split(self.momentum)}


class AdamW(Group):
    def __init__(self, members: Mapping[str, Sequence[nn.Parameter]], rate: float, decay: float) -> None:
        super().__init__(members, rate, decay)
        self.variance = torch.zeros_like(self.weights)

    def _descend(self, gradient: Tensor, step: int, rate: float) -> None:
        first, second = _ADAM_BETAS
        self.momentum.lerp_(gradient, 1 - first)
        self.variance.mul_(second).addcmul_(gradient, gradient, value=1 - second)
        deviation = torch.sqrt(self.variance, out=gradient).add_(1e-10)
        self.weights.addcdiv_(self.momentum, deviation, value=-rate * (1 - second**step) ** 0.5 / (1 - first**step))

    def state(self) -> dict[str, Tensor]:
        return super().state() | {f"{name}/variance": part for name, part in self._split(self.variance)}


class Muon(Group):
    """With NorMuon's evening-out of the update between neurons (Li et al., 2025)."""

    def __init__(
        self, members: Mapping[str, Sequence[nn.Parameter]], rate: float, decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(members, rate, decay)
        rows, columns = next(iter(self._shapes.values()))
        self._stack, self._dtype = (len(members), rows, columns), dtype
        self._across = 2 if rows >= columns else 1
        self.variance = self.weights.new_zeros(self._stack).mean(self._across, keepdim=True)

    def _descend(self, gradient: Tensor, step: int, rate: float) -> None:
        momentum = min(_MOMENTUM, 0.85 + step / 2000)
        self.momentum.lerp_(gradient, 1 - momentum)
        gradient = gradient.view(self._stack)
        gradient.lerp_(self.momentum.view(self._stack), momentum)  # Nesterov's look-ahead
        update = gradient.copy_(orthogonalise(gradient.to(self._dtype)))
        energy = torch.linalg.vector_norm(update, dim=self._across, keepdim=True).square_()
        self.variance.lerp_(energy, max(0.05, 1 / step))
        factors = (self.variance + 1e-12).rsqrt_()
        factors *= (energy.sum((1, 2), True) / ((energy * factors**2).sum((1, 2), True) + 1e-20)).sqrt_()
        _, rows, columns = self._stack
        self.weights.view(self._stack).addcmul_(update, factors, value=-rate * max(1, rows / columns) ** 0.5)

    def state(self) -> dict[str, Tensor]:
        variances = zip(self._shapes, self.variance, strict=True)
        return super().state() | {f"{name}/variance": part for name, part in variances}


class Plugged(Group):
    """All the parameters, under a plug-in's torch optimizer."""

    STATE = "optimizer"  # its name among a saved run's tensors

    def __init__(
        self, members: Mapping[str, Sequence[nn.Parameter]], groups: list[dict[str, Any]], make: MakeOptimizer
    ) -> None:
        super().__init__(members, 1.0, 0.0)
        self._parameters = [(copies[0], copies[0].data, copies[0].grad) for copies in members.values()]
        self._optimizer = make(groups)
        self._rates = [group["lr"] for group in self._optimizer.param_groups]

    def _descend(self, gradient: Tensor, step: int, rate: float) -> None:
        for group, peak in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = peak * rate
        self._optimizer.step()
        # An optimizer may give a parameter new tensors, which the other replicas would not see.
        for parameter, weight, own_gradient in self._parameters:
            if parameter.data_ptr() != weight.data_ptr():
                parameter.data = weight.copy_(parameter)
            parameter.grad = own_gradient

    def state(self) -> dict[str, Tensor]:
        """A copy, since a torch optimizer makes its tensors as it goes."""
        torch.save(self._optimizer.state_dict(), saved := io.BytesIO())
        return {self.STATE: torch.frombuffer(saved.getbuffer(), dtype=torch.uint8)}

    def restore(self, saved: np.ndarray) -> None:
        self._optimizer.load_state_dict(torch.load(io.BytesIO(saved.tobytes()), "cpu", weights_only=True))


def with_optimizer(train: Mapping[str, Any], plugin: Plugin | None) -> dict[str, Any]:
    """A plug-in's optimizer gets the rates that AdamW would, unless the user asks for Muon's."""
    return ({"optimizer": "adamw"} if plugin and plugin.optimizer else {}) | dict(train)


def make_groups(
    replicas: Sequence[nn.Module], settings: TrainSettings, plugged: MakeOptimizer | None = None
) -> list[list[Group]]:
    """A list of groups for each replica's thread, of about equal cost. The replicas come to share weights."""
    trained = {
        name: [replica.get_parameter(name) for replica in replicas]
        for name, parameter in replicas[0].named_parameters()
        if parameter.requires_grad
    }

    untied = settings.optimizer == "muon" and _TABLE_RATES.keys() <= trained.keys()

    def role(name: str) -> tuple[str, tuple[int, ...]]:
        shape = tuple(trained[name][0].shape)
        if len(shape) != 2:
            return "vector", ()
        if "layers." not in name and "residual." not in name:
            return name if untied and name in _TABLE_RATES else "table", ()
        return ("muon", shape) if settings.optimizer == "muon" else ("matrix", ())

    def rate_and_decay(kind: str) -> tuple[float, float]:
        if kind in ("muon", "matrix"):
            return settings.lr, settings.weight_decay
        decay = 0.0 if kind == "vector" else _TABLE_DECAY * settings.weight_decay
        return settings.adam_lr * _TABLE_RATES.get(kind, 1.0), decay

    if plugged and trained:
        listed: dict[str, dict[str, Any]] = {}
        for name, copies in trained.items():
            rate, decay = rate_and_decay(kind := role(name)[0])
            shown = {"muon": "matrix", "matrix": "matrix", "vector": "vector"}.get(kind, "table")
            own = listed.setdefault(kind, {"params": [], "kind": shown, "lr": rate, "weight_decay": decay})
            own["params"].append(copies[0])
        return [[Plugged(trained, list(listed.values()), plugged)], *([] for _ in replicas[1:])]

    def cost(name: str) -> int:
        weight = trained[name][0]
        return weight.numel() * (1 + (min(weight.shape) // 32 if role(name)[0] == "muon" else 0))

    shares: list[dict[tuple[str, tuple[int, ...]], dict[str, list[nn.Parameter]]]] = [{} for _ in replicas]
    loads = [0] * len(replicas)
    for name in sorted(trained, key=cost, reverse=True):
        thread = loads.index(min(loads))
        loads[thread] += cost(name)
        shares[thread].setdefault(role(name), {})[name] = trained[name]

    def group(kind: str, members: dict[str, list[nn.Parameter]]) -> Group:
        if kind == "muon":
            dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
            return Muon(members, *rate_and_decay(kind), dtype)
        return AdamW(members, *rate_and_decay(kind))

    return [[group(kind, members) for (kind, _), members in share.items()] for share in shares]
