"""Survival, scores, patients as bags, and pooled sheets: from a clinical sheet to a new slide's answer."""

import json
from itertools import permutations

import numpy as np
import pytest
import torch

from helpers import QUICK, cli, read_csv
from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.cohort.slides import find_task
from mil_engine.core.errors import CohortError
from mil_engine.outputs.text import csv_text
from mil_engine.validation.outcomes import concordance, kaplan_meier
from mil_train.network.checkpoint import Checkpoint
from mil_train.training.outcomes import Truth
from station import serving

SURVIVAL = "--time-column", "days", "--event-column", "dead"


def cohort(folder, count=240, test=100):
    """One feature raises the hazard and the score. Another only shortens the follow-up, and tells nothing of either."""
    rng, rows = np.random.default_rng(0), [["slide_id", "case_id", "days", "dead", "ki67", "split"]]
    (folder / "features").mkdir()
    for number, (risk, lost) in enumerate(causes := rng.standard_normal((count, 2))):
        death, last_seen = rng.exponential(np.exp(-risk)), rng.exponential(np.exp(-3 * lost))
        for name in [f"s{number}", f"s{number}b"][: 1 + (number % 10 == 0)]:
            bag = rng.standard_normal((20, 8), np.float32)
            bag[:, :2] += 2 * np.array([risk, lost], np.float32)
            np.save(folder / "features" / f"{name}.npy", bag)
            split = "test" if number >= count - test else "train"
            rows.append(
                [name, f"p{number}", 1000 * min(death, last_seen), int(death <= last_seen), 40 + 10 * risk, split]
            )
    (folder / "labels.csv").write_text(csv_text(rows))
    (folder / "quick.toml").write_text(QUICK.replace("members = 1", "members = 3"))
    return ("--features", folder / "features", "--labels", folder / "labels.csv"), causes[-test:]


def figures(folder):
    return json.loads((folder / "metrics.json").read_text())


def values(folder):
    return np.array(
        [
            float(row["value"])
            for row in sorted(read_csv(folder / "predictions.csv"), key=number_of)
            if row["slide_id"][-1] != "b"
        ]
    )


def number_of(row):
    return int(row["case_id"][1:])


@pytest.mark.parametrize("method", ["croco", "c2aug"])
def test_a_risk_follows_the_hazard_and_not_the_censoring(tmp_path, method):
    given, causes = cohort(tmp_path)
    cli("mil-train", method, *given, *SURVIVAL, "--config", tmp_path / "quick.toml", "--out", tmp_path / "run")
    with_hazard, with_censoring = np.corrcoef(values(tmp_path / "run"), causes.T)[0, 1:]
    assert with_hazard > 0.85 and abs(with_censoring) < 0.35
    found = figures(tmp_path / "run")
    assert 0.5 < found["intervals"]["c_index"][0] < found["c_index"] and found["target"] == "days"
    assert "Kaplan-Meier" in (tmp_path / "run" / "report.html").read_text()


def test_the_planted_cohort_fails_a_model_that_ignores_censoring(tmp_path):
    given, causes = cohort(tmp_path)
    rows = read_csv(given[3])
    given[3].write_text(csv_text([rows[0], *((row | {"dead": 1}).values() for row in rows)]))
    cli("mil-train", "croco", *given, *SURVIVAL, "--config", tmp_path / "quick.toml", "--out", tmp_path / "run")
    assert np.corrcoef(values(tmp_path / "run"), causes[:, 1])[0, 1] > 0.6


