"""Files as people really save them give the same documents as clean ones."""

import gzip
import json
import unicodedata
from pathlib import Path

import pytest
from saved_files import as_parquet, delimited, workbook, written

from lmkiln import UserError
from lmkiln.readers import files
from lmkiln.readers.layouts.texts import stream_documents
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.records import END
from lmkiln.readers.sources import Source

PORTUGUESE = "Não há coração que não sinta a emoção de uma canção à noite.\nA avó pôs o pão na mesa — é verdade!\n" * 4
VIETNAMESE = "Tiếng Việt là ngôn ngữ của người Việt và là ngôn ngữ chính thức tại Việt Nam.\n" * 4
CHINESE = "汉语是世界上使用人数最多的语言之一，也是联合国的正式语言。\n" * 4
TEXTS = ['He said "hi", then; left', "two\nlines", "007", "NA", "Việt 🐕 | tab\there"]


def documents(*paths, **options):
    return [
        part.decode()
        for part in b"".join(stream_documents(Source.find(paths, ReadOptions.of(options)))).split(END)[:-1]
    ]


def as_cp1258(text):
    """Windows keeps the vowel whole and adds the tone as a second character."""
    tones = "\u0300\u0301\u0303\u0309\u0323"
    letters = (unicodedata.normalize("NFD", letter) for letter in text)
    split = ("".join(sorted(parts, key=tones.__contains__)) for parts in letters)
    return "".join(
        unicodedata.normalize("NFC", parts.rstrip(tones)) + parts[len(parts.rstrip(tones)) :] for parts in split
    ).encode("cp1258")


@pytest.mark.parametrize(
    ("text", "encode"),
    [
        (VIETNAMESE, lambda text: text.encode("utf-8-sig")),
        (VIETNAMESE, lambda text: text.replace("\n", "\r\n").encode("utf-16")),
        (CHINESE, lambda text: text.encode("utf-16-le")),
        (PORTUGUESE, lambda text: text.encode("cp1252")),
        (VIETNAMESE, as_cp1258),
        (CHINESE, lambda text: text.encode("gb18030")),
        ("plain text\n" * 200_000 + "Việt", str.encode),
        ("ệ" * 800_000, str.encode),
    ],
    ids=["bom", "utf-16", "utf-16 bare", "cp1252", "cp1258", "gb18030", "late", "split between reads"],
)
def test_encodings(text, encode, tmp_path):
    assert documents(written(tmp_path / "a.txt", encode(text))) == [text]
    assert documents(written(tmp_path / "a.TXT.GZ", gzip.compress(encode(text)))) == [text]


def test_a_wrong_encoding_is_an_error_with_its_line(tmp_path):
    with pytest.raises(UserError, match=r"a\.txt, line 3: this is not utf-8"):
        documents(written(tmp_path / "a.txt", b"one\ntwo\ncaf\xe9\n"), encoding="utf-8")


GRID = [["id", "text"], *([number, text] for number, text in enumerate(TEXTS))]
RECORDS = [{"id": number, "Text": text} for number, text in enumerate(TEXTS)]
FILES = {
    "clean.csv": delimited(GRID),
    "semicolons.csv": delimited(GRID, delimiter=";"),
    "hint.csv": "sep=|\n" + delimited(GRID, delimiter="|"),
    "tabs.tsv": delimited(GRID, delimiter="\t").encode("utf-16"),
    "title.csv": delimited(
        [["Our notes, 2024"], [], [" ID ", "TEXT "], *GRID[1:3], ["", ""], *GRID[3:], []], delimiter=";"
    ),
    "padded title.csv": delimited([["Notes", "", ""], *([*row, ""] for row in GRID)]),
    "unnamed index.csv": delimited([["", "text"], *GRID[1:]]),
    "one column.csv": delimited([row[1:] for row in GRID]),
    "wide title.csv": delimited([["Exported", "2024-03-09"], ["By", "the office"], *GRID]),
    "joined.csv": delimited([*GRID[:3], GRID[0], *GRID[3:]]),
    "columns.json": json.dumps({"id": dict(enumerate(range(5))), "text": dict(enumerate(TEXTS))}),
    "lists.json": json.dumps({"id": list(range(5)), "text": TEXTS}),
    "joined.jsonl": "".join(f"\ufeff{json.dumps(record)}\n" for record in RECORDS),
    "other name.csv": delimited([["n", "Nội dung"], *GRID[1:]]),
    "rows.jsonl": "\r\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "rows.jsonl.gz": gzip.compress("\n".join(map(json.dumps, RECORDS)).encode()),
    "list.json": json.dumps(RECORDS, indent=1),
    "list.jsonl": json.dumps(RECORDS, indent=1),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS}),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "rows.parquet": as_parquet(RECORDS),
    "sheets.xlsx": workbook(first=[["Title"], [], *GRID[:3]], second=[GRID[0], [], *GRID[3:]]),
}


