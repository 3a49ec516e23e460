"""A model, ready to use."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import numpy as np

from lmkiln.core.chat import ChatFormat, ChatPrompt, checked_messages
from lmkiln.core.checkpoint import Checkpoint
from lmkiln.core.executor import Chunk, check_chunk
from lmkiln.engine import scoring
from lmkiln.engine.embedding import Embedded
from lmkiln.engine.options import ChatOptions, GenerationOptions, is_whole
from lmkiln.engine.pooling import Pooler
from lmkiln.engine.request import Answered, Generation, Request
from lmkiln.engine.requesting import Messages, Prompt, RequestMaker, check_names
from lmkiln.engine.runtime import Runtime
from lmkiln.engine.scheduler import Scheduler
from lmkiln.engine.stream import Stream, complete
from lmkiln.engine.tagging import Tagger
from lmkiln.errors import UserError
from lmkiln.readers.options import OPTION_NAMES, ReadOptions
from lmkiln.readers.sources import Source
from lmkiln.system.processes import ForkSafeLock

if TYPE_CHECKING:
    from lmkiln.evaluation.classification import Classification
    from lmkiln.inspection.views import Inspection
    from lmkiln.nn import Transformer

log = logging.getLogger(__name__)

_FOR_WRITERS = ("schema", "regex", "choices", "logprobs", "logit_bias")  # options that an extractor cannot follow


class Model:
    """Made by `lmkiln.load` and `lmkiln.train`. Several threads may use one, and then share its batches."""

    def __init__(
        self, checkpoint: Checkpoint, runtime: Runtime, prefix_cache: bool = True, prompt_lookup: bool = True
    ) -> None:
        self.checkpoint, self.runtime = checkpoint, runtime
        self.name, self.spec, self.tokenizer = checkpoint.name, checkpoint.spec, checkpoint.tokenizer
        self.maker = RequestMaker(checkpoint, self.short_name, prompt_lookup)
        self.pooler = Pooler(checkpoint, self.short_name, self.maker.prompt_tokens)
        self._prefix_cache, self._starting = prefix_cache, ForkSafeLock()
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
        several = isinstance(prompt, list | tuple) and not (prompt and is_whole(prompt[0]))
        results = complete(self.scheduler, self._requests(prompt if several else [prompt], options))
        return results if several else results[0]

    def stream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Stream:
        """The continuation of a prompt, in pieces of text as it is written."""
        return Stream(self.scheduler, self.request(prompt, **options))

    @overload
    def chat(  # type: ignore[overload-overlap]
        self, messages: Messages, stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> Generation: ...

    @overload
    def chat(self, messages: Messages, stream: Literal[True], **options: Unpack[ChatOptions]) -> Stream: ...

    @overload
    def chat(
        self, messages: Sequence[Messages], stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> list[Generation]: ...

    def chat(self, messages: Any, stream: bool = False, **options: Unpack[ChatOptions]) -> Any:
        """The reply to a list of {"role", "content"} messages or to one question, or the replies to a list of those.

        A history that was read before is not read again. Its oldest turns go when the context is full, and the reply
        counts them in `messages_dropped`.
        """
        check_names(options, ChatOptions)
        messages = messages.tolist() if hasattr(messages, "tolist") else messages
        several = isinstance(messages, list | tuple) and bool(messages) and not isinstance(messages[0], Mapping)
        if several and stream:
            raise UserError("Only one chat at a time can be streamed.")
        chats = messages if several else [messages]
        if stream:
            return Stream(self.scheduler, self._noted_requests(chats, options)[0])
        drafts: list[Generation | None] = [None] * len(chats)
        if self.maker.may_draft(options):
            free = complete(self.scheduler, self._noted_requests(chats, options | {"schema": False}))
            drafts = list(map(self.maker.finished_draft, chats, free))
        left = [chat for chat, draft in zip(chats, drafts, strict=True) if draft is None]
        held = iter(complete(self.scheduler, self._noted_requests(left, options)) if left else ())
        results = [draft or next(held) for draft in drafts]
        return results if several else results[0]

    def _noted_requests(self, chats: Sequence[Messages], options: ChatOptions) -> list[Request]:
        requests, notes = self.chat_requests(chats, options)
        for note in notes:
            log.warning(note)
        return requests

    def chat_requests(self, chats: Sequence[Messages], options: ChatOptions) -> tuple[list[Request], list[str]]:
        """With notes on any tools that will not be called."""
        if not self.checkpoint.manifest.extracts:
            prompts = [self.maker.chat_prompt(each, options) for each in chats]
            notes = dict.fromkeys(note for prompt in prompts for note in prompt.notes)
            return self.maker.requests(prompts, options), list(notes)
        if options.get("tool_choice") not in (None, "auto", "none"):
            raise UserError(f"{self.short_name} is an extractor, and cannot call tools.")
        histories = list(map(checked_messages, chats))
        texts, dropped = [each[-1]["content"] for each in histories], [len(each) - 1 for each in histories]
        unused = [f"{self.short_name} is an extractor, and calls no tools."] if options.get("tools") else []
        return self._extracted(texts, dropped, options), unused

    @cached_property
    def _tagger(self) -> Tagger:
        return Tagger(self.checkpoint)

    def _extracted(self, texts: Sequence[Any], dropped: Sequence[int], options: GenerationOptions) -> list[Request]:
        for name in (name for name in _FOR_WRITERS if options.get(name) not in (None, {})):
            raise UserError(
                f"{self.short_name} is an extractor: it answers in its own schema, and writes no tokens. "
                f"Leave out {name}, or train a model that writes with --task lm."
            )
        answers = self._tagger.answers(self.scheduler, list(map(self.tokenizer.checked, texts)))
        return [Answered(*answer, count) for answer, count in zip(answers, dropped, strict=True)]

    def _requests(self, prompts: Sequence[Prompt | ChatPrompt], options: GenerationOptions) -> list[Request]:
        check_names(options)
        if self.checkpoint.manifest.extracts:
            return self._extracted(prompts, [0] * len(prompts), options)
        return self.maker.requests(prompts, options)

    def request(self, prompt: Prompt | ChatPrompt, **options: Unpack[GenerationOptions]) -> Request:
        """A checked request, not yet handed to the scheduler."""
        return self._requests([prompt], options)[0]

    @property
    def chat_format(self) -> ChatFormat:
        return self.maker.dialect.chat

    def check_chats(self) -> None:
        """Refuse a model that cannot chat."""
        if not self.checkpoint.manifest.extracts:
            self.maker.dialect  # noqa: B018

    @property
    def schema(self) -> dict[str, Any] | None:
        """The JSON schema that it has learnt to answer in, if any."""
        return answers.json_schema if (answers := self.checkpoint.manifest.answers) else None

    def prompt_tokens(self, prompt: Prompt, special: bool = False) -> list[int]:
        """Checked ids. An empty prompt stands for the start of a document."""
        return self.maker.prompt_tokens(prompt, special)

    def logits(self, tokens: Prompt) -> np.ndarray:
        """(tokens, vocabulary) float32: row i scores the token after the first i + 1."""
        ids = self.prompt_tokens(tokens) if isinstance(tokens, str) else self.maker.checked_tokens(tokens)
        check_chunk(self.spec, Chunk(ids, None))
        if not self.checkpoint.manifest.writes:
            if not self.checkpoint.manifest.encoder_logits:
                raise UserError(f"{self.name} is an encoder, and has no logits. Use `embed`.")
            (states,) = scoring.prefill(self.scheduler, ids, hidden=True)
            return np.asarray(states @ self.checkpoint.weights[self.spec.head_name].T * self.spec.logit_scale)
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
        return self.pooler.dimensions

    def embed_and_count(
        self, texts: Sequence[Prompt], normalize: bool | None, prompt_name: str | None, truncate: bool = False
    ) -> Embedded:
        return self.pooler.embed(self.scheduler, texts, normalize, prompt_name, truncate)

    def rerank(self, query: str, texts: Iterable[str], *, truncate: bool = False) -> np.ndarray:
        """A cross-encoder's score for each text, in their order. The higher, the better it answers the query.

        truncate: read only the start of a text that is too long. Otherwise it scores as its best window does.
        """
        if isinstance(texts, str):
            raise UserError("Give a list of texts to rank, not one text.")
        return self.pooler.rank(self.scheduler, [(query, text) for text in texts], truncate).scores

    @overload
    def classify(self, texts: str) -> "Classification": ...  # type: ignore[overload-overlap]

    @overload
    def classify(self, texts: Iterable[str]) -> list["Classification"]: ...

    def classify(self, texts: str | Iterable[str]) -> "Classification | list[Classification]":
        """A classifier's `label`, its `probability`, all `probabilities` and whether it is `unsure`, for each text."""
        from lmkiln.evaluation.classification import classify

        return classify(self, [texts])[0] if isinstance(texts, str) else classify(self, list(texts))

    def decide(self, state: Any, questions: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """For each question about a text or a JSON value, the probability of each answer, as /v1/systemone gives it."""
        from lmkiln.evaluation.decisions import decide

        return decide(self, state, questions)[0]

    def predict(self, data: Any, out: str | Path, *, system: str | None = None, **options: Any) -> int:
        """Write every row of the files to `out`, with the model's label, fields or answer beside it.

        Options are those of `chat`, with a temperature of 0 by default, and those for reading files. A call that was
        interrupted goes on where it was. It returns the number of rows.
        """
        from lmkiln.evaluation.prediction import predict

        reading = {name: options.pop(name) for name in OPTION_NAMES if name in options}
        check_names(options, ChatOptions)
        return predict(self, Source.find(data, ReadOptions.of(reading)), out, system, options)

    def attention(self, text: Prompt) -> np.ndarray:
        """(layers, heads, query, key) float32 attention weights, for the layers that attend."""
        from lmkiln.inspection import views

        return views.attention(self, self.prompt_tokens(text))

    def inspect(self, text: Prompt) -> "Inspection":
        """Attention, surprise, predictions by layer and weights over depth. It shows in a notebook, and has `save`."""
        from lmkiln.inspection import views

        return views.inspect(self, self.prompt_tokens(text))

    @property
    def short_name(self) -> str:
        """A hub id, or the last part of a path, after its variant for a study's run. The rest is private."""
        if not (path := Path(self.name)).exists():
            return self.name
        parts = path.resolve().parts
        in_study = parts[-3:-2] == ("runs",) and parts[-1].startswith(("seed-", "sweep-"))
        return "/".join(parts[-2:]) if in_study else parts[-1]

    @cached_property
    def module(self) -> "Transformer":
        """The model as a float32 torch module."""
        return self.runtime.module(self.checkpoint)

    def evaluate(
        self,
        data: Any,
        column: str | None = None,
        encoding: str | None = None,
        *,
        task: str | None = None,
        out: str | Path | None = None,
        **reading: Any,
    ) -> dict[str, Any]:
        """Measure the model on files. Load it with precision="f32" for the standard figures.

        Text gives bits per byte, pairs a correlation, and labels an accuracy. Questions with answers give their loss,
        and where answers have one right form, exact match and a figure for each field. Multiple-choice and last-word
        files give an accuracy.

        task: "choices", "last-word" or "lm", in place of what the files look like.
        out: a new file for every row and its result.
        """
        from lmkiln.evaluation import evaluate

        options = ReadOptions.of(reading | {"column": column, "encoding": encoding})
        return evaluate(self, Source.find(data, options), task, out)
