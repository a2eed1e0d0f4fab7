"""`mil-infer` and `Scorer`, judged by the files they write."""

import errno
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image
from shapely.geometry import shape
from sklearn.metrics import roc_auc_score

from helpers import cli, edited_bundle, read_csv
from mil_engine import Result, Runtime, Scorer
from mil_engine.backends import openvino_cpu
from mil_engine.backends.base import HeadOutputs
from mil_engine.core import storage
from mil_engine.core.errors import BackendError
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.bundle import Bundle, write_manifest
from mil_engine.model.task import Calibration, Task
from mil_engine.outputs.pictures import BAR_PX
from mil_engine.outputs.qupath import geojson
from mil_engine.outputs.shown import Shown
from mil_engine.scoring.model import Evidence
from synthetic import GLASS, Lesion, draw_tissue, write_svs


def test_test_slides_get_their_labels_and_lesions(lab, tmp_path):
    done = cli("mil-infer", *map(lab.slide, range(12, 18)), "--model", lab.bundle, "--out", tmp_path, "--json")
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [result["label"] for result in results] == ["normal", "tumor"] * 3
    trained = {
        row["slide_id"]: float(row["probability_tumor"]) for row in read_csv(lab.folder / "run" / "predictions.csv")
    }
    truth, scores = [], []
    for result in results:
        folder, lesion = tmp_path / result["slide_id"], lab.lesions.get(result["slide_id"])
        assert result == json.loads((folder / "result.json").read_text())
        assert result["probabilities"]["tumor"] == pytest.approx(trained[result["slide_id"]], abs=0.02)
        assert result["seconds"]["total"] > result["seconds"]["encode"] > 0
        rows = read_csv(folder / "patches.csv")
        assert list(rows[0]) == ["x", "y", "size", "attention", "score_tumor", "exact", "focus"]
        x, y, _, attention, score, exact, _ = np.array([list(row.values()) for row in rows], float).T
        assert (len(rows), attention.sum()) == (result["patches"], pytest.approx(1, abs=1e-4))
        assert exact.sum() == result["patches_encoded"] == result["patches"]
        assert lesion or (score >= 0.5).mean() < 0.05
        truth += list(np.hypot(x + 32 - lesion.x, y + 32 - lesion.y) < lesion.radius if lesion else x < 0)
        scores += list(score)
    assert roc_auc_score(truth, scores) > 0.97
    assert [row["label"] for row in read_csv(tmp_path / "results.csv")] == ["normal", "tumor"] * 3


def test_backends_and_feature_files_agree(lab, scorer):
    expected = scorer.score(lab.slide(13))
    assert scorer.score(lab.features(13)).probabilities == pytest.approx(expected.probabilities, abs=0.01)
    with Scorer(lab.bundle, Runtime("onnxruntime")) as other:
        result = other.score(lab.slide(13))
    assert (result.backend, result.precision) == ("onnxruntime", "fp32")
    assert result.probabilities == pytest.approx(expected.probabilities, abs=1e-4)