@pytest.mark.parametrize("name", FILES)
def test_tables(name, tmp_path):
    assert documents(written(tmp_path / name, FILES[name])) == TEXTS


def test_a_single_column_keeps_its_unquoted_commas(tmp_path):
    lines = ["Yes, we do", "No", "Red, green, or blue", "Maybe, later"]
    assert documents(written(tmp_path / "a.csv", "\n".join(["Text", *lines]))) == lines


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LONGEST_LINE", 2 << 20)
    with pytest.raises(UserError, match="a line of over 2 MB"):
        documents(written(tmp_path / "a.jsonl", "x" * (4 << 20)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "left,right\nsome words,more words\n", "--column: left, right"),
        ("a.csv", "id,text\n1,fine\n2,too, many\n3,fine\n", "line 3: 3 cells under 2"),
        ("a.csv", "id,text\n1,too, many\n2,too, many\n3,fine\n", "line 2: 3 cells under 2"),
        ("a.jsonl", '{"text": "\\ud800"}', "row 1: the text holds half"),
        ("a.odt", "PK", "Save it as .docx"),
        ("a.csv", 'id,text\n1,"open\n2,fine\n', "line 2: a quote"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2"),
        ("a.jsonl", '{"text": "some"}\n{"text": [1]}\n', "row 2: a cell holds a list"),
        ("a.xlsx", "not a workbook", "cannot be read as a spreadsheet"),
        ("a.parquet", "not parquet", "cannot be read as Parquet"),
        ("a.txt.gz", gzip.compress(b"text " * 100)[:-12], "cannot be read"),
        ("a.png", b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "is not text"),
    ],
)
def test_what_cannot_be_read_names_its_file_and_cause(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message) as raised:
        documents(written(tmp_path / name, content))
    assert name in str(raised.value)


def test_a_column_can_be_named(tmp_path):
    path = written(tmp_path / "a.csv", "Left,Right\nsome words,more words\n")
    assert documents(path, column="right") == ["more words"]
    with pytest.raises(UserError, match="Did you mean 'right'"):
        documents(path, column="rigth")


def test_folders_and_globs_skip_what_is_not_text_and_count_it(tmp_path, caplog):
    contents = {
        "b.md": "# B",
        "sub/a.py": "x = 1",
        ".git/config": "secret",
        ".env": "secret",
        "model/lmkiln.json": "{}",
    }
    contents |= {"logo.png": b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "package.json": '{"name": "one", "main": "two"}'}
    for name, content in contents.items():
        written(tmp_path / name, content)
    assert documents(tmp_path, tmp_path / "b.md") == ["# B", "x = 1"]
    assert (
        "Left out 4 items as hidden or not data" in caplog.text
        and "Left out 1 file or sheet: It is not clear" in caplog.text
    )
    assert documents(tmp_path / "**" / "*.py") == ["x = 1"]
    with pytest.raises(UserError, match="no file or folder"):
        documents(tmp_path / "*.rst")


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.txt", "**/*"])
def test_a_glob_gives_no_more_than_its_folder(pattern, tmp_path):
    for name in ("docs/a.txt", "docs/sub/b.txt", "docs/node_modules/x/c.txt", "docs/env/d.txt", "private/e.txt"):
        written(tmp_path / name, Path(name).stem)
    written(tmp_path / "docs/env/pyvenv.cfg", "home = x")
    (tmp_path / "docs/link").symlink_to(tmp_path / "private")
    assert documents(tmp_path / "docs" / pattern) == ["a", "b"]
    assert documents(tmp_path / "docs/node_modules/*/*.txt", tmp_path / "docs/link/*") == ["c", "e"]


def test_a_post_gives_its_body_and_names_its_other_fields(fixtures, caplog):
    path = fixtures / "files/post.json"
    assert documents(path) == documents(path, column="body") == [json.loads(path.read_text())["body"]]
    assert "Not read: 'title' (1 row), 'tags' (1 row)" in caplog.text


def test_a_log_with_colours_is_text(fixtures):
    assert documents(fixtures / "files/coloured.log") == [(fixtures / "files/coloured.log").read_text()]


def test_a_row_from_another_encoding_is_an_error_with_its_line(fixtures):
    with pytest.raises(UserError, match="line 4: this line is not UTF-8"):
        documents(fixtures / "files/two_encodings.csv", column="answer")


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ({"text": "short", "html": "long " * 500}, "sliver .* most of it is in 'html'"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "row 301: it has 'messages'"),
    ],
)
def test_records_that_change_after_the_first_hundreds_stop_the_run(late, message, tmp_path):
    path = written(tmp_path / "a.jsonl", "\n".join(map(json.dumps, [{"text": "short"}] * 300 + [late] * 300)))
    with pytest.raises(UserError, match=message):
        documents(path)
    assert set(documents(path, column="text")) == {"short"}


def test_a_text_in_a_chat_format_is_refused(tmp_path):
    with pytest.raises(UserError, match="chat format"):
        documents(written(tmp_path / "a.txt", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHo<|im_end|>"))
