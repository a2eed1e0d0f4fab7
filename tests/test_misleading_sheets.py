"""Sheets, outlines and options that are well formed and still mislead."""

import json
import re
import zipfile

import numpy as np
import openpyxl
import pytest
import shapely
import xlwt

from helpers import cli
from mil_engine.cohort.sheet import Sheets, read_cases, read_sheets
from mil_engine.cohort.slides import find_task
from mil_engine.core.errors import CohortError
from mil_engine.outputs.text import csv_text
from mil_train.evaluation.annotations import read_lesions

HEADER = ["Slide ID", "Case ID", "Label", "Split", "Site", "Fold", "Remarks"]
ROWS = [[f"s{n}", f"p{n}", ("normal", "tumor")[n % 2], "train", "AB"[n // 3], n % 3, ""] for n in range(6)]


def saved(path, rows):
    if path.suffix == ".csv":
        path.write_text(csv_text(rows).replace("'=", "="))
    elif path.suffix == ".xls":
        sheet = (book := xlwt.Workbook()).add_sheet("labels")
        for (at, column), cell in np.ndenumerate(np.array(rows, object)):
            (sheet.row(at).set_cell_error if str(cell).startswith("#") else sheet.row(at).write)(column, cell)
        book.save(path)
    else:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    return Sheets(path)


def with_cell(column, cell, at=5):
    rows = [list(row) for row in ROWS]
    rows[at][column] = cell
    return [HEADER, *rows]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".xls"])
@pytest.mark.parametrize("error", ["#REF!", "#DIV/0!", "#NAME?"])
def test_an_error_is_refused_in_each_column_that_is_used_and_in_no_other(tmp_path, suffix, error):
    for column in range(6):
        with pytest.raises(CohortError, match=f"row 7: {re.escape(error)} is a spreadsheet's error"):
            read_sheets(saved(tmp_path / f"a{suffix}", with_cell(column, error)))
    assert len(read_sheets(saved(tmp_path / f"a{suffix}", with_cell(6, error)))) == 6
    with pytest.raises(CohortError, match="spreadsheet's error"):
        read_cases(saved(tmp_path / f"a{suffix}", with_cell(1, error)).labels)


@pytest.mark.parametrize("cell", ["#BEZUG!", "#¡REF!", "Err:502", "#####", "=VLOOKUP(A2,B:C,2)"])
def test_other_spreadsheets_errors_are_refused(tmp_path, cell):
    with pytest.raises(CohortError, match="spreadsheet's error"):
        read_sheets(saved(tmp_path / "a.csv", with_cell(1, cell)))


@pytest.mark.parametrize(
    ("stored", "label"),
    [
        ("><f>G7</f><v/>", None),
        (' t="e"><f>G7</f><v>#REF!</v>', None),
        (' t="str"><f>G7</f><v></v>', ""),
        (' t="str"><f>G7</f><v>tumor</v>', "tumor"),
    ],
)
def test_a_formula_counts_by_its_stored_value_and_is_refused_without_one(tmp_path, stored, label):
    path = saved(tmp_path / "a.xlsx", with_cell(2, "=G7")).labels
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub('<c r="C7".*?</c>', f'<c r="C7"{stored}</c>', source.read(name).decode()))
    if label is None:
        with pytest.raises(CohortError, match=r"row 7: (a formula has no stored value|#REF!)"):
            read_sheets(Sheets(tmp_path / "b.xlsx"))
    else:
        assert read_sheets(Sheets(tmp_path / "b.xlsx"))[-1].label == label


@pytest.mark.parametrize(
    "row", [["Total"], ["TOTAL:", 6, 6], ["Grand Total", "", "3 tumor", 6], ["", "Sum", 6], ["n = 6"]]
)
@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_a_row_of_totals_is_named_and_is_no_slide(tmp_path, monkeypatch, row, suffix):
    said = []
    monkeypatch.setattr("mil_engine.cohort.sheet.log.warning", lambda text, where: said.append(text % where))
    assert len(read_sheets(saved(tmp_path / f"a{suffix}", [HEADER, *ROWS, row]))) == 6
    assert ["row 8 is a row of totals" in each for each in said] == [True]


@pytest.mark.parametrize(
    ("other", "negative"),
    [
        *(("MUT", "WT"), ("MSI-H", "MSS"), ("mutated", "Wild-type"), ("IDHmut", "IDHwt"), ("TP53 mut", "TP53 WT")),
        *(("MSIH", "nonMSIH"), ("dMMR", "pMMR"), ("WT", "normal"), ("LUAD", None), ("WT", None), ("non-WT", "WT")),
    ],
)
def test_the_unaltered_class_is_the_negative_one(tmp_path, other, negative):
    task = find_task(
        read_sheets(saved(tmp_path / "a.csv", [HEADER[:3:2], ["a", other], ["b", negative or "LUSC"]])), None
    )
    assert (task.classes[0] if task.has_negative else None) == negative


