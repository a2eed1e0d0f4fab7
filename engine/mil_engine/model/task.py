"""From a head's logits to an answer: classes, calibration, and doubts. Training and scoring share this."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from mil_engine.core.records import Record

HOT = 0.5  # the patch score from which a patch counts as its class


class Outcome(Record):
    """A number that is predicted. The model's two classes are its low and its high half."""

    kind: Literal["survival", "score"]
    name: str
    """The sheet's column."""

    @property
    def classes(self) -> list[str]:
        return ["low risk", "high risk"] if self.kind == "survival" else ["low", "high"]

    def in_words(self, value: float) -> str:
        if self.kind == "score":
            return f"{self.name} {value:.4g}"
        return f"risk {value:+.2f}, a hazard of {np.exp(min(value, 50)):.2f} times the median patient's"


class Readout(Record):
    """An outcome's value is offset + slope * the log odds of the high class. A risk is a log hazard ratio."""

    offset: float = 0
    slope: float = 1
    error: float | None = None
    """A score's root mean square error on held-out slides."""

    def value(self, probabilities: NDArray[np.float64]) -> float:
        low, high = np.log(probabilities.clip(min=np.finfo(float).tiny))
        return float(self.offset + self.slope * (high - low))


class Task(Record):
    classes: list[str] = Field(min_length=2)
    has_negative: bool
    """Whether `classes[0]` means "none of the others". Without that, the task is subtyping."""
    outcome: Outcome | None = None

    @property
    def scored(self) -> list[str]:
        """The classes that have a patch score."""
        return self.classes[self.has_negative :]

    @property
    def has_grades(self) -> bool:
        """Whether there is a negative class and several others, which may differ in kind or only in amount."""
        return self.has_negative and len(self.classes) > 2


class Calibration(Record):
    """probabilities = softmax(scale * logits + bias)"""

    scale: float = Field(default=1.0, gt=0)
    bias: list[float]
    threshold: float | None = None
    """If set, a slide is negative only when 1 - P(negative) is below this: the rule-out threshold."""
    rule_in: float | None = None
    """If set, it lies above `threshold`, and a slide between the two needs review."""
    target_sensitivity: float | None = None
    target_specificity: float | None = None
    margin: float = 0.1
    """A probability this near to a threshold of one half needs review."""
    slides: int = 0
    """How many held-out slides it was fitted on; 0 if they were too few to count as a calibration."""
    readout: Readout | None = None

    @property
    def cut(self) -> float | None:
        """The threshold, also where two classes imply it."""
        return 0.5 if self.threshold is None and len(self.bias) == 2 else self.threshold

    def value(self, probabilities: NDArray[np.float64]) -> float | None:
        return self.readout.value(probabilities) if self.readout else None

    def probabilities(self, logits: NDArray[Any]) -> NDArray[np.float64]:
        scaled = self.scale * logits.astype(np.float64) + self.bias
        odds = np.exp(scaled - scaled.max(axis=-1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=-1, keepdims=True))

    def logits(self, probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
        """Those that gave them, but for a constant, which decides nothing."""
        return np.asarray((np.log(probabilities.clip(min=np.finfo(float).tiny)) - self.bias) / self.scale)

    def decide(self, probabilities: NDArray[np.float64]) -> int:
        if self.threshold is None:
            return int(probabilities.argmax())
        return 1 + int(probabilities[1:].argmax()) if 1 - probabilities[0] >= self.threshold else 0

    def is_between(self, probabilities: NDArray[np.float64]) -> bool:
        return bool(self.rule_in and self.decide(probabilities) and 1 - probabilities[0] < self.rule_in)

    def doubts(self, probabilities: NDArray[np.float64]) -> list[str]:
        found = [] if self.slides else ["the model is not calibrated, so its probabilities may be far too sure"]
        if self.is_between(probabilities):
            found.append("the probability is between the rule-out and the rule-in threshold")
        elif self.is_close(probabilities):
            found.append("the probability is near the threshold")
        return found

    def is_close(self, probabilities: NDArray[np.float64]) -> bool:
        """Whether a small change in the probabilities would change the label."""
        label = self.decide(probabilities)
        if self.threshold is not None:
            # The margin shrinks with a low threshold, or every clear negative would be near it.
            if abs(1 - probabilities[0] - self.threshold) < 2 * self.margin * min(self.threshold, 1 - self.threshold):
                return True
            rivals = np.delete(probabilities, [0, label]) if label else probabilities[:0]
        else:
            rivals = np.delete(probabilities, label)
        return bool(len(rivals) and probabilities[label] - rivals.max() < 2 * self.margin)
