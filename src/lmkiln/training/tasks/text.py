"""Learning to continue plain text."""

import logging
import math
from collections.abc import Callable, Iterable

import numpy as np
import torch

from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError
from lmkiln.model import Model
from lmkiln.nn import Transformer
from lmkiln.readers.sources import Source
from lmkiln.readers.token_stream import ScoredText
from lmkiln.system import storage
from lmkiln.system.progress import counting_bytes, quantity
from lmkiln.training.data import corpus, tokenizing
from lmkiln.training.data.batches import Batch, TextBatches, windows
from lmkiln.training.objective import NextToken, Objective
from lmkiln.training.plan import DataSettings, RunPlan
from lmkiln.training.planner import Planner
from lmkiln.training.scoring import Part, Scored
from lmkiln.training.step import StepRunner
from lmkiln.training.task import Task

log = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 4  # at most, as a rule
_TUNING_LENGTH = 512  # a pretrained context of thousands would leave a short run only a few sequences
_MOST_VALIDATION_BYTES = 20 << 20  # more would not make the figure noticeably surer


class TextTask(Task):
    name, sample_prompt = "text", ""

    def __init__(self, source: Source, validation: Source | None, deadline: float, scored: Part | None = None) -> None:
        self.sources, self.scored = (source, validation), scored
        self._deadline = deadline
        self._identities = [each.fingerprint() for each in (source, validation) if each]
        self.fingerprint = storage.digest(self._identities)
        self._corpus: corpus.Corpus | None = None

    def _read(self, limit: int | None, deadline: float = float("inf")) -> corpus.Corpus:
        source, validation = self.sources
        if self._corpus is None:
            with counting_bytes("Reading", sum(path.stat().st_size for path in source.paths)) as progress:
                self._corpus = corpus.read_corpus(source, self._identities[0], progress, deadline, limit)
            self._given = None
            if validation is None:
                self._held_out = self._corpus.held_out()
            else:
                self._given = corpus.read_corpus(validation, self._identities[1])
                self._held_out = np.zeros(len(self._corpus.hashes), bool)
        return self._corpus

    def _tokens(self, share: float, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
        assert self._corpus is not None
        chosen = self._corpus.spread(~self._held_out, share)
        with counting_bytes("Tokenizing", int(share * self._corpus.size)) as progress:
            return chosen, tokenizing.training_tokens(self._corpus, chosen, tokenizer, progress)

    def plan(self, planner: Planner) -> RunPlan:
        text = self._read(None, self._deadline)
        if not text.complete:
            log.warning(f"There was time to read only the first {quantity(text.size)}B. A longer --time reads more.")
        tokenizer = planner.tokenizer
        if tokenizer is None:
            size = planner.new_spec(text.size, letters=tokenizing.count_letters(text)).vocab_size
            tokenizer = tokenizing.train_tokenizer(text, ~self._held_out, size)
        spec = planner.spec(text.size, tokenizer)
        planner = planner.fixing(sequence_length=min(spec.context, _TUNING_LENGTH)) if planner.base else planner
        if not spec.causal or (planner.base and planner.base.manifest.headless):
            raise UserError("A model that is not causal sees the token that it should predict. Use --task embed.")
        share = planner.share(spec, text.size / _BYTES_PER_TOKEN)
        settings = planner.settings(spec, len(self._tokens(share, tokenizer)[1]))
        manifest = planner.manifest(spec, tokenizer)
        return planner.plan(
            self,
            manifest,
            tokenizer,
            settings,
            DataSettings(share=share, read_limit=None if text.complete else text.size),
        )

    def prepare(self, plan: RunPlan) -> None:
        text, settings = self._read(plan.data.read_limit), plan.settings
        context = plan.sequence_length
        chosen, ids = self._tokens(plan.data.share, plan.tokenizer)
        self.batches = TextBatches(
            ids, plan.tokenizer, context, settings.batch_size, settings.seed, settings.short_start, settings.noise
        )
        self.summary = f"{quantity(text.size)}B of text, {quantity(len(ids))} tokens{plan.data.described}"
        held_out = ScoredText.of(plan.tokenizer, self._validation_text(text, chosen))
        if held_out.counted.any():
            self.summary += f"; {quantity(held_out.size)}B for validation"
            self.validation, self.validation_bytes = windows(held_out, context), held_out.size
            if self.scored and self.scored != Part():
                self.validation = _part(self.validation, self.scored)
                self.validation_bytes = target_bytes(self.validation, plan.tokenizer)
        else:
            self.summary += "; too little, or too repetitive, to hold any out"

    @property
    def measure(self) -> str:
        return "bits_per_byte"

    def score(self, runner: StepRunner, saved: Callable[[], Model]) -> Scored:
        return Scored(bits_per_byte(runner, self.validation, self.validation_bytes))

    def objective(self, model: Transformer, plan: RunPlan, tuning: bool) -> Objective:
        return NextToken(model, plan.settings.label_smoothing)

    def _validation_text(self, text: corpus.Corpus, trained_on: np.ndarray) -> Iterable[bytes]:
        if self._given is None:
            return tokenizing.unseen_text(text, self._held_out, trained_on)
        sizes = np.diff(self._given.bounds)
        leaked = sizes[np.isin(self._given.hashes, text.hashes[trained_on])].sum() / self._given.size
        if leaked > 0.01:
            log.warning(f"{leaked:.0%} of the --val text is also in the training data, so its loss will look too good.")
        share = min(1.0, _MOST_VALIDATION_BYTES / self._given.size)
        return self._given.read(self._given.spread(sizes > 0, share))


def _part(validation: Batch, part: Part) -> Batch:
    """Only the targets in this part count."""
    places, counted = np.flatnonzero(validation.counted), np.zeros_like(validation.counted)
    counted.flat[places[round(part.start * len(places)) : round(part.end * len(places))]] = True
    return validation._replace(counted=counted).rows(np.flatnonzero(counted.any(axis=1)))


def target_bytes(batch: Batch, tokenizer: Tokenizer) -> int:
    return len(tokenizer.decode(batch.fields["targets"][batch.counted].tolist()).encode())


def bits_per_byte(runner: StepRunner, batch: Batch | None, size: int) -> float:
    """In float32, unless the frozen weights are held in another form."""
    assert batch is not None
    exact = all(each.dtype == torch.float32 for each in runner.objective.buffers() if each.is_floating_point())
    precision = "f32" if exact and runner.settings.frozen == "float" else None
    return runner.total_loss(batch, precision) / size / math.log(2)


TASK = TextTask
