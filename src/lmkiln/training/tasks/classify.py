"""Learning to label texts: an encoder, a direction for each class, and probabilities that are calibrated."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from lmkiln.core import encoders
from lmkiln.core.checkpoint import Labels, Manifest
from lmkiln.errors import UserError
from lmkiln.evaluation.classification import calibration_error, fit_sharpness, probabilities
from lmkiln.model import Model
from lmkiln.readers.layouts.answered import read_answered
from lmkiln.readers.sources import Source
from lmkiln.training.plan import RunPlan
from lmkiln.training.planner import Planner
from lmkiln.training.scoring import Scored
from lmkiln.training.step import StepRunner
from lmkiln.training.tasks.embed import EmbedTask, Row
from lmkiln.training.vector_losses import ClassLoss

_MOST_HELD_OUT = 400  # enough to find the sharpness to about a twentieth
_MOST_CLASSES = 10_000


class ClassifyTask(EmbedTask):
    name = "classify"

    @property
    def _spared(self) -> int:
        return super()._spared if self.scored else min(_MOST_HELD_OUT, self._questions // 10)

    def _read(self, source: Source, first: bool) -> list[Row]:
        rows = read_answered(source)
        if first:
            labels = dict.fromkeys(row.answer for row in rows)
            if not 2 <= len(labels) <= _MOST_CLASSES:
                raise UserError(
                    f"A classifier takes 2 to {_MOST_CLASSES:,} labels, and the data has {len(labels):,}. "
                    "To learn to write the texts instead, pass --task lm."
                )
            self._classes, self._questions = {label: number for number, label in enumerate(labels)}, len(rows)
        if unknown := next((row for row in rows if row.answer not in self._classes), None):
            raise UserError(f"{unknown.source}: the label {unknown.answer[:60]!r} is not in the training data.")
        return [([row.question], self._classes[row.answer]) for row in rows]

    def default_base(self) -> str:
        return (
            encoders.FAST_ENGLISH
            if encoders.is_english([texts[0] for texts, _ in self._rows])
            else encoders.FAST_MULTILINGUAL
        )

    def plan(self, planner: Planner) -> RunPlan:
        # The base has no classes, so there is nothing to compare with it or to fall back on.
        plan = super().plan(planner.fixing(keep="last"))
        labelled = {
            "model": plan.spec.replace(classes=len(self._classes)),
            "labels": Labels(names=tuple(self._classes)),
        }
        data = plan.data.model_copy(update={"held_out": not self._held_out})
        return plan.replace(manifest=plan.manifest.model_copy(update=labelled), data=data)

    def prepare(self, plan: RunPlan) -> None:
        super().prepare(plan)
        self.closing_tokens = self.validation.tokens.size if self.validation else 0

    def final_metrics(self, runner: StepRunner) -> tuple[dict[str, Any], str]:
        if self.validation is None:
            return {}, "There were too few texts to hold any out, so its probabilities are not calibrated"
        directions = cast(ClassLoss, runner.objective).directions.detach()
        cosines = (self._vectors(runner, self.validation) @ directions.T).cpu().numpy()
        truths = self.validation.fields["labels"][self.validation.counted]
        sharpness = fit_sharpness(cosines, truths, Labels().sharpness)
        chances = probabilities(cosines, sharpness)
        accuracy = float(np.mean(chances.argmax(axis=1) == truths))
        figures = {
            "val_accuracy": accuracy,
            "val_calibration_error": calibration_error(chances, truths),
            "sharpness": sharpness,
        }
        return figures, f"It labels {accuracy:.1%} of {len(truths):,} held-out texts rightly"

    def score(self, runner: StepRunner, saved: Callable[[], Model]) -> Scored:
        figures, _ = self.final_metrics(runner)
        return Scored(figures["val_accuracy"], len(self._checked), figures)

    def finished(self, manifest: Manifest, result: Mapping[str, Any]) -> Manifest:
        labels = Labels(names=manifest.labels.names, sharpness=result.get("sharpness", manifest.labels.sharpness))
        return manifest.model_copy(update={"labels": labels})


TASK = ClassifyTask
