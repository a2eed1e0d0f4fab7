"""The comparison runner, its study files, and the cohorts built for it."""

import io
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import cifar_mil
import classic_mil
import compare
from helpers import read_csv, write_bags
from study import Study

STUDY = """
seeds = 2
folds = 3
columns = ["auc", "patch_auc"]
[settings]
model.width = 16
training = { members = 1, epochs = 1, min_steps = 40, learning_rate = 0.003 }
[rows]
"""


def run(folder, study, features, *more):
    (folder / "study.toml").write_text(study)
    given = folder / "study.toml", "--features", features, "--labels", features.parent / "labels.csv", *more
    compare.main([*map(str, given), "--out", str(folder / "out")])
    return [line.split(" | ")[1:-1] for line in (folder / "out" / "study.md").read_text("utf-8").splitlines()[2:]]


@pytest.mark.parametrize("path", sorted(Path(compare.__file__).with_name("studies").iterdir()), ids=lambda p: p.stem)
def test_shipped_studies_are_valid_and_tune_rivals_equally(path):
    study = Study.load(path)
    for row in study.rows.values():
        assert row.against is None or row.against in study.rows
        configs = [study.config(row, 0.5, 0, candidate) for candidate in row.tune or [{}]]
        assert len({config.toml() for config in configs}) == (3 if configs[0].rival else 1)


@pytest.mark.parametrize("test_rows", [0, 6])
def test_the_runner_tunes_without_test_slides_and_resumes(tmp_path, monkeypatch, test_rows):
    write_bags(tmp_path, 30, test=test_rows)
    calls, real = [], compare.Runner._measure

    def measure(runner, config, training, testing, states):
        calls.append((config.rivals.weight, {*training}, {*testing}))
        if config.rivals.weight == 1:  # the first candidate
            return {"auc": 0}
        return real(runner, config, training, testing, states)

    monkeypatch.setattr(compare.Runner, "_measure", measure)
    study = STUDY + 'mix = { rival = "mixupmil", tune = [{}, { rivals.weight = 2 }] }'
    first = run(tmp_path, study, tmp_path / "features")
    assert [weight for weight, _, _ in calls] == ([1, 2, 2, 2] if test_rows else [1, 2, 2] * 2)
    (_, *tuning), (_, training, testing) = calls[1:3]
    assert set.union(*tuning) == training and not training & testing
    assert (calls[-1][2] == testing) if test_rows else not calls[-1][2] & testing
    calls.clear()
    assert run(tmp_path, study, tmp_path / "features") == first
    assert not calls
    np.save(tmp_path / "features" / "s0.npy", np.ones((9, 16), np.float32))
    run(tmp_path, study, tmp_path / "features")
    assert calls


def test_the_control_is_a_regression_on_mean_features(tmp_path):
    write_bags(tmp_path, 30, test=10)
    ((_, slide_auc, patch_auc, *_),) = run(tmp_path, STUDY + "simple = { control = true }", tmp_path / "features")
    assert (float(slide_auc.split()[0]) > 0.9, patch_auc) == (True, "")


def test_an_arrow_needs_a_gap_that_holds_over_the_seeds():
    reference = np.array([0.5, 0.7, 0.9])
    assert compare.cell(reference, reference) == "0.700 ± 0.200"
    assert compare.cell(reference + np.array([0.05, 0.04, 0.06]), reference).endswith("↑")
    assert compare.cell(reference - np.array([0.05, 0.04, 0.06]), reference).endswith("↓")
    assert compare.cell(reference + np.array([0.09, 0.0, 0.06]), reference)[-1].isdigit()


def test_cifar_bags_use_no_image_twice():
    bags = cifar_mil.deal_bags(np.arange(5000), np.arange(5000, 50_000), 10, np.random.default_rng(0))
    assert bags.shape == (472, 100)
    assert len(np.unique(bags)) == bags.size
    assert (bags < 5000).sum(1).tolist() == [0, 10] * 236


def test_a_cnn_finds_the_trucks_from_pixels(tmp_path):
    rng = np.random.default_rng(0)
    with tarfile.open(tmp_path / "images.tar", "w") as tar:
        for folder, count in {"train/truck": 80, "train/cat": 720, "test/truck": 40, "test/cat": 360}.items():
            for number in range(count):
                pixels, file = rng.integers(100, size=(32, 32, 3), dtype=np.uint8), io.BytesIO()
                pixels[8:24, 8:24, 0] += 150 * ("truck" in folder)
                Image.fromarray(pixels).save(file, "PNG")
                entry = tarfile.TarInfo(f"{folder}/{number}.png")
                entry.size = file.tell()
                tar.addfile(entry, io.BytesIO(file.getvalue()))
    cifar_mil.main([str(tmp_path / "images.tar"), "--out", str(tmp_path), "--positives", "20", "--encoder", "pixels"])
    cohort = tmp_path / "20"
    assert [row["label"] for row in read_csv(cohort / "labels.csv")] == ["negative", "truck"] * 6
    with h5py.File(cohort / "features" / "test_001.h5") as file:
        assert (file["features"][:].reshape(100, 32, 32, 3)[:, 16, 16, 0] >= 150).sum() == 20
    study = (
        STUDY
        + """[rows.cnn]
        method = "croco"
        model.projection = "cnn"
        training = { min_steps = 100, learning_rate = 0.001, weight_decay = 0.0002 }
    """
    )
    ((_, *cells),) = run(tmp_path, study, cohort / "features", "--annotations", cohort / "annotations")
    assert [float(cell.split()[0]) > 0.95 for cell in cells] == [True, True]


def test_a_classic_table_becomes_bags(tmp_path):
    (tmp_path / "table.csv").write_text("1,7,0.5,2\n0,12,3,4\n1,7,5,6\n")
    classic_mil.main([str(tmp_path / "table.csv"), "--out", str(tmp_path)])
    assert np.load(tmp_path / "features.npz")["bag_7"].tolist() == [[0.5, 2], [5, 6]]
    assert [tuple(row.values()) for row in read_csv(tmp_path / "labels.csv")] == [
        ("bag_7", "positive"),
        ("bag_12", "negative"),
    ]
