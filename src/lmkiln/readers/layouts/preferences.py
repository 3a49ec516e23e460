"""Prompts, each with a reply that was chosen and one that was rejected."""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lmkiln.core.chat import Conversation
from lmkiln.errors import UserError
from lmkiln.readers.layouts.columns import Columns, NoLayout
from lmkiln.readers.layouts.conversations import ConversationLayout
from lmkiln.readers.layouts.walk import Layout, read_records, tables_of
from lmkiln.readers.sources import Source
from lmkiln.readers.tables import is_table
from lmkiln.readers.tally import Incomplete, LeftOut, Tally
from lmkiln.system.progress import remarks

_TABLES_TRIED = 5
_ADVICE = "Preferences need the columns chosen and rejected."


class Preference(NamedTuple):
    """The two differ only in their last message, which alone is learnt."""

    chosen: Conversation
    rejected: Conversation


def _sides(columns: Columns) -> tuple[str, str] | None:
    chosen, rejected = columns.having("chosen"), columns.having("rejected")
    return (chosen[0], rejected[0]) if chosen and rejected and not columns.given("answer_column") else None


class PreferenceLayout(Layout[Preference]):
    """A row is read twice as a conversation, the second time with the rejected reply in the chosen one's place."""

    def __init__(self, columns: Columns, tally: Tally, name: str) -> None:
        if (sides := _sides(columns)) is None:
            raise NoLayout(f"{columns.table.name} has no chosen and rejected replies.", _ADVICE)
        self._chosen, self._rejected = sides
        self._reader = ConversationLayout(columns, tally, name)
        self.meaning = f"{self._reader.meaning}, rejected replies in {self._rejected!r}"

    def read(self, cells: dict[str, Any], number: int) -> list[Preference]:
        if not (rejected := cells.pop(self._rejected, None)):
            raise Incomplete(f"with no {self._rejected!r}")
        worse = self._reader.read(deepcopy(cells) | {self._chosen: rejected}, number)
        pairs = list(map(Preference, self._reader.read(cells, number), worse))
        self.size = self._reader.size
        for pair in pairs:
            for message in (message for side in pair for message in side.messages[:-1]):
                if message["role"] == "assistant":
                    message["weight"] = 0
            (*prompt, one), (*other_prompt, other) = pair.chosen.messages, pair.rejected.messages
            if prompt != other_prompt or not one["role"] == other["role"] == "assistant":
                raise LeftOut("whose two replies do not end the same conversation")
            if one == other or "weight" in one or "weight" in other:
                raise LeftOut("whose two replies are the same, or one of them empty")
        return pairs


def _of_file(path: Path, tally: Tally) -> Iterator[Preference]:
    raise NoLayout(f"{path} is not a table.", _ADVICE)
    yield


def has_preferences(source: Source) -> bool:
    """Whether the first tables all have them."""
    tables = [path for path in source.paths if is_table(path, source.options.encoding)]
    with remarks(quiet=True), suppress(UserError):
        firsts = [table for path in tables[:_TABLES_TRIED] for _, table in islice(tables_of(source, path), 1)]
        return bool(firsts) and all(_sides(Columns(table, source.options)) for table in firsts)
    return False


def read_preferences(source: Source) -> list[Preference]:
    return read_records(source, PreferenceLayout, _of_file)
