"""Tokenizers' settings, end tokens and chat templates, against transformers."""

import pytest
import tokenizers
from helpers import CHATML, edit_json, english, tiny_model
from tokenizers import decoders, normalizers
from transformers import AutoTokenizer

import lmkiln
from lmkiln.core.chat import ChatFormat, Conversation

CHAT = [{"role": "user", "content": "Is café <b> open?"}, {"role": "assistant", "content": "The fox", "name": "Bo"}]
ZEPHYR = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + eos_token + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)


@pytest.fixture
def folder(tmp_path):
    lmkiln.export(tiny_model("llama", context=256, vocab_size=500), tmp_path / "model", format="hf")
    return tmp_path / "model"


@pytest.fixture
def sentencepiece(folder):
    """Laid out as TinyLlama's tokenizer.json is."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=480, special_tokens=fixed, show_progress=False)
    backend.train_from_iterator([english(9000)], trainer)
    backend = tokenizers.Tokenizer(backend.model)
    backend.add_special_tokens(fixed[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", chat_template=ZEPHYR)
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, bos_token_id=1, eos_token_id=2)
    return folder


def prompt_ids(model, messages, **options):
    """What the model is given to read."""
    with model.scheduler.exclusive() as executor:
        run, read = executor.run, []
    executor.run = lambda chunks: read.extend(chunks[0].inputs) or run(chunks)
    model.scheduler.keep_prefixes(0)
    model.chat(messages, max_tokens=1, **options)
    executor.run = run
    return read


@pytest.mark.parametrize("settings", [{"legacy": False}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_a_sentencepiece_tokenizer_gives_the_ids_of_transformers(settings, sentencepiece):
    edit_json(sentencepiece / "tokenizer_config.json", **settings)
    ours, theirs = lmkiln.load(sentencepiece), AutoTokenizer.from_pretrained(sentencepiece)
    for text in ["the class", " the class\n é", "a</s>the class</s> the"]:
        assert ours.tokenizer.encode(text, framed=True, special=True) == theirs(text).input_ids
    assert prompt_ids(ours, CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]


def test_sentencepiece_adds_no_space_to_a_learnt_answer_or_around_a_quoted_marker(sentencepiece):
    ours, theirs = lmkiln.load(sentencepiece), AutoTokenizer.from_pretrained(sentencepiece)
    (((tokens, _),),) = ChatFormat(ours.tokenizer).examples([Conversation(CHAT * 2)])
    assert tokens == theirs.apply_chat_template(CHAT * 2)["input_ids"][:-1]
    quoting = [{"role": "user", "content": "a </s> b"}, *CHAT]
    read = prompt_ids(ours, quoting)
    assert read.count(2) == 3
    assert theirs.decode(read) == theirs.apply_chat_template(quoting, add_generation_prompt=True, tokenize=False)


def test_tokens_that_only_the_settings_list_are_known(folder):
    added = {"300": {"content": "<tool>", "special": False}, "301": {"content": "<|end|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, extra_special_tokens=["<x>"])
    text = "a<tool>b<|end|><x>"
    assert (
        lmkiln.load(folder).tokenizer.encode(text, special=True)
        == AutoTokenizer.from_pretrained(folder)(text).input_ids
    )


@pytest.mark.parametrize(
    ("template", "variables"),
    [
        ("{% if tools is not none %}tools{% endif %}{% if documents is not none %}documents{% endif %}x", {}),
        ("{{ pad_token }}{{ unk_token }}{{ image_token }}{{ bos_token }}{{ eos_token }}", {}),
        ("{{ messages[0] | tojson(ensure_ascii=False) }}{{ messages[0] | tojson(ensure_ascii=True, indent=1) }}", {}),
        ("{{ messages[1] | tojson(separators=(',', ':'), sort_keys=True) }}", {}),
        (
            "{% if enable_thinking is defined and not enable_thinking %}no {{ depth }}{% endif %}x",
            {"enable_thinking": False, "depth": [2]},
        ),
        ("{{ strftime_now(format='%Y') }}{% for m in messages %}{{ m.name }}{% break %}{% endfor %}", {}),
    ],
)
def test_a_template_gets_what_transformers_gives_it(template, variables, folder):
    names = {"pad_token": "<|im_start|>", "image_token": "<|im_end|>", "bos_token": None}
    edit_json(folder / "tokenizer_config.json", chat_template=template, **names)
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, add_generation_prompt=True, **variables)
    options = {"chat_template_kwargs": variables} if variables else {}
    assert prompt_ids(lmkiln.load(folder), CHAT, **options) == expected["input_ids"]


def test_the_command_line_sets_a_templates_variables(folder, cli, monkeypatch):
    edit_json(folder / "tokenizer_config.json", chat_template="{{ raise_exception('depth is %d' % depth) }}")
    monkeypatch.setattr("builtins.input", lambda _: "Hello")
    assert "depth is 3" in cli("chat", folder, "--chat-template-kwargs", '{"depth": 3}')[2]


def test_a_reply_stops_at_the_tokenizers_end_token_whatever_the_config_says(folder):
    edit_json(folder / "tokenizer_config.json", eos_token="<|im_end|>", chat_template=CHATML)
    model = lmkiln.load(folder)  # config.json and generation_config.json both say 0
    replies = model.generate([[token] for token in range(64)], max_tokens=100, seed=0, top_k=0)
    assert not any(2 in reply.tokens[:-1] for reply in replies) and any(reply.tokens[-1] == 2 for reply in replies)


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_every_end_token_and_the_named_one_survive_an_export(format, folder, tmp_path):
    edit_json(folder / "generation_config.json", eos_token_id=[0, 1, 2, 7])
    edit_json(folder / "tokenizer_config.json", eos_token="<|im_end|>", chat_template="{{ eos_token }}")
    lmkiln.export(folder, out := tmp_path / f"out.{format}", format=format)
    again = lmkiln.load(out)
    assert (again.tokenizer.special_tokens.ends, prompt_ids(again, "Hello")) == ((0, 1, 2, 7), [2])
    assert format == "gguf" or AutoTokenizer.from_pretrained(out).eos_token == "<|im_end|>"