def test_a_score_goes_the_whole_way_in_its_own_units(tmp_path):
    (given, causes), run, model = cohort(tmp_path, 120, 30), tmp_path / "run", tmp_path / "m.mil"
    assert "--value-column" in cli("mil-train", "croco", *given, "--label-column", "ki67", status=1).stderr
    given += "--value-column", "ki67"
    cli("mil-train", "croco", *given, "--config", tmp_path / "quick.toml", "--out", run, "--folds", 3)
    assert figures(run)["mae"] < 3 and figures(run)["pearson"] > 0.95 and len(figures(run)["folds"]) == 3
    assert values(run) == pytest.approx(40 + 10 * causes[:, 0], abs=8)
    cli("mil-export", run / "model.pt", "--out", model, "--trt")
    cli("mil-validate", *given[1:], "--model", model, "--out", tmp_path / "v")
    assert values(tmp_path / "v") == pytest.approx(values(run), abs=1e-3)
    assert (
        "--value-column"
        in cli("mil-validate", *given[1:4], "--label-column", "dead", "--model", model, status=1).stderr
    )
    said = cli("mil-infer", given[1], "--model", model, "--out", tmp_path / "out", "--case-pattern", r"s\d+").stdout
    slides = {row["slide_id"]: float(row["value"]) for row in read_csv(tmp_path / "out" / "results.csv")}
    assert f"(ki67 {slides['s100']:.4g})" in said
    case = next(row for row in read_csv(tmp_path / "out" / "cases.csv") if row["case_id"] == "s100")
    assert float(case["value"]) == pytest.approx((slides["s100"] + slides["s100b"]) / 2)
    with serving(model, tmp_path) as station:
        assert all(
            f"ki67 {slides['s100']:.4g}" in station.client.get(path).text for path in ("/slides/s100/view", "/?q=s100")
        )


def test_the_c_index_the_curve_and_the_likelihood_equal_their_definitions():
    rng = np.random.default_rng(1)
    risks, times, events = (
        rng.integers(5, size=30).astype(float),
        rng.integers(9, size=30).astype(float),
        rng.random(30) < 0.6,
    )
    pairs = [(a, b) for a, b in permutations(range(30), 2) if events[a] and (times[a], 0) < (times[b], not events[b])]
    wanted = np.mean([(risks[a] > risks[b]) + (risks[a] == risks[b]) / 2 for a, b in pairs])
    assert concordance(risks, times, events)(np.arange(30)) == pytest.approx(wanted)
    steps, shares = kaplan_meier(np.array([1.0, 2, 2, 3, 4]), np.array([True, False, True, False, True]))
    assert (steps.tolist(), shares.tolist()) == ([0, 1, 2, 3, 4], pytest.approx([1, 0.8, 0.6, 0.6, 0]))
    scores = torch.tensor(risks, requires_grad=True)
    (loss := sum(scores[times >= times[a]].logsumexp(0) - scores[a] for a in np.flatnonzero(events))).backward()
    found, slope = Truth(times, events, np.ones(30), True).loss(risks)
    assert (found, slope) == (pytest.approx(loss.item()), pytest.approx(scores.grad.numpy()))


def sheet(path, *rows):
    path.write_text("\n".join(rows))
    return path


def test_a_horizon_gives_two_classes_and_no_label_to_those_censored_before_it(tmp_path):
    path = sheet(tmp_path / "a.csv", "slide;days;status", "a;100;Dead", "b;100,5;alive", "c;900;1", "d;365;0", "e;;")
    rows = read_sheets(Sheets(path, time_column="days", event_column="status", horizon=365))
    assert [row.label for row in rows] == ["event by 365", "", "no event by 365", "no event by 365", ""]
    assert (task := find_task(rows, None)).has_negative and task.classes[0] == "no event by 365"


@pytest.mark.parametrize(
    ("header", "row", "said"),
    [
        ("event", "a,5,2", "write 1 where it happened"),
        ("event", "a,-5,1", "negative"),
        ("event", "a,>60,1", "not a number"),
        ("event", 'a,"1,250",1', "decimals or thousands"),
        ("event", "a,1.250,1\nb,640,0", "may mark thousands"),
        ("event", "a,#REF!,1", "spreadsheet's error"),
        ("survived", "a,5,yes", "1 may mean that there was no event"),
        ("censorship", "a,5,1", "1 may mean that there was no event"),
    ],
)
def test_an_unclear_time_or_event_is_refused(tmp_path, header, row, said):
    with pytest.raises(CohortError, match=f"(row 2|column days): .*{said}"):
        read_sheets(
            Sheets(sheet(tmp_path / "a.csv", f"slide,days,{header}", row), time_column="days", event_column=header)
        )


