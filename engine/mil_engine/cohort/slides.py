"""Joining a sheet's rows to files, and settling the classes."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mil_engine.cohort.columns import Split, key, patient_key
from mil_engine.cohort.labels import label_text
from mil_engine.cohort.matching import match_files, some
from mil_engine.cohort.outcomes import Observed
from mil_engine.cohort.rows import Row
from mil_engine.cohort.workbook import header_key
from mil_engine.core.errors import CohortError
from mil_engine.inputs.source import Source
from mil_engine.model.card import Cohort
from mil_engine.model.task import Task

log = logging.getLogger(__name__)

NEGATIVE_NAMES = {"normal", "negative", "neg", "benign", "healthy", "0", "false", "no", "no tumor", "no tumour"}
NEGATIVE_NAMES |= {"non tumor", "non tumour", "normal tissue"}
NEGATIVE_CODES = re.compile(r"-|[a-z]{0,2}n0|no event by \S+")  # beside +, the nodal stage, and with a horizon
UNALTERED = re.compile(  # beside a mutation, or unstable microsatellites
    r"(?!no[nt] ?w)(\S+ )?(\w*wt|wild ?type|(un|non ?|not )mut(ated|ant)?)"
    r"|mss(/msi l)?|non ?msi ?h?|pmmr|mmr ?p(roficient)?"
)
ALTERED = re.compile(r"mut|msi|mmr|amp|fus|del|alter|pos|^no[nt]\W?w|^[a-z]\d+[a-z]$")
NUMERIC = re.compile(r"-?\d*[.,]?\d+(e-?\d+)?")
MAX_CLASSES, MOST_NUMBERED_CLASSES = 100, 12
OPTIONS = {"survival": "--time-column and --event-column", "score": "--value-column", None: "a column of classes"}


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
    observed: Observed | None = field(default=None, compare=False)
    parts: tuple[Source, ...] = field(default=(), compare=False)
    """If it stands for a patient's several slides."""

    @property
    def slide_id(self) -> str:
        return self.source.slide_id


def find_task(rows: Sequence[Row], negative_class: str | None) -> Task:
    """The classes of the rows that are not for testing, each in its commonest spelling."""
    if observed := next((row.observed for row in rows if row.observed), None):
        if negative_class:
            raise CohortError("a risk or a score has no negative class; leave out --negative-class")
        if len({row.label for row in rows if row.label and row.split != "test"}) < 2:
            lack = "all the same" if observed.outcome.kind == "score" else "without an event before the last follow-up"
            raise CohortError(f"the training rows' {observed.outcome.name} are {lack}, so there is nothing to learn")
        return Task(classes=observed.outcome.classes, has_negative=False, outcome=observed.outcome)
    spellings: dict[str, str] = {}
    counts = Counter(row.label for row in rows if row.label and row.split != "test")
    for label in sorted(counts, key=lambda label: (counts[label], label), reverse=True):
        spellings.setdefault(key(label), label)
    if len(spellings) > MOST_NUMBERED_CLASSES and all(NUMERIC.fullmatch(name) for name in spellings):
        raise CohortError(
            f"the labels are {len(spellings)} different numbers, which are unlikely to be classes; give --value-column "
            "for a score, or --time-column and --event-column for survival"
        )
    if not 2 <= len(spellings) <= MAX_CLASSES:
        raise CohortError(
            f"training needs 2 to {MAX_CLASSES} classes, and the sheet's training rows have {len(spellings)} "
            f"({some(list(spellings.values()))}); check the labels, or give --label-column"
        )
    if negative_class is None:
        negatives = [
            name for name in spellings if re.sub("[_-]", " ", name) in NEGATIVE_NAMES or NEGATIVE_CODES.fullmatch(name)
        ]
        unaltered = [name for name in spellings if UNALTERED.fullmatch(re.sub("[_-]", " ", name))]
        if not negatives and all(ALTERED.search(name) for name in spellings.keys() - unaltered):  # WT is a tumour too
            negatives = unaltered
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
    wanted = task.outcome.kind if task.outcome else None
    if any((row.observed.outcome.kind if row.observed else None) != wanted for row in rows if row.label):
        raise CohortError(f"this model is judged by {OPTIONS[wanted]}; give that")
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
            row.observed,
        )
        for row, source in match_files(rows, sources)
    ]
    return sorted(slides, key=lambda slide: key(slide.slide_id))


def rows_to_judge(rows: Sequence[Row], sheet: str) -> tuple[list[Row], str]:
    """The labelled test rows, or every labelled row of a sheet without splits; and which it is.

    Those patients' other rows come too, without labels, since one of them may be a slide that the model knows.
    """
    has_splits = any(row.split for row in rows)
    if not (found := [row for row in rows if row.label and (row.split == "test" or not has_splits)]):
        remedy = "add some, or give --split-column '' for all rows" if has_splits else "add some"
        raise CohortError(f"{sheet}: no labelled {'test ' if has_splits else ''}rows to evaluate; {remedy}")
    if blank := [row.slide_id for row in rows if not row.label and (row.split == "test" or not has_splits)]:
        log.warning("In no figure, since they have no label: %d slides (%s)", len(blank), some(blank))
    patients, judged = {patient_key(row.case_id) for row in found if row.case_id}, {row.slide_id for row in found}
    others = [
        replace(row, label="") for row in rows if row.slide_id not in judged and patient_key(row.case_id) in patients
    ]
    return found + others, "test" if has_splits else "all labelled rows"


def count_cohort(slides: Sequence[Slide], task: Task) -> Cohort:
    counts = Counter(slide.label for slide in slides)
    by_class = {name: counts[index] for index, name in enumerate(task.classes)}
    return Cohort(
        slides={"labelled": sum(by_class.values())} if task.outcome else by_class,
        unlabelled=counts[None],
        patients=len({slide.patient for slide in slides}),
        sites=len({slide.site for slide in slides if slide.site}),
    )


def describe(slides: Sequence[Slide], task: Task) -> list[str]:
    """A line for the task, and one for each split."""
    lines = [
        f"Negative class: {task.classes[0]}" if task.has_negative else "No negative class, so the task is subtyping"
    ]
    if task.outcome:
        lines = [f"Predicting {'a risk' if task.outcome.kind == 'survival' else 'a score'} from {task.outcome.name}"]
    for split in ("train", "val", "test"):
        if those := [slide for slide in slides if slide.split == split]:
            counts = Counter(slide.label for slide in those)
            classes = ", ".join(f"{counts[index]} {name}" for index, name in enumerate(task.classes))
            if task.outcome:
                known = [slide.observed for slide in those if slide.observed and slide.label is not None]
                events = f" ({sum(each.event for each in known)} with the event)" * (task.outcome.kind == "survival")
                classes = f"{len(known)} with an outcome{events}"
            patients = len({slide.patient for slide in those})
            lines.append(f"{split}: {len(those)} slides of {patients} patients; {classes}, {counts[None]} unlabelled")
    return lines
