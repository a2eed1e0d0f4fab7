"""A model's answers for labelled slides, with the truth beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mil_engine.backends.base import HeadOutputs
from mil_engine.cohort.columns import key
from mil_engine.cohort.slides import Slide
from mil_engine.core.arrays import Ints, Mask
from mil_engine.core.errors import CohortError
from mil_engine.core.machine import cores
from mil_engine.core.threads import ordered_map
from mil_engine.inputs.features.bag import Bag
from mil_engine.inputs.source import Source
from mil_engine.model.task import Task
from mil_engine.scoring.judge import measure, own_doubts
from mil_engine.scoring.pieces import judge_pieces, piece_doubts
from mil_engine.validation.predictions import Prediction
from mil_train.cohort.store import BagStore
from mil_train.evaluation.annotations import Annotations
from mil_train.network.checkpoint import Checkpoint
from mil_train.network.ensemble import Ensemble
from mil_train.training.device import CPU, training_device
from mil_train.training.workers import threads

MOST_AT_ONCE = 4  # slides, each of which may take gigabytes


def _outlined(annotations: Annotations, files: Mapping[str, Path], slide: Slide, bag: Bag, task: Task) -> Mask | None:
    if not (path := files.get(key(slide.slide_id))):
        return None
    if not bag.layout or not bag.layout.in_pixels:
        raise CohortError(f"{slide.source.path}: no pixel coordinates to match {path} with; leave out --annotations")
    return annotations.positive_patches(path, bag.layout, task)


def read_outlines(annotations: Annotations, store: BagStore, slides: Sequence[Slide], task: Task) -> dict[Source, Mask]:
    """The lesion's patches, for those of the positive `slides` that have a lesion outlined."""
    files, found = annotations.files(), {}
    for slide, bag in store.bags(slides):
        is_positive = slide.label is not None and slide.label >= task.has_negative
        if is_positive and (mask := _outlined(annotations, files, slide, bag, task)) is not None and mask.any():
            found[slide.source] = mask
    return found


def predict(
    checkpoint: Checkpoint,
    store: BagStore,
    slides: Sequence[Slide],
    annotations: Annotations | None = None,
    device: torch.device | None = None,
) -> list[Prediction]:
    about, device = checkpoint.about, device or training_device()
    ensemble: Ensemble = checkpoint.ensemble.to(device)
    files = annotations.files() if annotations else {}

    @torch.no_grad()
    def one(read: tuple[Slide, Bag]) -> Prediction:
        slide, bag = read

        def run(rows: Ints | slice) -> HeadOutputs:
            features = bag.features[rows]
            logits, scores, attention = (each.cpu().numpy() for each in ensemble(torch.from_numpy(features).to(device)))
            return HeadOutputs(logits, scores, attention, features.mean(0))

        heads = run(slice(None))
        scores, measures = heads.patch_scores, measure(about, heads, bag.layout, bag.stain_depth)
        pieces = judge_pieces(about, bag.layout, measures.logits, run)
        own = own_doubts(bag.doubts, bag.damaged) + piece_doubts(about, measures.logits, pieces)
        truth = _outlined(annotations, files, slide, bag, about.task) if annotations else None
        if annotations and truth is None and about.task.has_negative and slide.label == 0:
            truth = np.zeros(len(scores), bool)
        prediction = Prediction.judged(slide, about, measures, own)
        return replace(prediction, patch_scores=scores.max(1), patch_truth=truth)

    with threads(1):
        predictions = list(ordered_map(one, store.bags(slides), min(cores(), MOST_AT_ONCE) if device == CPU else 1))
    ensemble.cpu()
    return predictions
