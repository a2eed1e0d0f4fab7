"""A screener from export to result, on drawn slides that are large enough to be screened."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

from helpers import cli, damage_tile, edited_bundle, read_csv
from host_gpu import run_cuda_on_host
from mil_engine import Runtime, Scorer
from mil_engine.backends import openvino_cpu
from mil_engine.model.bundle import Bundle
from mil_engine.model.task import Calibration
from mil_export.screener.distil import find_material
from synthetic import Lesion, draw_tissue, write_svs

SIZE = 3584, 2688
LESION = Lesion(2000, 1200, 330)


@pytest.fixture(scope="module")
def folder(lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("screening")
    (folder / "slides").mkdir()
    for seed in range(3):
        pixels = draw_tissue(50 + seed, *SIZE, Lesion(1400 + 300 * seed, 1300, 260))
        write_svs(folder / "slides" / f"{seed}.svs", pixels, downsamples=(1, 2, 8))
    for name, lesion in (("normal", None), ("tumor", LESION)):
        write_svs(folder / f"{name}.svs", draw_tissue(60, *SIZE, lesion), downsamples=(1, 2, 8))
    options = "--slides", folder / "slides", "--precision", "fp32", "--trt"
    said = cli("mil-export", lab.checkpoint, "--out", folder / "fast.mil", *options).stdout
    assert "it kept every label" in said
    return folder


def infer(folder, slide, out, *options, status=0):
    done = cli("mil-infer", slide, "--model", folder / "fast.mil", "--out", out, "--json", *options, status=status)
    return json.loads(done.stdout)


@pytest.mark.parametrize("label", ["normal", "tumor"])
def test_a_screened_slide_gets_the_exhaustive_answer_and_exact_hot_patches(folder, tmp_path, label):
    slide, table = folder / f"{label}.svs", tmp_path / label / "patches.csv"
    fast, rows = infer(folder, slide, tmp_path), read_csv(table)
    whole, truth = infer(folder, slide, tmp_path, "--exhaustive"), read_csv(table)
    assert fast["label"] == whole["label"] == label
    assert fast["probabilities"] == pytest.approx(whole["probabilities"], abs=0.03)
    assert 3 * fast["patches_encoded"] < whole["patches_encoded"] == whole["patches"] == len(rows)
    exact = np.array([row["exact"] == "1" for row in rows])
    scores, true_scores = (np.array([float(row["score_tumor"]) for row in each]) for each in (rows, truth))
    assert exact.sum() == fast["patches_encoded"]
    assert scores[exact] == pytest.approx(true_scores[exact], abs=1e-3)
    assert exact[scores >= 0.5].all()
    inside = [np.hypot(int(row["x"]) + 32 - LESION.x, int(row["y"]) + 32 - LESION.y) < LESION.radius for row in rows]
    assert exact[inside].all() == (label == "tumor")
    assert infer(folder, slide, tmp_path)["probabilities"] == fast["probabilities"]
    assert read_csv(table) == rows
    tiles = json.loads(table.with_suffix(".geojson").read_text())["features"][: len(rows)]
    assert [tile["properties"]["measurements"]["exact"] for tile in tiles] == exact.tolist()


def test_a_lesion_that_only_the_finest_level_shows_is_found_by_the_audit(folder, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        for step, lesion in ((1, LESION), (2, None), (8, None)):
            level = np.asarray(Image.fromarray(draw_tissue(60, *SIZE, lesion)).reduce(step))
            tiff.write(level, tile=(256, 256), compression="jpeg", description="Aperio\n|MPP = 1", metadata=None)
    result = infer(folder, tmp_path / "a.svs", tmp_path)
    assert (result["label"], result["patches_encoded"]) == ("tumor", result["patches"])
    assert "the screener had missed" in result["screening"]


def test_a_small_slide_is_encoded_whole(lab, folder, scorer, tmp_path):
    result = infer(folder, lab.slide(13), tmp_path)
    assert (result["patches_encoded"], result["screening"]) == (result["patches"], "encoded whole: it is small")
    assert result["probabilities"] == pytest.approx(scorer.score(lab.slide(13)).probabilities, abs=1e-4)


def test_damage_that_is_met_is_judged_as_in_exhaustive_scoring(folder, tmp_path):
    slide = shutil.copy(folder / "tumor.svs", tmp_path / "fine.svs")
    damage_tile(slide, LESION.x // 256, LESION.y // 256)
    assert "damaged tile" in infer(folder, slide, tmp_path, status=1)["message"]
    allowed = infer(folder, slide, tmp_path, "--max-damaged", 0.05)
    assert (allowed["quality"]["damaged_patches"], allowed["patches_encoded"]) == (16, allowed["patches"])

    slide = shutil.copy(folder / "tumor.svs", tmp_path / "coarse.svs")
    damage_tile(slide, 3, 2, level=1)
    assert infer(folder, slide, tmp_path)["screening"] == "encoded whole: it has damaged tiles"


def test_each_backend_screens(folder, monkeypatch):
    device, results, downloads = run_cuda_on_host(monkeypatch), [], []
    download = device.download
    device.download = lambda array, *rest: downloads.append(array.shape) or download(array, *rest)
    for backend in ("openvino", "onnxruntime", "cuda"):
        with Scorer(folder / "fast.mil", Runtime(backend)) as scorer:
            results.append(scorer.score(folder / "tumor.svs"))
    for result in results:
        assert 3 * result.patches_encoded < result.patches
        assert result.probabilities == pytest.approx(results[0].probabilities, abs=0.01)
    assert not device.blocks
    assert (result.patches, scorer.bundle.recipe.width) not in downloads  # the estimates stay on the device
    assert "screener.onnx" in {plan.source for plan in scorer.bundle.manifest.plans}


def test_models_of_one_recipe_encode_a_patch_once(lab, folder, tmp_path, monkeypatch):
    eager = edited_bundle(lab, tmp_path / "eager.mil", calibration=Calibration(bias=[0, 0], threshold=1e-12))
    infer_batch, encoded = openvino_cpu.OpenVinoEncoder._infer, []

    def counting(self, batch):
        encoded.append(len(batch) * (batch.shape[1] == 64))
        return infer_batch(self, batch)

    with Scorer([folder / "fast.mil", eager], Runtime(precision="fp32")) as scorer:
        monkeypatch.setattr(openvino_cpu.OpenVinoEncoder, "_infer", counting)
        fast, whole = scorer.score_many([folder / "normal.svs"], tmp_path / "out")
    assert sum(encoded) == whole.patches > fast.patches_encoded
    for name, label in (("fast", "normal"), ("eager", "tumor")):
        assert [row["label"] for row in read_csv(tmp_path / "out" / name / "results.csv")] == [label]
    said = cli("mil-infer", lab.slide(12), "--model", folder / "fast.mil", "--model", eager, "--out", tmp_path).stdout
    assert [line.split(" (")[0] for line in said.splitlines()] == ["fast: slide_12: normal", "eager: slide_12: tumor"]
    assert "one name" in cli("mil-infer", lab.slide(12), "--model", eager, "--model", eager, status=2).stderr


def test_export_finds_the_runs_own_slides_but_no_test_slide_and_declines_when_they_are_too_few(lab):
    material = find_material(lab.checkpoint, None, None, None)
    assert [slide.path for slide in material.slides] == [lab.slide(number) for number in range(12)]
    assert lab.features(0) in [source.path for source in material.features]
    manifest = Bundle.open(lab.bundle).manifest
    assert manifest.screening is None
    assert "too few" in manifest.no_screener
    assert "screener.onnx" not in manifest.files


def test_mil_bench_reports_both_modes(folder, tmp_path):
    options = "--out", tmp_path, "--backend", "openvino", "--precision", "fp32", "--repeats", 1
    cli("mil-bench", folder / "normal.svs", "--model", folder / "fast.mil", *options)
    fast, whole = sorted(
        json.loads((tmp_path / "bench.json").read_text())["results"], key=lambda r: r["patches_encoded"]
    )
    assert fast["patches_encoded"] < whole["patches_encoded"] == whole["patches"]
