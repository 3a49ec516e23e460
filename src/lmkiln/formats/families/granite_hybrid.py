"""Granite 4, in the sizes that have neither Mamba layers nor experts. They are Granite under other names."""

from dataclasses import replace
from typing import Any, ClassVar

from lmkiln.core.spec import Spec
from lmkiln.errors import UserError
from lmkiln.formats.families.granite import Granite
from lmkiln.formats.families.llama import LAYOUT, MODULES
from lmkiln.formats.family import Keys
from lmkiln.formats.layout import Layout
from lmkiln.formats.rotary_scaling import read_rotary
from lmkiln.formats.settings import Settings

_MLP = {"mlp.up": "shared_mlp.input_linear", "mlp.down": "shared_mlp.output_linear"}


class GraniteHybrid(Granite):
    name, class_name, gguf_names = "granitemoehybrid", "GraniteMoeHybrid", ()
    keys: ClassVar[Keys] = {**Granite.keys, "mlp_width": ("shared_intermediate_size", 1024)}
    implements = ("position_embedding_type",)

    def biases(self, attention_bias: bool, mlp_bias: bool) -> dict[str, bool]:
        return super().biases(attention_bias, False)

    def read_config(self, config: Settings) -> Spec:
        if set(config.get("layer_types", ["mamba"])) - {"attention", "full_attention"}:
            raise UserError(f"{config.source} has Mamba layers in layer_types, which lmkiln does not implement.")
        if config.get("num_local_experts", 8):
            raise UserError(f"{config.source} has experts (num_local_experts), which lmkiln does not implement.")
        config.require({"normalization_function": ("rmsnorm",)})
        config.matching("mamba_.*|time_step_.*|.*router.*|num_experts_per_tok|intermediate_size|init_method")
        spec = self.read_sizes(config)
        if config.get("position_embedding_type") != "rope":
            spec = spec.replace(unturned_layers=list(range(spec.layers)))
        return read_rotary(spec, self.rotary_settings(config), config.source)

    def layout(self, spec: Spec) -> Layout:
        return replace(LAYOUT, modules=MODULES | _MLP)

    def write_config(self, spec: Spec) -> dict[str, Any]:
        return super().write_config(spec) | {
            "layer_types": ["full_attention"] * spec.layers,
            "position_embedding_type": "nope" if spec.unturned_layers else "rope",
            "intermediate_size": spec.mlp_width,
            **dict.fromkeys(("num_local_experts", "num_experts_per_tok"), 0),
            "mamba_n_heads": 1,  # it must divide the width, though nothing uses it
        }

    def gguf_name(self, spec: Spec) -> str:
        return "granite"


FAMILY = GraniteHybrid()
