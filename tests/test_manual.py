"""Every block of code in the manual runs, page by page, in a folder that holds the files which it names.

As a rule, budgets are cut to a few steps, and tiny models stand at the hub ids. `make soak` runs them as written,
and then checks their results too: the comments after commands and `print`, and what `manual_results` lists.
"""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.request import urlopen

import bark
import manual_results
import numpy as np
import pytest
import torch
from helpers import chat_tokenizer, english, optional, random_weights, tiny_checkpoint, tiny_spec
from saved_files import delimited, written
from servers import serving

import lmkiln
from lmkiln.core import checkpoint, encoders
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.formats.preset_layouts import gated_layout
from lmkiln.study import study
from lmkiln.training.config import RunConfig

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
ELSEWHERE = {
    "make demo": ".ci/run",
    "make test": "this",
    "pip install": "soak/test_install.py",
    "python bench/gpu.py": "a GPU",
    "echo ": "Ollama",
    "ollama ": "Ollama",
}
TASK = """task: lambada_openai
dataset_path: json
dataset_kwargs: {data_files: {test: passages.jsonl}}
test_split: test
output_type: loglikelihood
doc_to_text: "{{text.split(' ')[:-1]|join(' ')}}"
doc_to_target: "{{' '+text.split(' ')[-1]}}"
metric_list: [{metric: acc}]
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("files"), english(400_000)
    shutil.copytree(ROOT / "examples", folder / "examples")
    words = [word for word in text.split() if word.isalpha()]
    bookings = map(json.loads, (ROOT / "examples/bookings.jsonl").read_text("utf-8").splitlines())
    intents = [[row["input"], f"{row['output']['action']} {row['output']['class']}"] for row in bookings]
    tokenizer, spec = Tokenizer.train([text], 300), tiny_spec("gated", heads=8)
    for name, content in {
        "book.txt": text[:-20_000],
        "held-out.txt": text[-20_000:],
        "novels/one.txt": text[:200_000],
        "novels/two.txt": text[200_000:],
        "intents.csv": delimited([["text", "intent"], *intents[60:]]),
        "test.csv": delimited([["text", "intent"], *intents[:60]]),
        "manuals/kiln.md": "# The kiln\n\n## Firing\n\nA firing takes nine hours.\n",
        "asked.csv": "question,answer\ncan I pay in cash,Cards and bank transfers. We do not take cash.\nIs it hot?,\n",
        "tokenizer.json": tokenizer.to_json(),
        "tasks/lambada.yaml": TASK,  # data sets are not downloaded
        "passages.jsonl": "\n".join(json.dumps({"text": " ".join(words[at : at + 8])}) for at in range(0, 160, 8)),
    }.items():
        written(folder / name, content)
    theirs = gated_layout(spec).to_theirs(spec, random_weights(spec))
    torch.save({name: torch.tensor(weight) for name, weight in theirs}, folder / "weights.pt")
    checkpoint.write_folder(folder / "saved-model", tiny_checkpoint(tiny_spec(), tokenizer))
    # Bark is a stand-in at either size.
    bark.save_as_transformers(bark.random_bark(layers=1), folder / "suno/bark-small")
    (voices := folder / "suno/bark-small/speaker_embeddings/v2").mkdir(parents=True)
    for part, array in bark.random_voice().items():
        np.save(voices / f"en_speaker_6_{part}.npy", array)
    return folder


def shrink(monkeypatch):
    tokenizer = Tokenizer.from_file(Path("tokenizer.json"))
    chatting = chat_tokenizer(tokenizer)
    for name, spec, own in [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_spec("llama", context=256), chatting),
        ("openai-community/gpt2", tiny_spec("gpt2", layers=6, vocab_size=4000), tokenizer),
        ("sentence-transformers/all-MiniLM-L6-v2", tiny_spec(causal=False), tokenizer),
        *(
            (name, tiny_spec(causal=False), tokenizer)
            for name in (encoders.ENGLISH, encoders.MULTILINGUAL, encoders.FAST_MULTILINGUAL)
        ),
    ]:
        checkpoint.write_folder(Path(name), tiny_checkpoint(spec, own))
    ranker = tiny_checkpoint(tiny_spec(causal=False, scorer=[{"width": 1}]), tokenizer, labels={"names": ["relevant"]})
    checkpoint.write_folder(Path(encoders.ENGLISH_RANKER), ranker)
    gather = RunConfig.gather
    monkeypatch.setattr(
        RunConfig, "gather", lambda config, **given: gather(config, **given | {"time": None, "steps": 2})
    )
    monkeypatch.setattr(study, "CONTROL_SEEDS", 1)


@pytest.mark.parametrize("size", ["small", pytest.param("full", marks=pytest.mark.soak)])
@pytest.mark.parametrize(
    "path",
    [page for page in PAGES if {kind for kind, _ in BLOCK.findall(page.read_text("utf-8"))} - {"text"}],
    ids=lambda page: page.stem,
)
def test_a_pages_examples_run(path, size, files, cli, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    text, variables, address = path.read_text("utf-8"), {}, ""
    if size == "small":
        shrink(monkeypatch)
        text = re.sub(r"--seeds \d+", "--seeds 1", re.sub(r"--time 60s|--steps \d+", "--steps 2", text))
    if "--out my-model " not in text:
        Path("saved-model").rename("my-model")
    with ExitStack() as servers:
        for language, code in BLOCK.findall(text):
            if language == "python":
                exec(code.replace("http://127.0.0.1:8000", address), variables)
                printed = capsys.readouterr().out
                for shown in re.findall(r"(?m)^print\(.*\)  # (.*)", code) if size == "full" else ():
                    assert shown in printed
            elif language == "toml":
                assert (
                    cli("train", "book.txt", "--out", "configured", "--config", written(Path("a.toml"), code))[0] == 0
                )
            for line in code.replace("\\\n", "").splitlines() if language == "" else ():
                if line.startswith("lmkiln serve"):
                    address = servers.enter_context(serving(*shlex.split(line)[2:])).address
                    assert b"<title>" in urlopen(address).read()
                elif line.startswith("# "):
                    assert size == "small" or line[2:] in printed
                elif not line.startswith(tuple(ELSEWHERE)):
                    printed = run(shlex.split(line), cli, monkeypatch)
                    if size == "full" and path.parent.name != "reference":
                        manual_results.check(line.removeprefix("lmkiln "), printed)


def run(words, cli, monkeypatch):
    if words[0] == "lmkiln":
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", io.StringIO("Do you sell clay?\n"))
            for name in ("HOME", "USERPROFILE", "XDG_DATA_HOME") if "--install-completion" in words else ():
                patch.setenv(name, str(Path.cwd()))
            status, output, notices = cli(*words[1:])
        assert status == 0, notices
        assert Path(words[words.index("--out") + 1]).exists() if "--out" in words else output
        return output
    if words[0] == "torchrun":
        if sys.platform != "linux":
            pytest.skip("names the loopback interface")
        local = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        command = [sys.executable, "-m", "torch.distributed.run", *local, *words[1:]]
        subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
        out = Path(words[words.index("--out") + 1])
        assert (
            (out / "report.html").exists()
            if "compare" in words
            else lmkiln.load(out).checkpoint.manifest.result.steps > 1
        )
    else:
        assert words[:3] == ["python", "-m", "lmkiln.harness"]
        optional("lm_eval")
        environment = os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": "datasets-cache"}
        assert b"lambada_openai" in subprocess.check_output(
            [sys.executable, *words[1:], "--include_path", "tasks"], env=environment
        )
    return ""


@pytest.mark.parametrize("path", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(path):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"]\((.*?)\)", path.read_text("utf-8"))):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8"))
            assert anchor in [heading.lower().replace(" ", "-").replace("'", "") for heading in headings], anchor
