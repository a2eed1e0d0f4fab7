"""Fitting a risk or a score: a ridge model on the mean features, and the weights of the votes.

The networks learn a high and a low class. These fits use the whole outcome, by one loss for each kind.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize

from mil_engine.cohort.slides import Slide
from mil_engine.core.arrays import Floats, Mask
from mil_engine.model.task import Calibration, Readout
from mil_engine.validation.calibrate import MIN_SLIDES
from mil_engine.validation.intervals import Doubles

PENALTIES = (0.3, 0.1, 0.03)  # for each feature; the first serves where no slide is held out
VOTE_PRIOR_SD = 0.15  # of another vote's weight, as a share of the ridge model's, each in its standard deviations
LOGISTIC = 1.7  # from a normal deviate to log odds
LEAST_WEIGHT = 0.02
NEAR_CUT = 0.01


@dataclass(frozen=True)
class Truth:
    values: Doubles
    events: Mask
    weights: Doubles
    """A patient's slides share a weight of 1."""
    is_survival: bool

    @classmethod
    def of(cls, slides: Sequence[Slide]) -> Self:
        observed, counts = [slide.observed for slide in slides if slide.observed], Counter(s.patient for s in slides)
        values, events = np.array([each.value for each in observed]), np.array([each.event for each in observed])
        weights = np.array([1 / counts[slide.patient] for slide in slides])
        return cls(values, events, weights, observed[0].outcome.kind == "survival")

    def centred(self, values: Doubles) -> Doubles:
        return np.asarray(values - np.average(values, axis=0, weights=self.weights))

    @property
    def unit(self) -> float:
        return float(np.sqrt(np.average(self.centred(self.values) ** 2, weights=self.weights))) or 1.0

    def loss(self, scores: Doubles) -> tuple[float, Doubles]:
        """With its gradient. Cox's partial likelihood with Breslow's ties, or the squared error of a standard score."""
        if not self.is_survival:
            errors = self.centred(scores - self.values / self.unit)
            return float(self.weights @ errors**2 / 2), self.weights * errors
        scores, steps = np.maximum(scores - scores.max(), -200), np.unique(self.values, return_inverse=True)[1]
        hazards, happened = self.weights * np.exp(scores), self.weights * self.events
        at_risk, events = np.bincount(steps, hazards)[::-1].cumsum()[::-1], np.bincount(steps, happened)
        return float(events @ np.log(at_risk) - happened @ scores), hazards * (events / at_risk).cumsum()[
            steps
        ] - happened

    def fit(self, inputs: Doubles, penalty: float, start: Doubles, least: float | None = None) -> Doubles:
        """Weights for `inputs` [slides, D], held near `start`."""

        def total(weights: Doubles) -> tuple[float, Doubles]:
            (loss, slope), away = self.loss(inputs @ weights), weights - start
            return loss + penalty * float(away @ away) / 2, inputs.T @ slope + penalty * away

        return np.asarray(minimize(total, start, jac=True, method="L-BFGS-B", bounds=[(least, None)] * len(start)).x)


def ridge_weights(
    means: Callable[[Sequence[Slide]], Doubles], parts: Sequence[tuple[list[Slide], list[Slide]]]
) -> list[Doubles]:
    """For each part of training and held-out slides, with the penalty that suits them all."""

    def fitted(penalty: float) -> list[Doubles]:
        inputs = [(Truth.of(those), means(those)) for those, _ in parts]
        return [truth.fit(x, penalty * float(x.var(axis=0).sum()), np.zeros(x.shape[1])) for truth, x in inputs]

    def held_out_loss(found: list[Doubles]) -> float:
        """At their best scale, which is fitted later. Without that, the penalty would be too high to rank well."""
        truth = Truth.of([slide for _, held in parts for slide in held])
        scores = np.concatenate([means(held) @ each for each, (_, held) in zip(found, parts, strict=True)])[:, None]
        return truth.loss(scores @ truth.fit(scores, 0, np.ones(1), least=0))[0]

    return min(map(fitted, PENALTIES), key=held_out_loss) if parts[0][1] else fitted(PENALTIES[0])


def weigh_for_outcome(votes: Floats, slides: Sequence[Slide], are_held_out: bool) -> tuple[Doubles, float, Calibration]:
    """From votes [slides, V, 2]: weights [V] and a bias that give the log odds of the high class, and their readout.

    The last vote starts with all the weight, and the others gain it only as far as held-out slides speak for them.
    """
    truth, contrasts = Truth.of(slides), (votes[..., 1] - votes[..., 0]).astype(np.float64)
    spreads, weights = contrasts.std(axis=0).clip(1e-6), np.eye(contrasts.shape[1])[-1]
    if are_held_out:
        standard = contrasts / spreads
        own = truth.fit(standard[:, -1:], 1, np.zeros(1), least=LEAST_WEIGHT)
        weights = truth.fit(standard, (VOTE_PRIOR_SD * own[0]) ** -2, own * weights, least=0) / spreads
    scores, held = contrasts @ weights, len(slides) * (are_held_out and len(slides) >= 2 * MIN_SLIDES)
    slope, middle, readout = 1.0, float(np.median(scores)), Readout()
    if not truth.is_survival:
        errors = truth.centred(truth.unit * scores - truth.values)
        error, cut = max(float(np.sqrt(np.mean(errors**2))), truth.unit / 10), float(np.median(truth.values))
        slope, readout = LOGISTIC * truth.unit / error, Readout(offset=cut, slope=error / LOGISTIC, error=error)
        middle = float(np.average(scores + (cut - truth.values) / truth.unit, weights=truth.weights))
    return slope * weights, -slope * middle, Calibration(bias=[0, 0], slides=held, margin=NEAR_CUT, readout=readout)
