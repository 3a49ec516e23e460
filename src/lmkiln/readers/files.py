"""Reading a user's file as text."""

import codecs
import gzip
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from lmkiln.errors import UserError, reading
from lmkiln.system.progress import remark

LONGEST_LINE = 1 << 27  # characters, where a line or cell is read whole
_CHUNK = 1 << 20


class NotText(UserError):
    """The file is a picture, a program or the like."""


def suffix(path: Path) -> str:
    """The file's type, in lower case, looking through `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_bytes(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def _detect_encoding(path: Path) -> str:
    import chardet

    # ASCII fits every encoding, so the detector is shown the first part of the file that is not.
    with open_bytes(path) as file:
        chunks = iter(lambda: file.read(_CHUNK), b"")
        first = next(chunks, b"")
        telling = first if not first.isascii() else next((chunk for chunk in chunks if not chunk.isascii()), first)
        sample = telling + next(chunks, b"")
    encoding = chardet.detect(sample, max_bytes=2 * _CHUNK)["encoding"] if sample else "utf-8"
    if encoding is None:
        raise NotText(f"{path} is not text. If it is, name its encoding with --encoding.")
    if not encoding.lower().startswith(("utf", "ascii")):  # only these are certain
        remark(f"Reading {path} as {encoding}. If that is wrong, name the encoding with --encoding.")
    return encoding


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The file's text in pieces, with every kind of line end as \\n. No byte is ever replaced or dropped."""
    with reading(path, "text"):
        try:
            codec = codecs.lookup(encoding or _detect_encoding(path))
        except LookupError:
            raise UserError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16, cp1252 or gb18030.") from None
        decoder = io.IncrementalNewlineDecoder(codec.incrementaldecoder(), translate=True)
        line, held = 1, None
        with open_bytes(path) as file:
            while True:
                chunk = file.read(_CHUNK)
                try:
                    text = decoder.decode(chunk, final=not chunk)
                except UnicodeError as error:
                    line += chunk.count(b"\n", 0, getattr(error, "start", 0))
                    raise UserError(
                        f"{path}, line {line}: this is not {codec.name}. Name it with --encoding."
                    ) from None
                line += text.count("\n")
                text = text.removeprefix("\ufeff") if held is None else held + text
                held = ""
                if codec.name == "cp1258":  # it can only spell most Vietnamese letters in two parts
                    text = unicodedata.normalize("NFC", text)
                    text, held = (text[:-1], text[-1:]) if chunk else (text, "")
                yield text
                if not chunk:
                    return


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Lines with their ends. Only \\n ends one: JSON strings may hold Unicode's other separators."""
    unfinished: list[str] = []
    for piece in read_text(path, encoding):
        *lines, rest = piece.split("\n")
        if lines:
            lines[0], unfinished = "".join([*unfinished, lines[0]]), []
        yield from (line + "\n" for line in lines)
        unfinished.append(rest)
        if sum(map(len, unfinished)) > LONGEST_LINE:
            raise UserError(f"{path} has a line of over {LONGEST_LINE >> 20} MB.")
    if any(unfinished):
        yield "".join(unfinished)
