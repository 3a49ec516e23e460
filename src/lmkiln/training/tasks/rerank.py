"""Teaching a cross-encoder which texts answer a query: from scored pairs, triplets, or questions and their answers."""

import logging
from collections.abc import Callable, Sequence
from math import ceil
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.core import encoders
from lmkiln.core.checkpoint import Checkpoint, Labels, Manifest, Pooling
from lmkiln.core.dense import Dense
from lmkiln.core.spec import Spec
from lmkiln.engine.ranking import PairFrame
from lmkiln.errors import UserError
from lmkiln.evaluation.rivals import with_rivals
from lmkiln.evaluation.similarity import ranking
from lmkiln.formats.families import families
from lmkiln.formats.settings import Settings
from lmkiln.jit.abi import round_up
from lmkiln.model import Model
from lmkiln.nn import Transformer
from lmkiln.readers.layouts.kinds import read_ranked
from lmkiln.readers.records import Pair
from lmkiln.readers.sources import Source
from lmkiln.system.progress import quantity
from lmkiln.training.data.packing import Example, ExampleBatches, pack
from lmkiln.training.objective import Objective, freeze_tables
from lmkiln.training.plan import DataSettings, RunPlan
from lmkiln.training.planner import Planner
from lmkiln.training.scoring import Part, Scored
from lmkiln.training.step import StepRunner
from lmkiln.training.task import Task
from lmkiln.training.vector_losses import pooled_states

log = logging.getLogger(__name__)

_RIVALS = 2  # for a pair that comes with no wrong text
_MOST_HELD_OUT = 100
_LONGEST = 512  # tokens of a pair, unless the user asks for more

Row = tuple[str, str, float]  # a query, a text, and from 0 to 1 how well it fits


