"""Random models for tests."""

import importlib
import json
import os
import subprocess
import sys
from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from lmkiln.core.checkpoint import Checkpoint, Manifest
from lmkiln.core.presets import make_spec
from lmkiln.core.spec import Spec
from lmkiln.core.tokenizer import SpecialTokens, Tokenizer
from lmkiln.core.weights import Weights
from lmkiln.engine.runtime import Runtime
from lmkiln.model import Model
from lmkiln.nn import Transformer

_WIDTHS, _HEAD_SIZES = st.integers(4, 150), st.integers(1, 40)
RESIDUALS = Spec.model_fields["residual"].annotation.__args__


def tiny_spec(preset="kiln", **settings):
    shape = {"vocab_size": 300, "context": 32, "layers": 3, "width": 64, "heads": 2}
    return make_spec(preset, **shape | settings)


def random_weights(spec, seed=0):
    """Weights of a size at which every tensor visibly changes the logits."""
    random = np.random.default_rng(seed)
    weights = {}
    for name, shape in spec.tensors().items():
        noise = random.standard_normal(shape)
        if len(shape) == 2:
            noise *= shape[1] ** -0.5
        else:
            noise = 0.3 * noise + ("norm.weight" in name)
        weights[name] = noise.astype(np.float32)
    return weights


def random_model(spec, seed=0):
    return Transformer.from_weights(spec, random_weights(spec, seed)).eval()


def random_tokens(spec, *shape, seed=0):
    return torch.randint(spec.vocab_size, shape, generator=torch.Generator().manual_seed(seed))


@st.composite
def specs(draw, widths=_WIDTHS, head_sizes=_HEAD_SIZES, **fixed):
    """Any combination of options, at odd sizes."""

    def pick(*choices):
        return draw(st.sampled_from(choices))

    kv_heads, vocab_size, norm = pick(1, 2, 3), draw(st.integers(2, 200)), pick("rms", "layer")
    positions, tied, head_size = pick("rotary", "learned"), pick(True, False), draw(head_sizes)
    settings = {
        "vocab_size": vocab_size,
        "output_vocab_size": vocab_size if tied else draw(st.integers(2, 200)),
        "tied": tied,
        "context": pick(70, 200),
        "layers": draw(st.integers(1, 4)),
        "width": draw(widths),
        "heads": kv_heads * pick(1, 2, 3),
        "kv_heads": kv_heads,
        "head_size": head_size + (positions == "rotary" and head_size % 2),
        "norm": norm,
        "norm_bias": norm == "layer" and pick(True, False),
        "positions": positions,
        "mlp": pick("swiglu", "geglu", "geglu_tanh", "gelu", "gelu_tanh", "relu2"),
        "mlp_width": draw(widths),
        "residual": pick(*RESIDUALS),
        "block_size": pick(1, 2, 3, 4),
    }
    flags = {name: pick(True, False) for name in ("qk_norm", "qkv_bias", "out_bias", "mlp_bias", "causal")}
    flags["qk_norm"] &= head_size > 1  # the norm of one number is its sign, which rounding can flip
    settings["distance_buckets"] = 0 if (flags | fixed)["causal"] else pick(0, 8, 32)
    if not settings["distance_buckets"] and pick(True, False):
        settings |= draw(_newer_parts(settings | flags | fixed))
    return Spec(**settings | flags | fixed)


@st.composite
def _newer_parts(draw, settings):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    kinds = st.sampled_from(["attention", "window", *["conv", "deltanet"] * settings["causal"]])
    key_heads, turnable = pick(1, 2), settings["head_size"] // 2
    return {
        "mixers": draw(st.lists(kinds, min_size=1, max_size=settings["layers"])),
        "window": pick(1, 5, 17, 64, 66),
        "window_rotary_base": pick(None, 50.0),
        "rotary_size": pick(None, 2 * draw(st.integers(1, turnable))) if turnable else None,
        "unturned_layers": pick((), (0,)),
        "attention_gate": pick("none", "head", "value"),
        "output_norms": pick(True, False),
        "conv_taps": pick(2, 3, 7),
        "conv_bias": pick(True, False),
        "deltanet_key_heads": key_heads,
        "deltanet_heads": key_heads * pick(1, 3),
        "deltanet_key_size": pick(7, 16, 35),
        "deltanet_value_size": pick(9, 32, 41),
        **{f"{name}_scale": pick(1.0, 0.5, 1.5) for name in ("embedding", "residual", "logit")},
        "attention_scale": pick(None, 0.1),
    }


TEXT = "".join(f"The {a} {b} the {c}.\n" for a in ("fox", "dog", "café") for b in ("sees", "likes") for c in range(40))


@cache
def tiny_tokenizer():
    return Tokenizer.train([TEXT], 300)


CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def chat_tokenizer(tokenizer=None, template=CHATML):
    special = SpecialTokens(start=0, ends=(2, 0), chat_template=template)
    return Tokenizer.from_json((tokenizer or tiny_tokenizer()).to_json(), special)


def edit_json(path, **changes):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | changes))


def tiny_checkpoint(spec, tokenizer=None, weights=None, **manifest):
    tokenizer = tokenizer or tiny_tokenizer()
    manifest = Manifest(model=spec, special_tokens=tokenizer.special_tokens, **manifest)
    return Checkpoint("tiny", manifest, tokenizer, Weights.of(weights or random_weights(spec)))


def tiny_model(preset="kiln", precision="f32", backend=None, prefix_cache=True, **settings):
    spec = tiny_spec(preset, **settings)
    return Model(tiny_checkpoint(spec), Runtime.choose(spec, precision, "cpu", 2, backend), prefix_cache)


def english(size):
    """Real prose that ships with Python."""
    return "\n\n".join(dict.fromkeys(topics.values()))[:size]


def optional(module):
    """A module that only an extra installs. CI has them all, and skips nothing."""
    if os.environ.get("CI"):
        return importlib.import_module(module)
    return pytest.importorskip(module, reason="run: make test EXTRAS=dev,harness,llama")


sends_signals = pytest.mark.skipif(os.name == "nt", reason="Windows can signal only a whole console")


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")


def torchrun(*arguments, **options):
    """Two processes on this machine."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = list(map(str, [*launcher, *arguments]))
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, **options)
