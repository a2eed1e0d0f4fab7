"""Hot regions and their sizes, and the outputs that carry them."""

import json
import shutil
import sys

import highdicom as hd
import numpy as np
import pydicom
import pytest
from scipy import ndimage

from helpers import cli, edited_bundle, read_csv
from mil_engine import Scorer
from mil_engine.backends.base import HeadOutputs
from mil_engine.inputs.discover import find_slides
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.task import Calibration, Task
from mil_engine.scoring.model import Evidence
from mil_engine.scoring.regions import extent, find_regions

ROWS, COLUMNS = np.indices((60, 80))


def regions_of(scores, step=200):
    """Of patches of 0.1 mm. NaN is glass."""
    coords = np.rint(np.argwhere(~np.isnan(scores))[:, ::-1] * step).astype(int)
    return find_regions(Layout(coords, round(step), 100 / step), scores[~np.isnan(scores)].astype(np.float32))


@pytest.mark.parametrize(("lesion", "rest"), [((0.9, 1), (1, 30)), ((8, 1), (1.5, 4))], ids=["timid", "eager"])
def test_a_lesion_is_one_region_whether_the_model_misses_half_of_it_or_fires_beside_it(lesion, rest):
    rng, inside = np.random.default_rng(0), np.hypot(ROWS - 30, COLUMNS - 30) < 6
    found = []
    for _ in range(10):
        scores = np.where(inside, rng.beta(*lesion, inside.shape), rng.beta(*rest, inside.shape))
        regions = regions_of(scores)
        assert ndimage.label(scores >= 0.5)[1] > 3
        assert set(np.flatnonzero(scores >= 0.5)) <= set(np.concatenate([region.rows for region in regions]))
        found.append(list(extent(regions).values()))
    assert np.median(found, axis=0) == pytest.approx([inside.sum() / 100, 1.2], rel=0.15)


def test_lesions_apart_or_across_glass_stay_apart_and_a_scattered_patch_is_listed_last():
    scores = np.full(ROWS.shape, 0.02)
    scores[10:20, 10:20] = scores[10:16, 24:30] = scores[10:14, 31:35] = 0.9
    scores[:, 30], scores[50, 50] = np.nan, 1
    regions = regions_of(scores)
    assert [region.counts for region in regions] == [True, True, True, False]
    assert [region.area_mm2 for region in regions] == pytest.approx([1, 0.36, 0.16, 0.01], abs=0.041)


def test_a_lone_patch_a_whole_slide_and_a_winding_band_have_their_sizes():
    lone = np.where((ROWS == 5) & (COLUMNS == 5), 0.9, 0)
    assert extent(regions_of(lone)) == {"area_mm2": 0.01, "largest_region_mm": 0.1}
    assert regions_of(lone / 2) == []
    assert extent(regions_of(np.full((1, 1), 0.9))) == {"area_mm2": 0.01, "largest_region_mm": 0.1}
    assert extent(regions_of(np.full((3, 700), 0.9), 64.45)) == pytest.approx(
        {"area_mm2": 21, "largest_region_mm": 70}, rel=0.001
    )
    band = (ROWS % 8 < 3) | ((COLUMNS < 3) & (ROWS % 16 < 8)) | ((COLUMNS > 76) & (ROWS % 16 >= 8))
    assert len(regions_of(band * 0.9)) == 1


def annotations(folder):
    features = json.loads((folder / "patches.geojson").read_text())["features"]
    return [each["properties"] for each in features if each["properties"]["objectType"] == "annotation"]


def test_the_sizes_and_thresholds_are_in_the_result_and_a_table_that_excel_reads(lab, scorer, tmp_path):
    (tmp_path / "results.csv").write_text("slide_id,status,label,needs_review,patches,seconds,message,model_hash\n")
    result = scorer.score(shutil.copy(lab.slide(13), tmp_path / "Zoë.svs"), tmp_path)
    radius = lab.lesions["slide_13"].radius / 1000
    assert result.largest_region_mm == pytest.approx(2 * radius, abs=0.13)
    assert np.pi * (radius - 0.032) ** 2 < result.area_mm2 < np.pi * (radius + 0.064) ** 2
    assert annotations(tmp_path / "Zoë")[0]["measurements"]["diameter_mm"] == result.largest_region_mm
    assert (tmp_path / "results.csv").read_bytes().startswith(b"\xef\xbb\xbfslide_id")
    (row,) = read_csv(tmp_path / "results.csv")
    assert (row["slide_id"], row["threshold"], row["rule_in_threshold"]) == ("Zoë", "0.5", "")
    assert (float(row["area_mm2"]), float(row["largest_region_mm"])) == (result.area_mm2, result.largest_region_mm)


