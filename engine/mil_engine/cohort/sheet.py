"""Label sheets, slide tables and split files, reduced to one row per slide."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from mil_engine.cohort.columns import (
    CASE_HEADERS,
    LABEL_HEADERS,
    SLIDE_HEADERS,
    SPLITS,
    TCGA_PATIENT,
    Split,
    key,
    label_column,
    named_column,
    patient_key,
    possible_patients,
    split_column,
)
from mil_engine.cohort.labels import cell_value, label_text, meanings, require_value
from mil_engine.cohort.table import Table, read_table
from mil_engine.core.errors import CohortError
from mil_engine.inputs.source import strip_suffixes

log = logging.getLogger(__name__)

TOTAL = re.compile(
    r"((grand|sub) ?)?(totals?|sum|summe|gesamt|totale|totaal)( slides| cases| patients)?:?( ?[=(].*)?|n ?= ?\d+"
)
MERGED = {"label": "labels", "case_id": "patients", "split": "splits", "site": "sites", "fold": "folds"}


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
    """Empty if none is the patient."""
    split_column: str | None = None
    """Empty if none is the split."""
    tab: str | None = None
    """Of the workbook `labels`."""
    label_as: tuple[str, ...] = ()
    """Each is `OLD=NEW`, or `OLD=` for no label."""
    site_column: str | None = None
    fold_column: str | None = None
    """Each is empty if there is none."""


@dataclass(frozen=True)
class Row:
    slide_id: str
    """Its `name` or, if rows with other folders have that too, its `path`."""
    label: str
    """Empty if unlabelled."""
    case_id: str
    split: Split | None
    where: str
    """File and row, for messages."""
    path: str = ""
    """The id as it was written."""
    groups: Mapping[str, str] = field(default_factory=dict)
    """Its cells in unused columns that may be the patient."""
    site: str = ""
    fold: str = ""

    @property
    def name(self) -> str:
        return strip_suffixes(path_parts(self.slide_id)[-1])


def path_parts(cell: str) -> list[str]:
    return re.split(r"[/\\]", cell.rstrip("/\\"))


def _named(rows: list[Row]) -> list[Row]:
    """From rows whose ids are as they were written."""
    folders = defaultdict(set)
    for row in rows:
        if parents := path_parts(key(row.slide_id))[:-1]:
            folders[key(row.name)].add(tuple(parents))
    return [
        replace(row, path=row.slide_id, slide_id=row.slide_id if len(folders[key(row.name)]) > 1 else row.name)
        for row in rows
    ]


def _split(cell: str, where: str) -> Split | None:
    if cell_value(cell) and key(cell) not in SPLITS:
        raise CohortError(f"{where}: the split is {cell}; write train, val or test, or give --split-column")
    return SPLITS.get(key(cell))


def _ragged_rows(table: Table) -> Iterator[Row]:
    """A column of ids for each split, perhaps with `<split>_label` beside it; or CLAM's table of True and False."""
    for name, split in SPLITS.items():
        if (ids := table.column([name])) is None:
            continue
        labels = table.column([f"{name}_label"])
        for number, cells in table.rows:
            cell = {"true": cells[0], "false": ""}.get(key(cells[ids]), cell_value(cells[ids]))
            if cell:
                require_value(cell, f"{table.path}, row {number}")
                label = "" if labels is None else cells[labels]
                yield Row(cell, label, "", split, f"{table.path}, row {number}")


