"""The tensors' names in the implementations that define our presets, for `lmkiln import` and for Bark."""

from dataclasses import replace

from lmkiln.core.blocks import MlpSpec
from lmkiln.core.spec import Spec
from lmkiln.formats.families import gpt2
from lmkiln.formats.layout import Layout

NANOGPT = replace(gpt2.LAYOUT, transposed=False)
ROTARY = Layout(
    {**NANOGPT.modules, "mlp.up": ("mlp.w1", "mlp.w3"), "mlp.down": "mlp.w2"},
    "transformer.h.{}.",
    ignored=r"(^|\.)rope\.",
)
GATED = Layout(
    {
        "embed": "embed",
        "positions": "pos_emb",
        "attention_norm": "ln1",
        "attention.qkv": "attn.qkv",
        "attention.out": "attn.out",
        "mlp_norm": "ln2",
        "mlp.up": "ff.net.0",
        "mlp.down": "ff.net.2",
        "norm": "ln_f",
        "head": "head",
    },
    "blocks.{}.",
)
BARK = Layout(
    {
        "embed": "input_embeds_layer",
        "positions": "position_embeds_layer",
        "attention_norm": "layernorm_1",
        "attention.qkv": "attn.att_proj",
        "attention.out": "attn.out_proj",
        "mlp_norm": "layernorm_2",
        "mlp.up": "mlp.in_proj",
        "mlp.down": "mlp.out_proj",
        "norm": "layernorm_final",
        "head": "lm_head",
    },
    "layers.{}.",
    ignored=NANOGPT.ignored,
)


def gated_layout(spec: Spec) -> Layout:
    """That layout keeps mixer weights for every sublayer, also where they can have no effect."""
    ours = {"alpha": "gate", "q_proj.weight": "query.weight", "k_proj.weight": "key.weight"}
    fixed: dict[str, str] = {}
    for sublayer, (layer, _, _, part, _) in enumerate(spec.sublayers):
        theirs = f"blocks.{layer}.res_{'m' if isinstance(part, MlpSpec) else 'a'}"
        fixed |= {f"residual.mixers.{sublayer}.{ours[name]}": f"{theirs}.{name}" for name in ours}
    return replace(GATED, fixed=fixed, ignored=r"\.res_[am]\." if spec.residual == "gated" else GATED.ignored)
