"""From training slides to a calibrated ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mil_engine.arrays import Floats
from mil_engine.backends.base import Progress, no_progress
from mil_engine.errors import CohortError
from mil_engine.storage import digest
from mil_engine.task import Task
from mil_train.calibrate import calibrate
from mil_train.checkpoint import Checkpoint, Description
from mil_train.cohort.slides import Slide
from mil_train.cohort.splits import divide
from mil_train.cohort.store import BagStore
from mil_train.config import Config
from mil_train.loop import History, Trainer, class_logits
from mil_train.model import Ensemble


@dataclass(frozen=True)
class Fitted:
    checkpoint: Checkpoint
    histories: list[History]
    validation: dict[Slide, Floats]
    """Each validation slide's logits, from the members that did not train on it."""
    stopped_early: bool


def fit(
    store: BagStore,
    slides: Sequence[Slide],
    task: Task,
    config: Config,
    states: Path | None = None,
    progress: Progress = no_progress,
) -> Fitted:
    """Train on `slides`, which hold no test row. Unfinished work is kept in the folder `states`."""
    divisions = divide(slides, task, config)
    if config.target_sensitivity and not (task.has_negative and divisions[0].validation):
        raise CohortError(
            "--target-sensitivity needs a negative class and validation slides; "
            "give --negative-class, and mark some slides `val` in the sheet's split column"
        )
    summary = store.summary([*divisions[0].labelled, *divisions[0].unlabelled, *divisions[0].validation])
    members, histories = [], []
    held_out: dict[Slide, list[Floats]] = {}
    for index, division in enumerate(divisions):
        identity = digest(config, division, index, [slide.source.fingerprint() for slide in slides])
        trainer = Trainer(store, division, task, summary, config, f"member {index}")
        network = trainer.train(
            states and states / f"{identity[:32]}.pt",
            lambda done, total, index=index: progress(index * total + done, len(divisions) * total),  # type: ignore[misc]
        )
        if division.validation:
            for slide, row in zip(division.validation, class_logits(network, store, division.validation), strict=True):
                held_out.setdefault(slide, []).append(row.numpy())
        members.append(network.cpu())
        histories.append(trainer.history)
    validation = {slide: np.mean(rows, axis=0) for slide, rows in held_out.items()}
    labels = np.array([slide.label for slide in validation], np.int64)
    about = Description(
        method=config.method,
        backbone=config.backbone,
        model=config.model,
        task=task,
        calibration=calibrate(np.array(list(validation.values())), labels, task, config.target_sensitivity),
        summary=summary,
        recipe=store.recipe,
    )
    return Fitted(Checkpoint(about, Ensemble(members).eval()), histories, validation, divisions[0].stops_early)
