"""The operating point: a rule-out and a rule-in threshold, by target or by value, and what each choice would give."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from mil_engine.cohort.slides import Slide
from mil_engine.core.arrays import Ints, Mask
from mil_engine.core.errors import CohortError, UsageError
from mil_engine.core.records import Record
from mil_engine.model.task import Calibration, Task
from mil_engine.validation.figures import Estimates, with_intervals
from mil_engine.validation.intervals import Doubles, Estimate, share
from mil_engine.validation.predictions import Prediction, as_arrays, patient_numbers

CHOICES = ((0.5, 0.5), (0.4, 0.6), (0.3, 0.7), (0.2, 0.8), (0.1, 0.9), (0.05, 0.95))
ROUNDING = 1e-9


def _edge(scores: Doubles, patients: Ints, target: float) -> float:
    """The highest of `scores` that a new patient's slide reaches with a chance of `target`.

    A new patient falls below the k-th of n held-out ones k times in n + 1. So each patient weighs 1, shared among their
    slides, and the new one is taken to lie below them all. That holds however alike a patient's slides are.
    """
    ranks = np.argsort(scores)
    weights = 1 / np.bincount(patients)[patients[ranks]]
    below = 1 + weights.cumsum() - weights
    return float(scores[ranks][below <= (1 - target) * (len(set(patients)) + 1) + ROUNDING][-1])


class OperatingPoint(Record):
    target_sensitivity: float | None = None
    target_specificity: float | None = None
    rule_out: float | None = None
    rule_in: float | None = None

    def __bool__(self) -> bool:
        return any(value for _, value in self)

    @classmethod
    def of(cls, calibration: Calibration) -> Self:
        """What was asked for, as far as `calibration` shows."""
        sensitivity, specificity = calibration.target_sensitivity, calibration.target_specificity
        follows_rule_in = specificity and not calibration.rule_in
        return cls(
            target_sensitivity=sensitivity,
            target_specificity=specificity,
            rule_out=None if sensitivity or follows_rule_in or calibration.threshold == 0.5 else calibration.threshold,
            rule_in=None if specificity else calibration.rule_in,
        )

    def require_sound(self, task: Task) -> None:
        if self and not task.has_negative:
            raise CohortError("thresholds and their targets need a negative class; train with --negative-class")
        if (self.target_sensitivity and self.rule_out) or (self.target_specificity and self.rule_in):
            raise UsageError("give --target-sensitivity or --rule-out, and --target-specificity or --rule-in, not both")
        if self.rule_out and self.rule_in and self.rule_in < self.rule_out:
            raise UsageError("--rule-in lies below --rule-out; a slide is negative below --rule-out, so swap them")

    def require_patients(self, held_out: Sequence[Slide], spare: int = 0) -> None:
        """`spare` of each kind are left out in turn."""
        positives, negatives = (
            {each.patient for each in held_out if bool(each.label) == kind} for kind in (True, False)
        )
        self._require(len(positives), len(negatives), spare)

    def _require(self, positives: int, negatives: int, spare: int = 0) -> None:
        for option, target, kind, count in (
            ("--target-sensitivity", self.target_sensitivity, "positive", positives),
            ("--target-specificity", self.target_specificity, "negative", negatives),
        ):
            if target == 1:
                raise CohortError(f"no number of slides can support {option} 1; ask for less")
            if target and count < (needed := math.ceil(target / (1 - target) - ROUNDING) + spare):
                most = math.floor(100 * (count - spare) / (count - spare + 1)) / 100
                raise CohortError(
                    f"{option} {target:g} needs {needed} {kind} patients to calibrate on, and there are {count}; "
                    f"label more, or ask for at most {most:g}"
                )

    def placed(
        self, calibration: Calibration, probabilities: Doubles, labels: Ints, patients: Ints | None = None
    ) -> Calibration:
        """With the thresholds that these held-out slides give. Where the two would cross, one meets both targets.

        `patients` numbers each slide's patient. Without it, each slide is of another.
        """
        patients, is_positive = np.arange(len(labels)) if patients is None else patients, labels > 0
        self._require(len(set(patients[is_positive])), len(set(patients[~is_positive])))
        chances, low, high = 1 - probabilities[:, 0], self.rule_out, self.rule_in
        if self.target_sensitivity:
            low = _edge(chances[is_positive], patients[is_positive], self.target_sensitivity)
        if self.target_specificity:
            high = math.nextafter(-_edge(-chances[~is_positive], patients[~is_positive], self.target_specificity), 2)
        if low is None:
            low = min(0.5, high or 1)
        elif high and high < low and not self.rule_out:
            low = high if self.rule_in else min(max(0.5, high), low)
        targets = self.model_dump(include={"target_sensitivity", "target_specificity"})
        return calibration.model_copy(
            update={"threshold": low, "rule_in": high if high and high > low else None} | targets
        )


def _predictive(true: Estimate | None, false: Estimate | None, prevalence: float) -> Estimate | None:
    """Of an answer that the slides of one kind get at the rate `true`, and all others at the rate `false`."""
    if not (true and false and true.value + false.value and 0 < prevalence < 1):
        return None
    pairs = (true.value, false.value), (true.low, false.high), (true.high, false.low)
    value, low, high = (right * prevalence / (right * prevalence + wrong * (1 - prevalence)) for right, wrong in pairs)
    return Estimate(value, low, high)


def choice_estimates(
    is_positive: Mask, ruled_out: Mask, ruled_in: Mask, patients: Ints, prevalence: float
) -> Estimates:
    def rates(answer: Mask) -> tuple[Estimate | None, Estimate | None]:
        return share(answer, is_positive, patients), share(answer, ~is_positive, patients)

    positives, negatives = rates(~ruled_out & ~ruled_in)
    left = None
    if positives and negatives:
        parts = np.array([(each.value, each.low, each.high) for each in (positives, negatives)])
        left = Estimate(*(np.array([prevalence, 1 - prevalence]) @ parts).tolist())
    return {
        "sensitivity": rates(~ruled_out)[0],
        "specificity": rates(~ruled_in)[1],
        "ppv": _predictive(*rates(ruled_in), prevalence),
        "npv": _predictive(*rates(ruled_out)[::-1], 1 - prevalence),
        "left_to_a_person": left,
    }


def choices(predictions: Sequence[Prediction], calibration: Calibration, prevalence: float) -> list[dict[str, Any]]:
    """The model's own thresholds first. The others are fixed values, so that none is fitted to these slides."""
    truth, predicted, probabilities = as_arrays(predictions)
    patients, chances = patient_numbers(each.slide for each in predictions), 1 - probabilities[:, 0]
    is_between = np.array([each.is_between for each in predictions])
    rows = [(calibration.cut, calibration.rule_in or calibration.cut, predicted == 0, (predicted > 0) & ~is_between)]
    rows += [(low, high, chances < low, chances >= high) for low, high in CHOICES]
    return [
        {"rule_out": low, "rule_in": high}
        | with_intervals(choice_estimates(truth > 0, ruled_out, ruled_in, patients, prevalence))
        for low, high, ruled_out, ruled_in in rows
    ]
