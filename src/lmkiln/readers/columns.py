"""Which columns of a table hold what."""

from dataclasses import dataclass

from lmkiln.errors import UserError
from lmkiln.readers.cells import COLUMN_NAMES
from lmkiln.readers.spelling import folded
from lmkiln.readers.tables import Table


@dataclass(frozen=True)
class Columns:
    """The names that a user gave. A number counts from 1; "none" leaves a column that would be found unread."""

    question: str | None = None
    answer: str | None = None
    context: str | None = None
    label: str | None = None

    def find(self, table: Table, role: str, besides: tuple[str | None, ...] = ()) -> str | None:
        given = getattr(self, role, None)
        if given is not None:
            if table.find([given]) is None and given.isdecimal() and 0 < int(given) <= len(table.columns):
                return table.columns[int(given) - 1]
            return None if given.lower() == "none" else table.require(given)
        found = [column for column in table.columns if folded(column) in COLUMN_NAMES[role] and column not in besides]
        if len(found) > 1 and hasattr(self, role):
            raise UserError(
                f"In {table.name}, {found[0]!r} or {found[1]!r} could be the {role}. Name it with --{role}-column."
            )
        return found[0] if found else None

    def question_and_answer(self, table: Table) -> tuple[str, str] | None:
        answer = self.find(table, "answer")
        question = self.find(table, "question") or table.find(["input"])
        if question and answer:
            return question, answer
        if self.question or self.answer:
            raise missing_columns(table)
        return None


def missing_columns(table: Table) -> UserError:
    return UserError(
        f"Which columns of {table.name} hold the questions and the answers? "
        f"Name them with --question-column and --answer-column: {', '.join(table.columns[:30])}."
    )
