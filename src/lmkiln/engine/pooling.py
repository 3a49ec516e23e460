"""What a model makes of whole texts: their vectors, a pretrained classifier's scores, and a cross-encoder's."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lmkiln.core.checkpoint import Checkpoint
from lmkiln.core.dense import DenseStages
from lmkiln.engine.embedding import Embedded, Splitter, embed_texts, unit
from lmkiln.engine.ranking import PairFrame, Ranked, rank
from lmkiln.engine.scheduler import Scheduler
from lmkiln.errors import UserError


def sigmoid(scores: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -scores)))


class Pooler:
    def __init__(self, checkpoint: Checkpoint, name: str, checked_ids: Callable[[Any], list[int]]) -> None:
        self._checkpoint, self._name, self._checked_ids = checkpoint, name, checked_ids
        self._spec, self._manifest = checkpoint.spec, checkpoint.manifest
        self.dimensions = min(self._spec.vector_width, self._manifest.pooling.dimensions or self._spec.vector_width)

    @cached_property
    def _dense(self) -> DenseStages:
        return DenseStages("dense", self._spec.dense, self._checkpoint.weights, self._spec.norm_eps)

    @cached_property
    def _scorer(self) -> DenseStages:
        return DenseStages("scorer", self._spec.scorer, self._checkpoint.weights, self._spec.norm_eps)

    @cached_property
    def class_directions(self) -> np.ndarray:
        return unit(self._checkpoint.weights["classifier.weight"])

    def _splitter(self, prompt_name: str | None) -> Splitter:
        return Splitter(self._checkpoint.tokenizer, self._manifest.pooling, self._spec.context, prompt_name)

    def embed(
        self,
        scheduler: Scheduler,
        texts: Sequence[Any],
        normalize: bool | None,
        prompt_name: str | None,
        truncate: bool,
    ) -> Embedded:
        if self._manifest.reranks:
            raise UserError(f"{self._name} is a cross-encoder: it scores pairs with rerank, and has no vectors.")
        splitter = self._splitter(prompt_name)
        return embed_texts(
            scheduler, splitter, texts, self._checked_ids, self.dimensions, normalize, truncate, self._dense
        )

    def label_scores(self, scheduler: Scheduler, texts: Sequence[str]) -> np.ndarray:
        """(texts, labels), before any softmax."""
        labels = len(self._manifest.labels.names)
        return embed_texts(
            scheduler, self._splitter(None), texts, self._checked_ids, labels, False, False, self._scorer
        ).vectors

    def rank(self, scheduler: Scheduler, pairs: Sequence[tuple[str, str]], truncate: bool) -> Ranked:
        if not self._manifest.reranks:
            raise UserError(
                f"{self._name} is not a cross-encoder. Load one, such as cross-encoder/ms-marco-MiniLM-L6-v2, or train "
                "one with --task rerank."
            )
        if not all(isinstance(text, str) for pair in pairs for text in pair):
            raise UserError("Give a query, and a list of texts.")
        frame = PairFrame(self._checkpoint.tokenizer, self._manifest)
        scores, tokens = rank(scheduler, frame, self._manifest.pooling.mode, self._scorer, pairs, truncate)
        return Ranked(sigmoid(scores) if self._manifest.labels.activation == "sigmoid" else scores, tokens)
