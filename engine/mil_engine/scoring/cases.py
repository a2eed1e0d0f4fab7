"""One answer for a case, from its slides' answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mil_engine.model.task import Task
from mil_engine.scoring.result import Result

# At 1, the false alarms of a good model would still double from one slide to twenty. At 1.5 they stay level.
CHANCE_POWER = 1.5
SURE = 1e-12


def case_probabilities(slides: NDArray[np.float64], task: Task) -> NDArray[np.float64]:
    """From the slides' probabilities [n, classes], the case's [classes]. With one slide they are that slide's.

    Among n slides some score high by chance, so the k-th highest odds of being positive are cut by (n / k) ** 1.5, as
    in Simes's test, and the best that remain are the case's. Subtypes are averaged.
    """
    if not task.has_negative or len(slides) == 1:
        return np.asarray(slides.mean(0))
    slides = slides[np.argsort(slides[:, 0])].clip(min=SURE)
    shares = np.arange(1, len(slides) + 1) / len(slides)
    odds = (slides[:, 1:].sum(1) / slides[:, 0] * shares**CHANCE_POWER).max()
    return np.asarray(np.r_[1, odds * slides[0, 1:] / slides[0, 1:].sum()] / (1 + odds))


@dataclass(frozen=True)
class Case:
    case_id: str
    label: str | None
    """None if the slides allow no answer."""
    answer: str
    """In words, such as "2 of 14 slides positive"."""
    reasons: list[str]
    """Why it needs review, if it does."""
    scored: list[Result]
    unscored: list[str]
    """The slides that failed, have no tissue, are missing or still wait."""
    probabilities: dict[str, float]


def judge_case(case_id: str, results: Sequence[Result], missing: Sequence[str], task: Task) -> Case:
    """`missing` names the case's slides that have no result. A result for other classes counts as none."""
    scored = [result for result in results if list(result.probabilities) == task.classes]
    unscored = [*(result.slide_id for result in results if list(result.probabilities) != task.classes), *missing]
    total, labels = len(scored) + len(unscored), [result.label for result in scored]
    slides, left = f"{total} slide{'s' * (total != 1)}", f", {len(unscored)} not scored" * bool(unscored)
    reasons = [f"not scored: {', '.join(unscored)}"] if unscored else []
    if not scored:
        return Case(case_id, None, f"0 of {slides} scored", reasons, scored, unscored, {})
    if flagged := [result.slide_id for result in scored if result.quality.needs_review]:
        reasons.append(f"slides that need review: {', '.join(flagged)}")
    probabilities = case_probabilities(np.array([[*result.probabilities.values()] for result in scored]), task)
    label: str | None
    if not task.has_negative:
        label = task.classes[probabilities.argmax()]
        answer = f"{labels.count(label)} of {slides} {label}"
        reasons += ["its slides disagree"] * (labels.count(label) < len(labels))
    else:
        positives = [result for result in scored if result.label != task.classes[0]]
        answer, label = f"{len(positives)} of {slides} positive", None if unscored or positives else task.classes[0]
        if positives:
            top, chance = min(positives, key=lambda each: each.probabilities[task.classes[0]]), 1 - probabilities[0]
            if len(scored) == 1 or chance >= (0.5 if top.threshold is None else top.threshold):
                label = top.label
            if not label or (len(scored) > 1 and chance < (top.rule_in_threshold or 0)):
                reasons.append(f"among {len(scored)} slides, that may be chance")
    by_class = dict(zip(task.classes, probabilities.tolist(), strict=True))
    return Case(case_id, label, answer + left, reasons, scored, unscored, by_class)