def test_a_patient_has_one_time_and_event(tmp_path):
    path = sheet(tmp_path / "a.csv", "slide,case,days,event,split", "a,p1,5,1,test", "b,p1,900,0,test")
    with pytest.raises(CohortError, match="p1 has two outcomes"):
        read_sheets(Sheets(path, time_column="days", event_column="event"))


def test_a_positive_patients_clean_slide_is_not_taught_as_positive(tmp_path):
    rng, patients, slides = np.random.default_rng(0), ["PATIENT,label,split"], ["PATIENT,FILENAME"]
    (tmp_path / "features").mkdir()
    for number in range(60):
        patients.append(f"p{number},{('normal', 'tumor')[number % 2]},{'train' if number < 40 else 'test'}")
        for part in range(1 + 3 * (number % 2)):
            bag = rng.standard_normal((30, 16), np.float32)
            bag[:12, :4] += 4 * (number % 2 and not part)
            np.save(tmp_path / "features" / f"s{number}_{part}.npy", bag)
            slides.append(f"p{number},s{number}_{part}")
    given = "--labels", sheet(tmp_path / "a.csv", *patients), "--slide-table", sheet(tmp_path / "b.csv", *slides)
    given += "--features", tmp_path / "features", "--config", sheet(tmp_path / "quick.toml", "[training]\nmembers = 2")
    said = cli("mil-train", "croco", *given, "--out", tmp_path / "run").stdout
    assert "Go by the figures by patient" in said and figures(tmp_path / "run")["by_patient"]["accuracy"] == 1
    rows = read_csv(tmp_path / "run" / "predictions.csv")
    assert {row["predicted"] for row in rows if not row["slide_id"].endswith("_0")} == {"normal"}
    assert len(Checkpoint.load(tmp_path / "run" / "model.pt").about.trained_on) == 100


def test_sheets_and_feature_folders_are_pooled_with_reviews_as_they_are(tmp_path):
    first = sheet(tmp_path / "a.csv", "slide_id,case_id,msi,split", "a,p1,MSS,train", "b,p2,MSI-H,test")
    second = sheet(
        tmp_path / "reviews.csv", "slide_id,patient_id,label,split,reviewer_label", "c,p3,MSI-H,,", "d,p2,MSS,,"
    )
    rows = read_sheets(Sheets((first, second), label_column="msi"))
    assert [(row.label, row.split) for row in rows] == [
        ("MSS", "train"),
        ("MSI-H", "test"),
        ("MSI-H", "train"),
        ("MSS", "test"),
    ]
    for rows, said in (
        (("slide_id,msi", "a,MSI-H"), "a has two labels"),
        (("slide_id,case_id,her2", "e,p9,MSS"), "no column msi"),
        (("slide_id,donor,msi", "e,P2,MSS"), "donor holds patients of another sheet"),
        (("slide_id,case_id,msi", "test/e,p8,MSS", "train/f,p9,MSS"), "train and test folders"),
    ):
        with pytest.raises(CohortError, match=said):
            read_sheets(Sheets((first, sheet(tmp_path / "c.csv", *rows)), label_column="msi"))
    with pytest.raises(CohortError, match="none has a column tp53"):
        read_sheets(Sheets((second, second), label_column="tp53"))
    given, _ = cohort(tmp_path, 30, 6)
    (tmp_path / "more").mkdir()
    for path in given[1].glob("s1*"):
        path.rename(tmp_path / "more" / path.name)
    given += "--features", tmp_path / "more", "--value-column", "ki67", "--config", tmp_path / "quick.toml"
    assert "train: 27 slides" in cli("mil-train", "baseline", *given, "--out", tmp_path / "run").stderr
