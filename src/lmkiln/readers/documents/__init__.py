"""PDF, Word, HTML, EPUB, Markdown and plain text, as paragraphs with their headings and pages."""

import json
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path

from lmkiln.core.weights import file_identity
from lmkiln.errors import UserError, reading
from lmkiln.readers.documents.paragraphs import Paragraph
from lmkiln.readers.files import NotText, suffix
from lmkiln.system import storage
from lmkiln.system.progress import Remark, remark, remarks

# For each ending: what to call it, and the module and the function that read it.
_READERS = {
    ".pdf": ("a PDF", "pdf", "read_pdf"),
    ".docx": ("a Word document", "packages", "read_word"),
    ".epub": ("an EPUB", "packages", "read_epub"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), ("HTML", "html", "read_html")),
    **dict.fromkeys((".md", ".markdown", ".mdx"), ("Markdown", "markdown", "read_markdown")),
}
_PLAIN = ("text", "markdown", "read_plain")
_CACHED_FROM = 20_000  # bytes; a smaller file is parsed in about the time that its cached copy takes to open


def is_document(path: Path) -> bool:
    return suffix(path) in _READERS


def is_marked_up(path: Path) -> bool:
    """Whether the file's own bytes are no text for a person to read. Markdown's are."""
    return is_document(path) and _READERS[suffix(path)][1] != "markdown"


def read_document(path: Path, encoding: str | None) -> list[Paragraph]:
    """Any file that is not a table. One that is damaged or has no text raises NotText."""
    paragraphs, said = _parsed(path, encoding, file_identity(path))
    for each in said:
        remark(*each)
    return paragraphs


@lru_cache(maxsize=1)  # the first file is read once to see what it holds, and then again
def _parsed(path: Path, encoding: str | None, version: str) -> tuple[list[Paragraph], list[Remark]]:
    if not is_marked_up(path) or path.stat().st_size < _CACHED_FROM:
        return _parse(path, encoding)
    cached = storage.cache_path("data", f"{storage.digest(str(path), version, encoding, _code())}.document")
    if not storage.is_cached(cached):
        storage.write_cached(cached, json.dumps(_parse(path, encoding)).encode())
    paragraphs, said = json.loads(storage.read_cached(cached))
    return [Paragraph(*each) for each in paragraphs], said


@cache
def _code() -> str:
    return storage.digest(storage.source_code("readers/documents", "readers/files.py", "readers/spelling.py"))


def _parse(path: Path, encoding: str | None) -> tuple[list[Paragraph], list[Remark]]:
    kind, module, function = _READERS.get(suffix(path), _PLAIN)
    read = getattr(import_module(f"{__name__}.{module}"), function)
    try:
        with reading(path, kind), remarks(quiet=True) as said:
            return read(path, encoding), said
    except UserError as error:
        if not is_marked_up(path):
            raise
        raise NotText(str(error)) from error
