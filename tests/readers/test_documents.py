"""One short manual, saved in each format by a library that writes it."""

import io
import json
import zipfile

import docx
import numpy as np
import pytest
from helpers import tiny_checkpoint, tiny_spec
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import PageBreak, Paragraph, SimpleDocTemplate
from saved_files import written

import lmkiln
from lmkiln import UserError
from lmkiln.core import checkpoint
from lmkiln.readers.documents import paragraphs
from lmkiln.readers.documents.html import html_paragraphs
from lmkiln.readers.layouts.texts import stream_documents
from lmkiln.readers.records import END
from lmkiln.readers.sources import Source

CHAPTERS = {
    "Glazing": "Dip the pot for three seconds, and let it dry before the second coat. " * 5 + "Café & <clay>.",
    "Firing": "The kiln takes nine hours to reach its heat, and a whole day to cool down. " * 5 + "Wait.",
    "Selling": "Price each piece by the hours that it took, and then add the cost of the clay. " * 5 + "Smile.",
}


def escaped(text):
    return text.replace("&", "&amp;").replace("<", "&lt;")


def as_pdf(**options):
    styles, flow = getSampleStyleSheet(), []
    for heading, text in CHAPTERS.items():
        flow += [Paragraph(heading, styles["Heading1"]), Paragraph(escaped(text), styles["Normal"]), PageBreak()]

    def margins(canvas, document):
        canvas.setFont("Helvetica", 9)
        canvas.drawString(72, 810, "The potter's manual")
        canvas.drawString(290, 30, f"Page {document.page}")

    SimpleDocTemplate(buffer := io.BytesIO(), **options).build(flow, onFirstPage=margins, onLaterPages=margins)
    return buffer.getvalue()


def as_word():
    document = docx.Document()
    for heading, text in CHAPTERS.items():
        document.add_heading(heading)
        document.add_paragraph(text[:20]).add_run(text[20:]).italic = True
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


def as_xhtml(chapters):
    body = "".join(f"<h1>{heading}</h1>\n<p>{escaped(text)}\n</p>" for heading, text in chapters)
    return (
        '<?xml version="1.0"?><html xmlns="http://www.w3.org/1999/xhtml"><head><title/><script src="a.js"/>'
        f"<style>p {{ color: red }}</style></head><body><nav>Home</nav>{body}<footer>Imprint</footer></body></html>"
    )


def as_epub(**more):
    numbers = range(len(CHAPTERS))
    items = "".join(
        f'<item id="c{n}" href="part%20{9 - n}.xhtml" media-type="application/xhtml+xml"/>' for n in numbers[::-1]
    )
    spine = "".join(f'<itemref idref="c{n}"/>' for n in numbers)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("META-INF/container.xml", '<container><rootfile full-path="book/index.opf"/></container>')
        archive.writestr("book/index.opf", f"<package><manifest>{items}</manifest><spine>{spine}</spine></package>")
        for number, chapter in enumerate(CHAPTERS.items()):
            archive.writestr(f"book/part {9 - number}.xhtml", as_xhtml([chapter]))
        for name, content in more.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def as_scan():
    canvas = Canvas(buffer := io.BytesIO())
    canvas.drawImage(ImageReader(Image.new("L", (8, 8))), 0, 0, 595, 842)
    canvas.drawString(20, 20, "Scanned with a phone")
    canvas.save()
    return buffer.getvalue()


FILES = {
    "a.pdf": as_pdf,
    "a.DOCX": as_word,
    "a.epub": as_epub,
    "a.xhtml": lambda: as_xhtml(CHAPTERS.items()),
    "a.htm": lambda: as_xhtml(CHAPTERS.items()).encode("cp1252"),
    "a.md": lambda: "".join(f"# *{heading}*\r\n{text}\r\n\r\n" for heading, text in CHAPTERS.items()),
}


def text_of(path):
    return b"".join(stream_documents(Source.find(path))).replace(END, b"|").decode()


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_passages_with_their_sources(name, tmp_path):
    found = lmkiln.read_passages(path := written(tmp_path / name, FILES[name]()))
    pages = [f"page {number}, " if name == "a.pdf" else "" for number in (1, 2, 3)]
    assert [each.text for each in found] == list(CHAPTERS.values())
    assert [each.source for each in found] == [
        f'{name}, {page}"{heading}"' for page, heading in zip(pages, CHAPTERS, strict=True)
    ]
    whole = "\n\n".join(part for chapter in CHAPTERS.items() for part in chapter)
    assert text_of(path) == (path.read_text() if name == "a.md" else whole) + "|"


