"""Training and evaluation from files to files: the API behind `mil-train`."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mil_engine.backends.base import Progress, no_progress
from mil_engine.cohort.columns import key
from mil_engine.cohort.copies import Marks, copies_together, unseen
from mil_engine.cohort.rows import Row
from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.cohort.slides import Slide, count_cohort, describe, find_task, join, rows_to_judge
from mil_engine.core.arrays import Mask
from mil_engine.core.errors import CohortError, UsageError
from mil_engine.core.machine import AskedDevice
from mil_engine.core.storage import digest, file_sha256, write_text
from mil_engine.inputs.features.discover import find_features
from mil_engine.inputs.source import Source
from mil_engine.model.card import Card
from mil_engine.model.task import Task
from mil_engine.validation.finished import EVALUATION_FILES, input_hash, require_room
from mil_engine.validation.metrics import Metrics, Reporting, all_metrics, by_group
from mil_engine.validation.report import Report, evaluation_of
from mil_engine.validation.sites import site_alone
from mil_train.cohort.patients import as_patients
from mil_train.cohort.splits import hide_labels, why_few_held_out
from mil_train.cohort.store import BagStore, require_same
from mil_train.config import Config, TrainingConfig
from mil_train.evaluation.annotations import Annotations
from mil_train.evaluation.folds import Fold, Folds, make_folds
from mil_train.evaluation.notes import findings, shortfalls
from mil_train.evaluation.plots import training_plots
from mil_train.evaluation.predict import predict, read_outlines
from mil_train.evaluation.unlabelled import UNLABELLED, unlabelled_csv
from mil_train.extraction.encoders.presets import licence_of
from mil_train.network.checkpoint import Checkpoint
from mil_train.training.device import training_device
from mil_train.training.fit import plan

log = logging.getLogger(__name__)

RUN_FILES = (*EVALUATION_FILES, UNLABELLED, "config.toml", "model.pt")


def _marks(store: BagStore) -> Marks:
    return {source: each.marks for source, each in store.moments.items()}


def require_room_for_run(out: Path, rows: Sequence[Row], config: Config) -> str:
    """As far as that can be told before the features are there. Returns the hash that tells it."""
    found = digest(sorted((key(row.slide_id), key(row.label), row.split or "") for row in rows), config.toml())
    require_room(out, RUN_FILES, "settings_hash", found)
    return found


def with_bag(config: Config, sheets: Sheets) -> Config:
    """A label that belongs to the patient is learned from all of the patient's slides together."""
    return config.model_copy(update={"bag": "patient"}) if sheets.is_by_patient and not config.bag else config


def prepare(
    training: Sequence[Slide], task: Task, config: Config, annotations: Annotations | None
) -> tuple[str, list[Fold]]:
    """The folds, after every refusal that needs no features."""
    if config.learn_outlines and not annotations:
        raise UsageError("--learn-outlines needs --annotations")
    if annotations:
        annotations.files()
    if config.bag == "patient":
        as_patients(training)
        if config.learn_outlines:
            raise UsageError("outlines belong to slides; give --bag slide with --learn-outlines")
    Reporting(class_order=config.class_order).order(task)
    plan(training, task, config)
    return make_folds(training, task, config)


def _check_outlines(annotations: Annotations | None, store: BagStore, slides: Sequence[Slide], task: Task) -> None:
    if annotations:
        annotations.require_on_tissue({slide.slide_id: store.moments[slide.source].layout for slide in slides}, task)


def _outlines(annotations: Annotations, store: BagStore, training: Sequence[Slide], task: Task) -> dict[Source, Mask]:
    if not (found := read_outlines(annotations, store, training, task)):
        raise CohortError(
            f"{annotations.folder} outlines no lesion on a labelled training slide; add some, or leave out "
            "--learn-outlines"
        )
    return found


