"""The errors that a user can cause, and so can fix."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

Settings = TypeVar("Settings", bound=BaseModel)


class UserError(ValueError):
    """A mistake in the input. The message names the cause and the fix."""


def unknown(what: str, name: object, choices: Iterable[str]) -> UserError:
    """The error for a name that is not among `choices`."""
    choices = list(choices)
    close = get_close_matches(str(name), choices, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."
    return UserError(f"Unknown {what} {name!r}. {hint}")


@contextmanager
def reading(path: object, kind: str) -> Iterator[None]:
    """Report a failure to parse a user's file as the file's fault. Parsers raise all manner of types."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.") from None
    except (KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        detail = f"{error} is missing" if isinstance(error, KeyError) else str(error).strip().split("\n")[0]
        raise UserError(f"{path} cannot be read as {kind}: {detail[:300].rstrip('.') or 'it is damaged'}.") from error


def validated(kind: type[Settings], values: Mapping[str, Any], section: str) -> Settings:
    """Build settings from a user's values, or explain the first thing wrong with them."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    for problem in problems:
        if problem["type"] == "extra_forbidden":
            raise unknown(f"{section} setting", problem["loc"][-1], kind.model_fields)
    problem = problems[0]
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        raise UserError(f"Impossible {section} settings: {reason}.")
    name = f"{section}.{problem['loc'][0]}".removeprefix(".")
    if problem["type"] == "missing":
        raise UserError(f"The setting {name} is required.")
    raise UserError(f"The setting {name} cannot be {problem['input']!r:.100}: {reason[0].lower()}{reason[1:]}.")
