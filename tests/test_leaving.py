"""No case turns negative in silence because a slide has left it, or because a record went missing."""

import errno
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from helpers import cli, read_csv, wait_for
from mil_engine.inputs.identity import identify
from mil_engine.records.entry import Entry
from station import serving
from synthetic import draw_tissue, write_svs


@pytest.fixture
def station(lab, tmp_path):
    with serving(lab.bundle, tmp_path, by_folder=True) as station:
        for name, number in {"P1/a": 12, "P1/b": 13, "P2/c": 14}.items():
            station.drop(lab.slide(number), f"{name}.svs")
        yield station


def answer(station, case="P1"):
    row = station.table("cases")[case]
    return row["label"], row["needs_review"] == "True"


@pytest.mark.parametrize(("to", "label"), [("P2/b.svs", "normal"), ("loose.svs", "")])
def test_a_case_that_a_positive_slide_has_left_needs_review_until_that_is_confirmed(station, to, label):
    (station.slides / "P1" / "b.svs").rename(station.slides / to)
    assert answer(station) == (label, True)
    assert "Confirm that it has left P1" in station.client.get("/slides/b/view").text
    station.review("b", kind="withdrawn", case_id="P1", note="misfiled").raise_for_status()
    assert answer(station) == ("normal", False)
    assert [station.table("results")["b"][name] for name in ("label", "needs_review")] == ["tumor", "False"]


def test_an_archived_case_keeps_a_slide_that_has_a_copy_elsewhere(lab, station, tmp_path):
    station.drop(lab.slide(13), "teaching/b.svs")
    (station.slides / "P1").rename(tmp_path / "archive")
    assert answer(station) == answer(station, "teaching") == ("tumor", True)


def test_a_vanished_scan_folder_leads_to_no_search_of_its_parent(station, tmp_path):
    (station.slides / "P1" / "b.svs").rename(tmp_path / "b.svs")
    station.slides.rename(tmp_path / "last year")
    assert answer(station) == ("tumor", False)


def test_a_changed_sheet_moves_no_slide_in_silence(lab, tmp_path):
    def cases(rows):
        (sheet := tmp_path / "list.csv").write_text("slide_id,case_id\n" + rows)
        cli("mil-infer", tmp_path / "scans", "--model", lab.bundle, "--out", tmp_path / "out", "--case-sheet", sheet)
        return {row["case_id"]: (row["label"], row["needs_review"]) for row in read_csv(tmp_path / "out" / "cases.csv")}

    (tmp_path / "scans").mkdir()
    for name, number in (("a", 12), ("b", 13), ("x", 14)):
        shutil.copy(lab.slide(number), tmp_path / "scans" / f"{name}.svs")
    assert cases("a,P1\nb,P1\nx,P0\n")["P1"] == ("tumor", "False")
    assert cases("a,P1\nb,P1\nx,P2\n")["P2"] == ("normal", "False")
    (tmp_path / "scans" / "x.svs").unlink()
    found = cases("a,P1\nx,P3\n")
    assert (found["P1"], found["P3"]) == (("", "True"), ("normal", "True"))


def test_a_withdrawal_does_not_follow_a_loose_slide_into_a_case(lab, station):
    station.drop(lab.slide(15), "loose.svs")
    station.review("loose", kind="withdrawn", note="whose?").raise_for_status()
    (station.slides / "loose.svs").rename(station.slides / "P2" / "d.svs")
    assert answer(station, "P2") == ("tumor", True)


@pytest.mark.parametrize("what", ["a link out", "a broken link", "a second picture"])
def test_what_cannot_be_read_keeps_a_case_open_on_every_look(lab, station, what):
    if what == "a second picture":
        Image.fromarray(draw_tissue(1, 64, 64)).save(station.slides / "P2" / "c-2.jpg")
    else:
        (station.slides / "P2" / "a.svs").symlink_to(lab.slide(15) if what == "a link out" else "nowhere")
    assert {answer(station, "P2") for _ in range(4)} == {("", True)}


