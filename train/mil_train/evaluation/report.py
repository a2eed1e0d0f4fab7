"""`report.html` of a run: one offline page of figures and plots."""

import base64
import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.metrics import roc_curve

from mil_engine.core.arrays import Floats
from mil_engine.outputs.text import render
from mil_train.cohort.store import BagStore
from mil_train.evaluation.metrics import as_arrays, confusion
from mil_train.evaluation.predict import Prediction
from mil_train.network.checkpoint import Checkpoint
from mil_train.training.loop import History

TSNE_POINTS = 600
CALIBRATION_BINS = 8


@dataclass(frozen=True)
class Plot:
    title: str
    png: str


def _axes(x: str, y: str) -> Axes:
    return Figure((4.6, 3.8), layout="constrained").add_subplot(xlabel=x, ylabel=y)


def _plot(title: str, axes: Axes) -> Plot:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small")
    image = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(image, format="png", dpi=110)
    return Plot(title, base64.b64encode(image.getvalue()).decode())


def _learning(histories: Sequence[History]) -> Plot:
    axes = _axes("Round", "Loss")
    for index, history in enumerate(histories):
        axes.plot(history.training_loss, f"C{index}-", label="training, all terms" if not index else None)
        if history.validation_loss:
            axes.plot(history.validation_loss, f"C{index}--", label="validation" if not index else None)
            axes.plot(history.kept_round, history.validation_loss[history.kept_round], f"C{index}o")
    return _plot("Learning curves, a colour per member", axes)


def _slide_plots(predictions: Sequence[Prediction], classes: Sequence[str]) -> list[Plot]:
    truth, predicted, probabilities = as_arrays(predictions)
    roc, reliability = _axes("1 - specificity", "Sensitivity"), _axes("Stated probability", "Observed share")
    for label, name in list(enumerate(classes))[len(classes) == 2 :]:
        is_class, stated = truth == label, probabilities[:, label]
        if 0 < is_class.sum() < len(truth):
            roc.plot(*roc_curve(is_class, stated)[:2], label=name)
        bins = np.array_split(np.argsort(stated), min(CALIBRATION_BINS, len(truth)))
        reliability.plot(
            [stated[rows].mean() for rows in bins], [is_class[rows].mean() for rows in bins], "o-", label=name
        )
    for axes in (roc, reliability):
        axes.plot([0, 1], [0, 1], ":", color="grey")
    matrix, table = confusion(truth, predicted, len(classes)), _axes("Predicted", "True")
    table.imshow(matrix, cmap="Blues", vmin=0, vmax=1.6 * matrix.max())
    table.set_xticks(range(len(classes)), classes)
    table.set_yticks(range(len(classes)), classes)
    for (row, column), count in np.ndenumerate(matrix):
        table.text(column, row, str(count), ha="center", va="center")
    return [_plot("ROC", roc), _plot("Confusion matrix", table), _plot("Calibration", reliability)]


def _tsne(points: Floats) -> Floats:
    perplexity = min(30, (len(points) - 1) / 3)
    return np.asarray(TSNE(perplexity=perplexity, init="random", max_iter=500, random_state=0).fit_transform(points))


@torch.no_grad()
def _embedding_plots(checkpoint: Checkpoint, store: BagStore, predictions: Sequence[Prediction]) -> list[Plot]:
    rng, network = np.random.default_rng(0), checkpoint.ensemble.members[0]
    slides = [predictions[index].slide for index in rng.permutation(len(predictions))[:TSNE_POINTS]]
    bags, patches, scores = [], [], []
    for _, features in store.tensors(slides, network.mean.device):
        out = network.on_raw(features)
        score = out.patch.evidence.amax(1).sigmoid().numpy()
        rows = np.unique([score.argmax(), *rng.permutation(len(score))[: max(1, TSNE_POINTS // len(slides) - 1)]])
        bags.append(out.bag.embedding.numpy())
        patches.append(out.bag.instances.numpy()[rows])
        scores.append(score[rows])
    by_bag, by_patch = _axes("", ""), _axes("", "")
    places, labels = _tsne(np.concatenate(bags)), np.array([slide.label for slide in slides])
    for label, name in enumerate(checkpoint.about.task.classes):
        by_bag.scatter(places[labels == label, 0], places[labels == label, 1], s=12, label=name)
    x, y = _tsne(np.concatenate(patches)).T
    dots = by_patch.scatter(x, y, s=8, c=np.concatenate(scores), vmin=0, vmax=1)
    by_patch.figure.colorbar(dots, label="Patch score")
    return [_plot("t-SNE of slides", by_bag), _plot("t-SNE of each slide's top patch and random ones", by_patch)]


def report(
    checkpoint: Checkpoint,
    store: BagStore,
    predictions: Sequence[Prediction],
    metrics: dict[str, Any],
    histories: Sequence[History],
    notes: Sequence[str],
) -> str:
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a class name in a script that the font lacks
        plots = [_learning(histories)] if histories else []
        if predictions:
            plots += _slide_plots(predictions, checkpoint.about.task.classes)
        if len(predictions) >= 4:
            plots += _embedding_plots(checkpoint, store, predictions)
    return render("mil_train", "run.html", about=checkpoint.about, metrics=metrics, plots=plots, notes=notes)
