"""A plain install, outside the checkout and in a new environment, takes whatever releases are newest today."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest
from helpers import english
from saved_files import written

pytestmark = pytest.mark.soak
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("python", ["this", "newest"])
def test_it_trains_generates_and_serves_the_page(python, source, tmp_path):
    interpreter = sys.executable if python == "this" else os.environ.get("NEWEST_PYTHON")
    if not interpreter:
        pytest.skip("name another interpreter in NEWEST_PYTHON")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    options = {"cwd": tmp_path, "env": environment | {"LMKILN_CACHE": str(tmp_path / "cache")}, "encoding": "utf-8"}
    programs = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")

    def run(program, *arguments):
        return subprocess.check_output([programs / program, *arguments], **options)

    subprocess.run([interpreter, "-m", "venv", "venv"], check=True, **options)
    try:
        if source == "wheel":
            run("python", "-m", "pip", "wheel", "--no-deps", ROOT)
        wanted = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"  # the last commit
        run("python", "-m", "pip", "install", "--no-compile", wanted)
        print(run("python", "-c", "import sys, torch; print(sys.version, torch.__version__)"))
        written(tmp_path / "book.txt", english(200_000))
        trained = json.loads(run("lmkiln", "train", "book.txt", "--out", "model", "--steps", "200", "--json"))
        assert trained["val_bits_per_byte"] < 3
        reply = run("lmkiln", "generate", "model", "Việt", "--max-tokens", "9", "--ignore-eos", "--json")
        assert len(json.loads(reply)["tokens"]) == 9
        run("lmkiln", "compare", "book.txt", "--out", "study", "--variant", "a", "--seeds", "1", "--steps", "2")
        run("lmkiln", "export", "model", "--format", "gguf", "--out", "model.gguf")
        command = [programs / "lmkiln", "serve", "model.gguf", "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as server:
            try:
                address = server.stdout.readline().strip()
                assert urlopen(address).read() == (ROOT / "src/lmkiln/server/static/index.html").read_bytes()
                for file in ROOT.glob("src/lmkiln/*/static/*"):
                    assert urlopen(f"{address}/static/{file.name}").read() == file.read_bytes()
                answer = json.load(urlopen(f"{address}/v1/attention", b'{"text": "a class"}'))
                assert "".join(answer["tokens"]) == "a class"
            finally:
                server.kill()
    finally:
        shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # with CUDA's libraries it is several gigabytes
