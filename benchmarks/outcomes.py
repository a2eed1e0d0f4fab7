"""A risk or a score, out of fold, beside a ridge model of each patient's mean features on the same folds.

python benchmarks/outcomes.py --features lgg.npz --labels lgg.csv --time-column os_days --event-column os_event
"""

import argparse
import csv
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold

from mil_engine.cohort.sheet import Sheets
from mil_engine.inputs.features.discover import find_features
from mil_engine.inputs.features.files import read_features
from mil_engine.validation.outcomes import concordance
from mil_train.config import resolve
from mil_train.run import train
from mil_train.training.outcomes import Truth

PENALTIES = np.logspace(1, 4, 7)


def cox(means, times, events):
    """Its penalty is the best by c-index within the training patients."""

    def fitted(rows, penalty):
        return Truth(times[rows], events[rows], np.ones(len(rows)), True).fit(means[rows], penalty, 0 * means[0])

    def held_out(penalty):
        parts = KFold(5, shuffle=True, random_state=0).split(means)
        return sum(c_index(means[held] @ fitted(rest, penalty), times[held], events[held]) for rest, held in parts)

    return fitted(np.arange(len(means)), max(PENALTIES, key=held_out))


def c_index(risks, times, events):
    return concordance(risks, times, events)(np.arange(len(risks)))


def by_fold(rows, features):
    """The model's figure and the control's, in each fold."""
    slide_means = {source.slide_id: read_features(source).features.mean(0) for source in find_features(features)}
    patients = defaultdict(list)
    for row in rows:
        known = row["value"], row.get("time") or row["observed"], row.get("event", 1), row["fold"]
        patients[row["case_id"]].append(np.r_[[*map(float, known)], slide_means[row["slide_id"]]])
    table = np.array([np.mean(each, axis=0) for each in patients.values()])
    (ours, truth, events, folds), means = table[:, :4].T, table[:, 4:]
    for held in (folds == fold for fold in np.unique(folds)):
        scaled = (means - means[~held].mean(0)) / means[~held].std(0)
        if "time" in rows[0]:
            control = scaled[held] @ cox(scaled[~held], truth[~held], events[~held] > 0)
            yield [c_index(each, truth[held], events[held] > 0) for each in (ours[held], control)]
        else:
            control = RidgeCV(PENALTIES).fit(scaled[~held], truth[~held]).predict(scaled[held])
            yield [np.corrcoef(each, truth[held])[0, 1] for each in (ours[held], control)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--features", "--labels"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("--time-column", "--event-column", "--value-column"):
        parser.add_argument(name)
    parser.add_argument("--method", default="croco")
    parser.add_argument("--out", type=Path, help="a folder for the run, which is taken up if it is finished")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out, columns = given.out or Path(scratch), {k: v for k, v in vars(given).items() if k.endswith("column")}
        if not (out / "model.pt").exists():
            train(given.features, Sheets(given.labels, **columns), out, resolve(method=given.method, folds=5))
        with (out / "predictions.csv").open(newline="", encoding="utf-8") as file:
            ours, control = np.array([*by_fold(list(csv.DictReader(file)), given.features)]).T
    error = np.std(ours - control, ddof=1) / np.sqrt(len(ours))
    print(
        f"{given.labels.stem}: {ours.mean():.3f}, control {control.mean():.3f}; standard error of the gap {error:.3f}"
    )