def test_a_lesion_in_the_far_corner_of_a_large_slide_is_in_place_in_every_output(lab, tmp_path):
    width, height, left, top = 61_440, 40_960, 60_416, 39_936
    lesion = Lesion(520, 420, 130)
    corner = np.pad(draw_tissue(99, 1024, 768, lesion), [(0, 256), (0, 0), (0, 0)], constant_values=GLASS[0])
    with tifffile.TiffWriter(tmp_path / "large.svs") as tiff:
        for step in (1, 8):
            tile, level = 1024 // step, Image.fromarray(corner).reduce(step)
            empty, last = (
                imagecodecs.zlib_encode(np.asarray(each)) for each in (Image.new("RGB", level.size, GLASS), level)
            )
            options = {"tile": (tile, tile), "compression": "zlib", "dtype": "uint8", "metadata": None}
            tiff.write(
                iter([empty] * 2399 + [last]),
                shape=(height // step, width // step, 3),
                description="Aperio\n|MPP = 1",
                **options,
            )
    cli("mil-infer", tmp_path / "large.svs", "--model", lab.bundle, "--out", tmp_path, "--ome-tiff")
    centre = pytest.approx([left + lesion.x, top + lesion.y], abs=48)

    red, _, blue = np.asarray(Image.open(tmp_path / "large" / "heatmap.png"), int)[:-BAR_PX].transpose(2, 0, 1)
    assert (np.argwhere(red - blue > 40).mean(axis=0)[::-1] + 0.5) * width / red.shape[1] == centre

    features = json.loads((tmp_path / "large" / "patches.geojson").read_text())["features"]
    regions = [feature for feature in features if feature["properties"]["objectType"] == "annotation"]
    region = max(regions, key=lambda feature: feature["properties"]["measurements"]["area_mm2"])
    assert shape(region["geometry"]).centroid.coords[0] == centre
    assert region["properties"]["measurements"]["diameter_mm"] == pytest.approx(0.3, abs=0.12)

    with tifffile.TiffFile(tmp_path / "large" / "heatmap.ome.tif") as tiff:
        microns = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]["PhysicalSizeX"]
        levels = [level.asarray() for level in tiff.series[0].levels]
    assert levels[0].shape[-1] * microns == width
    assert (np.argwhere(levels[0] > 0.5).mean(axis=0)[::-1] + 0.5) * microns == centre
    assert len(levels) > 3
    assert levels[-1].max() == levels[0].max()


def test_geojson_is_in_qupaths_pixels_and_merges_touching_patches(scorer, lab):
    layout = Layout(
        np.array([(1000, 500), (1101, 500), (1000, 601), (1500, 900), (1700, 900)]), 100, 0.5, origin=(900, 400)
    )
    scores = np.array([[0.9], [0.8], [0.7], [0.6], [0.1]], np.float32)
    heads = HeadOutputs(None, scores, np.full(5, 0.2, np.float32), None)
    evidence = Evidence(Task(classes=["normal", '100% "x"'], has_negative=True), heads, layout, None)
    features = json.loads(geojson(Shown(scorer.score(lab.features(13)), evidence)))["features"]
    assert shape(features[0]["geometry"]).equals(shapely.box(100, 100, 200, 200))
    assert features[0]["properties"] == {
        "objectType": "tile",
        "measurements": {"attention": 0.2, 'score_100% "x"': 0.9},
    }
    areas = sorted(feature["properties"]["measurements"]["area_mm2"] for feature in features[5:])
    assert areas == pytest.approx([0.0025, 0.0075], rel=0.02)


def test_a_rerun_skips_what_is_current_and_keeps_other_results(lab, tmp_path):
    slide, out = shutil.copy(lab.slide(12), tmp_path / "a.svs"), tmp_path / "out"

    def run(*extra, status=0):
        cli("mil-infer", slide, "--model", lab.bundle, "--out", out, *extra, status=status)
        return Result.stored(out / "a"), (out / "a" / "result.json").stat().st_mtime_ns

    cli("mil-infer", lab.slide(14), "--model", lab.bundle, "--out", out)
    first = run()
    (out / "a" / "notes.txt").write_text("mine")
    assert run() == first
    assert run("--redo")[1] != first[1]
    assert run("--backend", "onnxruntime")[0].backend == "onnxruntime"
    slide.unlink()
    assert run(status=1)[0].label == "normal"
    slide.write_bytes(b"half a slide")
    assert (run(status=1)[0].label, Result.stored(out / "a~2").status) == ("normal", "error")
    shutil.copy(lab.slide(13), slide)
    assert (run()[0].label, Result.stored(out / "a~2").label) == ("normal", "tumor")
    assert (out / "a" / "notes.txt").read_text() == "mine"
    assert [row["slide_id"] for row in read_csv(out / "results.csv")] == ["a", "a~2", "slide_14"]


