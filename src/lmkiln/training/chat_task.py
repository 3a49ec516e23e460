"""Learning to answer: questions and answers, instructions, or conversations."""

import heapq
import json
import logging
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from math import ceil
from typing import Any

import numpy as np

from lmkiln.chat import ChatFormat, Lesson, Message, chat_markers
from lmkiln.checkpoint import Manifest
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
_TURN_BYTES = 20  # about what a template adds to a message
_LONGEST_NEW_CONTEXT = 8192  # that a model from scratch is given unasked: one stray row must not set its size
_LABEL_WORDS = 4  # an answer this short is a label, a number or a name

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
        tokenizer = Tokenizer(tokenizer.backend, chat_markers(tokenizer, [*self._rows, *self._held_out]))
        chat = ChatFormat(tokenizer)
        lengths = _token_counts(chat, self._forms[:: ceil(len(self._forms) / _SAMPLE)])
        # Sequences suit most rows. The few steps that hold a longer one get longer sequences.
        usual = lengths.max() + 8 if self._memorise else np.quantile(lengths, 0.97)
        length = int(np.clip(round_up(int(usual), 64), 128, 2048))
        longest = max(length, round_up(int(_token_counts(chat, self._wordiest()).max()) + 8, 64))
        if start.base is None:
            longest = min(longest, _LONGEST_NEW_CONTEXT)
        given = brief.train.get("sequence_length")
        spec = start.spec(brief.fixing(sequence_length=length), sizing, tokenizer, context=longest)
        if not spec.causal:
            raise UserError("A model that is not causal cannot write answers. Use --task embed.")
        longest = min(given or longest, spec.context)
        brief = brief.fixing(sequence_length=longest if brief.train.get("compile") else min(length, spec.context))
        tokens = int(lengths.mean() * len(self._rows)) + 1
        chosen: dict[str, Any] = {"noise": 0.0, "short_start": False}
        if self._memorise:
            chosen |= {"weight_decay": 0.0, "keep": "last", "early_stop": False}
        passes = (_SHEET_PASSES if start.base is None else 40) if self._memorise else None
        settings = choose_settings(brief, spec, tokens, passes, longest, **chosen)
        manifest = start.manifest(brief, spec, tokenizer)
        if self._memorise or _have_one_form(self._rows[:: ceil(len(self._rows) / _SAMPLE)]):
            manifest = with_greedy_decoding(manifest)
        share = 1 if self._memorise else brief.share(spec, tokens)
        return Plan(manifest, tokenizer, settings, DataPlan(share=share, longest=given or spec.context))

    def _wordiest(self) -> list[list[Conversation]]:
        """The rows that may have the most tokens. Tokenizing all of a large sheet would use up a short budget."""

        def size(forms: list[Conversation]) -> int:
            return sum(len(message["content"].encode()) + _TURN_BYTES for message in forms[0])

        return heapq.nlargest(_SAMPLE // 4, [*self._forms, *([row] for row in self._held_out)], key=size)

    def load(self, plan: Plan) -> Material:
        chat, settings, trouble = ChatFormat(plan.tokenizer), plan.settings, Counter[str]()
        context = plan.manifest.model.context
        length = settings.sequence_length or context
        longest = plan.data.longest or length
        forms, stored = [], []
        chosen = plan.data.sample(self._forms)
        lessons = chat.lessons(form for each in chosen for form in each)
        for each in chosen:
            examples = _examples(next(lessons), longest, trouble)
            typed = [example for _ in each[1:] for example in _examples(next(lessons), longest, Counter())]
            forms += [[*examples, *typed]] if len(examples) == 1 else [[example] for example in examples]
            stored += examples
        if not forms:
            raise UserError(
                f"No row has an answer that starts within {longest} tokens. Raise --model.context or "
                "--train.sequence_length, and check that the rows hold an assistant's turn."
            )
        for what, count in trouble.items():
            log.warning(f"{count} of {len(chosen)} rows {what}.")
        batches = ExampleBatches(forms, length, settings.batch_size, settings.seed)
        summary = f"{len(self._rows):,} rows, {quantity(batches.size)} tokens{plan.data.described}"
        validation = [example for row in chat.lessons(self._held_out) for example in _examples(row, longest, Counter())]
        summary += ", each also as people type it" * self._memorise + f"; {len(validation)} for validation" * bool(
            validation
        )
        return Material(
            batches,
            pack(validation, length) if validation else None,
            summary,
            recital=pack(stored, length) if self._memorise else None,
            question=_first_question((self._held_out or self._rows)[0])[:300],
            stored_answers=len(stored) + trouble.total() - trouble[_CUT.format(longest)],
        )


_CUT = "were cut to {} tokens"


def with_greedy_decoding(manifest: Manifest) -> Manifest:
    """For answers that have one right form, which sampling and penalties could only spoil."""
    penalties = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    return manifest.model_copy(update={"sampling": manifest.sampling.replace(temperature=0, **penalties)})


def _have_one_form(rows: Sequence[Conversation]) -> bool:
    """Whether nearly all answers are JSON, very short, quoted from the question, or shared with many other rows."""
    answers = Counter(row[-1]["content"] for row in rows)

    def is_fixed(row: Conversation) -> bool:
        answer = row[-1]["content"]
        if answers[answer] >= 3 or any(answer in message["content"] for message in row[:-1]):
            return True
        try:
            json.loads(answer.removeprefix("```json").strip("`"))
        except (ValueError, RecursionError):
            return len(answer.split()) <= _LABEL_WORDS and len(answer.encode()) <= 10 * _LABEL_WORDS
        return True

    return sum(map(is_fixed, rows)) >= 0.9 * len(rows)


def _token_counts(chat: ChatFormat, rows: Sequence[list[Conversation]]) -> np.ndarray:
    """For each row's forms, the tokens of their longest example."""
    extremes = list(map(_extremes, rows))
    taught = chat.lessons(form for each in extremes for form in each)
    return np.array(
        [max((len(ids) for form in islice(taught, len(each)) for ids, _ in form), default=0) for each in extremes]
    )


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
