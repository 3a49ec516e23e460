"""State dicts of the presets' original implementations. The fixtures hold random weights and their outputs."""

import numpy as np
import pytest
import tokenizers
import torch

import lmkiln
from lmkiln.core.executor import Chunk
from lmkiln.nn import Cache, Trace, Transformer

CASES = {
    "rotary": ("rotary", {"heads": 2}),
    "gated_standard": ("gated", {"heads": 2}),
    "gated_gated": ("gated", {"heads": 2, "block_size": 4}),
    "bark": ("bark", {"heads": 2}),
    "bark_unbiased": ("bark", {"heads": 2}),
}


@pytest.fixture
def imported(fixtures, tmp_path):
    letters = tokenizers.models.BPE({chr(97 + index): index for index in range(24)}, [])
    tokenizers.Tokenizer(letters).save(str(tmp_path / "tokenizer.json"))

    def run(case, edit=lambda state: state, settings=None):
        recorded = {name: torch.tensor(array) for name, array in np.load(fixtures / f"{case}.npz").items()}
        state = {name[6:]: tensor.float() for name, tensor in recorded.items() if name.startswith("state/")}
        torch.save(edit(state), tmp_path / "state.pt")
        preset, needed = CASES[case]
        options = {
            "preset": preset,
            "tokenizer": tmp_path / "tokenizer.json",
            "model": needed if settings is None else settings,
        }
        lmkiln.import_model(tmp_path / "state.pt", tmp_path / "model", **options)
        model = lmkiln.load(tmp_path / "model", precision="f32")
        return model, Transformer.from_weights(model.spec, model.checkpoint.weights).eval(), recorded

    return run


def assert_close(actual, expected):
    np.testing.assert_allclose(torch.as_tensor(actual).detach(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_both_executors_give_the_recorded_logits(imported, case):
    model, module, recorded = imported(case)
    assert_close(module(recorded["tokens"]), recorded["logits"])
    assert_close(model.logits(recorded["tokens"][1].tolist()), recorded["logits"][1])


def test_rotary_attention_maps_and_smoothed_loss(imported):
    model, module, recorded = imported("rotary")
    module(recorded["tokens"], trace=(trace := Trace()))
    assert_close(torch.stack(trace.attention), recorded["attention"])
    assert_close(module.loss(recorded["tokens"], recorded["tokens"].flip(1), label_smoothing=0.1), recorded["loss"])
    assert model.checkpoint.manifest.sampling.repetition_penalty == 1.3


@pytest.mark.parametrize("case", ["bark", "bark_unbiased"])
def test_bark_merged_prompt_cache_and_positions(imported, case):
    model, module, recorded = imported(case)
    embedded = module.embed(recorded["long_tokens"]).detach()
    merged = torch.cat([embedded[:, :256] + embedded[:, 256:512], embedded[:, 512:]], dim=1)
    cache = Cache(model.spec, batch=2)
    first = module(embeddings=merged, cache=cache)[:, -1:]
    assert_close(torch.cat([first, module(recorded["new_tokens"], cache=cache)], dim=1), recorded["merged_logits"])
    assert_close(module(recorded["tokens"], positions=recorded["positions"])[:, -1:], recorded["positioned_logits"])
    with model.scheduler.exclusive() as executor:
        executor.run([Chunk(merged[0].numpy(), own := executor.new_cache(270))])
        assert_close(
            executor.run([Chunk(recorded["new_tokens"][0].tolist(), own, 3)]), recorded["merged_logits"][0, 1:]
        )


def test_wrapped_names_and_stored_arguments_are_understood(imported):
    def wrap(state):
        model = {f"module._orig_mod.{name}": tensor for name, tensor in state.items()}
        return {"model": model, "model_args": {"n_head": 2}, "best_val_loss": np.float64(1.5)}

    _, module, recorded = imported("bark", wrap, settings={})
    assert_close(module(recorded["tokens"]), recorded["logits"])


def without(name):
    return lambda state: {key: tensor for key, tensor in state.items() if key != name}


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a file ran its code",)


@pytest.mark.parametrize(
    ("case", "edit", "settings", "message"),
    [
        ("rotary", without("transformer.h.1.mlp.w3.weight"), None, r"lacks the tensor transformer\.h\.1\.mlp\.w3"),
        ("rotary", lambda state: state | {"extra.weight": torch.ones(1)}, None, r"extra\.weight"),
        ("rotary", dict, {}, r"--model\.heads"),
        ("rotary", dict, {"heads": 4}, "has shape"),
        ("gated_gated", dict, {"heads": 2}, r"--model\.block_size"),
        ("gated_gated", dict, {"heads": 2, "block_size": 4, "residual": "standard"}, "no place for"),
        ("bark", lambda state: state | {"trap": Trap()}, None, "never loads"),
    ],
)
def test_what_is_missing_or_inconsistent_is_named(imported, tmp_path, case, edit, settings, message):
    with pytest.raises(lmkiln.UserError, match=message):
        imported(case, edit, settings)
    assert not (tmp_path / "model").exists()
