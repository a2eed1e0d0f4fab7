"""Training from files to files: what it learns, what it must not see, and what it reports."""

import json
import tomllib

import numpy as np
import pytest
import shapely
import torch
from sklearn import metrics as reference

from helpers import QUICK, calibrate, cli, read_csv, write_bags
from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.cohort.slides import find_task, join
from mil_engine.core.errors import CohortError
from mil_engine.inputs.features.bag import Layout
from mil_engine.inputs.features.discover import find_features
from mil_engine.model.task import Task
from mil_engine.validation import figures
from mil_engine.validation.operating import OperatingPoint
from mil_engine.validation.predictions import as_arrays
from mil_train.catalogue import BACKBONES
from mil_train.cohort.splits import hide_labels
from mil_train.cohort.store import BagStore
from mil_train.config import resolve
from mil_train.evaluation import annotations
from mil_train.evaluation.predict import predict
from mil_train.network.checkpoint import Checkpoint
from mil_train.training import loop
from mil_train.training.fit import fit

BINARY = Task(classes=["normal", "tumor"], has_negative=True)


def cohort(folder):
    rows = read_sheets(Sheets(folder / "labels.csv"))
    task = find_task(rows, None)
    return join(rows, find_features(folder / "features"), task), task


def weights(path):
    return torch.cat([value.flatten() for value in Checkpoint.load(path).ensemble.state_dict().values()])


def train(method, folder, out, *more):
    given = "--features", folder / "features", "--labels", folder / "labels.csv", "--config", folder / "quick.toml"
    return cli("mil-train", method, *given, "--out", folder / out, *more)


@pytest.mark.parametrize(
    ("method", "backbone", "classes", "settings"),
    [
        *(("c2aug", name, ("normal", "tumor"), {}) for name in BACKBONES),
        *(("croco", name, ("normal", "tumor"), {"labelled_fraction": 0.6}) for name in BACKBONES if name != "transmil"),
        ("baseline", "abmil", ("normal", "b", "c"), {}),
        ("c2aug", "dsmil", ("a", "b", "c"), {"preset": "paper"}),
        ("croco", "dsmil", ("a", "b", "c"), {"labelled_fraction": 0.6}),
        ("croco", "abmil", ("normal", "b", "c"), {"labelled_fraction": 0.6, "croco": {"c2aug": True}}),
        ("croco", "abmil", ("normal", "tumor"), {"preset": "paper", "labelled_fraction": 0.6}),
    ],
)
def test_each_method_and_backbone_learns(tmp_path, monkeypatch, method, backbone, classes, settings):
    monkeypatch.setattr("mil_train.network.backbones.transmil.LANDMARKS", 8)
    write_bags(tmp_path, 30, classes, test=18)
    slides, task = cohort(tmp_path)
    schedule = {"members": 1, "epochs": 1, "min_steps": 200, "learning_rate": 0.005}
    config = resolve(method=method, backbone=backbone, model={"width": 32}, training=schedule, **settings)
    store = BagStore(slides, 1)
    checkpoint = fit(store, [slide for slide in slides if slide.split == "train"], task, config).checkpoint
    predictions = predict(checkpoint, store, [slide for slide in slides if slide.split == "test"])
    assert figures.slide_figures(*as_arrays(predictions), task)["auc"] > 0.9
    if task.has_negative:
        truth = [(np.arange(len(each.patch_scores)) < 4) & (each.slide.label > 0) for each in predictions]
        assert figures.auc(np.concatenate(truth), np.concatenate([each.patch_scores for each in predictions])) > 0.85


