"""The plots that only training can give: its learning curves, and what its networks make of the slides."""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.manifold import TSNE

from mil_engine.core.arrays import Floats
from mil_engine.validation.plots import Plot, new_axes, plain_text, plot
from mil_engine.validation.predictions import Prediction
from mil_train.cohort.store import BagStore
from mil_train.network.checkpoint import Checkpoint
from mil_train.training.loop import History

TSNE_POINTS = 600


def _learning(histories: Sequence[History]) -> Plot:
    axes = new_axes("Round", "Loss")
    for index, history in enumerate(histories):
        axes.plot(history.training_loss, f"C{index}-", label="training, all terms" if not index else None)
        if history.validation_loss:
            axes.plot(history.validation_loss, f"C{index}--", label="validation" if not index else None)
            axes.plot(history.kept_round, history.validation_loss[history.kept_round], f"C{index}o")
    return plot("Learning curves, a colour per member", axes)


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
    by_bag, by_patch = new_axes("", ""), new_axes("", "")
    places, labels = _tsne(np.concatenate(bags)), np.array([slide.label for slide in slides])
    for label, name in enumerate(checkpoint.about.task.classes):
        by_bag.scatter(places[labels == label, 0], places[labels == label, 1], s=12, label=name)
    x, y = _tsne(np.concatenate(patches)).T
    dots = by_patch.scatter(x, y, s=8, c=np.concatenate(scores), vmin=0, vmax=1)
    by_patch.figure.colorbar(dots, label="Patch score")
    return [plot("t-SNE of slides", by_bag), plot("t-SNE of each slide's top patch and random ones", by_patch)]


def training_plots(
    checkpoint: Checkpoint, store: BagStore, predictions: Sequence[Prediction], histories: Sequence[History] = ()
) -> list[Plot]:
    with plain_text():
        plots = [_learning(histories)] if histories else []
        return plots + (
            _embedding_plots(checkpoint, store, predictions)
            if len(predictions) >= 4 and not checkpoint.about.task.outcome
            else []
        )
