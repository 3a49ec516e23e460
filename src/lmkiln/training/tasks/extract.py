"""Learning to fill in fields: an encoder that tags the spans of its input, and picks each class."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.core.answers import Answers, Fields
from lmkiln.core.chat import Conversation
from lmkiln.core.checkpoint import Pooling
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.engine.tagging import UnitEncoder
from lmkiln.errors import UserError
from lmkiln.evaluation.answering import outcomes
from lmkiln.evaluation.fields import measure_answers
from lmkiln.jit.abi import round_up
from lmkiln.model import Model
from lmkiln.nn import Transformer
from lmkiln.readers.layouts.conversations import read_conversations
from lmkiln.readers.sources import Source
from lmkiln.system.progress import counted as count_of
from lmkiln.system.progress import quantity
from lmkiln.training.data.answers import infer_answers
from lmkiln.training.data.tagged import Tagged, TaggedBatches, TaggedTexts, tag_rows
from lmkiln.training.objective import Objective, freeze_tables
from lmkiln.training.plan import DataSettings, RunPlan
from lmkiln.training.planner import Planner
from lmkiln.training.scoring import Part, Scored
from lmkiln.training.step import StepRunner
from lmkiln.training.task import Task

log = logging.getLogger(__name__)

_LONGEST = 512  # tokens in a window
_CLASS_WEIGHT = 2.0  # of a text's class, beside a token's tag
# These were chosen on 2,000 rows that were held out of SNIPS's training set.
_EXCHANGED = 0.5  # of the spans in an epoch, each for another text's: a model must then go by their context too
_DECAY_SHARE = 0.25  # of a language model's weight decay, since the exchanges already hinder memorising
_HEAD_SIZE = 32
_TUNING_RATES = 3.0  # times those for an embedder, which has more to lose
_TUNING_GAIN = 8.0  # on the logits, so that a new head learns at the low rate that suits a trained encoder


class TagLoss(Objective):
    """Cross-entropy of each token's tag, and of each class under the mean of a text's logits."""

    def __init__(self, model: Transformer, fields: Fields, label_smoothing: float, gain: float) -> None:
        super().__init__(model)
        self.gain = gain
        self.tags, self.bounds, self.label_smoothing = fields.tags, fields.class_bounds, label_smoothing

    def forward(
        self, tokens: Tensor, counted: Tensor, tags: Tensor, classes: Tensor, segments: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = self.model.classifier(self.model.hidden(tokens, segments=segments)[counted]).float() * self.gain
        texts = (segments + tokens.shape[1] * torch.arange(len(tokens), device=tokens.device)[:, None])[counted]
        _, numbers, sizes = torch.unique_consecutive(texts, return_inverse=True, return_counts=True)
        pooled = logits.new_zeros(len(sizes), logits.shape[1]).index_add(0, numbers, logits) / sizes[:, None]
        truths = classes[counted][sizes.cumsum(0) - 1].long()
        parts = [(logits[:, : self.tags], tags[counted], 1.0)]
        parts += [(pooled[:, low:high], truths[:, at], _CLASS_WEIGHT) for at, (low, high) in enumerate(self.bounds)]
        logs = [(each.log_softmax(-1), wanted, weight) for each, wanted, weight in parts]
        plain = torch.stack([weight * F.nll_loss(each, wanted, reduction="sum") for each, wanted, weight in logs]).sum()
        even = -torch.stack([weight * each.mean(-1).sum() for each, _, weight in logs]).sum()
        return torch.lerp(plain, even, self.label_smoothing), plain.detach()


class ExtractTask(Task):
    name = "extract"

    def __init__(self, source: Source, validation: Source | None, deadline: float, scored: Part | None = None) -> None:
        super().__init__(source, validation, deadline, scored)
        rows = read_conversations(source)
        if (answers := infer_answers(rows, exact=False)) is None:
            raise UserError("An extractor learns from texts whose answers are JSON. For other answers, use --task lm.")
        self._take(rows, read_conversations(validation) if validation else [], answers, tag_rows(rows, answers))

    @classmethod
    def instead_of(cls, other: Task, rows: list[Conversation], held_out: list[Conversation], answers: Answers) -> Self:
        """For rows that another task has read. It raises UserError if they do not suit an extractor."""
        task = cls.__new__(cls)
        task.fingerprint, task.sources, task.scored = other.fingerprint, other.sources, other.scored
        task._take(rows, held_out, answers, tag_rows(rows, answers))
        return task

    def _take(
        self, rows: list[Conversation], held_out: list[Conversation], answers: Answers, tagged: list[Tagged | None]
    ) -> None:
        self._answers, pairs = answers, list(zip(rows, tagged, strict=True))
        if held_out:
            spared = list(zip(held_out, tag_rows(held_out, answers, strictly=False), strict=True))
        else:
            questions = [row.messages[-2]["content"] for row in rows]
            pairs, spared = self._hold_out(pairs, questions, share=max(0.03, min(0.1, 100 / len(rows))))
        spared = self._validated(spared)
        self._rows, self._held_out = ([own for _, own in some if own] for some in (pairs, spared))
        self._left_out = [row.messages[-2]["content"] for row, own in pairs if own is None]
        self.to_measure = [row for row, _ in spared]

    def plan(self, planner: Planner) -> RunPlan:
        sample = self._rows[:: ceil(len(self._rows) / 50_000)]
        units = [unit for row in sample for unit in row.units]
        size, tokenizer = len(" ".join(units).encode()) * len(self._rows) // len(sample), planner.tokenizer
        inherited = planner.base.manifest.answers if planner.base else None
        marks = tokenizer is None or bool(inherited and inherited.marks_capitals)
        answers = self._answers.model_copy(update={"tagged": True, "marks_capitals": marks})
        if tokenizer is None:
            vocabulary = int(planner.model.get("vocab_size", np.clip(size // 60, 600, 8192)))
            tokenizer = Tokenizer.train((" ".join(row.units) for row in sample), vocabulary, uncased=True)
        if planner.base and planner.base.spec.causal:
            raise UserError(
                "An extractor goes on from an encoder. To teach this model to write the answers, use --task lm."
            )
        lengths = TaggedTexts(sample, UnitEncoder(tokenizer, answers), tokenizer).lengths
        length = int(np.clip(round_up(int(1.25 * np.quantile(lengths, 0.99)) + 2, 64), 128, _LONGEST))
        if not (planner.base or planner.size or planner.model.keys() & {"width", "heads", "head_size"}):
            planner = replace(planner, model={"head_size": _HEAD_SIZE, **planner.model})
        spec = planner.spec(size, tokenizer, context=length, causal=False, tied=True, dropout=0.1)
        planner = planner.fixing(sequence_length=min(length, spec.context))
        chosen: dict[str, Any] = {
            "noise": 0.03 if planner.base else 0.1,
            "short_start": False,
            "keep": "last",
            "early_stop": False,
        }
        chosen |= {"label_smoothing": 0.05, "beat_base": False}
        tokens = int(lengths.mean() * len(self._rows)) + 1
        settings = planner.settings(spec, tokens, 20 if planner.base else 150, **chosen)
        factors = {"weight_decay": _DECAY_SHARE}
        if settings.optimizer == "adamw" and planner.base and not planner.lora:
            factors |= dict.fromkeys(("lr", "adam_lr"), _TUNING_RATES)
        scaled = {name: each * getattr(settings, name) for name, each in factors.items() if name not in planner.train}
        settings = settings.model_copy(update=scaled)
        # It is shown no window that is longer than those it has learnt from.
        own = {"model": spec.replace(classes=answers.fields.size), "answers": answers}
        own["pooling"] = Pooling(max_tokens=planner.length(spec))
        manifest = planner.manifest(spec, tokenizer).model_copy(update=own)
        return planner.plan(self, manifest, tokenizer, settings, DataSettings(share=planner.share(spec, tokens)))

    def prepare(self, plan: RunPlan) -> None:
        answers, settings, length = plan.manifest.answers, plan.settings, plan.sequence_length
        assert answers is not None
        if self._left_out:
            log.warning(
                f"Left out {count_of(len(self._left_out), 'row')} with a value that is not in the text, or only where "
                f"another is, such as {self._left_out[0][:80]!r}."
            )
        encoder, fields = UnitEncoder(plan.tokenizer, answers), answers.fields
        texts = TaggedTexts(plan.data.sample(self._rows), encoder, plan.tokenizer)
        self.batches = TaggedBatches(texts, length, settings.batch_size, settings.seed, settings.noise, _EXCHANGED)
        self.summary = f"{len(self._rows):,} rows, {quantity(texts.size)} tokens{plan.data.described}"
        if self._held_out:
            self.summary += f"; {len(self._held_out)} for validation"
            self.validation = TaggedTexts(self._held_out, encoder, plan.tokenizer).packed(length)
        self.summary += (
            f"\nAnswers   JSON with {count_of(len(fields.spans), 'span')} of the text and "
            f"{count_of(len(fields.classes), 'choice')}, so this is an extractor. --task lm would write them instead"
        )

    @property
    def measure(self) -> str:
        return "exact_match"

    def score(self, runner: StepRunner, saved: Callable[[], Model]) -> Scored:
        return exact_match(saved(), self.to_measure)

    def objective(self, model: Transformer, plan: RunPlan, tuning: bool) -> Objective:
        freeze_tables(model, tuning)
        model.classifier.requires_grad_(True)
        return TagLoss(model, self._answers.fields, plan.settings.label_smoothing, _TUNING_GAIN if tuning else 1.0)


def exact_match(model: Model, rows: Sequence[Conversation]) -> Scored:
    found = list(outcomes(model, rows))
    return Scored(measure_answers(found)["exact_match"], len(found))


TASK = ExtractTask
