"""What the default model does on cohorts of other sizes, balances and shares of lesion, and when it doubts."""

import numpy as np
import pytest
import torch

from helpers import calibrate, cli, recipe, write_bags
from mil_engine.backends.base import HeadOutputs
from mil_engine.cohort.slides import Slide
from mil_engine.core.errors import CohortError
from mil_engine.inputs.features.bag import Bag, Layout, Twins
from mil_engine.inputs.features.files import write_features
from mil_engine.inputs.source import Source
from mil_engine.model.checked import Checked, background
from mil_engine.model.task import Task
from mil_engine.scoring.judge import slide_logits
from mil_engine.validation.calibrate import weigh_votes
from mil_engine.validation.operating import OperatingPoint
from mil_train.cohort.splits import divide
from mil_train.cohort.store import BagStore
from mil_train.config import resolve
from mil_train.network.checkpoint import Checkpoint
from mil_train.training import fit as fitting

BINARY = Task(classes=["normal", "tumor"], has_negative=True)
WIDTH = 24
LESION, SCANNER = np.eye(WIDTH, dtype=np.float32)[:2]


def bag(rng, size, share=0.0, strength=4, stain=0.0):
    features = rng.standard_normal((size, WIDTH), np.float32)
    features[: round(share * size)] += strength * LESION
    features[:, 8:] += stain * rng.standard_normal(WIDTH - 8, np.float32)
    return features


def trained(folder, bags, labels, method="croco", task=BINARY, twins=None, steps=200, **model):
    slides = []
    for index, (features, label) in enumerate(zip(bags, labels, strict=True)):
        layout = Layout(np.zeros((len(features), 2), np.int64), 64, 1.0)
        path = folder / f"{index}.h5"
        write_features(path, Bag(features, layout, recipe(width=WIDTH), twins=twins and twins(features)), "fp32", "")
        slides.append(Slide(Source(str(index), path), str(index), label, "train"))
    schedule = {"epochs": 1, "min_steps": steps, "learning_rate": 0.005}
    config = resolve(method=method, model={"width": 16} | model, training=schedule)
    return fitting.fit(BagStore(slides, 1), slides, task, config).checkpoint


def probabilities(checkpoint, features):
    heads = HeadOutputs(*(each.numpy() for each in checkpoint.ensemble(torch.from_numpy(features))), None)
    return checkpoint.about.calibration.probabilities(slide_logits(checkpoint.about, heads, None))


def positive(checkpoint, features):
    return probabilities(checkpoint, features)[1]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("method", ["croco", "c2aug"])
def test_size_alone_moves_no_answer(tmp_path, rng, method):
    labels = [0, 1] * 12
    model = trained(tmp_path, [bag(rng, 100, 0.08 * label) for label in labels], labels, method)
    small = torch.from_numpy(bag(rng, 300))
    assert model.ensemble(small.repeat(16, 1))[0] == pytest.approx(model.ensemble(small)[0], abs=1e-3)
    assert positive(model, bag(rng, 20_000)) < 0.3
    assert positive(model, bag(rng, 20_000, 0.08)) > 0.7


def test_a_lesion_that_fills_its_slide_is_learned_beside_each_patients_stain(tmp_path, rng, monkeypatch):
    shares, real = [], fitting.SharePrior.around
    monkeypatch.setattr(fitting.SharePrior, "around", lambda estimate: shares.append(real(estimate)) or shares[-1])
    labels = [0, 1] * 20

    def bags():
        return [bag(rng, 40, label, strength=2, stain=0.3) for label in labels]

    model = trained(tmp_path, bags(), labels, steps=600)
    assert shares[0].usual > 0.6
    assert [positive(model, each) > 0.5 for each in bags()] == labels
    assert model.ensemble(torch.from_numpy(bag(rng, 200, 1, strength=2)))[1].median() > 0.5


def test_twins_make_the_model_ignore_what_a_scanner_moves(tmp_path, rng):
    """The lesion shows in two features, and a scanner moves one of them."""
    labels = [0, 1] * 12
    bags = [bag(rng, 60, 0.15 * label) for label in labels]
    for features, label in zip(bags, labels, strict=True):
        features[: 9 * label] += 4 * SCANNER

    def twins(features):
        return Twins(features[:16] + np.float32(rng.normal(0, 3, (16, 1))) * SCANNER, np.arange(16), np.zeros(16, int))

    damped, plain = (trained(tmp_path, bags, labels, twins=twins, **model) for model in ({}, {"damping": 0}))
    rescanned = bag(rng, 200) + 2 * SCANNER
    assert positive(damped, rescanned) < 0.4 < 0.6 < positive(plain, rescanned)
    assert (damped.about.checked.shifts, plain.about.checked.shifts) == (["colour"], [])


