"""`mil-validate`: proving a bundle on local slides, and adapting it."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from helpers import cli, read_csv, write_bags
from mil_engine import Scorer
from mil_engine.model.bundle import Bundle
from mil_engine.scoring.model import Model
from mil_engine.scoring.result import Result
from mil_engine.validation.provenance import scored_with


def figures(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    given = write_bags(folder, 60)
    (folder / "quick.toml").write_text((folder / "quick.toml").read_text().replace("members = 1", "members = 2"))
    cli("mil-train", "baseline", *given, "--out", folder / "run")
    cli("mil-export", folder / "run" / "model.pt", "--out", folder / "model.mil")
    return folder / "model.mil"


def site(folder, count, seed):
    """Its scanner moves every patch towards tumour, and adds noise."""
    write_bags(folder, count, seed=seed)
    rng = np.random.default_rng(seed)
    for path in sorted((folder / "features").iterdir()):
        bag = np.load(path)
        bag[:, 3:6] += rng.normal(2, 0.15)
        np.save(path, bag)
    rows = (line.rpartition(",")[0] for line in (folder / "labels.csv").read_text().splitlines())
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder / "features", "--labels", folder / "labels.csv"


def test_slides_give_the_runs_own_figures_without_torch(lab, tmp_path):
    arguments = [
        lab.folder / "slides",
        "--labels",
        lab.folder / "labels.csv",
        "--model",
        lab.bundle,
        "--precision",
        "fp32",
    ]
    code = "import sys, mil_engine.cli.validate as v\ntry: v.main()\nfinally: assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    found, trained = figures(tmp_path / "validation"), figures(lab.folder / "run")
    for name in ("slides", "auc", "sensitivity", "confusion", "intervals", "by_class"):
        assert found[name] == trained[name]
    assert found["intervals"]["auc"][0] < 0.6
    page = (tmp_path / "validation" / "report.html").read_text()
    assert "6 normal, 6 tumor slides" in page and "Apache 2.0" in page


def test_the_card_is_in_the_bundle_and_holds_no_ids(lab):
    card = (lab.bundle / "model_card.txt").read_text()
    for part in (
        "6 normal, 6 tumor slides, of 12 patients",
        "AUC 1.000",
        "below 0.",
        "checked: Any",
        "focus",
        "Apache 2.0",
    ):
        assert part in card
    assert "slide_" not in card + (lab.bundle / "manifest.json").read_text()


def test_training_slides_are_left_out_and_a_failed_slide_is_counted(lab, tmp_path):
    (slides := tmp_path / "slides").mkdir()
    for name, number in (("copy", 0), ("a", 12), ("b", 13)):
        shutil.copy(lab.slide(number), slides / f"{name}.svs")
    (slides / "broken.svs").write_bytes(b"no slide")
    (tmp_path / "labels.csv").write_text("slide_id,label\ncopy,normal\na,normal\nb,tumor\nbroken,tumor\n")
    given = slides, "--labels", "labels.csv", "--model", lab.bundle
    assert "in no figure: 1 of the slides" in cli("mil-validate", *given, status=1).stdout
    found = figures(tmp_path / "validation")
    assert (found["slides"], found["training_slides_left_out"], list(found["not_scored"])) == (2, 1, ["broken"])
    shutil.copy(lab.slide(15), slides / "broken.svs")
    assert "2 of 3 slides have a stored result" in cli("mil-validate", *given).stderr


def test_stored_results_are_reused_and_left_alone(model, tmp_path, monkeypatch):
    given = site(tmp_path, 8, 1)
    cli("mil-infer", given[0], "--model", model, "--out", "scanner")
    before = {path: path.read_bytes() for path in (tmp_path / "scanner").glob("*/result.json")}
    monkeypatch.delattr(Model, "answer")
    cli("mil-validate", *given, "--model", model, "--results", "scanner")
    rows = read_csv(tmp_path / "validation" / "predictions.csv")
    assert len(rows) == 8 and all(path.read_bytes() == content for path, content in before.items())
    for row in rows:
        result = json.loads(before[tmp_path / "scanner" / row["slide_id"] / "result.json"])
        assert float(row["probability_tumor"]) == result["probabilities"]["tumor"]
        assert row["needs_review"] == str(result["quality"]["needs_review"])


def test_adapting_mends_a_shifted_site_and_its_intervals_hold_on_new_slides(model, tmp_path):
    given, others = site(tmp_path / "few", 40, 1), site(tmp_path / "many", 120, 2)
    cli("mil-validate", *given, "--model", model, "--adapt", "site.mil")
    reported = figures(tmp_path / "validation")
    assert reported["evaluated_on"] == "cross-validated"
    assert reported["before_adapting"]["specificity"] < 0.3 and reported["before_adapting"]["flagged"] > 30
    cli("mil-validate", *others, "--model", "site.mil", "--out", "later")
    later = figures(tmp_path / "later")
    for name in ("sensitivity", "specificity"):
        assert 0.5 < reported["intervals"][name][0] <= later[name] <= reported["intervals"][name][1]
    assert later["flagged"] < 40
    rows = read_csv(tmp_path / "later" / "predictions.csv")
    scores = [float(row["probability_tumor"]) for row in rows]
    assert later["auc"] == pytest.approx(roc_auc_score([row["label"] == "tumor" for row in rows], scores))
    assert "Adapted on: 20 normal, 20 tumor" in (tmp_path / "site.mil" / "model_card.txt").read_text()
    assert "adapted on them" in cli("mil-validate", *given, "--model", "site.mil", "--out", "again", status=1).stderr


@pytest.mark.parametrize("moment", ["report.Report.write", "adapt.write_manifest"])
def test_adapting_goes_on_after_a_kill(model, tmp_path, moment):
    given = *site(tmp_path, 24, 1), "--model", model, "--adapt", tmp_path / "site.mil", "--out", tmp_path / "v"
    script = f"""
