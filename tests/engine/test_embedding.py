import json

import numpy as np
import pytest
import torch
import transformers
from helpers import edit_json, random_model, random_tokens, tiny_model
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel, BertTokenizer

import lmkiln


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(("preset", "causal"), [("rotary", True), ("gpt2", False)])
def test_a_vector_is_the_mean_final_state_whatever_is_read_with_it(preset, causal, backend):
    model = tiny_model(preset, backend=backend, causal=causal, context=700)
    texts = [random_tokens(model.spec, length, seed=length).tolist() for length in (1, 20, 600, *range(2, 40))]
    expected = [random_model(model.spec).hidden(torch.tensor([text]))[0].mean(0).detach() for text in texts]
    np.testing.assert_allclose(model.embed(texts), expected, atol=1e-4)


def test_in_int8_a_vector_is_the_same_to_the_bit_alone_and_in_a_batch():
    model = tiny_model("gpt2", "int8", causal=False, context=200)
    texts = ["", "a", *("The fox sees the dog. " * count + str(count) for count in range(1, 16))]
    np.testing.assert_array_equal(model.embed(texts), [model.embed(text) for text in texts])
    assert model.embed([]).shape == (0, 64)


@pytest.mark.parametrize("mode", ["mean_tokens", "cls_token", "max_tokens"])
def test_a_sentence_encoder_follows_its_own_pooling_and_length(mode, tmp_path):
    torch.manual_seed(0)
    shape = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 70}
    bert = BertModel(BertConfig(vocab_size=300, max_position_embeddings=40, **shape)).eval().requires_grad_(False)
    for weight in bert.parameters():
        weight += 0.2 * torch.randn_like(weight)
    bert.save_pretrained(tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    stages = [
        {"type": f"sentence_transformers.models.{name}", "path": f"1_{name}"} for name in ("Pooling", "Normalize")
    ]
    files = {"modules.json": stages, "1_Pooling/config.json": {f"pooling_mode_{mode}": True}}
    for name, content in (files | {"sentence_bert_config.json": {"max_seq_length": 9}}).items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "tokenizer.json").write_text((tokenizer := tiny_model().tokenizer).to_json(), "utf-8")
    text = "The fox sees the dog, and the dog sees the fox."
    states = bert(torch.tensor([tokenizer.encode(text)[:9]])).last_hidden_state[0]
    expected = {"mean_tokens": states.mean(0), "cls_token": states[0], "max_tokens": states.amax(0)}[mode]
    np.testing.assert_allclose(
        lmkiln.load(tmp_path, precision="f32").embed(text, truncate=True), expected / expected.norm(), atol=1e-5
    )


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "length"), [("all-MiniLM-L6-v2", 256), ("paraphrase-multilingual-MiniLM-L12-v2", 128)]
)
def test_minilm_gives_the_vectors_of_transformers(name, length):
    name, texts = (
        f"sentence-transformers/{name}",
        ["How do I reset my card?", "Bệnh viện ở đâu?", "你好", "many words " * 300],
    )
    inputs = AutoTokenizer.from_pretrained(name)(
        texts, padding=True, truncation=True, max_length=length, return_tensors="pt"
    )
    states = AutoModel.from_pretrained(name)(**inputs).last_hidden_state.detach()
    expected = torch.nn.functional.normalize((states * inputs.attention_mask[..., None]).sum(1)).numpy()
    for precision, least in (("f32", 0.9999), ("int8", 0.995)):
        vectors = lmkiln.load(name, precision=precision).embed(texts, normalize=True, truncate=True)
        assert (vectors * expected).sum(1).min() > least


@pytest.fixture
def encoder(tmp_path):
    """A random sentence encoder that keeps case, saved by sentence-transformers itself."""
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"query passage : The the fox Fox sees dog .".split()]  # noqa: SIM905
    shape = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 70}
    bert = BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=40, initializer_range=0.3, **shape))
    bert.save_pretrained(tmp_path / "bert")
    BertTokenizer({word: at for at, word in enumerate(words)}, do_lower_case=False).save_pretrained(tmp_path / "bert")
    made = SentenceTransformer(str(tmp_path / "bert"), device="cpu")
    made.max_seq_length = 12
    made.save(str(tmp_path / "encoder"), create_model_card=False)
    return tmp_path / "encoder"


PROMPTS = {"query": "query: ", "document": "passage: "}