def test_a_rare_class_is_called(tmp_path, rng):
    labels = [0] * 40 + [1] * 5
    model = trained(tmp_path, [bag(rng, 60, 0.1 * label, strength=3) for label in labels], labels)
    for label in (0, 1):
        assert np.mean([(positive(model, bag(rng, 60, 0.1 * label, 3)) > 0.5) == label for _ in range(50)]) > 0.6
    assert model.about.calibration.slides == 0


def test_the_threshold_ignores_how_many_of_each_class_were_collected(rng):
    for counts in ((4000, 4000), (4000, 200), (200, 4000)):
        labels = np.repeat([0, 1], counts)
        logits = np.c_[np.zeros(len(labels)), rng.normal(3 + 2 * labels)]
        assert calibrate(logits, labels, BINARY, None).probabilities(np.array([0, 4]))[1] == pytest.approx(
            0.5, abs=0.05
        )


@pytest.mark.parametrize(("positives", "score", "label"), [([3, 4, 9, 20, 30], 0.7, 1), ([19, 20, 20, 21, 22], 5, 0)])
def test_a_few_scattered_positives_lower_the_threshold(positives, score, label):
    scores, labels = np.r_[np.linspace(-1, 1, 40), positives], np.repeat([0, 1], [40, 5])
    calibration = calibrate(np.c_[0 * scores, scores], labels, BINARY, None)
    assert calibration.decide(calibration.probabilities(np.array([0, score]))) == label


def test_negative_needs_half_of_the_probability(rng):
    task, labels = Task(classes=["negative", "itc", "macro", "micro"], has_negative=True), np.arange(400) % 4
    calibration = calibrate(rng.normal(np.eye(4)[labels]), labels, task, None)
    assert calibration.decide(np.array([0.4, 0.15, 0.2, 0.25])) == 3
    assert calibration.decide(np.array([0.55, 0.15, 0.2, 0.1])) == 0


@pytest.mark.parametrize("differ_in", ["amount", "kind"])
def test_each_of_several_positive_classes_is_found(tmp_path, rng, differ_in):
    task, labels = Task(classes=["negative", "itc", "micro", "macro"], has_negative=True), [0, 1, 2, 3] * 12

    def draw(label):
        features = bag(rng, 100, (0, 0.02, 0.08, 0.4)[label] if differ_in == "amount" else 0.1 * bool(label), 8)
        return features if differ_in == "amount" else np.roll(features, label, axis=1)

    model = trained(tmp_path, list(map(draw, labels)), labels, task=task, steps=600)
    bags = list(map(draw, labels))
    outputs = [model.ensemble(torch.from_numpy(each)) for each in bags]
    called = np.array([model.about.calibration.decide(probabilities(model, each)) for each in bags])
    assert np.mean((called > 0) == (np.array(labels) > 0)) > 0.9
    assert np.mean(called == labels) > 0.75
    assert all(scores[:2].max() > 0.5 > scores[-20:].mean() for _, scores, _ in outputs[1:4])


def test_held_out_slides_silence_a_useless_vote(rng):
    labels = np.arange(400) % 2
    votes = np.stack([np.zeros((400, 2)), np.c_[rng.normal(3 * labels), rng.normal(size=400)]], axis=2)
    useful, useless = weigh_votes(votes, (0.2, 0.8), labels, BINARY)[:, 1]
    assert useful > 5 * useless


def test_a_sensitivity_holds_on_new_slides_or_is_refused(rng):
    def reached(positives):
        labels = np.repeat([0, 1], positives)
        calibration = calibrate(
            np.c_[0 * labels, rng.normal(2 * labels)], labels, BINARY, OperatingPoint(target_sensitivity=0.95)
        )
        new = calibration.probabilities(np.c_[np.zeros(1000), rng.normal(2, size=1000)])
        return np.mean(new[:, 1] >= calibration.threshold)

    assert np.mean([reached(19) for _ in range(100)]) == pytest.approx(0.95, abs=0.015)
    with pytest.raises(CohortError, match="needs 19 positive"):
        reached(18)


