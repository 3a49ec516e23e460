import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CASES = {"model_folder": 150, "hugging_face": 150, "gguf": 300, "tables": 300, "voice": 100}
CASES |= {"state_dict": 60, "config": 40, "unfinished_run": 30, "study": 60}


@pytest.mark.parametrize("scale", [1, pytest.param(20, marks=pytest.mark.soak)])
@pytest.mark.parametrize("loader", CASES)
def test_a_damaged_file_opens_or_gets_a_clear_error(loader, scale, tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUTF8": "1"}
    command = [sys.executable, HERE / "loaders.py", loader, str(CASES[loader] * scale), tmp_path]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", env=environment)
    last = done.stdout.strip().rpartition("\n")[2]
    assert done.returncode == 0, f"{last}\n{done.stderr[-3000:]}"
    assert 0 < int(last.split()[0]) < CASES[loader] * scale  # the damage is noticed, and not all of it is fatal
