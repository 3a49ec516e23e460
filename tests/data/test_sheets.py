import json

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from saved_files import as_parquet, delimited, workbook, written

from lmkiln import UserError, read_texts
from lmkiln.readers import sheets
from lmkiln.readers.columns import Columns
from lmkiln.readers.sources import Source
from lmkiln.readers.spelling import folded, spellings
from lmkiln.training.data import packing

PAIRS = [["Mã số là gì?", "007"], ["Is it known; or not?", "NA"], ["Two lines?", "one,\ntwo"]]


def records(*names):
    return [dict(zip(names, pair, strict=True)) for pair in PAIRS]


def turns(speaker, text, names):
    return [[{speaker: name, text: said} for name, said in zip(names, pair, strict=True)] for pair in PAIRS]


FILES = {
    "clean.csv": delimited([["question", "answer"], *PAIRS]),
    "excel.csv": delimited([["Our FAQ"], [], ["Question", "Answer"], PAIRS[0], [], *PAIRS[1:]], delimiter=";").encode(
        "utf-8-sig"
    ),
    "vietnamese.xlsx": workbook(
        faq=[["Hỏi đáp"], ["STT", "Câu hỏi", "Câu trả lời"], *([n, *pair] for n, pair in enumerate(PAIRS))],
        notes=[["to do"], ["more"]],
    ),
    "titled.csv": delimited([["Our FAQ", "March 2024"], ["QUESTION ", " Answer:", "notes"], *PAIRS]),
    "ragged.csv": delimited([["Question?", "Answer", "Notes", "Owner"], *PAIRS], delimiter=";"),
    "completion.jsonl": "\n".join(map(json.dumps, records("prompt", "completion"))),
    "instruction.parquet": as_parquet([record | {"context": ""} for record in records("instruction", "response")]),
    "input.json": json.dumps(records("input", "output")),
    "messages.parquet": as_parquet([{"messages": row} for row in turns("role", "content", ("user", "assistant"))]),
    "messages.csv": delimited(
        [["id", "messages"], *([1, json.dumps(row)] for row in turns("role", "content", ("user", "assistant")))]
    ),
    "sharegpt.json": json.dumps([{"conversations": row} for row in turns("from", "value", ("human", "gpt"))]),
}


def conversations(path, **columns):
    rows = sheets.read_conversations(Source.find(path), Columns(**columns))
    return [[message["content"] for message in row] for row in rows]


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_pairs(name, tmp_path):
    path = written(tmp_path / name, FILES[name])
    assert sheets.holds_conversations(Source.find(path), Columns())
    assert conversations(path) == PAIRS


def test_other_headers_are_named_and_incomplete_rows_are_counted(tmp_path, caplog):
    path = written(
        tmp_path / "a.csv",
        delimited([["Kysymys", "Vastaus", "Context"], *([*pair, "More"] for pair in PAIRS), ["Why?", "", ""]]),
    )
    with pytest.raises(UserError, match="--question-column and --answer-column: kysymys, vastaus"):
        conversations(path)
    assert conversations(path, question="KYSYMYS", answer="2", context="none") == PAIRS
    assert "Left out 1 row " in caplog.text and "row 6" in caplog.text
    assert conversations(path, question="1", answer="2")[0] == ["Mã số là gì?\n\nMore", "007"]


def test_two_columns_that_could_be_the_answer_are_not_guessed_between(tmp_path):
    with pytest.raises(UserError, match="'answer' or 'response' could be the answer"):
        conversations(written(tmp_path / "a.csv", "question,answer,response\na,b,c\n"))


def test_a_question_is_never_on_both_sides_however_it_is_spelt():
    questions = [form for number in range(300) for form in spellings(f"Bệnh số {number} là gì?")]
    sides = [set(map(folded, side)) for side in packing.hold_out(questions, questions)]
    assert len(sides[1]) == 9 and sides[0].isdisjoint(sides[1])
    assert "benh so 7 la gi" in questions and folded("ĐẸP?") == "dep" and folded("किताब") != folded("कताब")


@given(st.lists(st.integers(1, 16), min_size=1, max_size=60))
def test_packing_keeps_each_example_whole_in_a_segment_of_its_own(lengths):
    batch = packing.pack(
        [
            packing.Example(np.full(n, index + 1), np.full(n, True), {"index": np.int64(index)})
            for index, n in enumerate(lengths)
        ],
        16,
    )
    for index, length in enumerate(lengths):
        own = batch.counted & (batch.fields["index"] == index)
        (row,), segments = np.unique(np.nonzero(own)[0]), batch.fields["segments"]
        assert own.sum() == length and (batch.tokens[own] == index + 1).all()
        assert ((segments[row] == segments[own][0]) == own[row]).all()


def test_a_merged_cell_answers_each_of_its_questions_and_hidden_sheets_are_counted(tmp_path, caplog):
    book = openpyxl.Workbook()
    for row in [["FAQ"], ["Question", "Answer"], ["Open?", "At nine"], ["When?"], ["Where?", "Here"]]:
        book.active.append(row)
    book.active.merge_cells("A1:B1")
    book.active.merge_cells("B3:B4")
    book.create_sheet("drafts").sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    assert conversations(tmp_path / "a.xlsx") == [["Open?", "At nine"], ["When?", "At nine"], ["Where?", "Here"]]
    assert "Left out 1 hidden sheet" in caplog.text and "Left out 1 row above" in caplog.text


def test_a_sheet_is_found_among_pictures_and_git_files(tmp_path, caplog):
    written(tmp_path / "faq.csv", FILES["clean.csv"])
    for name in ("a.png", "b.JPG", "pictures/c.svg", "leaflet.pdf", ".git/HEAD", "~$faq.xlsx"):
        written(tmp_path / name, "<svg/>")
    assert sheets.holds_conversations(Source.find(tmp_path), Columns())
    assert conversations(tmp_path) == PAIRS and read_texts(tmp_path) == [question for question, _ in PAIRS]
    assert "Left out 6 items" in caplog.text


def test_rows_past_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "MOST_ROWS", 2)
    for read in (conversations, read_texts):
        with pytest.raises(UserError, match="limit of 2 "):
            read(written(tmp_path / "a.csv", FILES["clean.csv"]))


def test_a_score_is_the_cells_number_whatever_its_format(tmp_path):
    book = openpyxl.Workbook()
    for row in [["sentence1", "sentence2", "score"], ["a", "b", 0.805], ["c", "d", 1250], ["e", "f", "0,5"]]:
        book.active.append(row)
    book.active["C2"].number_format, book.active["C3"].number_format = "0%", "#,##0"
    book.save(tmp_path / "a.xlsx")
    assert sheets.read_pairs(Source.find(tmp_path.glob("*.xlsx")), Columns()).scores == [0.805, 1250, 0.5]
