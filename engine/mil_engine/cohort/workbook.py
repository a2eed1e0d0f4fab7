"""A workbook's visible tabs as text cells."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from xml.etree import ElementTree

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
    """From the sheet's own XML, since libraries that tell errors refuse many a sound workbook for its styles."""
    with zipfile.ZipFile(path) as archive:
        book, links = (
            ElementTree.fromstring(archive.read(f"xl/{each}")) for each in ("workbook.xml", "_rels/workbook.xml.rels")
        )
        (sheet,) = (each for each in book.iterfind(".//{*}sheet") if each.get("name") == tab)
        link = next(value for name, value in sheet.items() if name.endswith("}id"))
        target = next(each.attrib["Target"] for each in links if each.get("Id") == link)
        content = ElementTree.fromstring(archive.read(posixpath.join("/xl", target)[1:]))
    number = 0
    for row in content.iterfind("{*}sheetData/{*}row"):
        number, column = int(row.get("r", number + 1)), 0
        for cell in row:
            letters = cell.get("r", "").rstrip("0123456789")
            column = reduce(lambda total, each: 26 * total + ord(each) - ord("A") + 1, letters, 0) or column + 1
            stored, kind = cell.findtext("{*}v"), cell.get("t", "n")
            if kind == "e" or (kind == "n" and not stored and cell.find("{*}f") is not None):
                yield number - 1, column - 1, stored or NO_VALUE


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