def test_two_reviewers_without_names_are_two(station):
    for label, browser in (("normal", "one"), ("tumor", "one"), ("normal", "two")):
        assert station.table("results")["c"]["verdict"] != "disputed"
        station.review("c", label, browser=browser).raise_for_status()
    assert answer(station, "P2") == ("", True)


def test_a_copy_of_a_result_folder_can_be_made_and_removed(station):
    station.review("c", "tumor").raise_for_status()
    with (writing := station.jobs.keepers[0].ledger.writing)():
        shutil.copytree(station.out / "c", station.out / "c_backup")
    assert sorted(station.table("results")) == ["a", "b", "c"]
    with writing():
        shutil.rmtree(station.out / "c")
    assert station.table("results")["c_backup"]["label"] == answer(station, "P2")[0] == "tumor"


def test_a_result_of_an_unknown_version_fails_alone(station):
    (path := station.out / "c" / "result.json").write_text(
        json.dumps(json.loads(path.read_text()) | {"format_version": 99})
    )
    assert (answer(station), answer(station, "P2")) == (("tumor", False), ("", True))
    assert "upgrade SlideMIL" in station.table("results")["c"]["message"]


def test_a_slide_that_cannot_be_recorded_leaves_no_stale_table(lab, station, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    wait_for((station.out / "cases.csv").exists)
    monkeypatch.setattr("mil_engine.records.ledger.write_text", full)
    station.drop(lab.slide(15), "P2/d.svs")
    wait_for(lambda: station.client.get("/health").status_code == 503)
    assert not (station.out / "cases.csv").exists() and station.client.get("/cases.csv").status_code == 500
    assert "No space left" in station.client.get("/").raise_for_status().text


def test_other_spellings_of_the_scan_folder_give_the_same_cases(lab, station, tmp_path):
    before = station.table("cases")
    (tmp_path / "link").symlink_to(station.slides)
    for path in (tmp_path / "out" / ".." / "slides", tmp_path / "link"):
        cli("mil-infer", path, "--model", lab.bundle, "--out", station.out)
        assert station.table("cases") == before


def test_copies_that_state_two_scales_are_flagged_and_scored_once(lab, station):
    write_svs(station.slides / "P2" / "copy.svs", draw_tissue(14, 1024, 768), mpp=0.7)
    station.settle()
    assert "its file states 0.7 µm/px" in station.table("results")["c"]["message"]
    assert not (station.out / "c" / "earlier").exists()


def test_the_slides_of_one_archive_are_not_all_read_for_each(scorer, tmp_path, monkeypatch):
    np.savez(tmp_path / "all.npz", **{f"s{number}": np.full((3, 512), number, np.float32) for number in range(60)})
    reads, parse = [], Entry.model_validate_json
    monkeypatch.setattr(Entry, "model_validate_json", lambda content: reads.append(1) or parse(content))
    assert len(list(scorer.score_many([tmp_path / "all.npz"], tmp_path / "out"))) == 60
    assert len(reads) < 20 * 60


def test_a_scanners_passing_name_leaves_nothing_in_the_case(lab, station, monkeypatch):
    (path := station.slides / "P2" / "being written.svs").touch()
    assert answer(station, "P2") == ("", True)
    with station.jobs.keepers[0].ledger.writing():
        path.write_bytes(lab.slide(16).read_bytes())
        path = path.rename(path.with_stem("nearly"))
        # It is renamed once more between the listing and the reading.
        monkeypatch.setattr(
            "mil_engine.records.survey.identify",
            lambda source: (source.path == path and path.rename(path.with_stem("d")), identify(source))[1],
        )
    station.table("cases")
    station.settle()
    assert (answer(station, "P2"), station.table("cases")["P2"]["slides"]) == (("normal", False), "2")
