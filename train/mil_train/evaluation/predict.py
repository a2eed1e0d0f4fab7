"""A model's answers for labelled slides, with the truth beside them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from mil_engine.cohort.columns import key
from mil_engine.cohort.slides import Slide
from mil_engine.core.arrays import Floats, Mask
from mil_engine.core.errors import CohortError
from mil_train.cohort.store import BagStore
from mil_train.evaluation.annotations import Annotations
from mil_train.network.checkpoint import Checkpoint
from mil_train.network.ensemble import Ensemble
from mil_train.training.scaling import training_device


@dataclass(frozen=True)
class Prediction:
    slide: Slide
    probabilities: NDArray[np.float64]
    label: int
    patch_scores: Floats
    """[N]: each patch's highest class score."""
    patch_truth: Mask | None
    """None without annotations, and for a positive slide that has none."""


@torch.no_grad()
def predict(
    checkpoint: Checkpoint, store: BagStore, slides: Sequence[Slide], annotations: Annotations | None = None
) -> list[Prediction]:
    about, device = checkpoint.about, training_device()
    ensemble: Ensemble = checkpoint.ensemble.to(device)
    files = annotations.files() if annotations else {}
    predictions = []
    for slide, bag in store.bags(slides):
        logits, scores, _ = ensemble(torch.from_numpy(bag.features).to(device))
        probabilities = about.calibration.probabilities(logits[0].cpu().numpy())
        truth = None
        if annotations and (path := files.get(key(slide.slide_id))):
            if not bag.layout or not bag.layout.in_pixels:
                raise CohortError(
                    f"{slide.source.path}: no pixel coordinates to match {path} with; leave out --annotations"
                )
            truth = annotations.positive_patches(path, bag.layout, about.task)
        elif annotations and about.task.has_negative and slide.label == 0:
            truth = np.zeros(len(scores), bool)
        label = about.calibration.decide(probabilities)
        predictions.append(Prediction(slide, probabilities, label, scores.amax(1).cpu().numpy(), truth))
    ensemble.cpu()
    return predictions
