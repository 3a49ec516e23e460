"""A model's own answers to held-out questions, where there is one right answer to compare them with."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

from lmkiln.core.chat import Conversation, Message
from lmkiln.engine.options import DEFAULT_MAX_TOKENS, ChatOptions
from lmkiln.engine.request import Generation
from lmkiln.evaluation.fields import Outcome
from lmkiln.system.progress import counted, progress_bar

if TYPE_CHECKING:
    from lmkiln.model import Model

_LABEL_WORDS = 4  # an answer this short is a label, a number or a name


def have_one_form(rows: Sequence[Conversation]) -> bool:
    """Whether nearly all answers are JSON, very short, quoted from the question, or shared with many other rows."""
    answers = Counter(row.messages[-1]["content"] for row in rows)

    def is_fixed(row: list[Message]) -> bool:
        answer = row[-1]["content"]
        if "tool_calls" in row[-1] or answers[answer] >= 3 or any(answer in message["content"] for message in row[:-1]):
            return True
        try:
            json.loads(answer.removeprefix("```json").strip("`"))
        except (ValueError, RecursionError):
            return len(answer.split()) <= _LABEL_WORDS and len(answer.encode()) <= 10 * _LABEL_WORDS
        return True

    return sum(is_fixed(row.messages) for row in rows) >= 0.9 * len(rows)


def batch_size(model: "Model") -> int:
    """Enough rows to keep the engine busy, and few enough for progress to show."""
    return 1024 if model.checkpoint.manifest.extracts or model.num_parameters() < 2e7 else 256


def replies(model: "Model", chats: Sequence[Conversation], options: ChatOptions) -> Iterator[Generation]:
    """Each chat's variables go to the template, and its tools may be called."""
    for variables, alike in groupby(chats, key=lambda chat: chat.variables or {}):
        rest = {name: value for name, value in variables.items() if name != "tools"}
        own: ChatOptions = {"tools": variables.get("tools"), "chat_template_kwargs": rest}
        yield from model.chat([chat.messages for chat in alike], False, **own | options)


def _text(content: str, calls: Sequence[Any]) -> str:
    return json.dumps([call["function"] for call in calls], ensure_ascii=False) if calls else content


def outcomes(model: "Model", rows: Sequence[Conversation], together: int | None = None) -> Iterator[Outcome]:
    """For each reply that a row has to learn, the model's likeliest one. Tool calls are compared as JSON."""
    cases = [
        (row._replace(messages=row.messages[:place]), message)
        for row in rows
        for place, message in enumerate(row.messages)
        if message["role"] == "assistant" and place and message.get("weight") != 0
    ]
    waiting, done = iter(cases), 0
    with progress_bar("Answering") as show:
        while some := list(islice(waiting, together or batch_size(model))):
            wanted = [_text(message["content"], message.get("tool_calls", ())) for _, message in some]
            # A token has a byte at least, so a longer reply cannot be right, unless it first reasons.
            longest = max(len(text.encode()) for text in wanted) + 32
            reasons = not model.checkpoint.manifest.extracts and model.maker.dialect.reasoning
            options: ChatOptions = {
                "temperature": 0,
                "max_tokens": longest + (8 * DEFAULT_MAX_TOKENS if reasons else 0),
            }
            for (chat, _), expected, reply in zip(
                some, wanted, replies(model, [c for c, _ in some], options), strict=True
            ):
                yield Outcome(chat.messages[-1]["content"], expected, _text(reply.text, reply.tool_calls))
            done += len(some)
            show(done / len(cases), counted(done, "row"))
