"""What a reply is to be: free text, or text of a format, with any reasoning before it and tool calls in its place."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from pydantic import BaseModel

from lmkiln.core.chat_dialect import ChatDialect
from lmkiln.core.reply_syntax import THINK
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.core.tools import Tools
from lmkiln.engine.constraints import Constraint, GrammarCompiler, GrammarError
from lmkiln.engine.grammars.calls import arguments_rule
from lmkiln.engine.grammars.json_schema import json_rule, subschemas
from lmkiln.engine.grammars.lark import ANY_TEXT, GAP, Rules, pattern, quoted
from lmkiln.engine.reply_parser import Delimiters, ReplyParser
from lmkiln.errors import UserError

MOST_CHOICES, LONGEST_PATTERN = 10_000, 100_000
_PROMPT_END = 8  # tokens, which show whether a template has opened or closed the reasoning


class Format(NamedTuple):
    noun: str  # for a message
    rule: Callable[[Rules], str]  # adds what it needs, and returns a rule's name
    parse: Callable[[str], Any]
    reused: bool = True  # see `GrammarCompiler.constraint` for these two
    forces: bool = True


def checked_format(schema: Any, regex: Any, choices: Any) -> Format | None:
    given = [each for each in (schema, regex, choices) if each is not None and each is not False]
    if len(given) > 1:
        raise UserError("Give only one of schema, regex and choices.")
    if not given:
        return None
    if regex is not None:
        regex = getattr(regex, "pattern", regex) if getattr(regex, "flags", 32) == 32 else None
        if not isinstance(regex, str) or not 0 < len(regex) <= LONGEST_PATTERN:
            raise UserError(f"regex must be a text of 1 to {LONGEST_PATTERN:,} characters, with any flags within it.")
        return _format("regex", pattern(regex), str)
    if choices is not None:
        listed = list(choices) if isinstance(choices, list | tuple | set | frozenset) else []
        if not 0 < len(listed) <= MOST_CHOICES or not all(each and isinstance(each, str) for each in listed):
            raise UserError(f"choices must be a list of 1 to {MOST_CHOICES:,} texts, none of them empty.")
        return _format("choices", " | ".join(map(quoted, sorted(listed))), str, terminal=True)
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return _class_format(schema)
    return _format("schema", json_rule(schema), json.loads)


def _format(noun: str, body: str, parse: Callable[[str], Any], terminal: bool = False) -> Format:
    return Format(noun, lambda rules: rules.add(rules.terminal(body) if terminal else body), parse)


@lru_cache(32)
def _class_format(kind: type[BaseModel]) -> Format:
    schema = kind.model_json_schema()
    for node in subschemas(schema):
        node.pop("uniqueItems", None)  # it stands for a set, and pydantic merges repeats
    return _format("schema", json_rule(schema), kind.model_validate_json)


class ReplyForm(NamedTuple):
    constraint: Constraint | None = None
    parser: ReplyParser | None = None
    parse: Callable[[str], Any] | None = None


class FormMaker:
    """For one model, which can write the first `size` ids."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, self._size = tokenizer, size
        self._delimiters = lru_cache(2)(lambda reasoning, calls: Delimiters(reasoning, calls, tokenizer.control_ids))
        self._problem = lru_cache(1024)(self._find_problem)

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._tokenizer, self._size)

    def _constraint(self, grammar: str, format: Format | None) -> Constraint:
        try:
            if format is None:
                return self._compiler.constraint(grammar, loose=True)
            return self._compiler.constraint(grammar, False, format.reused, format.forces)
        except GrammarError as error:
            raise UserError(f"The {format.noun if format else 'tools'} cannot be enforced: {error}.") from None

    def for_text(self, format: Format | None) -> ReplyForm:
        if format is None:
            return ReplyForm()
        rules = Rules({})
        return ReplyForm(self._constraint(rules.grammar(format.rule(rules)), format), None, format.parse)

    def for_chat(
        self, dialect: ChatDialect, prompt: Sequence[int], format: Format | None, tools: Tools | None
    ) -> ReplyForm:
        reasoning = dialect.reasoning
        if reasoning is None and tools is None and format is not None:
            return self.for_text(format)
        ending = self._tokenizer.decode(prompt[-_PROMPT_END:], special=True).rstrip()
        opening, closing = reasoning or THINK
        thinking, constrained = ending.endswith(opening), bool(format or tools)
        may_think = not ending.endswith(closing) and (reasoning is not None or not constrained)
        delimiters = self._delimiters(reasoning or THINK, dialect.calls if tools else None)
        parser = ReplyParser(delimiters, tools.callable if tools else (), thinking, may_think)
        if not constrained:
            return ReplyForm(None, parser)
        rules = Rules(self._tokenizer.control_ids)
        start = rules.add(self._answers(rules, dialect, format, tools))
        if thinking or may_think:
            thought = f"{rules.until(closing)} {GAP}"
            start = f"{thought} {start}" if thinking else f"({rules.literal(opening)} {thought})? {start}"
        return ReplyForm(self._constraint(rules.grammar(start), format), parser, format.parse if format else None)

    def _answers(self, rules: Rules, dialect: ChatDialect, format: Format | None, tools: Tools | None) -> str:
        if tools is None:
            assert format is not None
            return format.rule(rules)
        syntax = dialect.calls
        each = [
            f"{quoted(function['name'])} {arguments_rule(rules, syntax, *self._enforced(dialect, function))}"
            for function in tools.callable
        ]
        call = rules.add(" | ".join(each))
        more = f"({rules.literal(syntax.between)} {call})*" if tools.parallel and syntax.between else ""
        rest = f"{rules.literal(syntax.opening[len(syntax.trigger) :])} {call} {more} {rules.literal(syntax.closing)}"
        if tools.required or format is not None:
            calls = f"{rules.literal(syntax.trigger)} {rest}"
            return calls if tools.required or format is None else f"{calls} | {format.rule(rules)}"
        start = rules.until(syntax.trigger) if syntax.follows_text else rules.after_space(syntax.trigger)
        return f"{start} {rest} | {rules.add(ANY_TEXT)}"

    def _find_problem(self, dialect: ChatDialect, parameters: str, lenient: bool) -> str | None:
        rules = Rules(self._tokenizer.control_ids)
        try:
            body = arguments_rule(rules, dialect.calls, {"parameters": json.loads(parameters)}, lenient)
            self._compiler.check(rules.grammar(body))
        except (UserError, TypeError, AttributeError) as error:
            return str(error).rstrip(".") if isinstance(error, UserError) else "it is malformed"
        return None

    def problem(self, dialect: ChatDialect, function: Mapping[str, Any], lenient: bool = False) -> str | None:
        """Why a tool's schema cannot be enforced, if so."""
        with suppress(TypeError, ValueError, RecursionError):
            return self._problem(dialect, json.dumps(function.get("parameters", {})), lenient)
        return "it is not plain JSON"

    def _enforced(self, dialect: ChatDialect, function: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """The tool, and whether to pass over some of its keywords. `check_tools` has said so."""
        return function, self.problem(dialect, function) is not None

    def check_tools(self, dialect: ChatDialect, tools: Tools) -> tuple[Tools | None, list[str]]:
        """Those that can be called, and notes on the rest. A chat that only carries tools is never refused."""
        usable, notes = [], []
        for function in tools.callable:
            if (problem := self.problem(dialect, function)) is None:
                usable.append(function)
                continue
            cause = f"The schema of the tool {function['name']} cannot be enforced: {problem}."
            if tools.required:
                raise UserError(cause)
            loosely = not function.get("strict") and self.problem(dialect, function, lenient=True) is None
            usable += [function] if loosely else []
            notes.append(f"{cause} {'Its other keywords are.' if loosely else 'It will not be called.'}")
        return tools._replace(callable=usable) if usable else None, notes
