"""Telling a sheet's columns. Those that keep test slides out of training are told by their values too."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from typing import Literal

from mil_engine.cohort.table import Table
from mil_engine.core.errors import CohortError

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
SPLIT_WORD = re.compile(r"(?<![a-z])((train|test)(ing)?|h[oe]ld.?out|validation)(set)?(?![a-z])")
SPLIT_FLAG = re.compile(r"(is|in|for)?((train|test)(ing)?|h[oe]ldout)(set)?")
MOST_SPLIT_VALUES = 12
MEASURE = re.compile(r"-?\d+[.,]\d\d?|\d{4}-\d\d-\d\d.*|\d\d?([/.-])\d\d?\1(19|20)\d\d|\d\d?/\d\d?/\d\d")  # or a date
MEASURE_HEADER = re.compile(r"^age|(age|mm|cm|days|months|years)$")
FEWEST_PATIENTS, MOST_SLIDES_EACH, MOST_CASES_EACH = 5, 20, 4  # the last two are means
TCGA_PATIENT = re.compile(r"TCGA-\w\w-\w{4}(?=-|$)", re.IGNORECASE)


def key(text: str) -> str:
    """Ids and classes match whatever their case, and however their accents are encoded."""
    return unicodedata.normalize("NFC", text).casefold()


def patient_key(text: str) -> str:
    """Spreadsheets turn `017` into `17` or `17.0`. A TCGA barcode starts with its patient."""
    if barcode := TCGA_PATIENT.match(text):
        return key(barcode[0])
    return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", key(text))


def named_column(table: Table, given: str | None, usual: tuple[str, ...]) -> int | None:
    """An empty name says that there is none."""
    found = table.column(usual if given is None else filter(None, [given]))
    if given and found is None:
        has = "it has" if table.has_header else "its first row is"
        raise CohortError(f"{table.path}: no column {given}; {has} {', '.join(filter(None, table.first_row))}")
    return found


def _others(table: Table, taken: Collection[int | None]) -> dict[int, list[str]]:
    """The filled cells of each column that is not in use."""
    filled = {at: [cells[at] for _, cells in table.rows if cells[at]] for at in range(len(table.header))}
    return {at: cells for at, cells in filled.items() if cells and at not in taken}


def label_column(table: Table, given: str | None, taken: Collection[int | None]) -> int:
    found = named_column(table, given, LABEL_HEADERS if table.has_header else ())
    others = [at for at, name in enumerate(table.header) if name and at not in taken]
    if found is None and not (len(others) == 1 or (others and not table.has_header)):
        names = ", ".join(table.name(at) for at in others) or "no other column"
        raise CohortError(f"{table.path}: cannot tell which column holds the label ({names}); give --label-column")
    return others[0] if found is None else found


def _may_mark_tests(table: Table, at: int, cells: list[str]) -> bool:
    values = set(map(key, cells))
    return len(values) <= MOST_SPLIT_VALUES and bool(
        SPLIT_FLAG.fullmatch(table.header[at]) or any(map(SPLIT_WORD.search, values))
    )


def split_column(table: Table, given: str | None, taken: Collection[int | None]) -> int | None:
    if given is not None:
        return named_column(table, given, ())
    found = {at for at in [table.column(SPLIT_HEADERS)] if at is not None}
    others = _others(table, {*taken, *found})
    for at, cells in others.items():
        splits = [SPLITS.get(key(cell)) for cell in cells]
        if {"train", "test"} & {*splits} and 2 * splits.count(None) <= len(splits):
            found.add(at)
    if not found and (unclear := [at for at, cells in others.items() if _may_mark_tests(table, at, cells)]):
        raise CohortError(
            f"{table.path}: the column {table.name(unclear[0])} may mark the test slides; write train, val or "
            "test in it and give --split-column, or rule it out with --split-column ''"
        )
    if len(found) > 1:
        names = " and ".join(table.name(at) for at in sorted(found))
        raise CohortError(f"{table.path}: the columns {names} could each be the split; give --split-column")
    return next(iter(found), None)


def possible_patients(table: Table, slide: int, case: int | None, taken: Collection[int | None]) -> list[int]:
    """Unused columns that sort the slides, or whole cases, into many small groups."""
    found, others = [], _others(table, taken)
    if case is not None and table.column(PATIENT_HEADERS) == case:  # the case may tell where that is blank
        cases = table.column(CASE_HEADERS[len(PATIENT_HEADERS) :])
        return [cases] if cases in others and not all(row[case] for _, row in table.rows) else []
    for at, cells in others.items():
        members = defaultdict(set)
        for _, row in table.rows:
            if row[at]:
                members[patient_key(row[at])].add(row[slide if case is None else case])
        count = sum(map(len, members.values()))
        are_whole = all(patient_key(cell).isdigit() for cell in cells)
        is_measure = MEASURE_HEADER.search(table.header[at]) or (not are_whole and any(map(MEASURE.fullmatch, cells)))
        divides = count == len(set().union(*members.values())) and 5 * len(cells) > len(table.rows)
        most = (MOST_SLIDES_EACH if case is None else MOST_CASES_EACH) * len(members)
        is_category = max(map(len, members.values())) > max(2, count / 3) or members.keys() <= SPLITS.keys()
        if (
            divides
            and not (is_measure or is_category)
            and min(FEWEST_PATIENTS, count / 2) <= len(members) < count <= most
        ):
            found.append(at)
    return found
