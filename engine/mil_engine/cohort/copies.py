"""One slide's content under two ids, or in both a model's training and its test."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from mil_engine.cohort.matching import some
from mil_engine.cohort.slides import Slide
from mil_engine.core.errors import CohortError, InputError
from mil_engine.inputs.features.files import read_features
from mil_engine.inputs.features.marks import are_two_scans, bag_marks, slide_marks
from mil_engine.inputs.identity import identify
from mil_engine.inputs.source import Source

log = logging.getLogger(__name__)

Marks = Mapping[Source, frozenset[str]]


def marks_of(source: Source) -> frozenset[str]:
    """Empty for a file that cannot be read; scoring it will say why."""
    if source.is_features:
        with suppress(InputError, OSError):
            return bag_marks(read_features(source))
    place = identify(source)
    return slide_marks(source.file_hash(), place.content if place.header else "")


def copies_together(slides: Sequence[Slide], marks: Marks) -> list[Slide]:
    """With the patients of a slide and of its copy made one, so that no fold parts them."""
    firsts: dict[str, Slide] = {}
    patients = {slide.patient: slide.patient for slide in slides}
    for slide in slides:
        for first in {firsts.setdefault(mark, slide) for mark in marks[slide.source]} - {slide}:
            if are_two_scans(marks[first.source], marks[slide.source]):
                continue
            both = f"{first.slide_id} and {slide.slide_id} are one slide"
            if first.split != slide.split:
                raise CohortError(f"{both}, in {first.split} and in {slide.split}; delete one of their rows")
            if len({first.label, slide.label} - {None}) > 1:
                raise CohortError(f"{both}, with two labels; delete one of their rows")
            log.warning("%s, so they count as one patient's", both)
            kept, dropped = patients[first.patient], patients[slide.patient]
            patients = {name: kept if patient == dropped else patient for name, patient in patients.items()}
    return [replace(slide, patient=patients[slide.patient]) for slide in slides]


def unseen(slides: Sequence[Slide], marks: Marks, trained_on: Collection[str]) -> list[Slide]:
    """The labelled slides, without those that a model learned from, and without those patients' other slides."""
    slides = copies_together(slides, marks)
    known = {slide.patient for slide in slides if not marks[slide.source].isdisjoint(trained_on)}
    labelled = [slide for slide in slides if slide.label is not None]
    if left_out := [slide.slide_id for slide in labelled if slide.patient in known]:
        if len(left_out) == len(labelled):
            raise CohortError(
                "the model was trained on all of these slides or their patients, or adapted on them, so they cannot "
                "test it; give others"
            )
        log.warning(
            "Leaving out %d slides that the model was trained on, or their patients: %s", len(left_out), some(left_out)
        )
    return [slide for slide in labelled if slide.patient not in known]
