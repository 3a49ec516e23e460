"""The chat template that a trained model is saved with: its base's, after preambles that adapt it to the data.

A preamble is Jinja that rewrites `messages`. As part of the template, it also works wherever the model is exported to.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from lmkiln.core.chat_template import ChatTemplate
from lmkiln.core.tokenizer import TURN_END, TURN_START, SpecialTokens, Tokenizer
from lmkiln.errors import UserError

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# For a vocabulary that has no special tokens for turns.
_PLAIN = (
    "{% for message in messages %}{{ message['role'] | capitalize + ': ' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
)
# Training can put these before a template: the first for a model that knows only single questions, and the
# second to supply the system prompt that it always had.
_LAST_QUESTION = "{% set messages = messages[-1 if add_generation_prompt else -2:] %}"
SYSTEM_AND_LAST_QUESTION = (
    "{% set messages = (messages[:1] if messages[0]['role'] == 'system' else [])"
    " + (messages[1:] if messages[0]['role'] == 'system' else messages)[-1 if add_generation_prompt else -2:] %}"
)
_DEFAULT_SYSTEM = (
    "{% if messages[0]['role'] != 'system' %}{% set messages = [{'role': 'system', 'content': ",
    "}] + messages %}{% endif %}",
)
_PREAMBLE = re.compile(
    f"(?P<single>{re.escape(_LAST_QUESTION)}|{re.escape(SYSTEM_AND_LAST_QUESTION)})?"
    f'({re.escape(_DEFAULT_SYSTEM[0])}"([^"\\\\]|\\\\.)*"{re.escape(_DEFAULT_SYSTEM[1])})?'
)
# These two teach tools to a template that has no place for them, in the form that Hermes and Qwen use.
_TOOL_LIST = (
    "{% if tools %}{% set listed = namespace(text='# Tools\\n<tools>') %}"
    "{% for tool in tools %}{% set listed.text = listed.text + '\\n' + (tool | tojson) %}{% endfor %}"
    "{% set has_system = messages[0]['role'] == 'system' %}"
    "{% set messages = [{'role': 'system', 'content': (messages[0]['content'] + '\\n\\n' if has_system else '')"
    " + listed.text + '\\n</tools>'}] + (messages[1:] if has_system else messages) %}{% endif %}"
)
_TOOL_CALLS = (
    "{% set turns = namespace(all=[], text='', after_tool=false) %}{% for message in messages %}"
    "{% if message['role'] == 'tool' %}"
    "{% set turns.text = (turns.text + '\\n' if turns.after_tool else '')"
    " + '<tool_response>\\n' + message['content'] + '\\n</tool_response>' %}"
    "{% set turns.all = (turns.all[:-1] if turns.after_tool else turns.all)"
    " + [{'role': 'user', 'content': turns.text}] %}"
    "{% elif message['tool_calls'] %}{% set turns.text = message['content'] or '' %}"
    "{% for call in message['tool_calls'] %}{% set arguments = call['function']['arguments'] %}"
    "{% set turns.text = turns.text + ('\\n' if turns.text else '') + '<tool_call>\\n{\"name\": '"
    " + (call['function']['name'] | tojson) + ', \"arguments\": '"
    " + (arguments if arguments is string else arguments | tojson) + '}\\n</tool_call>' %}{% endfor %}"
    "{% set turns.all = turns.all + [{'role': 'assistant', 'content': turns.text}] %}"
    "{% else %}{% set turns.all = turns.all + [message] %}{% endif %}"
    "{% set turns.after_tool = message['role'] == 'tool' %}{% endfor %}{% set messages = turns.all %}"
)
REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")  # templates differ in which they read
_PROBE = "probe7351"  # a value that shows in the text if the template has a place for its field
_PROBE_FUNCTION = {
    "name": _PROBE,
    "description": "",
    "arguments": {},
    "parameters": {"type": "object", "properties": {}},
}
_PROBE_TOOLS = [{"id": "call12345", "type": "function", "function": _PROBE_FUNCTION}]  # also serves as a call
_QUESTION = {"role": "user", "content": "Why?"}


def shows(template: str, tokenizer: Tokenizer, reply: Mapping[str, Any], **variables: Any) -> bool:
    """Whether the template writes the fields of a reply, or the variables, that hold the probe. None stands for it."""
    message = {"role": "assistant", "content": "So."} | {key: value or _PROBE for key, value in reply.items()}
    with suppress(UserError):
        given = (
            tokenizer.named_tokens() | variables | {"messages": [_QUESTION, message], "add_generation_prompt": False}
        )
        return _PROBE in ChatTemplate(template).render(given)
    return False


def lists_tools(template: str, tokenizer: Tokenizer) -> bool:
    return shows(template, tokenizer, {}, tools=_PROBE_TOOLS)


def with_tools(template: str) -> str:
    return _TOOL_LIST + _TOOL_CALLS + split_preamble(template)[1]


def _taught_responses(template: str, tokenizer: Tokenizer) -> dict[str, Any]:
    """The `response_template` by which transformers reads the calls that `_TOOL_CALLS` writes."""
    given = tokenizer.named_tokens() | {"messages": [_QUESTION]}
    asked, asking = (ChatTemplate(template).render(given | {"add_generation_prompt": on}) for on in (False, True))
    calls = {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    ends = [tokenizer.backend.id_to_token(token) for token in tokenizer.special_tokens.ends]
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": asking.removeprefix(asked) or "\n",
        "fields": {
            "tool_calls": calls | {"transform": {"type": "function", "function": "{content}"}},
            "content": {"close": list(dict.fromkeys([*ends, TURN_END])), "content": "text"},
        },
    }


def with_chat_template(
    tokenizer: Tokenizer, conversations: Sequence[Sequence[Mapping[str, Any]]], has_tools: bool = False
) -> SpecialTokens:
    """The tokenizer's special tokens, with a template that makes any chat look like those that are learnt.

    A model that only ever sees single questions can make nothing of a history, so it is shown only the last
    question, and a system prompt only if it has seen one. One that all conversations share becomes the default.
    """
    special_tokens = tokenizer.special_tokens
    preamble, template = split_preamble(special_tokens.chat_template or "")
    knows_history = bool(template) and not preamble["single"]
    if not template:
        if {TURN_START, TURN_END} <= tokenizer.special_ids.keys():
            template, ends = _CHATML, tuple(dict.fromkeys([tokenizer.special_ids[TURN_END], *special_tokens.ends]))
        elif special_tokens.ends:
            template, ends = _PLAIN, special_tokens.ends
        else:
            raise UserError("This tokenizer has no end token, so a model could not learn where an answer stops.")
        named = special_tokens.named and special_tokens.named | {"eos_token": tokenizer.backend.id_to_token(ends[0])}
        special_tokens = SpecialTokens(start=special_tokens.start, ends=ends, named=named)
    calls = any("tool_calls" in message or message["role"] == "tool" for each in conversations for message in each)
    if calls and not shows(template, tokenizer, {"tool_calls": _PROBE_TOOLS}):
        template = _TOOL_CALLS + template
        special_tokens = special_tokens.model_copy(update={"response_template": _taught_responses(template, tokenizer)})
    if has_tools and not lists_tools(template, tokenizer):
        template = _TOOL_LIST + template
    knows_history |= calls  # a tool's result comes after the question
    systems = {each[0]["content"] if each[0]["role"] == "system" else None for each in conversations}
    if len(systems) == 1 and (shared := next(iter(systems))) is not None:
        template = json.dumps(shared, ensure_ascii=False).join(_DEFAULT_SYSTEM) + template
    if not knows_history and all(len(each) - (each[0]["role"] == "system") <= 2 for each in conversations):
        template = (_LAST_QUESTION if systems == {None} else SYSTEM_AND_LAST_QUESTION) + template
    return special_tokens.model_copy(update={"chat_template": template})


def split_preamble(template: str) -> tuple[re.Match[str], str]:
    preamble = _PREAMBLE.match(template)
    assert preamble  # both parts are optional
    return preamble, template[preamble.end() :]
