"""Fitting a data set's conversations and a model's chat template to each other."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

from lmkiln.core.chat import Conversation
from lmkiln.core.chat_preambles import REASONING_NAMES, shows, with_chat_template
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.system.progress import counted, remark

_REASONING = "reasoning_content"
_PLUMBING = {"role", "content", "weight", "tool_calls", "tool_call_id"}


def tokenizer_for(tokenizer: Tokenizer, conversations: Sequence[Conversation]) -> Tokenizer:
    """With a chat template that has a place for these conversations' turns, tools and calls."""
    has_tools = any(each.variables and each.variables.get("tools") for each in conversations)
    return Tokenizer(
        tokenizer.backend, with_chat_template(tokenizer, [each.messages for each in conversations], has_tools)
    )


def fit_fields(tokenizer: Tokenizer, conversations: Sequence[Conversation]) -> None:
    """Gives reasoning the name that the template reads, and says which fields it has no place for."""
    template = tokenizer.special_tokens.chat_template or ""
    messages = [
        cast(dict[str, Any], message) for each in conversations for message in each.messages if len(message) > 2
    ]
    fields = Counter(key for message in messages for key in message if key not in _PLUMBING)
    for field, count in fields.items():
        names = REASONING_NAMES if field == _REASONING else (field,)
        name = next((name for name in names if shows(template, tokenizer, {name: None})), None)
        if name is None:
            remark(f"Not read: {field!r} ({counted(count, 'message')}), which the chat template has no place for.")
        elif name != field:
            for message in messages:
                if field in message:
                    message[name] = message.pop(field)
    variables = Counter(key for each in conversations for key in each.variables or ())
    if any("tool_calls" in message for message in messages):
        variables["tool_calls"] = sum(any("tool_calls" in turn for turn in each.messages) for each in conversations)
    for name, count in variables.items():
        if name not in template:
            remark(f"Not read: {name!r} ({counted(count, 'row')}), which the chat template has no place for.")