def test_an_unsupported_sensitivity_is_refused_before_training(tmp_path):
    given = *write_bags(tmp_path, 10), "--target-sensitivity", 0.95, "--out", tmp_path / "run"
    (tmp_path / "quick.toml").write_text("")
    assert "needs 19 positive patients" in cli("mil-train", "croco", *given, status=1).stderr
    assert not (tmp_path / "run").exists()
    write_bags(tmp_path, 40)
    (tmp_path / "quick.toml").write_text("")
    assert "in a fold of --folds 3" in cli("mil-train", "croco", *given, "--folds", 3, status=1).stderr
    write_bags(tmp_path, 8)
    assert "has 4 labelled patients" in cli("mil-train", "croco", *given, status=1).stderr


@pytest.mark.parametrize("count", [6, 40])
def test_one_val_row_neither_stops_early_nor_calibrates_alone(tmp_path, count):
    slides = [Slide(Source(str(n), tmp_path), str(n), n % 2, "train" if n else "val") for n in range(count)]
    for division in divide(slides, BINARY, resolve()):
        assert not division.stops_early
        assert slides[0] not in division.labelled
        assert len(division.validation) > 5 if count == 40 else not division.validation
    given = write_bags(tmp_path, count)
    sheet = tmp_path / "labels.csv"
    sheet.write_text(sheet.read_text().replace("train", "val", 1))
    said = cli("mil-train", "croco", *given, "--out", tmp_path / "run").stderr
    assert "Not calibrated" in said
    assert "lack evened-out stain and twins" in said
    assert Checkpoint.load(tmp_path / "run" / "model.pt").about.calibration.slides == 0


def test_doubts_about_size_stain_and_a_shift_of_all_scores(rng):
    def scores(size, lesion=0, shift=0):
        return np.float32(1 / (1 + np.exp(rng.normal(5 - shift - 8 * (np.arange(size) < lesion)))))[:, None]

    usual = np.float32([0.6, 1.1, 0.6])
    checked = Checked.around([2, *[100, 400] * 10, 5000], [background(scores(100)) for _ in range(20)], [usual], [])

    def doubts(patch_scores, stain_depth):
        return checked.doubts(len(patch_scores), background(patch_scores), stain_depth)

    assert not doubts(scores(300, lesion=60), usual * 0.4)
    for found, said in (
        (doubts(scores(1000), usual), "it has 1,000"),
        (doubts(scores(30), None), "it has 30"),
        (doubts(scores(300), usual[[0, 2, 1]]), "its stain"),
        (doubts(scores(300, shift=1.5), usual), "as a whole"),
        (doubts(scores(300, shift=-1.5), usual), "as a whole"),
    ):
        assert [said in reason for reason in found] == [True]


@pytest.mark.parametrize("has_other_sign", [True, False])
def test_a_lesion_that_fades_is_judged_by_what_lasts_and_is_never_erased(tmp_path, rng, monkeypatch, has_other_sign):
    """A scanner weakens one feature by a third. A lesion shows in that one, and maybe in another."""
    labels = [0, 1] * 12

    def draw(label):
        features = bag(rng, 60, 0.15 * label, strength=4 * has_other_sign)
        features[: 9 * label] += 4 * SCANNER
        return features

    def faded(features):
        return features * (1 - SCANNER / 3)

    def twins(features):
        return Twins(faded(features[::2]), np.arange(0, 60, 2), np.full(30, 3))

    bags, lesion = list(map(draw, labels)), np.concatenate([draw(1)[:9] for _ in range(20)])
    steady = trained(tmp_path, bags, labels, twins=twins)
    monkeypatch.setattr(fitting.Fading, "take_out_of", lambda *_: None)
    plain = trained(tmp_path, bags, labels, twins=twins)

    normal = draw(0)

    def contrast(model, high, low):
        return (
            model.ensemble(torch.from_numpy(high))[1].logit().mean()
            - model.ensemble(torch.from_numpy(low))[1].logit().mean()
        )

    assert contrast(steady, lesion, normal) > 0.4 * contrast(plain, lesion, normal)
    assert contrast(steady, lesion, faded(lesion)) < (0.6 if has_other_sign else 1) * contrast(
        plain, lesion, faded(lesion)
    )
