"""The places where the code is meant to grow. Each test adds something new there, and changes nothing else."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import TEXT, edit_json, random_model, random_tokens, tiny_checkpoint, tiny_model, tiny_spec

import lmkiln
from lmkiln.core import checkpoint
from lmkiln.core.blocks import Block, MlpSpec, Rotary, TensorSpec
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.cpu.executor import CpuExecutor
from lmkiln.engine.proposers import PromptLookup
from lmkiln.engine.request import Request
from lmkiln.engine.runtime import Runtime
from lmkiln.formats import families
from lmkiln.model import Model
from lmkiln.nn import ops
from lmkiln.nn.fused.ops import FusedOps
from lmkiln.training import tasks

GREEDY = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}


class Uneven(Spec):
    """The middle layer has its own heads, rotary base, QK-norm and MLP."""

    @property
    def blocks(self):
        usual = super().blocks[0]
        mixer = replace(usual.mixer, heads=6, kv_heads=3, head_size=16, rotary=Rotary(16, 50.0), qk_norm=False)
        return usual, Block(mixer, MlpSpec("gelu", 40, bias=True)), usual


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_layer_can_differ_from_its_neighbours(backend):
    spec = Uneven(**tiny_spec().model_dump())
    module, prompt = random_model(spec), [5, 6, 7, 8, 9]
    assert module.layers[1].attention.out.weight.shape == (64, 96) != module.layers[0].attention.out.weight.shape
    assert module.layers[1].mlp.down.weight.shape == (64, 40) != module.layers[0].mlp.down.weight.shape
    model = Model(tiny_checkpoint(spec), Runtime.choose(spec, "f32", "cpu", 2, backend))
    reply = model.generate(prompt, **GREEDY).tokens
    expected = module(torch.tensor([prompt + reply]))[0].detach()
    np.testing.assert_allclose(model.logits(prompt + reply), expected, atol=1e-4)
    assert reply == expected[4:-1].argmax(-1).tolist()


def test_the_fused_kernels_follow_such_a_layer():
    spec = Uneven(**tiny_spec().model_dump())
    module, tokens = random_model(spec), random_tokens(spec, 2, 32)
    with ops.using(FusedOps(torch.float32)):
        fused = module(tokens)
    torch.testing.assert_close(fused, module(tokens), atol=1e-4, rtol=1e-4)


def test_a_tensor_of_an_unknown_role_is_an_error():
    class Extended(Spec):
        def tensor_specs(self):
            return super().tensor_specs() | {"layers.0.router.weight": TensorSpec((4, 64), "router")}

    spec = Extended(**tiny_spec().model_dump())
    weights = Weights.of({name: np.zeros(shape, np.float32) for name, shape in spec.tensors().items()})
    with pytest.raises(NotImplementedError, match="router"):
        CpuExecutor(spec, weights, "f32", 1)


def test_a_cache_that_can_go_back_only_to_a_snapshot_gives_the_same_replies(monkeypatch):
    model, opening = tiny_model(context=128), list(range(3, 50))
    prompts = [[*opening, 60, 61], [*opening, 70], [*opening, 60, 61, 62, 63], [7, 8, 9] * 12]
    expected = [tiny_model(context=128, prefix_cache=False).generate(each, **GREEDY).tokens for each in prompts]
    with model.scheduler.exclusive() as executor:
        kind = type(executor.new_cache(64))
    trim, copy_from, lost = kind.trim, kind.copy_from, []

    def snapshot(length):
        lost.append(length % 16)
        return length - length % 16

    monkeypatch.setattr(kind, "trim", lambda self, length: trim(self, snapshot(length)))
    monkeypatch.setattr(kind, "copy_from", lambda self, other, length: copy_from(self, other, snapshot(length)))
    assert [model.generate(each, **GREEDY).tokens for each in prompts] == expected and any(lost)


class InTurn:
    """Odd and even tokens must alternate."""

    odd, loose = True, False

    def mask(self):
        return np.full(10, 0xAAAAAAAA if self.odd else 0x55555555, np.uint32).view(np.int32)

    def accept(self, token):
        allowed = token % 2 == self.odd
        self.odd ^= allowed
        return allowed

    def forced(self):
        return []

    def exhausted(self):
        return False


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1, "top_k": 3, "seed": 0}])
def test_a_constraint_masks_each_token_before_the_other_filters(sampling, monkeypatch):
    start = Request.__init__

    def constrained(self, *given, **options):
        start(self, *given, **options)
        self.constraint = InTurn()

    monkeypatch.setattr(Request, "__init__", constrained)
    model, prompt = tiny_model(), [5, 6, 7]
    reply = model.generate(prompt, **GREEDY | sampling).tokens
    assert [token % 2 for token in reply] == [1, 0] * 10
    for token, logits in zip(reply, model.logits(prompt + reply)[2:], strict=False):
        assert (logits[token % 2 :: 2] > logits[token]).sum() < sampling.get("top_k", 1)


def test_another_proposer_saves_steps_and_changes_no_token(monkeypatch):
    prompt, options = [5, 6, 7], GREEDY | {"temperature": 1, "seed": 3}
    expected, asked = tiny_model().generate(prompt, **options).tokens, []

    def three_right_and_one_wrong(self, reply, least_chance, most):
        asked.append(len(reply))
        return [*expected[len(reply) : len(reply) + 3], 0][:most]

    monkeypatch.setattr(PromptLookup, "propose", three_right_and_one_wrong)
    model = tiny_model()
    model.scheduler._guess_cost = 0.1
    assert model.generate(prompt, **options).tokens == expected and asked == [1, 5, 9, 13, 17]


BACKWARDS = """
from lmkiln.training.objective import NextToken
from lmkiln.training.tasks.text import TextTask


class PreviousToken(NextToken):
    def forward(self, tokens, counted, targets):
        return super().forward(targets.clamp(min=0).flip(1), counted.flip(1), tokens.flip(1))


class TASK(TextTask):
    name = "backwards"

    def objective(self, model, plan, tuning):
        return PreviousToken(model)
"""


def test_a_new_objective_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "backwards.py").write_text(BACKWARDS)
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(tmp_path)])
    shape = {"layers": 1, "width": 64, "context": 32, "vocab_size": 320}
    model = lmkiln.train(tmp_path / "text.txt", tmp_path / "model", task="backwards", steps=60, model=shape)
    subjects = [model.tokenizer.encode(word)[-1] for word in (" fox", " dog", " café")]
    assert model.logits(model.tokenizer.encode(" sees the")[::-1])[-1].argmax() in subjects


RENAMED = """
from lmkiln.formats.families.llama import LlamaLike


class Alpaca(LlamaLike):
    name, tokenizer_class = "alpaca", "Llama"

    def biases(self, attention_bias, mlp_bias):
        return {"bias": False}


FAMILY = Alpaca()
"""


def test_a_new_family_is_one_file(tmp_path, monkeypatch, request):
    original = tiny_checkpoint(tiny_spec(qk_norm=False, mlp="swiglu", bias=False))
    checkpoint.write_folder(tmp_path / "model", original)
    lmkiln.export(tmp_path / "model", tmp_path / "hf", format="hf")
    edit_json(tmp_path / "hf" / "config.json", model_type="alpaca")
    with pytest.raises(lmkiln.UserError, match="alpaca"):
        lmkiln.load(tmp_path / "hf")
    (tmp_path / "alpaca.py").write_text(RENAMED)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    families.families.cache_clear()
    request.addfinalizer(families.families.cache_clear)
    ours, theirs = (lmkiln.load(tmp_path / name, precision="f32").logits([5, 6, 7]) for name in ("model", "hf"))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
