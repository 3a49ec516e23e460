"""Following files that are edited while they are in use, without ever using half of an edit."""

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, TypeVar

from lmkiln.core.weights import file_identity
from lmkiln.errors import UserError
from lmkiln.readers.files import suffix
from lmkiln.readers.sources import Paths, as_list, find_files
from lmkiln.system.processes import ForkSafeLock

log = logging.getLogger(__name__)

Content = TypeVar("Content")

_LINE_FORMATS = {".csv", ".tsv", ".txt", ".jsonl"}  # any first part of these is a valid file
_FEW_FILES = 100  # are looked at for every question
_SETTLE_SECONDS = 0.2  # between the writes of one save, as a rule
_UNFINISHED_SECONDS = 10.0  # after that, a new last line with no line break is taken to be meant so


class _Unfinished(UserError):
    """The file may become acceptable just by staying as it is."""


class Watched(Generic[Content]):
    """What `build` makes of the latest version of the files that could be read whole."""

    def __init__(self, data: Paths, build: Callable[[list[Path]], Content]) -> None:
        self._data = [Path(name).expanduser().absolute() for name in as_list(data)]  # the program may change folder
        self._build, self._lock = build, ForkSafeLock()
        self.problem: str | None = None  # why the files as they are now are not in use
        self._next_look = 0.0
        self._tried, self._texts = self._version(), self._read_texts()
        self._content = build(self._data)

    def _version(self) -> dict[Path, str]:
        return {path: file_identity(path) for path in find_files(self._data)[0]}

    def _read_texts(self) -> dict[Path, bytes]:
        plain = (path for path in find_files(self._data)[0] if path.suffix.lower() == suffix(path))
        return {path: path.read_bytes() for path in plain if suffix(path) in _LINE_FORMATS}

    @property
    def last(self) -> Content:
        """Without a look at the files, or a wait for another thread's."""
        return self._content

    def current(self) -> Content:
        with self._lock:
            if (began := time.monotonic()) < self._next_look:
                return self._content
            try:
                self._follow(began)
            except (UserError, OSError) as error:
                if isinstance(error, _Unfinished):
                    self._tried = {}
                if str(error) != self.problem:
                    log.warning(f"{error} The last good version stays in use.")
                self.problem = str(error)
            return self._content

    def _follow(self, began: float) -> None:
        tried, self._tried = self._tried, {}  # files that have gone may come back unchanged
        if (version := self._version()) == tried:
            self._tried = tried
            if len(version) > _FEW_FILES:  # then looking takes a tenth of the time at most
                self._next_look = began + 10 * (time.monotonic() - began)
            return
        time.sleep(max(0.0, _SETTLE_SECONDS - min(map(_age, version))))
        self._tried, texts = self._version(), self._read_texts()
        self._check_whole(texts)
        content = self._build(self._data)
        if self._version() != self._tried:
            raise _Unfinished("The sheet changed while it was being read.")
        if self.problem:
            log.info("The sheet can be read again, and is in use.")
        self._content, self._texts, self.problem = content, texts, None

    def _check_whole(self, texts: Mapping[Path, bytes]) -> None:
        """A save that has stopped part-way leaves rows that look right, such as a price of 3 for 35."""
        for path, text in texts.items():
            before = self._texts.get(path, b"\n")
            if text == before or _ends_line(text) or (path not in self._texts and suffix(path) == ".txt"):
                continue
            rest = before[len(text) :] if before.startswith(text) else b""
            if _ends_line(before) or rest[:1] not in (b"", b"\r", b"\n"):
                message = f"{path} ends in the middle of a line. If it is complete, end it with a line break."
                if len(text) < len(before):
                    raise UserError(message)
                if _age(path) < _UNFINISHED_SECONDS:
                    raise _Unfinished(message)


def _ends_line(text: bytes) -> bool:
    return text[-4:].rstrip(b"\0").endswith((b"\n", b"\r"))  # UTF-16 has a zero after each


def _age(path: Path) -> float:
    return abs(time.time() - path.stat().st_mtime)
