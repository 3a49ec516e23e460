"""From a request for a completion or a chat to the engine's requests."""

from collections.abc import Sequence
from typing import Any

from lmkiln.core.chat import ChatPrompt
from lmkiln.core.sampling import Sampling
from lmkiln.core.tokenizer import CHARACTERS_PER_TOKEN
from lmkiln.core.tools import well_formed
from lmkiln.engine import scoring
from lmkiln.engine.logprobs import Logprobs
from lmkiln.engine.options import ChatOptions
from lmkiln.model import Model
from lmkiln.server import limits, schemas
from lmkiln.server.errors import ApiError
from lmkiln.server.replies import Choice

_COMPLETION_TOKENS, _CHAT_TOKENS = 16, 1024  # if the request names no limit; the first is OpenAI's
_QUICK_CHARACTERS = 8000  # a few milliseconds of tokenizing; longer prompts go to another thread
_SAMPLING = {*Sampling.model_fields, "logit_bias", "stop", "ignore_eos"}


class GenerationJob:
    """What either kind of body asks for. Making one does the checks that need no tokenizing."""

    def __init__(self, model: Model, body: schemas.Completion | schemas.Chat) -> None:
        self._model, self._body, self._copies = model, body, body.n or 1
        self.chat = isinstance(body, schemas.Chat)
        self._prompts: list[Any]
        if isinstance(body, schemas.Chat):
            if body.top_logprobs and not body.logprobs:
                raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
            if body.add_generation_prompt is False and not body.continue_final_message:
                message = "The parameter add_generation_prompt may be false only with continue_final_message."
                raise ApiError(400, message, "add_generation_prompt", "unsupported_parameter")
            messages = [turn.message() for turn in body.messages]
            self._prompts, self._echo = [messages], False
            self.logprobs = (body.top_logprobs or 0) if body.logprobs else None
            size = sum(len(message["content"]) + 20 for message in messages)
            size += len(str((body.chat_template_kwargs, [turn.tool_calls for turn in body.messages])))
            longest = len(messages[-1]["content"]) if messages else 0  # earlier turns can be dropped
        else:
            self._prompts = schemas.as_list(body.prompt or "")
            self._echo, self.logprobs = bool(body.echo), body.logprobs
            size, longest = sum(map(len, self._prompts)), max(map(len, self._prompts))
        self.sequences = len(self._prompts) * self._copies
        if self.sequences > limits.SEQUENCES:
            raise ApiError(400, f"Prompts times n may be at most {limits.SEQUENCES}.", "prompt")
        given = {limit for limit in (body.max_tokens, body.max_completion_tokens) if limit is not None}
        if len(given) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        self._max_tokens = next(iter(given), _CHAT_TOKENS if self.chat else _COMPLETION_TOKENS)
        self._extracts, self._format = model.checkpoint.manifest.extracts, body.format()
        if model.schema and self._format.get("schema") is schemas.ANY_OBJECT and model.schema["type"] == "object":
            self._format = {}  # its own schema gives one
        if not self._extracts:  # which reads a long text in windows
            self._check_length(longest / CHARACTERS_PER_TOKEN)
        self._scores_prompt = self._echo and self.logprobs is not None
        self.notes: dict[str, Any] = {}  # for the reply
        constrained = self._format or model.schema or (isinstance(body, schemas.Chat) and body.tools)
        self.quick = size <= _QUICK_CHARACTERS and not (self._scores_prompt or constrained)  # enough for the event loop

    def _check_length(self, tokens: float) -> None:
        if tokens > (context := self._model.spec.context):
            message = f"The prompt is longer than this model's context of {context} tokens."
            message += "" if self.chat else f" Shorten it, or with lm-eval set max_length={context}."
            raise ApiError(400, message, "messages" if self.chat else "prompt", "context_length_exceeded")

    def _options(self) -> Any:
        options = self._body.model_dump(include=_SAMPLING) | self._format
        if self._format.get("schema") is not False and (self._format or self._model.schema) and options.pop("stop"):
            self.notes["ignored_parameters"] = ["stop"]  # it could only cut the reply short of its format
        return options | {"max_tokens": self._max_tokens, "logprobs": self.logprobs}

    def _chat_options(self, body: schemas.Chat) -> ChatOptions:
        variables = body.model_dump(include={"reasoning_effort"}, exclude_none=True) | (body.chat_template_kwargs or {})
        tools, notes = (body.tools, []) if body.must_call else well_formed(body.tools or ())
        self._warn(notes)
        options: ChatOptions = {
            "tools": tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "chat_template_kwargs": variables,
            "max_tokens": self._max_tokens,
        }
        continuing: Any = {"continue_final_message": True, **self._format} if body.continue_final_message else {}
        options.update(continuing)
        return options

    def _warn(self, notes: Sequence[str]) -> None:
        if notes:
            self.notes.setdefault("warnings", []).extend(notes)

    def _encode(self, prompt: Any) -> ChatPrompt | list[int]:
        if isinstance(body := self._body, schemas.Completion):
            return self._model.prompt_tokens(prompt, special=body.markers is not False)
        encoded = self._model.maker.chat_prompt(prompt, self._chat_options(body))
        self._warn(encoded.notes)
        if body.tools and body.tool_choice != "none" and encoded.tools is None:
            self.notes.setdefault("ignored_parameters", []).append("tools")
        return encoded

    def _extract(self, options: Any) -> list[Choice]:
        if isinstance(self._body, schemas.Completion):
            requests = [self._model.request(each, **options) for each in self._prompts for _ in range(self._copies)]
        else:
            options |= self._chat_options(self._body)
            requests, notes = self._model.chat_requests(self._prompts * self._copies, options)
            self._warn(notes)
        return list(map(Choice, requests))

    def prepare(self) -> tuple[list[Choice], int]:
        """Each choice, and the number of tokens in the prompts."""
        model, seed, options = self._model, self._body.seed, self._options()
        if self._extracts:
            choices = self._extract(options)
            return choices, sum(choice.request.prompt_tokens for choice in choices[:: self._copies])
        encoded = list(map(self._encode, self._prompts))
        ids = [each.tokens if isinstance(each, ChatPrompt) else each for each in encoded]
        self._check_length(max(lengths := list(map(len, ids))))
        scored = self.sequences * self._max_tokens + (sum(lengths) if self._scores_prompt else 0)
        if self.logprobs is not None and scored * (1 + self.logprobs) > limits.LOGPROBS:
            message = f"A request may ask for {limits.LOGPROBS:,} log probabilities. Lower max_tokens, n or logprobs."
            raise ApiError(400, message, "logprobs")
        choices = []
        for given, prompt, tokens in zip(self._prompts, encoded, ids, strict=True):
            echo = ""
            if self._echo:
                echo = given if isinstance(given, str) else model.tokenizer.decode(tokens, special=True)
            scores = _prompt_logprobs(model, tokens, self.logprobs or 0) if self._scores_prompt else None
            for copy in range(self._copies):
                request = model.request(prompt, seed=None if seed is None else seed + copy, **options)
                choices.append(Choice(request, echo, scores))
        return choices, sum(lengths)


def _prompt_logprobs(model: Model, tokens: list[int], alternatives: int) -> Logprobs:
    if max(tokens) >= model.scheduler.choices:
        raise ApiError(400, "The prompt has tokens that this model gives no probability.", "prompt")
    logprobs = Logprobs(alternatives)
    logprobs.add(tokens[0], None)
    rows = (row for some in scoring.prefill(model.scheduler, tokens[:-1]) for row in some)
    for row, token in zip(rows, tokens[1:], strict=True):
        logprobs.add(token, row)
    return logprobs
