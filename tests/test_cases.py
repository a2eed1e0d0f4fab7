"""Grouping slides into cases at the scanner, and each case's answer."""

import shutil

import numpy as np
import pytest

from helpers import case_of, cli, read_csv
from mil_engine.model.task import Task
from mil_engine.scoring.cases import case_probabilities
from mil_engine.scoring.result import Result

BINARY = Task(classes=["normal", "tumor"], has_negative=True)


def result(name, chance):
    probabilities = {"normal": 1 - chance, "tumor": chance}
    fixed = dict.fromkeys(("backend", "device", "precision", "model_hash"), "")
    label = max(probabilities, key=probabilities.get)
    return Result(slide_id=name, status="ok", label=label, probabilities=probabilities, threshold=0.5, **fixed)


@pytest.fixture
def scans(lab, tmp_path):
    """Case P1 has a lesion on one slide, and P2 none."""
    for name, number in {"P1/P1_a": 12, "P1/P1_b": 13, "P2/P2_a": 14, "P2/P2_b": 16}.items():
        (tmp_path / "scans" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(lab.slide(number), tmp_path / "scans" / f"{name}.svs")
    return tmp_path / "scans"


def answers(lab, scans, *given, status=0):
    cli("mil-infer", *given, "--model", lab.bundle, "--out", scans.parent / "out", status=status)
    return {row["case_id"]: (row["label"], row["answer"]) for row in read_csv(scans.parent / "out" / "cases.csv")}


def test_a_sheet_a_folder_and_a_pattern_agree(lab, scans):
    (sheet := scans.parent / "cases.txt").write_text(
        "Case ID;Slide\nP1;P1_a.svs\nP1;p1_b\nP2;P2_a\nP2;P2_b\n", "utf-16"
    )
    found = [
        answers(lab, scans, scans, *how)
        for how in (["--case-sheet", sheet], ["--case-folder"], ["--case-pattern", "(.*)_"])
    ]
    assert found[0] == found[1] == found[2]
    assert found[0]["P2"] == ("normal", "0 of 2 slides positive") and found[0]["P1"] == (
        "tumor",
        "1 of 2 slides positive",
    )


def test_a_case_with_a_waiting_failed_or_missing_slide_is_never_negative(lab, scans):
    incomplete = "", "0 of 2 slides positive, 1 not scored"
    assert answers(lab, scans, scans / "P2" / "P2_a.svs", "--case-folder")["P2"] == incomplete
    assert answers(lab, scans, scans / "P2" / "P2_b.svs")["P2"][0] == "normal"  # the folder keeps its rule
    (scans / "P2" / "P2_c.svs").write_bytes(b"cut short")
    assert answers(lab, scans, scans / "P2", status=1)["P2"] == ("", "0 of 3 slides positive, 1 not scored")
    (sheet := scans.parent / "list.csv").write_text("slide_id,case_id\nP2_a,X\nnever scanned,X\n")
    found = answers(lab, scans, scans / "P2" / "P2_a.svs", "--case-sheet", sheet)
    assert found["X"] == incomplete and found["P2_b"][0] == ""


def test_one_patients_slide_does_not_stand_in_for_anothers_of_its_name(lab, scans):
    shutil.copy(lab.slide(12), scans / "P1" / "HE.svs")
    (sheet := scans.parent / "list.csv").write_text("slide_id,case_id\nP1/HE.svs,one\nP2/HE.svs,two\n")
    found = answers(lab, scans, scans / "P1" / "HE.svs", "--case-sheet", sheet)
    assert (found["one"][0], found["two"][0]) == ("normal", "")


def test_a_users_own_cases_csv_is_kept_and_a_bad_rule_is_named(lab, scans):
    (sheet := scans / "cases.csv").write_text(content := "slide_id,case_id\nP1_a,P1\n")
    given = scans, "--model", lab.bundle, "--out", scans
    assert "not as SlideMIL wrote it" in cli("mil-infer", *given, "--case-sheet", sheet, status=2).stderr
    assert "regular expression" in cli("mil-infer", *given, "--case-pattern", "(", status=2).stderr
    assert sheet.read_text() == content


def test_a_weak_positive_among_many_slides_gives_no_label():
    normals = [result(str(n), 0.05) for n in range(12)]
    weak = case_of([*normals, result("a", 0.05), result("b", 0.7)], [], BINARY)
    assert (weak.label, weak.answer) == (None, "1 of 14 slides positive") and "chance" in weak.reasons[0]
    clear = case_of([*normals, result("a", 0.97), result("b", 0.98)], [], BINARY)
    assert (clear.label, clear.answer, clear.reasons) == ("tumor", "2 of 14 slides positive", [])
    assert case_of([result("b", 0.7)], ["lost"], BINARY).label == "tumor"


@pytest.mark.parametrize("separation", [1, 2, 3, 4])
def test_false_alarms_do_not_grow_with_the_number_of_slides(separation):
    rng = np.random.default_rng(0)

    def false_alarms(slides):
        chances = 1 / (1 + np.exp(-rng.normal(-(separation**2) / 2, separation, (3000, slides))))
        return np.mean([case_probabilities(np.c_[1 - each, each], BINARY)[1] >= 0.5 for each in chances])

    assert max(false_alarms(slides) for slides in (3, 14, 50)) < 1.15 * false_alarms(1) + 0.005


def test_a_slide_follows_to_the_case_that_it_is_moved_or_renamed_to(lab, scans):
    answers(lab, scans, scans, "--case-folder")
    archive = scans.rename(scans.with_name("archive")) / "P1"
    shutil.copy(lab.slide(10), archive / "P1_c.svs")
    assert answers(lab, scans, archive.parent)["P1"][1] == "1 of 3 slides positive"
    (archive / "P1_b.svs").rename(archive.parent / "P2" / "P2_c.svs")
    for how in ([], ["--case-pattern", "(.*)_"]):
        found = answers(lab, scans, archive.parent, *how)
        assert (len(found), found["P1"], found["P2"][1]) == (
            2,
            ("normal", "0 of 2 slides positive"),
            "1 of 3 slides positive",
        )
    shutil.copy(archive.parent / "P2" / "P2_c.svs", archive / "P1_b.svs")
    answers(lab, scans, archive.parent)
    assert all("another case" in row["reasons"] for row in read_csv(scans.parent / "out" / "cases.csv"))


def test_a_slide_that_was_scanned_again_waits_and_one_that_was_taken_away_still_counts(lab, scans):
    answers(lab, scans, scans, "--case-folder")
    shutil.copy(lab.slide(15), scans / "P2" / "P2_a.svs")
    (scans / "P1" / "P1_b.svs").unlink()
    found = answers(lab, scans, scans / "P1")
    assert (found["P1"][0], found["P2"]) == ("tumor", ("", "0 of 3 slides positive, 1 not scored"))


def test_a_blank_case_is_refused_and_leaves_no_stale_answers(lab, scans):
    (sheet := scans.parent / "list.csv").write_text("case_id,slide_id\nP1,P1_a\n")
    assert answers(lab, scans, scans / "P1" / "P1_a.svs", "--case-sheet", sheet)["P1"][0] == "normal"
    sheet.write_text("case_id,slide_id\nP1,P1_a\n,P1_b\n")
    given = scans / "P1", "--model", lab.bundle, "--out", scans.parent / "out"
    assert "row 3: P1_b has no case" in cli("mil-infer", *given, "--case-sheet", sheet, status=1).stderr
    assert "row 3: P1_b has no case" in cli("mil-infer", *given, status=1).stderr
    assert not (scans.parent / "out" / "cases.csv").exists()
