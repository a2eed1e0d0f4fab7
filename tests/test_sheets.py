"""Label sheets as people save them, and dividing the patients in them."""

import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mil_engine.cohort.folds import deal
from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.cohort.slides import Slide, find_task, join
from mil_engine.core import limits
from mil_engine.core.errors import CohortError
from mil_engine.inputs.source import Source
from mil_engine.model.task import Task
from mil_train.cohort.splits import divide, hide_labels
from mil_train.config import resolve

CLEAN = "slide_id,case_id,label,split\n007,p1,Tumor,train\nZoë 1.2,p2,normal,train\nc,p3,,train\nd,p4,Tumor,test\n"
EXPECTED = [
    ("007", "p1", "Tumor", "train"),
    ("Zoë 1.2", "p2", "normal", "train"),
    ("c", "p3", "", "train"),
    ("d", "p4", "Tumor", "test"),
]
BINARY = Task(classes=["normal", "tumor"], has_negative=True)


def rows_of(tmp_path, content, **options):
    (tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_sheets(Sheets(tmp_path / "labels.csv", **options))


def plain(rows):
    return [(row.slide_id, row.case_id, row.label, row.split) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n") + ",,,\n",
        "Lymph nodes, 2026; final\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("slide_id,case_id,label,split", "Slide ID,Patient,LABEL,Split"),
        CLEAN.replace("007,", "scans/007.SVS,").replace("p3,,", "p3,NA,").replace("test", "Test"),
        CLEAN + CLEAN,
    ],
)
def test_a_saved_sheet_reads_like_the_clean_one(tmp_path, content):
    assert plain(rows_of(tmp_path, content)) == EXPECTED


