"""Rows saved in the formats that have types."""

import io

import pyarrow
from openpyxl import Workbook
from pyarrow import parquet

HEADER = ["text", "label"]


def as_parquet(rows, header=HEADER):
    columns = dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))
    parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def workbook(*sheets, change=lambda sheet: None):
    book = Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
        change(sheet)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()
