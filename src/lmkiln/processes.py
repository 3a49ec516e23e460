"""Child processes that run a module of this package."""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any


def python_module(
    name: str, *arguments: str, environment: Mapping[str, str] = os.environ, **options: Any
) -> "subprocess.Popen[bytes]":
    """It finds modules where this process does, but none in the current folder. `options` are Popen's."""
    search_path = os.pathsep.join(filter(None, sys.path))
    command = [sys.executable, "-P", "-m", name, *arguments]
    return subprocess.Popen(command, env={**environment, "PYTHONPATH": search_path}, **options)
