"""Learning vectors for texts: from questions that share an answer or label, from pairs, or from scored pairs."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, islice, zip_longest
from math import ceil

import numpy as np

from lmkiln.checkpoint import Pooling
from lmkiln.data.batches import Noise
from lmkiln.data.columns import Columns
from lmkiln.data.examples import Example, ExampleBatches, hold_out, pack
from lmkiln.data.sheets import read_answered, read_pairs
from lmkiln.data.sources import Source
from lmkiln.data.spelling import folded, spellings
from lmkiln.engine.embedding import Splitter
from lmkiln.errors import UserError
from lmkiln.jit.abi import round_up
from lmkiln.progress import quantity
from lmkiln.spec import IGNORED, SCORE_STEPS
from lmkiln.tokenizer import Tokenizer
from lmkiln.training.job import DataPlan, Material, Plan, Retrieval, Start, sheet_fingerprint
from lmkiln.training.plan import Brief, choose_settings

log = logging.getLogger(__name__)

_FEW_FOR_A_CLASS = 5  # with fewer questions to an answer, the answer and other spellings are examples too
_LONGEST = 256
_MOST_HELD_OUT = 300
_TYPICAL_MEMBERS = 16  # enough to stand for a class

Row = tuple[Sequence[str], int]  # one text or a pair, and its target


class EmbedTask:
    name = "embed"

    def __init__(self, source: Source, validation: Source | None, columns: Columns) -> None:
        self.fingerprint = sheet_fingerprint(source, validation, columns)
        self._classes: dict[str, int] = {}
        self._scored = self._sparse = False
        self._questions = 0  # the first rows; any others are answers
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
        targets = np.interp(scores, self._range, (0, SCORE_STEPS)).round().astype(int).tolist()
        return list(zip(zip(pairs.firsts, pairs.seconds, strict=True), targets, strict=True))

    def plan(self, brief: Brief, start: Start) -> Plan:
        texts = [text for row, _ in self._rows for text in row]
        size, tokenizer = sum(len(text.encode()) for text in texts), start.tokenizer
        if tokenizer is None:
            vocabulary = int(brief.model.get("vocab_size", np.clip(size // 300, 600, 8192)))
            tokenizer = Tokenizer.train(texts[:: ceil(size / 4e6)], vocabulary, uncased=True)
        lengths = np.array([len(ids) for ids in tokenizer.encode_all(texts[:: ceil(len(texts) / 5000)], framed=True)])
        spec = start.spec(brief, size, tokenizer, context=_LONGEST, causal=False, tied=True, dropout=0.1)
        pooling = start.base.manifest.pooling if start.base else Pooling(normalize=True)
        if not pooling.include_prompt and any(pooling.prompts.values()):
            raise UserError("This model sets include_prompt to false, which lmkiln cannot train.")
        # Sequences suit nearly all rows. The few steps that hold a longer one get longer sequences.
        parts, longest = len(self._rows[0][0]), min(pooling.max_tokens or spec.context, spec.context)
        if given := brief.train.get("sequence_length"):
            longest = min(longest, given // parts)
        usual = min(longest, round_up(int(np.quantile(lengths, 0.999)), 32))
        brief = brief.fixing(sequence_length=max(128, usual * parts))
        chosen = {"noise": 0.05 if start.base else 0.2, "short_start": False, "keep": "last", "early_stop": False}
        # Smoothing pushes all other classes equally far off. That erases what a trained model knows of their
        # likeness: on 150 intents with 1 to 5 wordings, top-1 went from 73% to 70% with it, and to 79% without.
        chosen |= {"label_smoothing": 0.1 if self._classes and not start.base else 0.0}
        chosen |= {"beat_base": bool(start.base) and "keep" not in brief.train}
        passes = (12 if self._classes else 4) if start.base else 100
        tokens = int(lengths.mean() * len(texts)) + 1
        wordiest = parts * min(longest, 2 + max(len(text.encode()) for text in texts))  # a token has a byte at least
        settings = choose_settings(brief, spec, tokens, passes, wordiest, **chosen)
        manifest = start.manifest(brief, spec, tokenizer).model_copy(update={"pooling": pooling})
        holds_out = bool(start.base and self._classes and not self._held_out)
        data = DataPlan(share=brief.share(spec, tokens), longest=longest, held_out=holds_out)
        return Plan(manifest, tokenizer, settings, data)

    def load(self, plan: Plan) -> Material:
        settings, tokenizer, manifest = plan.settings, plan.tokenizer, plan.manifest
        length, parts = settings.sequence_length or manifest.model.context, len(self._rows[0][0])
        longest = plan.data.longest or length // parts
        # Each text gets the prompt that matching will give it. Both texts of a scored pair are of one kind.
        names = (None, None) if self._scored else ("query", "document")
        splitters = [Splitter(tokenizer, manifest.pooling, manifest.model.context, name) for name in names]

        def encode(rows: Sequence[Row], first_side: int = 0) -> list[tuple[list[int], ...]]:
            sides = (splitters[first_side + side].encode([texts[side] for texts, _ in rows]) for side in range(parts))
            return list(zip(*sides, strict=True))

        def examples(rows: Sequence[Row], encoded: Sequence[tuple[list[int], ...]]) -> list[Example]:
            return [
                _example([np.array(splitters[0].cut(ids, longest)) for ids in texts], target)
                for texts, (_, target) in zip(encoded, rows, strict=True)
            ]

        rows, held_out = self._rows, self._held_out
        if plan.data.held_out:
            rows, held_out = _spare_wordings(rows, self._questions)
        stored = _some_of_each_class(rows[: self._questions - len(self._rows) + len(rows)])
        members, rows = _some_of_each_class(rows), plan.data.sample(rows)
        spelt = [
            [([form], target) for form in spellings(texts[0])] if self._sparse else [(texts, target)]
            for texts, target in rows
        ]
        flat = [row for each in spelt for row in each]
        encoded = encode(flat)
        firsts = accumulate(map(len, spelt[:-1]), initial=0)
        if cut := sum(max(map(len, encoded[first])) > longest for first in firsts):
            log.warning(f"{cut:,} of {len(rows):,} rows have a text that was cut to {longest} tokens.")
        made = iter(examples(flat, encoded))
        forms = [list(islice(made, len(each))) for each in spelt]
        noise = Noise(tokenizer)

        def disturb(some: list[Example], random: np.random.Generator) -> list[Example]:
            texts = [text for each in some for text in (each.tokens[: each.split], each.tokens[each.split :])[-parts:]]
            thinned = noise.thin(texts, settings.noise, random)
            fitting = iter([new if len(new) <= longest else old for old, new in zip(texts, thinned, strict=True)])
            return [_example([next(fitting) for _ in range(parts)], each.targets[0]) for each in some]

        batches = ExampleBatches(forms, length, settings.batch_size, settings.seed, disturb if settings.noise else None)
        kind = (
            f"texts of {len(self._classes):,} classes" if self._classes else "scored pairs" if self._scored else "pairs"
        )
        summary = f"{len(self._rows):,} {kind}, {quantity(batches.size)} tokens{plan.data.described}"
        validation = pack(examples(held_out, encode(held_out)), length) if held_out else None
        if validation is not None:
            summary += f"; {len(held_out)} for validation"
        elif settings.beat_base:
            log.warning("No rows can be spared to check the tuned model against its base. Give some with --val.")
        material = Material(batches, validation, summary, scored=self._scored)
        if not self._classes:
            return material
        material = replace(material, class_members=pack(examples(members, encode(members)), length))
        if validation is None or not settings.beat_base:
            return material
        return replace(material, retrieval=Retrieval(validation, pack(examples(stored, encode(stored, 1)), length)))


def _some_of_each_class(rows: Sequence[Row]) -> list[Row]:
    members: dict[int, list[Row]] = {}
    for row in rows:
        members.setdefault(row[1], []).append(row)
    return [row for some in members.values() for row in some[:_TYPICAL_MEMBERS]]


def _spare_wordings(rows: Sequence[Row], questions: int) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and some of the first `questions` to validate on. Each class keeps half of its own."""
    wordings: dict[int, dict[str, list[int]]] = {}  # by class and spelling, the rows
    for number in np.random.default_rng(0).permutation(questions).tolist():
        texts, target = rows[number]
        wordings.setdefault(target, {}).setdefault(folded(texts[0]), []).append(number)
    spare = [list(each.values())[: len(each) // 2] for each in sorted(wordings.values(), key=len, reverse=True)]
    in_turn = (numbers for turn in zip_longest(*spare) for numbers in turn if numbers)
    chosen = {number for numbers in islice(in_turn, min(_MOST_HELD_OUT, questions // 8)) for number in numbers}
    return [row for number, row in enumerate(rows) if number not in chosen], [rows[number] for number in sorted(chosen)]


def _example(texts: Sequence[np.ndarray], target: int) -> Example:
    tokens = np.concatenate(texts)
    targets = np.full(len(tokens), IGNORED)
    targets[0] = target
    return Example(tokens, targets, len(texts[0]) if len(texts) > 1 else 0)
