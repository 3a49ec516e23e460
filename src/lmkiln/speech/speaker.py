"""Bark, ready to speak."""

import secrets
import threading
import wave
from dataclasses import dataclass
from os import PathLike

import numpy as np

from lmkiln.core.sampling import Sampling
from lmkiln.engine.runtime import Runtime
from lmkiln.engine.sampler import Sampler, Workspace
from lmkiln.errors import UserError
from lmkiln.speech import sentences, stages
from lmkiln.speech.files import BarkFiles
from lmkiln.speech.stages import Voice
from lmkiln.speech.voices import open_voice
from lmkiln.system import storage
from lmkiln.system.progress import Update, progress_bar

MOST_CHARACTERS = 100_000
_PAUSE_SECONDS = 0.2  # between two sentences
_STAGE_SHARES = {"semantic": (0.0, 0.15), "coarse": (0.15, 0.85), "fine": (0.85, 1.0)}  # of the time


@dataclass(frozen=True)
class Speech:
    samples: np.ndarray  # float32, from -1 to 1
    sample_rate: int
    codes: list[Voice]  # for each piece of the text

    def save(self, path: str | PathLike[str]) -> None:
        """Write a new 16-bit WAV file."""
        with storage.replacing(storage.unused_path(path)) as partial, wave.open(str(partial), "wb") as file:
            file.setparams((1, 2, self.sample_rate, len(self.samples), "NONE", ""))
            file.writeframes(np.rint(self.samples.clip(-1, 1) * 32767).astype("<i2").tobytes())


class Speaker:
    """Made by `lmkiln.load_speaker`."""

    def __init__(self, files: BarkFiles, precision: str, device: str, threads: int | None) -> None:
        self._files, self._codec = files, files.codec()
        runtime = Runtime.choose(files.stages["coarse"].spec, precision, device, threads, heavy=True)
        self.executors = {name: runtime.executor(stage) for name, stage in files.stages.items()}
        self._workspace, self._lock = Workspace(stages.SEMANTIC_SIZE + 1), threading.Lock()

    def speak(
        self,
        text: str,
        voice: str | PathLike[str] | None = None,
        *,
        seed: int | None = None,
        temperature: float = 0.7,
        fine_temperature: float = 0.5,
    ) -> Speech:
        """Say a text of any length in one voice: the one given, or else the one that its first piece comes out in."""
        if not text.strip() or len(text) > MOST_CHARACTERS:
            raise UserError(f"Give from 1 to {MOST_CHARACTERS:,} characters to say.")
        chosen = open_voice(str(voice), self._files.folder) if voice else stages.SILENT
        pieces, seed = sentences.split(text), secrets.randbits(63) if seed is None else seed
        draws = [
            Sampler(self._workspace, Sampling().replace(temperature=each, top_k=0), 2 * seed + number, ()).draw
            for number, each in enumerate((temperature, fine_temperature))
        ]
        made, sounds = [], []
        with self._lock, progress_bar("Speaking") as show:
            for number, piece in enumerate(pieces):

                def update(done: float, words: str, number: int = number) -> None:
                    show((number + done) / len(pieces), f"piece {number + 1} of {len(pieces)}, {words}")

                codes = self.codes(piece, chosen, draws[0], draws[1], temperature, update)
                if not codes.fine.size:
                    raise UserError(f"Bark made no sound for {piece[:60]!r}. Try another --seed.")
                made.append(codes)
                sounds += [
                    self._codec.decode(codes.fine),
                    np.zeros(int(_PAUSE_SECONDS * self._codec.sample_rate), np.float32),
                ]
                chosen = codes if chosen is stages.SILENT else chosen
        return Speech(np.concatenate(sounds[:-1]), self._codec.sample_rate, made)

    def codes(
        self,
        text: str,
        voice: Voice,
        draw: stages.Draw,
        fine_draw: stages.Draw,
        temperature: float,
        update: Update,
        steps: int = stages.SEMANTIC_STEPS,
    ) -> Voice:
        """One piece of text through the three stages."""

        def report(stage: str) -> stages.Report:
            start, end = _STAGE_SHARES[stage]
            return lambda done: update(start + done * (end - start), stage)

        tokens, run = self._files.tokenizer.encode(text), self.executors
        meaning = stages.semantic(run["semantic"], tokens, voice, draw, temperature, report("semantic"), steps)
        rough = stages.coarse(run["coarse"], meaning, voice, draw, report("coarse"))
        return Voice(
            meaning, rough, stages.fine(run["fine"], self._files.fine_heads, rough, voice, fine_draw, report("fine"))
        )
