"""The text that a web page shows, without its menus and scripts."""

import re
from pathlib import Path

from selectolax.lexbor import LexborHTMLParser, LexborNode

from lmkiln.readers.documents.paragraphs import MINOR_HEADING, Paragraph
from lmkiln.readers.files import NotText, read_whole
from lmkiln.readers.spelling import is_question

_UNSEEN = {"head", "script", "style", "template", "noscript", "svg", "nav", "select", "iframe", "rt", "rp", "-comment"}
_AROUND_CONTENT = "body > header, body > footer, [role=navigation], [role=banner], [role=contentinfo], a.headerlink"
_AROUND_CONTENT += ", .navheader, .navfooter, div.toc, #toc"  # as DocBook and wikis write them
_LEVELS = {f"h{level}": level for level in range(1, 7)} | {"dt": MINOR_HEADING, "summary": MINOR_HEADING}
_BLOCKS = {*_LEVELS, "p", "div", "section", "article", "aside", "header", "footer", "main", "blockquote", "pre", "hr"}
_BLOCKS |= {"ul", "ol", "dl", "dd", "table", "caption", "figure", "figcaption", "details", "form", "address", "center"}
_LINES = {"li", "tr", "br"}
# In XHTML these may close themselves. To an HTML parser they would stay open, and swallow the page.
_SELF_CLOSED = re.compile(r"<(?:title|script|style|textarea|iframe|noscript|template|select|nav)\b[^<>]*/>", re.I)
_SPACES = re.compile(r"[ \t\r\n\f]+")


def read_html(path: Path, encoding: str | None) -> list[Paragraph]:
    paragraphs = html_paragraphs(read_whole(path, encoding), titled=True)
    if not paragraphs:
        raise NotText(f"{path} shows no text. If a script writes the page, save it from a browser.")
    return paragraphs


def html_paragraphs(html: str, titled: bool = False) -> list[Paragraph]:
    """`titled` makes the page's title a heading if it has no top one."""
    page = LexborHTMLParser(_SELF_CLOSED.sub("", html))
    unwanted = {node.mem_id for node in page.css(_AROUND_CONTENT) if not node.css_first("h1")}
    unwanted |= {node.mem_id for node in page.css("li > a[href^='#']") if _is_all_of_its_item(node)}
    mains, writer = page.css("main, [role=main]"), _Writer()
    root = mains[0] if len(mains) == 1 and mains[0].text(strip=True) else page.body
    # A stack in place of recursion, since tags that were never closed can nest to any depth.
    waiting: list[LexborNode | str] = [root] if root else []
    while waiting:
        node = waiting.pop()
        if isinstance(node, str):
            writer.close(node)
        elif node.tag == "-text":
            writer.write(node.text_content or "")
        elif node.tag and node.tag not in _UNSEEN and node.mem_id not in unwanted and not _is_hidden(node):
            writer.open(node)
            waiting += [node.tag, *reversed(list(node.iter(include_text=True)))]
    writer.end_paragraph()
    title = page.css_first("head > title") if titled and writer.paragraphs else None
    if title and title.text(strip=True) and not any(each.level == 1 for each in writer.paragraphs):
        return [Paragraph(" ".join(title.text().split()), 1), *writer.paragraphs]
    return writer.paragraphs


def _is_all_of_its_item(link: LexborNode) -> bool:
    """As in a table of contents. In an accordion, the answer follows the link."""
    item = link.parent.iter(include_text=True) if link.parent else ()
    return all(each.tag in ("ul", "ol") or each.mem_id == link.mem_id or not each.text(strip=True) for each in item)


def _is_hidden(node: LexborNode) -> bool:
    """An answer in an accordion is hidden only until it is asked for, so a style does not count."""
    attributes = node.attributes
    unfolds = "aria-labelledby" in attributes or attributes.get("hidden") == "until-found"
    return "hidden" in attributes and not unfolds


class _Writer:
    """A list or a table becomes one paragraph, with a line for each item or row."""

    def __init__(self) -> None:
        self.paragraphs: list[Paragraph] = []
        self._parts: list[str] = []
        self._level = self._in_bold = self._in_code = self._in_line = 0
        self._all_bold = True
        self._numbers: list[int | None] = []  # for each open list, that of its last item, or None for bullets

    def write(self, text: str) -> None:
        self._all_bold &= bool(self._in_bold) or text.isspace()
        if not self._in_code:
            text = _SPACES.sub(" ", text)
            text = text.lstrip(" ") if not self._parts or self._parts[-1].endswith((" ", "\n")) else text
        if text:
            self._parts.append(text)

    def open(self, node: LexborNode) -> None:
        tag = node.tag or ""
        if tag in _LEVELS:
            self.end_paragraph()
            self._level = _LEVELS[tag]
        elif tag in _BLOCKS:
            self._separate()
        elif tag in _LINES:
            self._parts.append("\n")
        elif tag in ("td", "th") and self._parts and not self._parts[-1].endswith("\n"):
            self._parts.append(" | ")
        elif tag in ("sup", "sub") and self._parts and self._parts[-1][-1:].isdigit():  # 10 to the 3 is not 103
            self._parts.append("^" if tag == "sup" else "_")
        if tag in ("ul", "ol"):
            start = node.attributes.get("start") or "1"
            self._numbers.append(
                (int(start) - 1 if start.isdecimal() and len(start) < 9 else 0) if tag == "ol" else None
            )
        elif tag == "li":
            number = self._numbers[-1] if self._numbers else None
            if number is not None:
                self._numbers[-1] = number + 1
            indent = "  " * min(8, len(self._numbers) - 1)
            self._parts.append(indent + ("- " if number is None else f"{number + 1}. "))
        self._count(tag, 1)

    def close(self, tag: str) -> None:
        self._count(tag, -1)
        if tag in ("ul", "ol"):
            self._numbers.pop()
        if tag in _LEVELS:
            self.end_paragraph()
            self._level = 0
        elif tag in _BLOCKS:
            self._separate()

    def _count(self, tag: str, step: int) -> None:
        if tag in ("b", "strong"):
            self._in_bold += step
        elif tag == "pre":
            self._in_code += step
        elif tag in ("li", "td", "th"):
            self._in_line += step

    def _separate(self) -> None:
        """Within a heading, an item or a cell, a block only needs a space."""
        if not (self._in_line or self._level):
            self.end_paragraph()
        elif self._parts and not self._parts[-1].endswith((" ", "\n")):
            self._parts.append(" ")

    def end_paragraph(self) -> None:
        lines = [
            line.rstrip(" |\xa0")
            for line in "".join(self._parts).replace("\xad", "").replace("  | ", " | ").split("\n")
        ]
        lines = [line for line in lines if line.strip() and not re.fullmatch(r" *(-|\d+\.)", line)]
        text, rows = "\n".join(lines), [line.split(" | ") for line in lines]
        if self._level:
            self.paragraphs += [Paragraph(" ".join(text.split()), self._level)] if text else []
        elif len(lines) == 1 and self._all_bold and len(text) <= 200 and not text.endswith((".", "!")):
            self.paragraphs.append(Paragraph(text, MINOR_HEADING))
        elif len(rows) > 1 and all(len(row) == 2 for row in rows) and all(is_question(row[0]) for row in rows[1:]):
            # A table of questions and answers, whose first row may name its columns.
            for question, answer in rows[0 if is_question(rows[0][0]) else 1 :]:
                self.paragraphs += [Paragraph(question, MINOR_HEADING), Paragraph(answer)]
        elif text:
            self.paragraphs.append(Paragraph(text))
        self._parts, self._all_bold = [], True
