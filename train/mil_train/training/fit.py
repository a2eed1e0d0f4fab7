"""From training slides to a calibrated ensemble."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType

import numpy as np
import torch

from mil_engine.backends.base import Progress, no_progress
from mil_engine.cohort.slides import Slide
from mil_engine.core.arrays import Floats, Mask
from mil_engine.core.errors import CohortError
from mil_engine.core.machine import cores
from mil_engine.core.storage import digest
from mil_engine.inputs.features.bag import SHIFTS
from mil_engine.inputs.source import Source
from mil_engine.model.checked import Checked, background, log_odds
from mil_engine.model.task import Task
from mil_engine.scoring.judge import Measures
from mil_engine.validation.calibrate import place_thresholds
from mil_engine.validation.operating import OperatingPoint
from mil_engine.validation.predictions import Prediction, patient_numbers
from mil_train.cohort.splits import Division, divide, why_few_held_out
from mil_train.cohort.store import BagStore, Moments
from mil_train.cohort.summary import summarise
from mil_train.config import Config
from mil_train.methods.mixture import SharePrior
from mil_train.network.checkpoint import Checkpoint, Description
from mil_train.network.ensemble import Ensemble
from mil_train.network.model import Network
from mil_train.training.device import CPU, training_device
from mil_train.training.fading import Fading
from mil_train.training.loop import ROUNDS, History, Trainer
from mil_train.training.peaks import SeenPeaks, fit_peaks
from mil_train.training.regression import fit_regressions, lesion_share
from mil_train.training.samples import has_large_steps, pool_bytes, usable_outlines
from mil_train.training.scaling import ScaledBags
from mil_train.training.votes import Judged, judge_slides, new_blend, weigh, weigh_outcome
from mil_train.training.workers import Report, run_jobs, threads, workers_for

LARGE_LESION = 0.15  # above this share, a slide's one label teaches a projection as much as its patches' guessed ones
NO_OUTLINES: Mapping[Source, Mask] = MappingProxyType({})


@dataclass(frozen=True)
class Fitted:
    checkpoint: Checkpoint
    histories: list[History]
    validation: list[Prediction]
    """From the members that did not train on each slide. They chose their round on it, so it flatters a little."""
    stopped_early: bool
    influence: dict[str, float]
    """Each vote's share in the spread of the slides' logits; empty if the votes were not weighed."""


def _holds_out(divisions: Sequence[Division], task: Task) -> bool:
    return len({slide.label for each in divisions for slide in each.validation}) == len(task.classes)


def plan(slides: Sequence[Slide], task: Task, config: Config) -> list[Division]:
    """Each member's division. Refuses what the slides cannot support, and needs no features for that."""
    divisions = divide(slides, task, config)
    if point := OperatingPoint.model_validate(config, from_attributes=True):
        point.require_sound(task)
        if (point.target_sensitivity or point.target_specificity) and not _holds_out(divisions, task):
            option = "--target-sensitivity" if point.target_sensitivity else "--target-specificity"
            raise CohortError(f"{option} needs held-out slides. {why_few_held_out(slides, task, config)}")
        point.require_patients([slide for each in divisions for slide in each.validation])
    return divisions


def _checked(known: Sequence[Moments], backgrounds: Sequence[Floats], by_share: bool, config: Config) -> Checked:
    """Size is a reason for review only where a lesion counts `by_share` alone."""
    shifts = sorted({shift for each in known for shift in each.shifts}) if config.model.damping else []
    depths = [each.stain_depth for each in known if each.stain_depth is not None]
    sizes = [each.count for each in known] if by_share else None
    return Checked.around(sizes, backgrounds, depths, [SHIFTS[shift] for shift in shifts])


@dataclass(frozen=True)
class _Member:
    network: Network
    history: History
    judged: dict[Slide, Judged]


class _Preparation:
    """What the members of one ensemble share."""

    def __init__(
        self, store: BagStore, slides: Sequence[Slide], task: Task, config: Config, device: torch.device
    ) -> None:
        self.slides, self.task, self.divisions = slides, task, plan(slides, task, config)
        first = self.divisions[0]
        self.used = [*first.labelled, *first.unlabelled, *first.validation]
        self.summary, self.distances = summarise(store, self.used)
        self.bags = bags = ScaledBags(store, self.used, self.summary, config, device)
        self.fading = Fading(bags, bags.twinned) if bags.twinned else None
        self.regressions = fit_regressions(bags, self.divisions)
        self.share = SharePrior.around(lesion_share(bags, self.divisions, self.regressions) if task.has_negative else 0)
        if config.model.encoder == "auto":
            # The patch branch does not learn to tell grades apart.
            encoder = "separate" if self.share.usual > LARGE_LESION or task.has_grades else "led"
            config = config.model_copy(update={"model": config.model.model_copy(update={"encoder": encoder})})
        self.config = config
        self.blend = (
            new_blend(bags, first.labelled, task, self.regressions) if config.model.patch_vote == "auto" else None
        )
        self.held_out = _holds_out(self.divisions, task)

    def member(self, index: int, outlines: Mapping[Source, Mask], states: Path | None, progress: Report) -> _Member:
        division = self.divisions[index]
        outlines = usable_outlines(outlines, division)
        lesions = [(source.fingerprint(), np.flatnonzero(mask).tolist()) for source, mask in outlines.items()]
        identity = digest(self.config, division, index, [slide.source.fingerprint() for slide in self.slides], lesions)
        trainer = Trainer(self.bags, division.taught(), self.task, self.share, self.config, f"member {index}", outlines)
        network = trainer.train(states and states / f"{identity[:32]}.pt", progress)
        self.bags.fold_into(network)
        if self.fading:
            self.fading.take_out_of(network)
        # With too few patients to hold out each class, the training slides at least place the threshold between them.
        those = division.validation if self.held_out else division.labelled
        judged = judge_slides(self.bags.store, those, network, self.regressions[index], self.blend)
        return _Member(network.cpu(), trainer.history, judged)


