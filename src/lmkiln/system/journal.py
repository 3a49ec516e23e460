"""The results of a long job so far, kept beside its output so that it can go on after an interruption."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from lmkiln.errors import UserError


class Journal:
    """A first line names the job. Each other is a list of results, so that a kill loses all of those or none."""

    def __init__(self, file: IO[bytes], job: str) -> None:
        self._file, self._head, self.entries = file, f"lmkiln {job}\n".encode(), list[Any]()
        file.seek(0)
        if file.readline() not in (b"", self._head):
            raise UserError(
                f"{file.name} holds results for other data, other options or another model. To go on with those, give "
                "the same ones again. To start afresh, delete it."
            )
        whole = file.tell()
        with suppress(ValueError, TypeError):
            while (line := file.readline()).endswith(b"\n"):
                self.entries += json.loads(line)
                whole += len(line)
        file.truncate(whole if self.entries else 0)

    def extend(self, entries: Iterable[Any]) -> None:
        new = list(entries)
        self._file.write((b"" if self.entries else self._head) + json.dumps(new).encode() + b"\n")
        self._file.flush()
        self.entries += new


@contextmanager
def open_journal(out: Path, job: str) -> Iterator[Journal]:
    """The file goes once the block has finished. `job` names everything that the results depend on."""
    path, lock = out.with_name(f"{out.name}.progress"), out.with_name(f".{out.name}.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock, timeout=0).acquire()
    except Timeout:
        raise UserError(f"Another run is writing {out}. Wait for it, or name another --out.") from None
    try:
        with held:
            with path.open("a+b") as file:
                yield Journal(file, job)
            path.unlink()
    finally:
        with suppress(OSError):
            lock.unlink()
        with suppress(OSError):
            if not path.stat().st_size:
                path.unlink()
