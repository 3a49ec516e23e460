"""Finding a user's files in what they named: files, folders and globs."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lmkiln.errors import UserError
from lmkiln.readers.files import suffix
from lmkiln.system import storage
from lmkiln.system.progress import counted, remark

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_NOT_DATA = {"__pycache__", "node_modules", "__macosx", "thumbs.db", "desktop.ini"}
_FOLDER_MARKS = {"lmkiln.json", "tokenizer.json", "pyvenv.cfg"}  # of a model, a study or an environment
_PICTURES = {".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".ico", ".bmp", ".tif", ".tiff", ".heic"}
_LAID_OUT = {".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".ppt", ".pptx", ".pages", ".numbers"}
_NOT_TEXT = _PICTURES | _LAID_OUT


@dataclass(frozen=True)
class Source:
    """Files, and how to read them."""

    files: tuple[tuple[Path, bool], ...]  # each with whether the user named it, and not its folder or a pattern
    column: str | None = None
    encoding: str | None = None

    @classmethod
    def find(cls, data: Paths, column: str | None = None, encoding: str | None = None) -> "Source":
        files, passed_over = find_files(data)
        if passed_over:
            remark(f"Left out {counted(len(passed_over), 'item')} as hidden or not data: {some(passed_over)}")
        return cls(tuple(files.items()), column, encoding)

    @property
    def paths(self) -> list[Path]:
        return [path for path, _ in self.files]

    def fingerprint(self) -> str:
        """Of the content, wherever it lies. Saved runs hold it, so its recipe is part of their format."""
        return storage.digest(
            [(suffix(path), storage.checksum(path)) for path in self.paths], self.column, self.encoding
        )


def some(paths: Sequence[Path]) -> str:
    return ", ".join(path.name for path in paths[:3]) + (", ..." if len(paths) > 3 else "")


def as_list(data: Paths) -> list[str | os.PathLike[str]]:
    return [data] if isinstance(data, str | os.PathLike) else list(data)


def find_files(data: Paths) -> tuple[dict[Path, bool], list[Path]]:
    """Each file once, in a fixed order, with whether it was named; and what was passed over."""
    found: dict[Path, tuple[Path, bool]] = {}
    passed_over: list[Path] = []
    for name in as_list(data):
        path = Path(name).expanduser()
        like_it = map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207
        matches = [path] if path.exists() else sorted(like_it, key=lambda match: match.parts)
        if not matches:
            raise UserError(f"There is no file or folder {name}.")
        files = []
        for file in (file for match in matches for file in (_walk(match, passed_over) if match.is_dir() else [match])):
            if not file.is_file():
                raise UserError(f"{file} is a pipe or a device. Save its text to a file first.")
            if suffix(file) not in _NOT_TEXT:
                files.append(file)
            elif file != path:
                passed_over.append(file)
            else:
                advice = " Save it as .txt or .csv first." if suffix(file) in _LAID_OUT else ""
                raise UserError(f"{file} is not text.{advice}")
        if not files:
            raise UserError(f"There are no files of plain text or tables in {name}.")
        for file in files:
            found.setdefault(file.resolve(), (file, file == path))
    if not found:
        raise UserError("Name at least one file or folder of data.")
    return dict(found.values()), passed_over


def _walk(folder: Path, passed_over: list[Path]) -> Iterator[Path]:
    """Links to other folders are not followed: they may lead to what was never meant to be learnt."""
    entries = sorted(os.scandir(folder), key=lambda entry: (entry.is_dir(), entry.name))
    for entry in entries:
        path = folder / entry.name
        if entry.name.startswith((".", "~$")) or entry.name.lower() in _NOT_DATA:
            passed_over.append(path)
        elif entry.is_file():
            yield path
        elif entry.is_dir(follow_symlinks=False) and not any((path / mark).exists() for mark in _FOLDER_MARKS):
            yield from _walk(path, passed_over)
        else:
            passed_over.append(path)
