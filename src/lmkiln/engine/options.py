"""The options of a call that writes text, and the checks on them."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, TypedDict

import numpy as np

from lmkiln.errors import UserError

DEFAULT_MAX_TOKENS = 256
MOST_LOGPROBS = 20
LARGEST_BIAS = 100  # as in OpenAI's API


class GenerationOptions(TypedDict, total=False):
    """Sampling settings that are left out, or None, come from the model."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None  # added to these tokens' logits
    stop: str | Sequence[str] | None
    seed: int | None
    ignore_eos: bool
    markers: bool  # read special tokens that the prompt spells as those tokens
    logprobs: int | None  # score each new token, with this many alternatives
    schema: Any  # a JSON schema or a pydantic class. False frees a chat from the model's own
    regex: str | None  # that the whole reply must match
    choices: Sequence[str] | None  # of which the reply is one


class ChatOptions(GenerationOptions, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None  # auto, none, required, or one tool
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None  # variables for the model's template
    continue_final_message: bool | None  # go on with the last message, which is the assistant's


def is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer)


def within(value: Any, name: str, most: int) -> int | None:
    if value is not None and not (is_whole(value) and 0 <= value <= most):
        raise UserError(f"{name} must be a whole number from 0 to {most}, not {value!r}.")
    return None if value is None else int(value)


def checked_bias(biases: object) -> Mapping[int, float]:
    if biases is None:
        return {}
    if not isinstance(biases, Mapping) or not all(
        is_whole(token) and isinstance(bias, Real) and abs(float(bias)) <= LARGEST_BIAS
        for token, bias in biases.items()
    ):
        raise UserError(f"logit_bias must map token ids to numbers from -{LARGEST_BIAS} to {LARGEST_BIAS}.")
    return biases
