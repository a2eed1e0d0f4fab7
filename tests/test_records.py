"""The right patient gets the answer that stands, whatever is done to the files."""

import errno
import json
import os
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from helpers import case_of, cli, edited_bundle, read_csv, wait_for
from mil_engine import Result
from mil_engine.inputs.discover import source_of
from mil_engine.inputs.identity import Place, identify
from mil_engine.model.bundle import Bundle
from mil_engine.model.task import Calibration, Task
from mil_engine.records.database import index_path
from mil_engine.records.entry import Entry
from mil_engine.records.ledger import Ledger
from mil_engine.records.scan import Scan
from mil_engine.records.sightings import see
from station import de_identify, serving
from synthetic import Lesion, draw_tissue, write_svs


@pytest.fixture
def station(lab, tmp_path):
    """P1 has a lesion on one of its two slides, and P2 none."""
    with serving(lab.bundle, tmp_path, by_folder=True) as station:
        for name, number in {"P1/a": 12, "P1/b": 13, "P2/c": 14, "P2/d": 16}.items():
            station.drop(lab.slide(number), f"{name}.svs")
        yield station


def labels(station):
    return {name: row["label"] for name, row in station.table("cases").items()}


def infer(lab, folder, *given, status=0):
    cli("mil-infer", folder / "scans", "--model", lab.bundle, "--out", folder / "out", *given, status=status)
    path = folder / "out" / "cases.csv"
    return {row["case_id"]: row for row in read_csv(path)} if path.exists() else None


def put(lab, folder, **slides):
    for name, number in slides.items():
        (path := folder / "scans" / f"{name.replace('_', '/')}.svs").parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(lab.slide(number), path)


def test_swapped_folders_swap_their_answers_and_their_labels(lab, tmp_path):
    with serving(lab.bundle, tmp_path, by_folder=True) as station:
        station.drop(lab.slide(13), "P1/HE.svs")
        station.drop(lab.slide(12), "P2/HE.svs")
        station.review("HE", "tumor")
        for old, new in (("P1", "spare"), ("P2", "P1"), ("spare", "P2")):
            (station.slides / old).rename(station.slides / new)
        assert labels(station) == {"P1": "normal", "P2": "tumor"}
        ((path, row),) = station.table("reviews").items()
        assert (path, row["patient_id"], row["label"]) == (str(station.slides / "P2" / "HE.svs"), "P2", "tumor")


@pytest.mark.parametrize("gone", ["P2", "."])
def test_a_refiled_slide_stays_where_it_was_last_seen(station, tmp_path, gone):
    (station.slides / "P1" / "b.svs").rename(station.slides / "P2" / "b.svs")
    assert labels(station) == {"P1": "normal", "P2": "tumor"}
    (station.slides / gone).rename(tmp_path / "archive")
    assert labels(station) == {"P1": "normal", "P2": "tumor"}


def test_a_correction_is_in_every_output_with_the_models_answer_beside_it(lab, station):
    before = (station.out / "c" / "result.json").read_bytes()
    station.review("c", "tumor", reviewer="R1").raise_for_status()
    wanted = {"label": "tumor", "model_label": "normal", "reviewed_by": "R1"}.items()
    assert wanted <= station.table("results")["c"].items() and wanted <= station.table("cases")["P2"].items()
    assert wanted <= station.client.get("/slides/c").json().items()
    assert wanted <= next(job for job in station.client.get("/slides").json() if job["slide_id"] == "c").items()
    for name, at in (("results", 2), ("cases", 1)):
        wait_for(lambda name=name, at=at: wanted <= read_csv(station.out / f"{name}.csv")[at].items())
    report = (station.out / "c" / "report.html").read_text()
    assert 'positive">tumor' in report and "Corrected to tumor by R1.</b> The model says normal" in report
    given = station.slides / "P2" / "c.svs", "--model", lab.bundle, "--out", station.out
    assert "c: tumor, corrected to tumor by R1; the model: normal" in cli("mil-infer", *given).stdout
    assert (station.out / "c" / "result.json").read_bytes() == before
    cli("mil-infer", *given, "--redo")
    assert "Corrected to tumor by R1" in (station.out / "c" / "report.html").read_text()


