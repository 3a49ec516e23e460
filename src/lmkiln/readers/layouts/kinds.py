"""Which kind of record a user's files hold."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from lmkiln.readers.documents import is_document, read_document
from lmkiln.readers.documents.markdown import plain_paragraphs
from lmkiln.readers.documents.questions import find_questions
from lmkiln.readers.files import NotText, read_text, suffix
from lmkiln.readers.layouts.answered import read_answered
from lmkiln.readers.layouts.columns import Columns, NoLayout
from lmkiln.readers.layouts.conversations import messages_column
from lmkiln.readers.layouts.pairs import named_pair, pair_columns, read_pairs
from lmkiln.readers.layouts.walk import tables_of
from lmkiln.readers.records import Pair
from lmkiln.readers.sources import Source
from lmkiln.readers.tables import is_table
from lmkiln.readers.tables.cells import Table
from lmkiln.system.progress import remarks

Kind = Literal["text", "conversations", "labels", "pairs"]

_TABLES_TRIED = 5
_PEEK = 50_000  # characters of a plain text that show whether it is a list of questions


def kind_of(source: Source, for_encoder: bool = False) -> Kind:
    """The largest tables decide, if tables are the main part of the files. Otherwise the other files do."""
    sizes = {path: path.stat().st_size for path in source.paths}
    tables = [path for path in sizes if is_table(path, source.options.encoding)]
    share = sum(map(sizes.__getitem__, tables)) / max(1, sum(sizes.values()))
    with remarks(quiet=True):
        if tables and (share >= 0.5 or (2 * len(tables) >= len(sizes) and share >= 0.1)):
            for path in sorted(tables, key=lambda path: -sizes[path])[:_TABLES_TRIED]:
                with suppress(NotText):
                    kinds = [_table_kind(table, source, for_encoder) for _, table in tables_of(source, path)]
                    if found := [kind for kind in kinds if kind]:
                        return next((kind for kind in found if kind != "text"), "text")
        elif source.options.column is None and all(_is_faq(path, source) for path in sizes.keys() - set(tables)):
            return "conversations"
    return "conversations" if source.options.question_column or source.options.answer_column else "text"


def _table_kind(table: Table, source: Source, for_encoder: bool) -> Kind | None:
    try:
        columns = Columns(table, source.options, guess=True)
    except NoLayout:
        return None
    if messages_column(columns):
        return "conversations"
    if columns.given("column"):
        return "text"
    if pair_columns(columns) or (for_encoder and named_pair(columns)):
        return "pairs"
    found = columns.answers()
    # Two columns with unknown names may also be each text's author or file, and the text.
    if found and (Columns(table, source.options).answers() or columns.is_prose(found.questions[0]) or for_encoder):
        return "labels" if found.is_label else "conversations"
    return "text" if columns.main_text() else None


def _is_faq(path: Path, source: Source) -> bool:
    encoding = source.options.encoding
    with suppress(NotText):
        if is_document(path):
            paragraphs = read_document(path, encoding)
        else:
            paragraphs = (
                plain_paragraphs(next(read_text(path, encoding))[:_PEEK]) if suffix(path) in (".txt", "") else []
            )
        questions = find_questions(paragraphs)
        # An article with a question for its title is not a list of them.
        return questions.is_faq and len(questions.asked) > 1
    return False


def read_ranked(source: Source) -> list[Pair]:
    """Queries with texts that fit them or do not: pairs, or else a sheet's questions and answers."""
    if kind_of(source, for_encoder=True) == "pairs":
        return list(read_pairs(source))
    return [Pair(row.question, row.answer) for row in read_answered(source)]
