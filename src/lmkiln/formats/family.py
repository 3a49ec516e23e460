"""What every model family has to say, and what most of them say alike. Each family is a file in `families`."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from lmkiln.core.dense import Dense
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.formats.layout import Layout
from lmkiln.formats.settings import Settings
from lmkiln.system import storage

# Our setting -> its key in config.json, and its value in transformers when a file leaves it out.
Keys = Mapping[str, tuple[str, Any]]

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
GATED_ACTIVATIONS = {"gelu": "geglu"} | dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "geglu_tanh")
GATED_ACTIVATIONS |= dict.fromkeys(("silu", "swish"), "swiglu")
_HEADS = ("lm_head.", "score.", "classifier.", "pre_classifier.", "head.")  # their tensors stand outside the prefix
CLASSIC = {"norm": "layer", "positions": "learned", "bias": True}  # the block of GPT-2 and BERT
# Our module -> llama.cpp's, for those that all of its architectures name alike.
GGUF_MODULES = {
    "embed": "token_embd",
    "positions": "position_embd",
    "attention_norm": "attn_norm",
    "attention.q_norm": "attn_q_norm",
    "attention.k_norm": "attn_k_norm",
    "attention.out": "attn_output",
    "attention_output_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "mlp_output_norm": "post_ffw_norm",
    "mlp.down": "ffn_down",
    "norm": "output_norm",
    "head": "output",
    "dense.0": "dense_2",
    "dense.1": "dense_3",
    "scorer.0": "cls",
    "scorer.0.norm": "cls.norm",
    "scorer.1": "cls.output",
}


# transformers' name for a kind of layer -> ours.
LAYER_TYPES = {
    "full_attention": "attention",
    "sliding_attention": "window",
    "conv": "conv",
    "linear_attention": "deltanet",
}


class Family:
    """One `model_type` of transformers. Only `read_config` and `layout` are required."""

    name: str  # the model_type
    class_name = ""  # what its classes in transformers start with. Without one, nothing is exported to it
    tokenizer_class: str  # that transformers takes if the files name none, without "Tokenizer"
    has_head = True
    prefix: str  # of the tensors' names, which a model that was saved without its head lacks
    wrappers: tuple[str, ...] = ()  # model_types that hold one beside a vision tower
    implements: tuple[str, ...] = ()  # keys of config.json that the other families refuse
    gguf_names: tuple[str, ...] = ()  # the architectures in GGUF that it reads
    gguf_eps_key = "attention.layer_norm_rms_epsilon"

    def read_config(self, config: Settings) -> Spec:
        """Read every key that the family implements. The caller refuses any other."""
        raise NotImplementedError

    def layout(self, spec: Spec) -> Layout:
        """The tensors' names in transformers."""
        raise NotImplementedError

    def with_scorer(self, spec: Spec, config: Settings, labels: int) -> Spec:
        """As its class ForSequenceClassification has it."""
        return spec.replace(scorer=[Dense(width=labels, bias=False)], tied=True)

    def scorer_pooling(self, config: Settings) -> str:
        return "last"

    def own_name(self, name: str) -> str:
        """A stored tensor's name, as `layout` has it."""
        return name if name.startswith((self.prefix, *_HEADS)) else self.prefix + name

    def read_weights(self, spec: Spec, theirs: Weights, source: str) -> tuple[Spec, Weights]:
        """The weights under our names, and the spec as they correct it."""
        theirs = theirs.renamed(self.own_name)
        head, embed = "lm_head.weight", f"{self.layout(spec).modules['embed']}.weight"
        if self.has_head and spec.tied and head in theirs and embed in theirs and not _equal(theirs, head, embed):
            spec = spec.replace(tied=False)  # as in transformers, a stored head that differs wins over the setting
        return spec, self.layout(spec).to_ours(spec, theirs, source)

    def write_config(self, spec: Spec) -> dict[str, Any]:
        """As much of the spec as the family has keys for. The caller finds out what is missing."""
        raise NotImplementedError

    def gguf_name(self, spec: Spec) -> str | None:
        """The architecture that it is exported as."""
        return next(iter(self.gguf_names), None)

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        """What llama.cpp would run. `sizes` has the settings that all architectures store alike."""
        raise NotImplementedError

    def gguf_layout(self, spec: Spec, theirs: Container[str] = ()) -> Layout:
        """`theirs` has the names in a file that is being read."""
        raise NotImplementedError

    def write_gguf(self, spec: Spec) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The architecture's own keys, and any tensors that hold settings."""
        return {}, {}


def read_layer_types(config: Settings, allowed: Container[str], default: Sequence[str]) -> list[str]:
    """Our kind for each layer."""
    given = config.get("layer_types")
    if given is None:
        return list(default)
    if len(given) != len(default) or any(LAYER_TYPES.get(each) not in allowed for each in given):
        config.choice("layer_types", ())
    return [LAYER_TYPES[each] for each in given]


def write_layer_types(spec: Spec, allowed: Container[str]) -> dict[str, Any]:
    theirs = {ours: name for name, ours in LAYER_TYPES.items() if ours in allowed}
    return {"layer_types": [theirs.get(kind, "full_attention") for kind in spec.layer_kinds]}


def read_window_pattern(fields: Settings, layers: int, period: int, full_at: int) -> list[str]:
    """llama.cpp takes a flag for each layer, or a period, in which the layer `full_at` has no window."""
    given = fields.get("attention.sliding_window_pattern", period)
    if not isinstance(given, list):
        given = [not given or layer % given != full_at % given for layer in range(layers)]
    return ["window" if each and fields.get("attention.sliding_window") else "attention" for each in given]


def write_window_keys(spec: Spec, window: int) -> dict[str, Any]:
    return {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": [kind == "window" for kind in spec.layer_kinds],
        "rope.freq_base_swa": spec.window_rotary_base or spec.rotary_base,
    }


def activation_name(spec: Spec, names: Mapping[str, str]) -> str:
    """Theirs for the spec's, or else the first that they have."""
    return next((theirs for theirs, ours in names.items() if ours == spec.mlp), next(iter(names)))


def read_keys(config: Settings, keys: Keys) -> dict[str, Any]:
    values = {ours: config.get(theirs, default) for ours, (theirs, default) in keys.items()}
    return {name: value for name, value in values.items() if value is not None}


def write_keys(spec: Spec, keys: Keys) -> dict[str, Any]:
    return {theirs: getattr(spec, ours) for ours, (theirs, _) in keys.items()}


def _equal(weights: Weights, first: str, second: str) -> bool:
    """The answer is cached, since reading both can take longer than all the rest of loading."""
    path = storage.cache_path("weights", f"{storage.digest(weights.identity, first, second)}.equal")
    if not storage.is_cached(path):
        storage.write_cached(path, bytes([np.array_equal(weights.read(first), weights.read(second))]))
    return bool(storage.read_cached(path)[0])
