"""State dicts saved by torch. They are read with `weights_only`, so a file cannot run code."""

import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.core.checkpoint import Checkpoint, Manifest
from lmkiln.core.presets import get_preset, make_spec
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.core.weights import Weights, file_identity, open_safetensors
from lmkiln.errors import UserError, reading, unknown
from lmkiln.formats import preset_layouts

_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")
_CONTAINERS = ("model", "state_dict", "model_state_dict", "model_state")
_LAYOUTS = {
    "rotary": preset_layouts.ROTARY,
    "gated": preset_layouts.GATED,
    "bark": preset_layouts.NANOGPT,
    "gpt2": preset_layouts.NANOGPT,
}


def open_torch_files(paths: Sequence[Path]) -> tuple[Weights, Mapping[str, Any]]:
    """The tensors, and the `model_args` that nanoGPT and Bark store beside them."""
    import torch

    # Training loops leave NumPy scalars in checkpoints, under NumPy 1's or NumPy 2's name.
    scalar = np.float64(0).__reduce__()[0]
    harmless: list[Any] = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype]
    harmless += [type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")]
    tensors: dict[str, Any] = {}
    arguments = {}
    for path in paths:
        with reading(path, "a torch state dict"), torch.serialization.safe_globals(harmless):
            try:
                saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            except pickle.UnpicklingError:
                raise UserError(
                    f"{path} is damaged or holds Python objects, which lmkiln never loads. "
                    "Save model.state_dict() on its own."
                ) from None
            state = next((saved[key] for key in _CONTAINERS if isinstance(saved.get(key), Mapping)), saved)
            tensors |= {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
            arguments = dict(saved.get("model_args") or {})
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    identity = "\n".join(map(file_identity, paths))
    return Weights(shapes, lambda name: tensors[name].detach().float().numpy(), identity), arguments


def unwrapped(weights: Weights) -> Weights:
    """Without the prefixes that DDP and torch.compile add."""
    return weights.renamed(lambda name: _WRAPPERS.sub("", name))


def read_state_dict(path: Path, preset: str, tokenizer: Tokenizer, settings: Mapping[str, Any]) -> Checkpoint:
    """Sizes are read from the shapes. What they cannot reveal must be in `settings` or in the file."""
    if preset not in _LAYOUTS:
        raise unknown("preset for import", preset, _LAYOUTS)
    theirs, arguments = (open_safetensors([path]), {}) if path.suffix == ".safetensors" else open_torch_files([path])
    theirs = unwrapped(theirs)
    found = _revealed(preset, theirs, path) | ({"heads": arguments["n_head"]} if "n_head" in arguments else {})
    given = found | dict(settings)
    required = ["heads", "context"] + (["block_size"] if given.get("residual") == "gated" else [])
    if missing := [name for name in required if name not in given]:
        flags = " and ".join(f"--model.{name} N" for name in missing)
        raise UserError(f"The shapes in {path} do not reveal {' or '.join(missing)}. Give {flags}.")
    spec = make_spec(preset, **given)
    if spec.tied and not found["tied"]:
        raise UserError(f"The head in {path} differs from its embeddings, so it cannot be tied.")
    if tokenizer.size > spec.vocab_size:
        raise UserError(f"The tokenizer has {tokenizer.size} ids, but the model only {spec.vocab_size}.")
    layout = preset_layouts.gated_layout(spec) if preset == "gated" else _LAYOUTS[preset]
    manifest = Manifest(model=spec, special_tokens=tokenizer.special_tokens, sampling=get_preset(preset).sampling)
    return Checkpoint(str(path), manifest, tokenizer, layout.to_ours(spec, theirs, path))


def _revealed(preset: str, theirs: Weights, source: Path) -> dict[str, Any]:
    layout = _LAYOUTS[preset]
    first = layout.layer.format(0)

    def matrix(module: str, prefix: str = "") -> tuple[str, int, int]:
        name = f"{prefix}{layout.modules[module]}.weight"
        rows, columns = (*theirs.require(name, None, source), 0, 0)[:2]
        return name, rows, columns

    embed, vocab_size, width = matrix("embed")
    found: dict[str, Any] = {"vocab_size": vocab_size, "width": width, "mlp_width": matrix("mlp.down", first)[2]}
    found["layers"] = layout.count_layers(theirs)
    found["tied"] = preset != "bark"
    if preset == "bark" or f"{layout.modules['head']}.weight" in theirs:
        head, found["output_vocab_size"], _ = matrix("head")
        found["tied"] = found["tied"] and np.array_equal(theirs[head], theirs[embed])
    if preset != "rotary":
        found["context"] = matrix("positions")[1]
    elif "rope.cos_cached" in theirs:  # (1, 1, context, head size)
        *_, found["context"], head_size = theirs.shapes["rope.cos_cached"]
        found["head_size"] = head_size  # checks the heads that the user gives
    if preset == "gated":
        found["residual"] = "gated" if any(".res_a." in name for name in theirs) else "standard"
    if preset in ("bark", "gpt2"):  # nanoGPT's block: exact GELU, and all biases or none
        found |= {"mlp": "gelu", "bias": any(name.endswith(("ln_f.bias", "c_fc.bias")) for name in theirs)}
    return found
