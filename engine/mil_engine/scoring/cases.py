"""One answer for a case, from its slides' answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mil_engine.model.task import Task

# At 1, the false alarms of a good model would still double from one slide to twenty. At 1.5 they stay level.
CHANCE_POWER = 1.5
SURE = 1e-12


def case_probabilities(slides: NDArray[np.float64], task: Task) -> NDArray[np.float64]:
    """From the slides' probabilities [n, classes], the case's [classes]. With one slide they are that slide's.

    Among n slides some score high by chance, so the k-th highest odds of being positive are cut by (n / k) ** 1.5, as
    in Simes's test, and the best that remain are the case's. Subtypes are averaged.
    """
    if task.outcome:  # so that its value is the mean of theirs
        middle = np.exp(np.log(slides.clip(min=SURE)).mean(0))
        return np.asarray(middle / middle.sum())
    if not task.has_negative or len(slides) == 1:
        return np.asarray(slides.mean(0))
    slides = slides[np.argsort(slides[:, 0])].clip(min=SURE)
    shares = np.arange(1, len(slides) + 1) / len(slides)
    odds = (slides[:, 1:].sum(1) / slides[:, 0] * shares**CHANCE_POWER).max()
    return np.asarray(np.r_[1, odds * slides[0, 1:] / slides[0, 1:].sum()] / (1 + odds))


@dataclass(frozen=True)
class SlideAnswer:
    """What a case's answer takes from each of its slides."""

    slide_id: str
    label: int
    probabilities: NDArray[np.float64]
    threshold: float | None
    rule_in: float | None
    needs_review: bool
    by_person: bool = False


@dataclass(frozen=True)
class CaseAnswer:
    label: int | None
    """None if the slides allow no answer, so that the case is left to a person."""
    probabilities: NDArray[np.float64]
    """Empty if no slide was scored."""
    reasons: list[str]
    """Why it needs review, if it does."""


def decide_case(
    slides: Sequence[SlideAnswer], unscored: Sequence[str], task: Task, order: Sequence[int] = ()
) -> CaseAnswer:
    """The one rule for a case, in `cases.csv` and in the figures by patient.

    `unscored` names its other slides, and `order` ranks the classes if they are grades.
    """
    reasons = [f"not scored: {', '.join(unscored)}"] if unscored else []
    if not slides:
        return CaseAnswer(None, np.empty(0), reasons)
    if flagged := [slide.slide_id for slide in slides if slide.needs_review]:
        reasons.append(f"slides that need review: {', '.join(flagged)}")
    probabilities = case_probabilities(np.stack([slide.probabilities for slide in slides]), task)
    if not task.has_negative:
        deciding = [slide for slide in slides if slide.by_person] or slides
        likeliest = int(case_probabilities(np.stack([slide.probabilities for slide in deciding]), task).argmax())
        reasons += ["its slides disagree"] * (not task.outcome and any(slide.label != likeliest for slide in slides))
        return CaseAnswer(likeliest, probabilities, reasons)
    if not (positives := [slide for slide in slides if slide.label]):
        return CaseAnswer(None if unscored else 0, probabilities, reasons)
    top, chance = min(positives, key=lambda slide: slide.probabilities[0]), 1 - probabilities[0]
    is_positive = len(slides) == 1 or chance >= (0.5 if top.threshold is None else top.threshold)
    if not is_positive or (len(slides) > 1 and chance < (top.rule_in or 0)):
        reasons.append(f"among {len(slides)} slides, that may be chance")
    labels = {slide.label for slide in positives}
    if len(labels) > 1 and not order:
        reasons.append("its positive slides are of different classes")
    label = max(labels, key=order.index) if order else top.label
    return CaseAnswer(label if is_positive else None, probabilities, reasons)
