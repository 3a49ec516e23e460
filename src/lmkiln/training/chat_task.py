"""Learning to answer: questions and answers, instructions, or conversations."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from math import ceil

import numpy as np

from lmkiln.chat import ChatFormat, Lesson, Message, chat_markers
from lmkiln.data.columns import Columns
from lmkiln.data.examples import Example, ExampleBatches, hold_out, pack
from lmkiln.data.sheets import read_conversations
from lmkiln.data.sources import Source
from lmkiln.data.spelling import spellings
from lmkiln.errors import UserError
from lmkiln.jit.abi import round_up
from lmkiln.progress import quantity
from lmkiln.spec import IGNORED
from lmkiln.tokenizer import Tokenizer
from lmkiln.training.job import DataPlan, Material, Plan, Start, sheet_fingerprint
from lmkiln.training.plan import Brief, choose_settings, choose_spec

log = logging.getLogger(__name__)

SMALL_SHEET_ROWS = 1000  # up to here, every row is there to be learnt
_SHEET_PASSES = 400
_SAMPLE = 2000

Conversation = list[Message]


class ChatTask:
    name = "chat"

    def __init__(self, source: Source, validation: Source | None, columns: Columns) -> None:
        self.fingerprint = sheet_fingerprint(source, validation, columns)
        rows = read_conversations(source, columns)
        self._memorise = len(rows) <= SMALL_SHEET_ROWS
        self._rows, self._held_out = rows, read_conversations(validation, columns) if validation else []
        if not (self._memorise or validation):
            self._rows, self._held_out = hold_out(rows, list(map(_first_question, rows)))
        self._forms = _typed_forms(self._rows) if self._memorise else [[row] for row in self._rows]

    def plan(self, brief: Brief, start: Start) -> Plan:
        size = sum(len(message["content"].encode()) for row in self._rows for message in row)
        # A sheet is to be memorised, so its size does not limit the model's.
        sizing = 40 * size if self._memorise else size
        tokenizer = start.tokenizer
        if tokenizer is None:
            forms = self._forms[:: ceil(size / 4e6)]
            texts = [message["content"] for each in forms for form in _extremes(each) for message in form]
            tokenizer = Tokenizer.train(
                [*texts, *["user\nassistant\nsystem\n"] * len(forms)], choose_spec(brief, sizing).vocab_size
            )
        with_history = start.base is not None or any(len(row) > 2 for row in self._rows)
        tokenizer = Tokenizer(tokenizer.backend, chat_markers(tokenizer, with_history))
        chat, sample = ChatFormat(tokenizer), self._forms[:: ceil(len(self._forms) / _SAMPLE)]
        extremes = list(map(_extremes, sample))
        taught = chat.lessons(form for each in extremes for form in each)
        lengths = np.array(
            [max((len(ids) for form in islice(taught, len(each)) for ids, _ in form), default=0) for each in extremes]
        )
        needed = lengths.max() + 8 if self._memorise else np.quantile(lengths, 0.97)
        length = int(np.clip(round_up(int(needed), 64), 128, 2048))
        spec = start.spec(brief, sizing, tokenizer, context=length)
        if not spec.causal:
            raise UserError("A model that is not causal cannot write answers. Use --task embed.")
        brief = brief.fixing(sequence_length=min(length, spec.context))
        tokens = int(lengths.mean() * len(self._rows)) + 1
        chosen = {"noise": 0.0, "short_start": False}
        if self._memorise:
            chosen |= {"weight_decay": 0.0, "keep": "last", "early_stop": False}  # type: ignore[dict-item]
        passes = (_SHEET_PASSES if start.base is None else 40) if self._memorise else None
        settings = choose_settings(brief, spec, tokens, start.tuning, passes, **chosen)
        manifest = start.manifest(brief, spec, tokenizer)
        if self._memorise:  # a stored answer has one right wording
            manifest = manifest.model_copy(
                update={"sampling": manifest.sampling.replace(temperature=0, repetition_penalty=1)}
            )
        return Plan(manifest, tokenizer, settings, DataPlan(share=1 if self._memorise else brief.share(spec, tokens)))

    def load(self, plan: Plan) -> Material:
        chat, settings, trouble = ChatFormat(plan.tokenizer), plan.settings, Counter[str]()
        length = settings.sequence_length or plan.manifest.model.context
        forms, stored = [], []
        chosen = plan.data.sample(self._forms)
        lessons = chat.lessons(form for each in chosen for form in each)
        for each in chosen:
            examples = _examples(next(lessons), length, trouble)
            typed = [example for _ in each[1:] for example in _examples(next(lessons), length, Counter())]
            forms += [[*examples, *typed]] if len(examples) == 1 else [[example] for example in examples]
            stored += examples
        if not forms:
            raise UserError(
                f"No row has an answer that starts within {length} tokens. Raise --model.context or "
                "--train.sequence_length, and check that the rows hold an assistant's turn."
            )
        for what, count in trouble.items():
            log.warning(f"{count} of {len(chosen)} rows {what}.")
        batches = ExampleBatches(forms, length, settings.batch_size, settings.seed)
        summary = f"{len(self._rows):,} rows, {quantity(batches.size)} tokens{plan.data.described}"
        validation = [example for row in chat.lessons(self._held_out) for example in _examples(row, length, Counter())]
        summary += ", each also as people type it" * self._memorise + f"; {len(validation)} for validation" * bool(
            validation
        )
        return Material(
            batches,
            pack(validation, length) if validation else None,
            summary,
            recital=pack(stored, length) if self._memorise else None,
            question=_first_question((self._held_out or self._rows)[0])[:300],
            stored_answers=len(stored) + trouble.total() - trouble[_CUT.format(length)],
        )


_CUT = "were cut to {} tokens"


def _first_question(row: Conversation) -> str:
    return next((message["content"] for message in row if message["role"] == "user"), "")


def _extremes(forms: list[Conversation]) -> list[Conversation]:
    """A row as it is stored, and as it is most carelessly typed."""
    return forms[:: max(1, len(forms) - 1)]


def _typed_forms(rows: Sequence[Conversation]) -> list[list[Conversation]]:
    """Each row with its last question as people type it, except where that could also be another row's."""
    asked = [spellings(row[-2]["content"]) if len(row) in (2, 3) and row[-2]["role"] == "user" else [] for row in rows]
    answers: dict[str, set[str]] = {}
    for row, forms in zip(rows, asked, strict=True):
        for form in forms:
            answers.setdefault(form, set()).add(row[-1]["content"])
    return [
        [
            row,
            *(
                [*row[:-2], Message(role="user", content=form), row[-1]]
                for form in forms[1:]
                if len(answers[form]) == 1
            ),
        ]
        for row, forms in zip(rows, asked, strict=True)
    ]


def _examples(lessons: Sequence[Lesson], length: int, trouble: Counter[str]) -> list[Example]:
    examples = []
    for ids, learnt in lessons:
        tokens = np.array(ids[: length + 1], np.int32)
        if any(learnt[1 : length + 1]):
            examples.append(Example(tokens[:-1], np.where(learnt[1 : length + 1], tokens[1:], IGNORED)))
    if not examples:
        trouble[
            f"were left out: their answer starts past {length} tokens" if lessons else "have no answer to learn"
        ] += 1
    elif any(len(ids) > length + 1 for ids, _ in lessons):
        trouble[_CUT.format(length)] += 1
    return examples
