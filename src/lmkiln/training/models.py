"""The model that a run starts with."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from lmkiln.core.checkpoint import Checkpoint
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.nn import Transformer
from lmkiln.nn.devices import DTYPES
from lmkiln.nn.layers import Parts
from lmkiln.nn.lora import Adapted, FloatMatrix, FrozenMatrix
from lmkiln.training.frozen import int8_matrices
from lmkiln.training.plan import RunPlan

_LAST_MATRICES = ("attention.out", "conv.out", "deltanet.out", "mlp.down")


def new_model(spec: Spec, seed: int, plugin: Parts | None = None) -> Transformer:
    """Each sublayer, and the head, starts by adding nothing. That lets the rates be high from the first steps."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = Transformer(spec, seed, plugin)
    silent = ("_output_norm.weight",) if spec.output_norms else tuple(f".{last}.weight" for last in _LAST_MATRICES)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(silent) or name == "head.weight":
                weight.zero_()
    return model


def base_weights(spec: Spec, base: Checkpoint) -> Weights:
    """With zeros for what the base lacks, and for a classifier's directions. The task sets those."""
    shapes = spec.tensors()
    own = {
        name for name, shape in shapes.items() if name == "classifier.weight" or base.weights.shapes.get(name) != shape
    }
    return Weights(shapes, lambda name: np.zeros(shapes[name]) if name in own else base.weights.read(name))


def starting_model(plan: RunPlan, base: Checkpoint | None, plugin: Parts | None, device: torch.device) -> Transformer:
    if base is None:
        return new_model(plan.spec, plan.settings.seed, plugin)
    weights = base_weights(plan.spec, base)
    if not plan.lora:
        return Transformer.from_weights(plan.spec, weights, plugin)
    spec, settings = plan.spec, plan.settings
    # Adapters alone cannot make a model write special tokens that it has never seen.
    learns_tables = plan.tokenizer.special_tokens.ends != base.tokenizer.special_tokens.ends
    names = [name for name, tensor in spec.tensor_specs().items() if tensor.part and len(tensor.shape) == 2]
    matrices: Mapping[str, FrozenMatrix] = {}
    if settings.frozen == "int8" and device.type == "cpu":
        head = [spec.head_name] if plan.manifest.writes and not learns_tables else []
        matrices = int8_matrices(weights, names + head, plan.sources["base"], settings.precision)
    model = Transformer.from_weights(spec, weights, plugin, without=() if plugin else names).requires_grad_(False)
    model.frozen_head = matrices.get(spec.head_name)
    if model.frozen_head and settings.precision == "bf16":
        model.embed.bfloat16()
    generator, dtype = torch.Generator().manual_seed(settings.seed), DTYPES[settings.precision]
    for name, linear in list(model.layers.named_modules(prefix="layers")):
        if isinstance(linear, nn.Linear):
            matrix = matrices.get(f"{name}.weight") or FloatMatrix(torch.tensor(weights[f"{name}.weight"], dtype=dtype))
            adapted = spec.layers - int(name.split(".")[1]) <= (settings.lora_layers or spec.layers)
            model.set_submodule(name, Adapted(matrix, linear.bias, plan.lora if adapted else 0, generator))
    if learns_tables:
        model.embed.requires_grad_(True)
        model.head_weight.requires_grad_(True)
    return model
