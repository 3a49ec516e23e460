"""A capture for people: a page that works offline and in notebooks, or a picture."""

import base64
import html
import json
import zlib
from dataclasses import dataclass
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.core.spec import Spec
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError
from lmkiln.inspection import capture
from lmkiln.inspection.capture import Capture
from lmkiln.inspection.labels import TokenLabel, token_labels
from lmkiln.nn.devices import cpu_threads
from lmkiln.system import storage

if TYPE_CHECKING:
    from lmkiln.model import Model

_THUMBNAIL = 40  # cells along each side of a head's small picture
STATIC = files("lmkiln.inspection") / "static"


def destination(path: str | PathLike[str]) -> Path:
    if Path(path).suffix.lower() not in (".html", ".htm", ".png"):
        raise UserError(f"{path} must end in .html or .png.")
    return storage.unused_path(path)


def _packed(weights: np.ndarray) -> str:
    """A byte for each weight, on a square-root scale that keeps small ones apart; deflated."""
    return base64.b64encode(zlib.compress(np.rint(np.sqrt(weights) * 255).astype(np.uint8).tobytes(), 3)).decode()


def _rounded(values: np.ndarray) -> Any:
    return np.where(np.isfinite(values), values.astype(np.float64).round(4), None).tolist()  # type: ignore[call-overload]


@dataclass(frozen=True, repr=False)
class Inspection(Capture):
    """Made by `Model.inspect`."""

    tokens: list[str]
    labels: list[TokenLabel]
    title: str
    spec: Spec
    tokenizer: Tokenizer

    def depth_table(self) -> tuple[list[str], list[str], np.ndarray]:
        """Readers, sources, and the mean weight that each reader gives each source; NaN where it has none."""
        wiring = self.spec.wiring
        sources = list(dict.fromkeys(name for index in self.depth_weights for name in wiring.source_names(index)))
        means = np.full((len(self.depth_weights), len(sources)), np.nan)
        for row, (index, weights) in zip(means, self.depth_weights.items(), strict=True):
            row[[sources.index(name) for name in wiring.source_names(index)]] = weights.mean(axis=0)
        return list(map(wiring.name, self.depth_weights)), sources, means

    def payload(self) -> dict[str, Any]:
        """What inspect.js shows. A head is unpacked only when it is looked at, which keeps the page quick."""
        count, (readers, sources, means) = len(self.tokens), self.depth_table()
        edges = np.unique(np.arange(_THUMBNAIL) * count // _THUMBNAIL)
        thumbnails = np.maximum.reduceat(np.maximum.reduceat(self.attention, edges, axis=2), edges, axis=3)
        return {
            "title": self.title,
            "tokens": self.tokens,
            "labels": [label._asdict() for label in self.labels],
            "causal": self.spec.causal,
            "attention": [[_packed(head) for head in layer] for layer in self.attention],
            "attentionLayers": self.attention_layers,
            "thumbnails": {"size": len(edges), "data": _packed(thumbnails)},
            "surprise": _rounded(self.surprise),
            "hiddenSizes": _rounded(self.hidden_sizes),
            "predictions": self.predictions.tolist(),
            "probabilities": _rounded(self.probabilities),
            "spellings": {token: self.tokenizer.readable([token])[0] for token in np.unique(self.predictions).tolist()},
            "depth": {
                "readers": readers,
                "sources": sources,
                "weights": _rounded(means),
                "gates": list(self.gates.values()),
            },
        }

    def to_html(self) -> str:
        # With "<" escaped, no text can end the script element that holds it.
        data = json.dumps(self.payload(), separators=(",", ":")).replace("<", "\\u003c")
        style, script = ((STATIC / name).read_text("utf-8") for name in ("inspect.css", "inspect.js"))
        return (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>Inside {html.escape(self.title)}</title><style>{style}</style>"
            f'<body class="inspect-page"><h1>Inside {html.escape(self.title)}</h1><main></main>'
            f'<script type="application/json" id="data">{data}</script><script type="module">{script}\n'
            'showInspection(document.querySelector("main"), JSON.parse(document.getElementById("data").textContent));'
            "</script></html>\n"
        )

    def _repr_html_(self) -> str:
        page = html.escape(self.to_html())
        return f'<iframe sandbox="allow-scripts" style="width:100%;height:900px;border:0" srcdoc="{page}"></iframe>'

    def __repr__(self) -> str:
        return f"<lmkiln.Inspection of {self.title}: {len(self.tokens)} tokens>"

    def save(self, path: str | PathLike[str], layer: int | None = None, head: int | None = None) -> None:
        """Write a new .html or .png file. A picture can be narrowed to one `layer` or `head`."""
        path = destination(path)
        if path.suffix.lower() != ".png":
            storage.write_text(path, self.to_html())
            return
        from lmkiln.inspection.picture import draw

        with storage.replacing(path) as partial:
            draw(self, list(map(str, self.labels)), self.depth_table(), layer, head, partial)


def attention(model: "Model", tokens: list[int]) -> np.ndarray:
    capture.check_length(model.spec, len(tokens))
    with cpu_threads(model.runtime.threads):
        return capture.attention_maps(capture.trace(model.module, tokens), model.spec, len(tokens))


def inspect(model: "Model", tokens: list[int]) -> Inspection:
    capture.check_length(model.spec, len(tokens))
    with cpu_threads(model.runtime.threads):
        seen = vars(capture.capture(model.module, tokens, model.checkpoint.manifest.writes))
    readable, labels = model.tokenizer.readable(tokens), token_labels(model.tokenizer, tokens)
    return Inspection(
        **seen, tokens=readable, labels=labels, title=model.short_name, spec=model.spec, tokenizer=model.tokenizer
    )
