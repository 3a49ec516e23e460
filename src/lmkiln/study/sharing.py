"""Sharing a study's runs between processes, on any hosts that see its folder.

They agree through the folder alone, so that any of them can be lost, the first too. A process claims some runs by
making a directory, trains in it, and moves each finished run to its place. It keeps changing a file in the directory.
When that stops, another takes the runs over in a directory of its own: one that was only stalled then harms nothing.
"""

import shutil
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from lmkiln.study.runner import read_score
from lmkiln.system import storage
from lmkiln.training.state import RESUME

LOST_SECONDS = 20.0  # without a heartbeat, by the clock of the process that watches
_BEAT_SECONDS = 2.0
_CLAIMS, _HEARTBEAT = ".claims", "heartbeat"


class Alone:
    """One process, which trains each run in its place."""

    def __init__(self) -> None:
        self._claimed: set[Path] = set()

    def claim(self, places: Sequence[Path]) -> list[Path] | None:
        """Where to train the runs that belong in these folders; None if they are taken."""
        if places[0] in self._claimed:
            return None
        self._claimed.add(places[0])
        return list(places)

    def publish(self, attempt: Path, place: Path) -> None:
        """Put a finished run where it belongs."""

    def close(self, finished: bool) -> None:
        """Let go of what is claimed."""


def gather_attempts(study: Path) -> None:
    """Put what was left unfinished back in its place, to be resumed. No other process may be at work."""
    saved = sorted((study / _CLAIMS).glob(f"*/*/**/{RESUME}"), key=lambda path: -path.stat().st_mtime)
    for attempt in (path.parent for path in saved):
        place = study.joinpath(*attempt.relative_to(study / _CLAIMS).parts[2:])
        if not place.exists():
            place.parent.mkdir(parents=True, exist_ok=True)
            attempt.rename(place)
    shutil.rmtree(study / _CLAIMS, ignore_errors=True)


def new_launch(study: Path) -> Path:
    """A directory for the claims of processes that start together."""
    (launch := study / _CLAIMS / uuid.uuid4().hex).mkdir(parents=True)
    return launch.relative_to(study)


class Shared(Alone):
    def __init__(self, study: Path, launch: Path) -> None:
        self._study, self._launch = study, study / launch
        self._held: list[Path] = []
        self._heard: dict[Path, tuple[bytes, float]] = {}  # by claim, its last heartbeat and when that was first seen
        self._closed = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        for number in count():
            if self._closed.wait(_BEAT_SECONDS):
                return
            for claim in self._held[:]:
                with suppress(OSError):  # the study may just have ended
                    (claim / _HEARTBEAT).write_text(str(number))

    def _is_lost(self, claim: Path) -> bool:
        beat = b""
        with suppress(OSError):
            beat = (claim / _HEARTBEAT).read_bytes()
        if claim not in self._heard or self._heard[claim][0] != beat:
            self._heard[claim] = (beat, time.monotonic())
        return claim not in self._held and time.monotonic() - self._heard[claim][1] > LOST_SECONDS

    def claim(self, places: Sequence[Path]) -> list[Path] | None:
        names = [place.relative_to(self._study) for place in places]
        claims = (self._launch / f"{storage.digest(names[0].as_posix())}.{number}" for number in count())
        earlier: list[Path] = []
        while (claim := next(claims)).exists():
            earlier.append(claim)
        if earlier and not self._is_lost(earlier[-1]):
            return None
        try:
            claim.mkdir()
        except (FileExistsError, FileNotFoundError):  # another was quicker, or has ended the study
            return None
        self._held.append(claim)
        for name, place in zip(names, places, strict=True):
            (claim / name).parent.mkdir(parents=True, exist_ok=True)
            if place.exists() and read_score(place) is None:
                place.rename(claim / name)
            for saved in [each / name / RESUME for each in earlier if (each / name / RESUME).exists()][-1:]:
                with suppress(OSError):  # it is being finished after all
                    shutil.copytree(saved.parent, claim / name, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        return [claim / name for name in names]

    def publish(self, attempt: Path, place: Path) -> None:
        """Of two that finish a run, the first counts."""
        place.parent.mkdir(parents=True, exist_ok=True)
        try:
            attempt.rename(place)
        except OSError:
            if read_score(place) is None:
                raise

    def close(self, finished: bool) -> None:
        self._closed.set()
        if finished:
            shutil.rmtree(self._study / _CLAIMS, ignore_errors=True)
