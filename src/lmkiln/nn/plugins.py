"""A user's own modules, from a file that the user names. Nothing else in lmkiln runs foreign code."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import ConfigDict, create_model

from lmkiln.core.spec import Spec, part_of
from lmkiln.errors import UserError, unknown, validated
from lmkiln.nn.layers import Parts
from lmkiln.nn.transformer import Transformer
from lmkiln.system import storage

_PARTS = {"Attention": "attention", "MLP": "mlp", "Norm": "norm", "Residual": "residual", "Embedding": "embed"}

MakeOptimizer = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]  # from groups of parameters


class Plugin(NamedTuple):
    parts: Parts
    optimizer: MakeOptimizer | None
    settings: dict[str, Any]  # all that it has, with their values


def load_plugin(file: str | PathLike[str] | None, settings: Mapping[str, Any] | None = None) -> Plugin | None:
    """The classes that the file itself defines. Each call runs it anew, and puts `settings` into its SETTINGS."""
    if file is None:
        if settings:
            raise UserError(f"The setting plugin.{next(iter(settings))} needs a plug-in file to be given.")
        return None
    name = f"lmkiln_plugin_{storage.digest(str(Path(file).resolve()))}"
    found = importlib.util.spec_from_file_location(name, file)
    if found is None or not Path(file).is_file():
        raise UserError(f"There is no Python file {file} to plug in.")
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))  # a mistake in it shows its own traceback
    classes = {
        title: kind for title, kind in vars(module).items() if isinstance(kind, type) and kind.__module__ == name
    }
    parts = {part: classes[title] for title, part in _PARTS.items() if title in classes}
    if not parts and "Optimizer" not in classes:
        raise UserError(f"{file} defines none of the classes {', '.join(_PARTS)} and Optimizer.")
    declared = getattr(module, "SETTINGS", {})
    declared |= _typed(settings or {}, declared, file)
    return Plugin(parts, classes.get("Optimizer"), declared)


def _typed(given: Mapping[str, Any], defaults: Mapping[str, Any], file: object) -> dict[str, Any]:
    """Each setting takes the type of its default."""
    if not isinstance(defaults, dict) or not all(type(each) in (bool, int, float, str) for each in defaults.values()):
        raise UserError(f"SETTINGS in {file} must be a dictionary of numbers, texts, True and False.")
    for name in given.keys() - defaults.keys():
        if not defaults:
            raise UserError(f'{file} has no settings. To give it {name}, write SETTINGS = {{"{name}": ...}} in it.')
        raise unknown("plugin setting", name, defaults)
    fields: dict[str, Any] = {name: (type(default), default) for name, default in defaults.items()}
    checker = create_model("Settings", __config__=ConfigDict(allow_inf_nan=False), **fields)
    return dict(validated(checker, dict(given), "plugin"))


@torch.no_grad()
def with_plugin(spec: Spec, plugin: Plugin | None, tuning: bool) -> Spec:
    """`spec` with the plug-in's parts, their tensors and their settings."""
    if plugin is None or not plugin.parts:
        return spec
    if tuning and set(plugin.parts) != set(spec.plugins):
        raise UserError("With --from, the architecture is that model's own. A plug-in can replace only its optimizer.")
    spec = spec.replace(plugins=tuple(plugin.parts), plugin_settings=tuple(plugin.settings.items()))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = Transformer(spec, 0, plugin.parts).eval()
        for weight in model.parameters():  # a part that starts at zero would hide what it reads
            weight.add_(torch.randn_like(weight), alpha=0.05)
        tokens = torch.randint(spec.vocab_size, (2, min(12, spec.context)))
    shared = tokens.shape[1] // 2
    other = torch.cat([tokens[:, :shared], (tokens[:, shared:] + 1) % spec.vocab_size], dim=1)
    if spec.causal and not torch.allclose(model.hidden(tokens)[:, :shared], model.hidden(other)[:, :shared], atol=1e-5):
        raise UserError("The plug-in lets a token see later ones, so its loss would mean nothing. Make it causal.")
    tensors = [
        (name, tuple(tensor.shape)) for name, tensor in model.state_dict().items() if part_of(name) in plugin.parts
    ]
    return spec.replace(plugin_tensors=tensors)