def test_hidden_labels_and_test_slides_do_not_reach_the_model(tmp_path):
    write_bags(tmp_path, 30, test=6)
    (tmp_path / "quick.toml").write_text(QUICK + "[croco]\nc2aug = true\n")
    train("croco", tmp_path, "first", "--labelled-fraction", 0.5)
    slides, task = cohort(tmp_path)
    shown = hide_labels([slide for slide in slides if slide.split == "train"], task, 0.5, 0)
    kept = {slide.slide_id for slide in shown if slide.label is not None}
    assert len(kept) == 15
    header, *rows = (line.split(",") for line in (tmp_path / "labels.csv").read_text().splitlines())
    for row in rows:
        if row[0] not in kept:
            row[2] = "tumor" if row[2] == "normal" else "normal"
        if row[3] == "test":
            np.save(tmp_path / "features" / f"{row[0]}.npy", np.full((5, 16), int(row[0][1:]), np.float32))
    (tmp_path / "labels.csv").write_text("\n".join(map(",".join, [header, *rows[::-1]])))
    train("croco", tmp_path, "second", "--labelled-fraction", 0.5)
    train("croco", tmp_path, "third", "--labelled-fraction", 0.5, "--seed", 1)
    first, second, third = (tmp_path / name / "model.pt" for name in ("first", "second", "third"))
    assert torch.equal(weights(first), weights(second))
    assert Checkpoint.load(first).about == Checkpoint.load(second).about
    assert not torch.equal(weights(first), weights(third))


