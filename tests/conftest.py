import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Compiled kernels are kept between test runs, apart from the user's own cache.
os.environ["LMKILN_CACHE"] = str(Path(__file__).parents[1] / "build" / "test-cache")

# A shell's background job starts with SIGINT ignored, and the tests of Ctrl-C would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def fixtures():
    return Path(__file__).parent / "fixtures"


@pytest.fixture(scope="session")
def babbler(tmp_path_factory):
    """A chat model with random weights, which can go on for as long as a test needs."""
    from helpers import chat_tokenizer, tiny_checkpoint, tiny_spec

    from lmkiln.core import checkpoint

    folder = tmp_path_factory.mktemp("served") / "babbler"
    checkpoint.write_folder(folder, tiny_checkpoint(tiny_spec(context=256, width=256, layers=8), chat_tokenizer()))
    return folder


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and return its exit status, stdout and stderr."""
    from lmkiln.cli import main

    def run(*arguments):
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as leaving:
            status = leaving.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not program and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """A tab that must raise no error and load nothing from elsewhere."""
    tab, problems = browser.new_page(), []
    tab.on("pageerror", problems.append)
    tab.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:", "http://127.0.0.1:")) or problems.append(request.url),
    )
    yield tab
    tab.close()
    assert problems == []
