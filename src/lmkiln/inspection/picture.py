"""A capture as one PNG."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure, SubFigure

from lmkiln.errors import UserError
from lmkiln.inspection.capture import Capture
from lmkiln.system.fonts import fonts_for

log = logging.getLogger(__name__)

_LABELLED_TOKENS = 48  # more labels than this would overlap


def _chosen(number: int | None, numbers: Sequence[int], what: str) -> Sequence[int]:
    if number is not None and number not in numbers:
        whole = list(numbers) == list(range(len(numbers)))
        known = f"has 0 to {len(numbers) - 1}" if whole else f"attends in {', '.join(map(str, numbers))}"
        raise UserError(f"There is no {what} {number} to show: this model {known}.")
    return numbers if number is None else [number]


def _draw_heads(
    figure: SubFigure, maps: np.ndarray, layers: Sequence[int], heads: Sequence[int], labels: list[str]
) -> None:
    """Many heads go into one image: an Axes for each would take seconds."""
    count, shade = len(labels), PowerNorm(0.5, 0, 1)
    if len(layers) * len(heads) <= 16 and count <= _LABELLED_TOKENS:
        columns = min(len(layers) * len(heads), len(heads) if 1 < len(heads) <= 4 else 4)
        cells = [(layer, head) for layer in layers for head in heads]
        for place, (layer, head) in enumerate(cells, 1):
            axes = figure.add_subplot(-(-len(cells) // columns), columns, place)
            axes.imshow(maps[layers.index(layer), head], cmap="Blues", norm=shade)
            axes.set_title(f"layer {layer}, head {head}", fontsize=9)
            size = min(10, 420 / columns / count)
            axes.set_xticks(range(count), labels, rotation=90, fontsize=size)
            axes.set_yticks(range(count), labels, fontsize=size)
        return
    edges = np.unique(np.arange(side := 1200 // max(len(layers), len(heads))) * count // side)
    small = np.maximum.reduceat(np.maximum.reduceat(maps[:, heads], edges, axis=2), edges, axis=3)
    gap = max(1, len(edges) // 16)
    tiles, step = (np.pad(small, [(0, 0), (0, 0), (0, gap), (0, gap)], constant_values=np.nan), len(edges) + gap)
    axes = figure.add_subplot()
    axes.imshow(tiles.swapaxes(1, 2).reshape(len(layers) * step, -1), cmap="Blues", norm=shade, interpolation="nearest")
    axes.set_xticks(np.arange(len(heads)) * step + len(edges) / 2, map(str, heads))
    axes.set_yticks(np.arange(len(layers)) * step + len(edges) / 2, map(str, layers))
    axes.set(xlabel="head", ylabel="layer", title="Attention: each row of a tile is a token, looking at its columns")


def draw(
    seen: Capture,
    labels: list[str],
    depth: tuple[list[str], list[str], np.ndarray],
    layer: int | None,
    head: int | None,
    path: Path,
) -> None:
    layers, heads = (
        _chosen(layer, seen.attention_layers, "layer"),
        _chosen(head, range(seen.attention.shape[1]), "head"),
    )
    families, missing = fonts_for("".join(labels))
    if missing:
        log.warning(f"No installed font has {''.join(sorted(missing)[:5])}. An .html file uses the browser's.")
    with (
        rc_context({"font.family": families, "text.parse_math": False}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(12, 15), dpi=110, layout="constrained")
        top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=(3, 1))[:, 0]
        if layers:
            _draw_heads(top, seen.attention[list(map(seen.attention_layers.index, layers))], layers, heads, labels)
        readers, sources, weights = depth
        surprise, sizes, *rest = bottom.subplots(1, 2 + bool(readers), width_ratios=[2, 1, 1.2][: 2 + bool(readers)])
        surprise.bar(range(len(labels)), seen.surprise, width=0.85)
        surprise.set(title="Surprise (bits)", xlim=(-1, len(labels)))
        if len(labels) <= _LABELLED_TOKENS:
            surprise.set_xticks(range(len(labels)), labels, rotation=90, fontsize=8)
        sizes.plot(np.median(seen.hidden_sizes, axis=1), "o-")
        sizes.set(title="Hidden-state size (median RMS)", xlabel="layers passed", ylim=(0, None))
        for axes in rest:
            axes.imshow(weights, cmap="Blues", vmin=0, vmax=1, aspect="auto")
            gates = [f", gate {gate:.2f}" for gate in seen.gates.values()] or [""] * len(readers)
            axes.set_yticks(range(len(readers)), map(str.__add__, readers, gates), fontsize=7)
            axes.set_xticks(range(len(sources)), sources, rotation=90, fontsize=7)
            axes.set(title="Weights over depth")
        figure.savefig(path, format="png")
