"""Bark's three models and its codec, from a transformers folder or from Suno's own files."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.core.checkpoint import Checkpoint, Manifest, read_json
from lmkiln.core.presets import make_spec
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.core.weights import Weights
from lmkiln.errors import UserError, reading
from lmkiln.formats import hub
from lmkiln.formats.huggingface import read_weights
from lmkiln.formats.layout import Layout
from lmkiln.formats.preset_layouts import BARK, NANOGPT
from lmkiln.formats.settings import Settings
from lmkiln.formats.torch_files import open_torch_files, unwrapped
from lmkiln.speech.codec import Codec, open_codec, stored_codec
from lmkiln.speech.stages import CODEBOOKS, NEEDS

_TEXT_TOKENIZER = "google-bert/bert-base-multilingual-cased"
_CODEC = "facebook/encodec_24khz"
# Our stage -> its prefix in transformers, and Suno's file.
_STAGES = {
    "semantic": ("semantic", "text"),
    "coarse": ("coarse_acoustics", "coarse"),
    "fine": ("fine_acoustics", "fine"),
}


@dataclass(frozen=True)
class BarkFiles:
    folder: Path
    stages: Mapping[str, Checkpoint]
    fine_heads: np.ndarray  # (codebooks after the first, outputs, width)
    tokenizer: Tokenizer
    codec: Callable[[], Codec]


def open_bark(name: str, codec: str | None = None) -> BarkFiles:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if not hub.full_id(name):
            raise UserError(f"There is no Bark model at {name}. Name a folder or a hub id, such as suno/bark-small.")
        folder = hub.fetch(name)
    local = folder / "tokenizer.json"
    with reading(name, "a Bark model"):
        if (folder / "config.json").exists():
            config, everything = read_json(folder / "config.json"), read_weights(folder)
            Settings(config, f"{name}/config.json").choice("model_type", ["bark"])
            parts = {
                stage: (everything.under(f"{prefix}."), config[f"{prefix}_config"]["num_heads"])
                for stage, (prefix, _) in _STAGES.items()
            }
            layout, tables = BARK, "input_embeds_layers"
            opener = (
                (lambda: open_codec(codec))
                if codec
                else lambda: stored_codec(config["codec_config"], everything.under("codec_model."))
            )
        else:
            parts = {stage: _suno_file(folder, file) for stage, (_, file) in _STAGES.items()}
            layout, tables, opener = NANOGPT, "transformer.wtes", lambda: open_codec(codec or _CODEC)
        tokenizer = Tokenizer.from_file(local if local.exists() else hub.fetch_file(_TEXT_TOKENIZER, "tokenizer.json"))
        fine, heads = _stacked_tables(parts["fine"][0], layout, tables, name)
        parts["fine"] = fine, parts["fine"][1]
        stages = {stage: _stage(stage, *part, layout, tokenizer, name) for stage, part in parts.items()}
    return BarkFiles(folder, stages, heads, tokenizer, opener)


def _suno_file(folder: Path, name: str) -> tuple[Weights, int]:
    paths = [path for path in (folder / f"{name}.pt", folder / f"{name}_2.pt") if path.exists()]
    if not paths:
        raise UserError(f"{folder} has neither config.json nor Suno's {name}.pt, so it is not a Bark model.")
    weights, arguments = open_torch_files(paths[:1])
    return unwrapped(weights), arguments["n_head"]


def _stacked_tables(theirs: Weights, layout: Layout, tables: str, source: str) -> tuple[Weights, np.ndarray]:
    """The fine model's table for each codebook as one, and its heads. Of a tied pair, a file may hold only one."""

    def either(*choices: str) -> str:
        name = next((choice for choice in choices if choice in theirs), choices[0])
        theirs.require(name, None, source)
        return name

    pairs = [(f"{tables}.{book}.weight", f"lm_heads.{book - 1}.weight") for book in range(CODEBOOKS)]
    parts, heads = [either(*pair) for pair in pairs], np.stack([theirs[either(*pair[::-1])] for pair in pairs[1:]])
    stacked, (rows, width) = f"{layout.modules['embed']}.weight", theirs.shapes[parts[0]]
    shapes = {name: shape for name, shape in theirs.shapes.items() if not name.startswith((tables, "lm_heads."))}

    def read(name: str) -> np.ndarray:
        return np.concatenate([theirs[part] for part in parts]) if name == stacked else theirs.read(name)

    return Weights(shapes | {stacked: (CODEBOOKS * rows, width)}, read, theirs.identity), heads


def _stage(stage: str, theirs: Weights, heads: int, layout: Layout, tokenizer: Tokenizer, name: str) -> Checkpoint:
    source, fine = f"{name} ({stage})", stage == "fine"

    def shape(module: str) -> tuple[int, ...]:
        return theirs.require(f"{layout.modules[module]}.weight", None, source)

    settings: dict[str, Any] = {
        "vocab_size": shape("embed")[0],
        "width": shape("embed")[1],
        "context": shape("positions")[0],
    }
    settings |= {"causal": False, "tied": True} if fine else {"output_vocab_size": shape("head")[0]}
    settings |= {
        "layers": layout.count_layers(theirs),
        "bias": any(re.search(rf"{layout.modules['mlp.up']}\.bias$", name) for name in theirs),
        "norm_bias": f"{layout.modules['norm']}.bias" in theirs,
    }
    spec = make_spec("bark", heads=heads, **settings)
    for setting, least in NEEDS[stage].items():
        if getattr(spec, setting) < least:
            raise UserError(f"{source} has a {setting} of {getattr(spec, setting)}, and Bark needs {least}.")
    weights = layout.to_ours(spec, theirs, source)
    return Checkpoint(
        source, Manifest(model=spec), tokenizer, Weights(weights.shapes, weights.read, f"{weights.identity} {stage}")
    )
