"""Tools and their calls, in the form that OpenAI's API and chat templates have."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from lmkiln.errors import UserError, unknown

MOST_TOOLS = 512
NAME = re.compile(r"[\w./-]{1,128}")


class ToolCall(dict[str, Any]):
    """It can go into a message's `tool_calls` as it is."""

    def __init__(self, id: str, name: str, arguments: dict[str, Any]) -> None:
        super().__init__(id=id, type="function", function={"name": name, "arguments": arguments})
        self.id, self.name, self.arguments = id, name, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.id, self.name, self.arguments)


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class Tools(NamedTuple):
    described: list[dict[str, Any]]  # all of them, for the template
    callable: list[dict[str, Any]]  # the functions that the reply may call
    required: bool
    parallel: bool


def _function(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
        raise UserError('A tool is a dict such as {"type": "function", "function": {"name": ..., "parameters": ...}}.')
    if not NAME.fullmatch(name := str(function.get("name") or "")):
        raise UserError(f"A tool's name has 1 to 128 letters, digits or any of _ . / -, and {name[:130]!r} does not.")
    return {key: value for key, value in function.items() if key != "type" and value is not None}


def well_formed(tools: Sequence[Any]) -> tuple[list[Any], list[str]]:
    """The tools that are functions, and notes on any others."""
    kept, notes = [], [f"Only the first {MOST_TOOLS} tools were read."] if len(tools) > MOST_TOOLS else []
    for number, tool in enumerate(tools[:MOST_TOOLS]):
        try:
            _function(tool)
            kept.append(tool)
        except UserError as error:
            notes.append(f"Tool {number} was left out. {error}")
    return kept, notes


def checked_tools(tools: Any, choice: Any, parallel: bool | None) -> Tools | None:
    """None if there is nothing to call. `choice` is auto, none, required, a tool's name, or OpenAI's object."""
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > MOST_TOOLS:
        raise UserError(f"tools must be a list of at most {MOST_TOOLS}.")
    if choice == "none" or (not tools and choice in (None, "auto")):
        return None
    functions = {function["name"]: function for function in map(_function, tools or ())}
    if not functions:
        raise UserError("tool_choice asks for a call, but there are no tools.")
    names: Sequence[Any] = list(functions)
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        if not isinstance(allowed, Mapping) or not isinstance(allowed.get("tools"), list) or not allowed["tools"]:
            raise UserError("A tool_choice of allowed_tools needs a list of tools.")
        names, choice = [_function(tool)["name"] for tool in allowed["tools"]], allowed.get("mode")
    elif choice not in (None, "auto", "required"):
        names, parallel = [choice if isinstance(choice, str) else _function(choice)["name"]], False
    for name in set(names) - functions.keys():
        raise unknown("tool_choice", name, ["auto", "none", "required", *functions])
    described = [{"type": "function", "function": function} for function in functions.values()]
    return Tools(described, [functions[name] for name in names], choice not in (None, "auto"), parallel is not False)


def checked_calls(calls: Any) -> list[dict[str, Any]]:
    """Those of an earlier message. Templates take arguments as a dict, where the API has them as JSON text."""
    checked = []
    for call in calls if isinstance(calls, list | tuple) else [None]:
        call = call if isinstance(call, Mapping) else {}
        function = call.get("function", call)
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise UserError('tool_calls is a list of dicts such as {"function": {"name": ..., "arguments": ...}}.')
        if isinstance(arguments := function.get("arguments") or {}, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        function = {"name": function["name"], "arguments": arguments}
        checked.append({"id": call.get("id", ""), "type": "function", "function": function})
    return checked
