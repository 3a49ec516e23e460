"""Markdown and plain text. Their paragraphs stay as they are written."""

import re
from pathlib import Path

from lmkiln.readers.documents.paragraphs import MINOR_HEADING, Paragraph
from lmkiln.readers.files import read_whole

_FRONT_MATTER = re.compile(r"(---|\+\+\+)\n(?=[\w#-]+ *[:=])(.*?)\n\1 *\n", re.DOTALL)
_CONTENTS_ENTRY = re.compile(r"\s*(?:[-*+]|\d+\.) +\[.*]\(#[^)]*\)\s*")  # an item that only links to a heading
_BOLD_LINE = re.compile(r"(\*\*|__)(?P<text>[^*_\n]{1,200})\1 *\\?(?:\n|$)")


def read_plain(path: Path, encoding: str | None) -> list[Paragraph]:
    return plain_paragraphs(read_whole(path, encoding))


def plain_paragraphs(text: str) -> list[Paragraph]:
    return [Paragraph(block.strip("\n").rstrip()) for block in re.split(r"\n[ \t]*\n", text) if block.strip()]


def read_markdown(path: Path, encoding: str | None) -> list[Paragraph]:
    from markdown_it import MarkdownIt

    text = read_whole(path, encoding)
    found = []
    if front := _FRONT_MATTER.match(text):
        text = text[front.end() :]
        if title := re.search(r"^title *[:=] *(.+)", front[2], re.MULTILINE):
            found.append(Paragraph(title[1].strip("\"' "), 1))
    # Only headings need their inline markup parsed, which is most of the parser's work.
    blocks, inline = MarkdownIt("commonmark").enable("table").disable("inline"), MarkdownIt("commonmark")
    tokens, lines, last_end = blocks.parse(text), text.split("\n"), -1

    def without_markup(heading: str) -> str:
        parts = inline.parseInline(re.sub(r" *\{#[^}]*}$", "", heading))[0].children or ()
        return "".join(part.content for part in parts if part.type in ("text", "code_inline")).strip()

    for index, token in enumerate(tokens):
        if token.level or token.map is None or token.type == "hr":
            continue
        start, end = token.map
        written = "\n".join(lines[start:end]).strip("\n").rstrip()
        if all(map(_CONTENTS_ENTRY.fullmatch, filter(str.strip, lines[start:end]))):
            continue
        if token.type == "heading_open":
            heading = Paragraph(without_markup(tokens[index + 1].content), int(token.tag[1]))
            if start == last_end and found and found[-1].level == heading.level:  # wordings of one question
                heading = heading._replace(text=f"{found.pop().text}\n{heading.text}")
            found.append(heading)
        elif token.type == "html_block":
            from lmkiln.readers.documents.html import html_paragraphs

            found += html_paragraphs(written)
        elif token.type == "paragraph_open" and (bold := _BOLD_LINE.match(written)):
            found += [Paragraph(bold["text"].strip(), MINOR_HEADING), Paragraph(written[bold.end() :])]
        else:
            found.append(Paragraph(written))
        last_end = end
    return [paragraph for paragraph in found if paragraph.text]
