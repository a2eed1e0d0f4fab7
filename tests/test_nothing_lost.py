"""No slide's result or features, and no finished run, gives way to other input."""

import errno
import json
import os
import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from helpers import cli, edited_bundle, program, read_csv, write_bags
from mil_engine import Result, Runtime, Scorer, SlideOptions
from mil_engine.core import storage
from mil_engine.inputs.features.files import origin_of
from mil_engine.model.task import Calibration
from synthetic import Lesion, draw_tissue, write_svs


def patients(folder):
    """Two slides of one name, size and time."""
    paths = []
    for name, lesion in (("a", None), ("b", Lesion(500, 400, 150))):
        (folder / name).mkdir(parents=True)
        paths.append(write_svs(folder / name / "HE.svs", draw_tissue(30, 2048, 1024, lesion), compression=None))
        os.utime(paths[-1], ns=(0, 0))
    assert paths[0].stat().st_size == paths[1].stat().st_size
    return paths


def table(out):
    return {row["slide_id"]: (row["label"], row["source"]) for row in read_csv(out / "results.csv")}


def is_stored(path):
    return path.is_file() and path.name != "changes"


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if is_stored(path)}


@pytest.mark.parametrize("together", [False, True])
def test_two_slides_of_one_name_keep_a_result_each(scorer, tmp_path, together):
    (a, b), out = patients(tmp_path / "in"), tmp_path / "out"
    for call in [[tmp_path / "in"]] if together else [[a], [b]]:
        list(scorer.score_many(call, out))
    assert table(out) == {"HE": ("normal", str(a)), "HE~2": ("tumor", str(b))}
    before = files(out)
    assert [result.slide_id for result in scorer.score_many([b, a], out)] == ["HE~2", "HE"]
    assert files(out) == before
    assert [result.slide_id for result in scorer.score_many([a, b])] == ["HE", "HE~2"]


def test_a_result_says_where_when_and_by_what_rule(lab, scorer):
    result = scorer.score(os.path.relpath(lab.slide(12)))
    assert Path(result.source).samefile(lab.slide(12)) and Path(result.source).is_absolute()
    assert abs((datetime.now(UTC) - datetime.fromisoformat(result.scored_at)).total_seconds()) < 600
    assert (result.version, result.threshold, result.mpp_assumed) == ("0.1.0", 0.5, False)


def test_a_failed_rerun_keeps_the_answer(lab, scorer, tmp_path, monkeypatch):
    slide = write_svs(tmp_path / "a.svs", draw_tissue(0, 1024, 768), mpp=None)
    with Scorer(lab.bundle, Runtime(precision="fp32"), SlideOptions(mpp=1)) as told:
        told.score(slide, tmp_path / "out")
    before = files(tmp_path / "out")
    assert "its earlier result is kept" in scorer.score(slide, tmp_path / "out").message
    room = iter(range(2))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(storage.os, "fsync", fsync)
    said = cli("mil-infer", slide, "--model", lab.bundle, "--out", tmp_path / "out", "--mpp", 1, "--redo", status=1)
    assert "No space left" in said.stderr
    assert files(tmp_path / "out") == before


def test_another_model_sets_the_first_ones_outputs_aside(lab, scorer, tmp_path):
    scorer.score(lab.slide(12), tmp_path / "out")
    before = files(tmp_path / "out" / "slide_12")
    eager = edited_bundle(lab, tmp_path / "eager.mil", calibration=Calibration(bias=[0, 0], threshold=1e-12))
    cli("mil-infer", lab.slide(12), "--model", eager, "--out", tmp_path / "out")
    (kept,) = (tmp_path / "out" / "slide_12" / "earlier").iterdir()
    assert files(kept) == {path: content for path, content in before.items() if path.name != "scan.json"}
    assert table(tmp_path / "out")["slide_12"][0] == "tumor"


def test_two_processes_share_one_folder(lab, tmp_path):
    for name, numbers in (("a", range(0, 12, 2)), ("b", range(1, 12, 2))):
        (tmp_path / name).mkdir()
        for index, number in enumerate(numbers):
            shutil.copy(lab.slide(number), tmp_path / name / f"s{index}.svs")
    options = "--model", lab.bundle, "--out", tmp_path / "out", "--redo"
    running = [subprocess.Popen([program("mil-infer"), tmp_path / name, lab.slide(12), *options]) for name in "ab"]
    assert [process.wait() for process in running] == [0, 0]
    rows = table(tmp_path / "out")
    assert sorted(source for _, source in rows.values()) == sorted(map(str, [*tmp_path.glob("?/*.svs"), lab.slide(12)]))
    assert {len(list((tmp_path / "out" / name).iterdir())) for name in rows} == {8}


