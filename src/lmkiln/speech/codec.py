"""EnCodec, from transformers: eight codebooks in, a waveform out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lmkiln.core.checkpoint import read_json
from lmkiln.core.weights import Weights
from lmkiln.errors import UserError, reading
from lmkiln.formats import hub
from lmkiln.formats.huggingface import read_weights


class Codec:
    def __init__(self, model: Any) -> None:
        self._model, self.sample_rate = model, int(model.config.sampling_rate)

    @torch.no_grad()
    def decode(self, codes: np.ndarray) -> np.ndarray:
        """(codebooks, frames) to samples."""
        return np.asarray(self._model.decoder(self._model.quantizer.decode(torch.tensor(codes)[:, None]))[0, 0])


def stored_codec(config: Mapping[str, Any], weights: Weights) -> Codec:
    try:
        from transformers import EncodecConfig, EncodecModel
    except ImportError:
        raise UserError('Speech needs transformers. In lmkiln\'s folder, run: pip install ".[speech]"') from None
    with reading("The codec", "EnCodec"):
        model: Any = EncodecModel(EncodecConfig.from_dict(dict(config)))
        model.load_state_dict({name: torch.tensor(weights[name]) for name in weights})
    return Codec(model.eval())


def open_codec(name: str) -> Codec:
    folder = hub.fetch(name) if hub.full_id(name) and not Path(name).exists() else Path(name)
    return stored_codec(read_json(folder / "config.json"), read_weights(folder))
