"""Whether a slide's site gives its label away, so that a model could pass by knowing the site."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mil_engine.cohort.folds import deal
from mil_engine.cohort.slides import Slide
from mil_engine.model.task import Task
from mil_engine.validation import intervals
from mil_engine.validation.figures import auc_estimate, with_intervals
from mil_engine.validation.predictions import patient_numbers

FOLDS = 10


def site_alone(slides: Sequence[Slide], task: Task) -> dict[str, Any] | None:
    """The AUC of guessing each labelled slide by the labels that other patients of its site have."""
    slides = [slide for slide in slides if slide.label is not None]
    names, sites = np.unique([slide.site for slide in slides], return_inverse=True)
    if len(names) < 2:
        return None
    labels, classes = np.array([slide.label for slide in slides]), len(task.classes)
    guesses = np.zeros((len(slides), classes))
    for patients in deal(slides, FOLDS, "sites"):
        held, counts = np.array([slide.patient in patients for slide in slides]), np.ones((len(names), classes))
        np.add.at(counts, (sites[~held], labels[~held]), 1)
        guesses[held] = (counts / counts.sum(1, keepdims=True))[sites[held]]
    numbers = patient_numbers(slides)
    found = intervals.mean([auc_estimate(labels == c, guesses[:, c], numbers) for c in range(classes == 2, classes)])
    return with_intervals({"auc": found}) | {"sites": len(names), "predicts_label": bool(found and found.low > 0.5)}
