"""Learning vectors for texts: from questions that share an answer or label, from pairs, or from scored pairs."""

import logging
from collections.abc import Mapping, Sequence
from itertools import islice, zip_longest
from math import ceil
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.core.checkpoint import Pooling
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.engine.embedding import Splitter
from lmkiln.errors import UserError
from lmkiln.jit.abi import round_up
from lmkiln.nn import Transformer
from lmkiln.nn.loss import head_loss
from lmkiln.readers.columns import Columns
from lmkiln.readers.sheets import read_answered, read_pairs
from lmkiln.readers.sources import Source
from lmkiln.readers.spelling import folded, spellings
from lmkiln.system.progress import quantity
from lmkiln.training.data.batches import Batch, Noise
from lmkiln.training.data.packing import Example, ExampleBatches, hold_out, pack
from lmkiln.training.objective import JointObjective, Objective
from lmkiln.training.plan import DataSettings, RunPlan
from lmkiln.training.planner import Planner
from lmkiln.training.step import StepRunner
from lmkiln.training.task import Task

log = logging.getLogger(__name__)

_FEW_FOR_A_CLASS = 5  # with fewer questions to an answer, the answer and other spellings are examples too
_LONGEST = 256  # the context of a new encoder, as in all-MiniLM-L6-v2
_SHARPNESS = 16.0  # multiplies cosines before a softmax; sentence-transformers has 20
_MOST_HELD_OUT = 300  # an accuracy is then good to about 2 points
_TYPICAL_MEMBERS = 16  # enough to stand for a class
# An even average keeps most of what tuning gains, and undoes most of what it harms (Wortsman et al., 2022, WiSE-FT).
# On five sheets with one wording to an answer, the worst change in top-1 went from -3.5 points to about -1.
_UNCHECKED_BASE_SHARE = 0.5

Row = tuple[Sequence[str], float]  # one text and its class, or a pair and its score


