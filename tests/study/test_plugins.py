from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import english, random_tokens, tiny_spec
from saved_files import written

import lmkiln
from lmkiln import UserError
from lmkiln.nn import Transformer
from lmkiln.nn.plugins import load_plugin, with_plugin
from lmkiln.training.trainer import Trainer

PLUGIN, VALUES = (Path(__file__).parents[2] / "examples" / name for name in ("token_shift.py", "value_residual.py"))
SHAPE = {"layers": 2, "width": 64, "context": 32, "vocab_size": 320}


@pytest.fixture
def text(tmp_path):
    return written(tmp_path / "text.txt", english(100_000))


def test_a_plug_in_is_compared_and_needs_naming_to_be_opened(cli, text, tmp_path):
    variants = ["a", f"shift:plugin={PLUGIN}"]
    shift = lmkiln.compare(text, tmp_path / "study", variants, seeds=1, steps=30, model=SHAPE)["variants"][1]
    folder = tmp_path / "study/runs/shift/seed-0"
    assert "--plugin FILE" in cli("generate", folder, "a")[2]
    assert "again, to let its plug-in run" in cli("compare", text, "--out", tmp_path / "study")[2]
    assert "its plugins is set" in cli("export", folder, "--format", "hf", "--out", tmp_path / "hf")[2]
    model, tokens = lmkiln.load(folder, plugin=PLUGIN), [40, 41]
    change = torch.stack([layer.mlp.blend.detach() - torch.linspace(-3, 3, 64) for layer in model.module.layers])
    (own,) = shift["own_parameters"]
    assert own["name"] == "layers.*.mlp.blend" and 0 < own["change"] == pytest.approx(change.square().mean().sqrt())
    for _ in range(8):
        tokens.append(int(model.module(torch.tensor([tokens]))[0, -1].argmax()))
    assert model.generate([40, 41], max_tokens=8, temperature=0, ignore_eos=True).tokens == tokens[2:]


EVERY_PART = """
import torch
class Norm(torch.nn.LayerNorm):
    def __init__(self, spec): super().__init__(spec.width)
class Attention(torch.nn.Linear):
    def __init__(self, spec, layer): super().__init__(spec.width, spec.width)
    def forward(self, x, context): return super().forward(x.cumsum(1) / 8)
class Residual(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.scales = torch.nn.Parameter(torch.ones(2 * spec.layers))
    def forward(self, x, sublayers, trace):
        for scale, sublayer in zip(self.scales, sublayers):
            x = x + scale * sublayer(x)
        return x
"""


def test_attention_norm_and_residual_can_be_plugged_in_but_not_to_see_the_future(text, tmp_path):
    model = lmkiln.train(text, tmp_path / "model", steps=30, model=SHAPE, plugin=written(tmp_path / "a.py", EVERY_PART))
    assert model.checkpoint.manifest.training["result"]["val_loss"] < 5
    assert model.num_parameters() == sum(weight.numel() for weight in model.module.parameters())
    assert model.inspect("abc").attention.shape[0] == 0
    cheat = written(tmp_path / "b.py", EVERY_PART.replace("x.cumsum(1)", "x.flip(1)"))
    with pytest.raises(UserError, match="see later ones"):
        lmkiln.compare(text, tmp_path / "study", ["a", f"b:plugin={cheat}"], steps=5, model=SHAPE)


def test_what_a_failed_run_printed_is_shown_and_the_study_stops(text, tmp_path):
    source = EVERY_PART.replace(
        "        return x\n", "        assert not self.training, 'my mistake'\n        return x\n"
    )
    with pytest.raises(UserError, match=r"(?s)run b/seed-0 stopped.*my mistake"):
        variants = ["a", f"b:plugin={written(tmp_path / 'b.py', source)}"]
        lmkiln.compare(text, tmp_path / "study", variants, steps=5, model=SHAPE)
    assert not any(
        "lmkiln.study.workers" in child.cmdline() for child in psutil.Process().children() if child.status() != "zombie"
    )
    assert not (tmp_path / "study/runs/a/seed-1").exists()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("gate", ["none", "head"])
