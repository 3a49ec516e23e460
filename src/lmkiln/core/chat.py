"""Conversations as token ids, through a model's chat template."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, islice, takewhile
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import tokenizers

from lmkiln.core.chat_preambles import SYSTEM_AND_LAST_QUESTION, split_preamble
from lmkiln.core.chat_template import ChatTemplate
from lmkiln.core.tokenizer import CHARACTERS_PER_TOKEN, LONGEST_PROMPT, Tokenizer
from lmkiln.core.tools import Tools, checked_calls
from lmkiln.errors import UserError, unknown

ROLES = ("system", "user", "assistant", "tool")
MOST_MESSAGES = 100_000
# Put into the spelling of a special token in a message, so that it stays text.
_BREAK = "\U0010fffd"

_OPEN_END = "\U0010fffc "  # stands where a message is to be continued; its space shows whether the template trims
_RESERVED_VARIABLES = ("messages", "add_generation_prompt")

Variables = Mapping[str, Any]  # more for the template, such as enable_thinking


class Escaped(str):
    """Text that has been through `ChatFormat.escaped`. A special token that it still spells is meant as one."""


class Message(TypedDict):
    """Other keys, such as `name`, reach the template too."""

    role: str
    content: str
    tool_calls: NotRequired[list[dict[str, Any]]]
    reasoning_content: NotRequired[str]
    weight: NotRequired[int]  # 0 for a reply that training is to read, and not to learn


class Conversation(NamedTuple):
    messages: list[Message]
    variables: Variables | None = None  # such as its tools


class ChatPrompt(NamedTuple):
    tokens: list[int]
    messages_dropped: int
    question: str = ""  # what the reply's spans are taken from
    tools: Tools | None = None  # that the reply may call
    notes: tuple[str, ...] = ()  # on tools that it may not


class ChatExample(NamedTuple):
    tokens: list[int]
    loss_mask: list[bool]  # true for the assistant's text and its end token


def _example(parts: Iterable[list[int]]) -> ChatExample:
    example = ChatExample([], [])
    for number, ids in enumerate(parts):
        example.tokens.extend(ids)
        example.loss_mask.extend([number % 2 == 1] * len(ids))
    return example


def checked_messages(messages: str | Iterable[Mapping[str, Any]]) -> list[Message]:
    given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not isinstance(given, list | tuple) or not 0 < len(given) <= MOST_MESSAGES:
        raise UserError(f"Give a string, or a list of 1 to {MOST_MESSAGES:,} messages.")
    return list(map(_checked_message, given))


def _checked_message(given: object) -> Message:
    message = dict(given) if isinstance(given, Mapping) else {}
    if calls := message.pop("tool_calls", None):
        message |= {"content": message.get("content") or "", "tool_calls": checked_calls(calls)}
    if not isinstance(message.get("content"), str):
        raise UserError('Each message needs a role and text, as in {"role": "user", "content": "Hello"}.')
    if message.get("role") not in ROLES:
        raise unknown("role", message.get("role"), ROLES)
    return cast(Message, message)


def question_of(history: Sequence[Message]) -> str:
    """What the user has said, and tools have given."""
    return "\n".join([message["content"] for message in history if message["role"] in ("user", "tool")])


def unescaped(rendered: str) -> str:
    """What `ChatFormat.render` gives, as plain text, in which every special token's spelling looks alike."""
    return rendered.replace(_BREAK, "")


def checked_variables(variables: object) -> Variables:
    if not isinstance(variables, Mapping | None) or not all(isinstance(name, str) for name in variables or ()):
        raise UserError('chat_template_kwargs must give values by name, as in {"enable_thinking": false}.')
    for name in filter((variables or {}).__contains__, _RESERVED_VARIABLES):
        raise UserError(f"chat_template_kwargs cannot set {name}.")
    return variables or {}


