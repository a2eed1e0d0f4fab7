"""Label sheets, slide tables and split files, reduced to one row per slide."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mil_engine.cohort.columns import (
    CASE_HEADERS,
    LABEL_HEADERS,
    SLIDE_HEADERS,
    SPLITS,
    Split,
    key,
    label_column,
    named_column,
    patient_key,
    possible_patients,
    split_column,
)
from mil_engine.cohort.labels import cell_value, label_text, meanings, require_value
from mil_engine.cohort.outcomes import (
    Observed,
    at_horizon,
    dividing_value,
    read_number,
    read_survival,
    require_plain_numbers,
    with_class,
)
from mil_engine.cohort.rows import (
    Row,
    merge_repeats,
    path_parts,
    require_one_outcome,
    require_patients_named,
    with_ids,
    with_patients,
)
from mil_engine.cohort.table import Table, read_table
from mil_engine.core.errors import CohortError, UsageError
from mil_engine.model.task import Outcome

log = logging.getLogger(__name__)

TOTAL = re.compile(
    r"((grand|sub) ?)?(totals?|sum|summe|gesamt|totale|totaal)( slides| cases| patients)?:?( ?=.*| ?\(n.*)?|n ?= ?\d+"
)


@dataclass(frozen=True)
class Sheets:
    """Where the labels are, and the columns' names where they cannot be told."""

    labels: Path | tuple[Path, ...]
    """Several are pooled."""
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
    time_column: str | None = None
    event_column: str | None = None
    horizon: float | None = None
    """With it, survival is two classes."""
    value_column: str | None = None

    def __post_init__(self) -> None:
        if bool(self.time_column) != bool(self.event_column) or (self.horizon and not self.time_column):
            raise UsageError("survival needs both --time-column and --event-column")
        if sum(map(bool, (self.label_column or self.label_as, self.time_column, self.value_column))) > 1:
            raise UsageError("give only one of --label-column, --time-column and --value-column")

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.labels if isinstance(self.labels, tuple) else (self.labels,)

    @property
    def names(self) -> str:
        return " and ".join(map(str, self.paths))

    @property
    def outcome_columns(self) -> list[str]:
        return [*filter(None, (self.time_column, self.event_column, self.value_column))]

    @property
    def is_by_patient(self) -> bool:
        """Whether a label belongs to the patient, and not to each slide."""
        return bool(self.slide_table or self.time_column)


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


def _outcome_cell(table: Table, columns: list[int], cells: list[str], horizon: float | None, where: str) -> str:
    """As text, so that it is merged and compared as a label is."""
    if len(columns) == 1:
        return "" if (value := read_number(cells[columns[0]], where)) is None else repr(value)
    if not (found := read_survival(cells[columns[0]], cells[columns[1]], table.name(columns[1]), where)):
        return ""
    return at_horizon(*found, horizon) if horizon else f"{found[0]!r} {'event' if found[1] else 'censored'}"


def _with_outcomes(rows: list[Row], sheets: Sheets) -> list[Row]:
    outcome = Outcome(kind="score" if sheets.value_column else "survival", name=sheets.outcome_columns[0])
    known = {r.label: Observed(outcome, float(r.label.split()[0]), "censored" not in r.label) for r in rows if r.label}
    if not known:
        raise CohortError(f"{sheets.names}: no row has a value in {' and '.join(sheets.outcome_columns)}")
    dividing = dividing_value(
        [known[row.label] for row in rows if row.label and row.split != "test"] or [*known.values()]
    )
    classes = {text: with_class(observed, dividing) for text, observed in known.items()}
    return [replace(r, label=classes[r.label][0], observed=classes[r.label][1]) if r.label else r for r in rows]


