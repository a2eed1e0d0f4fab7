"""The rows of docs/accuracy.md, on any features and label sheet. A rerun goes on where it stopped.

A sheet with test rows is scored on those, once for each of five seeds; any other by five folds of patients.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

from mil_engine.features.discover import find_features
from mil_engine.storage import digest, write_text
from mil_train.cohort.sheet import Sheets, read_sheets
from mil_train.cohort.slides import find_task, join
from mil_train.cohort.splits import deal, hold_out
from mil_train.cohort.store import BagStore
from mil_train.config import resolve
from mil_train.evaluation.annotations import Annotations
from mil_train.evaluation.metrics import as_arrays, patch_figures, slide_figures
from mil_train.evaluation.predict import predict
from mil_train.fit import fit

REPEATS = 5
# Name to (whether few labels are kept, settings).
ROWS = {
    "abmil": (False, {"method": "baseline"}),
    "c2aug": (False, {"method": "c2aug"}),
    "croco": (False, {"method": "croco"}),
    "few-abmil": (True, {"method": "baseline"}),
    "few-croco-tau0": (True, {"method": "croco", "croco": {"tau": 0}}),
    "few-croco": (True, {"method": "croco"}),
    "c2aug-paper": (False, {"method": "c2aug", "preset": "paper"}),
    "few-croco-paper": (True, {"method": "croco", "preset": "paper"}),
}


def measure(store, slides, task, config, repeat, annotations):
    training = [slide for slide in slides if slide.split != "test"]
    testing = [slide for slide in slides if slide.split == "test" and slide.label is not None]
    if not testing:
        training, testing = hold_out(slides, deal(slides, REPEATS, "folds", 0)[repeat])
    start = time.perf_counter()
    checkpoint = fit(store, training, task, config).checkpoint
    seconds = time.perf_counter() - start
    predictions = predict(checkpoint, store, testing, annotations)
    summary = checkpoint.about.summary
    figures = slide_figures(*as_arrays(predictions), task) | patch_figures(predictions, task)
    figures["far"] = float(
        np.mean([summary.distance(store.moments[slide.source].mean) > summary.limit for slide in testing])
    )
    figures["close"] = float(
        np.mean([checkpoint.about.calibration.is_close(each.probabilities) for each in predictions])
    )
    for member in checkpoint.ensemble.members:
        member.config = member.config.model_copy(update={"patch_vote": 0})
    figures["bag_branch_auc"] = slide_figures(*as_arrays(predict(checkpoint, store, testing)), task)["auc"]
    return figures | {"seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=Path, required=True)
    parser.add_argument("--labels", type=Path, required=True)
    parser.add_argument("--annotations", type=Path)
    parser.add_argument("--few", type=float, default=0.2, help="the labelled fraction of the `few` rows")
    parser.add_argument("--backbone", default="abmil")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--out", type=Path, required=True, help="a folder for each run's figures")
    given = parser.parse_args()

    rows = read_sheets(Sheets(given.labels))
    task = find_task(rows, None)
    slides = join(rows, find_features(given.features), task)
    store, annotations = BagStore(slides, cache_gb=4), given.annotations and Annotations(given.annotations)
    data = digest(
        [(slide.slide_id, slide.label, slide.split, slide.source.fingerprint()) for slide in slides], bool(annotations)
    )
    columns = ("auc", "bag_branch_auc", "patch_auc", "accuracy")
    print(f"| Row | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for name in given.rows:
        few, settings = ROWS[name]
        runs = []
        for repeat in range(REPEATS):
            config = resolve(
                seed=repeat, backbone=given.backbone, labelled_fraction=given.few if few else 1, **settings
            )
            path = given.out / f"{name}-{repeat}-{digest(config, data)[:8]}.json"
            if not path.exists():
                write_text(path, json.dumps(measure(store, slides, task, config, repeat, annotations)))
            runs.append(json.loads(path.read_text()))
        values = ([run[column] for run in runs if run.get(column) is not None] for column in columns)
        cells = (f"{np.mean(each):.3f} ± {np.std(each, ddof=1):.3f}" if each else "" for each in values)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
