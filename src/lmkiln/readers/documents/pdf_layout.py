"""A PDF knows only lines of text. Its paragraphs, headings and margins are worked out from how they look."""

import re
from collections import Counter
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from lmkiln.readers.documents.paragraphs import MINOR_HEADING, Paragraph
from lmkiln.readers.spelling import folded, is_question

_SOFT_HYPHEN = "\ufffe"  # how PDFium marks a word that was broken at a line's end
_LARGER = 1.15  # times the body's size, from which a line is a heading; 12 points over 10 is, and 11 is not
_ITEM = re.compile(r"[•◦▪‣∙\uf0b7\uf0a7*–-]\s|\(?\d{1,3}[.)]\s")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u9fff\uff00-\uffef]")  # scripts that put no spaces between words
_ENTRY = re.compile(r"(?:[.…] ?){4} *(\d{1,4})$")  # the dots that lead to a page's number
_SENTENCE_ENDS = tuple('.!?:。！？：؟”"')


class Line(NamedTuple):
    """Positions are in points, from the bottom left of the page."""

    text: str
    page: int
    left: float
    right: float
    top: float  # the baseline of its first character
    bottom: float  # of its last, which is lower if a word was broken
    size: float
    bold: bool


Outline = dict[tuple[int, str], int]  # the level of each bookmark, by its page and its `title_key`


def title_key(title: str) -> str:
    """A bookmark may lack its heading's number."""
    return folded(title).lstrip("0123456789 ").replace(" ", "")


def without_margins(pages: list[list[Line]]) -> list[Line]:
    """Without page numbers and running heads: lines that stand apart at one height, and start alike, on many pages."""
    lines = [line for page in pages for line in page]
    usual, outer = _body_size(lines), []
    for page in pages:
        heights = sorted({round(line.top) for line in page})
        ends = [heights[:2], heights[:-3:-1]] if len(heights) > 1 else []
        apart = {edge for edge, inner in ends if abs(edge - inner) > 1.7 * usual}
        outer += [line for line in page if round(line.top) in apart]
    starts = Counter(
        (round(line.top), re.sub(r"\d+", "0", line.text)[:12])
        for line in outer
        if not is_question(line.text) or line.text.isupper()
    )
    there, repeated = Counter(round(line.top) for line in outer), Counter[int]()
    for (height, _), count in starts.items():
        if count >= min(3, len(pages)) > 1:
            repeated[height] += count
    margins = {
        height for height, count in repeated.items() if 2 * count > there[height] and 3 * there[height] > len(pages)
    }
    unwanted = {
        line for line in outer if round(line.top) in margins and line.size < _LARGER * usual and len(line.text) < 120
    }
    return [line for line in lines if line not in unwanted]


def without_contents(lines: list[Line], pages: int) -> list[Line]:
    """Without a table of contents, whose lines would match every question that their sections answer.

    A menu has dots and numbers too, but its numbers do not rise through the document's pages.
    """
    entries: dict[int, list[int]] = {}
    for line in lines:
        if found := _ENTRY.search(line.text[-40:]):
            entries.setdefault(line.page, []).append(int(found[1]))
    listing = {
        page
        for page, numbers in entries.items()
        if len(numbers) >= 3 and numbers == sorted(numbers) and numbers[0] < numbers[-1] <= pages
    }
    return [line for line in lines if line.page not in listing or not line.text[-1].isdigit()]


def _body_size(lines: list[Line]) -> float:
    sizes: Counter[float] = Counter()
    for line in lines:
        sizes[line.size] += len(line.text)
    return max(sizes, key=sizes.__getitem__, default=0.0)


def paragraphs_of(lines: list[Line], outline: Outline) -> list[Paragraph]:
    usual = _body_size(lines)
    body = [line for line in lines if line.size == usual]
    drops = [one.bottom - two.top for one, two in pairwise(body) if 0.8 * usual < one.bottom - two.top < 3 * usual]
    spacing = sorted(drops)[len(drops) // 4] / usual if len(drops) > 10 else 1.2
    widths = sorted(line.right - line.left for line in body)
    full_width = median(widths[len(widths) // 2 :]) if widths else 0.0
    marked = {line for line in lines if (line.page, title_key(line.text)) in outline} if outline else set()
    groups = [lines[:1]] if lines else []
    for before, line in pairwise(lines):
        if before in marked or line in marked or _starts_paragraph(before, line, spacing, full_width):
            groups.append([])
        groups[-1].append(line)
    larger = sorted({line.size for line in lines if line.size >= _LARGER * usual}, reverse=True)
    words = set(re.findall(r"[\w\ufffe-]+", " ".join(line.text for line in lines).lower()))
    found = []
    for group in groups:
        text, first = _join(group, full_width, words), group[0]
        level = outline.get((first.page, title_key(text)), 0) if outline and len(group) <= 3 else 0
        if not level and len(text) <= 200 and any(map(str.isalpha, text)) and not text.endswith((".", ",")):
            if first.size in larger:
                level = min(6, larger.index(first.size) + 1)
            elif first.bold and first.size >= usual and len(group) <= 2:
                level = MINOR_HEADING
        found.append(Paragraph(" ".join(text.split()) if level else text, level, first.page))
    return [paragraph for paragraph in found if paragraph.text]


def _starts_paragraph(before: Line, line: Line, spacing: float, full_width: float) -> bool:
    if line.page != before.page:
        return True
    if abs(line.size - before.size) > (_LARGER - 1) * line.size or line.bold != before.bold:
        return line.bold or before.bold or not line.text[0].islower()
    drop, finished = before.bottom - line.top, before.text.endswith(_SENTENCE_ENDS)
    if drop < -line.size:  # the next column
        return finished
    if drop > 1.25 * spacing * line.size:
        return True
    short = before.top == before.bottom and before.right - before.left < 0.85 * full_width
    indented = line.top == line.bottom and 0.8 * line.size < line.left - before.left < 5 * line.size
    return finished and ((indented and not _ITEM.match(before.text)) or (short and not _ITEM.match(line.text)))


def _join(lines: list[Line], full_width: float, words: set[str]) -> str:
    """Lines that were only wrapped become one."""
    parts = [lines[0].text]
    for before, line in pairwise(lines):
        full = before.top != before.bottom or before.right - before.left > 0.7 * full_width
        unspaced = _UNSPACED.match(before.text[-1]) and _UNSPACED.match(line.text)
        if _ITEM.match(line.text) or not (full or line.text[0].islower()):
            parts.append("\n")
        elif not (unspaced or before.text.endswith((_SOFT_HYPHEN, "-"))):
            parts.append(" ")
        parts.append(line.text)

    def mended(broken: re.Match[str]) -> str:
        """The hyphen stays if the document has the word with one, or has only its two halves."""
        first, second = broken[1].lower(), broken[2].lower()
        halves = min(len(first), len(second)) > 3 and first in words and second in words and first + second not in words
        return f"{broken[1]}-{broken[2]}" if halves or f"{first}-{second}" in words else broken[0]

    text = re.sub(rf"\b(\w+){_SOFT_HYPHEN}(\w+)", mended, "".join(parts))
    return re.sub(f"[{_SOFT_HYPHEN}\x00-\x08\xad]", "", text).replace("\uf0b7", "•")
