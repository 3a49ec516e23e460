"""Learning vectors for texts: from questions that share an answer or label, or from pairs or triplets."""

import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, islice, zip_longest
from math import ceil
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lmkiln.core.checkpoint import Pooling
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.engine.embedding import Splitter
from lmkiln.errors import UserError
from lmkiln.evaluation.similarity import similarity
from lmkiln.jit.abi import round_up
from lmkiln.model import Model
from lmkiln.nn import Transformer
from lmkiln.readers.layouts.answered import read_answered
from lmkiln.readers.layouts.kinds import kind_of
from lmkiln.readers.layouts.pairs import read_pairs
from lmkiln.readers.records import Pair
from lmkiln.readers.sources import Source
from lmkiln.readers.spelling import folded, spellings
from lmkiln.system.progress import quantity
from lmkiln.training.data.batches import Batch, Noise
from lmkiln.training.data.packing import Example, ExampleBatches, pack
from lmkiln.training.objective import Objective, freeze_tables
from lmkiln.training.plan import DataSettings, RunPlan
from lmkiln.training.planner import Planner
from lmkiln.training.scoring import MOST_SCORED, SCORED_SHARE, Part, Scored
from lmkiln.training.step import StepRunner
from lmkiln.training.task import Task
from lmkiln.training.vector_losses import ClassLoss, ContrastiveLoss, ScoreLoss, class_directions, pool

log = logging.getLogger(__name__)

_FEW_FOR_A_CLASS = 5  # with fewer questions to an answer, the answer and other spellings are examples too
_LONGEST = 256  # the context of a new encoder, as in all-MiniLM-L6-v2
_MOST_HELD_OUT = 300  # an accuracy is then good to about 2 points
_TYPICAL_MEMBERS = 16  # enough to stand for a class
# An even average keeps most of what tuning gains, and undoes most of what it harms (Wortsman et al., 2022, WiSE-FT).
# On five sheets with one wording to an answer, the worst change in top-1 went from -3.5 points to about -1.
_UNCHECKED_BASE_SHARE = 0.5

Row = tuple[Sequence[str], float]  # one text and its class, a pair and its score, or a triplet


