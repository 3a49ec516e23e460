"""Learning vectors for texts: from questions that share an answer or label, from pairs, or from scored pairs."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from math import ceil

import numpy as np

from lmkiln.checkpoint import Pooling
from lmkiln.data.batches import Noise
from lmkiln.data.columns import Columns
from lmkiln.data.examples import Example, ExampleBatches, hold_out, pack
from lmkiln.data.sheets import read_answered, read_pairs
from lmkiln.data.sources import Source
from lmkiln.data.spelling import spellings
from lmkiln.errors import UserError
from lmkiln.jit.abi import round_up
from lmkiln.progress import quantity
from lmkiln.spec import IGNORED, SCORE_STEPS
from lmkiln.tokenizer import Tokenizer
from lmkiln.training.job import DataPlan, Material, Plan, Start, sheet_fingerprint
from lmkiln.training.plan import Brief, choose_settings

log = logging.getLogger(__name__)

_FEW_FOR_A_CLASS = 5  # with fewer questions to an answer, the answer and other spellings are examples too
_LONGEST = 256

Row = tuple[Sequence[str], int]  # one text or a pair, and its target


class EmbedTask:
    name = "embed"

    def __init__(self, source: Source, validation: Source | None, columns: Columns) -> None:
        self.fingerprint = sheet_fingerprint(source, validation, columns)
        self._classes: dict[str, int] = {}
        self._scored = self._sparse = False
        self._rows = self._read(source, columns, first=True)
        self._held_out = self._read(validation, columns, first=False) if validation else []
        if not self._classes and not validation:  # a class may need its every example; a pair can be spared
            self._rows, self._held_out = hold_out(self._rows, [texts[0] for texts, _ in self._rows], most=300)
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
        longest = min(pooling.max_tokens or spec.context, spec.context, round_up(int(np.quantile(lengths, 0.999)), 32))
        brief = brief.fixing(sequence_length=max(128, longest * len(self._rows[0][0])))
        chosen = {"noise": 0.05 if start.base else 0.2, "short_start": False, "keep": "last", "early_stop": False}
        chosen |= {"label_smoothing": 0.1 if self._classes else 0.0}
        passes = (12 if self._classes else 4) if start.base else 100
        tokens = int(lengths.mean() * len(texts)) + 1
        settings = choose_settings(brief, spec, tokens, start.tuning, passes, **chosen)
        manifest = start.manifest(brief, spec, tokenizer).model_copy(update={"pooling": pooling})
        return Plan(manifest, tokenizer, settings, DataPlan(share=brief.share(spec, tokens), longest=longest))

    def load(self, plan: Plan) -> Material:
        settings, tokenizer = plan.settings, plan.tokenizer
        length = settings.sequence_length or plan.manifest.model.context
        longest = min(plan.data.longest or length, length // len(self._rows[0][0]))

        def examples(rows: Sequence[Row]) -> list[Example]:
            encoded = iter(tokenizer.encode_cut([text for texts, _ in rows for text in texts], longest)[0])
            return [_example([np.array(next(encoded)) for _ in texts], target) for texts, target in rows]

        rows = plan.data.sample(self._rows)
        spelt = [
            [([form], target) for form in spellings(texts[0])] if self._sparse else [(texts, target)]
            for texts, target in rows
        ]
        made = iter(examples([row for each in spelt for row in each]))
        forms = [list(islice(made, len(each))) for each in spelt]
        noise, parts = Noise(tokenizer), len(self._rows[0][0])

        def disturb(some: list[Example], random: np.random.Generator) -> list[Example]:
            texts = [text for each in some for text in (each.tokens[: each.split], each.tokens[each.split :])[-parts:]]
            thinned = iter(noise.thin(texts, settings.noise, random))
            return [_example([next(thinned)[:longest] for _ in range(parts)], each.targets[0]) for each in some]

        batches = ExampleBatches(forms, length, settings.batch_size, settings.seed, disturb if settings.noise else None)
        kind = (
            f"texts of {len(self._classes):,} classes" if self._classes else "scored pairs" if self._scored else "pairs"
        )
        summary = f"{len(self._rows):,} {kind}, {quantity(batches.size)} tokens{plan.data.described}"
        validation = pack(examples(self._held_out), length) if self._held_out else None
        material = Material(batches, validation, summary + f"; {len(self._held_out)} for validation" * bool(validation))
        if not self._classes:
            return replace(material, scored=self._scored)
        members: dict[int, list[Row]] = {}
        for row in self._rows:
            members.setdefault(row[1], []).append(row)
        typical = examples([row for some in members.values() for row in some[:16]])
        return replace(material, class_members=pack(typical, length))


def _example(texts: Sequence[np.ndarray], target: int) -> Example:
    tokens = np.concatenate(texts)
    targets = np.full(len(tokens), IGNORED)
    targets[0] = target
    return Example(tokens, targets, len(texts[0]) if len(texts) > 1 else 0)
