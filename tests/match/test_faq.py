import os
import time
from collections import Counter
from math import log, sqrt
from pathlib import Path

import pytest
from helpers import tiny_checkpoint, tiny_spec
from hypothesis import given
from hypothesis import strategies as st
from saved_files import delimited, written

import lmkiln
from lmkiln.core import checkpoint
from lmkiln.match.accents import Accents
from lmkiln.match.lexical import LexicalIndex

EXAMPLE = Path(__file__).parents[2] / "examples" / "faq.csv"
ROWS = [
    ["question", "answer"],
    ["Bệnh viện ở đâu?", "Phố Huế"],
    ["Bàn ở đâu?", "table"],
    ["Bán ở đâu?", "sell"],
    ["几点开门?", "九点"],
]


@given(st.lists(st.text("abc ", max_size=12), min_size=1, max_size=6), st.text("abcd ", max_size=12))
def test_lexical_scores_are_tf_idf_cosines(texts, query):
    def runs(text):
        return Counter(f" {text} "[at : at + size] for size in range(2, 6) for at in range(len(text) + 3 - size))

    def unit(text):
        spread = Counter(run for each in texts for run in runs(each))
        weights = {
            run: (1 + log(count)) * (1 + log((1 + len(texts)) / (1 + spread[run]))) for run, count in runs(text).items()
        }
        return {run: weight / sqrt(sum(each**2 for each in weights.values())) for run, weight in weights.items()}

    expected = [sum(weight * unit(text).get(run, 0) for run, weight in unit(query).items()) for text in texts]
    assert LexicalIndex.build(texts).scores(query, len(texts)).tolist() == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def embedder(tmp_path):
    checkpoint.write_folder(tmp_path / "embedder", tiny_checkpoint(tiny_spec(causal=False)))
    return lmkiln.load(tmp_path / "embedder")


@pytest.mark.parametrize("lexical_only", [True, False])
def test_a_stored_question_finds_itself_however_it_is_typed(lexical_only, embedder, tmp_path):
    faq = lmkiln.load_faq(written(tmp_path / "faq.csv", delimited(ROWS)), embedder="none" if lexical_only else embedder)
    typed = {
        "benh vien o dau": "Phố Huế",
        "BE\u0323\u0302NH VIỆN Ở ĐÂU": "Phố Huế",
        "bàn ở đâu": "table",
        "bán ở đâu": "sell",
        "几点开门": "九点",
    }
    for result, answer in zip(faq.match(list(typed)), typed.values(), strict=True):
        assert (result.matched, result.matches[0].answer, result.matches[0].score) == (True, answer, 1.0)
    assert faq.match("b\u1ec7nh").matches == faq.match("be\u0323\u0302nh").matches
    assert not any(result.matched for result in faq.match(["", "?!"]))
    assert len(faq.match("a", top=100).matches) == 4


def test_the_index_follows_edits_and_embeds_only_what_is_new(embedder, tmp_path, monkeypatch):
    path, embedded, embed = written(tmp_path / "faq.csv", delimited(ROWS)), [], embedder.embed
    faq = lmkiln.load_faq(path, embedder=embedder)
    before = faq.match("Bệnh viện", top=1).matches
    monkeypatch.setattr(embedder, "embed", lambda texts, **options: embedded.extend(texts) or embed(texts, **options))
    written(path, delimited([ROWS[0], ["Is it new?", "Yes"], *ROWS[1:3], ["几点开门?", "十点"]]))
    assert [result.matches[0].answer for result in faq.match(["is it new", "几点开门"])] == ["Yes", "十点"]
    assert embedded == ["Is it new?", "is it new", "几点开门"]
    assert faq.match("Bệnh viện", top=1).matches[0].answer == before[0].answer


def test_a_sheet_stays_the_one_that_was_loaded_when_the_program_changes_folder(tmp_path, monkeypatch):
    for name in ("here", "there"):
        written(tmp_path / name / "faq.csv", f"question,answer\nWhere?,{name}\n")
    monkeypatch.chdir(tmp_path / "here")
    faq = lmkiln.load_faq("faq.csv", embedder="none")
    monkeypatch.chdir(tmp_path / "there")
    assert faq.match("Where?").matches[0].answer == "here"


def test_a_new_last_row_without_a_line_break_counts_once_the_file_has_been_left_alone(tmp_path):
    path = written(tmp_path / "faq.csv", "question,answer\nOpen?,At nine\n")
    faq = lmkiln.load_faq(path, embedder="none")
    path.write_text("question,answer\nOpen?,At nine\nPrice?,It costs 3")
    assert len(faq) == 1 and "middle of a line" in faq.problem
    os.utime(path, (time.time() - 60,) * 2)
    assert (len(faq), faq.problem) == (2, None)


def test_a_context_column_tells_equal_questions_apart(tmp_path):
    path = written(tmp_path / "faq.csv", "question,town,answer\nOpen when?,Leeds,At nine\nOpen when?,Porto,At ten\n")
    faq = lmkiln.load_faq(path, embedder="none", context_column="town")
    assert [each.matches[0].answer for each in faq.match(["open in Leeds", "open in Porto"])] == ["At nine", "At ten"]


def test_diacritics_come_back_as_the_sheet_spells_neighbouring_words():
    accents = Accents(["Cái bàn ở đâu?", "Bàn học", "Cửa hàng bán hoa"])
    assert accents.restore("Ai ban hoa o dau, NASA?") == "Ai bán hoa ở đâu, NASA?"
    assert accents.restore("cai ban") == "cái bàn"
    assert accents.restore("cái ban") == "cái ban"


def test_spelling_alone_tells_a_near_question_from_an_unrelated_one():
    faq = lmkiln.load_faq(EXAMPLE, embedder="none")
    near, far = faq.match(["how much does one class cost", "Who invented the telephone?"])
    assert (near.matched, near.matches[0].question, far.matched) == (True, "How much does a class cost?", False)


@pytest.mark.hub
def test_the_default_embedder_matches_by_meaning():
    near, far = lmkiln.load_faq(EXAMPLE).match(["what are the studio's opening hours", "Who invented the telephone?"])
    assert (near.matched, near.matches[0].question, far.matched) == (True, "When is the studio open?", False)
