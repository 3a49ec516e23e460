"""Learning from chosen and rejected replies, by direct preference optimisation (Rafailov et al., 2023)."""

import copy
import logging
from collections.abc import Callable, Sequence
from math import ceil
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.core.chat import ChatExample, ChatFormat
from lmkiln.core.chat_fields import fit_fields, tokenizer_for
from lmkiln.errors import UserError
from lmkiln.jit.abi import round_up
from lmkiln.model import Model
from lmkiln.nn import Transformer
from lmkiln.nn.lora import adapters_off
from lmkiln.nn.loss import token_losses
from lmkiln.readers.layouts.preferences import Preference, read_preferences
from lmkiln.readers.sources import Source
from lmkiln.system.progress import quantity
from lmkiln.training.data.packing import Example, ExampleBatches, pack
from lmkiln.training.objective import Objective, counted_states
from lmkiln.training.plan import DataSettings, RunPlan
from lmkiln.training.planner import Planner
from lmkiln.training.scoring import Part, Scored
from lmkiln.training.step import StepRunner
from lmkiln.training.task import Task

log = logging.getLogger(__name__)

_GENTLENESS = 0.2  # of the rates for tuning: this loss can be lowered by making both replies unlikely
_LEAST_PAIRS = 4  # in a step, as a rule
_MOST_HELD_OUT = 200


class PreferenceLoss(Objective):
    """-log sigmoid(beta * margin) for each pair. The margin is what the chosen reply has gained on the rejected one,
    in log probability, since the base model."""

    def __init__(self, model: Transformer, beta: float, has_adapters: bool) -> None:
        super().__init__(model)
        self.beta = beta
        self.reference = None if has_adapters else copy.deepcopy(model).requires_grad_(False)

    def margins(self, tokens: Tensor, counted: Tensor, targets: Tensor, sides: Tensor, segments: Tensor) -> Tensor:
        """`sides` is 1 in a chosen reply, and -1 in a rejected one. A pair is counted at its first token."""
        replied = sides != 0

        def losses(model: Transformer) -> Tensor:
            states = counted_states(model, tokens, replied, segments, 0)
            return token_losses(model.for_head(states), model.working_head, targets[replied].long())

        reference, training = self.reference or self.model, self.training
        with torch.no_grad(), adapters_off(reference):
            before = losses(reference.eval())
        self.train(training)
        gains, pairs = (before - losses(self.model)) * sides[replied], counted.flatten().cumsum(0).view_as(counted) - 1
        return gains.new_zeros(int(counted.sum())).index_add(0, pairs[replied], gains)

    def forward(self, **arrays: Tensor) -> tuple[Tensor, Tensor]:
        loss = -F.logsigmoid(self.beta * self.margins(**arrays)).sum()
        return loss, loss.detach()


def _example(chosen: ChatExample, rejected: ChatExample) -> Example:
    tokens = np.array(chosen.tokens[:-1] + rejected.tokens[:-1], np.int32)
    fields = {
        "targets": np.array(chosen.tokens[1:] + rejected.tokens[1:], np.int32),
        "sides": np.r_[np.array(chosen.loss_mask[1:], np.int8), -np.array(rejected.loss_mask[1:], np.int8)],
    }
    return Example(tokens, np.arange(len(tokens)) == 0, fields, (len(chosen.tokens) - 1,))


def _examples(chat: ChatFormat, rows: Sequence[Preference], longest: int) -> list[Example]:
    """Without the pairs that are too long: cut short, a reply might no longer be the better one."""
    encoded = [examples[-1] for examples in chat.examples(side for row in rows for side in row)]
    pairs = zip(encoded[::2], encoded[1::2], strict=True)
    return [_example(*pair) for pair in pairs if all(len(side.tokens) <= longest + 1 for side in pair)]


