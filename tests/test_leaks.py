"""Sheets that could let test slides, or a patient's other slides, into training."""

import openpyxl
import pytest

from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.cohort.slides import find_task, join
from mil_engine.core.errors import CohortError
from mil_engine.inputs.source import Source


def rows_of(tmp_path, lines, **options):
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    return read_sheets(Sheets(tmp_path / "labels.csv", **options))


def sheet(header, cells, count=24):
    return [f"slide_id,label,{header}", *(f"s{n},{'ab'[n % 2]},{cells(n)}" for n in range(count))]


def split_of(number):
    return "test" if number > 18 else "train"


@pytest.mark.parametrize("header", ["dataset", "train/test", "", "Group"])
def test_a_split_is_told_by_its_values(tmp_path, header):
    lines = sheet(header, lambda n: split_of(n).title())
    assert [row.split for row in rows_of(tmp_path, lines)] == list(map(split_of, range(24)))
    assert {row.split for row in rows_of(tmp_path, lines, split_column="")} == {None}


def test_a_split_in_a_sheet_without_a_header(tmp_path):
    rows = rows_of(tmp_path, [f"s{n},{split_of(n)},{'ab'[n % 2]}" for n in range(24)])
    assert [(row.label, row.split) for row in rows[18:20]] == [("a", "train"), ("b", "test")]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("is_test", lambda n: n > 18),
        ("train", lambda n: int(n <= 18)),
        ("part", lambda n: "TestSet" if n > 18 else "Dev"),
        ("fold1,fold2", lambda n: f"{split_of(n)},{split_of(24 - n)}"),
        ("dataset", lambda n: ("training set", "validation set", "internal test", "external test")[n % 4]),
        ("part", lambda n: "holdout" if n > 18 else "dev"),
        ("cohort", lambda n: "holdout" if n > 18 else "train"),
    ],
)
def test_an_unclear_split_is_refused(tmp_path, header, cells):
    with pytest.raises(CohortError, match="--split-column"):
        rows_of(tmp_path, sheet(header, cells))


def test_a_labelled_row_without_a_split_is_refused(tmp_path):
    with pytest.raises(CohortError, match="row 5: s3 has a label and"):
        rows_of(tmp_path, sheet("split", lambda n: "" if n == 3 else split_of(n)))


@pytest.mark.parametrize("header", ["subject_id", "Patient No", "MRN"])
def test_a_column_that_may_be_the_patient_must_be_named_or_ruled_out(tmp_path, header):
    lines = sheet(header, lambda n: 100 + n // 2)
    with pytest.raises(CohortError, match=r"may be the patient.*--case-column"):
        rows_of(tmp_path, lines)
    assert rows_of(tmp_path, lines, case_column=header)[3].case_id == "101"
    assert rows_of(tmp_path, lines, case_column="")[3].case_id == ""
    with pytest.raises(CohortError, match=r"109 \(.*row 20; .*row 21\)"):
        rows_of(tmp_path, sheet(f"{header},split", lambda n: f"{100 + n // 2},{split_of(n)}"))
    assert rows_of(tmp_path, sheet(f"{header},split", lambda n: f"{100 + n // 2},{split_of(n - 1)}"))


def test_measures_and_categories_are_not_taken_for_patients(tmp_path):
    lines = sheet(
        "age,sex,grade,scanned,size", lambda n: f"{50 + n // 2},{'mf'[n % 2]},{n % 4},2026-03-{n // 2 + 10},{n // 2}.5"
    )
    assert len(rows_of(tmp_path, lines)) == 24


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("subject_id", lambda n: f"01-02-{100 + n // 2}"),
        ("subject_id", lambda n: f"101.{n // 2:03d}"),
        ("patient_id,case_id", lambda n: f"{'' if n > 18 else n // 2},c{n // 2}"),
        ("case_id", lambda n: f"TCGA-AB-{n // 2:04d}-0{n % 2}"),
    ],
)
def test_other_ways_to_put_a_patient_on_both_sides(tmp_path, header, cells):
    with pytest.raises(CohortError, match=r"both sides|two splits"):
        rows_of(tmp_path, sheet(f"{header},split", lambda n: f"{cells(n)},{split_of(n)}"))