def _table_rows(table: Table, sheets: Sheets, labelled: bool, by_patient: bool) -> Iterator[Row]:
    def own(column: str | None) -> str | None:
        """With several tables, a name is for those that have it."""
        is_only_table = not (sheets.slide_table or sheets.splits)
        return column if is_only_table or not column or table.column([column]) is not None else None

    path = table.path
    case = named_column(table, sheets.case_column if path != sheets.splits else None, CASE_HEADERS)
    slide = case if by_patient else named_column(table, sheets.slide_column, (*SLIDE_HEADERS, "id", "name", "1"))
    if slide is None:
        remedy = "--case-column" if by_patient else "--slide-column, or --slide-table if it has a row per patient"
        names = ", ".join(filter(None, table.first_row))
        raise CohortError(f"{path}: cannot tell which column holds the ids ({names}); give {remedy}")
    label = named_column(table, sheets.label_column, LABEL_HEADERS) if labelled else None
    is_overruled = sheets.splits and path != sheets.splits
    split = None if is_overruled else split_column(table, own(sheets.split_column), {slide, case, label})
    site = named_column(table, own(sheets.site_column), ("site",))
    fold = named_column(table, own(sheets.fold_column), ("fold",))
    site, fold = (None if at in (slide, case, label, split) else at for at in (site, fold))
    label = label_column(table, sheets.label_column, {slide, case, split, site, fold}) if labelled else None
    is_settled = sheets.case_column is not None or sheets.slide_table or not labelled
    suspects = [] if is_settled else possible_patients(table, slide, case, {slide, case, split, label, site, fold})
    for number, cells in table.rows:
        where = f"{path}, row {number}"
        name, label_cell, case_cell, split_cell, site_cell, fold_cell = (
            "" if at is None else cells[at] for at in (slide, label, case, split, site, fold)
        )
        if TOTAL.fullmatch(key(name or next(filter(None, cells)))) and not label_cell.isalpha():
            log.warning("%s is a row of totals, and is left out", where)
            continue
        for cell in (name, case_cell, split_cell, site_cell, fold_cell):
            require_value(cell, where)
        if name:
            groups = {table.name(at): cells[at] for at in suspects if cell_value(cells[at])}
            row = Row(name, label_cell, cell_value(case_cell), _split(split_cell, where), where, groups=groups)
            yield replace(row, site=label_text(cell_value(site_cell)), fold=label_text(cell_value(fold_cell)))
        elif label_cell:
            raise CohortError(f"{where}: a label without an id; fill it in or delete the row")


def _rows(path: Path, sheets: Sheets, *, labelled: bool, by_patient: bool = False) -> list[Row]:
    columns = sheets.slide_column, sheets.label_column, sheets.case_column, sheets.split_column
    given = [name for name in columns if name and not name.isdigit()]
    known = [*SLIDE_HEADERS, *CASE_HEADERS, *LABEL_HEADERS, "split", "train_label", *given]
    table = read_table(path, known if labelled else [*known, "val", "test"], sheets.tab if labelled else None)
    is_ragged = table.has_header and table.column(["train"]) is not None
    if is_ragged and not (labelled and table.column((*LABEL_HEADERS, sheets.label_column or "label")) is not None):
        rows = list(_ragged_rows(table))
    else:
        rows = list(_table_rows(table, sheets, labelled, by_patient))
    first_rows: dict[str, str] = {}
    for row in rows:
        first_rows.setdefault(row.label, row.where)
    classes = meanings(first_rows, sheets.label_as)
    rows = [replace(row, label=classes[row.label]) for row in rows]
    return [replace(row, slide_id=patient_key(row.slide_id)) for row in rows] if by_patient else _named(rows)


def _merge(rows: list[Row]) -> dict[str, Row]:
    """One row per id. Repeats may fill each other's gaps, but not disagree."""
    merged: dict[str, Row] = {}
    for row in rows:
        first = merged.setdefault(key(row.slide_id), row)
        for name, what in MERGED.items():
            one, other = getattr(first, name), getattr(row, name)
            same = patient_key if name == "case_id" else key
            if one and other and same(one) != same(other):
                raise CohortError(
                    f"{row.slide_id} has two {what}: {one} ({first.where}) and {other} ({row.where}); keep one"
                )
        merged[key(row.slide_id)] = replace(
            first, **{name: getattr(first, name) or getattr(row, name) for name in MERGED}
        )
    return merged


