"""A voice is what Bark made, at each stage, of a few seconds of earlier speech."""

import re
from pathlib import Path

import numpy as np

from lmkiln.errors import UserError, reading
from lmkiln.formats import hub
from lmkiln.speech.stages import CODEBOOK_SIZE, CODEBOOKS, SEMANTIC_SIZE, Voice

DEFAULT_MODEL = "suno/bark-small"
_PARTS = ("semantic_prompt", "coarse_prompt", "fine_prompt")


def open_voice(name: str, model_folder: Path) -> Voice:
    """An .npz file, or a name such as v2/en_speaker_6 from the model's folder or from the hub."""
    with reading(name, "a Bark voice"):
        if name.lower().endswith(".npz"):
            with np.load(Path(name).expanduser()) as file:
                arrays = [np.asarray(file[part]) for part in _PARTS]
        elif re.fullmatch(r"(\w+/)?\w+", name):
            files = [f"speaker_embeddings/{name}_{part}.npy" for part in _PARTS]
            local = (model_folder / files[0]).exists()
            arrays = [np.load(model_folder / file if local else hub.fetch_file(DEFAULT_MODEL, file)) for file in files]
        else:
            raise UserError(f"A voice is an .npz file or a name such as v2/en_speaker_6, not {name!r}.")
    for part, array, rows, limit in zip(
        _PARTS, arrays, ((), (2,), (CODEBOOKS,)), (SEMANTIC_SIZE, CODEBOOK_SIZE, CODEBOOK_SIZE), strict=True
    ):
        fits = array.dtype.kind in "iu" and array.ndim == len(rows) + 1 and array.shape[:-1] == rows and array.size
        if not (fits and array.min() >= 0 and array.max() < limit):
            raise UserError(f"The {part} of {name} must hold whole numbers below {limit}, in the shape {(*rows, 'n')}.")
    return Voice(*(array.astype(np.int64) for array in arrays))
