"""Proving a bundle on local labelled slides: the API behind `mil-validate`."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np

from mil_engine.backends.base import Progress, no_progress
from mil_engine.cohort.copies import marks_of, unseen
from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.cohort.slides import Slide, count_cohort, join, rows_to_judge
from mil_engine.core.errors import CohortError, InputError, UsageError
from mil_engine.core.storage import digest
from mil_engine.inputs.features.discover import find_inputs
from mil_engine.model.bundle import FORMAT_VERSION, Manifest
from mil_engine.model.card import Card
from mil_engine.outputs.folder import Output
from mil_engine.scorer import Scorer
from mil_engine.scoring.reading import VERSION
from mil_engine.scoring.result import Result
from mil_engine.validation.adapt import Adaptation, require_enough, require_free, require_same, write_bundle
from mil_engine.validation.finished import EVALUATION_FILES, earlier_metrics, require_room
from mil_engine.validation.metrics import Metrics, Reporting, all_metrics, headline
from mil_engine.validation.operating import OperatingPoint
from mil_engine.validation.predictions import Prediction
from mil_engine.validation.provenance import scored_with
from mil_engine.validation.report import Report, evaluation_of
from mil_engine.validation.sites import site_alone

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adapt:
    bundle: Path
    """To be written."""
    point: OperatingPoint | None = None
    """Default: the model's own targets."""


def _results(
    scorer: Scorer, slides: Sequence[Slide], output: Output, stored: Sequence[Output], progress: Progress
) -> Iterator[tuple[Slide, Result]]:
    """A result of format 1 lacks what adapting needs, so it is scored again. Only `output` is written to."""
    rest = []
    for slide in slides:
        found = (scorer.current(slide.source, each)[0] for each in stored if each.folder.is_dir())
        if result := next((each for each in found if each and each.quality.background), None):
            yield slide, result
        else:
            rest.append(slide)
    log.info("%d of %d slides have a stored result; scoring %d", len(slides) - len(rest), len(slides), len(rest))
    if rest:
        scored = scorer.score_sources([slide.source for slide in rest], replace(output, redo=True), progress)
        for number, (slide, result) in enumerate(zip(rest, scored, strict=True), 1):
            log.info("[%d/%d] %s", number, len(rest), result.summary())
            yield slide, result


def _as_scored(slide: Slide, result: Result, manifest: Manifest) -> Prediction:
    probabilities = np.array([*result.probabilities.values()])
    return Prediction.of(slide, probabilities, manifest.calibration, result.quality.needs_review)


def validate(
    scorer: Scorer,
    inputs: Sequence[Path],
    sheets: Sheets,
    out: Path,
    adapt: Adapt | None = None,
    reporting: Reporting | None = None,
    stored: Path | None = None,
    progress: Progress = no_progress,
) -> Metrics:
    """Judge the sheet's test rows, or all its labelled ones. Results in `stored` and `out/results` are reused."""
    if len(scorer.models) > 1:
        raise UsageError("validate one model at a time")
    bundle, manifest = scorer.bundle, scorer.bundle.manifest
    if adapt and manifest.task.outcome:
        raise UsageError("--adapt fits classes; for a risk or a score, train again with the local slides")
    task, card, reporting = manifest.task, manifest.card or Card(), (reporting or Reporting()).given(manifest.card)
    order = reporting.order(task)
    rows, evaluated_on = rows_to_judge(read_sheets(sheets), sheets.names)
    listed = join(rows, find_inputs(inputs), task)
    marks = {slide.source: marks_of(slide.source) for slide in listed}
    slides = unseen(listed, marks, set(manifest.trained_on))
    point = (adapt and adapt.point) or OperatingPoint.of(manifest.calibration)
    # A lab can add slides, mend one that failed or correct a label, and run it again into the same folder.
    identity = digest(bundle.hash, point if adapt else None)
    require_room(out, EVALUATION_FILES, "input_hash", identity, frozenset().union(*marks.values()))
    if adapt:
        require_enough(slides, task, point)
        require_free(adapt.bundle, bundle, earlier_metrics(out).get("input_hash") == identity)

    output = Output(out / "results")
    found = dict(_results(scorer, slides, output, [output, *([Output(stored)] if stored else [])], progress))
    results = {slide: found[slide] for slide in slides if found[slide].label}
    if not results:
        raise InputError(f"no slide could be scored; the first: {found[slides[0]].message}")
    predictions = [_as_scored(slide, result, manifest) for slide, result in results.items()]
    unscored = [slide for slide in slides if slide not in results]
    more: Metrics = {
        "input_hash": identity,
        "slide_hashes": sorted({mark for slide in results for mark in marks[slide.source]}),
        "model_hash": bundle.hash,
        "labels_are_of_patients": sheets.is_by_patient,
        "validated_at": datetime.now().astimezone().isoformat(timespec="seconds"),
        "version": VERSION,
        "scored_with": scored_with(results.values()),
        "site_alone": site_alone(slides, task),
        "training_slides_left_out": sum(slide.label is not None for slide in listed) - len(slides),
        "knows_training_slides": bool(manifest.trained_on and (card.trained_on or not card.adapted_on)),
        "not_scored": {slide.slide_id: result.message for slide, result in found.items() if not result.label},
    }
    if not adapt:
        metrics = all_metrics(predictions, task, manifest.calibration, evaluated_on, reporting, unscored) | more
        Report(f"Validation of {bundle.name}", manifest, card, predictions, metrics, reporting).write(out)
        return metrics

    require_enough(list(results), task, point)
    adaptation, more["before_adapting"] = Adaptation(manifest, results, point), headline(predictions, order)
    if more["before_adapting"]["intervals"]["auc"][1] < 0.5:
        raise CohortError("the model is worse than chance on these slides; check that the labels are not swapped")
    adapted, predictions = adaptation.fitted(list(results)), adaptation.cross_validated()
    metrics = all_metrics(predictions, task, adapted.calibration, "cross-validated", reporting, unscored) | more
    card = card.model_copy(
        update={"adapted_on": count_cohort(list(results), task), "evaluations_adapted": evaluation_of(metrics)}
    )
    seen = sorted({*manifest.trained_on, *more["slide_hashes"]})
    adapted = adapted.model_copy(update={"format_version": FORMAT_VERSION, "card": card, "trained_on": seen})
    require_same(adapt.bundle, adapted)
    Report(f"{bundle.name}, adapted as {adapt.bundle.name}", adapted, card, predictions, metrics, reporting).write(out)
    write_bundle(adapt.bundle, bundle, adapted)  # last, since a rerun knows its own bundle by the report
    return metrics