def test_a_case_follows_its_corrected_and_its_confirmed_slides(station):
    station.review("b", "normal")
    assert labels(station)["P1"] == "normal"
    doubtful = json.loads((path := station.out / "d" / "result.json").read_text())
    path.write_text(json.dumps(doubtful | {"label": "tumor", "probabilities": {"normal": 0.4, "tumor": 0.6}}))
    assert (labels(station)["P2"], station.table("cases")["P2"]["needs_review"]) == ("", "True")
    station.review("d", "tumor")
    assert (labels(station)["P2"], station.table("cases")["P2"]["needs_review"]) == ("tumor", "False")


def test_a_review_stays_with_a_renamed_copied_or_de_identified_slide(station):
    station.review("c", "tumor")
    path = (station.slides / "P2" / "c.svs").rename(station.slides / "P2" / "new.svs")
    for change in (path.touch, lambda: de_identify(path), lambda: shutil.copy(path, path.with_stem("copy"))):
        change()
        station.settle()
        rows = station.table("results")
        assert (sorted(rows), rows["c"]["label"]) == (["a", "b", "c", "d"], "tumor")
    assert (rows["c"]["name"], rows["c"]["copies"]) == ("copy", str(path))
    assert station.table("cases")["P2"]["answer"] == "1 of 2 slides positive"


def test_a_de_identified_training_slide_is_still_a_training_slide(lab, tmp_path):
    put(lab, tmp_path, **{f"s{number}": number for number in range(10, 16)})
    for path in (tmp_path / "scans").iterdir():
        de_identify(path)
    rows = "".join(f"s{number},{'tumor' if number % 2 else 'normal'}\n" for number in range(10, 16))
    (tmp_path / "labels.csv").write_text("slide_id,label\n" + rows)
    given = "--model", lab.bundle, "--labels", tmp_path / "labels.csv", "--out", tmp_path / "v"
    assert "Leaving out 2 slides" in cli("mil-validate", tmp_path / "scans", *given).stderr


def test_two_small_biopsies_on_white_are_two_scans(scorer, tmp_path):
    paths = []
    for name, lesion in (("a", None), ("b", Lesion(250, 190, 110))):
        (tmp_path / name).mkdir()
        pixels = np.full((6144, 6144, 3), 255, np.uint8)
        pixels[2100:2484, 2100:2612] = draw_tissue(30, 512, 384, lesion)
        paths.append(write_svs(tmp_path / name / "HE.svs", pixels, downsamples=(1,), compression=None))
    assert source_of(paths[0]).file_hash() == source_of(paths[1]).file_hash()
    assert [scorer.score(path, tmp_path / "out").slide_id for path in paths] == ["HE", "HE~2"]


