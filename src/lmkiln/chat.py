"""Conversations as token ids, through a model's chat template."""

import datetime
import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, islice
from typing import Any, NamedTuple, NoReturn, TypedDict

from lmkiln.errors import UserError, unknown
from lmkiln.tokenizer import CHARACTERS_PER_TOKEN, LONGEST_PROMPT, TURN_END, TURN_START, Markers, Tokenizer

ROLES = ("system", "user", "assistant", "tool")
MOST_MESSAGES = 100_000
_BREAK = "\U0010fffd"  # put into a marker's spelling in a message, to keep it from being read as the marker

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# For a vocabulary that has no markers for turns.
_PLAIN = (
    "{% for message in messages %}{{ message['role'] | capitalize + ': ' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
)
_LAST_QUESTION = "{% set messages = messages[-1 if add_generation_prompt else -2:] %}"


class Message(TypedDict):
    role: str
    content: str


class Lesson(NamedTuple):
    tokens: list[int]
    learnt: list[bool]  # true for the assistant's text and its end marker


def _lesson(parts: Iterable[list[int]]) -> Lesson:
    lesson = Lesson([], [])
    for number, ids in enumerate(parts):
        lesson.tokens.extend(ids)
        lesson.learnt.extend([number % 2 == 1] * len(ids))
    return lesson


def chat_markers(tokenizer: Tokenizer, with_history: bool) -> Markers:
    """The tokenizer's markers with a chat template: its own, if it has one.

    A model that learns only single questions is shown only the last: it could make nothing of a history.
    """
    markers = tokenizer.markers
    if markers.chat_template:
        template = markers.chat_template.removeprefix(_LAST_QUESTION) if with_history else markers.chat_template
        return markers.model_copy(update={"chat_template": template})
    if {TURN_START, TURN_END} <= tokenizer.special.keys():
        template, ends = _CHATML, tuple(dict.fromkeys([tokenizer.special[TURN_END], *markers.ends]))
    elif markers.ends:
        template, ends = _PLAIN, markers.ends
    else:
        raise UserError("This tokenizer has no end marker, so a model could not learn where an answer stops.")
    return Markers(start=markers.start, ends=ends, chat_template=("" if with_history else _LAST_QUESTION) + template)


def checked_messages(messages: str | Iterable[Mapping[str, Any]]) -> list[Message]:
    given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not isinstance(given, list | tuple) or not 0 < len(given) <= MOST_MESSAGES:
        raise UserError(f"Give a string, or a list of 1 to {MOST_MESSAGES:,} messages.")
    for message in given:
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise UserError('Each message needs a role and text, as in {"role": "user", "content": "Hello"}.')
        if message.get("role") not in ROLES:
            raise unknown("role", message.get("role"), ROLES)
    return [Message(role=message["role"], content=message["content"]) for message in given]


def _refuse(message: str) -> NoReturn:
    raise UserError(f"The model's chat template refuses these messages: {message}")


class ChatFormat:
    """Templates come with downloaded models, so they run in Jinja's sandbox, set up as transformers sets it up."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        spellings = sorted(tokenizer.special, key=len, reverse=True)
        self._marker = re.compile("(" + ("|".join(map(re.escape, spellings)) or "(?!)") + ")")
        self._names = tokenizer.named_markers()

    @cached_property
    def _template(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, indent=None: json.dumps(value, ensure_ascii=False, indent=indent)
        sandbox.globals.update(
            raise_exception=_refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form)
        )
        # This tag only marks the assistant's text, for transformers' own loss masks.
        source = re.sub(
            r"(\{%-?\s*)(end)?generation\b",
            lambda tag: tag[1] + ("endif" if tag[2] else "if true"),
            self.tokenizer.markers.chat_template or "",
        )
        return sandbox.from_string(source)

    def _escaped(self, text: str) -> str:
        return self._marker.sub(lambda marker: marker[0][0] + _BREAK + marker[0][1:], text)

    def render(self, messages: Sequence[Message], for_reply: bool) -> str:
        safe = [{"role": message["role"], "content": self._escaped(message["content"])} for message in messages]
        try:
            return str(self._template.render(messages=safe, add_generation_prompt=for_reply, **self._names))
        except UserError:
            raise
        except Exception as error:  # a template can raise anything
            raise UserError(f"The model's chat template failed: {error}") from error

    def encode(self, rendered: str) -> list[int]:
        if _BREAK not in rendered:
            return self.tokenizer.encode(rendered, markers=True)
        parts = self._marker.split(rendered)  # text and markers in turn
        return [
            token
            for index, part in enumerate(parts)
            for token in self.tokenizer.encode(part.replace(_BREAK, ""), markers=index % 2 == 1)
        ]

    def prompt(self, messages: Sequence[Message], room: int) -> list[int]:
        """The ids that ask for a reply, without as many of the oldest turns as it takes to fit `room`."""
        system = list(messages[: messages[0]["role"] == "system"])
        offsets = [0, *accumulate(len(message["content"]) for message in messages)]
        if offsets[-1] < 16 * room:
            tokens = self.encode(self.render(messages, True))
            if len(tokens) <= room:
                return tokens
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
            tokens = self.encode(self.render([*system, *messages[start:]], True))
            if len(tokens) <= room:
                break
        return tokens

    def lessons(self, conversations: Iterable[Sequence[Message]]) -> Iterator[list[Lesson]]:
        """For each conversation one lesson, unless the template writes earlier turns differently once others follow."""
        waiting = map(self._exchanges, conversations)
        while some := list(islice(waiting, 1000)):
            texts = [text for conversation in some for lesson in conversation for text in lesson]
            plain = self.tokenizer.encode_all(["" if _BREAK in text else text for text in texts], markers=True)
            encoded = (self.encode(text) if _BREAK in text else ids for text, ids in zip(texts, plain, strict=True))
            for conversation in some:
                yield [_lesson(islice(encoded, len(lesson))) for lesson in conversation]

    def _exchanges(self, messages: Sequence[Message]) -> list[list[str]]:
        """For each lesson, the text that is only read and the text that is learnt, in turn."""
        lessons: list[list[str]] = []
        written, ends = "", self.tokenizer.markers.ends
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index == 0:
                continue
            asking, answered = self.render(messages[:index], True), self.render(messages[: index + 1], False)
            if not answered.startswith(asking):
                answered = asking + self._escaped(message["content"])
            answer = answered[len(asking) :]
            end = next(
                (found for found in self._marker.finditer(answer) if self.tokenizer.special[found[0]] in ends), None
            )
            answer = answer[: end.end()] if end else answer + self._names["eos_token"]
            if not lessons or not asking.startswith(written):
                lessons.append([])
                written = ""
            lessons[-1] += [asking[len(written) :], answer]
            written = asking + answer
        return lessons
