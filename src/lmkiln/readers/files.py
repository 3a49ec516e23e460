"""Reading a user's file as bytes or as text."""

import codecs
import gzip
import io
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from lmkiln.errors import UserError, reading
from lmkiln.system.progress import remark

LONGEST_LINE = 1 << 27  # characters, where a line or cell is read whole
LARGEST_WHOLE = 1 << 29  # bytes, of a file that is parsed whole
_CHUNK = 1 << 20
_SAMPLE = 4 << 20  # bytes that the encoding is judged on
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


class NotText(UserError):
    """The file is a picture, a program, a scan or the like. In a folder, it is counted and skipped."""


def suffix(path: Path) -> str:
    """The file's type, in lower case, looking through `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_bytes(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def read_bytes(path: Path) -> bytes:
    """Of a file that its library parses whole."""
    data, stored = io.BytesIO(), path.stat().st_size
    with open_bytes(path) as file:
        while data.write(file.read(_CHUNK)):
            if max(data.tell(), stored) > LARGEST_WHOLE:
                raise _too_large(path)
    return data.getvalue()


def _too_large(name: object, advice: str = "") -> UserError:
    return UserError(f"{name} is over the limit of {LARGEST_WHOLE >> 20} MB for a file that is parsed whole.{advice}")


def open_archive(path: Path) -> zipfile.ZipFile:
    """Word files, EPUBs and workbooks are zip files, whose parts may unpack to far more than they take."""
    archive = zipfile.ZipFile(io.BytesIO(read_bytes(path)))
    if any(part.file_size > LARGEST_WHOLE for part in archive.infolist()):
        raise _too_large(f"A part of {path}")
    return archive


def _detect_encoding(path: Path) -> str:
    import chardet

    with open_bytes(path) as file:
        sample = file.read(_SAMPLE).replace(b"\x1b[", b"")  # a terminal's colours would pass for a binary file
    in_use = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_MAC  # Excel for Mac still writes the latter
    found = chardet.detect(sample, max_bytes=_SAMPLE, encoding_era=in_use, compat_names=False)
    if found["encoding"] is None:
        raise NotText(f"{path} is not text. If it is, name its encoding with --encoding.")
    return "utf-8" if found["encoding"] == "ascii" else found["encoding"]


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The file's text in pieces, with every kind of line end as \\n. No byte is ever replaced or dropped."""
    with reading(path, "text"):
        try:
            codec = codecs.lookup(encoding or _detect_encoding(path))
        except LookupError:
            raise UserError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16, cp1252 or gb18030.") from None
        guessed = encoding is None and not codec.name.startswith("utf")  # only Unicode's encodings are certain
        decoder = io.IncrementalNewlineDecoder(codec.incrementaldecoder(), translate=True)
        line, first = 1, True
        with open_bytes(path) as file:
            while True:
                chunk = file.read(_CHUNK) + file.readline(_CHUNK)
                if guessed:
                    _refuse_two_encodings(path, chunk, line)
                try:
                    text = decoder.decode(chunk, final=not chunk)
                except UnicodeError as error:
                    line += chunk.count(b"\n", 0, getattr(error, "start", 0))
                    raise UserError(
                        f"{path}, line {line}: this is not {codec.name}. Name it with --encoding."
                    ) from None
                if first and guessed:
                    remark(f"Reading {path} as {codec.name}. If that is wrong, name the encoding with --encoding.")
                text, line, first = text.removeprefix("\ufeff") if first else text, line + text.count("\n"), False
                # cp1258 can only spell most Vietnamese letters in two parts.
                yield unicodedata.normalize("NFC", text) if codec.name == "cp1258" else text
                if not chunk:
                    return


def _refuse_two_encodings(path: Path, chunk: bytes, first_line: int) -> None:
    """A code page decodes almost anything, so one row that was pasted in from it would garble the UTF-8 rows."""
    lines = chunk.decode(errors="surrogateescape").split("\n")
    is_utf8 = {number: not _STRAY_BYTE.search(line) for number, line in enumerate(lines) if not line.isascii()}
    # A short line of a double-byte encoding is now and then valid UTF-8 by chance.
    if len(is_utf8) / 5 < sum(is_utf8.values()) < len(is_utf8):
        line = first_line + next(number for number, valid in is_utf8.items() if not valid)
        raise UserError(f"{path}, line {line}: this line is not UTF-8, though others are. Save them all as UTF-8.")


def read_whole(path: Path, encoding: str | None = None, advice: str = "") -> str:
    pieces, size, stored = [], 0, path.stat().st_size
    for piece in read_text(path, encoding):
        pieces.append(piece)
        if max(size := size + len(piece), stored) > LARGEST_WHOLE:
            raise _too_large(path, advice)
    return "".join(pieces)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Lines with their ends. Only \\n ends one: JSON strings may hold Unicode's other separators."""
    return chain.from_iterable(_blocks_of_lines(path, encoding))


def _blocks_of_lines(path: Path, encoding: str | None) -> Iterator[Iterable[str]]:
    unfinished: list[str] = []
    for piece in read_text(path, encoding):
        end = piece.rfind("\n") + 1
        if end:
            yield io.StringIO("".join([*unfinished, piece[:end]]), newline="\n")
            unfinished = []
        unfinished.append(piece[end:])
        if sum(map(len, unfinished)) > LONGEST_LINE:
            raise UserError(f"{path} has a line of over {LONGEST_LINE >> 20} MB.")
    if any(unfinished):
        yield ["".join(unfinished)]
