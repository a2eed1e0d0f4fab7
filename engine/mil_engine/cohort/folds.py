"""Dealing patients into folds. A patient is never on both sides."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import mode

from mil_engine.cohort.slides import Slide
from mil_engine.core.storage import digest
from mil_engine.model.task import Task


def shuffled(patients: Iterable[str], *seed: object) -> list[str]:
    return sorted(patients, key=lambda patient: digest(seed, patient))


def labels_by_patient(slides: Iterable[Slide]) -> dict[str, list[int]]:
    labels = defaultdict(list)
    for slide in slides:
        if slide.label is not None:
            labels[slide.patient].append(slide.label)
    return labels


def patients_per_class(slides: Sequence[Slide], task: Task) -> list[int]:
    return [len({slide.patient for slide in slides if slide.label == label}) for label in range(len(task.classes))]


def deal(slides: Sequence[Slide], parts: int, *seed: object) -> list[set[str]]:
    """The labelled patients in `parts` sets, each class spread evenly."""
    labels = labels_by_patient(slides)
    ordered = sorted(shuffled(labels, *seed), key=lambda patient: mode(sorted(labels[patient])))
    return [set(ordered[part::parts]) for part in range(parts)]


def hold_out(slides: Sequence[Slide], patients: set[str]) -> tuple[list[Slide], list[Slide]]:
    """The other patients' slides, and these patients' labelled ones."""
    rest = [slide for slide in slides if slide.patient not in patients]
    return rest, [slide for slide in slides if slide.patient in patients and slide.label is not None]
