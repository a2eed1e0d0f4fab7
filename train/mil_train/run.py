"""Training and evaluation from files to files: the API behind `mil-train`."""

import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mil_engine.backends.base import Progress, no_progress
from mil_engine.cohort.columns import key
from mil_engine.cohort.sheet import Row, Sheets, read_sheets
from mil_engine.cohort.slides import Slide, describe, find_task, join
from mil_engine.core.cluster import spread
from mil_engine.core.errors import CohortError
from mil_engine.core.storage import digest, file_sha256, write_text
from mil_engine.inputs.features.discover import find_features
from mil_engine.inputs.source import Source
from mil_engine.outputs.text import csv_text
from mil_engine.validation.calibrate import MIN_SLIDES
from mil_train.cohort.copies import copies_together, unseen
from mil_train.cohort.splits import hide_labels, why_few_held_out
from mil_train.cohort.store import BagStore, require_same
from mil_train.config import Config, TrainingConfig
from mil_train.evaluation.annotations import Annotations
from mil_train.evaluation.folds import Folds
from mil_train.evaluation.metrics import all_metrics, as_arrays, slide_figures
from mil_train.evaluation.predict import Prediction, predict
from mil_train.evaluation.report import report
from mil_train.finished import EVALUATION_FILES, RUN_FILES, input_hash, require_room
from mil_train.network.checkpoint import Checkpoint
from mil_train.training.fit import Fitted, fit, plan
from mil_train.training.loop import History

log = logging.getLogger(__name__)

Metrics = dict[str, Any]


def _write_evaluation(
    out: Path,
    checkpoint: Checkpoint,
    store: BagStore,
    predictions: Sequence[Prediction],
    metrics: Metrics,
    histories: Sequence[History] = (),
    notes: Sequence[str] = (),
) -> None:
    classes = checkpoint.about.task.classes
    rows = [
        [
            each.slide.slide_id,
            each.slide.case_id,
            classes[each.slide.label or 0],
            classes[each.label],
            *each.probabilities,
        ]
        for each in predictions
    ]
    header = ["slide_id", "case_id", "label", "predicted", *(f"probability_{name}" for name in classes)]
    write_text(out / "metrics.json", json.dumps(metrics, indent=1, allow_nan=False))
    write_text(out / "predictions.csv", csv_text([header, *rows]))
    write_text(out / "report.html", report(checkpoint, store, predictions, metrics, histories, notes))


def _on_validation(fitted: Fitted) -> list[Prediction]:
    """From the members that did not train on each slide. They chose their round on it, so it flatters a little."""
    calibration = fitted.checkpoint.about.calibration
    probabilities = {slide: calibration.probabilities(logits) for slide, logits in fitted.validation.items()}
    return [
        Prediction(slide, p, calibration.decide(p), np.empty(0, np.float32), None) for slide, p in probabilities.items()
    ]


def _findings(fitted: Fitted) -> list[str]:
    """What the held-out slides decided."""
    checked, lines = fitted.checkpoint.about.checked, []
    assert checked
    lines.append(
        "Checked on slides of {:,} to {:,} patches; far smaller or larger ones need review".format(*checked.patches)
    )
    if (calibration := fitted.checkpoint.about.calibration).target_sensitivity:
        lines.append(
            f"For a sensitivity of {calibration.target_sensitivity:g}, a slide is positive from a probability of "
            f"{calibration.threshold:.3f}"
        )
    if fitted.influence:
        lines.append("Votes: " + ", ".join(f"{name} {share:.0%}" for name, share in fitted.influence.items()))
    return lines


def _shortfalls(fitted: Fitted, why_few: str) -> list[str]:
    """What the cohort or its features lack, and what follows from that."""
    about, lines = fitted.checkpoint.about, []
    assert about.checked
    if not fitted.stopped_early:
        lines.append("Too few labelled patients to stop early: the schedule was fixed")
    if not about.calibration.slides:
        lines.append(
            f"Not calibrated, so every result will need review: that takes {MIN_SLIDES} held-out slides of each class. "
            + why_few
        )
    lacks = {
        "evened-out stain": not about.checked.stains,
        "twins (patches encoded again in other colours and focus)": about.model.damping and not about.checked.shifts,
    }
    if lacking := [name for name, missing in lacks.items() if missing]:
        lines.append(
            f"These features lack {' and '.join(lacking)}, so another stain or scanner can change the answers; "
            "given the slides, `mil-train extract` into a new folder adds both"
        )
    return lines


def _labelled(slides: Sequence[Slide]) -> list[Slide]:
    return [slide for slide in slides if slide.label is not None]


