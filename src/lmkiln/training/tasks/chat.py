"""Learning to answer: questions and answers, instructions, or conversations."""

import heapq
import json
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import islice
from math import ceil
from typing import Any

import numpy as np
from torch import Tensor

from lmkiln.core.chat import ChatExample, ChatFormat, Conversation, Message
from lmkiln.core.chat_fields import fit_fields, tokenizer_for
from lmkiln.core.checkpoint import Checkpoint, Manifest
from lmkiln.core.sampling import MOST_TOKENS, Stopping
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.engine.grammars.learnt import has_spans
from lmkiln.engine.options import DEFAULT_MAX_TOKENS
from lmkiln.errors import UserError
from lmkiln.evaluation.answering import have_one_form
from lmkiln.jit.abi import round_up
from lmkiln.model import Model
from lmkiln.nn import Transformer
from lmkiln.readers.layouts.conversations import read_conversations
from lmkiln.readers.sources import Source
from lmkiln.readers.spelling import spellings
from lmkiln.system.progress import quantity
from lmkiln.training.data.answers import SMALL_SHEET_ROWS, infer_answers
from lmkiln.training.data.packing import Example, ExampleBatches, pack, shared_prefix, without_prefix
from lmkiln.training.data.tagged import FEWEST_TO_EXTRACT
from lmkiln.training.objective import NextToken, Objective, counted_states
from lmkiln.training.plan import DataSettings, RunPlan
from lmkiln.training.planner import PRETRAINED_SIZE, Planner
from lmkiln.training.scoring import Part, Scored
from lmkiln.training.step import StepRunner
from lmkiln.training.task import Task
from lmkiln.training.tasks.extract import ExtractTask, exact_match
from lmkiln.training.tasks.text import bits_per_byte, target_bytes

log = logging.getLogger(__name__)

_SHEET_EPOCHS = {"new": 400, "tuned": 40}  # caps for a timed run, with room to spare for recalling a sheet
_SAMPLE = 2000  # rows that are tokenized to plan with
_CUT = "were cut to {} tokens"
# In nats a token. Held-out answers that leave less than a coin's toss of doubt have one right form.
_DETERMINED_LOSS = math.log(2)
_LEAST_SHARED = 8  # tokens
_TUNING_LENGTH = 384  # enough for products to be bound by arithmetic
_TURN_BYTES = 20  # about what a template adds to a message
_LONGEST_NEW_CONTEXT = 8192  # that a model from scratch is given unasked: one stray row must not set its size


