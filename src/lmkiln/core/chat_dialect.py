"""What a chat model knows of tools and reasoning, and a history as it can read one."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, cast

from lmkiln.core import reply_syntax
from lmkiln.core.chat import ChatFormat, Escaped, Message, unescaped
from lmkiln.core.chat_preambles import lists_tools, with_tools
from lmkiln.core.reply_syntax import THINK, CallSyntax, ReasoningSyntax

_QUESTION = Message(role="user", content="Why?")


class ChatDialect:
    def __init__(self, chat: ChatFormat) -> None:
        self.chat, self._tokenizer = chat, chat.tokenizer
        self._template = chat.tokenizer.special_tokens.chat_template or ""
        self._responses = chat.tokenizer.special_tokens.response_template

    def _until_end(self, text: str) -> str:
        for token in self._tokenizer.special_tokens.ends:
            text = text.partition(self._tokenizer.backend.id_to_token(token) or "\0")[0]
        return text

    def _reply(self, fields: Mapping[str, Any]) -> str:
        variables = {"tools": reply_syntax.PROBE_TOOLS} if "tool_calls" in fields else {}
        message = cast(Message, {"role": "assistant", "content": "", **fields})
        answered = unescaped(self.chat.render([_QUESTION, message], False, variables))
        asked = unescaped(self.chat.render([_QUESTION], True, variables))
        # The prompt may already open the reasoning, or close it.
        start = commonprefix([asked[: asked.rfind(THINK.opening)] if THINK.opening in asked[-30:] else asked, answered])
        return self._until_end(answered[len(start) :])

    @cached_property
    def reasoning(self) -> ReasoningSyntax | None:
        found = reply_syntax.reasoning_syntax(self._reply, self._responses)
        return found or (THINK if THINK.closing in self._template else None)

    @cached_property
    def _rendered_calls(self) -> CallSyntax | None:
        return reply_syntax.rendered_calls(self._reply, self.reasoning or THINK)

    @cached_property
    def _lists_tools(self) -> bool:
        return lists_tools(self._template, self._tokenizer)

    @cached_property
    def knows_tools(self) -> bool:
        return self._lists_tools or self._rendered_calls is not None or "tool_calls" in str(self._responses)

    @cached_property
    def calls(self) -> CallSyntax:
        found = self._rendered_calls or reply_syntax.described_calls(self._responses, self._tokenizer.control_ids)
        between = found.between if found.between and self._until_end(found.between) == found.between else None
        return found._replace(closing=self._until_end(found.closing), between=between)

    @cached_property
    def _taught(self) -> ChatFormat:
        return ChatFormat(self._tokenizer, with_tools(self._template))

    def fitted(self, messages: Sequence[Message], has_tools: bool) -> tuple[ChatFormat, Sequence[Message]]:
        """A format with a place for the tools, and for calls and their results, and the messages to give it."""
        if not has_tools and not any("tool_calls" in each or each["role"] == "tool" for each in messages):
            return self.chat, messages
        if self._rendered_calls is not None:
            return self.chat, messages
        return self.chat if self._lists_tools else self._taught, list(map(self._with_calls_as_text, messages))

    def _with_calls_as_text(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        written = message.copy()
        text, calls = self.chat.escaped([message["content"], written.pop("tool_calls")])
        written["content"] = Escaped("\n".join(filter(None, [text, self.calls.write(calls)])))
        return written
