"""The shortcut from slide to result, on drawn slides that are large enough for it."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import tifffile
from PIL import Image

from helpers import cli, damage_tile, edited_bundle, read_csv
from host_gpu import run_cuda_on_host
from mil_engine import Runtime, Scorer
from mil_engine.backends import openvino_cpu
from mil_engine.core.errors import UsageError
from mil_engine.model.bundle import Bundle
from mil_engine.model.task import Calibration
from mil_engine.outputs.pictures import BAR_PX, Heatmap
from synthetic import Lesion, draw_tissue, write_svs

SIZE = 3840, 2880
LESION = Lesion(2000, 1200, 330)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("screening")
    for name, lesion in (("normal", None), ("tumor", LESION)):
        write_svs(folder / f"{name}.svs", draw_tissue(60, *SIZE, lesion), downsamples=(1, 2, 8))
    return folder


@pytest.fixture
def infer(lab, tmp_path):
    def run(slide, *options, status=0):
        done = cli("mil-infer", slide, "--model", lab.bundle, "--out", tmp_path, "--json", *options, status=status)
        return json.loads(done.stdout)

    return run


@pytest.mark.parametrize("label", ["normal", "tumor"])
def test_a_slide_gets_the_exhaustive_answer_and_sizes_from_a_part_of_its_patches(folder, infer, tmp_path, label):
    slide, table = folder / f"{label}.svs", tmp_path / label / "patches.csv"
    fast, rows = infer(slide), read_csv(table)
    tiles = json.loads(table.with_suffix(".geojson").read_text())["features"][: len(rows)]
    assert "a round lesion of 0.55 mm" in fast["screening"]
    assert "a round lesion of 0.55 mm" in table.with_name("report.html").read_text()
    whole, truth = infer(slide, "--exhaustive"), read_csv(table)
    assert fast["label"] == whole["label"] == label
    assert (fast["promise_mm"], whole["promise_mm"], whole["probability_error"]) == (0.55, 0, 0)
    assert fast["probabilities"] == pytest.approx(whole["probabilities"], abs=fast["probability_error"])
    assert (fast["largest_region_mm"] or 0) == pytest.approx(whole["largest_region_mm"] or 0, rel=0.1)
    assert 3 * fast["patches_encoded"] < whole["patches_encoded"] == whole["patches"] == len(rows)
    exact = np.array([row["exact"] == "1" for row in rows])
    scores, true_scores = (np.array([float(row["score_tumor"]) for row in each]) for each in (rows, truth))
    assert exact.sum() == fast["patches_encoded"]
    assert scores[exact] == pytest.approx(true_scores[exact], abs=1e-3)
    assert [tile["properties"]["measurements"]["exact"] for tile in tiles] == exact.tolist()
    assert infer(slide, "--redo")["probabilities"] == fast["probabilities"]
    assert read_csv(table) == rows


@pytest.mark.parametrize("place", [(1100, 1000), (1900, 1530), (2460, 1290)])
def test_a_lesion_of_the_promised_width_that_no_coarse_level_shows_is_found(infer, tmp_path, place):
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        for step, lesion in ((1, Lesion(*place, 275)), (2, None), (8, None)):
            level = np.asarray(Image.fromarray(draw_tissue(60, *SIZE, lesion)).reduce(step))
            tiff.write(level, tile=(256, 256), compression="jpeg", description="Aperio\n|MPP = 1", metadata=None)
    result = infer(tmp_path / "a.svs")
    assert result["label"] == "tumor"
    assert result["largest_region_mm"] == pytest.approx(0.55, abs=0.2)
    assert result["promise_mm"] == 0.55  # so it was not encoded whole


def test_a_stored_result_stands_while_it_promises_as_much_as_is_asked(folder, infer, tmp_path):
    slide = folder / "normal.svs"
    wide, usual = infer(slide, "--lesion-mm", 0.56), infer(slide)
    assert (wide["promise_mm"], usual["promise_mm"]) == (0.56, 0.55)
    assert infer(slide, "--lesion-mm", 2) == usual
    whole = infer(slide, "--exhaustive")
    assert infer(slide) == whole != usual
    assert infer(slide, "--redo")["probabilities"] == usual["probabilities"]
    (kept,) = tmp_path.glob("normal/earlier/*/result.json")
    assert json.loads(kept.read_text()) == whole
    (row,) = read_csv(tmp_path / "results.csv")
    assert (row["promise_mm"], float(row["probability_error"])) == ("0.55", usual["probability_error"])
    infer(slide, "--redo", "--lesion-mm", 0.56)
    assert json.loads(kept.read_text()) == whole and len([*tmp_path.glob("normal/earlier/*")]) == 2
    for width in (float("nan"), 0, 550):
        with pytest.raises(UsageError, match="in millimetres"):
            Runtime(lesion_mm=width)


def test_a_small_slide_is_encoded_whole(lab, infer):
    result = infer(lab.slide(13))
    assert (result["patches_encoded"], result["promise_mm"]) == (result["patches"], 0)
    assert result["screening"] == "It was encoded whole, since it is small."


def test_damage_that_is_met_is_judged_as_in_exhaustive_scoring(folder, infer, tmp_path):
    slide = shutil.copy(folder / "tumor.svs", tmp_path / "fine.svs")
    damage_tile(slide, LESION.x // 256, LESION.y // 256)
    assert "damaged tile" in infer(slide, status=1)["message"]
    allowed = infer(slide, "--max-damaged", 0.05)
    assert (allowed["quality"]["damaged_patches"], allowed["patches_encoded"]) == (16, allowed["patches"])

    slide = shutil.copy(folder / "tumor.svs", tmp_path / "coarse.svs")
    damage_tile(slide, 3, 2, level=1)
    assert infer(slide)["screening"] == "It was encoded whole, since it has damaged tiles."


def test_each_backend_takes_the_shortcut(lab, folder, monkeypatch):
    device, results, downloads = run_cuda_on_host(monkeypatch), [], []
    download = device.download
    device.download = lambda array, *rest: downloads.append(array.shape) or download(array, *rest)
    for backend in ("openvino", "onnxruntime", "cuda"):
        with Scorer(lab.bundle, Runtime(backend, "fp32")) as scorer:
            results.append(scorer.score(folder / "tumor.svs"))
    for result in results:
        assert 3 * result.patches_encoded < result.patches
        assert result.probabilities == pytest.approx(results[0].probabilities, abs=0.01)
    assert not device.blocks
    assert (result.patches, scorer.bundle.recipe.width) not in downloads  # the whole bags stay on the device


def test_models_of_one_recipe_encode_a_patch_once(lab, folder, tmp_path, monkeypatch):
    eager = edited_bundle(lab, tmp_path / "eager.mil", calibration=Calibration(bias=[0, 0], threshold=1e-12))
    infer_batch, encoded = openvino_cpu.OpenVinoEncoder._infer, []

    def counting(self, batch):
        encoded.append(len(batch))
        return infer_batch(self, batch)

    with Scorer([lab.bundle, eager], Runtime(precision="fp32")) as scorer:
        monkeypatch.setattr(openvino_cpu.OpenVinoEncoder, "_infer", counting)
        first, second = scorer.score_many([folder / "normal.svs"], tmp_path / "out")
    assert sum(encoded) == (first.patch_map.exact | second.patch_map.exact).sum()
    for name, label in (("model", "normal"), ("eager", "tumor")):
        assert [row["label"] for row in read_csv(tmp_path / "out" / name / "results.csv")] == [label]
    said = cli("mil-infer", lab.slide(12), "--model", lab.bundle, "--model", eager, "--out", tmp_path).stdout
    assert [line.split(" (")[0] for line in said.splitlines()] == ["model: slide_12: normal", "eager: slide_12: tumor"]
    assert "one name" in cli("mil-infer", lab.slide(12), "--model", eager, "--model", eager, status=2).stderr


def test_a_stored_bundle_that_holds_a_screener_keeps_its_hash_and_takes_the_shortcut(lab, folder, scorer, tmp_path):
    trial = {"slides": 3, "same_labels": 3, "probability_error": 0.0012, "encoded_share": 0.125}
    screening = {"px": 16, "share": 0.02, "miss_rate": 1e-05, "score_error": 1.0, "trial": trial}
    files = Bundle.open(lab.bundle).manifest.files | {"screener.onnx": "0" * 64}
    stored = edited_bundle(lab, tmp_path / "stored.mil", screening=screening, files=files)
    hashed = Bundle.open(stored).manifest.model_dump_json(include={"screening"})
    assert hashed.startswith('{"screening":{"px":16,"share":0.02,"miss_rate":0.00001,"score_error":1.0,"trial":{')
    with Scorer(stored, Runtime(precision="fp32")) as old:
        assert old.score(folder / "tumor.svs").probabilities == scorer.score(folder / "tumor.svs").probabilities


def test_the_heatmap_is_drawn_when_asked_for_and_leaves_cold_tissue_as_it_is(folder, scorer):
    with mock.patch.object(Heatmap, "png", autospec=True, side_effect=Heatmap.png) as drawing:
        patches = scorer.score(folder / "tumor.svs").patch_map
        assert not drawing.called
        picture = np.asarray(patches.heatmap, int)[:-BAR_PX]
    tissue = np.asarray(Image.fromarray(draw_tissue(60, *SIZE, LESION)).resize(picture.shape[1::-1]), int)
    change = np.abs(picture - tissue).mean(axis=2)
    x, y = (round(each * picture.shape[1] / SIZE[0]) for each in (LESION.x, LESION.y))
    assert change[y - 20 : y + 20, x - 320 : x - 280].mean() < 15 < 40 < change[y - 20 : y + 20, x - 20 : x + 20].mean()


def test_mil_bench_reports_both_modes(lab, folder, tmp_path):
    options = "--out", tmp_path, "--backend", "openvino", "--precision", "fp32", "--repeats", 1
    cli("mil-bench", folder / "normal.svs", "--model", lab.bundle, *options)
    fast, whole = sorted(
        json.loads((tmp_path / "bench.json").read_text())["results"], key=lambda r: r["patches_encoded"]
    )
    assert fast["patches_encoded"] < whole["patches_encoded"] == whole["patches"]