def train(
    features: Path | Sequence[Source],
    sheets: Sheets,
    out: Path,
    config: Config,
    annotations: Annotations | None = None,
    ray_address: str | None = None,
    progress: Progress = no_progress,
    device: AskedDevice = None,
) -> Metrics:
    """Write `out/model.pt` and its evaluation. Run again after a kill, it goes on where it stopped."""
    rows, runs_on, config = read_sheets(sheets), training_device(device), with_bag(config, sheets)
    task = find_task(rows, config.negative_class)
    hashes = {"settings_hash": require_room_for_run(out, rows, config)}
    slides = join(rows, find_features(features.absolute()) if isinstance(features, Path) else features, task)
    unread = [slide for slide in slides if slide.split == "test" and slide.label is None]
    slides = [slide for slide in slides if slide.split != "test" or slide.label is not None]
    store = BagStore(slides, config.training.cache_gb)
    slides = copies_together(slides, _marks(store))
    training = [slide for slide in slides if slide.split != "test"]
    testing = [slide for slide in slides if slide.split == "test"]
    shown = hide_labels(training, task, config.labelled_fraction, config.seed)
    notes = describe(shown + testing + unread, task)
    folds_by, parts = prepare(training, task, config, annotations)
    _check_outlines(annotations, store, slides, task)
    outlines = _outlines(annotations, store, training, task) if annotations and config.learn_outlines else {}
    if outlines:
        count = sum(slide.source in outlines and slide.label is not None for slide in shown)
        notes.append(f"Learning from the outlines of {count} slides")
    drawn = [(source.slide_id, mask.nonzero()[0].tolist()) for source, mask in outlines.items()]
    hashes["input_hash"] = input_hash(slides, _marks(store), config.toml(), drawn)
    require_room(out, RUN_FILES, "input_hash", hashes["input_hash"])
    for line in notes:
        log.info("%s", line)
    log.info("Training %d networks on %s", (len(parts) + 1) * config.training.members, runs_on)

    states = out.absolute() / ".unfinished"
    folds = Folds(parts, task, config, annotations, states, outlines, device)
    fitted, out_of_fold = folds.run(store, training, ray_address, progress)
    for line in (lacking := shortfalls(fitted, why_few_held_out(training, task, config))):
        log.warning("%s", line)
    for line in (found := findings(fitted)):
        log.info("%s", line)

    checkpoint, about = fitted.checkpoint, fitted.checkpoint.about
    if testing:
        evaluated_on, predictions = "test", predict(checkpoint, store, testing, annotations, runs_on)
    elif out_of_fold:
        evaluated_on, predictions = "out-of-fold", out_of_fold
    else:
        evaluated_on, predictions = "validation" if fitted.validation else "nothing", fitted.validation
    reporting = Reporting(config.prevalence, config.class_order)
    metrics = all_metrics(predictions, task, about.calibration, evaluated_on, reporting) | hashes
    metrics |= {"site_alone": site_alone(shown + testing, task), "labels_are_of_patients": config.bag == "patient"}
    if out_of_fold:
        by_fold = by_group(out_of_fold, lambda each: each.fold, reporting.order(task))
        metrics |= {"folds_by": folds_by, "folds": [{"fold": name} | figures for name, figures in by_fold.items()]}
    card = Card(
        method=f"{config.rival or config.method} on {config.backbone}, with the {config.preset} preset",
        licence=licence_of(about.recipe),
        class_order=[task.classes[label] for label in reporting.order(task)] or None,
        trained_on=count_cohort(shown, task),
        evaluations=evaluation_of(metrics),
    )
    title, plots = (
        f"{about.method} on {about.backbone}",
        training_plots(checkpoint, store, [each for each in predictions if not each.slide.parts], fitted.histories),
    )
    Report(title, about, card, predictions, metrics, reporting, notes + found + lacking, plots).write(out)
    if unlabelled := [slide for slide in shown if slide.label is None]:
        write_text(out / UNLABELLED, unlabelled_csv(predict(checkpoint, store, unlabelled, device=runs_on), task))
    write_text(out / "config.toml", config.toml())
    replace(checkpoint, card=card).save(out / "model.pt")
    shutil.rmtree(states, ignore_errors=True)
    return metrics


def evaluate(
    model: Path,
    features: Path | Sequence[Source],
    sheets: Sheets,
    out: Path,
    annotations: Annotations | None = None,
    reporting: Reporting | None = None,
    device: AskedDevice = None,
) -> Metrics:
    """Score the sheet's test rows, or every labelled row of a sheet without splits, less the training slides."""
    checkpoint = Checkpoint.load(model)
    about, card, reporting = checkpoint.about, checkpoint.card, (reporting or Reporting()).given(checkpoint.card)
    rows, evaluated_on = rows_to_judge(read_sheets(sheets), sheets.names)
    slides = join(rows, find_features(features) if isinstance(features, Path) else features, about.task)
    store = BagStore(slides, TrainingConfig().cache_gb)
    first, bag = next(store.bags(slides[:1]))
    require_same(first.source, bag, about.recipe, about.width, about.peer, str(model))
    identity = input_hash(slides, _marks(store), file_sha256(model))
    require_room(out, EVALUATION_FILES, "input_hash", identity)
    new = unseen(slides, _marks(store), set(about.trained_on))
    _check_outlines(annotations, store, new, about.task)
    predictions = predict(checkpoint, store, new, annotations, training_device(device))
    metrics = all_metrics(predictions, about.task, about.calibration, evaluated_on, reporting)
    metrics |= {"input_hash": identity, "site_alone": site_alone(new, about.task)}
    metrics["training_slides_left_out"] = sum(slide.label is not None for slide in slides) - len(new)
    metrics |= {"knows_training_slides": bool(about.trained_on), "labels_are_of_patients": sheets.is_by_patient}
    title, plots = f"Evaluation of {about.method} on {about.backbone}", training_plots(checkpoint, store, predictions)
    Report(title, about, card, predictions, metrics, reporting, plots=plots).write(out)
    return metrics
