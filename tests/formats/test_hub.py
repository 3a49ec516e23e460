"""Hub ids, against a stand-in for the hub on loopback."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from helpers import edit_json, tiny_model

import lmkiln


class NoSuchModel(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_an_unknown_id_and_a_missing_network_are_explained_and_a_cached_model_opens_offline(tmp_path):
    hub = HTTPServer(("127.0.0.1", 0), NoSuchModel)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    environment = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
    }

    def generate(name="some/model"):
        command = [sys.executable, "-m", "lmkiln", "generate", name, "a", "--max-tokens", "1"]
        finished = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", cwd=tmp_path)
        return finished.returncode, finished.stderr

    status, message = generate()
    assert status == 2 and "no some/model here or on the hub" in message
    hub.shutdown()
    hub.server_close()
    status, message = generate()
    assert status == 2 and "Check the name and the network" in message

    cached = tmp_path / "hub" / "models--some--model"
    lmkiln.export(tiny_model(), cached / "snapshots" / ("a" * 40), format="hf")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    assert generate()[0] == 0
    (tmp_path / "some").mkdir()  # a folder of the owner's name does not hide the hub
    assert generate()[0] == 0

    (cached / "refs" / "v2").write_text("b" * 40)
    shutil.copytree(cached / "snapshots" / ("a" * 40), cached / "snapshots" / ("b" * 40))
    edit_json(cached / "snapshots" / ("b" * 40) / "config.json", model_type="second")
    assert "'second'" in generate("some/model@v2")[1]

    shutil.copytree(cached, tmp_path / "hub" / "models--openai-community--gpt2")
    assert generate("gpt2")[0] == 0
    assert "There is no model at my-modle" in generate("my-modle")[1]
