import pytest
from saved_files import delimited, written
from servers import serving

import lmkiln

ANSWERS = {"Hello?": "ệ你🌍 <b>bold</b><img src=x onerror=alert(1)>", "Tiếng Việt?": "Có."}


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
