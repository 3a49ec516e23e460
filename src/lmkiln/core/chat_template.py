"""A model's chat template, rendered as transformers renders it."""

import datetime
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from lmkiln.errors import UserError


def _refuse(message: str) -> NoReturn:
    raise UserError(f"The model's chat template refuses these messages: {message}")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class ChatTemplate:
    """Templates come with downloaded models, so they run in Jinja's sandbox."""

    def __init__(self, source: str) -> None:
        # This tag only marks the assistant's text, for transformers' own loss masks.
        self._source = re.sub(
            r"(\{%-?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source
        )
        self._compiled: Any = None

    def _compile(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(
            raise_exception=_refuse, strftime_now=lambda format: datetime.datetime.now().strftime(format)
        )
        return sandbox.from_string(self._source)

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            self._compiled = self._compiled or self._compile()
            # Templates test these two against none, which a variable that is undefined is not.
            return str(self._compiled.render({"tools": None, "documents": None, **variables}))
        except UserError:
            raise
        except Exception as error:  # a template can raise anything
            raise UserError(f"The model's chat template failed: {error}") from error