def fit_each(
    store: BagStore,
    cohorts: Sequence[Sequence[Slide]],
    task: Task,
    config: Config,
    states: Path | None = None,
    progress: Progress = no_progress,
    *,
    outlines: Mapping[Source, Mask] = NO_OUTLINES,
    device: torch.device | None = None,
) -> list[Fitted]:
    """`fit` on each of `cohorts`, with all their networks sharing the cores."""
    with threads(1):
        prepared = [_Preparation(store, slides, task, config, device or training_device()) for slides in cohorts]
    members = config.training.members
    jobs = [partial(each.member, index, outlines, states) for each in prepared for index in range(members)]
    bags, used, rounds = prepared[0].bags, max((each.used for each in prepared), key=len), ROUNDS * len(jobs)
    cached = min(pool_bytes(bags, used, config).sum(), config.training.cache_gb * 1e9)
    threaded = has_large_steps(bags, used, config)
    workers = 1 if threaded or bags.device != CPU else workers_for(cached)
    with threads(cores() if threaded else 1):
        trained = run_jobs(jobs, workers, lambda share: progress(round(share * rounds), rounds))
        return [_assembled(each, trained[members * index :][:members]) for index, each in enumerate(prepared)]


def fit(
    store: BagStore,
    slides: Sequence[Slide],
    task: Task,
    config: Config,
    states: Path | None = None,
    progress: Progress = no_progress,
    *,
    outlines: Mapping[Source, Mask] = NO_OUTLINES,
    device: torch.device | None = None,
) -> Fitted:
    """Train on `slides`, which hold no test row. Unfinished work is kept in the folder `states`.

    `outlines` tells which patches of some slides are lesion. A network learns only from those of its labelled slides.
    """
    return fit_each(store, [slides], task, config, states, progress, outlines=outlines, device=device)[0]


def _assembled(prepared: _Preparation, trained: Sequence[_Member]) -> Fitted:
    """The members as one model, with its votes weighed and calibrated on the slides that they judged."""
    store, slides, task, config = prepared.bags.store, prepared.slides, prepared.task, prepared.config
    summary, blend, held_out, first = prepared.summary, prepared.blend, prepared.held_out, prepared.divisions[0]
    members, histories = [each.network for each in trained], [each.history for each in trained]
    judged: dict[Slide, list[Judged]] = {}
    for slide, found in (pair for each in trained for pair in each.judged.items()):
        judged.setdefault(slide, []).append(found)

    labels, known = np.array([slide.label for slide in judged], np.int64), [store.moments[s.source] for s in judged]
    votes = np.array([np.mean([each.votes for each in found], axis=0) for found in judged.values()])
    scores = [np.mean([each.patch_scores for each in found], axis=0) for found in judged.values()]
    peaks, backgrounds = None, list(map(background, scores))
    logits, calibration, influence = (
        weigh_outcome(votes, [*judged], task, blend, held_out) if task.outcome else weigh(votes, labels, task, blend)
    )
    if blend and task.has_negative:
        # A layout of its own lets go of the neighbours, which take far more memory than the coordinates.
        layouts = (each.layout and replace(each.layout) for each in known)
        peaks, logits = fit_peaks(list(map(SeenPeaks.of, map(log_odds, scores), layouts)), labels, logits)
    point = OperatingPoint.model_validate(config, from_attributes=True)
    calibration = place_thresholds(calibration, logits, labels, point, patient_numbers(judged))
    about = Description(
        method=config.method,
        backbone=config.backbone,
        model=config.model,
        task=task,
        calibration=calibration if held_out else calibration.model_copy(update={"slides": 0}),
        summary=summary,
        recipe=store.recipe,
        peer=store.peer,
        trained_on=sorted({mark for slide in slides for mark in store.moments[slide.source].marks}),
        checked=_checked(known, backgrounds, task.has_negative and not peaks, config),
        peaks=peaks,
    )
    validation = [
        Prediction.judged(
            slide, about, Measures(own, each.count, prepared.distances[slide], level, each.stain_depth), each.doubts
        )
        for slide, own, level, each in zip(judged, logits, backgrounds, known, strict=True)
        if held_out
    ]
    checkpoint = Checkpoint(about, Ensemble(members, blend).cpu().eval())
    return Fitted(checkpoint, histories, validation, first.stops_early, influence)