def test_a_region_of_guesses_alone_is_no_finding_and_a_peak_is_an_encoded_patch():
    scores, exact = np.zeros((20, 1), np.float32), np.arange(20) == 3
    scores[[2, 3, 15], 0] = 0.9, 0.7, 0.8
    layout, task = Layout(np.arange(20)[:, None] * [100, 0], 100, 1), Task(classes=["a", "b"], has_negative=True)
    (region,) = Evidence(task, HeadOutputs(None, scores, scores[:, 0], None), layout, None, exact).regions["b"]
    assert (region.rows.tolist(), region.peak) == ([2, 3], 3)


def test_a_negative_slide_and_a_subtype_get_no_size(lab, tmp_path):
    timid = edited_bundle(lab, tmp_path / "timid.mil", calibration=Calibration(bias=[1000, 0]))
    with Scorer(timid) as scorer:
        result = scorer.score(lab.slide(13), tmp_path)
    assert (result.label, result.area_mm2, result.largest_region_mm) == ("normal", None, None)
    assert annotations(tmp_path / "slide_13")
    assert "tumor" not in json.dumps(annotations(tmp_path / "slide_13"))
    assert Evidence(Task(classes=["a", "b"], has_negative=False), None, Layout(None, 1, 1), None).extent("a") == {}


def test_a_dicom_segmentation_reads_back_in_place(lab, shared, tmp_path):
    series = shutil.copytree(
        shared / "data" / "slides" / "dicom_series", tmp_path / "in" / "s", copy_function=shutil.copyfile
    )
    series.chmod(0o755)
    scan = pydicom.dcmread(path := max(series.iterdir(), key=lambda path: path.stat().st_size))
    given = tmp_path / "in", lab.slide(12), "--model", lab.bundle, "--out", (out := tmp_path / "in" / "out")
    cli("mil-infer", *given)
    cli("mil-infer", *given, "--dicom")
    assert [each.parent.name for each in out.glob("*/heatmap.dcm")] == ["s"]
    assert len(find_slides([tmp_path / "in"])) == 1
    (origin,) = scan.TotalPixelMatrixOriginSequence
    origin.XOffsetInSlideCoordinateSystem, origin.YOffsetInSlideCoordinateSystem = 20, 41.5
    scan.ImageOrientationSlide = [0, -1, 0, -1, 0, 0]
    scan.save_as(path)
    cli("mil-infer", *given, "--dicom")

    stored = hd.seg.segread(out / "s" / "heatmap.dcm")
    assert (stored.FrameOfReferenceUID, stored.StudyInstanceUID) == (scan.FrameOfReferenceUID, scan.StudyInstanceUID)
    assert stored.get_segment_description(1).segment_label == "tumor"
    scores, rows = stored.get_total_pixel_matrix()[..., 0], read_csv(out / "s" / "patches.csv")
    x, y, size, wanted = np.array([[row[name] for name in ("x", "y", "size", "score_tumor")] for row in rows], float).T
    assert wanted.std() > 0.02
    to_stored = hd.spatial.ImageToImageTransformer.for_images(
        scan, stored, for_total_pixel_matrix_from=True, for_total_pixel_matrix_to=True
    )
    for inset in (1, size - 1):
        column, row = to_stored(np.c_[x + inset, y + inset]).astype(int).T
        assert scores[row, column] == pytest.approx(wanted, abs=1 / 255)


def test_dicom_without_its_extra_says_what_to_install(lab, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "highdicom", None)
    said = cli("mil-infer", lab.slide(12), "--model", lab.bundle, "--out", tmp_path, "--dicom", status=2).stderr
    assert "'.[dicom]'" in said
