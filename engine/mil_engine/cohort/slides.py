"""Joining a sheet's rows to files, and settling the classes."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mil_engine.cohort.columns import Split, key, patient_key
from mil_engine.cohort.labels import label_text
from mil_engine.cohort.matching import match_files, some
from mil_engine.cohort.sheet import Row
from mil_engine.cohort.workbook import header_key
from mil_engine.core.errors import CohortError
from mil_engine.inputs.source import Source
from mil_engine.model.card import Cohort
from mil_engine.model.task import Task

log = logging.getLogger(__name__)

NEGATIVE_NAMES = {"normal", "negative", "neg", "benign", "healthy", "0", "false", "no", "no tumor", "no tumour"}
NEGATIVE_NAMES |= {"non tumor", "non tumour", "normal tissue"}
NEGATIVE_CODES = re.compile(r"-|[a-z]{0,2}n0")  # beside +, and the nodal stage
UNALTERED = re.compile(  # beside a mutation, or unstable microsatellites
    r"(\S+ )?(\w*wt|wild ?type|(un|non ?|not )mut(ated|ant)?)|mss(/msi l)?|non ?msi ?h?|pmmr|mmr ?p(roficient)?"
)
MAX_CLASSES = 100


@dataclass(frozen=True)
class Slide:
    source: Source
    patient: str
    label: int | None
    split: Split
    case_id: str = field(default="", compare=False, repr=False)
    """As the sheet spells it."""
    site: str = field(default="", compare=False, repr=False)
    fold: str = field(default="", compare=False, repr=False)
    """The sheet's own."""

    @property
    def slide_id(self) -> str:
        return self.source.slide_id


def find_task(rows: Sequence[Row], negative_class: str | None) -> Task:
    """The classes of the rows that are not for testing, each in its commonest spelling."""
    spellings: dict[str, str] = {}
    counts = Counter(row.label for row in rows if row.label and row.split != "test")
    for label in sorted(counts, key=lambda label: (counts[label], label), reverse=True):
        spellings.setdefault(key(label), label)
    if not 2 <= len(spellings) <= MAX_CLASSES:
        raise CohortError(
            f"training needs 2 to {MAX_CLASSES} classes, and the sheet's training rows have {len(spellings)} "
            f"({some(list(spellings.values()))}); check the labels, or give --label-column"
        )
    if negative_class is None:
        negatives = [
            name for name in spellings if re.sub("[_-]", " ", name) in NEGATIVE_NAMES or NEGATIVE_CODES.fullmatch(name)
        ]
        negatives = negatives or [name for name in spellings if UNALTERED.fullmatch(re.sub("[_-]", " ", name))]
        if len(negatives) > 1:
            raise CohortError(f"{' and '.join(negatives)} could each be the negative class; give --negative-class")
    else:
        negatives = [key(label_text(negative_class))] if negative_class else []
        if negatives and negatives[0] not in spellings:
            raise CohortError(
                f"--negative-class {negative_class} is not among the classes ({', '.join(spellings.values())})"
            )
    ordered = [*negatives, *sorted(spellings.keys() - negatives)]
    return Task(classes=[spellings[name] for name in ordered], has_negative=bool(negatives))


def join(rows: Sequence[Row], sources: Sequence[Source], task: Task) -> list[Slide]:
    """The cohort, in an order that the sheet's own does not affect."""
    classes = {key(name): index for index, name in enumerate(task.classes)}
    if strange := [f"{row.label} ({row.where})" for row in rows if row.label and key(row.label) not in classes]:
        raise CohortError(
            f"the classes trained on are {', '.join(task.classes)}, and not {some(strange)}; check the label"
        )
    if alone := sum(not row.case_id for row in rows):
        log.info("%d slides have no case_id, so each counts as a patient of its own", alone)
    sites = {header_key(site): site for site in sorted({row.site for row in rows}, reverse=True)}
    slides = [
        Slide(
            source,
            patient_key(row.case_id) or key(row.slide_id),
            classes.get(key(row.label)),
            row.split or "train",
            row.case_id or row.slide_id,
            sites[header_key(row.site)],
            key(row.fold),
        )
        for row, source in match_files(rows, sources)
    ]
    return sorted(slides, key=lambda slide: key(slide.slide_id))


def rows_to_judge(rows: Sequence[Row], sheet: Path) -> tuple[list[Row], str]:
    """The labelled test rows, or every labelled row of a sheet without splits; and which it is.

    Those patients' other rows come too, without labels, since one of them may be a slide that the model knows.
    """
    has_splits = any(row.split for row in rows)
    if not (found := [row for row in rows if row.label and (row.split == "test" or not has_splits)]):
        remedy = "add some, or give --split-column '' for all rows" if has_splits else "add some"
        raise CohortError(f"{sheet}: no labelled {'test ' if has_splits else ''}rows to evaluate; {remedy}")
    patients, judged = {patient_key(row.case_id) for row in found if row.case_id}, {row.slide_id for row in found}
    others = [
        replace(row, label="") for row in rows if row.slide_id not in judged and patient_key(row.case_id) in patients
    ]
    return found + others, "test" if has_splits else "all labelled rows"


def count_cohort(slides: Sequence[Slide], task: Task) -> Cohort:
    counts = Counter(slide.label for slide in slides)
    return Cohort(
        slides={name: counts[index] for index, name in enumerate(task.classes)},
        unlabelled=counts[None],
        patients=len({slide.patient for slide in slides}),
        sites=len({slide.site for slide in slides if slide.site}),
    )


def describe(slides: Sequence[Slide], task: Task) -> list[str]:
    """A line for the task, and one for each split."""
    lines = [
        f"Negative class: {task.classes[0]}" if task.has_negative else "No negative class, so the task is subtyping"
    ]
    for split in ("train", "val", "test"):
        if those := [slide for slide in slides if slide.split == split]:
            counts = Counter(slide.label for slide in those)
            classes = ", ".join(f"{counts[index]} {name}" for index, name in enumerate(task.classes))
            patients = len({slide.patient for slide in those})
            lines.append(f"{split}: {len(those)} slides of {patients} patients; {classes}, {counts[None]} unlabelled")
    return lines
