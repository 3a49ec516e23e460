import json
import random

import numpy as np
import pytest
import tokenizers
from helpers import english, tiny_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.core.tokenizer import Tokenizer
from lmkiln.readers import token_stream
from lmkiln.readers.records import END
from lmkiln.readers.sources import Source
from lmkiln.training.data import corpus, tokenizing
from lmkiln.training.data.batches import TextBatches

AWKWARD = st.lists(
    st.sampled_from([*"ab1 \n\t.'(;=sé你\u00a0\u3000\u0301\u2028\x85à", "  ", "the", "<|endoftext|>"])
).map("".join)


def corpus_of(path, text, **options):
    path.write_text(text, encoding="utf-8")
    source = Source.find(path)
    return corpus.read_corpus(source, source.fingerprint(), **options)


@pytest.fixture(scope="module")
def awkward_tokenizer():
    choose = random.Random(0).choices
    return Tokenizer.train(["".join(choose([*"ab1  \n\t.'(;=sé你\u00a0\u3000\u0301à"], k=50_000))], 900)


@given(documents=st.lists(AWKWARD, max_size=4), block=st.sampled_from([150, 1000]))
@settings(max_examples=200)
def test_encoding_by_words_and_blocks_gives_each_documents_own_ids(awkward_tokenizer, documents, block):
    pieces = [piece for document in documents for piece in (*(letter.encode() for letter in document), END)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_stream, "BLOCK_BYTES", block)
        actual = [token for part in token_stream.encode_stream(awkward_tokenizer, pieces) for token in part]
    assert actual == [token for document in documents for token in (*awkward_tokenizer.encode(document), -1)]


def test_a_trained_tokenizer_spells_anything_in_one_form_and_special_tokens_stay_text():
    tokenizer = Tokenizer.train(["abc"], 1000)
    assert tokenizer.encode("b\u1ec7nh") == tokenizer.encode("be\u0323\u0302nh")
    for text in ("a?é", "one <|endoftext|> two"):
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode("<|endoftext|>", special=True) == [0]


def test_scored_text_counts_true_bytes_and_no_special_tokens():
    text = token_stream.ScoredText.of(tiny_tokenizer(), ["Việt 🐕".encode(), END, b"<|endoftext|>", END])
    assert text.size == 11 + 13
    assert tiny_tokenizer().decode(text.tokens[text.counted].tolist()) == "Việt 🐕<|endoftext|>"
    assert text.tokens[~text.counted].tolist() == [0, 0]


def test_wide_ids_are_stored_unchanged(tmp_path):
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"a": 65535, "b": 65536, "c": 119546, "</s>": 1}, "</s>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    text = corpus_of(tmp_path / "a.txt", "a b c")
    assert tokenizing.training_tokens(text, np.ones(1, bool), Tokenizer(backend)).tolist() == [65535, 65536, 119546, 1]


@pytest.mark.parametrize("form", ["documents", "paragraphs", "twice over"])
def test_duplicates_are_never_on_both_sides(form, tmp_path):
    random_ = random.Random(0)
    words = english(100_000).split()
    texts = [" ".join(random_.choices(words, k=30)) for _ in range(3000)]
    rows = texts * 2 if form == "twice over" else random_.sample(texts + texts[:1500], 4500)
    if form == "documents":
        text = corpus_of(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    else:
        text = corpus_of(tmp_path / "a.txt", "\n\n".join(rows))
    held_out = text.held_out()
    validation, training = (b"".join(tokenizing.unseen_text(text, held_out, ~held_out)), b"".join(text.read(~held_out)))
    validated = [each.encode() for each in texts if each.encode() in validation]
    assert len(validated) > 10
    assert not any(each in training for each in validated)


def test_a_corpus_holds_its_text_exactly_and_is_cached_by_content(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_BLOCK_BYTES", 20_000)
    text = english(60_000) + "ệ" * 30_000
    first = corpus_of(tmp_path / "a.txt", text)
    everything = np.ones(len(first.hashes), bool)
    assert b"".join(first.read(everything)) == text.encode() + END
    assert all(text.encode()[:end].decode() for end in first.bounds[1:])
    assert corpus_of(tmp_path / "b.txt", text).path == first.path != corpus_of(tmp_path / "a.txt", text + ".").path
    first.path.write_bytes(first.path.read_bytes().replace(b"the", b"xxx"))
    assert b"".join(corpus_of(tmp_path / "a.txt", text).read(everything)) == text.encode() + END


def test_a_read_that_ran_out_of_time_can_be_repeated(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_BLOCK_BYTES", 20_000)
    monkeypatch.setenv("LMKILN_CACHE", str(tmp_path / "cache"))
    hurried = corpus_of(tmp_path / "a.txt", english(90_000), deadline=0)
    hurried.path.unlink()
    assert not hurried.complete and 0 < hurried.size <= 20_000
    assert (corpus_of(tmp_path / "a.txt", english(90_000), limit=hurried.size).hashes == hurried.hashes).all()


@pytest.mark.parametrize("short_start", [False, True])
def test_a_pass_predicts_every_token_once(short_start):
    batches = TextBatches(np.arange(1600), tiny_tokenizer(), 16, 5, seed=0, short_start=short_start)
    first, second = ([batches.at(step, 0.0) for step in steps] for steps in (range(20), range(20, 40)))
    for epoch in (first, second):
        assert sorted(np.concatenate([batch.fields["targets"].ravel() for batch in epoch])) == list(range(1600))
        assert all((batch.fields["targets"] == (batch.tokens + 1) % 1600).all() for batch in epoch)
    assert {batch.tokens.shape[1] for batch in first} == ({4, 16} if short_start else {16})
    assert (first[0].tokens != second[0].tokens).any()


def test_noise_respells_the_targets_without_changing_their_text():
    tokenizer, text = tiny_tokenizer(), "The fox sees the dog. " * 50
    batch = TextBatches(np.array(tokenizer.encode(text)), tokenizer, 32, 8, seed=0, noise=0.4).at(0, 0.0)
    assert all(tokenizer.decode(row) in text for row in batch.fields["targets"].tolist())
    assert not set(batch.fields["targets"].ravel()) <= set(tokenizer.encode(text))
    assert 0.05 < (batch.tokens[:, 1:] != batch.fields["targets"][:, :-1]).mean() < 0.3


def test_what_was_left_out_is_counted_again_when_the_cache_is_used(tmp_path, caplog, monkeypatch):
    (tmp_path / "a.csv").write_text("id,text\n1,some words\n2,\n")
    source = Source.find(tmp_path / "a.csv")
    corpus.read_corpus(source, source.fingerprint())
    monkeypatch.setattr(corpus, "stream_documents", None)
    corpus.read_corpus(source, source.fingerprint())
    assert caplog.text.count("Left out 1 row") == 2


@pytest.mark.parametrize("unit", ['{"a":1,"b":[2,3]}', "f(a);x=1;", "你你你。\n", "ab1é"])
def test_text_without_spaces_reaches_the_tokenizer_in_small_batches(awkward_tokenizer, unit, monkeypatch):
    text, sizes, encode_all = unit * (1_500_000 // len(unit.encode())), [], Tokenizer.encode_all

    def measured(self, texts, **options):
        sizes.append(sum(len(each.encode()) for each in texts))
        return encode_all(self, texts, **options)

    monkeypatch.setattr(Tokenizer, "encode_all", measured)
    tokens = np.concatenate(list(token_stream.encode_stream(awkward_tokenizer, [text.encode()])))
    assert max(sizes) < 800_000 and awkward_tokenizer.decode(tokens.tolist()) == text
