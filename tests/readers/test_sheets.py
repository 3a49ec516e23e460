import json

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from saved_files import as_parquet, delimited, workbook, written

from lmkiln import UserError, read_texts
from lmkiln.readers.layouts import walk
from lmkiln.readers.layouts.answered import read_answered
from lmkiln.readers.layouts.conversations import read_conversations
from lmkiln.readers.layouts.kinds import kind_of
from lmkiln.readers.options import ReadOptions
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
    "nested.json": json.dumps({"name": "FAQ", "topics": [{"name": "All", "faqs": records("q", "a")}]}),
    "by id.json": json.dumps(dict(enumerate(records("question", "answer")))),
    "mapping.json": json.dumps(dict(PAIRS)),
    "rows.json": json.dumps([["question", "answer"], *PAIRS]),
    "split.json": json.dumps({"columns": ["question", "answer"], "index": [0, 1, 2], "data": PAIRS}),
    "records.yaml": "".join(
        f"- question: {question}\n  answer: {json.dumps(answer) if ',' in answer else answer}\n"
        for question, answer in PAIRS
    ),
    "pandas.csv": delimited(
        [["", "messages"], *([1, repr(row)] for row in turns("role", "content", ("user", "assistant")))]
    ),
    "no header.csv": delimited(PAIRS, delimiter=";"),
    "unknown language.csv": delimited([["N", "Ibeere", "Idahun"], *([n, *pair] for n, pair in enumerate(PAIRS))]),
    "answers first.tsv": delimited([pair[::-1] for pair in PAIRS], delimiter="\t"),
    "notepad.txt": "".join(f"Q: {question}\nA: {answer}\n" for question, answer in PAIRS)
    .replace("\n", "\r\n")
    .encode("utf-16"),
    "numbered.txt": "".join(
        f"Pergunta {n}: {question}\n\nResposta:\n{answer}\n\n" for n, (question, answer) in enumerate(PAIRS)
    ),
    "paragraphs.txt": "".join(f"{question}\n{answer}\n\n" for question, answer in PAIRS),
    "headings.md": "# FAQ\n" + "".join(f"### 1. {question}\n{answer}\n" for question, answer in PAIRS),
    "bold.md": "".join(f"**Q: {question}**\n\n**A:** {answer}\n\n" for question, answer in PAIRS),
    "details.html": "".join(
        f"<details><summary>{question}</summary>{answer.replace(chr(10), '<br>')}</details>"
        for question, answer in PAIRS
    ),
    "sharegpt.json": json.dumps([{"conversations": row} for row in turns("from", "value", ("human", "gpt"))]),
}


def conversations(path, **options):
    rows = read_conversations(Source.find(path, ReadOptions.of(options)))
    return [[message["content"] for message in row.messages] for row in rows]


def answered(path, **options):
    return [[row.question, row.answer] for row in read_answered(Source.find(path, ReadOptions.of(options)))]


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_pairs(name, tmp_path):
    path = written(tmp_path / name, FILES[name])
    assert kind_of(Source.find(path)) == "conversations"
    assert conversations(path) == PAIRS


def test_other_headers_are_named_and_incomplete_rows_are_counted(tmp_path, caplog):
    path = written(
        tmp_path / "a.csv",
        delimited([["Left", "Right", "Context"], *([*pair, "More"] for pair in PAIRS), ["Why?", "", ""]]),
    )
    with pytest.raises(UserError, match="--question-column and --answer-column: left, right"):
        conversations(path)
    assert conversations(path, question_column="LEFT", answer_column=2, context_column="none") == PAIRS
    assert "Left out 1 row " in caplog.text and "row 6" in caplog.text
    assert conversations(path, question_column="1", answer_column="2")[0] == ["Mã số là gì?\n\nMore", "007"]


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
    for name in ("a.png", "b.JPG", "pictures/c.svg", "leaflet.odt", ".git/HEAD", "~$faq.xlsx"):
        written(tmp_path / name, "<svg/>")
    assert kind_of(Source.find(tmp_path)) == "conversations"
    assert conversations(tmp_path) == PAIRS and read_texts(tmp_path) == [question for question, _ in PAIRS]
    assert "Left out 6 items" in caplog.text


def test_rows_past_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(walk, "MOST_RECORDS", 2)
    for read in (conversations, read_texts):
        with pytest.raises(UserError, match="limit of 2 "):
            read(written(tmp_path / "a.csv", FILES["clean.csv"]))


HOURS = [["When do you open?", "At nine."], ["Opening hours", "At nine."], ["Where are you?", "On Mill Lane."]]
WORDINGS = {
    "columns.csv": "Question 1,Question 2,Answer\nWhen do you open?,Opening hours,At nine.\n"
    "Where are you?,,On Mill Lane.",
    "lines.csv": 'Questions,Answer\n"When do you open?\nOpening hours",At nine.\nWhere are you?,On Mill Lane.',
    "intents.csv": "intent,question,answer\nhours,When do you open?,At nine.\nhours,Opening hours,\n"
    "place,Where are you?,On Mill Lane.",
    "labels.txt": "Q: When do you open?\nQ: Opening hours\nA: At nine.\n\nQ: Where are you?\nA: On Mill Lane.",
}