def _table_rows(table: Table, sheets: Sheets, labelled: bool, by_patient: bool) -> Iterator[Row]:
    def own(column: str | None) -> str | None:
        """With several tables, a name is for those that have it."""
        is_only_table = not (sheets.slide_table or sheets.splits or sheets.paths[1:])
        return column if is_only_table or not column or table.column([column]) is not None else None

    def pooled(column: str | None) -> str | None:
        return own(column) if sheets.paths[1:] else column

    path = table.path
    measured = [at for name in sheets.outcome_columns if labelled and (at := named_column(table, name, ())) is not None]
    for at in measured[:1]:
        require_plain_numbers([cells[at] for _, cells in table.rows], f"{path}, column {table.name(at)}")
    is_of_reviews = table.column(["reviewer_label"]) is not None
    labelled, label_name = (
        labelled and not measured,
        pooled(sheets.label_column) if is_of_reviews else sheets.label_column,
    )
    case = named_column(table, pooled(sheets.case_column) if path != sheets.splits else None, CASE_HEADERS)
    slide = (
        case if by_patient else named_column(table, pooled(sheets.slide_column), (*SLIDE_HEADERS, "id", "name", "1"))
    )
    if slide is None:
        remedy = "--case-column" if by_patient else "--slide-column, or --slide-table if it has a row per patient"
        names = ", ".join(filter(None, table.first_row))
        raise CohortError(f"{path}: cannot tell which column holds the ids ({names}); give {remedy}")
    label = named_column(table, label_name, LABEL_HEADERS) if labelled else None
    is_overruled = sheets.splits and path != sheets.splits
    split = None if is_overruled else split_column(table, own(sheets.split_column), {slide, case, label, *measured})
    site = named_column(table, own(sheets.site_column), ("site",))
    fold = named_column(table, own(sheets.fold_column), ("fold",))
    site, fold = (None if at in (slide, case, label, split) else at for at in (site, fold))
    label = label_column(table, label_name, {slide, case, split, site, fold}) if labelled else None
    is_settled = pooled(sheets.case_column) is not None or sheets.slide_table or not (labelled or measured)
    suspects = (
        [] if is_settled else possible_patients(table, slide, case, {slide, case, split, label, site, fold, *measured})
    )
    for number, cells in table.rows:
        where = f"{path}, row {number}"
        name, label_cell, case_cell, split_cell, site_cell, fold_cell = (
            "" if at is None else cells[at] for at in (slide, label, case, split, site, fold)
        )
        if (
            TOTAL.fullmatch(key(name or next(filter(None, cells))))
            and not split_cell.isalpha()
            and number == table.rows[-1][0]
        ):
            log.warning("%s is a row of totals, and is left out", where)
            continue
        for cell in (name, case_cell, split_cell, site_cell, fold_cell):
            require_value(cell, where)
        if measured:
            label_cell = _outcome_cell(table, measured, cells, sheets.horizon, where)
        if name and name != "#N/A":
            groups = {table.name(at): cells[at] for at in suspects if cell_value(cells[at])}
            row = Row(name, label_cell, cell_value(case_cell), _split(split_cell, where), where, groups=groups)
            yield replace(row, site=label_text(cell_value(site_cell)), fold=label_text(cell_value(fold_cell)))
        elif cell_value(label_cell):
            raise CohortError(f"{where}: a label without an id; fill it in or delete the row")


def _rows(path: Path, sheets: Sheets, *, labelled: bool, by_patient: bool = False) -> list[Row]:
    columns = sheets.slide_column, sheets.label_column, sheets.case_column, sheets.split_column
    given = [name for name in (*columns, *sheets.outcome_columns) if name and not name.isdigit()]
    known = [*SLIDE_HEADERS, *CASE_HEADERS, *LABEL_HEADERS, "split", "train_label", *given]
    table = read_table(path, known if labelled else [*known, "val", "test"], sheets.tab if labelled else None)
    is_ragged = table.has_header and table.column(["train"]) is not None
    if is_ragged and not (
        labelled and table.column((*LABEL_HEADERS, sheets.label_column or "label", *sheets.outcome_columns)) is not None
    ):
        rows = list(_ragged_rows(table))
    else:
        rows = list(_table_rows(table, sheets, labelled, by_patient))
    first_rows: dict[str, str] = {}
    for row in rows:
        first_rows.setdefault(row.label, row.where)
    if not sheets.outcome_columns:
        classes = meanings(first_rows, sheets.label_as)
        rows = [replace(row, label=classes[row.label]) for row in rows]
    return [replace(row, slide_id=patient_key(row.slide_id)) for row in rows] if by_patient else with_ids(rows)


def _require_splits(rows: list[Row], sheets: Sheets) -> None:
    """A slide that was meant for the test must not train by default."""
    folders = {SPLITS.get(folder) for row in rows for folder in path_parts(key(row.path))[:-1]}
    if {"train", "test"} <= folders and sheets.split_column is None and not any(row.split for row in rows):
        raise CohortError(
            f"{sheets.names}: its paths name train and test folders; add a split column, or give --split-column ''"
        )
    if any(row.split for row in rows) and (blank := next((row for row in rows if row.label and not row.split), None)):
        raise CohortError(
            f"{blank.where}: {blank.slide_id} has a label and, unlike other rows, no split; write train, val or test"
        )