def test_words_that_only_hold_train_or_test_are_no_split(tmp_path):
    assert rows_of(tmp_path, sheet("strain,organ", lambda n: f"{n % 2},{('testis', 'intestine')[n % 2]}"))


def test_the_patient_outranks_the_case(tmp_path):
    assert rows_of(tmp_path, sheet("case_id,patient_id", lambda n: f"c{n},p{n // 2}"))[3].case_id == "p1"
    with pytest.raises(CohortError, match="MRN may be the patient"):
        rows_of(tmp_path, sheet("case_id,MRN", lambda n: f"c{n},p{n // 2}"))


def test_a_number_is_one_patient_however_it_is_written(tmp_path):
    lines = ["slide_id,case_id,label", "a,17,x", "b,17.0,y", "c,017,x"]
    rows = rows_of(tmp_path, lines)
    slides = join(rows, [Source(name, tmp_path / name) for name in "abc"], find_task(rows, None))
    assert len({slide.patient for slide in slides}) == 1
    assert [slide.case_id for slide in slides] == ["17", "17.0", "017"]
    with pytest.raises(CohortError, match="two splits"):
        rows_of(
            tmp_path,
            [f"{line},{split}" for line, split in zip(lines, ("split", "train", "test", "train"), strict=True)],
        )


def test_a_hidden_tab_is_never_read_and_two_visible_ones_need_a_name(tmp_path):
    book = openpyxl.Workbook()
    old, new = book.active, book.create_sheet("New")
    for tab, rows in (
        (old, [["slide_id", "case_id", "label"], ["a", "p", "x"]]),
        (new, [["slide_id", "label"], ["b", "y"]]),
    ):
        for row in rows:
            tab.append(row)
    book.save(tmp_path / "two.xlsx")
    old.sheet_state, book.active = "hidden", new
    book.save(tmp_path / "hidden.xlsx")
    with pytest.raises(CohortError, match="--sheet"):
        read_sheets(Sheets(tmp_path / "two.xlsx"))
    for sheets in (Sheets(tmp_path / "two.xlsx", tab="new"), Sheets(tmp_path / "hidden.xlsx")):
        assert [row.slide_id for row in read_sheets(sheets)] == ["b"]


def labelled(tmp_path, labels, **options):
    return rows_of(tmp_path, ["slide_id,label", *(f"s{n},{label}" for n, label in enumerate(labels))], **options)


@pytest.mark.parametrize("odd", ["unknown", "Pending", "exclude", "[Not Available]", "tumor?", "tumour", "Tumors"])
def test_a_placeholder_or_a_second_spelling_must_be_explained(tmp_path, odd):
    with pytest.raises(CohortError, match="--label-as"):
        labelled(tmp_path, ["normal", "tumor", odd])
    for meaning in ("", "tumor", odd):
        assert labelled(tmp_path, ["normal", "tumor", odd], label_as=(f"{odd}={meaning}",))[2].label == meaning


@pytest.mark.parametrize(
    ("labels", "negative"),
    [
        (["-", "+", "++"], "-"),
        (["pN1", "pN0"], "pN0"),
        (["typical", "atypical"], None),
        (["Grade II", "Grade III", "GradeI"], None),
        (["HER2-", "HER2", "HER2+"], None),
        (["-1", "1"], None),
        (["micro", "macro"], None),
    ],
)
def test_classes_that_only_look_odd(tmp_path, labels, negative):
    task = find_task(labelled(tmp_path, labels), None)
    assert (sorted(task.classes), task.classes[0] if task.has_negative else None) == (sorted(labels), negative)