@pytest.mark.parametrize("name", WORDINGS)
def test_several_wordings_share_an_answer(name, tmp_path):
    assert answered(written(tmp_path / name, WORDINGS[name])) == conversations(tmp_path / name) == HOURS


def test_rasas_examples_find_their_responses_in_other_files(tmp_path):
    examples = """version: "3.1"
nlu:
- intent: faq/hours
  examples: |
    - When do you [open](action)?
    - Opening hours
- synonym: shop
  examples: |
    - store
- intent: place
  examples:
  - text: |
      Where are [you]{"entity": "who"}?
"""
    written(tmp_path / "data/nlu.yml", examples)
    assert kind_of(Source.find(tmp_path)) == "labels"
    written(tmp_path / "data/rules.yml", "rules:\n- rule: a\n  steps:\n  - intent: place\n  - action: utter_lane\n")
    responses = "responses:\n  utter_faq/hours:\n  - text: At nine.\n  utter_lane:\n  - text: On Mill Lane.\n"
    written(tmp_path / "domain.yml", responses)
    assert answered(tmp_path) == conversations(tmp_path) == HOURS


def test_other_yaml_stays_text(tmp_path):
    assert read_texts(written(tmp_path / "ci.yml", "jobs:\n  - run: make\n")) == ["jobs:", "- run: make"]


SHOP = [["When do you open?", "We open at nine."], ["Where is the shop?", "On Mill Lane."]]
BY_NUMBER = {"question_column": "1", "answer_column": "2"}


@pytest.mark.parametrize(
    ("name", "options", "first", "count"),
    [
        ("intents.json", {}, HOURS, 3),
        ("qa.md", {}, SHOP, 2),
        ("qa.txt", {}, SHOP, 2),
        ("headerless.tsv", BY_NUMBER, [["When do you open?", "At nine, every day."]], 2),
        ("headerless.csv", BY_NUMBER, [["Opening hours", "Nine to five"]], 3),
        ("headerless.csv", {}, [["Opening hours", "Nine to five"]], 3),
        ("headerless.csv", BY_NUMBER | {"header": True}, [["Address", "Mill Lane 4"]], 2),
        ("quiz.csv", {"question_column": "Item", "answer_column": "Key"}, [["What is 2+2", "B"]], 4),
        ("stray_quotes.tsv", {}, [["What is the motto?", '"Be kind'], ["How wide is the wheel?", '12"']], 3),
        ("thai.csv", {}, [["ร้านเปิดกี่โมง", "เปิดเก้าโมงเช้า"]], 3),
        ("arabic.csv", {}, [["أين أجد الإدارة؟", "في الطابق الأول."]], 3),
        ("plus_sign.csv", {}, [["Screenshot?", "Press Win+PrintScr"]], 1),
        ("pound_cp1252.csv", {}, [["How much is a class?", "It costs £35."]], 2),
    ],
)
def test_sheets_that_are_easy_to_misread(name, options, first, count, fixtures):
    rows = answered(path := fixtures / "files" / name, **options)
    assert rows[: len(first)] == first and len(rows) == count and conversations(path, **options) == rows
    assert kind_of(Source.find(path, ReadOptions.of(options))) == "conversations"


def test_a_first_row_that_could_be_either_is_asked_about(fixtures):
    with pytest.raises(UserError, match="--header yes or --header no"):
        answered(fixtures / "files/quiz.csv", **BY_NUMBER)
    assert read_texts(fixtures / "files/one_column.csv") == ["apple", "banana", "cherry"]


def test_stray_quotes_far_down_a_file_name_their_line(tmp_path):
    lines = ["question\tanswer", *(f"Is it {n}?\tYes" for n in range(1500)), 'Motto?\t"Be kind', 'Wide?\t12"']
    with pytest.raises(UserError, match="line 1502: a quote"):
        answered(written(tmp_path / "a.tsv", "\n".join(lines)))


def test_a_sheet_of_notes_is_not_taken_for_answers(tmp_path, caplog):
    notes = [["Owner", "The front desk"], ["Last checked", "In the spring"], ["To do", "Add the prices"]]
    assert answered(written(tmp_path / "a.xlsx", workbook(notes=notes, faq=[["Question", "Answer"], *PAIRS]))) == PAIRS
    assert "(sheet notes) has no columns" in caplog.text


def test_a_story_and_a_table_of_posts_are_text(tmp_path):
    story = "Who is there?\n\nNobody spoke.\n\nAre you sure?\n\n" + "The wind blew over the long grass.\n\n" * 30
    posts = delimited([["user", "tweet"], *([f"user{n}", f"This is my post number {n} of the day"] for n in range(9))])
    for name, content in {"story.txt": story, "posts.csv": posts, "why.md": "# Why?\n\nBecause of this."}.items():
        assert kind_of(Source.find(written(tmp_path / name, content))) == "text"


@given(
    rows=st.lists(
        st.tuples(*[st.text("ab ,;\"'|é\n", min_size=1).map(lambda text: f"x{text}y")] * 2), min_size=1, max_size=8
    ),
    delimiter=st.sampled_from(",;|\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_a_spreadsheet_writes_is_read_back(rows, delimiter, encoding, tmp_path):
    path = written(tmp_path / "a.csv", delimited([["Question", "Answer"], *rows], delimiter=delimiter).encode(encoding))
    assert answered(path) == list(map(list, rows))