class PreferenceTask(Task):
    name = "preference"

    def __init__(self, source: Source, validation: Source | None, deadline: float, scored: Part | None = None) -> None:
        super().__init__(source, validation, deadline, scored)
        self._rows, self._held_out = read_preferences(source), read_preferences(validation) if validation else []
        if not validation:
            prompts = [row.chosen.messages[-2]["content"] for row in self._rows]
            self._rows, self._held_out = self._hold_out(
                self._rows, prompts, 0.05 * (len(prompts) >= 200), _MOST_HELD_OUT
            )
        self._sides = [side for row in (*self._rows, *self._held_out) for side in row]

    def plan(self, planner: Planner) -> RunPlan:
        base = planner.base
        if base is None or not base.manifest.writes or not base.tokenizer.special_tokens.chat_template:
            raise UserError(
                "Preferences refine a model that can chat already. Name one with --from, or first learn the chosen "
                "replies with --task lm."
            )
        tokenizer = tokenizer_for(base.tokenizer, self._sides)
        spec = planner.spec(0, tokenizer).replace(dropout=0.0)  # or the model would differ from itself
        sample = _examples(ChatFormat(tokenizer), self._rows[:: ceil(len(self._rows) / 500)], spec.context)
        if not sample:
            raise UserError(f"No pair of replies fits the model's context of {spec.context} tokens.")
        lengths = np.array([len(example.tokens) for example in sample])
        length = min(spec.context, int(np.clip(round_up(int(np.quantile(lengths, 0.8)), 64), 256, 1024)))
        rows = 2 * planner.machine.ranks * ceil(_LEAST_PAIRS * lengths.mean() / length / 2)
        planner = planner.fixing(sequence_length=length, batch_size=rows)
        tokens, longest = int(lengths.mean() * len(self._rows)), int(lengths.max())
        settings = planner.settings(spec, tokens, 3, longest, noise=0.0, weight_decay=0.0, short_start=False)
        rates = {name: _GENTLENESS * getattr(settings, name) for name in ("lr", "adam_lr") if name not in planner.train}
        manifest = planner.manifest(spec, tokenizer).model_copy(update={"answers": base.manifest.answers})
        data = DataSettings(share=planner.share(spec, tokens), longest=spec.context)
        return planner.plan(self, manifest, tokenizer, settings.model_copy(update=rates), data)

    def prepare(self, plan: RunPlan) -> None:
        fit_fields(plan.tokenizer, self._sides)
        chat, settings, rows = ChatFormat(plan.tokenizer), plan.settings, plan.data.sample(self._rows)
        examples = _examples(chat, rows, plan.spec.context)
        if len(examples) < len(rows):
            log.warning(f"{len(rows) - len(examples)} of {len(rows)} pairs were left out: they do not fit the context.")
        self.batches = ExampleBatches(
            [[each] for each in examples], plan.sequence_length, settings.batch_size, settings.seed
        )
        self.summary = (
            f"{len(self._rows):,} pairs of replies, {quantity(self.batches.size)} tokens{plan.data.described}"
        )
        if held_out := _examples(chat, self._validated(self._held_out), plan.spec.context):
            self.summary += f"; {len(held_out)} for validation"
            self.validation = pack(held_out, plan.sequence_length)
            self._checked = self.validation.rows(
                slice(max(8, plan.planned_tokens // 10 // self.validation.tokens.shape[1]))
            )
            self.closing_tokens = 2 * self._checked.tokens.size

    @property
    def measure(self) -> str:
        return "reward_accuracy"

    def score(self, runner: StepRunner, saved: Callable[[], Model]) -> Scored:
        """A tie counts as half, so that the untuned model scores as chance does."""
        assert self.validation is not None
        margins = runner.evaluate(self.validation, PreferenceLoss.margins, ())
        return Scored(float(margins.sign().mean() + 1) / 2, len(margins))

    def objective(self, model: Transformer, plan: RunPlan, tuning: bool) -> Objective:
        model.embed.requires_grad_(False)
        model.head_weight.requires_grad_(False)
        return PreferenceLoss(model, plan.settings.beta, has_adapters=bool(plan.lora))

    def final_metrics(self, runner: StepRunner) -> tuple[dict[str, Any], str]:
        if self.validation is None:
            return {}, ""
        share = float((runner.evaluate(self._checked, PreferenceLoss.margins, ()) > 0).float().mean())
        words = f"It has moved towards the chosen reply in {share:.0%} of {self._checked.terms} held-out pairs"
        return {"val_reward_accuracy": share}, words


TASK = PreferenceTask
