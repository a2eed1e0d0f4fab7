"""Dividing patients: hidden labels, folds, and validation sets. A patient is never on both sides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse

from mil_engine.cohort.folds import deal, hold_out, labels_by_patient, patients_per_class, shuffled
from mil_engine.cohort.slides import Slide
from mil_engine.core.errors import CohortError
from mil_engine.model.task import Task
from mil_train.config import Config

VALIDATION_PARTS = 5


@dataclass(frozen=True)
class Division:
    """What one network learns from, and what it is validated on."""

    labelled: list[Slide]
    unlabelled: list[Slide]
    validation: list[Slide]
    stops_early: bool = False
    """Whether the validation slides are enough to choose a round. Fewer still serve calibration."""

    def taught(self) -> "Division":
        """As a network sees it. A patient who was censored early has no class, and counts as unlabelled."""

        def closed(slides: list[Slide]) -> list[Slide]:
            kept = [slide for slide in slides if not (slide.observed and slide.observed.is_open)]
            return kept if {slide.label for slide in kept} == {slide.label for slide in slides} else slides

        labelled = closed(self.labelled)
        censored = [replace(slide, label=None) for slide in filterfalse({*labelled}.__contains__, self.labelled)]
        return replace(
            self, labelled=labelled, unlabelled=self.unlabelled + censored, validation=closed(self.validation)
        )


def require_patients(slides: Sequence[Slide], task: Task, needed: int, purpose: str) -> None:
    for label, count in enumerate(patients_per_class(slides, task)):
        if count < needed:
            those = ", ".join(slide.slide_id for slide in slides if slide.label == label) or "none"
            raise CohortError(
                f"class {task.classes[label]} has {count} patient(s) ({those[:200]}), and {purpose} needs {needed}; "
                "label more slides, merge the class, or check its spelling"
            )


def hide_labels(slides: Sequence[Slide], task: Task, fraction: float, seed: int) -> list[Slide]:
    """Keep the labels of `fraction` of the labelled patients, and of more only until each class has two.

    Patients are revealed in a seeded order, as a lab would label them: no hidden label affects the choice.
    """
    labels = labels_by_patient(slides)
    shown: set[str] = set()
    seen = [0] * len(task.classes)
    for patient in shuffled(labels, "hide", seed):
        if len(shown) >= round(fraction * len(labels)) and min(seen) >= 2:
            break
        shown.add(patient)
        for label in set(labels[patient]):
            seen[label] += 1
    hidden = labels.keys() - shown
    return [replace(slide, label=None, split="train") if slide.patient in hidden else slide for slide in slides]


def divide(slides: Sequence[Slide], task: Task, config: Config) -> list[Division]:
    """A division of `slides`, which hold no test row, for each member of the ensemble."""
    slides = hide_labels(slides, task, config.labelled_fraction, config.seed)
    members = config.training.members
    given = {slide.patient for slide in slides if slide.split == "val"}
    others, marked = hold_out(slides, given)
    if min(patients_per_class(marked, task)) >= config.training.min_validation:
        held, stops_early, validates = [given] * members, True, True
    else:  # too few `val` rows to rely on: no member trains on them, and each holds out a fifth of the others too
        per_part = min(patients_per_class(others, task)) // VALIDATION_PARTS
        parts = deal(others, VALIDATION_PARTS, "validation", config.seed)[:members] if per_part else [set()] * members
        held = [part | {slide.patient for slide in marked} for part in parts]
        stops_early, validates = per_part >= config.training.min_validation, per_part > 0
    divisions = []
    for patients in held:
        rest, validation = hold_out(slides, patients)
        require_patients(rest, task, 2, "training")
        labelled = [slide for slide in rest if slide.label is not None]
        unlabelled = [slide for slide in rest if slide.label is None]
        divisions.append(Division(labelled, unlabelled, validation if validates else [], stops_early))
    return divisions


def why_few_held_out(slides: Sequence[Slide], task: Task, config: Config) -> str:
    """The class that limits how many patients can be held out, in words."""
    slides = hide_labels(slides, task, config.labelled_fraction, config.seed)
    others, marked = hold_out(slides, {slide.patient for slide in slides if slide.split == "val"})
    count, name = min(zip(patients_per_class(others, task), task.classes, strict=True))
    found = f"The smallest class, {name}, has {count} labelled patients{' outside the `val` rows' if marked else ''}"
    if (members := config.training.members) < VALIDATION_PARTS <= count:
        found += f", and with training.members = {members} only {members} in {VALIDATION_PARTS} are held out"
    return found + (f", and holding any out takes {VALIDATION_PARTS}" if count < VALIDATION_PARTS else "")
