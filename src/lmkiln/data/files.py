"""Finding a user's files, and reading them as text."""

import codecs
import glob
import gzip
import io
import logging
import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from lmkiln.errors import UserError, reading

log = logging.getLogger(__name__)

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_CHUNK = 1 << 20
_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "__MACOSX"}
_SKIPPED_NAMES = {"thumbs.db", "desktop.ini"}
_MODEL_MARKERS = {"lmkiln.json", "pyvenv.cfg"}  # a folder that holds one is not data


class NotText(UserError):
    """The file is a picture, a program or the like."""


def suffix(path: Path) -> str:
    """The file's type, in lower case, looking through `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(data: Paths) -> dict[Path, bool]:
    """Each file once, in a fixed order, and whether the user named it (and not its folder or a pattern)."""
    found: dict[Path, tuple[Path, bool]] = {}
    for name in [data] if isinstance(data, str | os.PathLike) else data:
        path = Path(name).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise UserError(f"There is no file or folder {name}.")
        files = [file for match in matches for file in (_walk(match) if match.is_dir() else [match])]
        if not files:
            raise UserError(f"There are no files in {name}.")
        for file in files:
            if not file.is_file():
                raise UserError(f"{file} is a pipe or a device. Save its text to a file first.")
            found.setdefault(file.resolve(), (file, file == path))
    if not found:
        raise UserError("Name at least one file or folder of data.")
    return dict(found.values())


def _walk(folder: Path) -> Iterator[Path]:
    """Hidden files, tools' folders and models are left out."""
    for parent, folders, names in os.walk(folder):
        if _MODEL_MARKERS & set(names) and Path(parent) != folder:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _SKIPPED_FOLDERS)
        for name in sorted(names):
            path = Path(parent, name)
            if not name.startswith((".", "~$")) and name.lower() not in _SKIPPED_NAMES and path.is_file():
                yield path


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
        log.info(f"Reading {path} as {encoding}. If that is wrong, name the encoding with --encoding.")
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
        for line in lines:
            yield "".join([*unfinished, line, "\n"])
            unfinished.clear()
        unfinished.append(rest)
    if any(unfinished):
        yield "".join(unfinished)