class EmbedTask(Task):
    name = "embed"

    def __init__(self, source: Source, validation: Source | None, deadline: float, scored: Part | None = None) -> None:
        super().__init__(source, validation, deadline, scored)
        self._classes: dict[str, int] = {}
        self._graded = self._sparse = False
        self._questions = 0  # the first rows; any others are answers
        self._stored: Batch | None = None  # what held-out texts are matched against
        self._rows = self._read(source, first=True)
        self._held_out = self._read(validation, first=False) if validation else []
        if not self._classes and not validation:  # classes are held out only to be compared with a base
            self._rows, self._held_out = self._hold_out(
                self._rows, [texts[0] for texts, _ in self._rows], most=_MOST_HELD_OUT
            )
        if len(self._classes or self._rows) < 2:
            raise UserError("Learning what is alike takes at least two different answers, labels or pairs.")

    @property
    def _spared(self) -> int:
        """How many wordings of classes are held out."""
        return (
            min(MOST_SCORED, int(SCORED_SHARE * self._questions))
            if self.scored
            else min(_MOST_HELD_OUT, self._questions // 8)
        )

    def _read(self, source: Source, first: bool) -> list[Row]:
        pairs = read_pairs(source) if kind_of(source, for_encoder=True) == "pairs" else None
        graded = pairs is not None and pairs[0].score is not None
        if not first and (pairs is None, graded) != (bool(self._classes), self._graded):
            raise UserError("The --val file must have the same kind of rows as the data.")
        if pairs is None:
            sheet = read_answered(source)
            if first:
                self._classes = {
                    answer: number for number, answer in enumerate(dict.fromkeys(row.answer for row in sheet))
                }
                self._questions = len(sheet)
                self._sparse = len(sheet) < _FEW_FOR_A_CLASS * len(self._classes)
            texts = [(row.question, row.answer) for row in sheet]
            if first and self._sparse and not any(row.is_label for row in sheet):
                texts += [(answer, answer) for answer in self._classes]
            return [([text], self._classes[answer]) for text, answer in texts if answer in self._classes]
        if any(pair.negatives for pair in pairs) if first else len(self._rows[0][0]) == 3:
            return _triplets(pairs)
        scores = np.array([pair.score or 0.0 for pair in pairs])
        if first:
            self._graded, self._range = graded, (min(0.0, scores.min()), scores.max())
        targets = (np.interp(scores, self._range, (0, 1000)).round() / 1000).tolist()  # from 0 to 1
        return [((pair.first, pair.second), target) for pair, target in zip(pairs, targets, strict=True)]

    def plan(self, planner: Planner) -> RunPlan:
        texts = [text for row, _ in self._rows for text in row]
        size, tokenizer = sum(len(text.encode()) for text in texts), planner.tokenizer
        if tokenizer is None:
            vocabulary = int(planner.model.get("vocab_size", np.clip(size // 300, 600, 8192)))
            tokenizer = Tokenizer.train(texts[:: ceil(size / 4e6)], vocabulary, uncased=True)
        lengths = np.array([len(ids) for ids in tokenizer.encode_all(texts[:: ceil(len(texts) / 5000)], framed=True)])
        spec = planner.spec(size, tokenizer, ("dense",), context=_LONGEST, causal=False, tied=True, dropout=0.1)
        pooling = planner.base.manifest.pooling if planner.base else Pooling(normalize=True)
        if not pooling.include_prompt and any(pooling.prompts.values()):
            raise UserError("This model sets include_prompt to false, which lmkiln cannot train.")
        # Sequences suit nearly all rows. The few steps that hold a longer one get longer sequences.
        parts, longest = len(self._rows[0][0]), min(pooling.max_tokens or spec.context, spec.context)
        if given := planner.train.get("sequence_length"):
            longest = min(longest, given // parts)
        usual = min(longest, round_up(int(np.quantile(lengths, 0.999)), 32))
        planner = planner.fixing(sequence_length=max(128, usual * parts))
        chosen: dict[str, Any] = {
            "noise": 0.05 if planner.base else 0.2,
            "short_start": False,
            "keep": "last",
            "early_stop": False,
        }
        # Smoothing pushes all other classes equally far off. That erases what a trained model knows of their
        # likeness: on 150 intents with 1 to 5 wordings, top-1 went from 73% to 70% with it, and to 79% without.
        chosen |= {"label_smoothing": 0.1 if self._classes and not planner.base else 0.0}
        chosen |= {"beat_base": bool(planner.base) and "keep" not in planner.train}
        epochs = (12 if self._classes else 4) if planner.base else 100
        tokens = int(lengths.mean() * len(texts)) + 1
        wordiest = parts * min(longest, 2 + max(len(text.encode()) for text in texts))  # a token has a byte at least
        settings = planner.settings(spec, tokens, epochs, wordiest, **chosen)
        manifest = planner.manifest(spec, tokenizer).model_copy(update={"pooling": pooling})
        holds_out = bool((planner.base or self.scored) and self._classes and not self._held_out)
        data = DataSettings(share=planner.share(spec, tokens), longest=longest, held_out=holds_out)
        return planner.plan(self, manifest, tokenizer, settings, data)

    def prepare(self, plan: RunPlan) -> None:
        settings, length, parts = plan.settings, plan.sequence_length, len(self._rows[0][0])
        self._longest = longest = plan.data.longest or length // parts
        # Each text gets the prompt that matching will give it. Both texts of a scored pair are of one kind.
        names = (None, None) if self._graded else ("query", "document", "document")
        self._splitters = [Splitter(plan.tokenizer, plan.manifest.pooling, plan.spec.context, name) for name in names]
        rows, held_out = self._rows, self._held_out
        if plan.data.held_out:
            rows, held_out = _spare_wordings(rows, self._questions, self._spared)
        self._checked = held_out = self._validated(held_out)
        noise = Noise(plan.tokenizer)

        def disturb(some: list[Example], random: np.random.Generator) -> list[Example]:
            texts = [text for each in some for text in np.split(each.tokens, each.splits)]
            thinned = noise.thin(texts, settings.noise, random)
            fitting = iter([new if len(new) <= longest else old for old, new in zip(texts, thinned, strict=True)])
            return [_example([next(fitting) for _ in range(parts)], each.fields) for each in some]

        variants, noisy = self._variants(plan.data.sample(rows)), disturb if settings.noise else None
        self.batches = ExampleBatches(variants, length, settings.batch_size, settings.seed, noisy)
        kind = "scored pairs" if self._graded else "triplets" if parts == 3 else "pairs"
        if self._classes:
            kind = f"texts of {len(self._classes):,} classes"
            self._class_members = pack(self._examples(_some_of_each_class(rows)), length)
        self.summary = f"{len(self._rows):,} {kind}, {quantity(self.batches.size)} tokens{plan.data.described}"
        if held_out:
            self.summary += f"; {len(held_out)} for validation"
            self.validation = pack(self._examples(held_out), length)
            if self._classes and (settings.beat_base or self.scored):
                questions = rows[: self._questions - len(self._rows) + len(rows)]
                self._stored = pack(self._examples(_some_of_each_class(questions), first_side=1), length)
        elif settings.beat_base:
            self.base_share = _UNCHECKED_BASE_SHARE
            log.warning(
                "No rows can be spared to check the tuned model, so its weights will be averaged with its base's. "
                "Give some with --val."
            )

    def _encode(self, rows: Sequence[Row], first_side: int = 0) -> list[tuple[list[int], ...]]:
        splitters = self._splitters[first_side : first_side + len(rows[0][0])]
        sides = (splitter.encode([texts[side] for texts, _ in rows]) for side, splitter in enumerate(splitters))
        return list(zip(*sides, strict=True))

    def _cut(self, texts: Sequence[list[int]], target: float) -> Example:
        field = (
            {"labels": np.int64(target)} if self._classes else {"scores": np.float32(target)} if self._graded else {}
        )
        return _example([np.array(self._splitters[0].cut(ids, self._longest)) for ids in texts], field)

    def _examples(self, rows: Sequence[Row], first_side: int = 0) -> list[Example]:
        return list(map(self._cut, self._encode(rows, first_side), (target for _, target in rows)))

    def _variants(self, rows: Sequence[Row]) -> list[list[Example]]:
        """Each row as it is, and where classes have few rows also as people type it."""
        spelt: list[list[Row]] = [
            [([typed], target) for typed in spellings(texts[0])] if self._sparse else [(texts, target)]
            for texts, target in rows
        ]
        encoded = iter(self._encode([row for each in spelt for row in each]))
        grouped = [list(islice(encoded, len(each))) for each in spelt]
        if cut := sum(max(map(len, each[0])) > self._longest for each in grouped):
            log.warning(f"{cut:,} of {len(rows):,} rows have a text that was cut to {self._longest} tokens.")
        return [[self._cut(texts, row[1]) for texts in each] for each, row in zip(grouped, rows, strict=True)]

    @property
    def measure(self) -> str:
        return "spearman" if self._graded else "accuracy" if self._classes or len(self._rows[0][0]) == 3 else "loss"

    def score(self, runner: StepRunner, saved: Callable[[], Model]) -> Scored:
        if self._classes:
            return Scored(self._matched(runner) or 0.0, len(self._checked))
        if self.measure == "loss":
            return super().score(runner, saved)
        pairs = [Pair(first, second, target, negatives) for (first, second, *negatives), target in self._checked]
        figures = similarity(saved(), pairs)
        return Scored(figures[self.measure], None if self._graded else len(pairs))

    def objective(self, model: Transformer, plan: RunPlan, tuning: bool) -> Objective:
        freeze_tables(model, tuning)
        pooling = plan.manifest.pooling.mode
        if not self._classes:
            return ScoreLoss(model, pooling) if self._graded else ContrastiveLoss(model, pooling, len(self._rows[0][0]))
        shape = (len(self._classes), model.spec.vector_width)
        if tuning:
            directions = class_directions(model, pooling, self._class_members, shape)
        else:
            directions = torch.randn(shape, generator=torch.Generator().manual_seed(plan.settings.seed)) * 0.1
        return ClassLoss(model, pooling, directions, plan.settings.label_smoothing)

    def _vectors(self, runner: StepRunner, batch: Batch) -> Tensor:
        """Of texts with classes, in the order of the batch's counted places."""

        def vectors(objective: Objective, tokens: Tensor, counted: Tensor, segments: Tensor, labels: Tensor) -> Tensor:
            pooled, places = pool(objective.model, cast(ClassLoss, objective).pooling, tokens, counted, segments)
            return pooled[places]

        return runner.evaluate(batch, vectors, (runner.objective.model.spec.vector_width,))

    def accuracy(self, runner: StepRunner) -> float | None:
        return None if self.scored else self._matched(runner)  # a study's runs should not spend their time on it

    def _matched(self, runner: StepRunner) -> float | None:
        """The share of held-out texts whose nearest stored one is of their class."""
        if self.validation is None or self._stored is None:
            return None
        asked, stored = (self._vectors(runner, batch) for batch in (self.validation, self._stored))
        batches = (self.validation, self._stored)
        truths, labels = (batch.fields["labels"][batch.counted] for batch in batches)
        return float(np.mean(labels[(asked @ stored.T).argmax(1).cpu().numpy()] == truths))


def _triplets(pairs: Sequence[Pair]) -> list[Row]:
    """One for each negative. A pair that has none gets another pair's second text, as any batch would give it."""
    return [
        ((pair.first, pair.second, negative), 0.0)
        for number, pair in enumerate(pairs)
        for negative in pair.negatives or [pairs[number - len(pairs) // 2].second]
    ]


def _some_of_each_class(rows: Sequence[Row]) -> list[Row]:
    members: dict[float, list[Row]] = {}
    for row in rows:
        members.setdefault(row[1], []).append(row)
    return [row for some in members.values() for row in some[:_TYPICAL_MEMBERS]]


def _spare_wordings(rows: Sequence[Row], questions: int, count: int) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and some of the first `questions` to validate on. Each class keeps half of its own."""
    wordings: dict[float, dict[str, list[int]]] = {}  # by class and spelling, the rows
    for number in np.random.default_rng(0).permutation(questions).tolist():
        texts, target = rows[number]
        wordings.setdefault(target, {}).setdefault(folded(texts[0]), []).append(number)
    spare = [list(each.values())[: len(each) // 2] for each in sorted(wordings.values(), key=len, reverse=True)]
    in_turn = (numbers for turn in zip_longest(*spare) for numbers in turn if numbers)
    chosen = {number for numbers in islice(in_turn, count) for number in numbers}
    return [row for number, row in enumerate(rows) if number not in chosen], [rows[number] for number in sorted(chosen)]


def _example(texts: Sequence[np.ndarray], fields: Mapping[str, Any]) -> Example:
    """Its one term of the loss stands at its first token."""
    tokens = np.concatenate(texts)
    return Example(tokens, np.arange(len(tokens)) == 0, fields, tuple(accumulate(map(len, texts[:-1]))))


TASK = EmbedTask
