"""Files that are never half written, and the cache of things that can be rebuilt."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import platformdirs
import xxhash

from lmkiln.errors import UserError

CACHE_BYTES_PER_KIND = 16 << 30
_ABANDONED_SECONDS = 24 * 3600  # no writer takes this long, so such a partial file is a killed one's
_IN_USE_SECONDS = 3600  # a file that was used this recently stays, even past the limit
_REPLACE_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2, 4)  # seconds; about 8 in all, for a virus scan to end
_CHECKSUM_BYTES = 16
_PACKAGE = Path(__file__).parents[1]


class WriteFailed(OSError):
    pass


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path to write to; it takes the place of `path` only if the block finishes.

    `durable` also waits for the disk, so that a power cut cannot leave an empty file.
    """
    partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        move(partial, path)
    except OSError as error:
        cause = error.__cause__ if isinstance(error, WriteFailed) else error  # a file of a folder that is new
        reason = getattr(cause, "strerror", None) or cause
        raise WriteFailed(
            f"Cannot write {path}: {reason}. Check that its disk has room and may be written to. "
            "Whatever was saved before is whole."
        ) from cause
    finally:
        with suppress(OSError):
            shutil.rmtree(partial) if partial.is_dir() else partial.unlink()


def move(source: Path, target: Path) -> None:
    """Windows refuses to replace a file that is open: in a reader or a virus scanner, or mapped by another run."""
    for pause in _REPLACE_PAUSES:
        try:
            source.replace(target)
            return
        except PermissionError:
            with suppress(OSError):
                if checksum(source) == checksum(target):
                    source.unlink()
                    return
            time.sleep(pause)
    source.replace(target)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))  # a file's name need not be valid Unicode


def unused_path(name: str | os.PathLike[str], unless_empty_folder: bool = False) -> Path:
    """Where a user wants a result, if nothing is there yet."""
    path = Path(name).expanduser()
    if path.exists() and not (unless_empty_folder and path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists, and nothing is overwritten. Name another --out, or delete it.")
    return path


@contextmanager
def new_folder(name: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a folder to fill, which appears under this name only once it is complete."""
    folder = unused_path(name, unless_empty_folder=True).resolve()
    with replacing(folder, durable=False) as partial:
        partial.mkdir()
        yield partial
        if folder.exists():
            folder.rmdir()


def digest(*parts: object) -> str:
    """A short name for these values, the same in every process."""
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def source_code(*places: str) -> list[bytes]:
    """Of these files and folders of the package. In a cached file's name, it makes the file stale when they change."""
    paths = (_PACKAGE / place for place in places)
    return [file.read_bytes() for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]


def checksum(path: Path, leave_out_last: int = 0) -> bytes:
    """Hash a file through a small buffer: mapping it would count all of it as our memory."""
    state = xxhash.xxh3_128()
    buffer = memoryview(bytearray(1 << 18))
    remaining = path.stat().st_size - leave_out_last
    with path.open("rb", buffering=0) as file:
        while remaining > 0 and (count := file.readinto(buffer[:remaining])):
            state.update(buffer[:count])
            remaining -= count
    return state.digest()


def cache_path(kind: str, name: str) -> Path:
    """Where a cached file is, or is to be written.

    A read-only cache, as in a container's image, serves the files that it has. Others go to a temporary folder.
    """
    folder = Path(os.environ.get("LMKILN_CACHE") or platformdirs.user_cache_dir("lmkiln")) / kind
    try:
        # Private, because it holds users' text and machine code that we run.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        if (_temporary_folder(kind) / name).exists() or not is_cached(folder / name):
            return _temporary_folder(kind) / name
    return folder / name


@cache
def _temporary_folder(kind: str) -> Path:
    import atexit

    folder = tempfile.mkdtemp(prefix=f"lmkiln-{kind}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@contextmanager
def caching(path: Path) -> Iterator[Path]:
    """Like `replacing`, for a cached file: a checksum is appended for `is_cached` to test."""
    _evict(path.parent)
    with replacing(path, durable=False) as partial:
        yield partial
        seal = checksum(partial)
        with partial.open("ab") as file:
            file.write(seal)


def is_cached(path: Path) -> bool:
    """Whether `caching` wrote this file and every byte of it is still as written."""
    try:
        with path.open("rb") as file:
            file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
            intact = file.read() == checksum(path, leave_out_last=_CHECKSUM_BYTES)
    except OSError:
        return False
    with suppress(OSError):  # the time only orders evictions, which a read-only cache has none of
        os.utime(path)
    return intact


def cached_size(path: Path) -> int:
    """The length of a cached file's content."""
    return path.stat().st_size - _CHECKSUM_BYTES


def write_cached(path: Path, content: bytes) -> None:
    with caching(path) as partial:
        partial.write_bytes(content)


def read_cached(path: Path) -> bytes:
    return path.read_bytes()[:-_CHECKSUM_BYTES]


def _evict(folder: Path) -> None:
    """Delete the least recently used files past the limit, and what killed processes left."""
    entries, kept = [], 0
    for path in folder.iterdir():
        with suppress(OSError):  # another process may be deleting too
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        kept, age = kept + status.st_size, time.time() - status.st_mtime
        if path.suffix == ".partial":
            expired = age > _ABANDONED_SECONDS
        else:
            expired = age > _IN_USE_SECONDS and kept > CACHE_BYTES_PER_KIND
        if expired:
            with suppress(OSError):  # Windows refuses while it is mapped
                path.unlink()
