"""A model, ready to use."""

import logging
import operator
import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

import numpy as np

from lmkiln.chat import ChatFormat, checked_messages
from lmkiln.checkpoint import Checkpoint
from lmkiln.engine import embedding, reading
from lmkiln.engine.request import Generation, Request
from lmkiln.engine.sampler import Sampler, Workspace
from lmkiln.engine.scheduler import Scheduler
from lmkiln.engine.stopping import StopFilter
from lmkiln.engine.stream import Stream
from lmkiln.errors import UserError, unknown
from lmkiln.executor import Chunk, check_chunk
from lmkiln.progress import progress_bar
from lmkiln.runtime import Runtime
from lmkiln.tokenizer import TextStream

if TYPE_CHECKING:
    from lmkiln.inspection.views import Inspection
    from lmkiln.nn import Transformer

log = logging.getLogger(__name__)

Prompt = str | Sequence[int] | np.ndarray
Messages = str | Sequence[Mapping[str, Any]]

DEFAULT_MAX_TOKENS = 256
MOST_TOKENS = 1 << 24
MOST_LOGPROBS = 20


class GenerationOptions(TypedDict, total=False):
    """Sampling settings that are left out, or None, come from the model."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    seed: int | None
    ignore_eos: bool
    markers: bool  # read a marker's spelling in the prompt as that marker
    logprobs: int | None  # score each new token, with this many alternatives


class Model:
    """Made by `lmkiln.load` and `lmkiln.train`. Several threads may use one, and then share its batches."""

    def __init__(
        self, checkpoint: Checkpoint, runtime: Runtime, prefix_cache: bool = True, prompt_lookup: bool = True
    ) -> None:
        self.checkpoint, self.runtime = checkpoint, runtime
        self.name, self.spec, self.tokenizer = checkpoint.name, checkpoint.spec, checkpoint.tokenizer
        self._workspace = Workspace(self.spec.output_vocab_size)
        self._shortcuts, self._starting = (prefix_cache, prompt_lookup), threading.Lock()
        self._scheduler: Scheduler | None = None

    def __repr__(self) -> str:
        return f"<lmkiln.Model {self.name}: {self.num_parameters():,} parameters, {self.runtime}>"

    @property
    def scheduler(self) -> Scheduler:
        """Made on first use, which packs the weights."""
        with self._starting:
            self._scheduler = self._scheduler or Scheduler(self.runtime.executor(self.checkpoint), *self._shortcuts)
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
        streams = [Stream(self.scheduler, request) for request in requests]
        try:
            results = [stream.result() for stream in streams]
        finally:
            for stream in streams:
                stream.close()
        return results if several else results[0]

    def stream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Stream:
        """The continuation of a prompt, in pieces of text as it is written."""
        return Stream(self.scheduler, self.request(prompt, **options))

    @overload
    def chat(
        self, messages: Messages, stream: Literal[False] = False, **options: Unpack[GenerationOptions]
    ) -> Generation: ...

    @overload
    def chat(self, messages: Messages, stream: Literal[True], **options: Unpack[GenerationOptions]) -> Stream: ...

    def chat(
        self, messages: Messages, stream: bool = False, **options: Unpack[GenerationOptions]
    ) -> Generation | Stream:
        """The reply to a list of {"role", "content"} messages, or to one question.

        A history that was read before is not read again, and its oldest turns go when the context is full.
        """
        with ExitStack() as unless_streamed:
            reply = Stream(
                self.scheduler, self.request(self.chat_prompt(messages, options.get("max_tokens")), **options)
            )
            return reply if stream else unless_streamed.enter_context(reply).result()

    @cached_property
    def chat_format(self) -> ChatFormat:
        if not self.tokenizer.markers.chat_template:
            raise UserError(
                f"{self.name} has no chat template: it continues text. Use `generate`, or teach it to answer "
                "with `lmkiln train SHEET --from MODEL`."
            )
        return ChatFormat(self.tokenizer)

    def chat_prompt(self, messages: Messages, max_tokens: int | None = None) -> list[int]:
        """The ids that ask for a reply, leaving some of the context for it."""
        reserved = min(_within(max_tokens, "max_tokens", MOST_TOKENS) or DEFAULT_MAX_TOKENS, self.spec.context // 3)
        return self.chat_format.prompt(checked_messages(messages), self.spec.context - reserved)

    def request(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Request:
        """A checked request, not yet handed to the scheduler."""
        if not self.spec.causal:
            raise UserError(f"{self.name} is an encoder: it can embed text, but not write any.")
        for name in options.keys() - GenerationOptions.__annotations__.keys():
            raise unknown("option", name, GenerationOptions.__annotations__)
        defaults = self.checkpoint.manifest.sampling
        sampling = defaults.replace(**{name: options.get(name) for name in type(defaults).model_fields})
        max_tokens = _within(options.get("max_tokens"), "max_tokens", MOST_TOKENS)
        seed = options.get("seed")
        if seed is not None and not _is_whole(seed):
            raise UserError(f"seed must be a whole number, not {seed!r}.")
        tokens = self.prompt_tokens(prompt, options.get("markers", False))
        request = Request(
            tokens,
            self.spec.context,
            DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens,
            () if options.get("ignore_eos") else self.tokenizer.markers.ends,
            Sampler(self._workspace, sampling, secrets.randbits(63) if seed is None else int(seed), tokens),
            TextStream(self.tokenizer, tokens),
            StopFilter(options.get("stop")),
            _within(options.get("logprobs"), "logprobs", MOST_LOGPROBS),
        )
        if request.prompt_tokens_cut:
            log.warning(
                f"The prompt has {len(tokens)} tokens and the context is {self.spec.context}, "
                f"so its first {request.prompt_tokens_cut} were cut."
            )
        return request

    def prompt_tokens(self, prompt: Prompt, markers: bool = False) -> list[int]:
        """Checked ids. An empty prompt stands for the start of a document."""
        tokens = self.tokenizer.encode(prompt, framed=True, markers=markers) if isinstance(prompt, str) else prompt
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
            raise UserError(f"{self.name} is an encoder, and has no logits. Use `embed`.")
        logits, row = np.empty((len(ids), self.spec.output_vocab_size), np.float32), 0
        for rows in reading.read(self.scheduler, ids):
            logits[row : row + len(rows)] = rows
            row += len(rows)
        return logits

    def embed(self, texts: str | Iterable[Prompt], normalize: bool | None = None) -> np.ndarray:
        """(texts, width) float32, or (width,) for one string: the mean of each text's final states.

        A sentence encoder follows its own settings for pooling, length and `normalize`.
        """
        pooling, given = self.checkpoint.manifest.pooling, [texts] if isinstance(texts, str) else list(texts)
        vectors, row, cut = np.empty((len(given), self.spec.width), np.float32), 0, 0
        with progress_bar("Embedding") as show:
            while row < len(given):
                ids, shortened = self.embedding_tokens(given[row : row + 4096])
                cut += shortened
                for pooled in embedding.embed(self.scheduler, ids, pooling.mode):
                    if pooling.normalize if normalize is None else normalize:
                        pooled /= np.linalg.norm(pooled, axis=1, keepdims=True).clip(min=1e-12)
                    vectors[row : row + len(pooled)] = pooled
                    row += len(pooled)
                    show(row / len(given), f"{row:,} texts")
        if cut:
            log.warning(f"{cut:,} of {len(given):,} texts were cut to this model's limit on tokens.")
        return vectors[0] if isinstance(texts, str) else vectors

    def embedding_tokens(self, texts: Sequence[Prompt]) -> tuple[list[list[int]], int]:
        """The ids that `embed` reads, and how many of the texts were cut for that."""
        limit = min(self.checkpoint.manifest.pooling.max_tokens or self.spec.context, self.spec.context)
        encoded, cut = self.tokenizer.encode_cut([text for text in texts if isinstance(text, str)], limit)
        strings = iter(encoded)
        ids = [next(strings) if isinstance(text, str) else self.prompt_tokens(text) for text in texts]
        return [each[:limit] for each in ids], cut + sum(len(each) > limit for each in ids)

    def attention(self, text: Prompt) -> np.ndarray:
        """(layers, heads, query, key) float32 attention weights."""
        from lmkiln.inspection import capture

        tokens = self.prompt_tokens(text)
        capture.check_length(self.spec, len(tokens))
        return capture.attention_maps(capture.trace(self.module, tokens), self.spec, len(tokens))

    def inspect(self, text: Prompt) -> "Inspection":
        """Attention, surprise, predictions by layer and weights over depth. It shows in a notebook, and has `save`."""
        from lmkiln.inspection import capture
        from lmkiln.inspection.views import Inspection

        tokens = self.prompt_tokens(text)
        capture.check_length(self.spec, len(tokens))
        seen = vars(capture.capture(self.module, tokens))
        return Inspection(
            **seen,
            tokens=self.tokenizer.readable(tokens),
            title=self.short_name,
            spec=self.spec,
            tokenizer=self.tokenizer,
        )

    @property
    def short_name(self) -> str:
        """A hub id, or the last part of a path: the rest is nobody else's business."""
        return Path(self.name).resolve().name if Path(self.name).exists() else self.name

    @cached_property
    def module(self) -> "Transformer":
        """The model as a float32 torch module."""
        return self.runtime.module(self.checkpoint)

    def evaluate(
        self, data: Any, column: str | None = None, encoding: str | None = None, **columns: str | None
    ) -> dict[str, float]:
        """Measure the model on files. Load it with precision="f32" for the standard figures.

        Text gives bits per byte, questions with answers the loss on the answers, and scored pairs a correlation.
        """
        from lmkiln.evaluation import evaluate

        return evaluate(self.scheduler, self.checkpoint, self.embed, data, column, encoding, **columns)


def _is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer)


def _within(value: Any, name: str, most: int) -> int | None:
    if value is not None and not (_is_whole(value) and 0 <= value <= most):
        raise UserError(f"{name} must be a whole number from 0 to {most}, not {value!r}.")
    return None if value is None else int(value)
