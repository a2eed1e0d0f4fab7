"""A workbook's visible tabs as text cells."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from mil_engine.core.errors import CohortError

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
NO_VALUE = "#FORMULA!"  # stands for a formula whose value is not stored
ODS_FAULTS = {
    "cells merged across rows": re.compile(rb'number-rows-spanned="(?!1")'),
    "errors such as #REF!, and formulas with no stored value,": re.compile(
        rb'value-type="error"|<table:table-cell(?![^>]*value-type=)[^>]*table:formula=[^>]*/>'
    ),
}

Rows = list[list[str]]


def header_key(text: str) -> str:
    """`Slide ID`, `slide-id` and `slide_id` are one header."""
    return re.sub(r"[\W_]+", "", text).casefold()


def _text(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _xls_errors(path: Path, tab: str) -> Iterator[tuple[int, int, str]]:
    import xlrd

    sheet = xlrd.open_workbook(path, verbosity=0).sheet_by_name(tab)
    for row, cells in enumerate(sheet.get_rows()):
        faulty = ((column, cell) for column, cell in enumerate(cells) if cell.ctype == xlrd.XL_CELL_ERROR)
        yield from ((row, column, xlrd.error_text_from_code[cell.value]) for column, cell in faulty)


def _xlsx_errors(path: Path, tab: str) -> Iterator[tuple[int, int, str]]:
    from openpyxl import load_workbook

    with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it drops
        books = [load_workbook(path, read_only=True, data_only=is_stored) for is_stored in (True, False)]
        with closing(books[0]), closing(books[1]):
            for book in books:
                book[tab].reset_dimensions()  # writers misstate them
            for rows in zip(books[0][tab].rows, books[1][tab].rows, strict=True):
                for stored, written in zip(*rows, strict=True):
                    if stored.data_type == "e":
                        yield stored.row - 1, stored.column - 1, stored.value or NO_VALUE
                    elif (written.data_type, stored.data_type, stored.value) == ("f", "n", None):
                        yield written.row - 1, written.column - 1, NO_VALUE


def read_workbook(path: Path, tab: str | None) -> dict[str, Rows]:
    """A merged cell counts in each of its rows, and an error is its text. Read as blank, either would drop a fact."""
    book, readings, suffix = CalamineWorkbook.from_path(path), {}, path.suffix.lower()
    for what, pattern in ODS_FAULTS.items() if suffix == ".ods" else ():
        if pattern.search(zipfile.Path(path, "content.xml").read_bytes()):
            raise CohortError(f"{path}: {what} cannot be read from this format; save it as xlsx")
    shown = [
        each.name
        for each in book.sheets_metadata
        if each.visible == SheetVisibleEnum.Visible and each.typ == SheetTypeEnum.WorkSheet
    ]
    if tab and not any(header_key(name) == header_key(tab) for name in shown):
        raise CohortError(f"{path}: no visible tab {tab}; it has {', '.join(shown)}")
    for name in (name for name in shown if not tab or header_key(name) == header_key(tab)):
        sheet = book.get_sheet_by_name(name, load_merged_cells=suffix != ".ods")
        readings[name] = rows = [[_text(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
        if suffix == ".ods":
            continue
        for at, column, error in (_xls_errors if suffix == ".xls" else _xlsx_errors)(path, name):
            rows += [[] for _ in range(at + 1 - len(rows))]
            rows[at] += [""] * (column + 1 - len(rows[at]))
            rows[at][column] = error
        for (top, column), (bottom, _) in sheet.merged_cell_ranges:
            for row in rows[top + 1 : bottom + 1]:
                row[column : column + 1] = rows[top][column : column + 1]
    return readings
