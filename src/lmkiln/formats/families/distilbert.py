"""DistilBERT: BERT under other names, with no token types."""

from typing import ClassVar

from lmkiln.core.spec import Spec
from lmkiln.formats.families.bert import Bert
from lmkiln.formats.family import Keys
from lmkiln.formats.layout import Modules
from lmkiln.formats.settings import Settings


class DistilBert(Bert):
    name, class_name, prefix, gguf_names = "distilbert", "DistilBert", "distilbert.", ()
    keys: ClassVar[Keys] = {
        "vocab_size": ("vocab_size", 30522),
        "context": ("max_position_embeddings", 512),
        "layers": ("n_layers", 6),
        "width": ("dim", 768),
        "heads": ("n_heads", 12),
        "mlp_width": ("hidden_dim", 3072),
    }
    activation_key, layer, norms = "activation", "transformer.layer.{}.", ("sa_layer_norm", "output_layer_norm")
    modules: ClassVar[Modules] = {
        "attention.qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention.out": "attention.out_lin",
        "mlp.up": "ffn.lin1",
        "mlp.down": "ffn.lin2",
        "scorer.0": "pre_classifier",
        "scorer.1": "classifier",
    }
    has_token_types, marks_second_text, scorer_activation = False, False, "relu"

    def read_config(self, config: Settings) -> Spec:
        config.matching("sinusoidal_pos_embds|tie_weights_")  # the table of positions is stored either way
        return super().read_config(config)


FAMILY = DistilBert()
