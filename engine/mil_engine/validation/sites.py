"""What the sites show: whether a slide's site gives its label away, and where the model does worse."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mil_engine.cohort.folds import deal
from mil_engine.cohort.slides import Slide
from mil_engine.model.task import Task
from mil_engine.validation import intervals
from mil_engine.validation.figures import auc_estimate, with_intervals
from mil_engine.validation.predictions import Prediction, patient_numbers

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


def worse_sites(predictions: Sequence[Prediction]) -> dict[str, float]:
    """The sites whose accuracy lies clearly below that of the other sites together, each with that other accuracy.

    Among many sites one does badly by chance, so a site's interval is widened for their number, by Bonferroni's rule.
    """
    names, sites = np.unique([each.slide.site for each in predictions], return_inverse=True)
    is_right = np.array([each.label == each.slide.label for each in predictions])
    patients, found = patient_numbers(each.slide for each in predictions), {}
    for number, name in enumerate(names.tolist()):
        here = intervals.share(is_right, sites == number, patients, intervals.TAIL / len(names))
        elsewhere = intervals.share(is_right, sites != number, patients)
        if here and elsewhere and here.high < elsewhere.low:
            found[name] = elsewhere.value
    return found