class ChatTask(Task):
    name = "chat"

    def __init__(self, source: Source, validation: Source | None, deadline: float, scored: Part | None = None) -> None:
        super().__init__(source, validation, deadline, scored)
        rows = read_conversations(source)
        self._memorise = len(rows) <= SMALL_SHEET_ROWS and (validation is not None or scored is None)
        self._rows, self._held_out = self._read = rows, read_conversations(validation) if validation else []
        self._answers = infer_answers(rows, exact=self._memorise)
        if not (self._memorise or validation):
            self._rows, self._held_out = self._hold_out(rows, list(map(_first_question, rows)))
        # Another spelling of a question would no longer hold its answer's spans.
        respelt = self._memorise and not (self._answers and has_spans(self._answers))
        self._variants = _typed_variants(self._rows) if respelt else [[row] for row in self._rows]
        self._one_form = bool(self._answers) or have_one_form(self._rows[:: ceil(len(self._rows) / _SAMPLE)])
        self.to_measure = self._validated(self._held_out) if self._one_form else ()

    def preferred(self, base: Checkpoint | None) -> Task:
        """An extractor is far more accurate and faster, for the answers that it can give."""
        from_encoder = base is not None and not base.spec.causal
        if self._answers and (from_encoder or (base is None and len(self._read[0]) >= FEWEST_TO_EXTRACT)):
            with nullcontext() if from_encoder else suppress(UserError):
                return ExtractTask.instead_of(self, *self._read, self._answers)
        return self

    def plan(self, planner: Planner) -> RunPlan:
        size = sum(len(message["content"].encode()) for row in self._rows for message in row.messages)
        # A sheet is to be memorised, so its size does not limit the model's.
        sizing = 40 * size if self._memorise else size
        tokenizer = planner.tokenizer
        if tokenizer is None:
            variants = self._variants[:: ceil(size / 4e6)]
            texts = [text for each in variants for variant in _extremes(each) for text in _texts(variant)]
            tokenizer = Tokenizer.train(
                [*texts, *["user\nassistant\nsystem\n"] * len(variants)], planner.new_spec(sizing).vocab_size
            )
        tokenizer = tokenizer_for(tokenizer, [*self._rows, *self._held_out])
        chat = ChatFormat(tokenizer)
        lengths = _token_counts(chat, self._variants[:: ceil(len(self._variants) / _SAMPLE)])
        # Sequences suit most rows. The few steps that hold a longer one get longer sequences.
        usual = lengths.max() + 8 if self._memorise else np.quantile(lengths, 0.97)
        length = int(np.clip(round_up(int(usual), 64), 128, 2048))
        longest = max(length, round_up(int(_token_counts(chat, self._wordiest()).max()) + 8, 64))
        if planner.base is None:
            longest = min(longest, _LONGEST_NEW_CONTEXT)
        given, shared = planner.train.get("sequence_length"), self._shared_length(chat, planner)
        large = planner.base and planner.base.spec.num_parameters() > PRETRAINED_SIZE
        if large and not self._memorise and planner.machine.device == "cpu":
            length = _TUNING_LENGTH  # the same for any data, since the activations take most of the memory
        length = max(length, round_up(min(4 * shared, shared + 512), 64))
        spec = planner.fixing(sequence_length=length).spec(sizing, tokenizer, context=longest)
        if not spec.causal or (planner.base and planner.base.manifest.headless):
            raise UserError("A model that is not causal cannot write answers. Use --task embed.")
        longest = min(given or longest, spec.context)
        planner = planner.fixing(sequence_length=longest if planner.train.get("compile") else min(length, spec.context))
        shared = shared if shared <= planner.length(spec) - 32 and spec.all_attention else 0
        tokens = int(max(1, lengths.mean() - shared) * len(self._rows)) + 1
        chosen: dict[str, Any] = {"noise": 0.0, "short_start": False}
        if self._memorise:
            chosen |= {"weight_decay": 0.0, "keep": "last", "early_stop": False}
        epochs = _SHEET_EPOCHS["tuned" if planner.base else "new"] if self._memorise else None
        settings = planner.settings(spec, tokens, epochs, longest, self._one_form, **chosen)
        manifest = planner.manifest(spec, tokenizer).model_copy(update={"answers": self._answers})
        if self._answers:
            stopping = Stopping(max_tokens=max(DEFAULT_MAX_TOKENS, longest))
            manifest = manifest.model_copy(update={"stopping": stopping})
        if self._memorise or self._one_form:
            manifest = _with_greedy_decoding(manifest)
        share = 1 if self._memorise else planner.share(spec, tokens)
        return planner.plan(
            self, manifest, tokenizer, settings, DataSettings(share=share, longest=given or spec.context, shared=shared)
        )

    def _shared_length(self, chat: ChatFormat, planner: Planner) -> int:
        """Of the prefix that is worth reading once for each row. Only plain attention can skip what lies between."""
        encoded = chat.examples(self._rows[:: ceil(len(self._rows) / 100)])
        examples = [example for row in encoded for example in _examples(row, MOST_TOKENS, Counter())]
        shared = len(shared_prefix(examples)) if examples and not planner.has_plugin else 0
        return shared if shared >= _LEAST_SHARED else 0

    def _wordiest(self) -> list[list[Conversation]]:
        """The rows that may have the most tokens. Tokenizing all of a large sheet would use up a short budget."""

        def size(variants: list[Conversation]) -> int:
            return sum(len(text.encode()) + _TURN_BYTES for text in _texts(variants[0]))

        return heapq.nlargest(_SAMPLE // 4, [*self._variants, *([row] for row in self._held_out)], key=size)

    def prepare(self, plan: RunPlan) -> None:
        chat, settings, trouble = ChatFormat(plan.tokenizer), plan.settings, Counter[str]()
        fit_fields(plan.tokenizer, [*self._rows, *self._held_out])
        length = plan.sequence_length
        longest = plan.data.longest or length
        variants, stored = [], []
        chosen = plan.data.sample(self._variants)
        encoded = chat.examples(variant for each in chosen for variant in each)
        for each in chosen:
            examples = _examples(next(encoded), longest, trouble)
            typed = [example for _ in each[1:] for example in _examples(next(encoded), longest, Counter())]
            variants += [[*examples, *typed]] if len(examples) == 1 else [[example] for example in examples]
            stored += examples
        if not variants:
            raise UserError(
                f"No row has an answer that starts within {longest} tokens. Raise --model.context or "
                "--train.sequence_length, and check that the rows hold an assistant's turn."
            )
        for what, count in trouble.items():
            log.warning(f"{count} of {len(chosen)} rows {what}.")
        held_out = [each for row in chat.examples(self._held_out) for each in _examples(row, longest, Counter())]
        prefix = shared_prefix([*(example for each in variants for example in each), *held_out])[: plan.data.shared]
        held_out = self._validated(held_out)
        self._shared = shared = len(prefix)
        variants = [[without_prefix(example, shared) for example in each] for each in variants]
        self.batches = ExampleBatches(variants, length, settings.batch_size, settings.seed, prefix=prefix)
        self.summary = f"{len(self._rows):,} rows, {quantity(self.batches.size)} tokens{plan.data.described}"
        self.sample_prompt = _first_question((self._held_out or self._rows)[0])[:300]
        if self._memorise:
            self.summary += ", each also as people type it" if any(each[1:] for each in chosen) else ""
            self._to_recall = pack([without_prefix(example, shared) for example in stored], length, prefix)
            self._stored_answers = len(stored) + trouble.total() - trouble[_CUT.format(longest)]
            self.closing_tokens = self._to_recall.tokens.size
        if held_out:
            self.summary += f"; {len(held_out)} for validation"
            self.validation = pack([without_prefix(example, shared) for example in held_out], length, prefix)
            self.validation_bytes = target_bytes(self.validation, plan.tokenizer) if self.scored else 0
        if plan.manifest.answers:
            self.summary += "\nAnswers   JSON, whose schema the model will keep to"

    @property
    def measure(self) -> str:
        return "exact_match" if self._one_form else "bits_per_byte"

    def score(self, runner: StepRunner, saved: Callable[[], Model]) -> Scored:
        if self._one_form:
            return exact_match(saved(), self.to_measure)
        return Scored(bits_per_byte(runner, self.validation, self.validation_bytes))

    def objective(self, model: Transformer, plan: RunPlan, tuning: bool) -> Objective:
        return NextToken(model, plan.settings.label_smoothing, self._shared)

    def final_metrics(self, runner: StepRunner) -> tuple[dict[str, Any], str]:
        """How many stored answers greedy decoding would give exactly: each of their tokens is the likeliest."""
        if not self._memorise:
            return {}, ""

        def is_likeliest(
            objective: Objective, tokens: Tensor, counted: Tensor, targets: Tensor, segments: Tensor
        ) -> Tensor:
            states = counted_states(objective.model, tokens, counted, segments, self._shared)
            return (states @ objective.model.head_weight.T).argmax(-1) == targets[counted]

        batch = self._to_recall
        right = runner.evaluate(batch, is_likeliest, ()).cpu().numpy() > 0
        rows, length = batch.tokens.shape
        examples = (batch.fields["segments"] + length * np.arange(rows)[:, None])[batch.counted]
        recalled = len(np.unique(examples)) - len(np.unique(examples[~right]))
        figures = {"recalled": recalled, "stored_answers": self._stored_answers}
        return figures, f"It recalls {recalled} of {self._stored_answers} stored answers exactly"

    def finished(self, manifest: Manifest, result: Mapping[str, Any]) -> Manifest:
        return _with_greedy_decoding(manifest) if result.get("val_loss", math.inf) < _DETERMINED_LOSS else manifest


def _with_greedy_decoding(manifest: Manifest) -> Manifest:
    """For answers that have one right form, which sampling and penalties could only spoil."""
    penalties = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    return manifest.model_copy(update={"sampling": manifest.sampling.replace(temperature=0, **penalties)})


def _token_counts(chat: ChatFormat, rows: Sequence[list[Conversation]]) -> np.ndarray:
    """For each row's variants, the tokens of their longest example."""
    extremes = list(map(_extremes, rows))
    encoded = chat.examples(variant for each in extremes for variant in each)
    return np.array(
        [
            max((len(ids) for variant in islice(encoded, len(each)) for ids, _ in variant), default=0)
            for each in extremes
        ]
    )


def _first_question(row: Conversation) -> str:
    return next((message["content"] for message in row.messages if message["role"] == "user"), "")


def _texts(row: Conversation) -> list[str]:
    """About what the template will write of it."""
    texts = [message["content"] for message in row.messages]
    structures = [row.variables, *(message.get("tool_calls") for message in row.messages)]
    return texts + [json.dumps(each, ensure_ascii=False) for each in structures if each]


def _extremes(variants: list[Conversation]) -> list[Conversation]:
    """A row as it is stored, and as it is most carelessly typed."""
    return variants[:: max(1, len(variants) - 1)]


def _typed_variants(rows: Sequence[Conversation]) -> list[list[Conversation]]:
    """Each row with its last question as people type it, except where that could also be another row's."""
    turns = [row.messages for row in rows]
    asked = [spellings(row[-2]["content"]) if len(row) in (2, 3) and row[-2]["role"] == "user" else [] for row in turns]
    answers: dict[str, set[str]] = {}
    for row, variants in zip(turns, asked, strict=True):
        for variant in variants:
            answers.setdefault(variant, set()).add(repr(row[-1]))

    def typed(row: Conversation, question: str) -> Conversation:
        return row._replace(messages=[*row.messages[:-2], Message(role="user", content=question), row.messages[-1]])

    return [
        [row, *(typed(row, variant) for variant in variants[1:] if len(answers[variant]) == 1)]
        for row, variants in zip(rows, asked, strict=True)
    ]


def _examples(encoded: Sequence[ChatExample], length: int, trouble: Counter[str]) -> list[Example]:
    examples = []
    for ids, loss_mask in encoded:
        tokens, counted = np.array(ids[: length + 1], np.int32), np.array(loss_mask[1 : length + 1], bool)
        if counted.any():
            examples.append(Example(tokens[:-1], counted, {"targets": tokens[1:]}))
    if not examples:
        trouble[
            f"were left out: their answer starts past {length} tokens" if encoded else "have no answer to learn"
        ] += 1
    elif any(len(ids) > length + 1 for ids, _ in encoded):
        trouble[_CUT.format(length)] += 1
    return examples


TASK = ChatTask