@pytest.mark.parametrize(("numbers", "kept"), [((2, 3, 4), False), ((3, 2, 4), True), ((3, 4, 12), True)])
def test_dots_that_lead_to_pages_are_contents_and_those_that_lead_to_prices_are_not(numbers, kept, tmp_path):
    canvas = Canvas(buffer := io.BytesIO())
    for place, (name, number) in enumerate(zip(("Tea", "Coffee", "Cake"), numbers, strict=True)):
        canvas.drawString(72, 700 - 14 * place, f"{name} {'.' * 40} {number}")
    for text in ("One leaf.", "Two beans.", "Three eggs."):
        canvas.showPage()
        canvas.drawString(72, 700, text)
    canvas.save()
    text = text_of(written(tmp_path / "a.pdf", buffer.getvalue()))
    assert "Two beans." in text and ("Coffee" in text) == kept


def test_links_to_headings_are_no_passage(tmp_path):
    written(tmp_path / "a.md", "- [Why](#why)\n  - [How](#how)\n\n# Why\n\nSo.")
    written(tmp_path / "b.html", "<ol><li><a href='#a'>Why</a><ul><li><a href='#b'>How</a></ul></ol><h1>Why</h1>So.")
    assert lmkiln.read_texts(tmp_path) == ["So.", "So."]


LOCK = '<encryption><CipherReference URI="book/part%209.xhtml"/></encryption>'
UNREADABLE = {
    "scan.pdf": (as_scan, "OCR"),
    "locked.pdf": (lambda: as_pdf(encrypt="secret"), "password"),
    "cut.pdf": (lambda: as_pdf()[:300], "damaged"),
    "cut.docx": (lambda: as_word()[:2000], "cannot be read as a Word document"),
    "cut.epub": (lambda: as_epub()[:500], "cannot be read as an EPUB"),
    "locked.epub": (lambda: as_epub(**{"META-INF/encryption.xml": LOCK}), "DRM"),
    "app.html": (lambda: "<div id=app></div><script>start()</script>", "shows no text"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_document_is_one_error_and_in_a_folder_is_counted(name, tmp_path, caplog):
    make, cause = UNREADABLE[name]
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        text_of(written(tmp_path / name, make()))
    written(tmp_path / "notes.txt", "Notes")
    assert text_of(tmp_path) == "Notes|" and "Left out 1 file" in caplog.text and cause in caplog.text


@pytest.mark.parametrize(
    ("html", "texts"),
    [
        ("<ol start=3><li><p>One</p><ul><li>In</ul><li>Two</ol>", ["3. One\n  - In\n4. Two"]),
        ("<table><tr><th>Size<th>Price<tr><td>Small<td><p>3</table>", ["Size | Price\nSmall | 3"]),
        ("<pre>if a:\n    b</pre>un<b>broken</b> 10<sup>3</sup>", ["if a:\n    b", "unbroken 10^3"]),
        ("<p>Menu</p><main><p hidden>Old</p>New<!-- note --></main>", ["New"]),
        ("<div>" * 5000 + "Deep", ["Deep"]),
    ],
    ids=["lists", "table", "inline", "main", "nested"],
)
def test_html_reads_as_it_shows(html, texts):
    assert [each.text for each in html_paragraphs(html)] == texts


@given(
    st.lists(st.tuples(st.text("ab .\n", min_size=1, max_size=40), st.integers(1, 200), st.integers(0, 2)), max_size=8)
)
def test_passages_lose_no_text_and_stay_short(parts):
    given = [paragraphs.Paragraph(f"x{text}" * (1 if level else repeats), level) for text, repeats, level in parts]
    found = list(paragraphs.passages(paragraphs.sections(given), "a"))
    assert all(len(each.text) <= 1620 for each in found)
    assert all(each.text in " ".join(passage.heading for passage in found) for each in given if each.level)
    assert all(
        "".join(each.text.split()) in "".join("".join(each.text for each in found).split())
        for each in given
        if not each.level
    )


def test_embed_saves_each_vectors_text_and_source(cli, tmp_path):
    checkpoint.write_folder(tmp_path / "model", tiny_checkpoint(tiny_spec()))
    written(tmp_path / "docs/inner/a.pdf", as_pdf())
    written(tmp_path / "docs/notes.txt", "One\n\nTwo\n")
    assert cli("embed", tmp_path / "model", tmp_path / "docs", "--out", tmp_path / "v.npy")[0] == 0
    listed = list(map(json.loads, (tmp_path / "v.texts.jsonl").read_text("utf-8").splitlines()))
    assert [each["source"] for each in listed[1:3]] == ["notes.txt, line 3", 'inner/a.pdf, page 1, "Glazing"']
    expected = lmkiln.load(tmp_path / "model").embed(["One", "Two", *CHAPTERS.values()])
    assert np.array_equal(np.load(tmp_path / "v.npy"), expected)
