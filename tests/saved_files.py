"""Files as other programs save them."""

import csv
import io

import openpyxl
import pyarrow as pa
from pyarrow import parquet


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def delimited(rows, **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows(rows)
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def as_parquet(records):
    parquet.write_table(pa.Table.from_pylist(records), buffer := io.BytesIO())
    return buffer.getvalue()
