"""Label sheets, slide tables and split files, reduced to one row per slide."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from mil_engine.core.errors import CohortError
from mil_engine.inputs.discover import strip_suffixes
from mil_train.cohort.table import Table, read_table

Split = Literal["train", "val", "test"]

SLIDE_HEADERS = ("slide_id", "slide", "slide_name", "filename", "filenames", "file", "image_id", "image", "wsi")
CASE_HEADERS = ("case_id", "patient_id", "patient", "case")
LABEL_HEADERS = ("label", "labels", "class", "diagnosis", "target")
SPLIT_HEADERS = ("split", "set", "subset", "partition")
SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Spreadsheets and R write these for an empty cell. `None` is not among them: it can be a class.
MISSING = {"na", "n/a", "#n/a", "nan", "null", "-", "?"}
TCGA_PATIENT = re.compile(r"TCGA-\w\w-\w{4}(?=-|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Sheets:
    """Where the labels are, and the columns' names where they cannot be told."""

    labels: Path
    slide_table: Path | None = None
    """Maps slides to patients, when `labels` has a row per patient."""
    splits: Path | None = None
    slide_column: str | None = None
    label_column: str | None = None
    case_column: str | None = None


@dataclass(frozen=True)
class Row:
    slide_id: str
    label: str
    """Empty if unlabelled."""
    case_id: str
    split: Split | None
    where: str
    """File and row, for messages."""


def key(text: str) -> str:
    """Ids and classes match whatever their case, and however their accents are encoded."""
    return unicodedata.normalize("NFC", text).casefold()


def _slide_id(cell: str) -> str:
    return strip_suffixes(re.split(r"[/\\]", cell)[-1])


def _value(cell: str) -> str:
    return "" if key(cell) in MISSING else cell


def label_text(cell: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", _value(cell))


def _column(table: Table, given: str | None, usual: tuple[str, ...]) -> int | None:
    found = table.column([given] if given else usual)
    if given and found is None:
        raise CohortError(f"{table.path}: no column {given}; it has {', '.join(filter(None, table.header))}")
    return found


def _label_column(table: Table, sheets: Sheets, taken: set[int | None]) -> int:
    found = _column(table, sheets.label_column, LABEL_HEADERS if table.has_header else ("2",))
    others = [index for index, name in enumerate(table.header) if name and index not in taken]
    if found is None and len(others) != 1:
        names = ", ".join(table.header[index] for index in others) or "no other column"
        raise CohortError(f"{table.path}: cannot tell which column holds the label ({names}); give --label-column")
    return others[0] if found is None else found


def _split(cell: str, where: str) -> Split | None:
    if _value(cell) and key(cell) not in SPLITS:
        raise CohortError(f"{where}: the split is {cell}; write train, val or test, or leave it empty")
    return SPLITS.get(key(cell))


def _ragged_rows(table: Table) -> Iterator[Row]:
    """A column of ids for each split, perhaps with `<split>_label` beside it; or CLAM's table of True and False."""
    for name, split in SPLITS.items():
        if (ids := table.column([name])) is None:
            continue
        labels = table.column([f"{name}_label"])
        for number, cells in table.rows:
            cell = {"true": cells[0], "false": ""}.get(key(cells[ids]), _value(cells[ids]))
            if cell:
                label = "" if labels is None else label_text(cells[labels])
                yield Row(_slide_id(cell), label, "", split, f"{table.path}, row {number}")


def _rows(path: Path, sheets: Sheets, *, labelled: bool, by_patient: bool = False) -> list[Row]:
    given = [
        name for name in (sheets.slide_column, sheets.label_column, sheets.case_column) if name and not name.isdigit()
    ]
    known = [*SLIDE_HEADERS, *CASE_HEADERS, *LABEL_HEADERS, "split", "train_label", *given]
    table = read_table(path, known if labelled else [*known, "val", "test"])
    if table.has_header and table.column(["train"]) is not None:
        return list(_ragged_rows(table))
    case = _column(table, sheets.case_column if path != sheets.splits else None, CASE_HEADERS)
    slide = case if by_patient else _column(table, sheets.slide_column, (*SLIDE_HEADERS, "id", "name", "1"))
    if slide is None:
        remedy = "--case-column" if by_patient else "--slide-column, or --slide-table if it has a row per patient"
        raise CohortError(f"{path}: cannot tell which column holds the ids; give {remedy}")
    split = table.column(SPLIT_HEADERS)
    label = _label_column(table, sheets, {slide, case, split}) if labelled else None
    rows = []
    for number, cells in table.rows:
        where = f"{path}, row {number}"
        name, label_cell, case_cell, split_cell = (
            "" if at is None else cells[at] for at in (slide, label, case, split)
        )
        if not name:
            if label_cell:
                raise CohortError(f"{where}: a label without an id; fill it in or delete the row")
            continue
        rows.append(Row(_slide_id(name), label_text(label_cell), _value(case_cell), _split(split_cell, where), where))
    return rows


def _merge(rows: list[Row]) -> dict[str, Row]:
    """One row per id. Repeats may fill each other's gaps, but not disagree."""
    merged: dict[str, Row] = {}
    for row in rows:
        first = merged.setdefault(key(row.slide_id), row)
        for name, what in (("label", "labels"), ("case_id", "patients"), ("split", "splits")):
            one, other = getattr(first, name), getattr(row, name)
            if one and other and key(one) != key(other):
                raise CohortError(
                    f"{row.slide_id} has two {what}: {one} ({first.where}) and {other} ({row.where}); keep one"
                )
        merged[key(row.slide_id)] = replace(
            first, label=first.label or row.label, case_id=first.case_id or row.case_id, split=first.split or row.split
        )
    return merged


def _by_patient(rows: list[Row]) -> list[Row]:
    """Fill in patients from TCGA barcodes, and give all of a patient's slides one split."""
    rows = [
        replace(row, case_id=barcode[0].upper())
        if not row.case_id and (barcode := TCGA_PATIENT.match(row.slide_id))
        else row
        for row in rows
    ]
    decided: dict[str, Row] = {}
    for row in rows:
        if row.case_id and row.split and (first := decided.setdefault(key(row.case_id), row)).split != row.split:
            raise CohortError(
                f"patient {row.case_id} is in two splits: {first.split} ({first.where}) and {row.split} ({row.where}); "
                "put all of a patient's slides in one"
            )
    return [replace(row, split=decided.get(key(row.case_id), row).split) for row in rows]


def read_sheets(sheets: Sheets) -> list[Row]:
    if sheets.slide_table:
        patients = _merge(_rows(sheets.labels, sheets, labelled=True, by_patient=True))
        rows = []
        for row in _rows(sheets.slide_table, sheets, labelled=False):
            if not row.case_id:
                raise CohortError(f"{row.where}: no patient for this slide; fill it in, or give --case-column")
            patient = patients.get(key(row.case_id), row)
            rows.append(replace(row, label=patient.label, split=row.split or patient.split))
    else:
        rows = _rows(sheets.labels, sheets, labelled=True)
    slides = _merge(rows)
    if sheets.splits:
        # As in CLAM, the split file decides who takes part.
        listed = _merge(_rows(sheets.splits, sheets, labelled=False))
        if stranger := next((row for name, row in listed.items() if name not in slides), None):
            raise CohortError(f"{stranger.where}: {stranger.slide_id} is not in {sheets.labels}; add it there")
        slides = {name: replace(slides[name], split=row.split, where=row.where) for name, row in listed.items()}
    if not slides:
        raise CohortError(f"{sheets.labels}: no slides in the sheet")
    return _by_patient(list(slides.values()))
