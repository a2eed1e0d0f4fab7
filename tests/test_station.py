"""The review station's routes: tiles, reviews and their sheet, a slide's own µm/px, drift, and the guards on each."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from helpers import cli, edited_bundle, read_csv
from mil_engine import Result
from mil_engine.cohort.grouping import Grouping
from mil_engine.cohort.matching import match_files
from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.inputs.discover import find_slides
from mil_engine.inputs.identity import Place
from mil_engine.model.task import Calibration, Task
from mil_engine.outputs.folder import Output
from mil_engine.records.ledger import Ledger
from mil_engine.records.scan import Scan
from mil_engine.scorer import group_cases
from mil_engine.service.worklist import Query, select
from station import serving
from synthetic import draw_tissue, write_svs


@pytest.fixture
def station(lab, tmp_path):
    with serving(lab.bundle, tmp_path) as station:
        yield station


def tile(station, name, zoom, column, row):
    content = station.client.get(f"/slides/{name}/tiles/{zoom}/{column}_{row}.jpg").raise_for_status().content
    return np.asarray(Image.open(io.BytesIO(content)), int)


def labelled_files(station, folder):
    """What training would make of the sheet."""
    (folder / "reviews.csv").write_bytes(station.client.get("/reviews.csv").raise_for_status().content)
    rows = read_sheets(Sheets(folder / "reviews.csv"))
    assert not any(row.split for row in rows)
    matched = match_files(rows, find_slides([station.slides]))
    return {source.path.relative_to(station.slides).as_posix(): row.label for row, source in matched}


def test_tiles_of_real_slides_are_openslides_pixels(shared, station):
    real = shared / "data" / "slides"
    shutil.copytree(real / "dicom_series", station.slides / "series", copy_function=shutil.copyfile).chmod(0o755)
    station.drop(real / "cmu-1-small-region.svs", "cmu.svs")
    whole = openslide.OpenSlide(real / "cmu-1-small-region.svs").read_region((0, 0), 0, (2220, 2967)).convert("RGB")
    for name in ("cmu", "series"):
        for zoom, column, row in ((0, 4, 4), (0, 8, 11), (1, 2, 5), (4, 0, 0)):
            left, top, span = (each * 256 << zoom for each in (column, row, 1))
            part = whole.crop((left, top, min(left + span, 2220), min(top + span, 2967))).reduce(2**zoom)
            part.save(stream := io.BytesIO(), "JPEG", quality=90, subsampling=0)
            wanted = np.asarray(part, int)
            found = tile(station, name, zoom, column, row)
            assert found.shape == wanted.shape
            assert np.abs(found - wanted).mean() < np.abs(Image.open(stream) - wanted).mean() + (3 if zoom else 0.1)
    for absent in ("0/9_0", "0/0_12", "5/0_0", "-1/0_0", "0/-1_0", f"{10**30}/0_0", f"0/{10**30}_0"):
        assert station.client.get(f"/slides/cmu/tiles/{absent}.jpg").status_code == 404


def test_no_tile_shows_the_label_or_the_macro_image(station):
    with tifffile.TiffWriter(write_svs(station.slides / "a.svs", draw_tissue(0, 1024, 768)), append=True) as tiff:
        for name, side, kind in (("label", 128, 1), ("macro", 64, 9)):
            green = np.full((side * 3 // 4, side, 3), (0, 255, 0), np.uint8)
            tiff.write(green, description=f"Aperio\n{name} {side}", subfiletype=kind, metadata=None)
    station.settle()
    assert set(openslide.OpenSlide(station.slides / "a.svs").associated_images) == {"label", "macro"}
    statuses = [station.client.get(f"/slides/a/tiles/{zoom}/0_0.jpg").status_code for zoom in range(6)]
    assert statuses == [200, 200, 200, 404, 404, 404]
    assert min(tile(station, "a", zoom, 0, 0)[..., 2].min() for zoom in range(3)) > 50


def test_a_slide_is_found_within_the_scan_folder_and_never_read_outside_it(lab, station, tmp_path):
    shutil.copy(lab.slide(13), tmp_path / "private.svs")
    station.jobs.scorer.score(tmp_path / "private.svs", station.out)
    station.drop(lab.slide(12), "a.svs")
    (station.slides / "done").mkdir()
    (station.slides / "a.svs").rename(station.slides / "done" / "a.svs")
    (station.slides / "private.svs").symlink_to(tmp_path / "private.svs")
    assert "cannot be shown.</b>" not in station.client.get("/slides/a/view").text
    assert tile(station, "a", 2, 0, 0).shape == (192, 256, 3)
    assert "outside the scan folder" in station.client.get("/slides/private/view").text
    assert station.client.get("/slides/private/tiles/0/0_0.jpg").status_code == 404
    assert station.client.post("/slides/private/retry", json={}).status_code == 404
    (station.out / "private").rename(tmp_path / "elsewhere")
    (station.out / "private").symlink_to(tmp_path / "elsewhere")
    assert station.review("private", "normal").status_code == station.review("%2e%2e", "normal").status_code == 404


def test_features_have_a_page_without_tiles(lab, station):
    np.save(station.slides / "bare.npy", np.ones((9, 512), np.float32))
    for path in (lab.features(13), station.slides / "bare.npy"):
        name = station.jobs.scorer.score(path, station.out).slide_id
        assert "scored from a feature file" in station.client.get(f"/slides/{name}/view").text


def test_every_new_route_is_guarded(lab, tmp_path):
    with serving(lab.bundle, tmp_path, token="sesame") as station:
        station.drop(lab.slide(13), "a.svs")
        before, client, key = sorted(station.out.glob("a/*")), station.client, {"Authorization": "Bearer sesame"}
        for path in ("/next", "/reviews.csv", "/cases.csv", "/slides/a/view", "/slides/a/tiles/0/0_0.jpg"):
            assert client.get(path).status_code == 401
        for action in ("reviews", "retry", "dismiss"):
            tries = {}, key | {"Origin": "http://elsewhere.example"}, key | {"Host": "elsewhere.example"}
            sent = (client.post(f"/slides/a/{action}", json={"label": "normal"}, headers=each) for each in tries)
            assert [answer.status_code for answer in sent] == [401, 403, 400]
        assert sorted(station.out.glob("a/*")) == before
        refused = client.get("/", headers={"Accept": "text/html"})
        assert "<h1>Unauthorized" in refused.text and "Basic" in refused.headers["WWW-Authenticate"]


def test_the_sheet_is_read_as_it_is_with_namesakes_and_notes_that_repeat(lab, station, tmp_path):
    names = (
        "x/HE.svs",
        "y/HE.svs",
        "y/HE.tif",
        "z/HE.svs",
        "=Müller, 1.svs",
        "v~2.svs",
        *(f"s{n}.svs" for n in range(6)),
    )
    for number, name in enumerate(names):
        station.drop(lab.slide(number), name)
    wanted = {}
    for notes in (["test"] * 12, [f"block {n // 2}, deeper\nlevel" for n in range(12)], ["held out", ""] * 6):
        for name, result, note in zip(names, reversed(station.results()), notes, strict=True):
            if name != "z/HE.svs":
                wanted[name] = "normal" if wanted.get(name, result.label) == "tumor" else "tumor"
                station.review(result.slide_id, wanted[name], note=note, reviewer="Train").raise_for_status()
        assert labelled_files(station, tmp_path) == wanted


def test_a_label_never_passes_to_the_slide_that_took_its_name(lab, station, tmp_path):
    station.drop(lab.slide(13), "scan.svs")
    station.review("scan", "tumor")
    assert labelled_files(station, tmp_path) == {"scan.svs": "tumor"}
    shutil.copyfile(lab.slide(12), station.slides / "scan.svs")
    assert labelled_files(station, tmp_path) == {}
    station.settle()
    station.review("scan~2", "normal")
    assert labelled_files(station, tmp_path) == {"scan.svs": "normal"}
    assert [row["reviewer_label"] for row in read_csv(tmp_path / "reviews.csv")] == ["tumor", "normal"]


def test_a_label_never_passes_to_a_namesake_when_its_own_slide_is_gone(lab, station, tmp_path):
    station.drop(lab.slide(13), "x/HE.svs")
    station.drop(lab.slide(12), "y/HE.svs")
    station.review("HE", "tumor")
    (station.slides / "x" / "HE.svs").unlink()
    assert labelled_files(station, tmp_path) == {}


def test_a_renamed_slide_is_still_shown_and_its_label_follows_it(lab, station, tmp_path):
    for name, number, label in (("a", 12, "normal"), ("b", 13, "tumor"), ("typo", 14, "tumor")):
        station.drop(lab.slide(number), f"{name}.svs")
        station.review(name, label)
    before = tile(station, "a", 2, 0, 0)
    for old, new in (("typo", "c"), ("a", "spare"), ("b", "a"), ("spare", "b")):
        (station.slides / f"{old}.svs").rename(station.slides / f"{new}.svs")
    station.settle()
    assert labelled_files(station, tmp_path) == {"a.svs": "tumor", "b.svs": "normal", "c.svs": "tumor"}
    assert (tile(station, "a", 2, 0, 0) == before).all()
    assert "cannot be shown.</b>" not in station.client.get("/slides/typo/view").text
    assert sorted(station.table("results")) == ["a", "b", "typo"]
    station.review("typo", "normal")
    assert labelled_files(station, tmp_path)["c.svs"] == "normal"
    assert len(read_csv(tmp_path / "reviews.csv")) == 3


def test_a_negative_slides_page_gives_no_sizes(lab, station, tmp_path):
    strict = edited_bundle(lab, tmp_path / "m.mil", calibration=Calibration(bias=[40, 0]))
    cli("mil-infer", lab.slide(13), "--model", strict, "--out", station.out)
    page = station.client.get(f"/slides/{lab.slide(13).stem}/view").text
    assert "Agree: normal" in page and " patches</b>" in page and "&nbsp;mm" not in page


def test_training_and_validation_take_the_sheet(lab, station, tmp_path):
    for number in range(12, 18):
        station.drop(lab.slide(number), f"{number}/HE.svs")
    for result in station.results():
        station.review(result.slide_id, result.label, note="seen")
    (tmp_path / "reviews.csv").write_bytes(station.client.get("/reviews.csv").content)
    given = "--labels", tmp_path / "reviews.csv", "--out"
    cli("mil-validate", station.slides, "--model", lab.bundle, *given, tmp_path / "v")
    cli("mil-train", "extract", station.slides, "--encoder", lab.bundle, "--out", tmp_path / "f")
    cli("mil-train", "evaluate", lab.checkpoint, "--features", tmp_path / "f", *given, tmp_path / "e")
    for name in "ve":
        metrics = json.loads((tmp_path / name / "metrics.json").read_text())
        assert (metrics["slides"], metrics["accuracy"]) == (6, 1)


def test_a_subtyping_model_has_no_positives_and_one_probability_column(lab, scorer, tmp_path):
    scorer.score(lab.slide(13), tmp_path / "out")
    bundle = edited_bundle(lab, tmp_path / "m.mil", task=Task(classes=["A", "B"], has_negative=False), checked=None)
    with serving(bundle, tmp_path) as station:
        station.client.get("/reviews.csv")
        page = station.client.get("/").text
    assert "probability of<br>B" in page and "Scored for other classes" in page and "Positive <b>" not in page
    assert 'class="label positive">tumor' in page


def test_pages_of_the_worklist_hold_each_slide_once_and_keep_cases_together(lab, tmp_path):
    group_cases(lab.bundle, Output(tmp_path), Grouping(pattern="(.*)_"), [])
    ledger, cases = Ledger(tmp_path), {f"{number // 7}_{number}": str(number // 7) for number in range(250)}
    for name in sorted(cases, key=lambda name: name[::-1]):
        ledger.save(name, Scan(content=name, places=[Place(path=f"/{name}.svs", name=name, content=name)]))
    ledger.index.judge()
    pages = [select(ledger.index, Query(offset=offset)).groups for offset in (0, 100, 200, 300)]
    assert [sum(len(group) for _, group in page) for page in pages] == [100, 100, 50, 0]
    rows = [(case.case_id, entry.slide_id) for page in pages for case, group in page for entry in group]
    assert sorted(rows) == sorted((case, name) for name, case in cases.items())
    assert len(list(groupby(case for case, _ in rows))) == 36


def test_classes_that_start_like_a_formula_come_back_as_they_were(lab, tmp_path):
    bundle = edited_bundle(lab, tmp_path / "m.mil", task=Task(classes=["-ve", "+ve"], has_negative=True))
    with serving(bundle, tmp_path) as station:
        station.drop(lab.slide(13), "a.svs")
        station.review("a", "-ve", note="=1+1")
        assert labelled_files(station, tmp_path) == {"a.svs": "-ve"}
    assert read_csv(tmp_path / "reviews.csv")[0]["note"] == "'=1+1"


def test_no_review_is_lost_to_another_to_a_new_model_or_to_a_damaged_file(lab, station, tmp_path):
    station.drop(lab.slide(12), "a.svs")
    assert station.review("a", "other").status_code == station.review("a", "tumor", note="x" * 2001).status_code == 422
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda note: station.review("a", "normal", note=note), "abcdefgh"))
    eager = edited_bundle(lab, tmp_path / "eager.mil", calibration=Calibration(bias=[0, 0], threshold=1e-12))
    cli("mil-infer", station.slides, "--model", eager, "--out", station.out)
    assert sorted(each["note"] for each in station.client.get("/slides/a/reviews").json()) == list("abcdefgh")
    assert ",normal,,agreed,normal," in station.client.get("/reviews.csv").text
    for content in ("{", json.dumps({"format_version": 3})):
        (station.out / "a" / "review.json").write_text(content)
        assert station.review("a", "tumor").status_code == station.client.get("/reviews.csv").status_code == 500
        assert "review.json" in station.client.get("/").text
        assert (station.out / "a" / "review.json").read_text() == content


def test_a_slides_own_scale_and_a_dismissal_outlast_the_watcher_and_a_restart(lab, tmp_path):
    with serving(lab.bundle, tmp_path) as station:
        for name, seed in (("a", 12), ("b", 14)):
            write_svs(station.slides / f"{name}.svs", draw_tissue(seed, 1024, 768), mpp=None)
        station.settle()
        assert [station.client.post("/slides/a/retry", json={"mpp": mpp}).status_code for mpp in (500, 1)] == [422, 202]
        station.client.post("/slides/b/dismiss", json={}).raise_for_status()
        station.settle()
        assert station.client.post("/slides/a/dismiss", json={}).status_code == 409
    (station.slides / "a.svs").touch()
    with serving(lab.bundle, tmp_path) as station:
        station.settle()
        result = Result.stored(station.out / "a")
        assert (result.label, result.mpp, result.mpp_assumed, station.jobs.unsaved) == ("normal", 1, True, {})
        assert "Failed <b>0</b>" in station.client.get("/").text
    cli("mil-infer", station.slides, "--model", lab.bundle, "--out", station.out, "--mpp", 0.5)
    assert [Result.stored(station.out / name).mpp for name in "ab"] == [1, 0.5]


def test_drift_comes_from_the_stored_results_and_a_lost_folder_shows_in_health(lab, scorer, tmp_path):
    results = list(scorer.score_many(map(lab.slide, (12, 13, 14, 16)), tmp_path / "out"))
    with serving(lab.bundle, tmp_path) as station:

        def gauges():
            station.client.get("/reviews.csv")  # which waits until all results are read
            families = text_string_to_metric_families(station.client.get("/metrics").text)
            return {sample.name: sample.value for family in families for sample in family.samples}

        found = gauges()
        assert (found["slidemil_recent_slides"], found["slidemil_recent_positive_share"]) == (4, 0.25)
        assert found["slidemil_recent_needs_review_share"] == np.mean([each.quality.needs_review for each in results])
        assert found["slidemil_recent_distance"] == pytest.approx(np.median([r.quality.distance for r in results]))
        station.slides.rmdir()
        health = station.client.get("/health")
        assert (health.status_code, health.json()["problems"]) == (503, ["the scan folder cannot be read"])
        assert (found["slidemil_scan_folder_up"], gauges()["slidemil_scan_folder_up"]) == (1, 0)
        station.slides.mkdir()
        assert station.client.get("/health").json() == {"status": "ok"}
