"""GGUF files in and out, against stock llama.cpp."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from helpers import english, optional, random_weights, tiny_checkpoint, tiny_spec

import lmkiln
from lmkiln.formats import gguf_writer
from lmkiln.formats.gguf_writer import write_gguf
from lmkiln.tokenizer import Tokenizer

llama_cpp = optional("llama_cpp")

TEXTS = ["It's 12345  Việt\n\n你好", " हिन्दी ภาษาไทย 🐕\t\r\n  x", "I'LL go...\n\n  def f(x):\n    return x_1  "]
TOKENS = np.random.default_rng(0).integers(512, size=64).tolist()


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train([english(50_000), *TEXTS * 30], 512)


@pytest.fixture
def exported(tokenizer, tmp_path):
    def run(preset, precision="f32", **settings):
        spec = tiny_spec(preset, **{"vocab_size": 520, "context": 64, "width": 128, "heads": 8} | settings)
        checkpoint = tiny_checkpoint(spec, tokenizer, random_weights(spec))
        write_gguf(checkpoint, tmp_path / "model.gguf", precision)
        return lmkiln.Model(checkpoint, replace(lmkiln.load(tmp_path / "model.gguf").runtime, precision="f32"))

    return run


def open_in_llama_cpp(path, **options):
    return llama_cpp.Llama(str(path), n_ctx=64, verbose=False, n_threads=1, n_threads_batch=1, **options)


def their_logits(path):
    exact = llama_cpp.GGML_TYPE_F32
    peer = open_in_llama_cpp(path, logits_all=True, type_k=exact, type_v=exact)
    peer.eval(TOKENS)
    return np.array(peer.scores[: len(TOKENS)])


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        *((preset, {"kv_heads": count}) for preset in ("kiln", "llama") for count in (1, 2, 8)),
        ("llama", {"bias": True, "tied": False, "head_size": 32}),
        ("llama", {"rotary_divisors": [1, 1, 1, 2, 3, 8, 8, 8]}),
        ("llama", {"qkv_bias": True}),
        ("qwen3", {"head_size": 32}),
        ("gpt2", {}),
        ("gpt2", {"bias": False, "tied": False}),
    ],
)
def test_llama_cpp_and_our_reader_give_our_logits(exported, preset, settings, tmp_path):
    expected = exported(preset, **settings).logits(TOKENS)
    # llama.cpp takes GELU from a table of float16 values.
    np.testing.assert_allclose(their_logits(tmp_path / "model.gguf"), expected, atol=1e-2 if preset == "gpt2" else 1e-4)
    np.testing.assert_allclose(
        lmkiln.load(tmp_path / "model.gguf", precision="f32").logits(TOKENS), expected, atol=1e-5
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("f16", 0.005), ("bf16", 0.03), ("int8", 0.05), ("int4", 0.06)])
def test_smaller_formats_mean_the_same_to_llama_cpp_and_to_us(exported, precision, tolerance, tmp_path):
    original = exported("llama", precision).logits(TOKENS)
    ours = lmkiln.load(tmp_path / "model.gguf", precision="f32").logits(TOKENS)
    assert np.linalg.norm(their_logits(tmp_path / "model.gguf") - ours) < tolerance * np.linalg.norm(ours)
    assert 0 < np.linalg.norm(original - ours) < (0.4 if precision == "int4" else tolerance) * np.linalg.norm(ours)


def test_llama_cpp_gives_our_token_ids(exported, tokenizer, tmp_path):
    exported("kiln")
    peer, again = open_in_llama_cpp(tmp_path / "model.gguf"), lmkiln.load(tmp_path / "model.gguf").tokenizer
    for text in [*TEXTS, english(3000), "a <|endoftext|> b"]:
        assert peer.tokenize(text.encode()) == tokenizer.encode(text) == again.encode(text)
    assert again.markers == tokenizer.markers


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_tokenizers_survive_the_trip(name, tmp_path):
    tokenizer = lmkiln.formats.open_tokenizer(name)
    write_gguf(tiny_checkpoint(tiny_spec("llama", vocab_size=tokenizer.size), tokenizer), tmp_path / "m.gguf", "int8")
    peer, again = open_in_llama_cpp(tmp_path / "m.gguf"), lmkiln.load(tmp_path / "m.gguf").tokenizer
    for text in [*TEXTS, english(3000)]:
        assert peer.tokenize(text.encode()) == tokenizer.encode(text) == again.encode(text)


def test_what_llama_cpp_would_run_differently_is_refused(exported, tmp_path):
    with pytest.raises(lmkiln.UserError, match="mlp is gelu,"):
        exported("bark")
    assert not list(tmp_path.iterdir())


def test_a_damaged_file_gets_a_clear_error(exported, tmp_path):
    exported("kiln", layers=1)
    whole, random = (tmp_path / "model.gguf").read_bytes(), np.random.default_rng(0)
    for length in [0, 3, 20, 500, 5000, len(whole) - 40]:
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        with pytest.raises(lmkiln.UserError, match=r"cut\.gguf cannot be read as GGUF"):
            lmkiln.load(tmp_path / "cut.gguf")
    refused = 0
    for place in [*range(0, 900, 7), *random.integers(900, whole.index(b"output_norm"), 60)]:
        (tmp_path / "bad.gguf").write_bytes(whole[:place] + bytes([whole[place] ^ 0x8B]) + whole[place + 1 :])
        try:
            lmkiln.formats.open_checkpoint(tmp_path / "bad.gguf")
        except lmkiln.UserError:
            refused += 1
    assert refused > 60


def test_a_file_that_llama_cpp_quantised_means_the_same_to_us(exported, tmp_path):
    exported("llama", width=256, mlp_width=256, layers=2)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    assert llama_cpp.llama_model_quantize(bytes(tmp_path / "model.gguf"), bytes(tmp_path / "k.gguf"), settings) == 0
    ours = lmkiln.load(tmp_path / "k.gguf", precision="f32").logits(TOKENS)
    assert np.linalg.norm(their_logits(tmp_path / "k.gguf") - ours) < 0.06 * np.linalg.norm(ours)


def test_a_sentencepiece_vocabulary_gives_llama_cpps_ids(exported, tmp_path, monkeypatch):
    words = ["▁" + word for word in english(3000).split()]
    parts = Counter(word[at : at + size] for word in words for size in (2, 3, 4) for at in range(len(word) - size + 1))
    pieces = [*sorted(set("".join(words))), *(part for part, _ in parts.most_common())][: 520 - 259]

    def add_tokenizer(writer, *_):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces])
        writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(pieces)])
        writer.add_token_scores([-float(token) for token in range(520)])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)

    monkeypatch.setattr(gguf_writer, "_add_tokenizer", add_tokenizer)
    exported("llama")
    peer, ours = open_in_llama_cpp(tmp_path / "model.gguf"), lmkiln.load(tmp_path / "model.gguf").tokenizer
    for text in [*TEXTS, english(3000)]:
        assert ours.encode(text, framed=True) == peer.tokenize(text.encode())
        assert ours.decode(ours.encode(text)) == text
