"""Fitting a bundle to one site: its probabilities, its thresholds, and what counts as unlike its slides."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from mil_engine.cohort.folds import deal, hold_out, patients_per_class
from mil_engine.cohort.slides import Slide
from mil_engine.core.errors import CohortError, UsageError
from mil_engine.model.bundle import MANIFEST, Bundle, Manifest, write_manifest
from mil_engine.model.checked import Checked
from mil_engine.model.task import Task
from mil_engine.scoring.judge import Measures, review_reasons
from mil_engine.scoring.result import Result
from mil_engine.validation import calibrate
from mil_engine.validation.operating import OperatingPoint
from mil_engine.validation.predictions import Prediction, patient_numbers

MOST_FOLDS = 200  # up to so many patients, each is left out alone


def require_enough(slides: Sequence[Slide], task: Task, point: OperatingPoint) -> None:
    point.require_sound(task)
    needed, counts = calibrate.MIN_SLIDES, dict(zip(task.classes, patients_per_class(slides, task), strict=True))
    if lacking := [f"{needed - count} more {name}" for name, count in counts.items() if count < needed]:
        present = ", ".join(f"{count} {name}" for name, count in counts.items())
        raise CohortError(
            f"--adapt needs scored slides of {needed} patients in each class, and there are {present}; "
            f"label {' and '.join(lacking)}, or leave out --adapt"
        )
    point.require_patients(slides, spare=-(-max(counts.values()) // MOST_FOLDS))


def _measures(result: Result, manifest: Manifest) -> Measures:
    """Those that the result was judged by."""
    quality, logits = result.quality, manifest.calibration.logits(np.array([*result.probabilities.values()]))
    assert quality.distance is not None
    depth = np.array(quality.stain_depth, np.float32) if quality.stain_depth else None
    return Measures(logits, result.patches, quality.distance, np.array(quality.background, np.float32), depth)


@dataclass(frozen=True)
class Adaptation:
    """It needs only the stored `results` of the bundle with `manifest`."""

    manifest: Manifest
    results: Mapping[Slide, Result]
    point: OperatingPoint

    @cached_property
    def _measures(self) -> dict[Slide, Measures]:
        return {slide: _measures(result, self.manifest) for slide, result in self.results.items()}

    def fitted(self, slides: Sequence[Slide]) -> Manifest:
        earlier, measures = self.manifest, [self._measures[slide] for slide in slides]
        logits, labels = np.array([each.logits for each in measures]), np.array([slide.label for slide in slides])
        calibration = calibrate.fit_probabilities(logits, labels, earlier.task)
        if self.point:
            calibration = calibrate.place_thresholds(calibration, logits, labels, self.point, patient_numbers(slides))
        checked = Checked.around(
            None if earlier.checked and not earlier.checked.patches else [each.patches for each in measures],
            [each.background for each in measures],
            [each.stain_depth for each in measures if each.stain_depth is not None],
            earlier.checked.shifts if earlier.checked else [],
        )
        summary = earlier.summary.usual_at([each.distance for each in measures])
        calibration = calibration.model_copy(update={"slides": len(slides)})
        return earlier.model_copy(update={"calibration": calibration, "checked": checked, "summary": summary})

    def _predict(self, slide: Slide, adapted: Manifest) -> Prediction:
        measures = self._measures[slide]
        own = {*self.results[slide].quality.reasons} - {*review_reasons(self.manifest, measures, [])}
        return Prediction.judged(slide, adapted, measures, sorted(own))

    def cross_validated(self) -> list[Prediction]:
        """Each slide as a bundle adapted without its patient would answer it.

        Leaving a patient out moves the fit against that patient's class, so these answers pooled give too low an AUC.
        With two classes every fit ranks the slides alike, and the fit to all of them gives the `ranking`.
        """
        slides, found = list(self.results), dict[Slide, Prediction]()
        for number, patients in enumerate(filter(None, deal(slides, MOST_FOLDS, "adapt")), 1):
            rest, held = hold_out(slides, patients)
            adapted = self.fitted(rest)
            found |= {slide: replace(self._predict(slide, adapted), fold=str(number)) for slide in held}
        if len(self.manifest.task.classes) > 2:
            return [found[slide] for slide in slides]
        logits = np.array([self._measures[slide].logits for slide in slides])
        rankings = self.fitted(slides).calibration.probabilities(logits)
        return [replace(found[slide], ranking=ranking) for slide, ranking in zip(slides, rankings, strict=True)]


def require_free(folder: Path, bundle: Bundle, is_rerun: bool) -> None:
    """Whether a bundle that is there is the rerun's own shows only once that is fitted."""
    if folder.resolve().is_relative_to(bundle.folder.resolve()):
        raise UsageError(f"--adapt {folder} would change the model itself; give the new bundle another name")
    if folder.exists() and not (is_rerun and (folder / MANIFEST).is_file()):
        raise UsageError(f"{folder} is there already; give --adapt another name, or delete it")


def require_same(folder: Path, manifest: Manifest) -> None:
    if folder.exists() and Bundle.open(folder).manifest.model_dump() != manifest.model_dump():
        raise UsageError(f"{folder} holds another model; give --adapt another name, or delete it")


def write_bundle(folder: Path, bundle: Bundle, manifest: Manifest) -> None:
    """A copy of `bundle` with `manifest`, unless that is there. It has its name only when it is whole."""
    if folder.exists():
        return
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)  # that of a run which was killed
    try:
        draft.mkdir(parents=True)
        for name in manifest.files:
            shutil.copyfile(bundle.file(name), draft / name)
        write_manifest(draft, manifest)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
