"""What a user can say about how their files are to be read. The command line shows these as flags."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    column: str | None = None
    "A table's column to read as plain text, by name or number. By default the layout is found."
    question_column: str | None = None
    "The column of questions, or of the first texts of pairs. Usual names are found."
    answer_column: str | None = None
    "The column of answers, or of the second texts of pairs."
    context_column: str | None = None
    "A column to put after each question, or none."
    label_column: str | None = None
    "The column of classes, or of the scores of pairs."
    ignore_column: list[str] | None = None
    "A column to leave unread. It can be given several times."
    label_values: str | None = None
    "What labels mean, as in 0=entailment,1=neutral,2=contradiction or A=good,B=bad."
    min_score: float | None = None
    "Leave out the answers whose score, rating or weight is lower."
    header: Literal["yes", "no"] | None = None
    "Whether a table's first row names its columns. By default that is judged from the rows."
    encoding: str | None = None
    "The files' encoding, such as cp1252. By default it is detected."

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From the keyword arguments of a Python call."""
        from pydantic import ConfigDict, TypeAdapter, ValidationError  # `lmkiln --help` does without

        from lmkiln.errors import UserError, unknown

        for name in given.keys() - set(OPTION_NAMES):
            raise unknown("option", name, OPTION_NAMES)
        values = dict(given)
        if isinstance(values.get("ignore_column"), str | int):
            values["ignore_column"] = [values["ignore_column"]]
        if isinstance(values.get("header"), bool):
            values["header"] = "yes" if values["header"] else "no"
        if isinstance(values.get("label_values"), Mapping):
            values["label_values"] = ",".join(f"{label}={meaning}" for label, meaning in values["label_values"].items())
        if not any(value is not None for value in values.values()):
            return cls()
        try:
            return TypeAdapter(tuple[cls], config=ConfigDict(coerce_numbers_to_str=True)).validate_python([values])[0]  # type: ignore[valid-type]
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(f"{problem['loc'][1]} cannot be {problem['input']!r:.100}: {problem['msg']}.") from None

    @property
    def named_columns(self) -> list[str]:
        """Those that the user has asked to be read."""
        names = (self.column, self.question_column, self.answer_column, self.context_column, self.label_column)
        return [name for name in names if name is not None and name.lower() != "none"]

    def given(self) -> dict[str, Any]:
        return {name: value for name in OPTION_NAMES if (value := getattr(self, name)) is not None}


OPTION_NAMES = tuple(field.name for field in fields(ReadOptions))
