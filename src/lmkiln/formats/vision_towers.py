"""The text model within a checkpoint that also reads pictures."""

import logging
import re
from typing import Any

from lmkiln.core.weights import Weights
from lmkiln.formats.families import families, label_names
from lmkiln.formats.settings import Settings

log = logging.getLogger(__name__)

_TOWER = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector)\.")
_TEXT = re.compile(r"^(model\.language_model|language_model\.model|language_model(?!\.lm_head))\.")
_SHARED = r"tie_word_embeddings|[be]os_token_id|quantization_config|auto_map"  # the outer settings that reach the text
_FOR_PICTURES = r"""
    .*(image|video|vision|projector|tile|thumbnail|pixel|patch|downsample).* mm_.* [be]oi_token_(id|index)
    model_type architectures (torch_)?dtype initializer_range pad_token_id hidden_size use_cache
"""


def _text_type(config: dict[str, Any]) -> str | None:
    return next((name for name, family in families().items() if config.get("model_type") in family.wrappers), None)


def is_wrapped(config: dict[str, Any]) -> bool:
    return _text_type(config) is not None


def text_part(config: dict[str, Any], weights: Weights, name: str) -> tuple[dict[str, Any], Weights]:
    outer = Settings(config, f"{name}/config.json")
    if label_names(outer):
        outer.choice("architectures", ())
    inner = {"model_type": _text_type(config)} | outer["text_config"]
    inner |= {key: value for key, value in outer.matching(_SHARED).items() if value is not None}
    outer.finish(_FOR_PICTURES)
    log.warning(f"{name} also holds a vision tower. Only its text part is loaded.")
    text = Weights(
        {key: shape for key, shape in weights.shapes.items() if not _TOWER.match(key)}, weights.read, weights.identity
    )
    return inner, text.renamed(lambda key: _TEXT.sub("model.", key).removeprefix("language_model."))
