"""The command that speaks."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import lmkiln
from lmkiln.cli.common import Hardware, Name, Precision, Text, text_or_stdin


def speak(
    text: Text,
    /,
    *,
    out: Path,
    model: Name | None = None,
    voice: Name | None = None,
    seed: int | None = None,
    temperature: float = 0.7,
    fine_temperature: float = 0.5,
    codec: Name | None = None,
    precision: Annotated[Precision, Parameter(help="f32 is exact; int8 is about three times as fast.")] = "f32",
    hardware: Hardware = Hardware(),
) -> None:
    """Say a text with Bark, into a WAV file. It needs the speech extra.

    ```
    lmkiln speak "Hello" --voice v2/en_speaker_6 --out hello.wav
    ```

    Parameters
    ----------
    text
        The text, of any length, or - to read it from stdin.
    out
        A new .wav file.
    model
        A hub id, a transformers folder, or a folder of Suno's .pt files. suno/bark-small by default.
    voice
        A name such as v2/en_speaker_6, or an .npz file.
    seed
        Makes the result repeatable.
    temperature
        Of the semantic and coarse stages.
    fine_temperature
        Of the fine stage.
    codec
        An EnCodec folder or hub id, for Suno's files, which have none.
    """
    from lmkiln.system.storage import unused_path

    unused_path(out)
    speaker = lmkiln.load_speaker(model, codec=codec, precision=precision or "f32", **hardware.given())
    speech = speaker.speak(
        text_or_stdin(text), voice, seed=seed, temperature=temperature, fine_temperature=fine_temperature
    )
    speech.save(out)
    print(f"Saved {len(speech.samples) / speech.sample_rate:.1f} s of speech in {out}", file=sys.stderr)