@pytest.mark.parametrize(
    "edits",
    [
        {"config_sentence_transformers.json": {"prompts": PROMPTS, "default_prompt_name": "query"}},
        {"config_sentence_transformers.json": {"prompts": PROMPTS, "truncate_dim": 20}},
        {"config_sentence_transformers.json": {"prompts": PROMPTS}, "1_Pooling/config.json": {"include_prompt": False}},
        {"sentence_bert_config.json": {"do_lower_case": True}},
        {"tokenizer_config.json": {"do_lower_case": True}},
    ],
    ids=lambda edits: "+".join(key for each in edits.values() for key in each),
)
def test_a_sentence_encoders_settings_give_the_vectors_of_sentence_transformers(edits, encoder):
    for name, changes in edits.items():
        edit_json(encoder / name, **changes)
    ours, theirs = lmkiln.load(encoder, precision="f32"), SentenceTransformer(str(encoder), device="cpu")
    texts = ["The Fox sees the dog.", "the fox"]
    np.testing.assert_allclose(ours.embed(texts), theirs.encode(texts), atol=1e-4)
    np.testing.assert_allclose(ours.embed(texts, prompt_name="query"), theirs.encode_query(texts), atol=1e-4)
    np.testing.assert_allclose(ours.embed(texts, prompt_name="document"), theirs.encode_document(texts), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}),
        ("1_Pooling/config.json", {"temperature": 2}),
        ("sentence_bert_config.json", {"query_length": 8}),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}),
    ],
)
def test_any_other_setting_of_a_sentence_encoder_is_refused_by_name(name, changes, encoder):
    edit_json(encoder / name, **changes)
    with pytest.raises(lmkiln.UserError, match=next(iter(changes))):
        lmkiln.load(encoder)


def test_a_long_text_counts_whole_as_the_mean_of_its_windows(encoder):
    edit_json(encoder / "config_sentence_transformers.json", prompts=PROMPTS, default_prompt_name="query")
    ours, theirs = lmkiln.load(encoder, precision="f32"), SentenceTransformer(str(encoder), device="cpu")
    parts = ["the fox sees the dog . the fox", "The Fox sees the Fox . the dog", "dog dog dog dog dog dog dog dog"]
    texts = ["fox", " ".join(parts[:2]), *[" ".join(parts)] * 40, "dog"]
    expected = [theirs.encode(each).mean(0) for each in (["fox"], parts[:2], *[parts] * 40, ["dog"])]
    np.testing.assert_allclose(ours.embed(texts), expected, atol=1e-4)
    np.testing.assert_allclose(ours.embed(texts, truncate=True), theirs.encode(texts), atol=1e-4)


def test_matching_gives_questions_the_query_prompt_and_stored_ones_the_other(encoder, tmp_path, monkeypatch):
    edit_json(encoder / "config_sentence_transformers.json", prompts={"query": "query: ", "passage": "passage: "})
    (tmp_path / "faq.csv").write_text("question,answer\nthe fox,Yes\n")
    model, read = lmkiln.load(encoder), []
    encode_all = model.tokenizer.encode_all
    monkeypatch.setattr(
        model.tokenizer, "encode_all", lambda texts, **how: (read.extend(texts), encode_all(texts, **how))[1]
    )
    lmkiln.load_faq(tmp_path / "faq.csv", embedder=model).match("the dog")
    assert {"passage: the fox", "query: the dog"} <= set(read)


@pytest.mark.parametrize("family", ["MPNet", "XLMRoberta", "Roberta"])
@pytest.mark.parametrize(("backend", "precision"), [(None, "f32"), ("torch", "f32"), (None, "int8")])
def test_encoders_give_transformers_states_for_short_and_long_texts(family, backend, precision, tmp_path):
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 70}
    config = getattr(transformers, f"{family}Config")(vocab_size=300, max_position_embeddings=202, **shape)
    theirs = getattr(transformers, f"{family}ForMaskedLM")(config).eval().requires_grad_(False)
    for name, weight in theirs.named_parameters():
        weight += (2 if "relative" in name else 0.1) * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path)
    texts = [torch.randint(2, 300, (length,)).tolist() for length in (1, 17, 64, 200)]
    expected = [theirs.base_model(torch.tensor([ids])).last_hidden_state[0].mean(0) for ids in texts]
    found = lmkiln.load(tmp_path, backend=backend, precision=precision).embed(texts)
    np.testing.assert_allclose(found, np.stack(expected), atol=2e-5 if precision == "f32" else 0.06)
