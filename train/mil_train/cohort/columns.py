"""Telling a sheet's columns. Those that keep test slides out of training are told by their values too."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from typing import Literal

from mil_engine.core.errors import CohortError
from mil_train.cohort.table import Table

Split = Literal["train", "val", "test"]

SLIDE_HEADERS = ("slide_id", "slide", "slide_name", "filename", "filenames", "file", "image_id", "image", "wsi")
PATIENT_HEADERS = ("patient_id", "patient")
CASE_HEADERS = (*PATIENT_HEADERS, "case_id", "case")  # a patient can have several cases
LABEL_HEADERS = ("label", "labels", "class", "diagnosis", "target")
SPLIT_HEADERS = ("split", "set", "subset", "partition")
SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
MEASURE = re.compile(r"-?\d+[.,]\d*[1-9]\d*|\d{1,4}([-/.])\d\d?\1\d{1,4}.*")  # a fraction or a date
FEWEST_PATIENTS, MOST_SLIDES_EACH, MOST_CASES_EACH = 5, 12, 2.5  # the last two are means


def key(text: str) -> str:
    """Ids and classes match whatever their case, and however their accents are encoded."""
    return unicodedata.normalize("NFC", text).casefold()


def patient_key(text: str) -> str:
    """Spreadsheets turn `017` into `17` or `17.0`."""
    return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", key(text))


def named_column(table: Table, given: str | None, usual: tuple[str, ...]) -> int | None:
    """An empty name says that there is none."""
    found = table.column(usual if given is None else filter(None, [given]))
    if given and found is None:
        raise CohortError(f"{table.path}: no column {given}; it has {', '.join(filter(None, table.header))}")
    return found


def _others(table: Table, taken: Collection[int | None]) -> dict[int, list[str]]:
    """The filled cells of each column that is not in use."""
    filled = {at: [cells[at] for _, cells in table.rows if cells[at]] for at in range(len(table.header))}
    return {at: cells for at, cells in filled.items() if cells and at not in taken}


def column_name(table: Table, at: int) -> str:
    return table.header[at] or str(at + 1)


def label_column(table: Table, given: str | None, taken: Collection[int | None]) -> int:
    found = named_column(table, given, LABEL_HEADERS if table.has_header else ())
    others = [at for at, name in enumerate(table.header) if name and at not in taken]
    if found is None and not (len(others) == 1 or (others and not table.has_header)):
        names = ", ".join(table.header[at] for at in others) or "no other column"
        raise CohortError(f"{table.path}: cannot tell which column holds the label ({names}); give --label-column")
    return others[0] if found is None else found


def split_column(table: Table, given: str | None, taken: Collection[int | None]) -> int | None:
    if given is not None:
        return named_column(table, given, ())
    found = {at for at in [table.column(SPLIT_HEADERS)] if at is not None}
    for at, cells in _others(table, {*taken, *found}).items():
        splits = [SPLITS.get(key(cell)) for cell in cells]
        if {"train", "test"} & {*splits} and 2 * splits.count(None) <= len(splits):
            found.add(at)
        elif (
            not found
            and len({*cells}) <= 3
            and re.search("train|test", " ".join([table.header[at], *{*cells}]).lower())
        ):
            raise CohortError(
                f"{table.path}: the column {column_name(table, at)} may mark the test slides; write train, val or "
                "test in it and give --split-column, or rule it out with --split-column ''"
            )
    if len(found) > 1:
        names = " and ".join(column_name(table, at) for at in sorted(found))
        raise CohortError(f"{table.path}: the columns {names} could each be the split; give --split-column")
    return next(iter(found), None)


def possible_patients(table: Table, slide: int, case: int | None, taken: Collection[int | None]) -> list[int]:
    """Unused columns that sort the slides, or whole cases, into many small groups."""
    if case is not None and table.column(PATIENT_HEADERS) == case:
        return []
    found = []
    for at, cells in _others(table, taken).items():
        members = defaultdict(set)
        for _, row in table.rows:
            if row[at]:
                members[patient_key(row[at])].add(row[slide if case is None else case])
        count = sum(map(len, members.values()))
        is_measure = table.header[at].startswith("age") or all(map(MEASURE.fullmatch, cells))
        divides = count == len(set().union(*members.values())) and 2 * len(cells) > len(table.rows)
        most = (MOST_SLIDES_EACH if case is None else MOST_CASES_EACH) * len(members)
        is_category = max(map(len, members.values())) > max(2, count / 3) or members.keys() <= SPLITS.keys()
        if (
            divides
            and not (is_measure or is_category)
            and min(FEWEST_PATIENTS, count / 2) <= len(members) < count <= most
        ):
            found.append(at)
    return found