class EmbedTask(Task):
    name = "embed"

    def __init__(self, source: Source, validation: Source | None, columns: Columns, deadline: float) -> None:
        super().__init__(source, validation, columns, deadline)
        self._classes: dict[str, int] = {}
        self._scored = self._sparse = False
        self._questions = 0  # the first rows; any others are answers
        self._stored: Batch | None = None  # what held-out texts are matched against
        self._rows = self._read(source, columns, first=True)
        self._held_out = self._read(validation, columns, first=False) if validation else []
        if not self._classes and not validation:  # classes are held out only to be compared with a base
            self._rows, self._held_out = hold_out(
                self._rows, [texts[0] for texts, _ in self._rows], most=_MOST_HELD_OUT
            )
        if len(self._classes or self._rows) < 2:
            raise UserError("Learning what is alike takes at least two different answers, labels or pairs.")

    def _read(self, source: Source, columns: Columns, first: bool) -> list[Row]:
        pairs = read_pairs(source, columns)
        if not first and (pairs is None, bool(pairs and pairs.scores)) != (bool(self._classes), self._scored):
            raise UserError("The --val file must have the same kind of rows as the data.")
        if pairs is None:
            sheet = read_answered(source, columns)
            if first:
                self._classes = {answer: number for number, answer in enumerate(dict.fromkeys(sheet.answers))}
                self._questions = len(sheet.questions)
                self._sparse = len(sheet.questions) < _FEW_FOR_A_CLASS * len(self._classes)
            texts = list(zip(sheet.questions, sheet.answers, strict=True))
            texts += [(answer, answer) for answer in self._classes if first and self._sparse and not sheet.labels]
            return [([text], self._classes[answer]) for text, answer in texts if answer in self._classes]
        scores = np.array(pairs.scores or [0.0] * len(pairs.firsts))
        if first:
            self._scored, self._range = pairs.scores is not None, (min(0.0, scores.min()), scores.max())
        targets = (np.interp(scores, self._range, (0, 1000)).round() / 1000).tolist()  # from 0 to 1
        return list(zip(zip(pairs.firsts, pairs.seconds, strict=True), targets, strict=True))

    def plan(self, planner: Planner) -> RunPlan:
        texts = [text for row, _ in self._rows for text in row]
        size, tokenizer = sum(len(text.encode()) for text in texts), planner.tokenizer
        if tokenizer is None:
            vocabulary = int(planner.model.get("vocab_size", np.clip(size // 300, 600, 8192)))
            tokenizer = Tokenizer.train(texts[:: ceil(size / 4e6)], vocabulary, uncased=True)
        lengths = np.array([len(ids) for ids in tokenizer.encode_all(texts[:: ceil(len(texts) / 5000)], framed=True)])
        spec = planner.spec(size, tokenizer, context=_LONGEST, causal=False, tied=True, dropout=0.1)
        pooling = planner.base.manifest.pooling if planner.base else Pooling(normalize=True)
        if not pooling.include_prompt and any(pooling.prompts.values()):
            raise UserError("This model sets include_prompt to false, which lmkiln cannot train.")
        # Sequences suit nearly all rows. The few steps that hold a longer one get longer sequences.
        parts, longest = len(self._rows[0][0]), min(pooling.max_tokens or spec.context, spec.context)
        if given := planner.train.get("sequence_length"):
            longest = min(longest, given // parts)
        usual = min(longest, round_up(int(np.quantile(lengths, 0.999)), 32))
        planner = planner.fixing(sequence_length=max(128, usual * parts))
        chosen = {"noise": 0.05 if planner.base else 0.2, "short_start": False, "keep": "last", "early_stop": False}
        # Smoothing pushes all other classes equally far off. That erases what a trained model knows of their
        # likeness: on 150 intents with 1 to 5 wordings, top-1 went from 73% to 70% with it, and to 79% without.
        chosen |= {"label_smoothing": 0.1 if self._classes and not planner.base else 0.0}
        chosen |= {"beat_base": bool(planner.base) and "keep" not in planner.train}
        epochs = (12 if self._classes else 4) if planner.base else 100
        tokens = int(lengths.mean() * len(texts)) + 1
        wordiest = parts * min(longest, 2 + max(len(text.encode()) for text in texts))  # a token has a byte at least
        settings = planner.settings(spec, tokens, epochs, wordiest, **chosen)
        manifest = planner.manifest(spec, tokenizer).model_copy(update={"pooling": pooling})
        holds_out = bool(planner.base and self._classes and not self._held_out)
        data = DataSettings(share=planner.share(spec, tokens), longest=longest, held_out=holds_out)
        return planner.plan(self, manifest, tokenizer, settings, data)

    def prepare(self, plan: RunPlan) -> None:
        settings, length, parts = plan.settings, plan.sequence_length, len(self._rows[0][0])
        self._longest = longest = plan.data.longest or length // parts
        # Each text gets the prompt that matching will give it. Both texts of a scored pair are of one kind.
        names = (None, None) if self._scored else ("query", "document")
        self._splitters = [Splitter(plan.tokenizer, plan.manifest.pooling, plan.spec.context, name) for name in names]
        rows, held_out = self._rows, self._held_out
        if plan.data.held_out:
            rows, held_out = _spare_wordings(rows, self._questions)
        noise = Noise(plan.tokenizer)

        def disturb(some: list[Example], random: np.random.Generator) -> list[Example]:
            texts = [text for each in some for text in (each.tokens[: each.split], each.tokens[each.split :])[-parts:]]
            thinned = noise.thin(texts, settings.noise, random)
            fitting = iter([new if len(new) <= longest else old for old, new in zip(texts, thinned, strict=True)])
            return [_example([next(fitting) for _ in range(parts)], each.fields) for each in some]

        variants, noisy = self._variants(plan.data.sample(rows)), disturb if settings.noise else None
        self.batches = ExampleBatches(variants, length, settings.batch_size, settings.seed, noisy)
        kind = "scored pairs" if self._scored else "pairs"
        if self._classes:
            kind = f"texts of {len(self._classes):,} classes"
            self._class_members = pack(self._examples(_some_of_each_class(rows)), length)
        self.summary = f"{len(self._rows):,} {kind}, {quantity(self.batches.size)} tokens{plan.data.described}"
        if held_out:
            self.summary += f"; {len(held_out)} for validation"
            self.validation = pack(self._examples(held_out), length)
            if self._classes and settings.beat_base:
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
            {"labels": np.int64(target)} if self._classes else {"scores": np.float32(target)} if self._scored else {}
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

    def objective(self, model: Transformer, plan: RunPlan, tuning: bool) -> Objective:
        if tuning and model.embed.weight.numel() > 5e6:  # most of the encoder, and few of its rows would see any data
            model.embed.requires_grad_(False)
        if not model.spec.tied:
            model.head.requires_grad_(False)
        pooling = plan.manifest.pooling.mode
        if not self._classes:
            return ScoreLoss(model, pooling) if self._scored else ContrastiveLoss(model, pooling)
        shape = (len(self._classes), model.spec.width)
        if tuning:
            directions = _class_directions(model, pooling, self._class_members, shape)
        else:
            directions = torch.randn(shape, generator=torch.Generator().manual_seed(plan.settings.seed)) * 0.1
        return ClassLoss(model, pooling, directions, plan.settings.label_smoothing)

    def accuracy(self, runner: StepRunner) -> float | None:
        """The share of held-out texts whose nearest stored one is of their class."""
        if self.validation is None or self._stored is None:
            return None

        def vectors(objective: Objective, tokens: Tensor, counted: Tensor, segments: Tensor, labels: Tensor) -> Tensor:
            pooled, places = _pool(objective.model, cast(ClassLoss, objective).pooling, tokens, counted, segments)
            return pooled[places]

        batches, width = (self.validation, self._stored), runner.objective.model.spec.width
        asked, stored = (runner.evaluate(batch, vectors, (width,)) for batch in batches)
        truths, labels = (batch.fields["labels"][batch.counted] for batch in batches)
        return float(np.mean(labels[(asked @ stored.T).argmax(1).cpu().numpy()] == truths))


def _some_of_each_class(rows: Sequence[Row]) -> list[Row]:
    members: dict[float, list[Row]] = {}
    for row in rows:
        members.setdefault(row[1], []).append(row)
    return [row for some in members.values() for row in some[:_TYPICAL_MEMBERS]]


def _spare_wordings(rows: Sequence[Row], questions: int) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and some of the first `questions` to validate on. Each class keeps half of its own."""
    wordings: dict[float, dict[str, list[int]]] = {}  # by class and spelling, the rows
    for number in np.random.default_rng(0).permutation(questions).tolist():
        texts, target = rows[number]
        wordings.setdefault(target, {}).setdefault(folded(texts[0]), []).append(number)
    spare = [list(each.values())[: len(each) // 2] for each in sorted(wordings.values(), key=len, reverse=True)]
    in_turn = (numbers for turn in zip_longest(*spare) for numbers in turn if numbers)
    chosen = {number for numbers in islice(in_turn, min(_MOST_HELD_OUT, questions // 8)) for number in numbers}
    return [row for number, row in enumerate(rows) if number not in chosen], [rows[number] for number in sorted(chosen)]


def _example(texts: Sequence[np.ndarray], fields: Mapping[str, Any]) -> Example:
    """Its one term of the loss stands at its first token."""
    tokens = np.concatenate(texts)
    return Example(tokens, np.arange(len(tokens)) == 0, fields, len(texts[0]) if len(texts) > 1 else 0)


def _pool(model: Transformer, mode: str, tokens: Tensor, counted: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
    """A unit vector for each segment, and the places among them of the examples' first texts."""
    hidden = model.hidden(tokens, segments=segments).flatten(0, 1).float()
    firsts = F.pad(segments.diff() != 0, (1, 0), value=True).flatten()
    (places,) = torch.where(counted.flatten()[firsts])
    if mode in ("first", "last"):
        return F.normalize(hidden[firsts if mode == "first" else firsts.roll(-1)]), places
    numbers, pooled = firsts.cumsum(0) - 1, hidden.new_zeros(int(firsts.sum()), hidden.shape[1])
    if mode == "max":
        pooled = pooled.scatter_reduce(0, numbers[:, None].expand_as(hidden), hidden, "amax", include_self=False)
        return F.normalize(pooled), places
    return F.normalize(pooled.index_add(0, numbers, hidden)), places


@torch.no_grad()
def _class_directions(model: Transformer, pooling: str, members: Batch, shape: tuple[int, int]) -> Tensor:
    """Where a trained model already puts each class. Random directions would first undo what it knows."""
    sums = torch.zeros(shape)
    model.eval()
    for rows in np.array_split(np.arange(len(members.tokens)), 1 + members.tokens.size // 4096):
        arrays = {name: torch.from_numpy(array) for name, array in members.rows(rows).arrays().items()}
        labels = arrays.pop("labels")[arrays["counted"]]
        vectors, places = _pool(model, pooling, **arrays)
        sums.index_add_(0, labels, vectors[places])
    model.train()
    return F.normalize(sums)


class ClassLoss(Objective):
    """Cross-entropy over a text's cosines with a learnt direction for each class."""

    def __init__(self, model: Transformer, pooling: str, directions: Tensor, label_smoothing: float) -> None:
        super().__init__(model)
        self.pooling, self.classes, self.label_smoothing = pooling, nn.Parameter(directions), label_smoothing

    def forward(self, tokens: Tensor, counted: Tensor, segments: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        vectors, places = _pool(self.model, self.pooling, tokens, counted, segments)
        return head_loss(vectors[places] * _SHARPNESS, F.normalize(self.classes), labels[counted], self.label_smoothing)


class ScoreLoss(Objective):
    """The squared difference between a pair's cosine and its score."""

    def __init__(self, model: Transformer, pooling: str) -> None:
        super().__init__(model)
        self.pooling = pooling

    def forward(self, tokens: Tensor, counted: Tensor, segments: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        vectors, places = _pool(self.model, self.pooling, tokens, counted, segments)
        loss = ((vectors[places] * vectors[places + 1]).sum(-1) - scores[counted]).square().sum()
        return loss, loss.detach()


class ContrastiveLoss(JointObjective):
    """Each text of a pair must pick its partner from those of all the pairs in the batch."""

    def __init__(self, model: Transformer, pooling: str) -> None:
        super().__init__(model)
        self.pooling, self.output_shape = pooling, (2, model.spec.width)

    def forward(self, tokens: Tensor, counted: Tensor, segments: Tensor) -> Tensor:
        vectors, places = _pool(self.model, self.pooling, tokens, counted, segments)
        return torch.stack([vectors[places], vectors[places + 1]], dim=1)

    def joint_loss(self, outputs: Tensor) -> Tensor:
        logits = outputs[:, 0] @ outputs[:, 1].T * _SHARPNESS
        order = torch.arange(len(outputs), device=outputs.device)
        return (F.cross_entropy(logits, order, reduction="sum") + F.cross_entropy(logits.T, order, reduction="sum")) / 2


TASK = EmbedTask
