"""A row for each slide, and making those of one slide or one patient agree."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from mil_engine.cohort.columns import (
    TCGA_PATIENT,
    Split,
    key,
    patient_key,
)
from mil_engine.cohort.outcomes import (
    Observed,
)
from mil_engine.core.errors import CohortError
from mil_engine.inputs.source import strip_suffixes

MERGED = {"label": "labels", "case_id": "patients", "split": "splits", "site": "sites", "fold": "folds"}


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
    observed: Observed | None = None
    """For a risk or a score, whose label is then its low or its high class."""

    @property
    def name(self) -> str:
        return strip_suffixes(path_parts(self.slide_id)[-1])


def path_parts(cell: str) -> list[str]:
    return re.split(r"[/\\]", cell.rstrip("/\\"))


def with_ids(rows: list[Row]) -> list[Row]:
    """From rows whose ids are as they were written."""
    folders = defaultdict(set)
    for row in rows:
        if parents := path_parts(key(row.slide_id))[:-1]:
            folders[key(row.name)].add(tuple(parents))
    return [
        replace(row, path=row.slide_id, slide_id=row.slide_id if len(folders[key(row.name)]) > 1 else row.name)
        for row in rows
    ]


def merge_repeats(rows: list[Row]) -> dict[str, Row]:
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


def with_patients(rows: list[Row]) -> list[Row]:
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


def require_one_outcome(rows: list[Row]) -> None:
    firsts: dict[str, Row] = {}
    for row in (row for row in rows if row.case_id and row.label):
        if (first := firsts.setdefault(patient_key(row.case_id), row)).label != row.label:
            raise CohortError(f"patient {row.case_id} has two outcomes ({first.where}; {row.where}); keep one")


def require_patients_named(rows: list[Row]) -> None:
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
