"""Figures for a risk or a score. A patient counts once, by the mean of the slides' values."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.stats import rankdata

from mil_engine.core.arrays import Ints, Mask
from mil_engine.validation.figures import with_intervals
from mil_engine.validation.intervals import TAIL, Doubles, Estimate
from mil_engine.validation.plots import Plot, new_axes, plot
from mil_engine.validation.predictions import Prediction

DRAWS, FEWEST = 500, 10  # an interval needs this many patients, or events
NAMES = {"c_index": "C-index", "pearson": "Pearson's r", "spearman": "Spearman's rho", "mae": "Mean absolute error"}
WIDEST = {"c_index": (0.0, 1.0), "pearson": (-1.0, 1.0), "spearman": (-1.0, 1.0)}


@dataclass(frozen=True)
class Patients:
    predicted: Doubles
    observed: Doubles
    events: Mask
    is_high: Mask
    """By the cut that was chosen in training."""

    @classmethod
    def of(cls, predictions: Sequence[Prediction]) -> Self:
        rows = defaultdict(list)
        for each in predictions:
            assert each.slide.observed and each.value is not None
            odds = np.log(each.probabilities[1] / each.probabilities[0])
            rows[each.slide.patient].append((each.value, each.slide.observed.value, each.slide.observed.event, odds))
        predicted, observed, events, odds = np.array([np.mean(each, axis=0) for each in rows.values()]).T
        return cls(predicted, observed, events > 0, odds > 0)


def concordance(risks: Doubles, times: Doubles, events: Mask) -> Callable[[Ints], float]:
    """Harrell's, for any draw of the patients: how often the one who had the event first has the higher risk."""
    first, later = times[events, None], times[None]
    pairs = ((first < later) | ((first == later) & ~events)).astype(np.float32)
    right = pairs * ((np.sign(risks[events, None] - risks) + 1) / 2).astype(np.float32)

    def of(rows: Ints) -> float:
        counts = np.bincount(rows, minlength=len(times)).astype(np.float32)
        return float(counts[events] @ right @ counts / (counts[events] @ pairs @ counts))

    return of


def _correlation(one: Doubles, other: Doubles) -> float:
    return float(((one - one.mean()) * (other - other.mean())).mean() / (one.std() * other.std()))


def _estimate(name: str, figure: Callable[[Ints], float], count: int, evidence: int) -> Estimate | None:
    rng = np.random.default_rng(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        if not np.isfinite(value := figure(np.arange(count))):
            return None
        if evidence < FEWEST and name in WIDEST:
            return Estimate(value, *WIDEST[name])
        drawn = [figure(rng.integers(count, size=count)) for _ in range(DRAWS)]
    return Estimate(value, *np.nanquantile(drawn, [TAIL, 1 - TAIL]).tolist())


def outcome_figures(predictions: Sequence[Prediction]) -> dict[str, Any]:
    patients, first = Patients.of(predictions), predictions[0].slide.observed
    assert first
    ours, true, events = patients.predicted, patients.observed, int(patients.events.sum())
    figures: dict[str, Callable[[Ints], float]] = {
        "pearson": lambda rows: _correlation(ours[rows], true[rows]),
        "spearman": lambda rows: _correlation(rankdata(ours[rows]), rankdata(true[rows])),
        "mae": lambda rows: float(np.abs(ours - true)[rows].mean()),
    }
    counts: dict[str, float] = {"mae_of_a_constant": float(np.abs(true - np.median(true)).mean())}
    if first.outcome.kind == "survival":
        figures, counts = {"c_index": concordance(ours, true, patients.events)}, {"events": events}
    found = {name: _estimate(name, figure, len(true), events) for name, figure in figures.items()}
    flagged = sum(each.needs_review for each in predictions)
    return with_intervals(found) | counts | {"patients": len(true), "flagged": flagged}


def kaplan_meier(times: Doubles, events: Mask) -> tuple[Doubles, Doubles]:
    """The times, from 0, and the share that is free of the event from each on."""
    steps = np.unique(times)
    at_risk = len(times) - np.searchsorted(np.sort(times), steps)
    happened = np.bincount(np.searchsorted(steps, times[events]), minlength=len(steps))
    return np.r_[0, steps], np.r_[1, np.cumprod(1 - happened / at_risk)]


def outcome_plot(predictions: Sequence[Prediction]) -> Plot:
    patients, observed = Patients.of(predictions), predictions[0].slide.observed
    assert observed
    outcome = observed.outcome
    if outcome.kind == "score":
        axes = new_axes(outcome.name, "Predicted")
        axes.scatter(patients.observed, patients.predicted, s=10)
        axes.axline((patients.observed.mean(),) * 2, slope=1, color="grey", linewidth=1)
        return plot("Each patient's score, and the model's", axes)
    axes = new_axes(outcome.name, "Share without the event")
    for name, group in zip(outcome.classes, (~patients.is_high, patients.is_high), strict=True):
        times, events = patients.observed[group], patients.events[group]
        steps, shares = kaplan_meier(times, events)
        (line,) = axes.step(steps, shares, where="post", label=f"{name}: {group.sum()} patients, {events.sum()} events")
        axes.plot(
            times[~events], np.r_[1, shares][np.searchsorted(steps, times[~events], "right")], "|", c=line.get_color()
        )
    axes.set_ylim(0, 1.02)
    return plot("Kaplan-Meier curves of the risk groups, whose cut was chosen in training", axes)


def outcome_summary(metrics: dict[str, Any]) -> list[str]:
    def stated(name: str) -> str:
        return "{:.3g} (95% interval {:.3g} to {:.3g})".format(metrics[name], *metrics["intervals"][name])

    if "c_index" in metrics:
        if metrics["c_index"] is None:
            return ["No two patients can be compared, since none had the event before another's follow-up ended."]
        return [f"On {metrics['events']} events, the c-index is {stated('c_index')}, where 0.5 is chance."]
    lines = [f"Its mean error is {stated('mae')}; the best constant guess has {metrics['mae_of_a_constant']:.3g}."]
    return lines + ([f"Pearson's r is {stated('pearson')}."] if metrics["pearson"] is not None else [])


def outcome_cautions(metrics: dict[str, Any]) -> list[str]:
    name, chance = ("c_index", 0.5) if "c_index" in metrics else ("pearson", 0)
    low, high = metrics["intervals"].get(name, WIDEST[name])
    lines = []
    if metrics["target"] != metrics["trained_for"]:
        lines.append(f"The model was trained for {metrics['trained_for']}, and is judged here by {metrics['target']}.")
    if high < chance:
        lines.append("The model is worse than chance on these patients; check the sheet's columns.")
    elif low <= chance:
        lines.append("These patients do not show that the model is better than chance.")
    return lines
