"""What reading and writing GGUF agree on."""

from typing import TYPE_CHECKING, Any

from lmkiln.core.weights import Weights
from lmkiln.formats.settings import Settings

if TYPE_CHECKING:
    from gguf import GGUFWriter

# Our setting -> its key, after the architecture's name.
SIZE_KEYS = {
    "context": "context_length",
    "layers": "block_count",
    "width": "embedding_length",
    "mlp_width": "feed_forward_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
}

POOLING_TYPES = {"mean": 1, "first": 2, "last": 3}
RANKING = 4  # the pooling type of a model with a scorer, whose own pooling is in another key
# What GGUF has no key for, as JSON. Other readers pass over them.
PROVENANCE_KEY, POOLING_KEY, STOPPING_KEY = "lmkiln.provenance", "lmkiln.pooling", "lmkiln.stopping"
LABELS_KEY = "lmkiln.labels"


def read_scorer(fields: Settings, theirs: Weights, usual_activation: str) -> list[dict[str, Any]]:
    activation = fields.choice("classifier.activation", ("tanh", "gelu"), usual_activation)
    if "cls.output.weight" not in theirs:
        return []
    stages = {"cls": {"activation": activation, "normed": "cls.norm.weight" in theirs}, "cls.output": {}}
    return [
        own | {"width": (1, *theirs.shapes[f"{name}.weight"])[-2], "bias": f"{name}.bias" in theirs}
        for name, own in stages.items()
        if f"{name}.weight" in theirs
    ]


def add_field(writer: "GGUFWriter", key: str, value: Any) -> None:
    """llama.cpp insists on each key's type. A whole number that stands alone is unsigned."""
    kinds = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    kinds.get(type(value), writer.add_array)(key, value)  # type: ignore[operator]
