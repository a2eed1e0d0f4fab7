"""Figures, intervals and operating points; folds by site and by sheet; comparing runs."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as reference

from helpers import cli, read_csv, write_bags
from interval_coverage import coverage
from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.cohort.slides import Slide, join
from mil_engine.inputs.features.discover import find_features
from mil_engine.inputs.source import Source
from mil_engine.model.task import Calibration, Task
from mil_engine.validation.figures import estimates
from mil_engine.validation.metrics import Reporting, all_metrics
from mil_engine.validation.operating import OperatingPoint
from mil_engine.validation.predictions import Prediction
from mil_engine.validation.report import evaluation_of, summary
from mil_train.config import resolve
from mil_train.evaluation.folds import make_folds

BINARY = Task(classes=["normal", "tumor"], has_negative=True)
PLAIN = Calibration(bias=[0, 0], threshold=0.5, slides=40)


def judged(labels, chances, patients=None, calibration=PLAIN, prevalence=None):
    predictions = [
        Prediction.of(
            Slide(Source(str(n), Path()), str(patient), label, "test"),
            np.array([1 - p, p]),
            calibration,
            bool(calibration.doubts(np.array([1 - p, p]))),
        )
        for n, (label, p, patient) in enumerate(zip(labels, chances, patients or range(len(labels)), strict=True))
    ]
    return all_metrics(predictions, BINARY, calibration, "test", Reporting(prevalence))


def with_column(folder, name, value):
    header, *rows = (folder / "labels.csv").read_text().splitlines()
    (folder / "labels.csv").write_text(
        "\n".join([f"{header},{name}", *(f"{r},{value(n)}" for n, r in enumerate(rows))])
    )


def figures(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_a_perfect_score_on_few_slides_has_wide_intervals_that_more_slides_of_a_patient_do_not_narrow():
    labels, chances = [0, 1] * 4, [0.1, 0.9] * 4
    found = judged(labels, chances)["intervals"]
    assert found["sensitivity"] == pytest.approx(list(binomtest(4, 4).proportion_ci()))
    assert all(low < 0.65 and high == 1 for low, high in found.values())
    repeated = judged(labels * 5, chances * 5, [*range(8)] * 5)["intervals"]
    assert all(repeated[name] == pytest.approx(limits) for name, limits in found.items())


def test_intervals_cover_the_truth():
    assert min(coverage("small lesions, several slides", 10, 60).values()) >= 0.93


def test_pr_auc_and_kappa_follow_scikit_learn_in_the_stated_order():
    rng = np.random.default_rng(0)
    truth, probabilities = rng.integers(3, size=90), rng.dirichlet(np.ones(3), 90)
    predicted, rank = np.where(rng.random(90) < 0.6, truth, probabilities.argmax(1)), np.array([0, 2, 1])
    found = estimates(truth, predicted, probabilities, np.arange(90), [0, 2, 1])
    assert found["pr_auc"].value == pytest.approx(reference.average_precision_score(np.eye(3)[truth], probabilities))
    expected = reference.cohen_kappa_score(rank[truth], rank[predicted], weights="quadratic")
    assert found["kappa"].low < found["kappa"].value == pytest.approx(expected)


def test_an_operating_points_figures_are_those_worked_by_hand():
    calibration = PLAIN.model_copy(update={"threshold": 0.2, "rule_in": 0.8})
    found = judged([1] * 4 + [0] * 5, [0.05, 0.5, 0.9, 0.95, 0.01, 0.02, 0.05, 0.6, 0.9], None, calibration, 0.1)
    own = found["operating_points"][0]
    assert (own["rule_out"], own["rule_in"], own["sensitivity"], own["specificity"]) == (0.2, 0.8, 0.75, 0.8)
    assert own["ppv"] == pytest.approx(0.05 / (0.05 + 0.18)) and own["npv"] == pytest.approx(0.54 / (0.54 + 0.025))
    assert own["left_to_a_person"] == pytest.approx(0.1 * 0.25 + 0.9 * 0.2)
    assert (found["errors"], found["errors_flagged"], found["flagged"]) == (3, 1, 2)


@pytest.mark.parametrize("separation", [1, 6])
def test_both_targets_hold_on_new_slides(separation):
    rng, reached = np.random.default_rng(0), []
    point = OperatingPoint(target_sensitivity=0.9, target_specificity=0.95)

    def cohort(count):
        labels = np.repeat([0, 1], count)
        return PLAIN.probabilities(np.c_[0 * labels, rng.normal(separation * (labels - 0.5))]), labels

    for _ in range(200):
        placed, (new, labels) = point.placed(PLAIN, *cohort(19)), cohort(300)
        rule_in = placed.rule_in or placed.threshold
        reached.append([np.mean(new[labels == 1, 1] >= placed.threshold), np.mean(new[labels == 0, 1] < rule_in)])
    if separation == 1:
        assert np.mean(reached, axis=0) == pytest.approx([0.9, 0.95], abs=0.015)
    else:  # the two cross, and one threshold between the classes serves both
        assert np.mean(reached, axis=0).min() > 0.99 and placed.rule_in is None


def test_a_patient_is_positive_by_one_clear_slide_and_not_by_one_weak_one():
    chances = [0.999, *[0.02] * 5, 0.7, *[0.02] * 5, 0.02]
    found = judged([1] + [0] * 12, chances, [0] * 6 + [1] * 6 + [2])
    patients = found["by_patient"]
    assert (patients["patients"], patients["sensitivity"], patients["flagged"]) == (3, 1, 1)
    assert (patients["without_label"], patients["specificity"]) == (1, 0.5)  # the weak one is not cleared either
    assert found["specificity"] == pytest.approx(11 / 12)


def test_folds_hold_out_whole_sites_with_their_unlabelled_slides(tmp_path):
    write_bags(tmp_path, 36)
    with_column(tmp_path, "Hospital", lambda n: ("St Anne", "B", "C", "st. anne")[n // 2 % 4])
    sheet = tmp_path / "labels.csv"
    sheet.write_text(sheet.read_text().replace("s2,p2,normal", "s2,p2,").replace("s4,p4", "s4,p0"))
    slides = join(read_sheets(Sheets(sheet, site_column="hospital")), find_features(tmp_path / "features"), BINARY)
    by, folds = make_folds(slides, BINARY, resolve(folds=3))
    assert by == "site" and sorted(len({slide.site for slide in fold.rest}) for fold in folds) == [2, 2, 2]
    assert sorted(s.slide_id for fold in folds for s in fold.held) == sorted(f"s{n}" for n in range(36) if n != 2)
    assert all({s.patient for s in fold.rest}.isdisjoint(s.patient for s in fold.held) for fold in folds)


@pytest.mark.parametrize("is_confounded", [True, False])
def test_the_report_says_when_site_alone_predicts_the_label(tmp_path, is_confounded):
    given = *write_bags(tmp_path, 40), "--out", tmp_path / "run"
    with_column(tmp_path, "site", lambda n: "ABCD"[(n if is_confounded else n // 2) % 4])
    assert "give --folds 4" in cli("mil-train", "baseline", *given, "--folds", 5, status=1).stderr
    cli("mil-train", "baseline", *given, "--folds", 2)
    found, rows = figures(tmp_path / "run"), read_csv(tmp_path / "run" / "predictions.csv")
    assert len({(row["site"], row["fold"]) for row in rows}) == 4
    assert {name: each["slides"] for name, each in found["by_site"].items()} == dict.fromkeys("ABCD", 10)
    assert ("Site alone predicts the label" in (tmp_path / "run" / "report.html").read_text()) == is_confounded


def test_a_sheets_own_folds_are_used_and_may_not_part_a_patient(tmp_path):
    given = *write_bags(tmp_path, 24, classes=("low", "mid", "high")), "--out", tmp_path / "run"
    with_column(tmp_path, "Fold", lambda n: f"{n // 3 % 2}.0")
    assert "2 folds of its own" in cli("mil-train", "baseline", *given, "--folds", 3, status=1).stderr
    assert "each class once" in cli("mil-train", "baseline", *given, "--class-order", "low,high", status=2).stderr
    cli("mil-train", "baseline", *given, "--class-order", "low, Mid, high")
    rows, rank = read_csv(tmp_path / "run" / "predictions.csv"), ["low", "mid", "high"].index
    assert {row["slide_id"]: row["fold"] for row in rows} == {f"s{n}": str(n // 3 % 2) for n in range(24)}
    pairs = ([rank(row[column]) for row in rows] for column in ("label", "predicted"))
    assert figures(tmp_path / "run")["kappa"] == pytest.approx(reference.cohen_kappa_score(*pairs, weights="quadratic"))
    (tmp_path / "labels.csv").write_text((tmp_path / "labels.csv").read_text().replace("s3,p3", "s3,p0"))
    assert "are of one patient" in cli("mil-train", "baseline", *given[:-1], tmp_path / "other", status=1).stderr


def test_unlabelled_slides_get_predictions_and_test_slides_do_not(tmp_path):
    given = write_bags(tmp_path, 30, test=4)
    cli("mil-train", "baseline", *given, "--labelled-fraction", 0.5, "--out", tmp_path / "run")
    rows = read_csv(tmp_path / "run" / "unlabelled.csv")
    assert len({row["slide_id"] for row in rows}) == 15
    assert all(int(row["slide_id"][1:]) < 30 and "label" not in row for row in rows)
    assert [row["slide_id"] for row in rows] == sorted(row["slide_id"] for row in rows)


def test_compare_tells_a_better_run_from_a_like_one(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    noise = rng.normal(size=200)
    for name, scores in (
        ("a", noise + labels),
        ("b", noise + 1.5 * labels),
        ("c", noise + labels + 0.05 * noise[::-1]),
    ):
        (tmp_path / name).mkdir()
        chances, classes = 1 / (1 + np.exp(0.5 - scores)), ["normal", "'=x"]
        rows = [f"s{n},p{n},{classes[labels[n]]},{classes[int(p > 0.5)]},{1 - p},{p}" for n, p in enumerate(chances)]
        header = "slide_id,case_id,label,predicted,probability_normal,probability_=x"
        (tmp_path / name / "predictions.csv").write_text("\n".join([header, *rows[name == "c" :]]))

    def auc_line(*runs):
        lines = cli("mil-train", "compare", *(tmp_path / run for run in runs)).stdout.splitlines()
        return next(line for line in lines if line.startswith("AUC"))

    gain = reference.roc_auc_score(labels, noise + 1.5 * labels) - reference.roc_auc_score(labels, noise + labels)
    assert f"{gain:+.3f}" in auc_line("a", "b") and auc_line("a", "b").endswith("B is better")
    assert auc_line("b", "a").endswith("A is better") and auc_line("a", "c").endswith("no difference shown")
    assert "no predictions.csv" in cli("mil-train", "compare", tmp_path / "a", tmp_path, status=2).stderr


def test_with_several_positive_classes_the_summary_and_card_give_what_is_found_and_cleared():
    task, calibration = (
        Task(classes=["normal", "a", "b"], has_negative=True),
        Calibration(bias=[0, 0, 0], threshold=0.5),
    )
    predictions = [
        Prediction.of(Slide(Source(str(n), Path()), str(n), truth, "test"), np.eye(3)[called], calibration, False)
        for n, (truth, called) in enumerate([(0, 0), (0, 1), (0, 1), (0, 2), (1, 2), (1, 1), (2, 1), (2, 2), (2, 0)])
    ]
    found = all_metrics(predictions, task, calibration, "test", Reporting())
    assert [line.partition(" (")[0] for line in summary(found)[1:3]] == ["It found 80%", "It cleared 25%"]
    (card,) = evaluation_of(found)
    assert (card.figures["Positives found"][0], card.figures["Negatives cleared"][0]) == (0.8, 0.25)