def _by_patient(rows: list[Row]) -> list[Row]:
    """Fill in patients from TCGA barcodes, and give all of a patient's slides one split."""
    rows = [
        replace(row, case_id=barcode[0].upper())
        if not row.case_id and (barcode := TCGA_PATIENT.match(row.name))
        else row
        for row in rows
    ]
    decided: dict[str, Row] = {}
    for row in rows:
        if (
            row.case_id
            and row.split
            and (first := decided.setdefault(patient_key(row.case_id), row)).split != row.split
        ):
            raise CohortError(
                f"patient {row.case_id} is in two splits: {first.split} ({first.where}) and {row.split} ({row.where}); "
                "put all of a patient's slides in one"
            )
    return [replace(row, split=decided.get(patient_key(row.case_id), row).split) for row in rows]


def _require_splits(rows: list[Row], sheets: Sheets) -> None:
    """A slide that was meant for the test must not train by default."""
    folders = {SPLITS.get(folder) for row in rows for folder in path_parts(key(row.path))[:-1]}
    if {"train", "test"} <= folders and sheets.split_column is None and not any(row.split for row in rows):
        raise CohortError(
            f"{sheets.labels}: its paths name train and test folders; add a split column, or give --split-column ''"
        )
    if any(row.split for row in rows) and (blank := next((row for row in rows if row.label and not row.split), None)):
        raise CohortError(
            f"{blank.where}: {blank.slide_id} has a label and, unlike other rows, no split; write train, val or test"
        )


def _require_patients_named(rows: list[Row]) -> None:
    """Without splits, any two patients may be parted for validation."""
    firsts: dict[tuple[str, str], Row] = {}
    for row in (row for row in rows if not TCGA_PATIENT.match(row.name)):
        for column, cell in row.groups.items():
            first = firsts.setdefault((column, patient_key(cell)), row)
            is_one_case = first is row or (row.case_id and patient_key(row.case_id) == patient_key(first.case_id))
            if not is_one_case and (first.split != row.split or not row.split):
                raise CohortError(
                    f"the column {column} may be the patient, and {cell} ({first.where}; {row.where}) would be on "
                    f"both sides of a split; name the patient's column with --case-column, or '' if none is"
                )


def read_sheets(sheets: Sheets) -> list[Row]:
    if sheets.slide_table:
        patients = _merge(_rows(sheets.labels, sheets, labelled=True, by_patient=True))
        rows = []
        for row in _rows(sheets.slide_table, sheets, labelled=False):
            if not row.case_id:
                raise CohortError(f"{row.where}: no patient for this slide; fill it in, or give --case-column")
            patient = patients.get(patient_key(row.case_id), row)
            inherited = {name: getattr(row, name) or getattr(patient, name) for name in ("split", "site", "fold")}
            rows.append(replace(row, label=patient.label, **inherited))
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
    rows = _by_patient(list(slides.values()))
    for what, column in (("split", sheets.split_column), ("site", sheets.site_column), ("fold", sheets.fold_column)):
        if column and not any(getattr(row, what) for row in rows):
            raise CohortError(f"{sheets.labels}: no row has a {what} in a column {column}; check --{what}-column")
    _require_splits(rows, sheets)
    _require_patients_named(rows)
    return rows


def read_cases(path: Path) -> list[Row]:
    """Slides and their cases, for which no label is needed."""
    column = "case_id" if read_table(path, (*SLIDE_HEADERS, *CASE_HEADERS)).column(["case_id"]) is not None else None
    rows = list(
        _merge(
            _rows(
                path, Sheets(path, case_column=column, split_column="", site_column="", fold_column=""), labelled=False
            )
        ).values()
    )
    if not any(row.case_id for row in rows):
        raise CohortError(f"{path}: no cases there; it needs the columns slide_id and case_id")
    if blank := next((row for row in rows if not row.case_id), None):
        raise CohortError(f"{blank.where}: {blank.slide_id} has no case; fill it in, also where cells were merged")
    return rows