def test_a_stopped_run_resumes_and_a_streamed_one_agrees(tmp_path, monkeypatch):
    write_bags(tmp_path)
    train("c2aug", tmp_path, "whole")
    (tmp_path / "quick.toml").write_text(QUICK + "cache_gb = 0\n")
    rounds, real = [], loop.Trainer._round

    def interrupted(trainer, index):
        rounds.append(index)
        real(trainer, index)
        if len(rounds) == 8:
            raise InterruptedError

    monkeypatch.setattr(loop, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(loop.Trainer, "_round", interrupted)
    given = (
        "--features",
        tmp_path / "features",
        "--labels",
        tmp_path / "labels.csv",
        "--config",
        tmp_path / "quick.toml",
    )
    cli("mil-train", "c2aug", *given, "--out", tmp_path / "stopped", status=1)
    assert not (tmp_path / "stopped" / "model.pt").exists()
    train("c2aug", tmp_path, "stopped")
    assert rounds == [*range(8), *range(7, 20)]
    assert torch.equal(weights(tmp_path / "whole" / "model.pt"), weights(tmp_path / "stopped" / "model.pt"))


def test_folds_give_out_of_fold_figures_and_one_model(tmp_path):
    write_bags(tmp_path, classes=("=a", "<b>"))
    done = train("baseline", tmp_path, "run", "--folds", 3)
    assert "train: 24 slides of 24 patients" in done.stderr
    assert "the schedule was fixed" in done.stderr
    run = tmp_path / "run"
    assert {path.name for path in run.iterdir()} == {
        "model.pt",
        "metrics.json",
        "predictions.csv",
        "report.html",
        "config.toml",
    }
    found, rows = json.loads((run / "metrics.json").read_text()), read_csv(run / "predictions.csv")
    assert (found["evaluated_on"], len(found["folds"]), len({row["slide_id"] for row in rows})) == (
        "out-of-fold",
        3,
        24,
    )
    assert found["intervals"]["auc"][0] <= found["auc"] <= found["intervals"]["auc"][1]
    assert {row["label"] for row in rows} == {"'=a", "<b>"}
    assert "<b>" not in (run / "report.html").read_text()
    assert resolve(run / "config.toml").toml() == (run / "config.toml").read_text()
    assert tomllib.loads((run / "config.toml").read_text())["folds"] == 3


def test_evaluate_repeats_the_runs_figures(lab, tmp_path):
    given = "--features", lab.features(0).parent, "--labels", lab.folder / "labels.csv"
    cli("mil-train", "evaluate", lab.checkpoint, *given, "--annotations", lab.folder / "annotations", "--out", tmp_path)
    found = json.loads((tmp_path / "metrics.json").read_text())
    expected = json.loads((lab.folder / "run" / "metrics.json").read_text())
    assert all(found[name] == value for name, value in expected.items() if not name.endswith("_hash"))
    assert (found["evaluated_on"], found["slides"], found["accuracy"]) == ("test", 6, 1)
    assert found["patch_auc"] > 0.95
    assert sum(size["slides"] for size in found["by_lesion_size"].values()) == 3


def test_a_wrong_setting_is_named(tmp_path):
    given = write_bags(tmp_path)
    (tmp_path / "quick.toml").write_text("[croco]\ntao = 1\n")
    assert "croco.tao" in cli("mil-train", "croco", *given, "--out", tmp_path / "run", status=2).stderr


@pytest.mark.parametrize("classes", [2, 3])
def test_figures_equal_scikit_learns(classes):
    rng = np.random.default_rng(0)
    truth, probabilities = rng.integers(classes, size=60), rng.dirichlet(np.ones(classes), 60)
    predicted = probabilities.argmax(1)
    task, average = Task(classes=list("abc")[:classes], has_negative=False), "binary" if classes == 2 else "macro"
    found = figures.slide_figures(truth, predicted, probabilities, task)
    scores = probabilities[:, 1] if classes == 2 else probabilities
    assert found["auc"] == pytest.approx(reference.roc_auc_score(truth, scores, multi_class="ovr"))
    assert found["f1"] == pytest.approx(reference.f1_score(truth, predicted, average=average))
    assert found["balanced_accuracy"] == pytest.approx(reference.balanced_accuracy_score(truth, predicted))
    assert found["sensitivity"] == pytest.approx(reference.recall_score(truth, predicted, average=average))
    if classes == 2:
        assert found["specificity"] == pytest.approx(reference.recall_score(truth, predicted, pos_label=0))


def test_calibration_undoes_overconfidence_and_meets_a_sensitivity():
    rng = np.random.default_rng(0)
    odds = rng.normal(0, 2, 4000)
    labels, logits = (rng.logistic(size=4000) < odds).astype(int), np.c_[np.zeros(4000), 5 * odds + 3]
    calibration = calibrate(logits, labels, BINARY, OperatingPoint(target_sensitivity=0.95))
    probabilities = calibration.probabilities(logits)
    assert probabilities[:, 1] == pytest.approx(1 / (1 + np.exp(-odds)), abs=0.03)
    assert 0.95 <= np.mean([calibration.decide(row) for row in probabilities[labels == 1]]) < 0.951


def test_asap_points_follow_their_order_and_cut_outs_are_subtracted(tmp_path):
    def outline(group, corners):
        points = [f'<Coordinate Order="{order}" X="{x}" Y="{y}"/>' for order, (x, y) in enumerate(corners)]
        shuffled = "".join(points[index] for index in (0, 2, 1, 3))
        return f'<Annotation PartOfGroup="{group}"><Coordinates>{shuffled}</Coordinates></Annotation>'

    path, folder = tmp_path / "a.xml", annotations.Annotations(tmp_path)
    lesion, hole = [(0, 0), (225, 0), (225, 124), (0, 124)], [(100, 0), (200, 0), (200, 100), (100, 100)]
    path.write_text(f"<A>{outline('_0', lesion)}{outline('_2', hole)}</A>")
    layout = Layout(np.array([(0, 0), (100, 0), (200, 0), (0, 100)]), 100, 1.0)
    assert folder.positive_patches(path, layout, BINARY).tolist() == [True, False, True, False]
    path.write_text(f"<A>{outline('stroma', lesion)}</A>")
    with pytest.raises(CohortError, match="unknown group stroma"):
        folder.positive_patches(path, layout, BINARY)


def test_qupath_outlines_get_the_slides_origin_added(tmp_path):
    geometry = shapely.geometry.mapping(shapely.box(0, 0, 100, 100))
    (path := tmp_path / "a.geojson").write_text(
        json.dumps([{"geometry": geometry, "properties": {"classification": "Tumor"}}])
    )
    layout = Layout(np.array([(0, 0), (900, 400)]), 100, 1.0, origin=(900, 400))
    assert annotations.Annotations(tmp_path).positive_patches(path, layout, BINARY).tolist() == [False, True]


def test_published_annotations(shared):
    def area(name, lesions=annotations.LESION_GROUPS, cut_outs=annotations.CUT_OUT_GROUPS):
        return annotations.read_lesions(shared / "data" / "annotations" / name, lesions, cut_outs, (0, 0)).area

    assert area("camelyon16_tumor_085.xml") > 1e6
    with pytest.raises(CohortError, match="unknown group"):
        area("CMU-1_classification.xml")
    assert area("CMU-1_classification.xml", ["malignant"], ["benign"]) > 0
    assert area("qupath05.geojson", ["unclassified"]) > 0