def test_a_cell_merged_down_counts_in_each_row(tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["Cohort"],
        ["slide_id", "case_id", "label", "split"],
        ["a", "p1", "tumor", "test"],
        ["b"],
        ["c", "p2"],
    ):
        book.active.append(row)
    for cells in ("A1:D1", "B3:B4", "C3:C4", "D3:D5", "G3:G9"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    assert plain(read_sheets(Sheets(tmp_path / "a.xlsx"))) == [
        ("a", "p1", "tumor", "test"),
        ("b", "p1", "tumor", "test"),
        ("c", "p2", "", "test"),
    ]


def test_ods_is_read_unless_rows_are_merged(tmp_path):
    def rows_with(span):
        def row(*texts):
            cell = f'<table:table-cell office:value-type="string" table:number-rows-spanned="{span}">'
            cells = "".join(f"{cell}<text:p>{text}</text:p></table:table-cell>" for text in texts)
            return f"<table:table-row>{cells}</table:table-row>"

        with zipfile.ZipFile(tmp_path / "a.ods", "w") as file:
            file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            file.writestr("META-INF/manifest.xml", "<manifest/>")
            table = row("slide_id", "label") + row("a", "tumor")
            file.writestr("content.xml", f'<table:table table:name="s">{table}</table:table>')
        return plain(read_sheets(Sheets(tmp_path / "a.ods")))

    assert rows_with(1) == [("a", "", "tumor", None)]
    with pytest.raises(CohortError, match="merged across rows"):
        rows_with(12)


def test_xlsx(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    for row in (["Cohort"], [], ["Slide ID", "Label"], ["007", 1.0], [12, 0], ["c", None]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert [(row.slide_id, row.label) for row in read_sheets(Sheets(tmp_path / "a.xlsx"))] == [
        ("007", "1"),
        ("12", "0"),
        ("c", ""),
    ]


@pytest.mark.parametrize(
    ("labels", "classes", "has_negative"),
    [
        (["Tumor", "tumor ", "tumor", "Normal"], ["Normal", "tumor"], True),
        (["1.0", "0.0", "1"], ["0", "1"], True),
        (["True", "False"], ["False", "True"], True),
        (["None", "Micro", "Macro"], ["Macro", "Micro", "None"], False),
        (["adenoma", "benign"], ["benign", "adenoma"], True),
    ],
)
def test_classes(tmp_path, labels, classes, has_negative):
    rows = rows_of(tmp_path, "slide_id,label\n" + "".join(f"s{index},{label}\n" for index, label in enumerate(labels)))
    assert find_task(rows, None) == Task(classes=classes, has_negative=has_negative)
    assert find_task(rows, classes[-1].upper()).classes[0] == classes[-1]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (CLEAN + "007.svs,p1,normal,train", r"007 has two labels: Tumor \(.*row 2\) and normal \(.*row 6\)"),
        (CLEAN + "e,P1,normal,test", r"two splits: train \(.*row 2\) and test \(.*row 6\)"),
        (CLEAN + "e,p5,normal,later", "row 6: the split is later"),
        (CLEAN + ",p5,normal,", "row 6: a label without an id"),
        (CLEAN + "e,p5,tumor, small,train", "row 6: more cells"),
        ("slide_id,grade,stage\na,1,2", "--label-column"),
        ("patient,label\na,1", "--slide-column"),
        ("", "empty"),
        ("slide_id,label\nTCGA-AB-0001-01Z,a\n" + "x" * 200_000, "not a readable table"),
        (
            "slide_id,label,split\nTCGA-AB-0001-01Z,a,train\nTCGA-AB-0001-11A,b,test",
            "patient TCGA-AB-0001 is in two splits",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_errors_name_the_rows(tmp_path, content, said):
    with pytest.raises(CohortError, match=said):
        rows_of(tmp_path, content)


def test_a_missing_file_an_unseen_class_and_a_huge_sheet_are_errors(tmp_path, monkeypatch):
    rows = rows_of(tmp_path, CLEAN + "e,p5,cancer,test")
    with pytest.raises(CohortError, match=r"not cancer \(.*row 6\)"):
        join(rows, [], find_task(rows, None))
    with pytest.raises(CohortError, match=r"no file for the labelled slide 007 \(.*row 2\)"):
        join(rows[:4], [], find_task(rows, None))
    monkeypatch.setattr(limits, "SHEET_BYTES", 10)
    with pytest.raises(CohortError, match="limit"):
        rows_of(tmp_path, CLEAN)


def test_a_slide_without_a_split_follows_its_patient(tmp_path):
    assert rows_of(tmp_path, CLEAN + "e,p4,,")[-1].split == "test"


def test_a_clam_split_file(tmp_path):
    (tmp_path / "splits.csv").write_text(",train,val,test\n0,007,d,c\n1,Zoë 1.2,,\n")
    splits = {row.slide_id: row.split for row in rows_of(tmp_path, CLEAN, splits=tmp_path / "splits.csv")}
    assert splits == {"007": "train", "Zoë 1.2": "train", "d": "val", "c": "test"}


def test_published_sheets(shared):
    folder = shared / "data" / "label_tables"

    def first(name, **options):
        return plain(read_sheets(Sheets(folder / name, **options)))[0]

    assert first("camelyon16_reference.csv") == ("test_001", "", "Tumor", None)
    assert first("camelyon16_reference.csv", label_column="4") == ("test_001", "", "Macro", None)
    assert first("clam_subtyping.csv") == ("slide_0", "patient_0", "subtype_1", None)
    assert first("flamby_labels.csv") == ("normal_001", "", "False", None)
    name = "Breast_MRI_001_left"
    assert first("two_table_clinical.csv", slide_table=folder / "two_table_slides.csv") == (name, name, "1", None)
    rows = read_sheets(Sheets(folder / "transmil_fold0.csv"))
    assert {(row.split, row.label) for row in rows} == {
        (split, label) for split in ("train", "val", "test") for label in "01"
    }


def cohort(labels_by_patient):
    return [
        Slide(Source(f"{patient}-{number}", Path()), str(patient), label, "train")
        for patient, labels in enumerate(labels_by_patient)
        for number, label in enumerate(labels)
    ]


@settings(derandomize=True, deadline=None, database=None)
@given(
    extra=st.lists(st.lists(st.sampled_from([0, 1, None]), min_size=1, max_size=3), max_size=40),
    each=st.integers(2, 70),
    fraction=st.floats(0.01, 1),
    seed=st.integers(0, 9),
)
def test_divisions_keep_patients_whole_and_validate_on_shown_labels(extra, each, fraction, seed):
    slides = cohort([[0], [1]] * each + extra)
    shown = {slide for slide in hide_labels(slides, BINARY, fraction, seed) if slide.label is not None}
    for division in divide(slides, BINARY, resolve(seed=seed, labelled_fraction=fraction)):
        training = division.labelled + division.unlabelled
        assert not {slide.patient for slide in training} & {slide.patient for slide in division.validation}
        assert {*division.labelled, *division.validation} == shown
        assert {slide.label for slide in division.labelled} == {0, 1}


@settings(derandomize=True, deadline=None, database=None)
@given(counts=st.tuples(st.integers(1, 50), st.integers(1, 50)), parts=st.integers(2, 10), seed=st.integers(0, 9))
def test_folds_are_a_stratified_partition(counts, parts, seed):
    folds = deal(cohort([[0, 0]] * counts[0] + [[1]] * counts[1]), parts, seed)
    assert sorted(int(patient) for fold in folds for patient in fold) == list(range(sum(counts)))
    for label in (0, 1):
        sizes = [sum((int(patient) >= counts[0]) == label for patient in fold) for fold in folds]
        assert max(sizes) - min(sizes) <= 1


def test_a_class_too_small_is_named():
    with pytest.raises(CohortError, match=r"class tumor has 1 patient\(s\) \(2-0, 2-1\)"):
        divide(cohort([[0], [0], [1, 1]]), BINARY, resolve())
