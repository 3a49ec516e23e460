"""Each cell reads as its spreadsheet shows it. The expected texts are what LibreOffice shows."""

import datetime
import tracemalloc
import zipfile

import openpyxl
import pytest
import xlwt
from saved_files import workbook, written

from lmkiln import read_texts
from lmkiln.readers.layouts.answered import read_answered
from lmkiln.readers.sources import Source
from lmkiln.readers.tables import xlsx

SHOWN = [
    (0.15, "0%", "15%"),
    (0.12345, "0.00%", "12.35%"),
    (7, "000", "007"),
    (2.5, "0", "3"),
    (1.5, "0.0#", "1.5"),
    (7, "#.##", "7"),
    (1250, '"$"#,##0.00', "$1,250.00"),
    (-1250, "#,##0_);[Red](#,##0)", "(1,250)"),
    (-3, "0.0", "-3.0"),
    (25, "#,##0.00\\ [$€-407]", "25.00 €"),
    (0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$-"),
    (3, '0" days"', "3 days"),
    (7, "@", "7"),
    (1200, "0.00E+00", "1.20E+03"),
    (999.999, "0.00E+00", "1.00E+03"),
    (0.004, "##0.0E+0", "4.0E-3"),
    (-3.25, "# ?/?", "-3 1/4"),
    (1.5, "# ?/8", "1 4/8"),
    (1200, "#,##0,", "1"),
    (5552671, "[<=9999999]###-####;(###) ###-####", "555-2671"),
    (1234.5678, '[>=1000000]0.0,,"M";[>=1000]0.0,"K";0', "1.2K"),
    (1234567890, '00"."000"."000"-"00', "12.345.678-90"),
    (45000, "dd/mm/yyyy", "15/03/2023"),
    (45000, "dddd, mmmm d, yyyy", "Wednesday, March 15, 2023"),
    (45000.604166666664, "yyyy-mm-dd hh:mm", "2023-03-15 14:30"),
    (0.004, "mm:ss.0", "05:45.6"),
]


def pairs(path):
    return [(row.question, row.answer) for row in read_answered(Source.find(path))]


def test_numbers_keep_their_formats_in_new_and_old_workbooks(tmp_path):
    new, old = openpyxl.Workbook(), xlwt.Workbook()
    new.active["B2"] = "text"
    old.add_sheet("only").write(1, 1, "text")
    for row, (value, code, _) in enumerate(SHOWN, 2):
        new.active.cell(row + 1, 2, value).number_format = code
        old.get_sheet(0).write(row, 1, value, xlwt.easyxf(num_format_str=code))
    new.save(tmp_path / "a.xlsx")
    old.save(str(tmp_path / "a.xls"))
    assert read_texts(tmp_path / "a.xlsx") == read_texts(tmp_path / "a.xls") == [shown for *_, shown in SHOWN]


def test_telephone_numbers_fractions_and_durations(fixtures):
    assert [answer for _, answer in pairs(fixtures / "files/number_formats.xlsx")] == [
        *("(415) 555-2671", "012-34-5678", "1/2", "36:00", "2.5M", "2:30 PM", "0912 345 678", "$1,250.00", "3.50 €")
    ]


def test_cells_without_a_format_of_their_own(tmp_path):
    cells = [7, 0.1 + 0.2, 12345678901234, datetime.date(2024, 3, 9), True]
    path = written(tmp_path / "a.xlsx", workbook(only=[["text"], *([cell] for cell in cells)]))
    assert read_texts(path) == ["7", "0.3", "12345678901234", "2024-03-09", "TRUE"]


def test_hidden_rows_and_errors_are_left_out_and_counted(fixtures, caplog):
    assert pairs(fixtures / "files/hidden_rows.xlsx") == [("a?", "b")]
    assert "Left out 1 hidden row" in caplog.text and "2 cells" in caplog.text and "Left out 2 rows" in caplog.text


def open_document(path, rows, columns=""):
    prefixes = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        table = f'<table:table table:name="FAQ">{columns}{rows}</table:table>'
        body = f"<office:body><office:spreadsheet>{table}</office:spreadsheet></office:body>"
        archive.writestr("content.xml", f"<office:document-content {prefixes}>{body}</office:document-content>")
    return path


def ods_row(*texts, row="", last='office:value-type="string"'):
    kinds = [*['office:value-type="string"'] * (len(texts) - 1), last]
    cells = (
        f"<table:table-cell {kind}><text:p>{text}</text:p></table:table-cell>"
        for kind, text in zip(kinds, texts, strict=True)
    )
    return f"<table:table-row {row}>{''.join(cells)}</table:table-row>"


@pytest.mark.parametrize("kind", ["xlsx", "xls", "ods"])
def test_hidden_rows_and_columns_and_tall_cells_in_each_format(kind, tmp_path, caplog):
    rows = [["Question", "Answer", "Answer"], ["Open?", "Old", "At nine"], ["When?", "Old"], ["Secret?", "Old", "Yes"]]
    path = tmp_path / f"a.{kind}"
    if kind == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.active.merge_cells("C2:C3")
        book.active.row_dimensions[4].hidden = book.active.column_dimensions["B"].hidden = True
        book.save(path)
    elif kind == "xls":
        sheet = (book := xlwt.Workbook()).add_sheet("FAQ", cell_overwrite_ok=True)
        for number, row in enumerate(rows):
            for column, text in enumerate(row):
                sheet.write(number, column, text)
        sheet.write_merge(1, 2, 2, 2, "At nine")
        sheet.row(3).hidden = sheet.col(1).hidden = True
        book.save(str(path))
    else:
        lines = [ods_row(*rows[0]), ods_row(*rows[1], last='table:number-rows-spanned="2"'), ods_row(*rows[2])]
        lines.append(ods_row(*rows[3], row='table:visibility="filter"'))
        open_document(path, "".join(lines), '<table:table-column/><table:table-column table:visibility="collapse"/>')
    assert pairs(path) == [("Open?", "At nine"), ("When?", "At nine")]
    assert "Left out 1 hidden row" in caplog.text and "Left out 1 hidden column" in caplog.text


@pytest.mark.parametrize("gap", [1, 1_000_000])
def test_an_open_document_cell_gives_the_text_that_it_shows(gap, tmp_path):
    blank = f'<table:table-row table:number-rows-repeated="{gap}"><table:table-cell/></table:table-row>'
    price = ods_row("Price?", "3,50 €", last='office:value-type="currency" office:value="3.5"')
    assert pairs(open_document(tmp_path / "a.ods", ods_row("Question", "Answer") + blank + price)) == [
        ("Price?", "3,50 €")
    ]


def test_a_far_cell_takes_no_room_for_the_cells_before_it(fixtures, monkeypatch):
    sparse, calls = xlsx._sparse_rows, []
    monkeypatch.setattr(xlsx, "_sparse_rows", lambda *sheet: calls.append(sheet) or sparse(*sheet))
    tracemalloc.start()
    found, (_, peak) = pairs(fixtures / "files/far_cell.xlsx"), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == [("When?", "Now")] and calls and peak < 50e6
