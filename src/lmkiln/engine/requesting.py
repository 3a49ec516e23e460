"""From prompts, chats and their options to requests."""

import json
import logging
import operator
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from lmkiln.core.chat import ChatFormat, ChatPrompt, Message, checked_messages, checked_variables, question_of
from lmkiln.core.chat_dialect import ChatDialect
from lmkiln.core.checkpoint import Checkpoint
from lmkiln.core.executor import Chunk, check_chunk
from lmkiln.core.sampling import MOST_TOKENS
from lmkiln.core.tokenizer import TextStream
from lmkiln.core.tools import Tools, checked_tools
from lmkiln.engine.grammars.learnt import LearntRules, fits, has_spans
from lmkiln.engine.options import (
    DEFAULT_MAX_TOKENS,
    MOST_LOGPROBS,
    ChatOptions,
    GenerationOptions,
    checked_bias,
    is_whole,
    within,
)
from lmkiln.engine.proposers import PromptLookup
from lmkiln.engine.reply_form import Format, FormMaker, checked_format
from lmkiln.engine.request import Generation, Request
from lmkiln.engine.sampler import Sampler, Workspace
from lmkiln.engine.stopping import StopFilter
from lmkiln.errors import UserError, unknown

log = logging.getLogger(__name__)

Prompt = str | Sequence[int] | np.ndarray
Messages = str | Sequence[Mapping[str, Any]]

_QUICKER_THAN_A_GRAMMAR = (
    20_000_000  # parameters; a smaller model writes a reply in less time than one takes to compile
)
_LEAST_REPLY = 16  # tokens; tools that leave less of the context than this do not fit


def check_names(options: Mapping[str, Any], kind: type = GenerationOptions) -> None:
    for name in options.keys() - kind.__annotations__.keys():
        raise unknown("option", name, kind.__annotations__)


