import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Compiled kernels are kept between test runs, apart from the user's own cache.
os.environ["LMKILN_CACHE"] = str(Path(__file__).parents[1] / "build" / "test-cache")


@pytest.fixture(scope="session")
def fixtures():
    return Path(__file__).parent / "fixtures"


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