@pytest.mark.parametrize("option", ["label", "slide", "case", "split", "site", "fold"])
def test_a_column_that_is_not_there_is_named_beside_the_headers_as_they_are_written(tmp_path, option):
    path = saved(tmp_path / "a.csv", [HEADER, *ROWS]).labels
    with pytest.raises(CohortError, match="no column MSI status; it has Slide ID, Case ID, Label, Split"):
        read_sheets(Sheets(path, **{f"{option}_column": "MSI status"}))


def test_a_split_column_that_neither_table_has_is_named(tmp_path):
    patients = saved(tmp_path / "a.csv", [HEADER[1:3], *(row[1:3] for row in ROWS)]).labels
    slides = saved(tmp_path / "b.csv", [HEADER[:2], *(row[:2] for row in ROWS)]).labels
    with pytest.raises(CohortError, match="check --split-column"):
        read_sheets(Sheets(patients, slides, split_column="cohort"))


@pytest.mark.parametrize(
    "command",
    [
        "mil-train croco --features f --labels a --seed 1 --seed 2",
        "mil-train evaluate m --features f --labels a --label-column x --label-column=y",
        "mil-validate s --labels a --case-column x --case-column y",
        "mil-infer s --out a --out b",
        "mil-export m --precision fp32 --precision fp16",
    ],
)
def test_an_option_that_is_given_twice_is_refused(command):
    assert "is given 2 times" in cli(*command.split(), status=2).stderr


def test_features_of_another_patch_size_are_named_as_that(lab, tmp_path):
    given = "--slides", lab.folder / "slides", "--labels", lab.folder / "labels.csv", "--out", tmp_path
    given += "--features", lab.features(0).parent, "--encoder", "resnet18", "--patch-um", 96, "--patch-px", 64
    said = cli("mil-train", "croco", *given, status=2).stderr
    assert "patch_um 64.0 against 96.0" in said and "--out" not in said


def outlines(path, *shapes):
    features = [{"geometry": each.__geo_interface__, "properties": {"classification": name}} for name, each in shapes]
    path.write_text(json.dumps(features))
    return path


@pytest.mark.parametrize("change", [(0.25, 0), (2.5, 0), (1, -500), (1, 20_000), (0.001, 0)], ids=str)
def test_outlines_at_another_scale_or_offset_are_refused(lab, tmp_path, change):
    (folder := tmp_path / "outlines").mkdir()
    for name, lesion in lab.lesions.items():
        disc = shapely.Point(lesion.x, lesion.y).buffer(lesion.radius)
        outlines(folder / f"{name}.geojson", ("Tumor", shapely.transform(disc, lambda at: at * change[0] + change[1])))
    given = "--features", lab.features(0).parent, "--labels", lab.folder / "labels.csv", "--annotations", folder
    for command in (("croco",), ("evaluate", lab.checkpoint)):
        said = cli("mil-train", *command, *given, "--out", tmp_path / "out", status=1).stderr
        assert re.search(r"lie mostly on glass: slide_\d+ \(\d+%\)", said)


def test_the_inner_outline_wins(tmp_path):
    section, lesion, hole, island = (shapely.box(-side, -side, side, side) for side in (900, 100, 50, 10))
    at_edge = shapely.box(820, 0, 920, 100)
    shapes = ("Tumor", island), ("Normal", section), ("Tumor", lesion), ("Normal", hole), ("Tumor", at_edge)
    found = read_lesions(outlines(tmp_path / "a.geojson", *shapes), {"tumor"}, {"normal"}, (0, 0))
    assert found.equals((lesion - hole) | island | at_edge)
    far = shapely.box(5000, 0, 9000, 4000)
    merged = (
        ("Tumor", shapely.MultiPolygon([lesion, far])),
        ("Normal", shapely.MultiPolygon([hole, shapely.box(0, 5000, 9000, 9000)])),
    )
    found = read_lesions(outlines(tmp_path / "a.geojson", *merged, ("Normal", section)), {"tumor"}, {"normal"}, (0, 0))
    assert found.equals((lesion - hole) | far)


def test_formulas_beside_and_below_the_table_do_no_harm(tmp_path):
    rows = [HEADER, [*ROWS[0], "", "=COUNTA(A:A)"], *ROWS[1:], ["", "", "#N/A"]]
    assert len(read_sheets(saved(tmp_path / "a.xlsx", rows))) == 6
