"""A document's paragraphs, grouped into sections and passages."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lmkiln.readers.records import Passage

MINOR_HEADING = 7  # the level of a term, a summary or a line in bold, which ranks below HTML's six
# In characters. A passage is about a long paragraph: enough to answer with, and within a small encoder's context.
_SHORTEST, _USUAL, _LONGEST = 250, 1000, 1600
_SENTENCE_END = re.compile(r"(?<=[.!?؟।])\s|(?<=[。！？])|\n")


class Paragraph(NamedTuple):
    text: str
    level: int = 0  # of a heading, from 1; 0 for other text
    page: int | None = None


class Section(NamedTuple):
    headings: tuple[Paragraph, ...]  # from the outermost to its own
    body: list[Paragraph]

    def source(self, name: str, page: int | None = None) -> str:
        page = page or next((each.page for each in (*self.headings[-1:], *self.body)), None)
        heading = self.headings[-1].text.partition("\n")[0] if self.headings else ""
        return ", ".join(filter(None, (name, page and f"page {page}", heading and f'"{heading}"')))  # type: ignore[arg-type]


def joined(paragraphs: Iterable[Paragraph]) -> str:
    """With a blank line between them, except in a sentence that runs on to the next page."""
    parts, last = [], None
    for paragraph in paragraphs:
        if last:
            runs_on = (
                paragraph.page != last.page and not (last.level or paragraph.level) and paragraph.text[:1].islower()
            )
            parts.append(" " if runs_on else "\n\n")
        parts.append(paragraph.text)
        last = paragraph
    return "".join(parts)


def sections(paragraphs: Iterable[Paragraph]) -> list[Section]:
    """One for each heading, and one for any text before the first."""
    found = [Section((), [])]
    for paragraph in paragraphs:
        if paragraph.level:
            outer = (each for each in found[-1].headings if each.level < paragraph.level)
            found.append(Section((*outer, paragraph), []))
        else:
            found[-1].body.append(paragraph)
    return found if found[0].body else found[1:]


def passages(parts: Sequence[Section], name: str) -> Iterator[Passage]:
    """No passage crosses a heading. A heading with nothing under it is a passage itself, so that no text is lost."""
    for index, section in enumerate(parts):
        headings = " > ".join(each.text for each in section.headings)
        following = parts[index + 1].headings if index + 1 < len(parts) else ()
        if not section.body and following[: len(section.headings)] != section.headings:
            yield Passage(section.headings[-1].text, section.source(name), headings)
        for run in _runs(piece for paragraph in section.body for piece in _pieces(paragraph)):
            yield Passage(joined(run), section.source(name, run[0].page), headings)


def _runs(paragraphs: Iterable[Paragraph]) -> Iterator[list[Paragraph]]:
    """A short paragraph, or one that ends in a colon, stays with its neighbours on the same page."""
    run: list[Paragraph] = []
    size = 0
    for paragraph in paragraphs:
        length = len(paragraph.text)
        unfinished = bool(run) and (size < _SHORTEST or run[-1].text.endswith((":", "：")))
        room = _LONGEST if unfinished else _USUAL if length < _SHORTEST else 0
        if run and (size + length > room or paragraph.page != run[0].page):
            yield run
            run, size = [], 0
        run.append(paragraph)
        size += length
    if run:
        yield run


def _pieces(paragraph: Paragraph) -> Iterator[Paragraph]:
    """A paragraph that is too long, in parts that end with a sentence where there is one, or else with a word."""
    text, start = paragraph.text, 0
    while len(text) - start > _LONGEST:
        first, last = start + _USUAL // 2, start + _USUAL
        ends = [found.end() for found in _SENTENCE_END.finditer(text, first, last)]
        end = ends[-1] if ends else text.rfind(" ", first, last) + 1 or last
        if piece := text[start:end].strip():
            yield paragraph._replace(text=piece)
        start = end
    if piece := text[start:].strip() if start else text:
        yield paragraph._replace(text=piece)
