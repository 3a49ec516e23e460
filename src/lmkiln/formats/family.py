"""What every model family has to say, and what most of them say alike. Each family is a file in `families`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.errors import UserError
from lmkiln.formats.layout import Layout
from lmkiln.formats.settings import Settings
from lmkiln.system import storage

# Our setting -> its key in config.json, and its value in transformers when a file leaves it out.
Keys = Mapping[str, tuple[str, Any]]
# Our setting -> the values of it that a family can express.
Needs = dict[str, tuple[Any, ...]]

COMMON_KEYS: Keys = {
    "vocab_size": ("vocab_size", None),
    "context": ("max_position_embeddings", None),
    "layers": ("num_hidden_layers", None),
    "width": ("hidden_size", None),
    "heads": ("num_attention_heads", None),
    "mlp_width": ("intermediate_size", None),
}
# transformers' name for an activation -> ours.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu2": "relu2",
}
CLASSIC = {"norm": "layer", "positions": "learned", "bias": True}  # the block of GPT-2 and BERT
# Our module -> llama.cpp's, for those that all of its architectures name alike.
GGUF_MODULES = {
    "embed": "token_embd",
    "positions": "position_embd",
    "attention_norm": "attn_norm",
    "attention.q_norm": "attn_q_norm",
    "attention.k_norm": "attn_k_norm",
    "attention.out": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.down": "ffn_down",
    "norm": "output_norm",
    "head": "output",
}


class Family:
    """One `model_type` of transformers. Only `read_config` is required: the rest is for exports and GGUF."""

    name: str  # the model_type, and the architecture in GGUF
    tokenizer_class: str  # that transformers takes if the files name none, without "Tokenizer"
    has_head = True
    layout: Layout  # the tensors' names in transformers
    prefix: str  # of those names, which a model that was saved without its head lacks
    gguf_layout: Layout | None = None
    gguf_eps_key = "attention.layer_norm_rms_epsilon"

    def read_config(self, config: Settings) -> Spec:
        """Read every key that the family implements. The caller refuses any other."""
        raise NotImplementedError

    def read_weights(self, spec: Spec, theirs: Weights, source: str) -> tuple[Spec, Weights]:
        """The weights under our names, and the spec as they correct it."""
        theirs = theirs.renamed(lambda name: name if name.startswith((self.prefix, "lm_head.")) else self.prefix + name)
        head, embed = "lm_head.weight", f"{self.layout.modules['embed']}.weight"
        if spec.tied and head in theirs and embed in theirs and not _equal(theirs, head, embed):
            spec = spec.replace(tied=False)  # as in transformers, a stored head that differs wins over the setting
        return spec, self.layout.to_ours(spec, theirs, source)

    def is_nearest(self, spec: Spec) -> bool:
        """Whether an export of this spec is to be of this family. At most one family may say so."""
        return False

    def needs(self, spec: Spec) -> Needs:
        """What a spec must have to be exported, once its missing biases are written as zeros."""
        raise NotImplementedError

    def write_config(self, spec: Spec) -> dict[str, Any]:
        raise NotImplementedError

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        """`sizes` has the settings that all architectures store alike."""
        raise NotImplementedError

    def as_gguf(self, spec: Spec) -> Spec:
        """The spec whose tensors a GGUF file must hold. It refuses what llama.cpp would run differently."""
        raise NotImplementedError

    def reorder_gguf(self, spec: Spec, name: str, tensor: np.ndarray, writing: bool) -> np.ndarray:
        """A tensor of this GGUF name, in llama.cpp's order of rows if `writing`, and otherwise in ours."""
        return tensor


def read_keys(config: Settings, keys: Keys) -> dict[str, Any]:
    values = {ours: config.get(theirs, default) for ours, (theirs, default) in keys.items()}
    return {name: value for name, value in values.items() if value is not None}


def write_keys(spec: Spec, keys: Keys) -> dict[str, Any]:
    return {theirs: getattr(spec, ours) for ours, (theirs, _) in keys.items()}


def refuse_inexpressible(spec: Spec, needs: Needs, target: str) -> None:
    for name, allowed in needs.items():
        if (value := getattr(spec, name)) not in allowed:
            shown = "set" if isinstance(value, tuple) else value
            raise UserError(f"This model cannot be exported: its {name} is {shown}, which {target} cannot express.")


def _equal(weights: Weights, first: str, second: str) -> bool:
    """The answer is cached, since reading both can take longer than all the rest of loading."""
    path = storage.cache_path("weights", f"{storage.digest(weights.identity, first, second)}.equal")
    if not storage.is_cached(path):
        storage.write_cached(path, bytes([np.array_equal(weights.read(first), weights.read(second))]))
    return bool(storage.read_cached(path)[0])
