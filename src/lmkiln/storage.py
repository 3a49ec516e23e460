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

CACHE_BYTES_PER_KIND = 16 << 30
_ABANDONED_SECONDS = 24 * 3600
_CHECKSUM_BYTES = 16


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path to write to; it takes the place of `path` only if the block finishes.

    `durable` also waits for the disk, so that a power cut cannot leave an empty file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def digest(*parts: object) -> str:
    """A short name for these values, the same in every process."""
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def source_code(*places: str) -> list[bytes]:
    """Of these files and folders of the package. In a cached file's name, it makes the file stale when they change."""
    paths = (Path(__file__).parent / place for place in places)
    return [file.read_bytes() for path in paths for file in (sorted(path.glob("*.py")) if path.is_dir() else [path])]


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


def cache_folder(kind: str) -> Path:
    """A writable folder for one kind of cached file; a temporary one if the usual one is read-only."""
    folder = Path(os.environ.get("LMKILN_CACHE") or platformdirs.user_cache_dir("lmkiln")) / kind
    try:
        # Private, because it holds users' text and machine code that we run.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return _temporary_folder(kind)
    return folder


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
        os.utime(path)
    except OSError:
        return False
    return intact


def cached_size(path: Path) -> int:
    """The length of a cached file's content."""
    return path.stat().st_size - _CHECKSUM_BYTES


def read_cached(path: Path) -> bytes:
    return path.read_bytes()[:-_CHECKSUM_BYTES]


def _evict(folder: Path) -> None:
    """Delete the least recently used files past the limit, and what killed processes left."""
    # Another process may be deleting too, and Windows refuses while a file is mapped.
    with suppress(OSError):
        entries = [(path.stat(), path) for path in folder.iterdir()]
        kept = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            kept += status.st_size
            if path.suffix == ".partial":
                expired = time.time() - status.st_mtime > _ABANDONED_SECONDS
            else:
                expired = kept > CACHE_BYTES_PER_KIND
            if expired:
                path.unlink()
