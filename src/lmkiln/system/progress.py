"""Progress on stderr: a bar on a terminal, and elsewhere a line now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger(__name__)

Update = Callable[[float, str], None]  # the share that is done, and a few words on it

Remark = tuple[str, bool]  # the arguments of `remark`
_BAR_SECONDS = 0.25
_LINE_SECONDS = 5.0


class _StderrHandler(logging.Handler):
    """Looks sys.stderr up each time, since a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def notices(shown: bool = True, insist: bool = False) -> Iterator[None]:
    """Show progress on stderr, unless the program has set up logging for itself."""
    logger = logging.getLogger("lmkiln")
    if not shown or (logger.hasHandlers() and not insist):
        yield
        return
    handler, level = _StderrHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


_listening: ContextVar[tuple[list[Remark], bool] | None] = ContextVar("listening", default=None)


def remark(text: str, routine: bool = False) -> None:
    """Say how a user's file was read. Unless that is `routine`, a program that shows only warnings hears it too."""
    heard, quiet = _listening.get() or ([], False)
    heard.append((text, routine))
    if not quiet:
        log.log(logging.INFO if routine else logging.WARNING, text)


@contextmanager
def remarks(quiet: bool = False) -> Iterator[list[Remark]]:
    """Collect what is said in this block, so that it can be said again when a cache stands in for the reading."""
    token = _listening.set((heard := list[Remark](), quiet))
    try:
        yield heard
    finally:
        _listening.reset(token)


_showing = ContextVar("showing", default=False)


@contextmanager
def progress_bar(title: str) -> Iterator[Update]:
    """Silent unless lmkiln's log shows INFO. Work that is over at once, or is part of other work, shows nothing."""
    started = shown = time.monotonic()
    terminal = sys.stderr is not None and sys.stderr.isatty()
    bar, nested = None, _showing.get()
    _showing.set(True)

    def update(done: float, words: str) -> None:
        nonlocal shown, bar
        now = time.monotonic()
        pause = _BAR_SECONDS if terminal else max(_LINE_SECONDS, (now - started) / 10)
        if nested or now - shown < pause or not log.isEnabledFor(logging.INFO):
            return
        shown = now
        if not terminal:
            log.info(f"{title} {done:4.0%}  {words}")
            return
        if bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

            columns = (title, BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
            bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
            bar.start()
            bar.add_task(words, total=1)
        bar.update(bar.task_ids[0], completed=done, description=words, refresh=True)

    try:
        yield update
    finally:
        _showing.set(nested)
        if bar is not None:
            bar.stop()


@contextmanager
def counting_bytes(title: str, total: int) -> Iterator[Callable[[int], None]]:
    with progress_bar(title) as update:
        done = 0

        def add(count: int) -> None:
            nonlocal done
            done += count
            update(min(1.0, done / max(1, total)), f"{quantity(done)}B")

        yield add


def quantity(count: float) -> str:
    """1234567 as 1.23M."""
    for unit in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.3g}T"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
