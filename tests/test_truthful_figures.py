"""Figures that could mislead: after adapting, by patient, by site, on a card, on few patients and between runs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from helpers import case_of, cli, read_csv, write_bags
from mil_engine.cohort.slides import Slide
from mil_engine.inputs.source import Source
from mil_engine.model.card import thresholds
from mil_engine.model.task import Calibration, Task
from mil_engine.scoring.result import Result
from mil_engine.validation.metrics import Reporting, all_metrics
from mil_engine.validation.operating import OperatingPoint
from mil_engine.validation.predictions import Prediction, predictions_csv
from mil_engine.validation.report import cautions, evaluation_of, summary

BINARY = Task(classes=["normal", "tumor"], has_negative=True)
GRADES = Task(classes=["normal", "high", "low"], has_negative=True)
PLAIN = Calibration(bias=[0, 0], threshold=0.5, slides=40)
GRADED = Calibration(bias=[0, 0, 0], threshold=0.5, slides=40)


def answer(patient, truth, chance, site="", calibration=PLAIN):
    slide = Slide(Source(str(patient), Path()), str(patient), truth, "test", str(patient), site)
    return Prediction.of(slide, np.array([1 - chance, chance]), calibration, False)


def graded(patient, truth, called, site=""):
    return Prediction.of(answer(patient, truth, 0, site).slide, 0.001 + 0.997 * np.eye(3)[called], GRADED, False)


def measured(predictions, task=BINARY, order=None):
    return all_metrics(predictions, task, predictions[0].calibration, "test", Reporting(class_order=order))


@pytest.mark.parametrize("slides", [[4] * 13, [1, 12] * 6 + [3]])
def test_targets_hold_for_a_new_patient_when_a_patients_slides_are_alike(slides):
    rng, reached = np.random.default_rng(0), []
    point = OperatingPoint(target_sensitivity=0.9, target_specificity=0.9)
    patients = np.repeat(np.arange(26), slides * 2)
    for _ in range(1000):
        chances = (rng.uniform(0.01, 0.99, 26)[patients] + rng.uniform(-0.01, 0.01, len(patients))).clip(0, 1)
        placed = point.placed(PLAIN, np.c_[1 - chances, chances], patients // 13, patients)
        reached.append([1 - placed.threshold, placed.rule_in or placed.threshold])  # since the chances are uniform
    assert np.mean(reached, axis=0) == pytest.approx([13 / 14] * 2, abs=0.02)


def test_training_sets_a_target_by_patients(tmp_path):
    given = write_bags(tmp_path, 96)
    rows = (f"s{n},p{n // 8}-{n % 2},{('normal', 'tumor')[n % 2]}" for n in range(96))
    (tmp_path / "labels.csv").write_text("\n".join(["slide_id,case_id,label", *rows]))
    cli("mil-train", "baseline", *given, "--target-sensitivity", 0.6, "--out", tmp_path / "run")
    positives = [row for row in read_csv(tmp_path / "run" / "predictions.csv") if row["label"] == "tumor"]
    missed, patients = sum(row["predicted"] == "normal" for row in positives) / 4, len(positives) / 4
    assert missed + 1 <= 0.4 * (patients + 1) < missed + 1.25


def test_a_case_left_to_a_person_is_neither_cleared_nor_found():
    weak = [answer(n, int(n >= 10), chance) for n in range(12) for chance in (0.7, *[0.02] * 5)]
    found = measured([*weak, answer("clear", 0, 0.02), answer("found", 1, 0.99)])
    patients = found["by_patient"]
    assert (patients["specificity"], patients["sensitivity"]) == pytest.approx((1 / 11, 1 / 3))
    assert (patients["without_label"], patients["errors_flagged"]) == (12, 12)
    assert "12 of the 14 patients would get no label" in " ".join(summary(found))


@pytest.mark.parametrize("has_negative", [True, False])
def test_a_patient_is_answered_as_the_case_would_be(has_negative):
    rng, task = np.random.default_rng(0), BINARY.model_copy(update={"has_negative": has_negative})
    calibration = PLAIN.model_copy(update={"threshold": 0.3, "rule_in": 0.8} if has_negative else {"threshold": None})
    fixed = dict.fromkeys(("backend", "device", "precision", "model_hash", "slide_id"), "")
    for _ in range(40):
        slides = [answer("p", 0, p, calibration=calibration) for p in rng.beta(0.3, 0.6, rng.integers(1, 5))]
        lost = [answer("p", 0, 0).slide] * int(rng.random() < 0.3)
        results = [
            Result(
                status="ok",
                label=task.classes[each.label],
                probabilities=dict(zip(task.classes, each.probabilities, strict=True)),
                threshold=calibration.cut,
                rule_in_threshold=calibration.rule_in,
                quality={"needs_review": each.needs_review},
                **fixed,
            )
            for each in slides
        ]
        case = case_of(results, ["lost"] * len(lost), task)
        found = all_metrics(slides, task, calibration, "test", Reporting(), lost)["by_patient"]
        expected = case.label == "normal", case.label is None, bool(case.reasons)
        assert (found["accuracy"], found["without_label"], found["flagged"]) == expected


@pytest.mark.parametrize(("order", "right"), [(["normal", "low", "high"], 1), (None, 2)])
def test_a_patient_with_two_grades_has_the_highest_or_else_the_commonest(order, right):
    for called in (1, 2):
        found = measured([graded("p", truth, called) for truth in (0, 0, 0, 2, 2, 1)], GRADES, order)["by_patient"]
        assert (found["patients"], found["with_several_classes"], found["accuracy"]) == (1, 1, called == right)


def test_a_card_says_which_threshold_each_specificity_is_of():
    two = PLAIN.model_copy(update={"threshold": 0.1, "rule_in": 0.8, "target_specificity": 0.9})
    chances = [0.05, *[0.5] * 17, 0.9, 0.9]
    found = measured([answer("p", 1, 0.9, "", two), *(answer(n, 0, p, "", two) for n, p in enumerate(chances))])
    (card,) = evaluation_of(found)
    assert "Specificity at the rule-out threshold 0.050" in str(card)
    assert "Specificity at the rule-in threshold 0.900" in str(card)
    assert thresholds(BINARY, two).endswith("set for a specificity of 0.9 at the rule-in threshold")


@pytest.mark.parametrize("truth", [0, 1])
def test_a_site_of_one_class_has_no_figure_that_needs_another(truth):
    mixed = [graded(f"m{n}", n % 2, n % 2 * 2, "mixed") for n in range(6)]
    sites = measured([*mixed, *(graded(n, truth, n % 3, "one") for n in range(6))], GRADES)["by_site"]
    assert [sites["one"][name] for name in ("sensitivity", "specificity", "balanced_accuracy", "f1")] == [None] * 4
    assert sites["one"]["accuracy"] == pytest.approx(1 / 3)
    assert sites["mixed"]["specificity"] == 1  # of the two classes that it has


def test_a_site_that_is_clearly_worse_is_named_and_one_that_is_unlucky_is_not():
    def site(name, count, right):
        return [answer(f"{name}{n}", n % 2, abs(n % 2 - (0.1 if n < right else 0.9)), name) for n in range(count)]

    usual = [each for n in range(20) for each in site(f"usual {n} ", 20, 18)]
    (line,) = cautions(measured([*usual, *site("North", 67, 14)]))
    assert all(part in line for part in ("North", "21%", "67 slides", "90% elsewhere"))
    assert not cautions(measured([*usual, *site("South", 10, 5)]))


def test_a_high_auc_on_few_patients_is_put_down_to_their_number():
    few = [answer(n % 7, int(n % 7 < 2), 0.9 if n % 7 < 2 else 0.1 + 0.8 * (n == 2)) for n in range(64)]
    (line,) = cautions(measured(few))
    assert "too few patients" in line and "2 with tumor slides" in line and "chance" not in line
    (line,) = cautions(measured([answer(n, n % 2, 0.2 + 0.6 * (n // 2 % 2)) for n in range(200)]))
    assert "do not show that the model is better than chance" in line


def test_compare_says_when_the_folds_differ(tmp_path):
    for name, folds in {"a": "112233", "renamed": "331122", "other": "123123", "none": [""] * 6}.items():
        predictions = [replace(answer(n, n % 2, 0.1 * n + 0.2), fold=fold) for n, fold in enumerate(folds)]
        (tmp_path / name).mkdir()
        (tmp_path / name / "predictions.csv").write_text(predictions_csv(predictions, BINARY))
    for name, differ in {"renamed": False, "other": True, "none": True}.items():
        assert ("folds differ" in cli("mil-train", "compare", tmp_path / "a", tmp_path / name).stdout) == differ


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_released_run_can_be_compared(shared, release):
    run = shared / "released" / release / "run"
    said = cli("mil-train", "compare", run, run).stdout
    assert "no difference shown" in said and "folds differ" not in said
