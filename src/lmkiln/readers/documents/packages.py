"""Word documents and EPUBs: zip files whose text is read as HTML."""

import codecs
import io
import posixpath
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

from lmkiln.errors import UserError
from lmkiln.readers.documents.html import html_paragraphs
from lmkiln.readers.documents.paragraphs import Paragraph
from lmkiln.readers.files import open_archive, read_bytes

_OLD_OR_LOCKED = (
    b"\xd0\xcf\x11\xe0"  # the start of Office's container from before 2007, which also holds encrypted files
)
# A title is a heading, and a table of contents is left out.
_STYLES = "p[style-name='Title'] => h1:fresh\np[style-name^='toc'] => !"


def read_word(path: Path, encoding: str | None) -> list[Paragraph]:
    import mammoth

    data = read_bytes(path)
    if data.startswith(_OLD_OR_LOCKED):
        raise UserError(f"{path} has a password, or is in Word's old format. Save it as a plain .docx.")
    open_archive(path)  # checks its size
    converted = mammoth.convert_to_html(
        io.BytesIO(data),
        style_map=_STYLES,
        include_embedded_style_map=False,
        convert_image=lambda image: [],
    )
    paragraphs = html_paragraphs(converted.value.replace(">↑</a>", "></a>"))  # the link back from a footnote
    if not paragraphs:
        raise UserError(f"{path} holds no text. If its pages are pictures, run OCR on them first.")
    return paragraphs


def read_epub(path: Path, encoding: str | None) -> list[Paragraph]:
    """The chapters in their reading order. EbookLib would find them too, but it is under the AGPL."""
    archive = open_archive(path)
    container = ElementTree.fromstring(archive.read("META-INF/container.xml"))
    index = container.findall(".//{*}rootfile")[0].attrib["full-path"]
    package = ElementTree.fromstring(archive.read(index))
    chapters = {
        item.get("id"): posixpath.normpath(posixpath.join(posixpath.dirname(index), unquote(item.attrib["href"])))
        for item in package.iterfind("{*}manifest/{*}item")
        if "html" in item.get("media-type", "")
    }
    spine = [
        chapters[name] for item in package.iterfind("{*}spine/{*}itemref") if (name := item.get("idref")) in chapters
    ]
    if "META-INF/encryption.xml" in archive.namelist():  # it may list only fonts
        locked = ElementTree.fromstring(archive.read("META-INF/encryption.xml")).iterfind(".//{*}CipherReference")
        if any(unquote(each.get("URI", "")) in spine for each in locked):
            raise UserError(f"{path} is protected by DRM, so its text cannot be read.")
    paragraphs = []
    for data in map(archive.read, dict.fromkeys(spine)):
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # the standard allows these two encodings
        paragraphs += html_paragraphs(data.decode("utf-16" if wide else "utf-8-sig"))
    if not paragraphs:
        raise UserError(f"{path} holds no text. If its pages are pictures, run OCR on them first.")
    return paragraphs
