"""Adapt a bundle on a few of a site's labelled slides, and hold the intervals that it reports against all the others.

The first draw is the sheet's first slides; the others are random. Two classes, and one slide a patient.
"""

import argparse
from pathlib import Path

import numpy as np

from mil_engine import Scorer
from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.cohort.slides import join
from mil_engine.inputs.features.discover import find_inputs
from mil_engine.outputs.folder import Output
from mil_engine.validation.adapt import Adaptation
from mil_engine.validation.figures import estimates_of
from mil_engine.validation.operating import OperatingPoint
from mil_engine.validation.predictions import Prediction

POINTS = {"no target": OperatingPoint(), "sensitivity 0.9": OperatingPoint(target_sensitivity=0.9)}


def judged(manifest, calibration, results):
    earlier = {slide: np.array([*result.probabilities.values()]) for slide, result in results.items()}
    later = {slide: calibration.probabilities(manifest.calibration.logits(each)) for slide, each in earlier.items()}
    return estimates_of([Prediction.of(slide, each, calibration, False) for slide, each in later.items()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("slides", "--model", "--labels", "--out"):
        parser.add_argument(name, type=Path, **({"required": True} if name != "slides" else {}))
    parser.add_argument("--few", type=int, default=40)
    parser.add_argument("--draws", type=int, default=200)
    given = parser.parse_args()
    with Scorer(given.model) as scorer:
        manifest = scorer.bundle.manifest
        slides = join(read_sheets(Sheets(given.labels)), find_inputs([given.slides]), manifest.task)
        results = dict(zip(slides, scorer.score_sources([s.source for s in slides], Output(given.out)), strict=True))
    before = judged(manifest, manifest.calibration, results)
    print(
        "not adapted:", ", ".join(f"{name} {before[name].value:.2f}" for name in ("auc", "sensitivity", "specificity"))
    )
    flagged = [
        result.quality.needs_review
        for slide, result in results.items()
        if result.label != manifest.task.classes[slide.label]
    ]
    print(f"  {sum(flagged)} of its {len(flagged)} errors are flagged")
    by_class = [[slide for slide in slides if slide.label == label] for label in (0, 1)]
    for title, point in POINTS.items():
        rng, draws = np.random.default_rng(0), []
        for draw in range(given.draws):
            orders = (rng.permutation(len(those)) if draw else range(len(those)) for those in by_class)
            few = {
                those[at]: results[those[at]]
                for those, order in zip(by_class, orders, strict=True)
                for at in order[: given.few // 2]
            }
            adaptation, rest = Adaptation(manifest, few, point), {s: r for s, r in results.items() if s not in few}
            later = judged(manifest, adaptation.fitted(list(few)).calibration, rest)
            draws.append((estimates_of(adaptation.cross_validated()), later))
        for name in ("sensitivity", "specificity"):
            pairs = [(reported[name], later[name].value) for reported, later in draws]
            (first, found), inside = pairs[0], np.mean([said.low <= value <= said.high for said, value in pairs])
            print(
                f"{title}, {name}: first {first.value:.2f} ({first.low:.2f} to {first.high:.2f}), then {found:.2f}; "
                f"over all draws {np.mean([said.value for said, _ in pairs]):.2f}, then "
                f"{np.mean([value for _, value in pairs]):.2f}, inside in {inside:.1%}, "
                f"below in {np.mean([value < said.low for said, value in pairs]):.1%}"
            )


if __name__ == "__main__":
    main()
