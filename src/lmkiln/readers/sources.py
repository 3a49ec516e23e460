"""Finding a user's files in what they named: files, folders and globs."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from lmkiln.errors import UserError
from lmkiln.readers.files import suffix
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.tally import some
from lmkiln.system import storage
from lmkiln.system.progress import counted, remark

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_NOT_DATA = {"__pycache__", "node_modules", "__macosx", "thumbs.db", "desktop.ini"}
_FOLDER_MARKS = {"lmkiln.json", "lmkiln-sizes.json", "tokenizer.json", "pyvenv.cfg"}  # of a model, study or environment
_PICTURES = {".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".ico", ".bmp", ".tif", ".tiff", ".heic"}
_LAID_OUT = {".doc", ".odt", ".rtf", ".ppt", ".pptx", ".pages", ".numbers"}
_NOT_TEXT = _PICTURES | _LAID_OUT


@dataclass(frozen=True)
class Source:
    """Files, and how to read them."""

    files: tuple[tuple[Path, bool], ...]  # each with whether the user named it, and not its folder or a pattern
    options: ReadOptions

    @classmethod
    def find(cls, data: Paths, options: ReadOptions | None = None) -> "Source":
        files, passed_over = find_files(data)
        if passed_over:
            remark(f"Left out {counted(len(passed_over), 'item')} as hidden or not data: {some(passed_over)}")
        return cls(tuple(files.items()), options or ReadOptions())

    @property
    def paths(self) -> list[Path]:
        return [path for path, _ in self.files]

    @cached_property
    def _common_depth(self) -> int:
        folders = zip(*(path.absolute().parent.parts for path in self.paths), strict=False)
        return len(list(takewhile(lambda names: len(set(names)) == 1, folders)))

    def short_name(self, path: Path) -> str:
        """From the folder that all the files share. The rest of a path is nobody else's business."""
        return "/".join(path.absolute().parts[self._common_depth :])

    def fingerprint(self) -> str:
        """Of the content, wherever it lies. Saved runs hold it, so its recipe is part of their format."""
        contents = [(suffix(path), storage.checksum(path)) for path in self.paths]
        options = self.options
        others = (options.ignore_column, options.label_values, options.min_score, options.header)
        return storage.digest(contents, options.column, options.encoding, *(others if others != (None,) * 4 else ()))


def as_list(data: Paths) -> list[str | os.PathLike[str]]:
    return [data] if isinstance(data, str | os.PathLike) else list(data)


def find_files(data: Paths) -> tuple[dict[Path, bool], list[Path]]:
    """Each file once, in a fixed order, with whether it was named; and what was passed over."""
    found: dict[Path, tuple[Path, bool]] = {}
    passed_over: list[Path] = []
    for name in as_list(data):
        path = Path(name).expanduser()
        matches = [path] if path.exists() else _glob(path, passed_over)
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
                advice = " Save it as .docx, .pdf, .txt or .csv first." if suffix(file) in _LAID_OUT else ""
                raise UserError(f"{file} is not text.{advice}")
        if not files:
            raise UserError(f"There are no texts, documents or tables in {name}.")
        for file in files:
            found.setdefault(file.resolve(), (file, file == path))
    if not found:
        raise UserError("Name at least one file or folder of data.")
    return dict(found.values()), list(dict.fromkeys(passed_over))


def _glob(pattern: Path, passed_over: list[Path]) -> list[Path]:
    """The matches, less those that the pattern's folder would not give. A part that is spelt out is always taken."""
    spelt_out = {part for part in pattern.parts if not glob.has_magic(part)}
    fixed = len(list(takewhile(spelt_out.__contains__, pattern.parts)))
    matches = [Path(*pattern.parts[:fixed])]

    def entries(folder: Path, part: str) -> list[Path]:
        like_it = [folder / name for name in sorted(glob.glob(part, root_dir=folder))]  # noqa: PTH207
        skipped = {path for path in like_it if not part.startswith(".") and _is_passed_over(path)}
        passed_over.extend(sorted(skipped))
        return [path for path in like_it if path not in skipped]

    def with_subfolders(folder: Path) -> list[Path]:
        return [folder, *(each for inner in entries(folder, "*/") for each in with_subfolders(inner))]

    # A last ** adds nothing, since a folder that matches is read whole.
    for part in pattern.parts[fixed : -1 if pattern.name == "**" else None]:
        folders = filter(Path.is_dir, matches)
        if part == "**":
            matches = [each for folder in folders for each in with_subfolders(folder)]
        elif part in spelt_out:
            matches = [folder / part for folder in folders if (folder / part).exists()]
        else:
            matches = [each for folder in folders for each in entries(folder, part)]
    return sorted(filter(Path.exists, matches), key=lambda match: match.parts)


def _is_passed_over(path: Path) -> bool:
    """Links to other folders are not followed: they may lead to what was never meant to be learnt."""
    if path.name.startswith((".", "~$")) or path.name.lower() in _NOT_DATA:
        return True
    if path.is_file():
        return False
    return not path.is_dir() or path.is_symlink() or any((path / mark).exists() for mark in _FOLDER_MARKS)


def _walk(folder: Path, passed_over: list[Path]) -> Iterator[Path]:
    for entry in sorted(os.scandir(folder), key=lambda entry: (entry.is_dir(), entry.name)):
        path = folder / entry.name
        if _is_passed_over(path):
            passed_over.append(path)
        elif entry.is_file():
            yield path
        else:
            yield from _walk(path, passed_over)
