"""A model, ready to use."""

import logging
import operator
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

import numpy as np

from lmkiln.core.chat import ChatFormat, ChatPrompt, checked_messages, checked_variables
from lmkiln.core.checkpoint import Checkpoint
from lmkiln.core.executor import Chunk, check_chunk
from lmkiln.core.sampling import MOST_TOKENS
from lmkiln.core.tokenizer import TextStream
from lmkiln.engine import embedding, scoring
from lmkiln.engine.proposers import PromptLookup
from lmkiln.engine.request import Generation, Request
from lmkiln.engine.runtime import Runtime
from lmkiln.engine.sampler import Sampler, Workspace
from lmkiln.engine.scheduler import Scheduler
from lmkiln.engine.stopping import StopFilter
from lmkiln.engine.stream import Stream, complete
from lmkiln.errors import UserError, unknown
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.sources import Source
from lmkiln.system.processes import ForkSafeLock

if TYPE_CHECKING:
    from lmkiln.evaluation.classification import Classification
    from lmkiln.inspection.views import Inspection
    from lmkiln.nn import Transformer

log = logging.getLogger(__name__)

Prompt = str | Sequence[int] | np.ndarray
Messages = str | Sequence[Mapping[str, Any]]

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


class Model:
    """Made by `lmkiln.load` and `lmkiln.train`. Several threads may use one, and then share its batches."""

    def __init__(
        self, checkpoint: Checkpoint, runtime: Runtime, prefix_cache: bool = True, prompt_lookup: bool = True
    ) -> None:
        self.checkpoint, self.runtime = checkpoint, runtime
        self.name, self.spec, self.tokenizer = checkpoint.name, checkpoint.spec, checkpoint.tokenizer
        self._workspace = Workspace(self.spec.output_vocab_size)
        self._prefix_cache, self._prompt_lookup, self._starting = prefix_cache, prompt_lookup, ForkSafeLock()
        self._scheduler: Scheduler | None = None

    def __repr__(self) -> str:
        return f"<lmkiln.Model {self.name}: {self.num_parameters():,} parameters, {self.runtime}>"

    @property
    def scheduler(self) -> Scheduler:
        """Made on first use, which packs the weights."""
        with self._starting:
            self._scheduler = self._scheduler or Scheduler(self.runtime.executor(self.checkpoint), self._prefix_cache)
            return self._scheduler

    def num_parameters(self, non_embedding: bool = False) -> int:
        return self.spec.num_parameters(non_embedding)

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generation: ...  # type: ignore[overload-overlap]

    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Unpack[GenerationOptions]) -> list[Generation]: ...

    def generate(self, prompt: Any, **options: Unpack[GenerationOptions]) -> Generation | list[Generation]:
        """Continue a prompt, or a list of prompts as one batch. Each gets the reply that it would get alone."""
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        several = isinstance(prompt, list | tuple) and not (prompt and _is_whole(prompt[0]))
        requests = [self.request(each, **options) for each in (prompt if several else [prompt])]
        results = complete(self.scheduler, requests)
        return results if several else results[0]

    def stream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Stream:
        """The continuation of a prompt, in pieces of text as it is written."""
        return Stream(self.scheduler, self.request(prompt, **options))

    @overload
    def chat(
        self,
        messages: Messages,
        stream: Literal[False] = False,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generation: ...

    @overload
    def chat(
        self,
        messages: Messages,
        stream: Literal[True],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Stream: ...

    def chat(
        self,
        messages: Messages,
        stream: bool = False,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generation | Stream:
        """The reply to a list of {"role", "content"} messages, or to one question.

        A history that was read before is not read again. Its oldest turns go when the context is full, and the reply
        counts them in `messages_dropped`. `chat_template_kwargs` are variables for the model's template.
        """
        request = self.request(self.chat_prompt(messages, options.get("max_tokens"), chat_template_kwargs), **options)
        return Stream(self.scheduler, request) if stream else complete(self.scheduler, [request])[0]

    @cached_property
    def chat_format(self) -> ChatFormat:
        if not self.tokenizer.special_tokens.chat_template:
            raise UserError(
                f"{self.short_name} has no chat template: it continues text. Use `generate`, or teach it to answer "
                "with `lmkiln train SHEET --from MODEL`."
            )
        return ChatFormat(self.tokenizer)

    def chat_prompt(
        self, messages: Messages, max_tokens: int | None = None, variables: Mapping[str, Any] | None = None
    ) -> ChatPrompt:
        """The ids that ask for a reply, leaving some of the context for it."""
        reserved = min(_within(max_tokens, "max_tokens", MOST_TOKENS) or DEFAULT_MAX_TOKENS, self.spec.context // 3)
        room = self.spec.context - reserved
        return self.chat_format.prompt(checked_messages(messages), room, checked_variables(variables))

    def request(self, prompt: Prompt | ChatPrompt, **options: Unpack[GenerationOptions]) -> Request:
        """A checked request, not yet handed to the scheduler."""
        if not self.spec.causal:
            raise UserError(f"{self.short_name} is an encoder: it can embed text, but not write any.")
        for name in options.keys() - GenerationOptions.__annotations__.keys():
            raise unknown("option", name, GenerationOptions.__annotations__)
        defaults, stopping = self.checkpoint.manifest.sampling, self.checkpoint.manifest.stopping
        sampling = defaults.replace(**{name: options.get(name) for name in type(defaults).model_fields})
        max_tokens = _within(options.get("max_tokens"), "max_tokens", MOST_TOKENS)
        seed, stop = options.get("seed"), options.get("stop")
        if seed is not None and not _is_whole(seed):
            raise UserError(f"seed must be a whole number, not {seed!r}.")
        seed = secrets.randbits(63) if seed is None else int(seed)
        prompt, messages_dropped = prompt if isinstance(prompt, ChatPrompt) else (prompt, 0)
        tokens = self.prompt_tokens(prompt, options.get("markers", False))
        request = Request(
            tokens,
            self.spec.context,
            (stopping.max_tokens or DEFAULT_MAX_TOKENS) if max_tokens is None else max_tokens,
            () if options.get("ignore_eos") else self.tokenizer.special_tokens.ends,
            Sampler(self._workspace, sampling, seed, tokens, self._checked_bias(options.get("logit_bias"))),
            TextStream(self.tokenizer, tokens),
            StopFilter(stopping.stop if stop is None else stop, self.tokenizer.special_ids),
            _within(options.get("logprobs"), "logprobs", MOST_LOGPROBS),
            keep_first=tokens[0] == self.tokenizer.bos,
            messages_dropped=messages_dropped,
        )
        if self._prompt_lookup:
            request.proposer = PromptLookup(request.window)
        if request.prompt_tokens_cut:
            log.warning(
                f"The prompt has {len(tokens)} tokens and the context is {self.spec.context}, "
                f"so its first {request.prompt_tokens_cut} were cut."
            )
        return request

    def _checked_bias(self, biases: object) -> Mapping[int, float]:
        if biases is None:
            return {}
        if not isinstance(biases, Mapping) or not all(
            _is_whole(token) and isinstance(bias, Real) and abs(float(bias)) <= LARGEST_BIAS
            for token, bias in biases.items()
        ):
            raise UserError(f"logit_bias must map token ids to numbers from -{LARGEST_BIAS} to {LARGEST_BIAS}.")
        self._checked(biases)
        return biases

    def prompt_tokens(self, prompt: Prompt, special: bool = False) -> list[int]:
        """Checked ids. An empty prompt stands for the start of a document."""
        tokens = self.tokenizer.encode_prompt(prompt, special) if isinstance(prompt, str) else prompt
        return self._checked(tokens) or [self.tokenizer.start]

    def _checked(self, tokens: Iterable[Any]) -> list[int]:
        try:
            if isinstance(tokens, bytes):
                raise TypeError
            ids = list(map(operator.index, tokens))
        except TypeError:
            raise UserError("Expected a string or a flat list of whole token ids.") from None
        check_chunk(self.spec, Chunk(ids, None), whole=False)
        return ids

    def logits(self, tokens: Prompt) -> np.ndarray:
        """(tokens, vocabulary) float32: row i scores the token after the first i + 1."""
        ids = self.prompt_tokens(tokens) if isinstance(tokens, str) else self._checked(tokens)
        check_chunk(self.spec, Chunk(ids, None))
        if not self.spec.causal:
            if not self.checkpoint.manifest.encoder_logits:
                raise UserError(f"{self.name} is an encoder, and has no logits. Use `embed`.")
            (states,) = scoring.prefill(self.scheduler, ids, hidden=True)
            return np.asarray(states @ self.checkpoint.weights[self.spec.head_name].T)
        logits, row = np.empty((len(ids), self.spec.output_vocab_size), np.float32), 0
        for rows in scoring.prefill(self.scheduler, ids):
            logits[row : row + len(rows)] = rows
            row += len(rows)
        return logits

    def score_endings(self, texts: Sequence[tuple[list[int], int]]) -> Iterator[scoring.Scores]:
        """For each text's ids and a count, the log probabilities of that many last tokens."""
        return scoring.score_endings(self.scheduler, texts)

    def embed(
        self,
        texts: str | Iterable[Prompt],
        normalize: bool | None = None,
        *,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> np.ndarray:
        """(texts, width) float32, or (width,) for one string: the mean of each text's final states.

        A sentence encoder follows its own settings for pooling, prompts and `normalize`.
        prompt_name: one of the model's prompts, such as "query" or "document", in place of its default one.
        truncate: read only the start of a text that is too long. Otherwise its windows are pooled.
        """
        given = [texts] if isinstance(texts, str) else list(texts)
        vectors = self.embed_and_count(given, normalize, prompt_name, truncate).vectors
        return vectors[0] if isinstance(texts, str) else vectors

    @property
    def dimensions(self) -> int:
        """Of the vectors that `embed` gives."""
        return min(self.spec.width, self.checkpoint.manifest.pooling.dimensions or self.spec.width)

    def embed_and_count(
        self, texts: Sequence[Prompt], normalize: bool | None, prompt_name: str | None, truncate: bool = False
    ) -> embedding.Embedded:
        splitter = embedding.Splitter(self.tokenizer, self.checkpoint.manifest.pooling, self.spec.context, prompt_name)
        return embedding.embed_texts(
            self.scheduler, splitter, texts, self.prompt_tokens, self.dimensions, normalize, truncate
        )

    @overload
    def classify(self, texts: str) -> "Classification": ...  # type: ignore[overload-overlap]

    @overload
    def classify(self, texts: Iterable[str]) -> list["Classification"]: ...

    def classify(self, texts: str | Iterable[str]) -> "Classification | list[Classification]":
        """A classifier's `label`, its `probability`, all `probabilities` and whether it is `unsure`, for each text."""
        from lmkiln.evaluation.classification import classify

        return classify(self, [texts])[0] if isinstance(texts, str) else classify(self, list(texts))

    @cached_property
    def class_directions(self) -> np.ndarray:
        return embedding.unit(self.checkpoint.weights["classifier.weight"])

    def predict(self, data: Any, out: str | Path, **reading: Any) -> int:
        """Write every row of the files to `out`, with the model's label beside it. It returns the number of rows."""
        from lmkiln.evaluation.prediction import predict

        return predict(self, Source.find(data, ReadOptions.of(reading)), out)

    def attention(self, text: Prompt) -> np.ndarray:
        """(layers, heads, query, key) float32 attention weights."""
        from lmkiln.inspection import views

        return views.attention(self, self.prompt_tokens(text))

    def inspect(self, text: Prompt) -> "Inspection":
        """Attention, surprise, predictions by layer and weights over depth. It shows in a notebook, and has `save`."""
        from lmkiln.inspection import views

        return views.inspect(self, self.prompt_tokens(text))

    @property
    def short_name(self) -> str:
        """A hub id, or the last part of a path: the rest is nobody else's business."""
        return Path(self.name).resolve().name if Path(self.name).exists() else self.name

    @cached_property
    def module(self) -> "Transformer":
        """The model as a float32 torch module."""
        return self.runtime.module(self.checkpoint)

    def evaluate(
        self, data: Any, column: str | None = None, encoding: str | None = None, **reading: Any
    ) -> dict[str, Any]:
        """Measure the model on files. Load it with precision="f32" for the standard figures.

        Text gives bits per byte, questions with answers their loss, pairs a correlation, and labels an accuracy.
        """
        from lmkiln.evaluation import evaluate

        return evaluate(self, data, ReadOptions.of(reading | {"column": column, "encoding": encoding}))


def _is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer)


def _within(value: Any, name: str, most: int) -> int | None:
    if value is not None and not (_is_whole(value) and 0 <= value <= most):
        raise UserError(f"{name} must be a whole number from 0 to {most}, not {value!r}.")
    return None if value is None else int(value)