class ChatFormat:
    """A special token's spelling inside a message stays text."""

    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        """`template` takes the place of the tokenizer's own."""
        self.tokenizer = tokenizer
        spellings = sorted(tokenizer.special_ids, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._names = tokenizer.named_tokens()
        self._template = ChatTemplate(source := template or tokenizer.special_tokens.chat_template or "")
        self.single_question = split_preamble(source)[0]["single"]

    def escaped(self, value: Any) -> Any:
        if isinstance(value, Escaped):
            return value
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list | tuple) else value

    def render(self, messages: Sequence[Message], for_reply: bool, variables: Variables | None = None) -> str:
        """Text for `encode`."""
        # A variable such as bos_token is there to spell a special token.
        given = {name: each if name in self._names else self.escaped(each) for name, each in (variables or {}).items()}
        return self._template.render(
            self._names | given | {"messages": self.escaped(messages), "add_generation_prompt": for_reply}
        )

    def render_open(self, messages: Sequence[Message], variables: Variables | None = None) -> str:
        """Text that ends within the last message, for the model to continue."""
        last = messages[-1].copy()
        last["content"] += _OPEN_END
        before, found, after = self.render([*messages[:-1], last], False, variables).rpartition(_OPEN_END[0])
        if not found:
            raise UserError("The model's chat template leaves the last message out, so it cannot be continued.")
        return before if after.startswith(" ") else before.rstrip()

    @cached_property
    def _flagged_reader(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that reads a special token only after _BREAK, and the true id for each of its own."""
        backend: Any = tokenizers.Tokenizer.from_str(self.tokenizer.to_json())
        true_ids = {}
        backend.encode_special_tokens = True
        for number, token in backend.get_added_tokens_decoder().items():
            if token.special:
                habits = {name: getattr(token, name) for name in ("lstrip", "rstrip", "normalized")}
                backend.add_tokens([tokenizers.AddedToken(_BREAK + token.content, **habits)])
                true_ids[backend.token_to_id(_BREAK + token.content)] = number
        return backend, true_ids

    def encode(self, rendered: str) -> list[int]:
        if _BREAK not in rendered:
            return self.tokenizer.encode(rendered, special=True)
        # The text is tokenized whole: in pieces, SentencePiece would put a space before each.
        texts = map(unescaped, self._special.split(rendered))
        specials = [_BREAK + spelling for spelling in self._special.findall(rendered)]
        flagged = "".join(text + special for text, special in zip(texts, [*specials, ""], strict=True))
        backend, true_ids = self._flagged_reader
        ids = backend.encode(self.tokenizer.checked(flagged), add_special_tokens=False).ids
        return [true_ids.get(token, token) for token in ids]

    def prompt(
        self, messages: Sequence[Message], room: int, variables: Variables | None = None, begun: Message | None = None
    ) -> ChatPrompt:
        """The ids that ask for a reply, without as many of the oldest turns as it takes to fit `room`.

        With a reply that is `begun`, they ask for the rest of it.
        """

        def encoded(kept: Sequence[Message]) -> list[int]:
            return self.encode(
                self.render_open([*kept, begun], variables) if begun else self.render(kept, True, variables)
            )

        count = len(messages)
        if self.single_question and count > 1:
            with_system = self.single_question == SYSTEM_AND_LAST_QUESTION and messages[0]["role"] == "system"
            messages = [messages[0], messages[-1]] if with_system else messages[-1:]
        system = list(messages[: messages[0]["role"] == "system"])
        offsets = [0, *accumulate(len(message["content"]) for message in messages)]
        if offsets[-1] < 16 * room:
            tokens = encoded(messages)
            if len(tokens) <= room:
                return ChatPrompt(tokens, count - len(messages))
        # What is far too old to fit is not even tokenized. It goes in large steps, for the same reason as below.
        step = CHARACTERS_PER_TOKEN * room
        first = bisect_right(offsets, (offsets[-1] // step - 2) * step) - 1
        asked = [index for index in range(len(system), first + 1) if messages[index]["role"] == "user"]
        messages = [*system, *messages[max(asked, default=len(system)) :]]
        if any(len(message["content"]) > LONGEST_PROMPT for message in messages):
            raise UserError(f"A message has over {LONGEST_PROMPT:,} characters, which is the limit.")
        # Turns go a third of the room at a time, so that the next replies can still reuse the cache.
        lengths = (len(ids) + 4 for ids in self.tokenizer.encode_all([message["content"] for message in messages]))
        before = [0, *accumulate(lengths)]
        users = [index for index in range(len(system), len(messages)) if messages[index]["role"] == "user"] or [
            len(system)
        ]
        firsts = {before[index] * 3 // room: index for index in reversed(users)}
        starts = sorted({index for index in firsts.values() if before[-1] - before[index] < 2 * room} | {users[-1]})
        for start in starts:
            tokens = encoded([*system, *messages[start:]])
            if len(tokens) <= room:
                break
        return ChatPrompt(tokens, count - len(system) - len(messages[start:]))

    def examples(self, conversations: Iterable[Conversation]) -> Iterator[list[ChatExample]]:
        """One example for each conversation, unless the template rewrites earlier turns once others follow."""
        waiting = map(self._exchanges, conversations)
        while some := list(islice(waiting, 1000)):
            texts = [text for conversation in some for example in conversation for text in example]
            encoded = self._encode_all(texts)
            if not self.tokenizer.byte_level:
                # SentencePiece puts a space before a text, which a part that follows another does not have.
                befores = [text for conversation in some for example in conversation for text in ("", *example[:-1])]
                joined = self._encode_all([before + text for before, text in zip(befores, texts, strict=True)])
                encoded = [
                    both[len(first) :] if both[: len(first)] == first else alone
                    for first, both, alone in zip(self._encode_all(befores), joined, encoded, strict=True)
                ]
            parts = iter(encoded)
            for conversation in some:
                yield [_example(islice(parts, len(example))) for example in conversation]

    def _encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        plain = self.tokenizer.encode_all(["" if _BREAK in text else text for text in texts], special=True)
        return [self.encode(text) if _BREAK in text else ids for text, ids in zip(texts, plain, strict=True)]

    def _exchanges(self, conversation: Conversation) -> list[list[str]]:
        """For each example, the text that is only read and the text that is learnt, in turn."""
        messages, variables = conversation
        examples: list[list[str]] = []
        written, ends = "", self.tokenizer.special_tokens.ends
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index == 0 or message.get("weight") == 0:
                continue
            asking = self.render(messages[:index], True, variables)
            answered = self.render(messages[: index + 1], False, variables)
            if not answered.startswith(asking) and message.keys() & {"tool_calls", "reasoning_content", "thinking"}:
                # Only the template can write those, so the reply starts where the two texts part.
                asking = "".join(
                    one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(asking, answered, strict=False))
                )
            elif not answered.startswith(asking):
                answered = asking + self.escaped(message["content"])
            answer = answered[len(asking) :]
            end = next(
                (found for found in self._special.finditer(answer) if self.tokenizer.special_ids[found[0]] in ends),
                None,
            )
            answer = answer[: end.end()] if end else answer + self.tokenizer.decode(ends[:1], special=True)
            if not examples or not asking.startswith(written):
                examples.append([])
                written = ""
            examples[-1] += [asking[len(written) :], answer]
            written = asking + answer
        return examples
