"""GGUF files in and out, against stock llama.cpp."""

from collections import Counter
from dataclasses import replace

import gguf
import numpy as np
import pytest
import tokenizers
from helpers import english, optional, random_weights, tiny_checkpoint, tiny_spec

import lmkiln
from lmkiln.core.tokenizer import SpecialTokens, Tokenizer
from lmkiln.formats import gguf_writer
from lmkiln.formats.gguf_writer import write_gguf
from lmkiln.formats.huggingface_tokenizer import sentencepiece_decoder, set_frame, wordpiece_backend
from lmkiln.formats.pre_tokenizers import PRE_TOKENIZERS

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
    assert precision == "int4" or 0 < np.linalg.norm(original - ours) < tolerance * np.linalg.norm(ours)


def test_four_bit_weights_are_those_that_llama_cpp_would_make(exported, tmp_path):
    exported("llama", "int4", mlp_width=256)
    (tmp_path / "model.gguf").rename(tmp_path / "ours.gguf")
    exported("llama", mlp_width=256)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    assert llama_cpp.llama_model_quantize(bytes(tmp_path / "model.gguf"), bytes(tmp_path / "q.gguf"), settings) == 0
    ours, theirs = (lmkiln.formats.open_checkpoint(tmp_path / name).weights for name in ("ours.gguf", "q.gguf"))
    for name in (name for name in ours if name.startswith("layers.")):
        np.testing.assert_array_equal(ours[name], theirs[name])


def test_llama_cpp_gives_our_token_ids(exported, tokenizer, tmp_path):
    exported("kiln")
    peer, again = open_in_llama_cpp(tmp_path / "model.gguf"), lmkiln.load(tmp_path / "model.gguf").tokenizer
    for text in [*TEXTS, english(3000), "a <|endoftext|> b"]:
        assert peer.tokenize(text.encode()) == tokenizer.encode(text) == again.encode(text)
    assert (again.special_tokens.ends, again.named_tokens()) == (
        tokenizer.special_tokens.ends,
        tokenizer.named_tokens(),
    )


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

    monkeypatch.setattr(gguf_writer, "write_tokenizer", add_tokenizer)
    exported("llama")
    peer, ours = open_in_llama_cpp(tmp_path / "model.gguf"), lmkiln.load(tmp_path / "model.gguf").tokenizer
    for text in [*TEXTS, english(3000)]:
        assert ours.encode(text, framed=True) == peer.tokenize(text.encode())
        assert ours.decode(ours.encode(text)) == text


def rewritten(path, out, changes, **splitting):
    """The file again, through the gguf package, with other metadata. None takes a key out."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(out, reader.fields["general.architecture"].contents(), **splitting)
    for key, field in reader.fields.items():
        if key not in changes and key != "general.architecture" and not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), *field.types)
    kinds = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in changes.items():
        if value is not None:
            kinds[type(value)](key, value)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


@pytest.mark.parametrize(("pooling", "causal"), [(3, True), (1, False), (2, False)])
def test_an_embedder_gives_llama_cpps_vectors(pooling, causal, exported, tmp_path):
    exported("qwen3")
    changes = {"qwen3.pooling_type": pooling, "tokenizer.ggml.add_eos_token": True, "qwen3.attention.causal": causal}
    path = rewritten(tmp_path / "model.gguf", tmp_path / "embedder.gguf", changes)
    expected = open_in_llama_cpp(path, embedding=True).embed("The class of an object")
    np.testing.assert_allclose(lmkiln.load(path, precision="f32").embed("The class of an object"), expected, atol=0.01)
    if causal:
        lmkiln.export(path, tmp_path / "again.gguf", format="gguf")
        assert open_in_llama_cpp(tmp_path / "again.gguf", embedding=True).embed("The class of an object") == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"llama.logit_scale": 0.5},
        {"llama.attention.scale": 0.1},
        {"llama.pooling_type": 4},
        {"general.type": "adapter"},
        {"general.sampling.mirostat": 2},
        {"tokenizer.ggml.remove_extra_whitespaces": True},
        {"tokenizer.ggml.pre": "superbpe"},
    ],
    ids=str,
)
def test_metadata_that_is_not_implemented_is_refused_by_name(changes, exported, tmp_path):
    exported("llama", layers=1)
    with pytest.raises(lmkiln.UserError, match=next(iter(changes))):
        lmkiln.load(rewritten(tmp_path / "model.gguf", tmp_path / "other.gguf", changes))


def test_a_model_in_several_files_opens_by_any_of_them(exported, tmp_path):
    expected = exported("llama").logits(TOKENS)
    rewritten(tmp_path / "model.gguf", tmp_path / "split.gguf", {"general.author": "A note"}, split_max_tensors=12)
    first, second, third = sorted(tmp_path.glob("split-*"))
    for part in (first, third):
        np.testing.assert_allclose(lmkiln.load(part, precision="f32").logits(TOKENS), expected, atol=1e-5)
    second.unlink()
    with pytest.raises(lmkiln.UserError, match=r"00002-of-00003\.gguf does not exist"):
        lmkiln.load(first)


def test_end_tokens_are_llama_cpps_also_where_no_key_lists_them(exported, tmp_path):
    exported("llama", layers=1)
    path = rewritten(tmp_path / "model.gguf", tmp_path / "other.gguf", {"lmkiln.end_token_ids": None})
    peer = open_in_llama_cpp(path)
    theirs = {token for token in range(520) if llama_cpp.llama_vocab_is_eog(peer._model.vocab, token)}
    assert set(lmkiln.load(path).tokenizer.special_tokens.ends) == theirs == {0, 2}


def test_every_pre_tokenizer_that_we_know_by_name_gives_llama_cpps_ids(tmp_path):
    """The vocabulary's merges cross every kind of boundary, so that a wrong split shows in the ids."""
    texts = [
        *TEXTS,
        "camelCaseWord HTMLParser's 1234567 a/b//\nc (x+y)=$5.00, `q`|~ 你好。こんにちは 한국어 Привет,мир!  \n",
    ]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [text[at : at + size] for text in texts for size in (2, 3, 4) for at in range(len(text))]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"]
    )
    backend.train_from_iterator(pieces, trainer)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    spec = tiny_spec("llama", vocab_size=900, layers=1)
    write_gguf(tiny_checkpoint(spec, Tokenizer(backend)), tmp_path / "model.gguf", "f32")
    results = set()
    for name in PRE_TOKENIZERS:
        changes = {"tokenizer.ggml.pre": name, "tokenizer.ggml.add_bos_token": None}
        path = rewritten(tmp_path / "model.gguf", tmp_path / f"{name}.gguf", changes)
        peer, ours = open_in_llama_cpp(path, vocab_only=True), lmkiln.formats.open_tokenizer(path)
        expected = [peer.tokenize(text.encode()) for text in texts]
        assert [ours.encode(text, framed=True) for text in texts] == expected, name
        results.add(str(expected))
    assert len(results) >= 14