import os
from unittest.mock import patch
from mil_engine.cli.validate import main
with patch("mil_engine.validation.{moment}", lambda *_: os._exit(9)):
    main()"""
    assert subprocess.run([sys.executable, "-c", script, *map(str, given)], check=False).returncode == 9
    cli("mil-validate", *given)
    assert Bundle.open(tmp_path / "site.mil").manifest.card.adapted_on and not list(tmp_path.rglob("*.partial"))


def test_a_slides_own_label_does_not_move_its_cross_validated_answer(model, tmp_path):
    given = site(tmp_path, 30, 1)
    cli("mil-validate", *given, "--model", model, "--adapt", "a.mil", "--out", "a")
    given[2].write_text(given[2].read_text().replace("s0,p0,normal", "s0,p0,tumor"))
    cli("mil-validate", *given, "--model", model, "--adapt", "b.mil", "--out", "b", "--results", "a/results")
    first, second = (
        [row["probability_tumor"] for row in read_csv(tmp_path / name / "predictions.csv")] for name in "ab"
    )
    assert first[0] == second[0] and first[1] != second[1]


def test_two_thresholds_reach_the_scanner(model, tmp_path):
    given = site(tmp_path, 24, 1)
    cli("mil-validate", *given, "--model", model, "--adapt", "site.mil", "--rule-out", 0.02, "--rule-in", 0.98)
    with Scorer("site.mil") as scorer:
        results = list(scorer.score_many([given[0]]))
    between = [result for result in results if 0.02 <= result.probabilities["tumor"] < 0.98]
    assert between and all("between the rule-out and the rule-in" in result.summary() for result in between)
    assert all("tumor from 0.02, needs review below 0.98" in result.summary() for result in results)
    assert (results[0].threshold, results[0].rule_in_threshold) == (0.02, 0.98)


def test_too_few_slides_are_refused_before_any_is_scored(model, tmp_path):
    given = *site(tmp_path, 15, 1), "--model", model, "--adapt", "site.mil"
    assert "label 2 more normal and 3 more tumor" in cli("mil-validate", *given, status=1).stderr
    site(tmp_path, 30, 1)
    assert "needs 20 positive" in cli("mil-validate", *given, "--target-sensitivity", 0.95, status=1).stderr
    assert not (tmp_path / "validation").exists() and not (tmp_path / "site.mil").exists()
    assert "--adapt" in cli("mil-validate", *given[:-2], "--rule-in", 0.9, status=2).stderr


def test_no_bundle_and_no_other_validation_is_written_over(model, tmp_path):
    given, other = (*site(tmp_path, 24, 1), "--model", model), (*site(tmp_path / "other", 24, 2), "--model", model)
    assert "the model itself" in cli("mil-validate", *given, "--adapt", model, status=2).stderr
    cli("mil-validate", *given)
    assert "from other input" in cli("mil-validate", *other, status=2).stderr
    for _ in range(2):
        cli("mil-validate", *given, "--adapt", "site.mil", "--out", "adapted")
    kept = Bundle.open(tmp_path / "site.mil").hash
    assert "another name" in cli("mil-validate", *other, "--adapt", "site.mil", "--out", "new", status=2).stderr
    given[2].write_text(given[2].read_text().replace("s0,p0,normal", "s0,p0,tumor"))
    assert "another name" in cli("mil-validate", *given, "--adapt", "site.mil", "--out", "adapted", status=2).stderr
    assert Bundle.open(tmp_path / "site.mil").hash == kept


def test_a_result_gives_its_patches_as_its_files_have_them(lab, scorer, tmp_path):
    fresh, written, reused = (scorer.score(lab.slide(13), out) for out in (None, tmp_path, tmp_path))
    rows = read_csv(tmp_path / "slide_13" / "patches.csv")
    for result in (fresh, written, reused):
        patches = result.patch_map
        assert patches.coords.tolist() == [[int(row["x"]), int(row["y"])] for row in rows]
        assert patches.scores["tumor"] == pytest.approx([float(row["score_tumor"]) for row in rows], abs=1e-6)
        assert patches.size == int(rows[0]["size"]) and patches.exact.all() and patches.heatmap.width >= 1024
        assert patches.png == (tmp_path / "slide_13" / "heatmap.png").read_bytes()
    assert written == reused
    assert "6 normal, 6 tumor slides" in (tmp_path / "slide_13" / "report.html").read_text()


def test_a_training_patient_is_known_by_an_unlabelled_row_too(lab, tmp_path):
    (tmp_path / "labels.csv").write_text("slide_id,case_id,label\nslide_00,A,\nslide_12,A,normal\nslide_13,B,tumor\n")
    cli("mil-validate", lab.folder / "slides", "--labels", "labels.csv", "--model", lab.bundle)
    assert [row["slide_id"] for row in read_csv(tmp_path / "validation" / "predictions.csv")] == ["slide_13"]
    assert figures(tmp_path / "validation")["training_slides_left_out"] == 1


def test_the_report_of_a_released_bundle_says_what_it_cannot_know(shared, tmp_path):
    released = shared / "released" / "format-1"
    given = released / "run" / "features", "--labels", released / "labels.csv", "--model", released / "model.mil"
    cli("mil-validate", *given, "--split-column", "")
    assert "keeps no record of its training slides" in (tmp_path / "validation" / "report.html").read_text()


def test_swapped_labels_are_named_and_not_adapted_to(model, tmp_path):
    given = *site(tmp_path, 40, 1), "--model", model
    given[2].write_text(given[2].read_text().replace("tumor", "x").replace("normal", "tumor").replace(",x", ",normal"))
    assert "not swapped" in cli("mil-validate", *given).stdout
    assert "not swapped" in cli("mil-validate", *given, "--adapt", "site.mil", "--out", "other", status=1).stderr
    assert not (tmp_path / "site.mil").exists()


def test_export_refuses_a_gpu_that_is_not_there(model, tmp_path):
    cli("mil-export", model.parent / "run" / "model.pt", "--device", 7, status=2)
    assert not (tmp_path / "model.mil").exists()


def test_adapting_two_classes_keeps_the_ranking_figures(model, tmp_path):
    given = *site(tmp_path, 24, 1), "--model", model
    header, *rows = given[2].read_text().splitlines()
    rows[:8] = [row.replace("tumor", "x").replace("normal", "tumor").replace(",x", ",normal") for row in rows[:8]]
    given[2].write_text("\n".join([f"{header},site", *(f"{row},{n // 2 % 2}" for n, row in enumerate(rows))]))
    cli("mil-validate", *given, "--out", "a")
    cli("mil-validate", *given, "--adapt", "site.mil", "--out", "b", "--results", "a/results")

    def ranking_figures(found):
        groups = found, found["by_patient"], *found["by_class"].values(), *found["by_site"].values()
        return [each[name] for each in groups for name in ("auc", "pr_auc")]

    assert ranking_figures(figures(tmp_path / "b")) == pytest.approx(ranking_figures(figures(tmp_path / "a")))
    lines = cli("mil-train", "compare", "a", "b").stdout.splitlines()
    assert "0.000" in next(line for line in lines if line.startswith("AUC")).split()[3]


def test_adapting_sets_a_target_by_patients(model, tmp_path):
    given = site(tmp_path, 48, 1)
    rows = (f"s{n},p{n // 4}-{n % 2},{('normal', 'tumor')[n % 2]}" for n in range(48))
    given[2].write_text("\n".join(["slide_id,case_id,label", *rows]))
    cli("mil-validate", *given, "--model", model, "--adapt", "site.mil", "--target-sensitivity", 0.9)
    rows = read_csv(tmp_path / "validation" / "predictions.csv")
    lowest = min(float(row["ranking_tumor"]) for row in rows if row["label"] == "tumor")
    # Twelve patients leave none to spare, where 24 slides would leave one.
    assert Bundle.open(tmp_path / "site.mil").manifest.calibration.threshold == pytest.approx(lowest)


def test_a_validation_says_how_the_results_that_it_used_were_scored(model, tmp_path):
    given = site(tmp_path, 8, 1)
    cli("mil-infer", given[0], "--model", model, "--out", "scanner")
    now = json.loads((path := tmp_path / "scanner" / "s0" / "result.json").read_text())
    path.write_text(json.dumps(now | {"version": "0.0.1", "scored_at": "2020-02-03T04:05:06+00:00"}))
    assert "a mixture" in cli("mil-validate", *given, "--model", model, "--results", "scanner").stdout
    found = figures(tmp_path / "validation")
    fresh, old = found["scored_with"]
    assert all(fresh[name] == now[name] for name in ("backend", "device", "precision", "version"))
    assert (fresh["slides"], fresh["shortcut"], old["slides"], old["version"]) == (7, "exhaustive", 1, "0.0.1")
    assert (found["format_version"], found["version"]) == (3, now["version"])
    page = (tmp_path / "validation" / "report.html").read_text()
    assert all(part in page for part in ("2020-02-03", "0.0.1", "every patch was encoded", found["validated_at"][:10]))


def test_a_validation_tells_a_promise_from_a_shortcut_that_made_none():
    common = {"slide_id": "s", "status": "ok", "backend": "b", "device": "d", "precision": "p", "model_hash": ""}
    results = [Result(patches=9, patches_encoded=3, promise_mm=mm, **common) for mm in (None, 2, 2)]
    found = [(each["shortcut"], each["promise_mm"], each["slides"]) for each in scored_with(results)]
    assert found == [("promise", 2, 2), ("no promise", None, 1)]