def test_a_file_that_is_readable_while_half_written_gets_one_result(lab, tmp_path):
    pixels = draw_tissue(13, 1024, 768, Lesion(500, 560, 120))
    with serving(lab.bundle, tmp_path) as station:
        whole = write_svs(tmp_path / "whole.svs", pixels, downsamples=(1,), compression=None).read_bytes()
        for length, label in ((len(whole) * 3 // 8, "normal"), (len(whole), "tumor")):
            (station.slides / "a.svs").write_bytes(whole[:length] + bytes(len(whole) - length))
            station.settle()
            assert {name: row["label"] for name, row in station.table("results").items()} == {"a": label}


@pytest.mark.parametrize("largest_first", [False, True])
def test_a_dicom_series_that_arrives_file_by_file_gets_one_result(lab, shared, tmp_path, largest_first):
    files = sorted((shared / "data" / "slides" / "dicom_series").iterdir(), key=os.path.getsize, reverse=largest_first)
    with serving(lab.bundle, tmp_path, by_folder=True) as station:
        for path in files:
            station.drop(path, f"P1/{path.name}")
        assert [row["status"] for row in station.table("results").values()] == ["ok"]
        assert {name: row["slides"] for name, row in station.table("cases").items()} == {"P1": "1"}


def test_a_failed_or_wrong_scan_can_be_withdrawn_with_a_reason(lab, station):
    (station.slides / "P2" / "e.svs").write_bytes(lab.slide(10).read_bytes()[:9000])
    station.drop(lab.slide(10), "P2/e_again.svs")
    station.client.post("/slides/e/dismiss", json={}).raise_for_status()
    assert labels(station)["P2"] == "" and station.review("e", kind="withdrawn").status_code == 422
    station.review("e", kind="withdrawn", note="scanned again").raise_for_status()
    assert (labels(station)["P2"], station.table("cases")["P2"]["withdrawn"]) == ("normal", "e")

    station.drop(lab.slide(8), "P1/b.svs")
    assert "several scans of one slide" in station.table("cases")["P1"]["reasons"]
    for kind, label in (("withdrawn", "normal"), ("restored", "tumor"), ("withdrawn", "normal")):
        station.review("b", kind=kind, note="another patient's").raise_for_status()
        assert labels(station)["P1"] == label
    assert (station.table("cases")["P1"]["needs_review"], station.table("results")["b"]["label"]) == ("False", "")
    station.drop(lab.slide(13), "P2/b.svs")
    assert labels(station) == {"P1": "normal", "P2": "tumor"}
    assert "withdrawn before it came to this case" in station.table("results")["b"]["message"]


def test_a_rescan_under_a_sheet_is_in_the_case_beside_the_first_scan(lab, tmp_path):
    (sheet := tmp_path / "list.csv").write_text("slide_id,case_id\na,P1\n")
    for number in (13, 12):
        put(lab, tmp_path, a=number)
        cases = infer(lab, tmp_path, "--case-sheet", sheet)
    assert [(row["case_id"], row["label"], row["slide_ids"]) for row in cases.values()] == [("P1", "tumor", "a; a~2")]


@pytest.mark.parametrize("fault", ["a column", "a full disk"])
def test_a_table_is_current_or_an_error(station, monkeypatch, fault):
    def write_bytes(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    table = station.out / "results.csv"
    wait_for(lambda: table.exists() and len(read_csv(table)) == 4)
    if fault == "a column":
        table.write_text(mine := table.read_text().replace("scored_at", "scored_at,mine"))
    else:
        monkeypatch.setattr("mil_engine.records.tables.write_bytes", write_bytes)
    station.review("c", "tumor").raise_for_status()
    assert labels(station)["P2"] == station.table("results")["c"]["label"] == "tumor"
    assert "not up to date" in wait_for(lambda: station.client.get("/health").json().get("problems"))[0]
    if fault == "a column":
        wait_for(lambda: read_csv(station.out / "cases.csv")[1]["label"] == "tumor")
        assert table.read_text() == mine
        table.unlink()
    else:
        wait_for(lambda: not list(station.out.glob("*.csv")))
        monkeypatch.undo()
    wait_for(lambda: station.client.get("/health").is_success)
    assert read_csv(table)[2]["label"] == "tumor"


def test_a_damaged_result_is_a_failure_in_its_case_and_is_kept(lab, station, tmp_path):
    (station.slides / "P1").rename(tmp_path / "archive")
    (station.out / "b" / "result.json").write_text('{"format_ver')
    assert (labels(station)["P1"], station.table("results")["b"]["status"]) == ("", "error")
    assert "result.json cannot be read" in station.client.get("/?show=failed").text
    station.drop(lab.slide(13), "P1/b.svs")
    assert labels(station)["P1"] == "tumor"
    assert (station.out / "b" / "earlier" / "damaged" / "result.json").read_text() == '{"format_ver'


def test_a_damaged_scan_record_is_flagged_until_the_slide_is_seen_again(station, tmp_path):
    (station.slides / "P1").rename(tmp_path / "archive")
    (station.out / "b" / "scan.json").write_text("{")
    assert "scan.json cannot be read" in station.table("results")["b"]["message"] and labels(station)["P1"] == "tumor"
    (tmp_path / "archive").rename(station.slides / "P1")
    assert station.table("results")["b"]["needs_review"] == "False"


def test_what_is_passed_over_keeps_its_case_from_being_negative(lab, tmp_path, monkeypatch):
    put(lab, tmp_path, P1_a=12, P2_b=14, P3_c=16, P3_shut_x=15, P4_d=10, elsewhere_e=13)
    scans, scandir = tmp_path / "scans", os.scandir
    (scans / "P1" / "more").symlink_to((scans / "elsewhere").rename(tmp_path / "elsewhere"))
    for name in ("P2/field.jpg", "P4/d_label.jpg"):
        Image.fromarray(draw_tissue(8, 1024, 768)).save(scans / name, quality=95)

    def refusing(path):
        if str(path).endswith("shut"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        cases = infer(lab, tmp_path, "--case-folder")
    assert {name: row["label"] for name, row in cases.items()} == {"P1": "", "P2": "", "P3": "", "P4": "normal"}
    assert [cases[name]["reasons"] for name in ("P1", "P2")] == ["not scored: more", "not scored: field"]
    cases = infer(lab, tmp_path, scans / "P1" / "more", scans / "P2" / "field.jpg", "--mpp", 1)
    assert [(row["label"], row["slides"]) for row in cases.values()][:3] == [
        (x, "2") for x in ("tumor", "normal", "tumor")
    ]


def test_a_case_is_a_folder_directly_under_the_scanned_one(lab, tmp_path):
    put(lab, tmp_path, P1_blockA_HE=12, P1_blockB_HE=13, P2_blockA_HE=14, loose=16)
    cases = infer(lab, tmp_path, "--case-folder")
    assert {name: row["label"] for name, row in cases.items()} == {"P1": "tumor", "P2": "normal", "loose": ""}
    assert cases["loose"]["reasons"] == "this slide is of no known case"
    cli("mil-infer", tmp_path / "scans" / "P1", "--model", lab.bundle, "--out", tmp_path / "out", "--case-folder")
    assert read_csv(tmp_path / "out" / "cases.csv") == [*cases.values()]


def test_two_models_in_one_case_are_flagged(lab, tmp_path):
    put(lab, tmp_path, P1_a=12, P1_b=14)
    assert infer(lab, tmp_path, "--case-folder")["P1"]["needs_review"] == "False"
    other = edited_bundle(lab, tmp_path / "other.mil", calibration=Calibration(bias=[1, 0], slides=9))
    cli("mil-infer", tmp_path / "scans" / "P1" / "a.svs", "--model", other, "--out", tmp_path / "out")
    assert "different models" in read_csv(tmp_path / "out" / "cases.csv")[0]["reasons"]


def test_a_case_has_its_highest_grade_or_is_flagged():
    task, fixed = Task(classes=["normal", "high", "low"], has_negative=True), ("backend", "device", "precision")
    slides = [
        Result(
            **dict.fromkeys((*fixed, "model_hash", "slide_id"), ""),
            status="ok",
            label=label,
            probabilities=dict(zip(task.classes, chances, strict=True)),
        )
        for label, chances in (("low", (0.001, 0.01, 0.989)), ("high", (0.005, 0.99, 0.005)))
    ]
    assert case_of(slides, [], task, ["normal", "low", "high"]).label == "high"
    assert case_of(slides, [], task).reasons == ["its positive slides are of different classes"]


def test_a_better_result_and_its_outputs_outlast_a_default_rerun_and_a_touch(lab, tmp_path):
    put(lab, tmp_path, a=13)
    infer(lab, tmp_path, "--exhaustive", "--ome-tiff")
    before = {name: (tmp_path / "out" / "a" / name).read_bytes() for name in ("result.json", "heatmap.ome.tif")}
    (tmp_path / "scans" / "a.svs").touch()
    infer(lab, tmp_path)
    assert before == {name: (tmp_path / "out" / "a" / name).read_bytes() for name in before}
    infer(lab, tmp_path, "--redo")
    assert tifffile.imread(tmp_path / "out" / "a" / "heatmap.ome.tif").size


def test_export_keeps_another_models_bundle_and_not_its_own(lab, tmp_path):
    out = edited_bundle(lab, tmp_path / "model.mil", calibration=Calibration(bias=[1, 0]))
    before = Bundle.open(out).hash
    for _ in range(2):
        cli("mil-export", lab.checkpoint, "--out", out, "--precision", "fp32")
        assert sorted(path.name for path in tmp_path.iterdir()) == ["model.earlier.mil", "model.mil"]
    assert Bundle.open(tmp_path / "model.earlier.mil").hash == before != Bundle.open(out).hash


def test_two_reviewers_get_different_slides_and_a_disagreement_shows_until_it_is_settled(station):
    def next_slide():
        station.client.cookies.clear()
        return station.client.get("/next").headers["location"]

    assert len({next_slide() for _ in range(4)}) == 4 and next_slide() == "/"
    station.review("c", "tumor", reviewer="R1", reviews_seen=0).raise_for_status()
    stale = station.review("c", "normal", reviewer="R2", reviews_seen=0)
    assert stale.status_code == 409 and "R1 has reviewed it" in stale.text
    station.review("c", "normal", reviewer="R2", reviews_seen=1).raise_for_status()
    station.review("c", kind="note", note="deeper levels ordered").raise_for_status()
    row = station.table("results")["c"]
    assert (row["needs_review"], row["message"]) == ("True", "reviewers disagree: R1 says tumor, R2 says normal")
    assert labels(station)["P2"] == station.table("reviews")["c"]["label"] == ""
    assert "Disputed <b>1</b>" in station.client.get("/").text
    station.review("c", "normal", reviewer="R2", settles=True).raise_for_status()
    assert (labels(station)["P2"], station.table("results")["c"]["needs_review"]) == ("normal", "False")


def test_an_uncertain_slide_has_no_label_and_a_note_alone_changes_none(station):
    station.review("b", kind="note", note="seen in passing").raise_for_status()
    station.review("c", kind="uncertain").raise_for_status()
    assert labels(station) == {"P1": "tumor", "P2": ""}
    assert [station.table("results")[name]["verdict"] for name in "bc"] == ["", "uncertain"]
    assert "Not yet reviewed <b>3</b>" in station.client.get("/").text


def test_a_review_that_is_sent_twice_is_stored_once(station):
    for note in ("lower edge", "", "lower edge"):
        assert [each["note"] for each in station.review("a", "normal", note=note).json()] == ["lower edge"]


def test_the_later_review_counts_when_summer_time_ends_between_two(station):
    (first,) = station.review("a", "tumor").json()
    assert first["reviewed_at"].endswith("+00:00")
    later = first | {"label": "normal", "reviewed_at": "2026-10-25T02:10:00+01:00"}
    reviews = [first | {"reviewed_at": "2026-10-25T02:50:00+02:00"}, later]
    (station.out / "a" / "review.json").write_text(json.dumps({"format_version": 1, "reviews": reviews}))
    assert station.table("reviews")["a"]["label"] == "normal"


def test_a_lookup_and_a_restart_read_no_other_slide_however_many_share_the_name(lab, tmp_path, monkeypatch):
    for number in range(1, 301):
        (folder := tmp_path / "out" / ("HE" + f"~{number}" * (number > 1))).mkdir(parents=True)
        place = Place(path=f"/archive/{number}/HE.svs", name="HE", content=str(number))
        (folder / "scan.json").write_text(Scan(content=place.content, places=[place]).model_dump_json())
    Ledger(tmp_path / "out").index.sweep()
    reads, read = [], Entry.read
    monkeypatch.setattr(Entry, "read", lambda folder: reads.append(folder.name) or read(folder))
    source = source_of(Path(shutil.copy(lab.slide(12), tmp_path / "HE.svs")))
    assert see(Ledger(tmp_path / "out"), source, identify(source)).slide_id == "HE~301"
    with serving(lab.bundle, tmp_path) as station:
        assert "All <b>301</b>" in station.client.get("/").text
    assert set(reads) == {"HE~301"}


@pytest.mark.parametrize("is_running", [False, True])
def test_a_broken_index_is_made_again(lab, tmp_path, is_running):
    with serving(lab.bundle, tmp_path, by_folder=True) as station:
        station.drop(lab.slide(13), "P1/a.svs")
        before = station.table("cases")
        if is_running:
            sqlite3.connect(index_path(station.out), 60).executescript("DROP TABLE lookups")
            assert station.table("cases") == before
    index_path(station.out).write_bytes(b"no database" * 999)
    with serving(lab.bundle, tmp_path) as station:
        assert station.table("cases") == before


def test_the_offline_report_names_no_folder(lab, scorer, tmp_path):
    put(lab, tmp_path, Patientname_a=13)
    scorer.score(tmp_path / "scans" / "Patientname" / "a.svs", tmp_path / "out")
    assert "Patientname" not in (tmp_path / "out" / "a" / "report.html").read_text()


def test_a_request_through_a_proxy_needs_the_token(lab, tmp_path):
    for token, statuses in ((None, [403, 403]), ("sesame", [401, 200])):
        with serving(lab.bundle, tmp_path, token) as station:
            for name in ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Via"):
                tries = ({name: "192.0.2.1"} | key for key in ({}, {"Authorization": "Bearer sesame"}))
                assert [station.client.get("/", headers=each).status_code for each in tries] == statuses
            assert station.client.get("/health", headers={"Via": "proxy"}).is_success