def of_another_kind(kind):
    """Gemma's and Llama 2's BPE with a merge for every split of a piece, XLM-RoBERTa's Unigram, or BERT's WordPiece."""
    special, corpus = ["<pad>", "<s>", "</s>", "<unk>"], english(50_000).splitlines()
    if kind == "wordpiece":
        backend = wordpiece_backend({}, "<unk>")
        trainer = tokenizers.trainers.WordPieceTrainer(vocab_size=500, special_tokens=special, show_progress=False)
    else:
        backend = tokenizers.Tokenizer(tokenizers.models.Unigram())
        backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
        options = {"vocab_size": 400, "special_tokens": special, "unk_token": "<unk>", "show_progress": False}
        trainer = tokenizers.trainers.UnigramTrainer(**options)
    backend.train_from_iterator(corpus, trainer)
    if kind in ("gemma", "llama"):
        pieces = sorted(backend.get_vocab(), key=backend.token_to_id)
        ids = {piece: token for token, piece in enumerate([*pieces, *(f"<0x{byte:02X}>" for byte in range(256))])}
        splits = [(piece[:at], piece[at:]) for piece in pieces[4:] for at in range(1, len(piece))]
        backend = tokenizers.Tokenizer(
            tokenizers.models.BPE(ids, [pair for pair in splits if set(pair) <= ids.keys()], byte_fallback=True)
        )
        steps = [tokenizers.normalizers.Prepend("▁")] * (kind == "llama") + [tokenizers.normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.decoder = (
            tokenizers.normalizers.Sequence(steps),
            sentencepiece_decoder(kind == "llama"),
        )
        backend.add_special_tokens(special)
    set_frame(backend, ["<s>"], [] if kind in ("gemma", "llama") else ["</s>"])
    named = {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "</s>", "unk_token": "<unk>"}
    return Tokenizer(backend, SpecialTokens(start=1, ends=(2,), named=named))


@pytest.mark.parametrize("kind", ["gemma", "llama", "unigram", "wordpiece"])
def test_other_kinds_of_vocabulary_give_llama_cpp_our_ids(kind, tmp_path):
    tokenizer = of_another_kind(kind)
    write_gguf(tiny_checkpoint(tiny_spec("llama", vocab_size=700), tokenizer), tmp_path / "m.gguf", "f32")
    peer, again = open_in_llama_cpp(tmp_path / "m.gguf", vocab_only=True), lmkiln.load(tmp_path / "m.gguf").tokenizer
    for text in [" ".join(english(3000).split()), "The Class, of 1234 things", *TEXTS * (kind in ("gemma", "llama"))]:
        assert peer.tokenize(text.encode()) == tokenizer.encode(text, framed=True) == again.encode(text, framed=True)
