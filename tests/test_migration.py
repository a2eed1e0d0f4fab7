"""A results folder of format 2 comes over whole, however often that is cut short."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

from helpers import cli, read_csv
from mil_engine import Result
from mil_engine.records.ledger import Ledger
from mil_engine.scorer import publishing
from station import de_identify, serving


@pytest.fixture
def released(shared):
    return shared / "released" / "format-2"


def writable_copy(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for folder in (target, *target.glob("**/")):
        folder.chmod(0o755)
    return target


def with_renamed_twin(out):
    """As format 2 left a slide that was renamed, refiled and scored again after its review."""
    (writable_copy(out / "A2", out / "B2") / "review.json").unlink()
    changes = {"slide_id": "B2", "source": "/srv/lab/scans/P2/B2.svs", "scored_at": "2027-01-03T08:00:00+00:00"}
    (out / "B2" / "result.json").write_text(json.dumps(json.loads((out / "A2" / "result.json").read_text()) | changes))
    return out


def update(out):
    with publishing([Ledger(out)]):
        pass
    return [read_csv(out / name) for name in ("results.csv", "cases.csv")]


def test_results_reviews_dismissals_and_cases_open_without_their_slides(released, tmp_path):
    out = writable_copy(released / "results", tmp_path / "out")
    with serving(released / "model.mil", tmp_path) as station:
        rows, cases = station.table("results"), station.table("cases")
        assert "Failed <b>0</b>" in (page := station.client.get("/").text) and "Dismissed <b>1</b>" in page
        assert (
            "small focus, lower edge" in (page := station.client.get("/slides/A2/view").text) and 'id="scene"' in page
        )
    for old in read_csv(released / "results" / "results.csv"):
        changed = {"label": "tumor", "needs_review": "False", "message": ""} if old["slide_id"] == "A2" else {}
        assert (old | changed | {"model_label": old["label"]}).items() <= rows[old["slide_id"]].items()
    assert [(each["label"], each["answer"], each["reviewed_by"]) for each in cases.values()] == [
        ("tumor", "2 of 2 slides positive", "R1"),
        ("", "0 of 3 slides positive, 1 not scored", ""),
    ]
    assert "Corrected to tumor by R1" in (out / "A2" / "report.html").read_text()
    for path in (released / "results").glob("[!.]*/*"):
        kept = "A2/earlier/report.html" if path.match("A2/report.html") else path.relative_to(released / "results")
        assert (out / kept).read_bytes() == path.read_bytes()


def test_slides_on_a_new_disk_find_their_reviews_and_scales_and_keep_them(released, tmp_path):
    out, scans = (writable_copy(released / name, tmp_path / name) for name in ("results", "scans"))
    (scans / "P1" / "A2.svs").rename(scans / "P2" / "renamed.svs")
    for _ in range(2):
        cli("mil-infer", scans, "--model", released / "model.mil", "--out", out, status=1)
        rows = {row["slide_id"]: row for row in read_csv(out / "results.csv")}
        assert sorted(rows) == ["A1", "A1~2", "A2", "cut", "no_scale"]
        assert (rows["A2"]["label"], rows["A2"]["source"]) == ("tumor", str(scans / "P2" / "renamed.svs"))
        assert (rows["A1~2"]["source"], Result.stored(out / "no_scale").mpp) == (str(scans / "P1" / "A1.svs"), 1)
        assert [(row["case_id"], row["slides"]) for row in read_csv(out / "cases.csv")] == [("P1", "1"), ("P2", "4")]
        assert Ledger(out).entry("cut").is_dismissed
        de_identify(scans / "P2" / "renamed.svs")


def test_damage_to_a_record_costs_no_review_and_leaves_no_second_row(released, tmp_path):
    out, scans = (writable_copy(released / name, tmp_path / name) for name in ("results", "scans"))
    for damaged in ("A1/result.json", "A2/scan.json"):
        (out / damaged).write_text("{")
        cli("mil-infer", scans / "P2", scans / "P1", "--model", released / "model.mil", "--out", out, status=1)
        labels = {row["slide_id"]: row["label"] for row in read_csv(out / "results.csv")}
        assert labels == {"A1": "normal", "A1~2": "tumor", "A2": "tumor", "cut": "", "no_scale": "normal"}


class Killed(BaseException):
    pass


def test_a_migration_that_is_killed_at_any_write_ends_the_same(released, tmp_path, monkeypatch):
    wanted = update(with_renamed_twin(writable_copy(released / "results", tmp_path / "whole")))
    assert [(row["slide_id"], row["label"]) for row in wanted[0] if "2." in row["source"]] == [("B2", "tumor")]
    assert [(row["label"], row["slides"]) for row in wanted[1]] == [("tumor", "1"), ("tumor", "4")]
    replace = Path.replace
    for allowed in itertools.count():
        out, writes = with_renamed_twin(writable_copy(released / "results", tmp_path / str(allowed))), itertools.count()

        def until_killed(path, target, writes=writes, allowed=allowed):
            if next(writes) >= allowed:
                raise Killed
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", until_killed)
            try:
                update(out)
                break
            except Killed:
                pass
        assert update(out) == wanted
        assert len(Ledger(out).entry("B2").reviews) == 1 and len(list(out.glob("*/scan.json"))) == 6
        assert (out / "B2/earlier/report.html").read_bytes() == (released / "results/A2/report.html").read_bytes()
    assert allowed > 10


def test_a_released_bundle_still_knows_its_training_slides(released, tmp_path):
    rows = [row for row in read_csv(released / "labels.csv") if row["split"] == "train"]
    (tmp_path / "labels.csv").write_text("slide_id,label\n" + "".join(f"{r['slide_id']},{r['label']}\n" for r in rows))
    given = "--model", released / "model.mil", "--labels", tmp_path / "labels.csv", "--out", tmp_path / "v"
    assert "trained on all of these" in cli("mil-validate", released / "run" / "features", *given, status=1).stderr
