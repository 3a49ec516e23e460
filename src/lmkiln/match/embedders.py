"""An embedder as matching uses it, with its cosines on a scale that all embedders share."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from lmkiln.model import Model
from lmkiln.system import storage

# Each pair asks one thing, and no two pairs are about the same. They show where an embedder puts both cases.
_PROBES = (
    ("How do volcanoes form?", "what makes a volcano come about"),
    ("My knee hurts when I run.", "jogging gives me pain in the knee"),
    ("What is a good recipe for lentil soup?", "how should I cook soup with lentils"),
    ("When does the train to the coast leave?", "departure time of the seaside train"),
    ("Who won the chess tournament?", "which player came first at the chess contest"),
    ("How often should I water my plants?", "do houseplants need watering every day"),
    ("Why is my printer so slow?", "printing takes ages"),
    ("Where can I learn to play the violin?", "looking for violin lessons"),
)
_PARAPHRASE = 0.77  # what a pair of them gets from the usual encoders, above their cosine for unrelated texts


class Embedder:
    def __init__(self, model: Model) -> None:
        self.model, weights = model, model.checkpoint.weights.identity
        code = storage.source_code("cpu", "core", "formats", "jit", "engine/embedding.py")
        settings = (model.spec, model.checkpoint.manifest.pooling, model.runtime.precision)
        self.identity = weights and storage.digest(weights, settings, code)  # None if its vectors cannot be cached
        stored, asked = zip(*_PROBES, strict=True)
        cosines = self.asked(asked) @ self.stored(stored).T
        self._floor = float(np.clip(cosines[~np.eye(len(cosines), dtype=bool)].mean(), 0, 0.99))
        # An encoder that knows only its own data makes nothing of the probes, and is not stretched for that.
        self._span = max(float(np.diag(cosines).mean() - self._floor) / _PARAPHRASE, 0.5 * (1 - self._floor))
        if self._floor < 0.5:
            self._span = max(self._span, 1 - self._floor)

    def _embed(self, texts: Sequence[str], prompt_name: str) -> np.ndarray:
        return self.model.embed([unicodedata.normalize("NFC", text) for text in texts], True, prompt_name=prompt_name)

    def asked(self, texts: Sequence[str]) -> np.ndarray:
        return self._embed(texts, "query")

    def stored(self, texts: Sequence[str]) -> np.ndarray:
        return self._embed(texts, "document")

    def scaled(self, cosines: np.ndarray) -> np.ndarray:
        """About 0 for unrelated texts, and 0.77 for one that says the same in other words."""
        return np.asarray((cosines - self._floor) / self._span)
