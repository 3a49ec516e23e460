"""A PDF's text, through PDFium."""

import ctypes
import math
import re
import unicodedata
from contextlib import closing
from pathlib import Path
from typing import Any

import pypdfium2
from pypdfium2 import raw

from lmkiln.errors import UserError
from lmkiln.readers.documents.paragraphs import Paragraph
from lmkiln.readers.documents.pdf_layout import Line, paragraphs_of, title_key, without_contents, without_margins
from lmkiln.readers.files import read_bytes
from lmkiln.system.processes import ForkSafeLock
from lmkiln.system.progress import counted, remark

_LOCK = ForkSafeLock()  # PDFium allows one thread at a time, whichever document it is on
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_BOLD = re.compile(b"bold|-medi|cmbx|black", re.IGNORECASE)  # in a font's name


def read_pdf(path: Path, encoding: str | None) -> list[Paragraph]:
    with _LOCK:
        try:
            pdf = pypdfium2.PdfDocument(read_bytes(path))
        except pypdfium2.PdfiumError as error:
            if error.err_code == raw.FPDF_ERR_PASSWORD:
                raise UserError(f"{path} has a password. Save a copy without one.") from None
            raise UserError(f"{path} cannot be read as a PDF: it is damaged, or is something else.") from None
        with closing(pdf):
            pages, scanned = [], []
            for number in range(1, len(pdf) + 1):
                with closing(pdf[number - 1]) as page:
                    pages.append(_lines(page, number))
                    # A scanner may stamp a line on each page.
                    if len(pages[-1]) <= 2 and _is_mostly_picture(page):
                        scanned.append(number)
            outline = {
                (target.get_index() + 1, title_key(mark.get_title())): mark.level + 1
                for mark in pdf.get_toc()
                if (target := mark.get_dest()) and target.get_index() is not None
            }
    letters = "".join(line.text for page in pages for line in page)
    if not letters or len(scanned) > 0.9 * len(pages):
        raise UserError(f"{path} holds no text, only pictures of its pages, as a scan does. Run OCR on it first.")
    sample = letters[:: 1 + len(letters) // 20_000]
    if sum(unicodedata.category(letter) in ("Co", "Cc", "Cn") for letter in sample) > 0.2 * len(sample):
        raise UserError(f"The fonts of {path} do not say which letters they draw. Run OCR on it first.")
    if scanned:
        remark(f"Left out {counted(len(scanned), 'scanned page')} of {path}, from page {scanned[0]}. They need OCR.")
    lines = without_contents(without_margins(pages), len(pages))
    if dropped := sum(map(len, pages)) - len(lines):
        remark(
            f"Left out {counted(dropped, 'line')} of running heads, page numbers and contents in {path}.", routine=True
        )
    return paragraphs_of(lines, outline)


def _is_mostly_picture(page: Any) -> bool:
    boxes = (each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    return bool(
        sum((right - left) * (top - bottom) for left, bottom, right, top in boxes) > 0.5 * math.prod(page.get_size())
    )


def _lines(page: Any, number: int) -> list[Line]:
    lines: list[Line] = []
    with closing(page.get_textpage()) as text:
        x, y, matrix, name = ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX(), ctypes.create_string_buffer(128)

        def look(offset: int) -> tuple[float, float, float, bool]:
            """A character's position, its size, and whether it is bold."""
            index = raw.FPDFText_GetCharIndexFromTextIndex(text, offset)
            raw.FPDFText_GetCharOrigin(text, index, x, y)
            raw.FPDFText_GetMatrix(text, index, matrix)
            raw.FPDFText_GetFontInfo(text, index, name, len(name), None)
            size = raw.FPDFText_GetFontSize(text, index) * math.hypot(matrix.c, matrix.d)
            return x.value, y.value, round(size, 1), _BOLD.search(name.value) is not None

        offset = 0  # in UTF-16 units
        for written in text.get_text_range().split("\r\n"):
            if words := " ".join(written.translate(_LIGATURES).split()):
                # A line may start with a bullet and end with a footnote's mark, so the middle has the casting vote.
                end = len(written.rstrip())
                places = [end - len(written[at:end].lstrip()) for at in (0, end // 2, end - 1)]
                xs, ys, sizes, bolds = zip(*(look(offset + _units(written[:place])) for place in places), strict=True)
                line = Line(words, number, min(xs), max(xs), ys[0], ys[-1], sorted(sizes)[1], all(bolds))
                last = lines[-1] if lines else None
                if last and abs(last.bottom - line.top) < 0.6 * last.size and 0 < xs[0] - last.right < 2 * last.size:
                    # PDFium ends a line at a superscript.
                    space = " " if words[0].isalpha() else ""
                    lines[-1] = last._replace(text=last.text + space + words, right=line.right, bottom=line.bottom)
                else:
                    lines.append(line)
            offset += _units(written) + 2
    return lines


def _units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2
