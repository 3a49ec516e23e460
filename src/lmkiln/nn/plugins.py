"""A user's own modules, from a file that the user names. Nothing else in lmkiln runs foreign code."""

import importlib.util
import sys
from os import PathLike
from pathlib import Path

import torch

from lmkiln.core.spec import Spec, part_of
from lmkiln.errors import UserError
from lmkiln.nn.layers import Parts
from lmkiln.nn.transformer import Transformer
from lmkiln.system import storage

_CLASSES = {"Attention": "attention", "MLP": "mlp", "Norm": "norm", "Residual": "residual"}


def load_plugin(file: str | PathLike[str] | None) -> Parts | None:
    """The classes that the file itself defines under the names Attention, MLP, Norm and Residual."""
    if file is None:
        return None
    name = f"lmkiln_plugin_{storage.digest(str(Path(file).resolve()))}"
    found = importlib.util.spec_from_file_location(name, file)
    if found is None or not Path(file).is_file():
        raise UserError(f"There is no Python file {file} to plug in.")
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))  # a mistake in it shows its own traceback
    classes = {part: getattr(module, title, None) for title, part in _CLASSES.items()}
    parts = {part: kind for part, kind in classes.items() if isinstance(kind, type) and kind.__module__ == name}
    if not parts:
        raise UserError(f"{file} defines none of the classes {', '.join(_CLASSES)}.")
    return parts


@torch.no_grad()
def with_plugin(spec: Spec, plugin: Parts) -> Spec:
    """`spec` with the plug-in's parts and their tensors."""
    spec = spec.replace(plugins=tuple(plugin))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = Transformer(spec, 0, plugin).eval()
        for weight in model.parameters():  # a part that starts at zero would hide what it reads
            weight.add_(torch.randn_like(weight), alpha=0.05)
        tokens = torch.randint(spec.vocab_size, (2, min(12, spec.context)))
    shared = tokens.shape[1] // 2
    other = torch.cat([tokens[:, :shared], (tokens[:, shared:] + 1) % spec.vocab_size], dim=1)
    if spec.causal and not torch.allclose(model.hidden(tokens)[:, :shared], model.hidden(other)[:, :shared], atol=1e-5):
        raise UserError("The plug-in lets a token see later ones, so its loss would mean nothing. Make it causal.")
    tensors = [(name, tuple(tensor.shape)) for name, tensor in model.state_dict().items() if part_of(name) in plugin]
    return spec.replace(plugin_tensors=tensors)