class RelevanceLoss(Objective):
    """Binary cross-entropy of each pair's score."""

    def __init__(self, model: Transformer, pooling: str) -> None:
        super().__init__(model)
        self.pooling = pooling

    def forward(
        self, tokens: Tensor, counted: Tensor, segments: Tensor, second: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden = self.model.hidden(tokens, segments=segments, second=second)
        pooled, places = pooled_states(hidden, self.pooling, counted, segments)
        logits = self.model.scorer(pooled[places])[:, 0].float()
        loss = F.binary_cross_entropy_with_logits(logits, scores[counted], reduction="sum")
        return loss, loss.detach()


class RerankTask(Task):
    name = "rerank"

    def __init__(self, source: Source, validation: Source | None, deadline: float, scored: Part | None = None) -> None:
        super().__init__(source, validation, deadline, scored)
        pairs = with_rivals(read_ranked(source), _RIVALS)
        if validation:
            held_out = with_rivals(read_ranked(validation), _RIVALS)
        else:
            pairs, held_out = self._hold_out(pairs, [pair.first for pair in pairs], most=_MOST_HELD_OUT)
        scores = [pair.score or 0.0 for pair in pairs]
        self._range = (min(0.0, *scores), max(scores))
        if pairs[0].score is not None and len(set(scores)) < 2:
            raise UserError("Every pair has the same score, so there is nothing to rank by.")
        self._checked = self._validated(held_out)
        self._rows, self._held_out = self._graded(pairs), self._graded(self._checked)

    def _graded(self, pairs: Sequence[Pair]) -> list[Row]:
        rows: list[Row] = []
        for first, second, score, negatives in pairs:
            rows.append((first, second, 1.0 if score is None else float(np.interp(score, self._range, (0, 1)))))
            rows += [(first, negative, 0.0) for negative in negatives]
        return rows

    def default_base(self) -> str:
        english = encoders.is_english([query for query, _, _ in self._rows])
        return encoders.ENGLISH_RANKER if english else encoders.MULTILINGUAL_RANKER

    def plan(self, planner: Planner) -> RunPlan:
        if (base := planner.base) is None:
            raise UserError(
                "A cross-encoder is tuned from a trained model. Leave out the architecture, or give --from."
            )
        spec = planner.spec(0, base.tokenizer, kept=("scorer", "second_text"))
        manifest = _with_scorer(planner.manifest(spec.replace(scorer=()), base.tokenizer), spec, base)
        frame = PairFrame(base.tokenizer, manifest)
        longest = min(frame.limit, planner.train.get("sequence_length") or _LONGEST)
        lengths = np.array(
            [len(each.tokens) for each in _examples(frame, self._rows[:: ceil(len(self._rows) / 2000)], longest)]
        )
        planner = planner.fixing(sequence_length=min(longest, max(128, round_up(int(np.quantile(lengths, 0.99)), 32))))
        tokens = int(lengths.mean() * len(self._rows)) + 1
        chosen: dict[str, Any] = {"noise": 0.0, "short_start": False, "label_smoothing": 0.0} | (
            {} if base.manifest.reranks else {"beat_base": False}
        )
        settings = planner.settings(manifest.model, tokens, 3, longest, **chosen)
        data = DataSettings(share=planner.share(manifest.model, tokens), longest=longest)
        return planner.plan(self, manifest, base.tokenizer, settings, data)

    def prepare(self, plan: RunPlan) -> None:
        frame, length, longest = (
            PairFrame(plan.tokenizer, plan.manifest),
            plan.sequence_length,
            plan.data.longest or _LONGEST,
        )
        examples = _examples(frame, plan.data.sample(self._rows), longest)
        if full := sum(len(each.tokens) == longest for each in examples):
            log.warning(f"{full:,} of {len(examples):,} pairs were cut to {longest} tokens.")
        self.batches = ExampleBatches(
            [[each] for each in examples], length, plan.settings.batch_size, plan.settings.seed
        )
        self.summary = f"{len(self._rows):,} pairs to rank, {quantity(self.batches.size)} tokens{plan.data.described}"
        if self._held_out:
            self.summary += f"; {len(self._held_out)} for validation"
            self.validation = pack(_examples(frame, self._held_out, longest), length)

    @property
    def measure(self) -> str:
        return "accuracy" if any(pair.negatives for pair in self._checked) else "spearman"

    def score(self, runner: StepRunner, saved: Callable[[], Model]) -> Scored:
        figures = ranking(saved(), self._checked)
        return Scored(figures[self.measure], int(figures.get("triplets", 0)) or None)

    def objective(self, model: Transformer, plan: RunPlan, tuning: bool) -> Objective:
        freeze_tables(model, tuning)
        with torch.random.fork_rng([]):
            torch.manual_seed(plan.settings.seed)
            for module in model.scorer.modules():
                if isinstance(module, nn.Linear | nn.LayerNorm) and not module.weight.any():  # the base had none
                    module.reset_parameters()
        model.scorer.requires_grad_(True)
        return RelevanceLoss(model, plan.manifest.pooling.mode)


def _with_scorer(manifest: Manifest, spec: Spec, base: Checkpoint) -> Manifest:
    """The base's own if it ranks already, and else a new one of the kind that its family has."""
    labels, pooling = base.manifest.labels, manifest.pooling
    if not base.manifest.reranks:
        family, nothing = families().get(base.manifest.provenance.architecture or ""), Settings({}, base.name)
        spec = family.with_scorer(spec, nothing, 1) if family else spec.replace(scorer=[Dense(width=1)])
        mode = family.scorer_pooling(nothing) if family else "last" if spec.causal else "mean"
        labels = Labels(names=("relevant",), activation="sigmoid")
        pooling = Pooling.model_validate({"mode": mode, "max_tokens": pooling.max_tokens})
    return manifest.model_copy(update={"model": spec, "labels": labels, "pooling": pooling, "headless": spec.causal})


def _examples(frame: PairFrame, rows: Sequence[Row], longest: int) -> list[Example]:
    queries, texts, scores = zip(*rows, strict=True)
    examples = []
    for query, text, score in zip(frame.encode(queries, queries=True), frame.encode(texts), scores, strict=True):
        ids, second = frame.cut(query, text, frame.room - frame.limit + longest)
        places = np.arange(len(ids))
        examples.append(Example(np.array(ids), places == 0, {"second": places >= second, "scores": np.float32(score)}))
    return examples


TASK = RerankTask
