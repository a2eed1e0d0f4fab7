"""Run a study of benchmarks/studies/ on any cohort, and write its table. A rerun goes on where it stopped.

A sheet with test rows is scored on those, once for each seed; any other on held-out folds of patients.
"""

import argparse
import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from scipy.stats import ttest_rel

from control import regression_control
from mil_engine.cohort.folds import deal, hold_out
from mil_engine.cohort.matching import match_files
from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.cohort.slides import find_task, join
from mil_engine.core.errors import MilError
from mil_engine.core.storage import digest, write_text
from mil_engine.inputs.discover import find_slides
from mil_engine.inputs.features.discover import find_features
from mil_engine.validation.figures import slide_figures
from mil_engine.validation.metrics import patch_figures
from mil_engine.validation.predictions import as_arrays
from mil_train.cohort.store import BagStore
from mil_train.evaluation.annotations import Annotations
from mil_train.evaluation.predict import predict
from mil_train.extraction.extract import extract
from mil_train.training.fit import fit
from study import Study

TUNING_PARTS = 3
SIGNIFICANCE = 0.05


class Runner:
    def __init__(self, study, features, rows, annotations, out):
        self.study, self.annotations, self.out = study, annotations, out
        self.task = find_task(rows, None)
        self.slides = join(rows, find_features(features), self.task)
        self.store = BagStore(self.slides, cache_gb=4)
        self.outlines = annotations and {name: digest(path.read_bytes()) for name, path in annotations.files().items()}

    def splits(self, seed):
        """(training, testing) for each run of this seed."""
        if testing := [slide for slide in self.slides if slide.split == "test" and slide.label is not None]:
            return [([slide for slide in self.slides if slide.split != "test"], testing)]
        folds, count = self.study.folds, self.study.folds_per_seed
        turns = (divmod(turn, folds) for turn in range(seed * count, (seed + 1) * count))
        return [hold_out(self.slides, deal(self.slides, folds, "folds", dealing)[fold]) for dealing, fold in turns]

    def _measure(self, config, training, testing, states):
        start = time.perf_counter()
        checkpoint = fit(self.store, training, self.task, config, states).checkpoint
        seconds = time.perf_counter() - start
        predictions = predict(checkpoint, self.store, testing, self.annotations)
        figures = slide_figures(*as_arrays(predictions), self.task) | patch_figures(predictions, self.task)
        alone = figures["auc"]
        if config.model.patch_vote:
            checkpoint.ensemble.blend = None
            for member in checkpoint.ensemble.members:
                member.config = member.config.model_copy(update={"patch_vote": 0})
            alone = slide_figures(*as_arrays(predict(checkpoint, self.store, testing)), self.task)["auc"]
        return figures | {"bag_branch_auc": alone, "seconds": seconds, "config": config.model_dump()}

    def run(self, config, training, testing):
        sides = [
            [(slide.slide_id, slide.patient, slide.label, slide.split, slide.source.fingerprint()) for slide in side]
            for side in (training, testing)
        ]
        states = self.out / "runs" / digest(config, sides, self.outlines)[:16]
        if not (path := states.with_suffix(".json")).exists():
            write_text(path, json.dumps(self._measure(config, training, testing, states)))
            shutil.rmtree(states, ignore_errors=True)
        return json.loads(path.read_text())

    def figures(self, row, fraction, seed, training, testing):
        config = self.study.config(row, fraction, seed, self.tuned(row, fraction, training))
        if row.control:
            predictions = regression_control(self.store, training, testing, self.task, config)
            return slide_figures(*as_arrays(predictions), self.task)
        return self.run(config, training, testing)

    def tuned(self, row, fraction, training):
        """The row's best candidate, or the earlier of equals, on a third of the training patients."""
        if not row.tune:
            return {}
        inner = hold_out(training, deal(training, TUNING_PARTS, "tuning")[0])
        return max(row.tune, key=lambda each: self.run(self.study.config(row, fraction, 0, each), *inner)["auc"])

    def scores(self, row, fraction):
        """[seeds, columns], with NaN for a figure that the cohort cannot give."""
        by_seed = []
        for seed in range(self.study.seeds):
            runs = [self.figures(row, fraction, seed, *split) for split in self.splits(seed)]
            by_seed.append(np.array([[run.get(name) for name in self.study.columns] for run in runs], float).mean(0))
        return np.array(by_seed)


def cell(values, reference):
    """Mean ± sd, and an arrow where a paired t-test over the seeds tells it from the reference."""
    if np.isnan(values).any():
        return ""
    gaps, arrow = values - reference, ""
    if gaps.any() and (np.ptp(gaps) < 1e-9 or ttest_rel(values, reference).pvalue < SIGNIFICANCE):
        arrow = " ↑" if gaps.mean() > 0 else " ↓"
    return f"{values.mean():.3f} ± {values.std(ddof=1):.3f}{arrow}"


def table(runner, names):
    study = runner.study
    yield f"| Labels | Method | {' | '.join(study.columns)} | Arrows against |\n{'|---' * (3 + len(study.columns))}|"
    for name in names:
        row = study.rows[name]
        for fraction in row.fractions or study.fractions:
            scores, reference = (runner.scores(study.rows[each], fraction) for each in (name, row.against or name))
            yield f"| {fraction:.0%} | {name} | {' | '.join(map(cell, scores.T, reference.T))} | {row.against or ''} |"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--features", type=Path, required=True)
    parser.add_argument("--slides", type=Path, help="extract these first, by the study's recipe, into --features")
    parser.add_argument("--labels", type=Path, required=True)
    parser.add_argument("--annotations", type=Path)
    parser.add_argument("--fractions", type=float, nargs="+", help="labelled fractions, in place of the study's")
    parser.add_argument("--rows", nargs="+", help="only these; runs with other rows may share --out at the same time")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args(arguments)

    study, rows = Study.load(given.study), read_sheets(Sheets(given.labels))
    study.fractions = given.fractions or study.fractions
    if unknown := set(given.rows or ()) - study.rows.keys():
        parser.error(f"the study has no row {', '.join(sorted(unknown))}")
    if given.slides:
        listed = [source for _, source in match_files(rows, find_slides([given.slides]))]
        for done in extract(listed, given.features, study.encoder):
            print(f"{done.slide_id}: {done.message}", file=sys.stderr)
    runner = Runner(study, given.features, rows, given.annotations and Annotations(given.annotations), given.out)
    lines = []
    for line in table(runner, given.rows or study.rows):
        print(line, flush=True)
        lines.append(line)
    if not given.rows:
        write_text(given.out / f"{given.study.stem}.md", "\n".join(lines) + "\n")


if __name__ == "__main__":
    try:
        main()
    except MilError as error:
        sys.exit(str(error))
