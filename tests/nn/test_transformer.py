import pytest
import torch
from helpers import random_model, random_tokens, specs, tiny_spec
from hypothesis import given
from hypothesis import strategies as st

from lmkiln import UserError, make_spec
from lmkiln.core.presets import PRESETS
from lmkiln.nn import Cache, Trace, Transformer, loss
from lmkiln.nn.layers import Sublayer


@given(specs())
def test_the_spec_names_every_parameter_and_each_one_learns(spec):
    model = Transformer(spec, seed=0)
    assert {name: tuple(weight.shape) for name, weight in model.state_dict().items()} == spec.tensors()
    model.loss(random_tokens(spec, 2, 9), random_tokens(spec, 2, 9) % spec.output_vocab_size).backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


@given(specs(causal=True), st.lists(st.integers(1, 12), min_size=1, max_size=5))
def test_a_cache_takes_any_number_of_new_tokens(spec, sizes):
    model, tokens, cache = random_model(spec), random_tokens(spec, 2, sum(sizes)), Cache(spec, batch=2)
    pieces = [model(piece, cache=cache) for piece in tokens.split(sizes, dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(tokens), atol=1e-4, rtol=1e-4)


@given(specs(), st.lists(st.integers(1, 12), min_size=1, max_size=5))
def test_packed_texts_never_see_each_other(spec, sizes):
    model, tokens = random_model(spec), random_tokens(spec, 1, sum(sizes))
    segments = (torch.arange(len(sizes)) % 2).repeat_interleave(torch.tensor(sizes))[None]
    alone = torch.cat([model(piece) for piece in tokens.split(sizes, dim=1)], dim=1)
    torch.testing.assert_close(model(tokens, segments=segments), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_chunked_loss_is_cross_entropy(smoothing, monkeypatch):
    monkeypatch.setattr(loss, "_CPU_CHUNK_LOGITS", 1)
    spec = tiny_spec(tied=True)
    model, tokens, targets = (random_model(spec), random_tokens(spec, 40, 32), random_tokens(spec, 40, 32, seed=1))
    targets[::2, 3:] = -1
    logits = model(tokens).flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=-1, label_smoothing=smoothing)
    actual = model.loss(tokens, targets, label_smoothing=smoothing)
    torch.testing.assert_close(actual, expected)
    for pair in zip(*(torch.autograd.grad(each, list(model.parameters())) for each in (actual, expected)), strict=True):
        torch.testing.assert_close(*pair)


@pytest.mark.parametrize("preset", PRESETS)
def test_dropout_is_on_only_in_training(preset):
    spec = tiny_spec(preset, dropout=0.5)
    model, tokens = random_model(spec), random_tokens(spec, 2, 9)
    assert torch.equal(model(tokens), random_model(spec.replace(dropout=0))(tokens))
    assert not torch.equal(model.train()(tokens), model(tokens))


def test_a_trace_holds_each_layers_states_and_attention():
    spec = tiny_spec()
    model, tokens, trace = random_model(spec), random_tokens(spec, 2, 9), Trace()
    torch.testing.assert_close(model(tokens, trace=trace), model.norm(trace.hidden[3]) @ model.head_weight.T)
    assert torch.equal(trace.hidden[0], model.embed(tokens))
    torch.testing.assert_close(torch.stack(trace.attention).tril().sum(-1), torch.ones(3, 2, 2, 9))


def test_one_seed_gives_two_architectures_the_same_shared_weights():
    plain, gated = (
        Transformer(tiny_spec("gated", residual=kind), seed=3).state_dict() for kind in ("standard", "gated")
    )
    assert len(gated) > len(plain) and all(torch.equal(weight, gated[name]) for name, weight in plain.items())


def test_positions_past_the_context_are_a_clear_error():
    model = random_model(spec := tiny_spec("bark"))
    with pytest.raises(UserError, match="0 to 32 do not fit"):
        model(random_tokens(spec, 1, 33))
    with pytest.raises(UserError, match="5 more do not fit"):
        model(random_tokens(spec, 1, 5), cache=Cache(spec, capacity=4))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer": 2}, "Did you mean 'layers'"),
        ({"residual": "gatd"}, "residual cannot be 'gatd'"),
        ({"heads": 3}, "width 64 is not a multiple of heads 3"),
        ({"heads": 100}, "width 64 is not a multiple of heads 100"),
        ({"heads": 0}, "heads cannot be 0"),
        ({"heads": 4, "kv_heads": 3}, "not a multiple of kv_heads"),
        ({"width": 6, "heads": 2}, "head_size is 3"),
        ({"tied": True, "output_vocab_size": 9}, "tied head"),
        ({"dropout": 1}, "dropout"),
    ],
)
def test_misspelt_and_impossible_settings_are_errors(settings, message):
    with pytest.raises(UserError, match=message):
        tiny_spec(**settings)


def test_parameter_counts_are_the_published_ones():
    gpt2 = make_spec("gpt2", vocab_size=50257, context=1024, layers=12, width=768, heads=12)
    assert (gpt2.num_parameters(), gpt2.num_parameters(non_embedding=True)) == (124_439_808, 85_056_000)


@pytest.mark.parametrize(("residual", "size"), [("full", 4), ("block", 2), ("block", 4), ("block", 9)])
def test_with_zero_queries_attention_over_depth_is_the_standard_residual(residual, size):
    spec = tiny_spec(norm_eps=1e-12)
    standard, tokens = random_model(spec), random_tokens(spec, 2, 9)
    model = Transformer(spec.replace(residual=residual, block_size=size))
    assert all(
        name.startswith("residual.") for name in model.load_state_dict(standard.state_dict(), strict=False).missing_keys
    )
    torch.testing.assert_close(model(tokens), standard(tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("residual", ["full", "block", "delta"])
def test_attention_over_depth_follows_its_formula(residual):
    spec = tiny_spec(residual=residual, block_size=4)
    model, x, size = random_model(spec), torch.randn(2, 5, 64), 4 if residual == "block" else 1
    functions = [lambda h, shift=shift: torch.sin(h + shift) for shift in range(6)]

    def mix(index, sources):
        if len(sources) < 2:
            return sum(sources)
        mixer, values = model.residual.mixers[str(index)], torch.stack(sources)
        keys = values / (values.square().mean(-1, keepdim=True) + spec.norm_eps).sqrt() * mixer.weight
        return ((keys @ mixer.probe).softmax(0)[..., None] * values).sum(0)

    def reading(index, outputs):
        if residual == "delta":
            return x + sum(outputs) + (mix(index, outputs) if index < 6 else 0)
        return mix(index, [x, *(sum(outputs[at : at + size]) for at in range(0, index, size))])

    outputs = []
    for index, function in enumerate(functions):
        outputs.append(function(reading(index, outputs)))
    sublayers = [Sublayer(lambda h: h, function, 0.0, False, None) for function in functions]
    torch.testing.assert_close(model.residual(x, sublayers, None), reading(6, outputs), atol=1e-4, rtol=1e-4)
