"""Learning to continue plain text."""

import logging
from collections.abc import Iterable

import numpy as np

from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError
from lmkiln.nn import Transformer
from lmkiln.readers.sources import Source
from lmkiln.readers.token_stream import ScoredText
from lmkiln.system import storage
from lmkiln.system.progress import counting_bytes, quantity
from lmkiln.training.data import corpus, tokenizing
from lmkiln.training.data.batches import TextBatches, windows
from lmkiln.training.objective import NextToken, Objective
from lmkiln.training.plan import DataSettings, RunPlan
from lmkiln.training.planner import Planner
from lmkiln.training.task import Task

log = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 4  # at most, as a rule
_TUNING_LENGTH = 512  # a pretrained context of thousands would leave a short run only a few sequences
_MOST_VALIDATION_BYTES = 20 << 20  # more would not make the figure noticeably surer


class TextTask(Task):
    name, sample_prompt = "text", ""

    def __init__(self, source: Source, validation: Source | None, deadline: float = float("inf")) -> None:
        self._source, self._validation_source, self._deadline = source, validation, deadline
        self._identities = [each.fingerprint() for each in (source, validation) if each]
        self.fingerprint = storage.digest(self._identities)
        self._corpus: corpus.Corpus | None = None

    def _read(self, limit: int | None, deadline: float = float("inf")) -> corpus.Corpus:
        if self._corpus is None:
            with counting_bytes("Reading", sum(path.stat().st_size for path in self._source.paths)) as progress:
                self._corpus = corpus.read_corpus(self._source, self._identities[0], progress, deadline, limit)
            self._given = None
            if self._validation_source is None:
                self._held_out = self._corpus.held_out()
            else:
                self._given = corpus.read_corpus(self._validation_source, self._identities[1])
                self._held_out = np.zeros(len(self._corpus.hashes), bool)
        return self._corpus

    def _tokens(self, share: float, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
        assert self._corpus is not None
        chosen = self._corpus.spread(~self._held_out, share)
        with counting_bytes("Tokenizing", int(share * self._corpus.size)) as progress:
            return chosen, tokenizing.training_tokens(self._corpus, chosen, tokenizer, progress)

    def train_tokenizer(self, size: int, read_limit: int | None) -> Tokenizer:
        return tokenizing.train_tokenizer(self._read(read_limit), ~self._held_out, size)

    def plan(self, planner: Planner) -> RunPlan:
        text = self._read(None, self._deadline)
        if not text.complete:
            log.warning(f"There was time to read only the first {quantity(text.size)}B. A longer --time reads more.")
        tokenizer = planner.tokenizer
        if tokenizer is None:
            size = planner.new_spec(text.size, letters=tokenizing.count_letters(text)).vocab_size
            tokenizer = self.train_tokenizer(size, None)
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
        else:
            self.summary += "; too little, or too repetitive, to hold any out"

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


TASK = TextTask