def test_a_value_residual_needs_no_hook_and_gives_what_hooks_would(gate, recompute):
    spec, plugin = tiny_spec(attention_gate=gate), load_plugin(VALUES, {"start": "0.25"})
    ours, hooked = Transformer(with_plugin(spec, plugin, False), 0, plugin.parts), Transformer(spec, 0)
    ours.recompute, seen = recompute, []
    end = sum(spec.attentions[0].qkv_widths[:3])
    values = slice(end - spec.attentions[0].qkv_widths[2], end)

    def mix(module, inputs, output):
        seen.append(output[..., values])
        mixed = output.clone()
        mixed[..., values] = 0.75 * seen[-1] + 0.25 * seen[0]
        return mixed

    for layer in hooked.layers:
        layer.attention.qkv.register_forward_hook(mix)
    tokens = random_tokens(spec, 2, 16)
    for model in (ours, hooked):
        model.loss(tokens, tokens.roll(1)).backward()
    for name, weight in hooked.named_parameters():
        torch.testing.assert_close(ours.get_parameter(name).grad, weight.grad, atol=1e-6, rtol=1e-3)


PAIRS = """
import torch, lmkiln.nn
SETTINGS = {"rows": 8, "gain": 1.0}
class Embedding(lmkiln.nn.Embedding):
    def __init__(self, spec):
        super().__init__(spec)
        self.pairs = torch.nn.Embedding(SETTINGS["rows"], spec.width)
    def forward(self, tokens):
        before = torch.nn.functional.pad(tokens, (1, -1))
        return super().forward(tokens) + SETTINGS["gain"] * self.pairs((31 * before + tokens) % SETTINGS["rows"])
class MLP(lmkiln.nn.MLP):
    def forward(self, x, context):
        return super().forward(x + context.embeddings)
"""


def test_an_embedding_that_looks_back_is_saved_with_its_settings_and_generates_as_it_trained(cli, text, tmp_path):
    file, flags = written(tmp_path / "pairs.py", PAIRS), [f"--model.{name}={value}" for name, value in SHAPE.items()]
    command = ["train", text, "--steps", 20, *flags, "--plugin", file, "--json", "--out"]
    assert cli(*command, tmp_path / "model", "--plugin-settings.rows", 64, "--plugin-settings.gain", 0.5)[0] == 0
    model, tokens = lmkiln.load(tmp_path / "model", plugin=file), [40, 41]
    assert model.module.embed.pairs.weight.shape == (64, 64) and dict(model.spec.plugin_settings)["gain"] == 0.5
    for _ in range(8):
        tokens.append(int(model.module(torch.tensor([tokens]))[0, -1].argmax()))
    reply = model.generate([40, 41], max_tokens=8, temperature=0, ignore_eos=True, logprobs=1)
    assert reply.tokens == tokens[2:]
    np.testing.assert_allclose(model.logits(tokens), model.module(torch.tensor([tokens]))[0].detach(), atol=1e-4)
    assert "Did you mean 'rows'" in cli(*command, tmp_path / "a", "--plugin-settings.row", 3)[2]
    assert "plugin.rows cannot be 'many'" in cli(*command, tmp_path / "a", "--plugin-settings.rows", "many")[2]


ADAMW = """
import torch
SETTINGS = {"beta": 0.9}
class Optimizer(torch.optim.AdamW):
    def __init__(self, groups):
        super().__init__(groups, betas=(SETTINGS["beta"], 0.99), eps=1e-10)
    def step(self):
        super().step()
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data = weight.data.clone()
        self.zero_grad()
"""


def test_a_plugged_in_optimizer_learns_as_our_own_does_and_resumes(text, tmp_path, monkeypatch):
    file, options = written(tmp_path / "adamw.py", ADAMW), {"steps": 16, "model": SHAPE, "threads": 2}
    exact = {"precision": "f32", "workers": 2, "lr": 1e-3, "adam_lr": 2e-3}
    own = lmkiln.train(text, tmp_path / "own", train=exact | {"optimizer": "adamw"}, **options)
    check = Trainer._check

    def check_and_stop(self, scheduled):
        check(self, scheduled)
        if self.state.step == 8:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_check", check_and_stop)
        lmkiln.train(text, tmp_path / "plugged", train=exact, plugin=file, **options)
    with pytest.raises(UserError, match="Name it again"):
        lmkiln.train(text, tmp_path / "plugged", resume=True)
    lmkiln.train(text, tmp_path / "plugged", resume=True, plugin=file, threads=2)
    plugged = lmkiln.load(tmp_path / "plugged", precision="f32")  # it needs no code of the plug-in's
    np.testing.assert_allclose(plugged.logits([1, 2, 3]), own.module(torch.tensor([[1, 2, 3]]))[0].detach(), atol=5e-3)

    variants = ["a", "same:plugin.beta=0.9", "other:plugin.beta=0"]
    summary = lmkiln.compare(text, tmp_path / "study", variants, seeds=1, plugin=file, **options)
    a, same, other = (each["mean"] for each in summary["variants"])
    assert a == same != other
