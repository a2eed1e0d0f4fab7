"""A report's plots, as pictures to embed."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_curve, roc_curve

from mil_engine.model.task import Calibration, Task
from mil_engine.validation.figures import confusion
from mil_engine.validation.predictions import Prediction, as_arrays, rankings

CALIBRATION_BINS, SLIDES_A_BIN = 8, 5


@dataclass(frozen=True)
class Plot:
    title: str
    png: str


@contextmanager
def plain_text() -> Iterator[None]:
    """Class names are no formulas, and may be in a script that the font lacks."""
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


def new_axes(x: str, y: str) -> Axes:
    return Figure((4.4, 3.5), layout="constrained").add_subplot(xlabel=x, ylabel=y)


def plot(title: str, axes: Axes) -> Plot:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small")
    image = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(image, format="png", dpi=110)
    return Plot(title, base64.b64encode(image.getvalue()).decode())


def _spread(predictions: Sequence[Prediction], task: Task, calibration: Calibration) -> Plot:
    truth, _, probabilities = as_arrays(predictions)
    axes = new_axes("Probability of being positive", "")
    axes.scatter(
        1 - probabilities[:, 0], truth + np.random.default_rng(0).uniform(-0.3, 0.3, len(truth)), 12, alpha=0.6
    )
    axes.set_yticks(range(len(task.classes)), task.classes)
    axes.set_xlim(-0.02, 1.02)
    if calibration.cut is not None:
        axes.axvspan(calibration.cut, calibration.rule_in or calibration.cut, color="#c98a00", alpha=0.2, lw=0)
        axes.axvline(calibration.cut, color="#c98a00")
    return plot("Each slide by its true class, against the thresholds", axes)


def slide_plots(
    predictions: Sequence[Prediction], task: Task, calibration: Calibration, order: Sequence[int]
) -> list[Plot]:
    truth, predicted, probabilities = as_arrays(predictions)
    roc, reliability = new_axes("1 - specificity", "Sensitivity"), new_axes("Stated probability", "Observed share")
    precision = new_axes("Sensitivity", "Precision")
    # The probabilities assume equally common classes, so the slides are weighed to match.
    weights = (1 / np.bincount(truth)[truth]) / np.where(task.has_negative & (truth > 0), len(task.scored), 1)
    for label, name in list(enumerate(task.classes))[len(task.classes) == 2 :]:
        is_class, stated, ranked = truth == label, probabilities[:, label], rankings(predictions)[:, label]
        if 0 < is_class.sum() < len(truth):
            roc.plot(*roc_curve(is_class, ranked)[:2], label=name)
            precision.step(*precision_recall_curve(is_class, ranked)[1::-1], where="post", label=name)
        bins = np.array_split(np.argsort(stated), min(CALIBRATION_BINS, max(1, len(truth) // SLIDES_A_BIN)))
        points = [[np.average(each[rows], weights=weights[rows]) for rows in bins] for each in (stated, is_class)]
        reliability.plot(*points, "o-", label=name)
    for axes in (roc, reliability):
        axes.plot([0, 1], [0, 1], ":", color="grey")
    precision.set_ylim(0, 1.05)
    shown = list(order or range(len(task.classes)))
    matrix, table = confusion(truth, predicted, len(shown))[np.ix_(shown, shown)], new_axes("Predicted", "True")
    table.imshow(matrix, cmap="Blues", vmin=0, vmax=1.6 * matrix.max())
    table.set_xticks(range(len(shown)), [task.classes[label] for label in shown])
    table.set_yticks(range(len(shown)), [task.classes[label] for label in shown])
    for (row, column), count in np.ndenumerate(matrix):
        table.text(column, row, str(count), ha="center", va="center")
    return [
        *([_spread(predictions, task, calibration)] if task.has_negative else []),
        plot("Confusion matrix", table),
        plot("ROC", roc),
        plot("Precision and recall", precision),
        plot("Calibration, with the classes counted alike", reliability),
    ]
