import pytest
from helpers import chat_tokenizer, tiny_checkpoint, tiny_spec
from saved_files import delimited, written
from servers import serving

import lmkiln
from lmkiln.core import checkpoint

ANSWERS = {"Hello?": "ệ你🌍 <b>bold</b><img src=x onerror=alert(1)>", "Tiếng Việt?": "Có."}


@pytest.fixture(scope="session")
def babbler(tmp_path_factory):
    """A chat model with random weights, which can go on for as long as a test needs."""
    folder = tmp_path_factory.mktemp("served") / "babbler"
    checkpoint.write_folder(folder, tiny_checkpoint(tiny_spec(context=256, width=256, layers=8), chat_tokenizer()))
    return folder


@pytest.fixture(scope="session")
def bot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    sheet = written(folder / "faq.csv", delimited([["question", "answer"], *ANSWERS.items()]))
    lmkiln.train(sheet, folder / "bot", steps=200, model={"layers": 1, "width": 64, "vocab_size": 260})
    return folder / "bot"


@pytest.fixture(scope="session")
def server(babbler):
    with serving(babbler) as running:
        yield running
