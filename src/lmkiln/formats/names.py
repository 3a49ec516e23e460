"""How other layouts name our tensors. One map serves reading and writing."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from lmkiln.spec import Shape, Spec
from lmkiln.weights import Weights, refuse_extra


class Part(NamedTuple):
    """A foreign tensor: some rows of one of ours."""

    name: str
    rows: int
    shape: Shape
    transposed: bool


@dataclass(frozen=True)
class Layout:
    # Our module (inside a layer, its name within it) -> theirs. Several are stacked by rows, in order.
    modules: Mapping[str, str | tuple[str, ...]]
    layer: str  # their prefix for layer {}
    transposed: bool = False  # their layers' matrices are (inputs, outputs)
    ignored: str = "(?!)"  # a pattern for their tensors that we derive or do not need
    fixed: Mapping[str, str] = field(default_factory=dict)  # whole names that follow no rule

    def parts(self, spec: Spec, name: str, shape: Shape) -> list[Part]:
        if name in self.fixed:
            return [Part(self.fixed[name], shape[0], shape, False)]
        module, kind = name.rsplit(".", 1)
        prefix = ""
        if inside := re.fullmatch(r"layers\.(\d+)\.(.+)", module):
            prefix, module = self.layer.format(inside[1]), inside[2]
        theirs = self.modules[module]
        names = (theirs,) if isinstance(theirs, str) else theirs
        heights = spec.qkv_widths if len(names) == 3 else (shape[0] // len(names),) * len(names)
        flip = self.transposed and bool(prefix) and len(shape) == 2
        return [
            Part(f"{prefix}{part}.{kind}", rows, (rows, *shape[1:])[:: -1 if flip else 1], flip)
            for part, rows in zip(names, heights, strict=True)
        ]

    def count_layers(self, theirs: Weights) -> int:
        pattern = re.compile(re.escape(self.layer).replace(r"\{\}", r"(\d+)"))
        return 1 + max((int(found[1]) for found in map(pattern.match, theirs) if found), default=0)

    def to_ours(self, spec: Spec, theirs: Weights, source: object) -> Weights:
        """Check that they have exactly the tensors of `spec`, and read them under our names."""
        shapes = spec.tensors()
        parts = {name: self.parts(spec, name, shape) for name, shape in shapes.items()}
        unused = {name for name in theirs if not re.search(self.ignored, name)}
        for part in (part for group in parts.values() for part in group):
            theirs.require(part.name, part.shape, source)
            unused.discard(part.name)
        if spec.tied and "head" in self.modules:
            unused.discard(f"{self.modules['head']}.weight")
        refuse_extra(unused, source)

        def read(name: str) -> np.ndarray:
            arrays = [theirs.read(part.name).T if part.transposed else theirs.read(part.name) for part in parts[name]]
            return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

        return Weights(shapes, read, theirs.identity)

    def to_theirs(self, spec: Spec, ours: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        for name, shape in spec.tensors().items():
            tensor, start = ours[name], 0
            for part in self.parts(spec, name, shape):
                rows = tensor[start : start + part.rows]
                start += part.rows
                yield part.name, np.ascontiguousarray(rows.T if part.transposed else rows)


_NANOGPT_MODULES = {
    "embed": "transformer.wte",
    "positions": "transformer.wpe",
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
    "norm": "transformer.ln_f",
    "head": "lm_head",
}
_MASKS = r"\.attn\.(masked_)?bias$"

NANOGPT = Layout(_NANOGPT_MODULES, "transformer.h.{}.", ignored=_MASKS)
GPT2 = Layout(_NANOGPT_MODULES, "transformer.h.{}.", transposed=True, ignored=_MASKS)
ROTARY = Layout(
    _NANOGPT_MODULES | {"mlp.up": ("mlp.w1", "mlp.w3"), "mlp.down": "mlp.w2"},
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
    ignored=_MASKS,
)
LLAMA = Layout(
    {
        "embed": "model.embed_tokens",
        "attention_norm": "input_layernorm",
        "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        "attention.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.down": "mlp.down_proj",
        "norm": "model.norm",
        "head": "lm_head",
    },
    "model.layers.{}.",
    ignored=r"rotary_emb\.inv_freq$",
)

_GGUF_MODULES = {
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
GGUF_GPT2 = Layout(_GGUF_MODULES | {"attention.qkv": "attn_qkv", "mlp.up": "ffn_up"}, "blk.{}.")
GGUF_LLAMA = Layout(
    _GGUF_MODULES | {"attention.qkv": ("attn_q", "attn_k", "attn_v"), "mlp.up": ("ffn_gate", "ffn_up")},
    "blk.{}.",
    ignored=r"^rope_freqs\.weight$",
)


def gated_layout(spec: Spec) -> Layout:
    """That layout keeps mixer weights for every sublayer, also where they can have no effect."""
    ours = {"alpha": "gate", "q_proj.weight": "query.weight", "k_proj.weight": "key.weight"}
    fixed = {
        f"residual.mixers.{sublayer}.{ours[name]}": f"blocks.{sublayer // 2}.res_{'am'[sublayer % 2]}.{name}"
        for sublayer in range(2 * spec.layers)
        for name in ours
    }
    return replace(GATED, fixed=fixed, ignored=r"\.res_[am]\." if spec.residual == "gated" else GATED.ignored)


def bert_layout(spec: Spec) -> Layout:
    """BERT norms after each sublayer; we count the same norm as standing before the next one."""
    ours = [f"layers.{layer}.{part}_norm" for layer in range(spec.layers) for part in ("attention", "mlp")]
    parts = ("attention.output", "output")
    theirs = [f"encoder.layer.{layer}.{part}" for layer in range(spec.layers) for part in parts]
    pairs = zip([*ours, "norm"], ["embeddings", *theirs], strict=True)
    modules: dict[str, str | tuple[str, ...]] = {
        "embed": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "attention.qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention.out": "attention.output.dense",
        "mlp.up": "intermediate.dense",
        "mlp.down": "output.dense",
    }
    fixed = {f"{our}.{kind}": f"{their}.LayerNorm.{kind}" for our, their in pairs for kind in ("weight", "bias")}
    return Layout(modules, "encoder.layer.{}.", ignored=r"^(pooler|cls)\.|position_ids|token_type", fixed=fixed)


def with_zero_biases(spec: Spec, weights: Weights) -> Weights:
    """`weights` for a stock `spec` that has biases where they have none."""
    shapes = spec.tensors()
    return Weights(shapes, lambda name: weights.read(name) if name in weights else np.zeros(shapes[name]))
