import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import english, tiny_checkpoint, tiny_spec
from saved_files import written

import lmkiln
from lmkiln.cli.app import app
from lmkiln.core import checkpoint

FAQ = Path(__file__).parents[2] / "examples" / "faq.csv"


@pytest.fixture(scope="module")
def bot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bot")
    sheet = written(folder / "faq.csv", "question,answer\nHello?,Tiếng Việt 你好\nWho invented the telephone?,Nobody\n")
    lmkiln.train(sheet, folder / "model", steps=120, model={"layers": 1, "width": 64})
    return folder / "model"


def test_train_eval_generate_and_export(cli, tmp_path):
    text, model = written(tmp_path / "a.txt", english(20_000)), tmp_path / "model"
    config = written(
        tmp_path / "run.toml", 'steps = 5\npreset = "llama"\n[model]\nlayers = 1\nwidth = 96\n[train]\nlr = 0.01\n'
    )
    status, sample, notices = cli(
        "train", text, "--out", model, "--config", config, "--model.layers", 2, "--model.kv-heads", 1
    )
    assert (
        status == 0
        and sample.strip()
        and "llama" in notices
        and "2 layers, width 96" in notices
        and "Muon at 0.01," in notices
    )
    assert json.loads(cli("eval", model, text, "--json")[1]) == lmkiln.load(model, precision="f32").evaluate(text)
    expected = lmkiln.load(model).generate("-x", max_tokens=9, seed=3, stop=["[", "zz"])
    flags = ("-x", "--max-tokens", 9, "--seed", 3, "--stop", "[", "--stop", "zz")
    assert cli("generate", model, *flags)[1] == expected.text + "\n"
    assert cli("export", model, "--format", "gguf", "--out", tmp_path / "a.gguf")[:2] == (0, "")
    assert json.loads(cli("generate", tmp_path / "a.gguf", *flags, "--json")[1])["tokens"] == expected.tokens
    assert cli("train", text, "--out", tmp_path / "same", "--steps", 1, "--tokenizer", model)[0] == 0
    assert (tmp_path / "same" / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train missing.txt --out new", "no file or folder missing.txt"),
        ("train a.txt", "--out"),
        ("train a.txt --out new --time soon", "45s, 10m"),
        ("train a.txt --out new --time 5s --steps 5", "not both"),
        ("train a.txt --out new --model.layer 2", "Did you mean 'layers'"),
        ("train a.txt --out new --model.width 100 --model.heads 3", "not a multiple"),
        ("train a.txt --out new --train.lr fast", "train.lr cannot be 'fast'"),
        ("train a.txt --out new --preset klin", "Did you mean 'kiln'"),
        ("train a.txt --out new --lora 4", "needs --from"),
        ("train a.txt --out new --device tpu", "Unknown device"),
        ("train a.txt --out new --threads 0", "threads must be"),
        ("train a.txt --out model", "already holds a model"),
        ("generate nothing hi", "no model at nothing"),
        ("generate a.txt hi", "is a file"),
        ("generate . hi", "holds no model"),
        ("generate model hi --top-p 2", "top_p"),
        ("generate model hi --precision int3", "int3"),
        ("generate future hi", "format version 99"),
        ("chat model", "no chat template"),
        ("chat", "Name a model"),
        ("match b.txt hi --embedder none", "b.txt"),
        ("embed model a.txt --out a.txt", "already exists"),
        ("export model --format hf --out model", "already exists"),
        ("generate model once upon", "Put quotes"),
        ("train a.txt --out a.txt/new", "a.txt"),
        (f"compare {FAQ.name} --out new --variant a", "too little data to hold any out"),
        ("trian", "trian"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message_and_changes_nothing(cli, command, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "a.txt", english(3000))
    written(tmp_path / FAQ.name, FAQ.read_bytes())
    written(tmp_path / "future" / "lmkiln.json", '{"format_version": 99}')
    checkpoint.write_folder(tmp_path / "model", tiny_checkpoint(tiny_spec()))
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    status, out, notices = cli(*command.split())
    assert (status, out) == (2, "") and message in notices and notices.count("Error: ") == 1
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_any_script_passes_through_a_pipe_in_any_locale(bot):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output = subprocess.check_output(
        [sys.executable, "-m", "lmkiln", "chat", bot], input=b"hello\n/reset\nHello?\n", env=environment
    )
    assert output.decode().splitlines() == ["Tiếng Việt 你好"] * 2


def test_help_imports_nothing_heavy():
    script = (
        "import sys, lmkiln.cli; lmkiln.cli.main(['train', '--help']); print({'torch', 'numpy'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], encoding="utf-8")
    assert "lmkiln train book.txt" in output and output.endswith("set()\n")


@pytest.mark.parametrize("invent", [False, True])
def test_a_faq_chat_gives_stored_answers_and_writes_its_own_only_when_asked(cli, bot, invent, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("do you sell clay\nWho invented the telephone?\n"))
    output = cli("chat", bot, "--faq", FAQ, "--embedder", "none", *["--invent"] * invent)[1]
    assert "10 kg.\n\n— Do you sell clay? (faq.csv, row 16)" in output and ("no answer" in output) != invent
    assert ("written by the model" in output, "Nobody" in output) == (invent, invent)


def test_match_embed_and_eval_of_matching(cli, bot, tmp_path):
    queries = written(tmp_path / "q.txt", "can i bring my dog\n\nzzz\n")
    lines = cli("match", FAQ, "--queries", queries, "--embedder", "none", "--top", 1, "--json")[1].splitlines()
    best = {
        "question": "Can I bring my dog?",
        "answer": "Only assistance dogs, because of the clay dust.",
        "score": 1.0,
        "source": "faq.csv, row 22",
    }
    assert json.loads(lines[0]) == {
        "query": "can i bring my dog",
        "outcome": "answer",
        "matched": True,
        "matches": [best],
    }
    assert len(lines) == 2 and not json.loads(lines[1])["matched"]
    cli("embed", bot, queries, "--out", tmp_path / "v.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), lmkiln.load(bot).embed(["can i bring my dog", "zzz"]))
    asked = written(tmp_path / "t.csv", f'question,answer\nmy dog,"{best["answer"]}"\nsell clay,"{best["answer"]}"\n')
    assert json.loads(cli("eval", "none", asked, "--faq", FAQ, "--json")[1])["accuracy"] == 0.5


@pytest.mark.parametrize("command", [name for name in app if not name.startswith("-")])
def test_every_commands_help_has_an_example_that_parses(cli, command):
    status, text, _ = cli(command, "--help")
    examples = re.findall(rf"(?m)^ *lmkiln {command} .*", app[command].default_command.__doc__)
    assert status == 0 and examples and examples[0].strip()[:40] in text
    for example in examples:
        assert app.parse_args(shlex.split(example)[1:], exit_on_error=False)[0] is app[command].default_command
    assert command in ("data", "import", "export") or "--device" in text


def test_the_version_is_the_changelogs_newest(cli):
    assert f"## {cli('--version')[1]}" == re.search(r"## .*\n", (FAQ.parents[1] / "CHANGELOG.md").read_text("utf-8"))[0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a recent bash")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("tr", "train"),
        ("train bo", "book.txt"),
        ("generate my", "my-model"),
        ("chat --faq bo", "book.txt"),
        ("train book.txt --pre", "--preset"),
        ("export my-model --format g", "gguf"),
    ],
)
def test_bash_completes_commands_flags_choices_and_files(cli, typed, offered, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    written(tmp_path / "book.txt", ""), written(tmp_path / "my-model" / "lmkiln.json", "")
    assert cli("--install-completion", "--shell", "bash")[0] == 0
    script = f"source .bashrc; COMP_WORDS=(lmkiln {typed}); COMP_CWORD={len(typed.split())}; _lmkiln; echo $COMPREPLY"
    assert subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True).strip("/\n") == offered
