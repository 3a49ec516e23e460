import shutil
import wave
from functools import partialmethod

import bark
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lmkiln
from lmkiln.speech import sentences, stages
from lmkiln.speech.speaker import Speaker

TEXT = "Hello there"
IDS = [900 * (ord(letter) - 32) for letter in TEXT]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = bark.random_bark(), tmp_path_factory.mktemp("bark")
    bark.save_as_transformers(model, folder / "transformers")
    (folder / "suno").mkdir()
    bark.save_as_suno(model, folder / "suno")
    shutil.copy(folder / "transformers" / "tokenizer.json", folder / "suno")
    np.savez(folder / "voice.npz", **{name: array.astype(np.uint16) for name, array in bark.random_voice().items()})
    (folder / "transformers/speaker_embeddings/v2").mkdir(parents=True)
    for name, array in bark.random_voice().items():
        np.save(folder / f"transformers/speaker_embeddings/v2/some_one_{name}.npy", array)
    return model, folder


@pytest.fixture
def brief(monkeypatch):
    """Random weights seldom end a text by themselves."""
    monkeypatch.setattr(Speaker, "codes", partialmethod(Speaker.codes, steps=20))


@pytest.mark.parametrize("voiced", [False, True])
def test_greedy_tokens_and_the_waveform_are_those_of_transformers_across_all_windows(saved, voiced):
    model, folder = saved
    meaning, codes = bark.their_codes(model, IDS, bark.random_voice() if voiced else None, steps=768)
    assert codes.shape[1] > 1024 and len(set(meaning)) > 20
    for layout, voice in (("transformers", "v2/some_one"), ("suno", folder / "voice.npz")):
        speaker = lmkiln.load_speaker(folder / layout, codec=str(folder / "suno/codec") if layout == "suno" else None)
        speech = speaker.speak(TEXT, voice if voiced else None, temperature=0, fine_temperature=0)
        for ours, theirs in zip(speech.codes[0], (meaning, codes[:2], codes), strict=True):
            np.testing.assert_array_equal(ours, theirs)
        np.testing.assert_allclose(speech.samples, model.codec_decode(torch.tensor(codes)[None])[0], atol=1e-4)


def test_biased_models_load_and_a_likely_end_stops_the_text(tmp_path):
    model = bark.random_bark(bias=True)
    model.semantic.lm_head.weight[10_000] = (
        0.97 * model.semantic.lm_head.weight[bark.their_codes(model, IDS, None, 30)[0][-1]]
    )
    model.semantic.lm_head.weight *= 3
    bark.save_as_transformers(model, tmp_path)
    meaning, _ = bark.their_codes(model, IDS, None, 768)
    speech = lmkiln.load_speaker(tmp_path).speak(TEXT, temperature=0)
    assert speech.codes[0].semantic.tolist() == meaning.tolist() and len(meaning) < 768


def test_the_stage_that_can_sample_itself_is_fitted_to_int4(saved, brief):
    speech = lmkiln.speak("Hello.", seed=3, model=saved[1] / "transformers", precision="int4")
    assert len(speech.samples) and np.isfinite(speech.samples).all()


def test_long_text_keeps_the_voice_of_its_first_piece_and_a_seed_repeats(saved, brief, cli, tmp_path, monkeypatch):
    voices, semantic, text = [], stages.semantic, "This sentence is about as long as most are. " * 9
    monkeypatch.setattr(stages, "semantic", lambda *arguments: voices.append(arguments[2]) or semantic(*arguments))
    options = {"model": saved[1] / "transformers", "precision": "int8"}
    speech = lmkiln.speak(text, seed=3, **options)
    assert voices[0] is stages.SILENT and voices[1] is voices[2] is speech.codes[0]
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    assert cli("speak", text, "--seed", 3, "--out", tmp_path / "a.wav", *flags)[0] == 0
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert file.getframerate() == 24_000
        np.testing.assert_allclose(
            np.frombuffer(file.readframes(10**9), "<i2") / 32767, speech.samples.clip(-1, 1), atol=1e-4
        )
    assert not np.array_equal(lmkiln.speak(text, seed=4, **options).samples, speech.samples)


@given(
    st.lists(
        st.sampled_from(["One two three. ", "word ", "a, ", "你好，世界。", "12345", "x" * 90, "\n\n"]), max_size=60
    ).map("".join)
)
def test_splitting_loses_nothing_and_every_piece_is_short(text):
    pieces = sentences.split(text)
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(0 < len(piece) + 3 * piece.count("你") <= 170 for piece in pieces)


def test_text_is_split_between_sentences():
    assert [piece[-5:] for piece in sentences.split("A sentence, with a clause, that runs on a while. " * 7)] == [
        "hile."
    ] * 3


def test_a_bad_voice_or_model_is_a_clear_error(saved, tmp_path):
    speaker = lmkiln.load_speaker(saved[1] / "transformers")
    np.savez(tmp_path / "wide.npz", **bark.random_voice() | {"fine_prompt": np.full((8, 9), 5000)})
    np.savez(tmp_path / "pickled.npz", **bark.random_voice() | {"fine_prompt": np.array([print])})
    for voice, message in (("wide.npz", "below 1024"), ("pickled.npz", "allow_pickle"), ("none.npz", "does not exist")):
        with pytest.raises(lmkiln.UserError, match=message):
            speaker.speak(TEXT, tmp_path / voice)
    with pytest.raises(lmkiln.UserError, match="not a Bark model"):
        lmkiln.load_speaker(tmp_path)