def _require_patients_shared(sheets: Sheets, tables: list[list[Row]]) -> None:
    """One of several sheets may call the patient's column by another name, and so hide a test patient."""
    known = {patient_key(row.case_id) for rows in tables for row in rows if row.case_id}
    for path, rows in zip(sheets.paths, tables, strict=True):
        if known and not any(row.case_id for row in rows):
            table = read_table(path, (*SLIDE_HEADERS, *LABEL_HEADERS), sheets.tab)
            for at in range(len(table.header)):
                cells = {patient_key(row[at]) for _, row in table.rows} - {key(row.path) for row in rows}
                if len(shared := cells & known) > 2 or not all(map(str.isdigit, shared)):
                    raise CohortError(
                        f"{path}: the column {table.name(at)} holds patients of another sheet, such as {min(shared)}; "
                        "call it case_id"
                    )
            log.warning("%s names no patients, so one who is also in another sheet would count as two", path)


def read_sheets(sheets: Sheets) -> list[Row]:
    unsplit: set[str] = set()
    if sheets.slide_table:
        patients = merge_repeats(
            [row for path in sheets.paths for row in _rows(path, sheets, labelled=True, by_patient=True)]
        )
        rows = []
        for row in _rows(sheets.slide_table, sheets, labelled=False):
            if not row.case_id:
                raise CohortError(f"{row.where}: no patient for this slide; fill it in, or give --case-column")
            patient = patients.get(patient_key(row.case_id), row)
            inherited = {name: getattr(row, name) or getattr(patient, name) for name in ("split", "site", "fold")}
            rows.append(replace(row, label=patient.label, **inherited))
        if strangers := sorted({row.case_id for row in rows if patient_key(row.case_id) not in patients}):
            log.warning(
                "%d patients are not in %s, and so have no label: %s",
                len(strangers),
                sheets.names,
                ", ".join(strangers[:5]),
            )
    else:
        tables = [_rows(path, sheets, labelled=True) for path in sheets.paths]
        rows = with_ids([replace(row, slide_id=row.path) for table in tables for row in table])
        _require_patients_shared(sheets, tables)
        for table in (table for table in tables if tables[1:] and not any(row.split for row in table)):
            _require_splits(table, sheets)
        if any(row.split for row in rows):  # a whole sheet without splits, such as reviews.csv, adds to the training
            unsplit = {row.where for table in tables if not any(row.split for row in table) for row in table}
    slides = merge_repeats(rows)
    if sheets.splits:
        # As in CLAM, the split file decides who takes part.
        listed = merge_repeats(_rows(sheets.splits, sheets, labelled=False))
        if stranger := next((row for name, row in listed.items() if name not in slides), None):
            raise CohortError(f"{stranger.where}: {stranger.slide_id} is not in {sheets.names}; add it there")
        slides = {name: replace(slides[name], split=row.split, where=row.where) for name, row in listed.items()}
    if not slides:
        raise CohortError(f"{sheets.names}: no slides in the sheet")
    rows = with_patients(list(slides.values()))
    rows = [replace(row, split=row.split or "train") if row.where in unsplit else row for row in rows]
    for what, column in (("split", sheets.split_column), ("site", sheets.site_column), ("fold", sheets.fold_column)):
        if column and not any(getattr(row, what) for row in rows):
            raise CohortError(f"{sheets.names}: no row has a {what} in a column {column}; check --{what}-column")
    _require_splits(rows, sheets)
    require_patients_named(rows)
    if sheets.time_column:
        require_one_outcome(rows)
    for name in (sheets.label_column, sheets.case_column, sheets.slide_column) if sheets.paths[1:] else ():
        if name and all(read_table(path, [name], sheets.tab).column([name]) is None for path in sheets.paths):
            raise CohortError(f"{sheets.names}: none has a column {name}")
    return _with_outcomes(rows, sheets) if sheets.outcome_columns and not sheets.horizon else rows


def read_cases(path: Path) -> list[Row]:
    """Slides and their cases, for which no label is needed."""
    column = "case_id" if read_table(path, (*SLIDE_HEADERS, *CASE_HEADERS)).column(["case_id"]) is not None else None
    rows = list(
        merge_repeats(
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
