"""The model that a run starts from, and what it is then asked to make smaller."""

import numpy as np
import torch
import torch.nn.functional as F

from lmkiln.checkpoint import Checkpoint
from lmkiln.data.batches import Batch
from lmkiln.nn import Transformer
from lmkiln.nn.devices import DTYPES
from lmkiln.nn.layers import Parts
from lmkiln.nn.lora import add_adapters
from lmkiln.spec import IGNORED, Spec
from lmkiln.training.job import Material, Plan, Record
from lmkiln.training.objective import Likeness, Objective


def new_model(spec: Spec, seed: int, plugin: Parts | None = None) -> Transformer:
    """Each sublayer, and the head, starts by adding nothing. That lets the rates be high from the first steps."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = Transformer(spec, seed, plugin)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith((".attention.out.weight", ".mlp.down.weight")) or name == "head.weight":
                weight.zero_()
    return model


def make_objective(
    record: Record, plan: Plan, material: Material, base: Checkpoint | None, plugin: Parts | None
) -> Objective:
    spec, settings = plan.manifest.model, plan.settings
    model = (
        new_model(spec, settings.seed, plugin) if base is None else Transformer.from_weights(spec, base.weights, plugin)
    )
    if record.lora:
        add_adapters(model, record.lora, DTYPES[settings.precision], settings.seed)
        # Adapters alone cannot make a model write markers that it has never seen.
        if base and plan.tokenizer.markers.ends != base.tokenizer.markers.ends:
            model.embed.requires_grad_(True)
            model.head_weight.requires_grad_(True)
    if record.task != "embed":
        return Objective(model, settings.label_smoothing)
    if base and model.embed.weight.numel() > 5e6:  # most of the encoder, and few of its rows would see any data
        model.embed.requires_grad_(False)
    objective = Likeness(model, settings.label_smoothing, plan.manifest.pooling.mode, None, material.scored)
    if material.class_members is not None:
        objective.classes = torch.nn.Parameter(
            _class_directions(objective, material.class_members, base is None, settings.seed)
        )
    return objective


@torch.no_grad()
def _class_directions(objective: Likeness, members: Batch, fresh: bool, seed: int) -> torch.Tensor:
    """Where a trained model already puts each class. Random directions would first undo what it knows."""
    shape = (int(members.targets.max()) + 1, objective.model.spec.width)
    if fresh:
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.1
    sums = torch.zeros(shape)
    objective.eval()
    for rows in np.array_split(np.arange(len(members.tokens)), 1 + members.tokens.size // 4096):
        tokens, targets, segments = (torch.from_numpy(part[rows]) for part in members)  # type: ignore[index]
        vectors, firsts = objective.vectors(tokens, segments)
        classes = targets.flatten()[firsts]
        sums.index_add_(0, classes[classes != IGNORED], vectors[classes != IGNORED])
    objective.train()
    return F.normalize(sums)