class RequestMaker:
    """For one model, which messages call by `name`."""

    def __init__(self, checkpoint: Checkpoint, name: str, prompt_lookup: bool) -> None:
        self._manifest, self._spec, self._tokenizer = checkpoint.manifest, checkpoint.spec, checkpoint.tokenizer
        self._name, self._prompt_lookup = name, prompt_lookup
        self._workspace = Workspace(self._spec.output_vocab_size)
        self._forms = FormMaker(self._tokenizer, min(self._spec.vocab_size, self._spec.output_vocab_size))

    def checked_tokens(self, tokens: Iterable[Any]) -> list[int]:
        try:
            if isinstance(tokens, bytes):
                raise TypeError
            ids = list(map(operator.index, tokens))
        except TypeError:
            raise UserError("Expected a string or a flat list of whole token ids.") from None
        check_chunk(self._spec, Chunk(ids, None), whole=False)
        return ids

    def prompt_tokens(self, prompt: Prompt, special: bool = False) -> list[int]:
        tokens = self._tokenizer.encode_prompt(prompt, special) if isinstance(prompt, str) else prompt
        return self.checked_tokens(tokens) or [self._tokenizer.start]

    @cached_property
    def dialect(self) -> ChatDialect:
        if not self._tokenizer.special_tokens.chat_template:
            raise UserError(
                f"{self._name} has no chat template: it continues text. Use `generate`, or teach it to answer "
                "with `lmkiln train SHEET --from MODEL`."
            )
        return ChatDialect(ChatFormat(self._tokenizer))

    def chat_prompt(self, messages: Messages, options: ChatOptions) -> ChatPrompt:
        """The ids that ask for a reply, leaving some of the context for it."""
        history, variables = checked_messages(messages), checked_variables(options.get("chat_template_kwargs"))
        max_tokens = within(options.get("max_tokens"), "max_tokens", MOST_TOKENS)
        room = self._spec.context - min(max_tokens or DEFAULT_MAX_TOKENS, self._spec.context // 3)
        begun = self._begun(history, options) if options.get("continue_final_message") else None
        history = history[:-1] if begun else history

        def rendered(tools: Tools | None, *notes: str) -> ChatPrompt:
            chat, fitted = self.dialect.fitted(history, tools is not None)
            tokens, dropped, *_ = chat.prompt(
                fitted, room, {**variables, "tools": tools.described} if tools else variables, begun
            )
            return ChatPrompt(tokens, dropped, self._question(history), tools, notes)

        tools = checked_tools(options.get("tools"), options.get("tool_choice"), options.get("parallel_tool_calls"))
        if tools is None:
            return rendered(None)
        if not (tools.required or self.dialect.knows_tools):
            return rendered(
                None, f"{self._name} has not been taught tools, so it calls one only if tool_choice says so."
            )
        usable, notes = self._forms.check_tools(self.dialect, tools)
        if tools.required:
            return rendered(usable)
        try:
            prompt = rendered(usable, *notes)
        except UserError as error:
            return rendered(None, f"The tools were left out. {error}")
        if usable and len(prompt.tokens) > self._spec.context - _LEAST_REPLY:
            return rendered(None, f"The tools were left out: they do not fit a context of {self._spec.context} tokens.")
        return prompt

    def _begun(self, history: Sequence[Message], options: ChatOptions) -> Message:
        if len(history) < 2 or history[-1]["role"] != "assistant":
            raise UserError("continue_final_message needs a question, and after it the assistant's reply so far.")
        own_schema = self._manifest.answers is not None and options.get("schema") is not False
        if own_schema or any(options.get(name) for name in ("schema", "regex", "choices", "tools")):
            raise UserError("A reply that has a format or tools cannot be continued. Ask again with more tokens.")
        return history[-1]

    def _question(self, history: Sequence[Message]) -> str:
        if self._manifest.answers is None:
            return ""
        return question_of(history[-1:] if self.dialect.chat.single_question else history)

    @cached_property
    def _is_quick(self) -> bool:
        return self._spec.num_parameters() < _QUICKER_THAN_A_GRAMMAR

    def may_draft(self, options: ChatOptions) -> bool:
        """Whether to write replies freely, and only those again that miss the model's own schema.

        That gives the same text: a greedy reply that fits was never steered.
        """
        if self._manifest.answers is None or self._manifest.extracts or not self._is_quick:
            return False
        temperature = options.get("temperature")
        greedy = (self._manifest.sampling.temperature if temperature is None else temperature) == 0
        plain = all(options.get(name) is None for name in ("schema", "regex", "choices", "stop", "tools"))
        return greedy and plain and not options.get("ignore_eos") and not self._manifest.stopping.stop

    def finished_draft(self, messages: Messages, draft: Generation) -> Generation | None:
        assert self._manifest.answers is not None
        question = self._question(checked_messages(messages))
        if draft.finish_reason == "stop" and not draft.reasoning and fits(self._manifest.answers, draft.text, question):
            return replace(draft, parsed=json.loads(draft.text))
        return None

    @cached_property
    def _learnt_format(self) -> Callable[[str], Format | None]:
        if (answers := self._manifest.answers) is None:
            return lambda question: None
        reused, forces = not has_spans(answers), not self._is_quick
        return lambda question: Format(
            "model's own schema",
            lambda rules: LearntRules(rules, answers, question).value(answers.json_schema),
            json.loads,
            reused,
            forces,
        )

    def requests(self, prompts: Iterable[Prompt | ChatPrompt], options: GenerationOptions) -> list[Request]:
        """Checked requests, not yet handed to the scheduler."""
        if self._spec.scorer:
            raise UserError(f"{self._name} scores texts, and cannot write any. Use classify or rerank.")
        if not self._manifest.writes:
            raise UserError(f"{self._name} is an encoder: it can embed text, but not write any.")
        defaults, stopping = self._manifest.sampling, self._manifest.stopping
        sampling = defaults.replace(**{name: options.get(name) for name in type(defaults).model_fields})
        max_tokens = within(options.get("max_tokens"), "max_tokens", MOST_TOKENS)
        max_tokens = (stopping.max_tokens or DEFAULT_MAX_TOKENS) if max_tokens is None else max_tokens
        logprobs = within(options.get("logprobs"), "logprobs", MOST_LOGPROBS)
        seed, stop, endless = options.get("seed"), options.get("stop"), options.get("ignore_eos")
        if seed is not None and not is_whole(seed):
            raise UserError(f"seed must be a whole number, not {seed!r}.")
        self.checked_tokens(biases := checked_bias(options.get("logit_bias")))
        asked = checked_format(options.get("schema"), options.get("regex"), options.get("choices"))
        if asked and (stop or endless):
            raise UserError(f"The {asked.noun} decides where a reply ends, so leave out stop and ignore_eos.")
        own_schema = options.get("schema") is None and not (stop or endless)

        def request(prompt: Prompt | ChatPrompt) -> Request:
            if isinstance(prompt, ChatPrompt):
                tokens, dropped = self.prompt_tokens(prompt.tokens), prompt.messages_dropped
                format = asked or (self._learnt_format(prompt.question) if own_schema else None)
                form = self._forms.for_chat(self.dialect, tokens, format, prompt.tools)
            else:
                tokens, dropped = self.prompt_tokens(prompt, options.get("markers", False)), 0
                form = self._forms.for_text(asked)
            made = Request(
                tokens,
                self._spec.context,
                max_tokens,
                () if endless and not form.constraint else self._tokenizer.special_tokens.ends,
                Sampler(self._workspace, sampling, secrets.randbits(63) if seed is None else int(seed), tokens, biases),
                TextStream(self._tokenizer, tokens),
                StopFilter(
                    None if form.parse else stopping.stop if stop is None else stop, self._tokenizer.special_ids
                ),
                logprobs,
                keep_first=tokens[0] == self._tokenizer.bos,
                messages_dropped=dropped,
                form=form,
            )
            if self._prompt_lookup:
                made.proposer = PromptLookup(made.window)
            if made.prompt_tokens_cut:
                log.warning(
                    f"The prompt has {len(tokens)} tokens and the context is {self._spec.context}, "
                    f"so its first {made.prompt_tokens_cut} were cut."
                )
            return made

        return list(map(request, prompts))