def require_room_for_run(out: Path, rows: Sequence[Row], config: Config) -> str:
    """As far as that can be told before the features are there. Returns the hash that tells it."""
    found = digest(sorted((key(row.slide_id), key(row.label), row.split or "") for row in rows), config.toml())
    require_room(out, RUN_FILES, "settings_hash", found)
    return found


def train(
    features: Path | Sequence[Source],
    sheets: Sheets,
    out: Path,
    config: Config,
    annotations: Annotations | None = None,
    ray_address: str | None = None,
    progress: Progress = no_progress,
) -> Metrics:
    """Write `out/model.pt` and its evaluation. Run again after a kill, it goes on where it stopped."""
    rows = read_sheets(sheets)
    task = find_task(rows, config.negative_class)
    hashes = {"settings_hash": require_room_for_run(out, rows, config)}
    slides = join(rows, find_features(features.absolute()) if isinstance(features, Path) else features, task)
    unread = [slide for slide in slides if slide.split == "test" and slide.label is None]
    slides = [slide for slide in slides if slide.split != "test" or slide.label is not None]
    store = BagStore(slides, config.training.cache_gb)
    slides = copies_together(slides, store)
    hashes["input_hash"] = input_hash(slides, store, config.toml())
    require_room(out, RUN_FILES, "input_hash", hashes["input_hash"])
    training = [slide for slide in slides if slide.split != "test"]
    testing = [slide for slide in slides if slide.split == "test"] + unread
    notes = describe(hide_labels(training, task, config.labelled_fraction, config.seed) + testing, task)
    for line in notes:
        log.info("%s", line)
    if annotations:
        annotations.files()
    plan(training, task, config)  # a refusal should come before the folds' work
    states = out.absolute() / ".unfinished"
    folds = Folds(training, task, config, annotations, states) if config.folds else None

    by_fold: dict[int, list[Prediction]] = {}
    if folds and ray_address:
        by_fold = dict(spread(ray_address, folds.worker, range(folds.count), gpus=torch.cuda.is_available()))
    elif folds:
        for fold in range(folds.count):
            log.info("Fold %d of %d", fold + 1, folds.count)
            by_fold[fold] = folds.run(fold, store, progress)
    fitted = fit(store, training, task, config, states, progress)
    for line in (shortfalls := _shortfalls(fitted, why_few_held_out(training, task, config))):
        log.warning("%s", line)
    for line in (findings := _findings(fitted)):
        log.info("%s", line)
    notes += findings + shortfalls

    out_of_fold = [prediction for fold in sorted(by_fold) for prediction in by_fold[fold]]
    if _labelled(testing):
        evaluated_on, predictions = "test", predict(fitted.checkpoint, store, _labelled(testing), annotations)
    elif out_of_fold:
        evaluated_on, predictions = "out-of-fold", out_of_fold
    else:
        evaluated_on, predictions = "validation" if fitted.validation else "nothing", _on_validation(fitted)
    metrics = all_metrics(predictions, task, evaluated_on) | hashes
    if by_fold:
        metrics["folds"] = [slide_figures(*as_arrays(by_fold[fold]), task) for fold in sorted(by_fold)]
    _write_evaluation(out, fitted.checkpoint, store, predictions, metrics, fitted.histories, notes)
    write_text(out / "config.toml", config.toml())
    fitted.checkpoint.save(out / "model.pt")
    shutil.rmtree(states, ignore_errors=True)
    return metrics


def evaluate(model: Path, features: Path, sheets: Sheets, out: Path, annotations: Annotations | None = None) -> Metrics:
    """Score the sheet's test rows, or every labelled row of a sheet without splits, less the training slides."""
    checkpoint = Checkpoint.load(model)
    about, rows = checkpoint.about, read_sheets(sheets)
    has_splits = any(row.split for row in rows)
    rows = [row for row in rows if row.label and (row.split == "test" or not has_splits)]
    if not rows:
        raise CohortError(f"{sheets.labels}: no labelled {'test ' if has_splits else ''}rows to evaluate; add some")
    slides = join(rows, find_features(features), about.task)
    store = BagStore(slides, TrainingConfig().cache_gb)
    first, bag = next(store.bags(slides[:1]))
    require_same(first.source, bag, about.recipe, about.width, about.peer, str(model))
    identity = input_hash(slides, store, file_sha256(model))
    require_room(out, EVALUATION_FILES, "input_hash", identity)
    predictions = predict(checkpoint, store, unseen(slides, store, set(about.trained_on)), annotations)
    metrics = all_metrics(predictions, about.task, "test" if has_splits else "all labelled rows")
    left_out = len(slides) - len(predictions)
    metrics |= {"input_hash": identity, "training_slides_left_out": left_out}
    notes = [f"{left_out} slides were left out: the model was trained on them, or on their patients"] * bool(left_out)
    _write_evaluation(out, checkpoint, store, predictions, metrics, notes=notes)
    return metrics
