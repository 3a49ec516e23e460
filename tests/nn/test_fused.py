"""The fused training kernels against plain PyTorch."""

import pytest
import torch
from helpers import random_model, random_tokens, specs, tiny_spec
from hypothesis import given
from hypothesis import strategies as st

import lmkiln
from lmkiln.jit.target import available_targets
from lmkiln.nn import ops
from lmkiln.nn.context import Context
from lmkiln.nn.fused import team
from lmkiln.nn.fused.int16 import Int16Ops
from lmkiln.nn.fused.ops import FusedOps


def loss_and_gradients(model, backend, tokens, targets, segments=None, dtype=torch.float32):
    model.zero_grad()
    with ops.using(backend), torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float32):
        loss = model.loss(tokens, targets, segments, label_smoothing=0.1)
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def assert_same_gradients(actual, expected, tolerance):
    largest = max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= tolerance * (gradient.norm() + 0.01 * largest), name


@given(
    specs(widths=st.sampled_from([16, 48, 64, 20]), head_sizes=st.sampled_from([16, 32, 64, 96, 10])),
    st.integers(1, 70),
    st.booleans(),
)
def test_any_architecture_gets_the_plain_loss_and_gradients(spec, time, packed):
    model, tokens = random_model(spec), random_tokens(spec, 3, time)
    targets = random_tokens(spec, 3, time, seed=1) % spec.output_vocab_size
    targets[1, ::3] = -1
    segments = (tokens % 13 == 0).cumsum(-1) if packed else None
    if spec.distance_buckets:  # or else attention would not be fused
        model.distances.requires_grad_(False)
    expected = loss_and_gradients(model, ops.PLAIN, tokens, targets, segments)
    actual = loss_and_gradients(model, FusedOps(torch.float32), tokens, targets, segments)
    assert actual[0] == pytest.approx(expected[0], rel=1e-5)
    assert_same_gradients(actual[1], expected[1], 5e-4)


@pytest.mark.parametrize("preset", ["kiln", "rotary", "gated", "gpt2"])
def test_bfloat16_stays_near_float32(preset):
    spec = tiny_spec(preset)
    model, tokens, targets = (random_model(spec), random_tokens(spec, 9, 32), random_tokens(spec, 9, 32, seed=1))
    expected = loss_and_gradients(model, ops.PLAIN, tokens, targets)
    actual = loss_and_gradients(model, FusedOps(torch.bfloat16), tokens, targets, dtype=torch.bfloat16)
    assert actual[0] == pytest.approx(expected[0], rel=2e-3)
    assert_same_gradients(actual[1], expected[1], 0.05)


@pytest.fixture
def int16(monkeypatch):
    if "avx2" not in available_targets():
        pytest.skip("needs AVX2")
    monkeypatch.setenv("LMKILN_CPU", "avx2")
    return Int16Ops()


@pytest.mark.parametrize("shape", [(1, 16, 16), (49, 2176, 64), (200, 32, 48), (48, 1024, 400), (5, 7, 9), (0, 16, 16)])
def test_an_int16_product_is_near_for_rows_and_columns_of_any_size(int16, shape):
    (rows, depth, columns), random = shape, torch.Generator().manual_seed(0)
    left = torch.randn(rows, depth, generator=random) * torch.logspace(-9, 5, rows)[:, None]
    right = torch.randn(depth, columns, generator=random) * torch.logspace(-6, 6, columns)
    right[:, 0], right[:, 1] = 0, left[-1] if rows else 1  # the smallest and the largest sum
    expected, lengths = left.double() @ right.double(), left.norm(dim=1, keepdim=True) * right.norm(dim=0)
    for first, second in [(left, right), (left.T.contiguous().T, right.T.contiguous().T)]:
        assert ((int16.product(first, second) - expected).abs() <= 1e-4 * lengths).all()


@pytest.mark.parametrize("preset", ["kiln", "gated", "gpt2"])
def test_int16_products_stay_near_float32(int16, preset):
    spec = tiny_spec(preset)
    model, tokens, targets = (random_model(spec), random_tokens(spec, 9, 32), random_tokens(spec, 9, 32, seed=1))
    expected = loss_and_gradients(model, ops.PLAIN, tokens, targets)
    actual = loss_and_gradients(model, int16, tokens, targets)
    assert actual[0] == pytest.approx(expected[0], rel=1e-4) and actual[0] != expected[0]
    assert_same_gradients(actual[1], expected[1], 0.005)


def test_on_avx2_a_run_takes_int16_unless_a_precision_is_named(int16, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(f"{number} and {number * 7 % 31}." for number in range(3000)))
    records = [
        lmkiln.train(
            tmp_path / "text.txt", tmp_path / str(number), steps=20, device="cpu", **more
        ).checkpoint.manifest.training
        for number, more in enumerate([{}, {"train": {"precision": "f32"}}])
    ]
    assert [each["settings"]["products"] for each in records] == ["int16", "float"]
    first, second = (each["result"]["val_loss"] for each in records)
    assert first != second and first == pytest.approx(second, rel=0.02)


def test_a_thread_pool_gives_the_same_bits_as_openmp(monkeypatch):
    spec = tiny_spec()
    arguments = (random_model(spec), FusedOps(torch.float32), *random_tokens(spec, 2, 16, 32))
    expected = loss_and_gradients(*arguments)
    monkeypatch.setattr(team, "openmp_entry", lambda: None)
    assert_same_gradients(loss_and_gradients(*arguments)[1], expected[1], 0)


def test_dropout_keeps_the_right_share_and_the_same_mask_going_backward():
    update, fused = torch.ones(500, 64, requires_grad=True), FusedOps(torch.float32)
    first, second = (fused.add(None, update, 0.25) for _ in range(2))
    first.sum().backward()
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.25**2, abs=0.01)
    assert torch.equal(update.grad, first)


def test_attention_dropout_has_the_gradient_of_its_own_forward_pass():
    spec = tiny_spec(width=32, heads=1, qk_norm=False)
    context = Context(True, torch.arange(40)[None], [], None, None, None)

    def attend(qkv, dropout=0.3):
        return FusedOps(torch.float32).attend(qkv, None, None, spec.blocks[0].mixer, dropout, 0, context)

    torch.manual_seed(0)
    qkv, direction, weights = (torch.randn(2, 40, 96).requires_grad_(), torch.randn(2, 40, 96), torch.randn(2, 40, 32))
    (attend(qkv) * weights).sum().backward()
    difference = (attend(qkv + 0.01 * direction) - attend(qkv - 0.01 * direction)) / 0.02
    assert (qkv.grad * direction).sum().item() == pytest.approx((difference * weights).sum().item(), rel=5e-3)
    assert not torch.allclose(attend(qkv), attend(qkv, 0.0), atol=0.1)