def test_another_model_scores_again_and_its_threshold_decides(lab, scorer, tmp_path):
    assert scorer.score(lab.slide(12), tmp_path).label == "normal"
    eager = edited_bundle(lab, tmp_path / "eager.mil", calibration=Calibration(bias=[0, 0], threshold=1e-12))
    with Scorer(eager, Runtime(precision="fp32")) as other:
        assert other.score(lab.slide(12), tmp_path).label == "tumor"


def test_names_stay_text(lab, tmp_path):
    name, hostile = "=1+1 <img src=x onerror=alert(1)> \x1b[2J", "@SUM(A1)</script><b>"
    bundle = edited_bundle(lab, tmp_path / "m.mil", task=Task(classes=["normal", hostile], has_negative=True))
    shutil.copy(lab.slide(13), tmp_path / f"{name}.svs")
    done = cli("mil-infer", tmp_path / f"{name}.svs", "--model", bundle, "--out", tmp_path / "out")
    assert "\x1b" not in done.output
    (row,) = read_csv(tmp_path / "out" / "results.csv")
    assert (row["slide_id"], row["label"]) == (f"'{name}", f"'{hostile}")
    page = (tmp_path / "out" / name / "report.html").read_text()
    assert "<img src=x" not in page
    assert hostile not in page
    assert Result.stored(tmp_path / "out" / name).label == hostile


def test_a_full_disk_leaves_nothing_that_looks_finished(lab, scorer, tmp_path, monkeypatch):
    room = iter(range(2))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(storage.os, "fsync", fsync)
        done = cli(
            "mil-infer", lab.slide(13), "--model", lab.bundle, "--out", tmp_path, "--precision", "fp32", status=1
        )
    assert "No space left" in done.stderr
    assert [path.name for path in (tmp_path / "slide_13").iterdir()] == ["scan.json"]
    assert scorer.score(lab.slide(13), tmp_path).label == "tumor"


