"""What a lab with few labels gains from labelling more slides at random, and from
outlining a few. The sheet's labels stand in for the pathologist. A rerun goes on where it stopped.

A sheet with test rows is judged on those; any other on another fifth of its patients for each seed.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import sem, t

from mil_engine.cohort.folds import deal, hold_out
from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.cohort.slides import find_task, join
from mil_engine.core.storage import write_text
from mil_engine.inputs.features.discover import find_features
from mil_engine.validation.figures import estimates_of, values
from mil_engine.validation.metrics import patch_figures
from mil_train.cohort.splits import hide_labels
from mil_train.cohort.store import BagStore
from mil_train.config import resolve
from mil_train.evaluation.annotations import Annotations
from mil_train.evaluation.predict import predict, read_outlines
from mil_train.training.fit import fit

MORE_SLIDES, OUTLINED_SLIDES = 20, 5
COLUMNS = "auc", "balanced_accuracy", "patch_auc"


def trial(store, slides, task, annotations, fraction, seed):
    """Each arm's figures."""
    training, testing = ([slide for slide in slides if (slide.split == "test") == side] for side in (False, True))
    if not testing:
        training, testing = hold_out(slides, deal(slides, 5, "few labels")[seed % 5])
    config, rng = resolve(method="croco", seed=seed), np.random.default_rng(seed)
    start, truth = hide_labels(training, task, fraction, seed), {slide.source: slide.label for slide in training}

    def arm(more=(), outlines=None):
        shown = [replace(slide, label=truth[slide.source]) if slide in more else slide for slide in start]
        checkpoint = fit(store, shown, task, config, outlines=outlines or {}).checkpoint
        predictions = predict(checkpoint, store, testing, annotations)
        return values(estimates_of(predictions)) | patch_figures(predictions, task)

    unlabelled = [slide for slide in start if slide.label is None]
    found = {"start": arm(), "random": arm([unlabelled[at] for at in rng.permutation(len(unlabelled))[:MORE_SLIDES]])}
    if annotations:
        drawn = list(read_outlines(annotations, store, start, task).items())
        found["outlines"] = arm(outlines=dict(drawn[at] for at in rng.permutation(len(drawn))[:OUTLINED_SLIDES]))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--features", "--labels", "--out"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--annotations", type=lambda path: Annotations(Path(path)))
    parser.add_argument("--fraction", type=float, default=0.1)
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    rows = read_sheets(Sheets(given.labels))
    task = find_task(rows, None)
    slides = join(rows, find_features(given.features), task)
    store, trials = BagStore(slides, cache_gb=4), []
    for seed in range(given.seeds):
        if not (path := given.out / f"{given.fraction}-{seed}.json").exists():
            write_text(path, json.dumps(trial(store, slides, task, given.annotations, given.fraction, seed)))
        trials.append(json.loads(path.read_text()))
    for column in (column for column in COLUMNS if column in trials[0]["start"]):
        arms = {name: np.array([each[name][column] for each in trials]) for name in trials[0]}
        print(column, ", ".join(f"{name} {found.mean():.3f} ± {found.std(ddof=1):.3f}" for name, found in arms.items()))
        for name, other in (("random", "start"), ("outlines", "start")):
            if name in arms:
                gains = arms[name] - arms[other]
                low, high = t.interval(0.95, len(gains) - 1, gains.mean(), sem(gains))
                print(f"  {name} over {other}: {gains.mean():+.3f} ({low:+.3f} to {high:+.3f})")


if __name__ == "__main__":
    main()