def test_a_users_own_files_are_not_written_over(lab, scorer, tmp_path):
    slide = shutil.copy(lab.slide(12), tmp_path / "results.csv.svs")
    assert scorer.score(slide, tmp_path).slide_id == "results.csv~2"
    assert list(table(tmp_path)) == ["results.csv~2"]
    (tmp_path / "slide_13").mkdir()
    (tmp_path / "slide_13" / "report.html").write_text("mine")
    assert scorer.score(lab.slide(13), tmp_path).slide_id == "slide_13~2"
    assert (tmp_path / "slide_13" / "report.html").read_text() == "mine"
    for content in ("my,own\n1,2\n", (tmp_path / "results.csv").read_text().replace("scored_at", "scored_at,mine")):
        (tmp_path / "results.csv").write_text(content)
        assert "move it away" in cli("mil-infer", slide, "--model", lab.bundle, "--out", tmp_path, status=2).stderr
        assert (tmp_path / "results.csv").read_text() == content


def test_a_table_held_open_is_reported_and_costs_no_result(lab, tmp_path, monkeypatch):
    replace = Path.replace

    def held(self, target):
        if target.name == "results.csv":
            raise PermissionError(errno.EACCES, "in use")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", held)
    said = cli("mil-infer", lab.slide(12), "--model", lab.bundle, "--out", tmp_path, status=1).stderr
    assert "results.csv is not up to date (in use)" in said
    assert Result.stored(tmp_path / "slide_12").label == "normal"


def test_namesakes_keep_their_features_and_a_sheet_names_them_by_path(lab, tmp_path):
    (a, b), features = patients(tmp_path / "in"), tmp_path / "features"
    for slide in (b, a, b):
        cli("mil-train", "extract", slide, "--out", features, "--encoder", lab.bundle)
    assert {path.stem: origin_of(path).place for path in features.glob("*.h5")} == {"HE": str(b), "HE~2": str(a)}

    def evaluate(rows, status=0):
        (tmp_path / "labels.csv").write_text("slide_id,label\n" + rows)
        given = "--features", features, "--labels", tmp_path / "labels.csv", "--out", tmp_path / "eval"
        return cli("mil-train", "evaluate", lab.checkpoint, *given, status=status).stderr

    assert "write its path" in evaluate("HE,tumor\n", status=1)
    evaluate("a/HE.svs,normal\nD:\\scans\\b\\HE,tumor\n")
    rows = read_csv(tmp_path / "eval" / "predictions.csv")
    assert [(row["slide_id"], row["label"], row["predicted"]) for row in rows] == [
        ("HE", "tumor", "tumor"),
        ("HE~2", "normal", "normal"),
    ]


def test_a_finished_run_gives_way_only_to_the_same_input(tmp_path):
    given, run = write_bags(tmp_path, test=4), tmp_path / "run"
    cli("mil-train", "baseline", *given, "--out", run)
    cli("mil-train", "baseline", *given, "--out", run)
    before = files(run)
    assert "choose another --out" in cli("mil-train", "baseline", *given, "--out", run, "--seed", 1, status=2).stderr
    cli("mil-train", "evaluate", run / "model.pt", *given[:4], "--out", run, status=2)
    np.save(tmp_path / "features" / "s0.npy", np.ones((9, 16), np.float32))
    cli("mil-train", "baseline", *given, "--out", run, status=2)
    assert files(run) == before


def test_evaluate_leaves_out_the_training_slides_under_any_name(lab, tmp_path):
    def evaluate(numbers, status=0):
        rows = "".join(f"new{number},{'tumor' if number % 2 else 'normal'}\n" for number in numbers)
        (tmp_path / "labels.csv").write_text("slide_id,label\n" + rows)
        given = "--features", tmp_path, "--labels", tmp_path / "labels.csv", "--out", tmp_path / "eval"
        return cli("mil-train", "evaluate", lab.checkpoint, *given, status=status).stderr

    for number in range(8, 16):
        shutil.copy(lab.features(number), tmp_path / f"new{number}.h5")
    assert "trained on all of these" in evaluate(range(8, 12), status=1)
    assert "Leaving out 4 slides" in evaluate(range(8, 16))
    metrics = json.loads((tmp_path / "eval" / "metrics.json").read_text())
    assert (metrics["slides"], metrics["training_slides_left_out"]) == (4, 4)


def test_one_slide_under_two_ids_is_one_patient_and_never_on_both_sides(tmp_path):
    given, features = write_bags(tmp_path, test=4), tmp_path / "features"
    shutil.copy(features / "s0.npy", features / "s2.npy")
    assert "count as one patient's" in cli("mil-train", "baseline", *given, "--out", tmp_path / "a").stderr
    np.save(features / "s25.npy", np.load(features / "s1.npy")[::-1].astype(np.float16))
    said = cli("mil-train", "baseline", *given, "--out", tmp_path / "b", status=1).stderr
    assert "s1 and s25 are one slide, in train and in test" in said
