"""SmolLM3: Llama with no positions in some layers, as a rule in every fourth."""

from typing import Any, ClassVar

from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.formats.families.llama import Llama
from lmkiln.formats.family import read_layer_types, write_layer_types
from lmkiln.formats.rotary_scaling import read_rotary
from lmkiln.formats.settings import Settings

_KINDS = ("attention", "window")
_PERIOD = 4


class SmolLM3(Llama):
    name, class_name, tokenizer_class, gguf_names = "smollm3", "SmolLM3", "GPT2", ("smollm3",)
    defaults: ClassVar[dict[str, Any]] = {"tied": True, "kv_heads": 4}
    rotary_base, implements = 2e6, ("use_sliding_window",)
    gguf_biases, gguf_has_divisors = ("qkv_bias",), False

    def read_config(self, config: Settings) -> Spec:
        spec, period = self.read_sizes(config), config.get("no_rope_layer_interval", _PERIOD)
        turns = config.get("no_rope_layers", [(layer + 1) % period for layer in range(spec.layers)])[: spec.layers]
        window = config.get("sliding_window") if config.get("use_sliding_window") else None
        usual = ["window" if window and not turned else "attention" for turned in turns]
        spec = spec.replace(
            mixers=read_layer_types(config, _KINDS if window else _KINDS[:1], usual),
            window=window or config.get("sliding_window", spec.window),
            unturned_layers=[layer for layer, turned in enumerate(turns) if not turned],
        )
        return read_rotary(spec, self.rotary_settings(config), config.source)

    def write_config(self, spec: Spec) -> dict[str, Any]:
        config = super().write_config(spec) | write_layer_types(spec, _KINDS)
        config |= {"use_sliding_window": True, "sliding_window": spec.window} if "window" in spec.mixers else {}
        return config | {"no_rope_layers": [int(layer not in spec.unturned_layers) for layer in range(spec.layers)]}

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        turns = fields.get("attention.rope_pattern", [(layer + 1) % _PERIOD for layer in range(sizes["layers"])])
        unturned = [layer for layer, turned in enumerate(turns) if not turned]
        return super().read_gguf(sizes | {"unturned_layers": unturned}, fields, theirs)


FAMILY = SmolLM3()
