"""Each patient's answer, as `cases.csv` would give it, with the patient's truth beside it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import mode

from mil_engine.cohort.folds import labels_by_patient
from mil_engine.cohort.slides import Slide
from mil_engine.model.task import Task
from mil_engine.scoring.cases import SlideAnswer, case_probabilities, decide_case
from mil_engine.validation.predictions import Prediction, rankings


@dataclass(frozen=True)
class Patient:
    prediction: Prediction
    """Without an answer, its label is a wrong one, so that no figure gains by a case that is left to a person."""
    has_answer: bool
    has_several_classes: bool
    """Not counting the negative class."""


def _slide_answer(each: Prediction) -> SlideAnswer:
    thresholds = (each.calibration.cut, each.calibration.rule_in) if each.calibration else (None, None)
    return SlideAnswer(each.slide.slide_id, each.label, each.probabilities, *thresholds, each.needs_review)


def _patient(
    scored: Sequence[Prediction], unscored: Sequence[str], labels: Sequence[int], task: Task, order: Sequence[int]
) -> Patient:
    """The truth never depends on the model: it is the highest class in `order`, or else that of the most slides."""
    findings = [label for label in labels if label or not task.has_negative] or [0]
    truth = max(findings, key=order.index) if order else mode(sorted(findings))
    case = decide_case([*map(_slide_answer, scored)], unscored, task, order)
    wrong = 0 if truth else 1 + int(case.probabilities[1:].argmax())
    prediction = Prediction(
        replace(scored[0].slide, label=truth),
        case.probabilities,
        wrong if case.label is None else case.label,
        needs_review=bool(case.reasons),
        ranking=case_probabilities(rankings(scored), task),
    )
    return Patient(prediction, case.label is not None, len(set(findings)) > 1)


def by_patient(
    predictions: Sequence[Prediction], task: Task, order: Sequence[int] = (), unscored: Sequence[Slide] = ()
) -> list[Patient]:
    """Every patient who has a scored slide. `order` ranks the classes, and `unscored` are the slides that failed."""
    scored, failed = defaultdict(list), defaultdict(list)
    for each in predictions:
        scored[each.slide.patient].append(each)
    for slide in unscored:
        failed[slide.patient].append(slide.slide_id)
    labels = labels_by_patient([*(each.slide for each in predictions), *unscored])
    return [_patient(those, failed[patient], labels[patient], task, order) for patient, those in scored.items()]