def test_the_model_is_found_by_option_then_variable_then_folder(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = cli("mil-infer", lab.slide(12), status=2)
    assert (
        done.stderr
        == "Error: model.mil: no model bundle there; make one with `mil-export run/model.pt`, or give --model\n"
    )
    assert not any(tmp_path.iterdir())
    monkeypatch.setenv("MIL_MODEL", str(lab.bundle))
    assert cli("mil-infer", lab.slide(12)).stdout.startswith("slide_12: normal")
    cli("mil-infer", lab.slide(12), "--model", "absent.mil", status=2)


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("head.onnx", lambda content: content[:-1] + b"?", "missing or damaged"),
        ("manifest.json", lambda content: content.replace(b'"normal"', b'"formal"'), "damaged or edited"),
        ("manifest.json", lambda content: content.replace(b'"format_version": 5', b'"format_version": 6'), "upgrade"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(lab, tmp_path, name, change, said):
    path = edited_bundle(lab, tmp_path / "m.mil") / name
    storage.write_bytes(path, change(path.read_bytes()))
    assert said in cli("mil-infer", lab.slide(12), "--model", path.parent, "--out", tmp_path / "out", status=1).stderr


def test_a_precision_that_fails_its_self_check_is_left_or_refused(lab, tmp_path, monkeypatch):
    start = openvino_cpu.start

    def overflowing(bundle, runtime, precision):
        backend = start(bundle, runtime, "fp32")
        if precision == "bf16":
            backend.encoder._infer = lambda batch: np.full((len(batch), 512), np.nan, np.float32)
        return replace(backend, precision=precision)

    monkeypatch.setenv("MIL_CACHE", str(tmp_path))
    bundle = shutil.copytree(lab.bundle, tmp_path / "model.mil")
    write_manifest(bundle, Bundle.open(bundle).manifest.model_copy(update={"precisions": ["bf16", "fp32"]}))
    monkeypatch.setattr(openvino_cpu, "start", overflowing)
    monkeypatch.setattr(openvino_cpu, "precisions", lambda runtime: ["bf16", "fp32"])
    done = cli("mil-infer", lab.slide(12), "--model", bundle, "--out", tmp_path, "--backend", "openvino", "--json")
    assert "Stepping down from openvino in bf16" in done.stderr
    assert json.loads(done.stdout)["precision"] == "fp32"
    with pytest.raises(BackendError, match="stray"):
        Scorer(bundle, Runtime("openvino", "bf16"))


def test_nan_on_a_slide_is_never_a_label(lab, scorer, monkeypatch):
    monkeypatch.setattr(
        scorer.backend.encoder, "encode", lambda patches, _: np.full((len(patches), 512), np.nan, np.float32)
    )
    result = scorer.score(lab.slide(12))
    assert (result.status, result.label) == ("error", None)


def test_every_answer_of_an_uncalibrated_model_needs_review(lab, tmp_path):
    folder = shutil.copytree(lab.bundle, tmp_path / "m.mil")
    write_manifest(folder, Bundle.open(folder).manifest.model_copy(update={"calibration": Calibration(bias=[0, 0])}))
    said = cli("mil-infer", lab.slide(12), "--model", folder, "--out", tmp_path).stdout
    assert "needs review: the model is not calibrated" in said
    assert "not calibrated" in (tmp_path / "slide_12" / "report.html").read_text()


def test_a_slide_of_another_stain_needs_review(lab, scorer, tmp_path):
    assert not scorer.score(lab.slide(12)).quality.needs_review
    brown = np.asarray(Image.fromarray(draw_tissue(12, 1024, 768)).convert("L"))[..., None] / 244
    write_svs(tmp_path / "a.svs", (244 * brown ** np.array([0.8, 1.6, 3])).clip(0, 255).astype(np.uint8))
    quality = scorer.score(tmp_path / "a.svs", tmp_path).quality
    assert any("its stain is unlike" in reason for reason in quality.reasons)
    assert read_csv(tmp_path / "results.csv")[0]["needs_review"] == "True"
    assert "Needs review" in (tmp_path / "a" / "report.html").read_text()
    assert json.loads((tmp_path / "a" / "patches.geojson").read_text())["slidemil"]["quality"]["needs_review"]


@pytest.mark.parametrize(
    ("threshold", "probabilities", "label", "close"),
    [
        (None, [0.45, 0.55], 1, True),
        (None, [0.7, 0.3], 0, False),
        (0.1, [0.89, 0.11], 1, True),
        (0.1, [0.98, 0.02], 0, False),
    ],
)
def test_nearness_to_the_threshold(threshold, probabilities, label, close):
    calibration = Calibration(bias=[0, 0], threshold=threshold)
    assert (calibration.decide(np.array(probabilities)), calibration.is_close(np.array(probabilities))) == (
        label,
        close,
    )


def test_scoring_loads_neither_torch_nor_usage_reporting_and_help_loads_nothing_heavy(lab, tmp_path):
    def loaded(*arguments):
        script = "import sys; from mil_engine.cli.infer import main; main(sys.argv[1:], standalone_mode=False)"
        script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {script}"
        return set(subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split())

    assert not loaded("--help") & {"numpy", "pydantic", "PIL"}
    modules = loaded(lab.slide(12), "--model", lab.bundle, "--out", tmp_path)
    assert "openvino" in modules
    assert not modules & {"torch", "openvino_telemetry", "mil_train"}


def test_mil_bench_reports_each_figure(lab, tmp_path):
    done = cli(
        "mil-bench", lab.slide(13), "--model", lab.bundle, "--out", tmp_path, "--backend", "onnxruntime", "--repeats", 2
    )
    row, whole = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert (row["mode"], whole["mode"]) == ("screened", "exhaustive")
    assert row["patches_per_s"] == pytest.approx(row["patches"] / row["p50_s"])
    assert row["probabilities"]["tumor"] > 0.5
    assert (
        min(
            row["cold_start_s"],
            row["peak_mb"],
            row["reader_only_per_s"],
            row["encoder_only_per_s"],
            *row["heads_s"].values(),
        )
        > 0
    )
    assert "onnxruntime fp32" in done.stdout
    assert Image.open(tmp_path / "bench.png").width > 500
