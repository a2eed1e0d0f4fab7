"""A lesion counts by its evidence at any size, on made-up bags whose false alarms lie together as real ones do."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from helpers import recipe
from mil_engine.backends.base import HeadOutputs
from mil_engine.cohort.slides import Slide
from mil_engine.core.neighbours import Neighbours
from mil_engine.inputs.features.bag import Bag, Layout
from mil_engine.inputs.features.files import read_features, write_features
from mil_engine.inputs.source import Source
from mil_engine.model.peaks import Peak, PeakScale, peak_of
from mil_engine.model.task import Task
from mil_engine.scoring.judge import judge, measure
from mil_engine.scoring.shortcut.rounds import Shortcut, Unencoded
from mil_train.cohort.store import BagStore
from mil_train.config import resolve
from mil_train.network.checkpoint import Checkpoint
from mil_train.training.fit import fit

WIDTH, LARGE = 16, 140
TASK = Task(classes=["normal", "tumor"], has_negative=True)


def drawn(rng, side, lesion=0):
    cells = np.argwhere(np.ones((side, side)))[:, ::-1]
    features = rng.standard_normal((side**2, WIDTH), np.float32)
    features[:, 0] += ndimage.gaussian_filter(rng.normal(0, 2, (side, side)), 1.5).ravel()
    features[np.argsort(np.hypot(*(cells - rng.uniform(5, side - 5, 2)).T))[:lesion], 0] += 6
    return features, Layout(cells * 256, 256, 0.5)


class Heads:
    def __init__(self, checkpoint):
        self.ensemble, self.rules = checkpoint.ensemble, checkpoint.about

    def run(self, features):
        return HeadOutputs(*(each.numpy() for each in self.ensemble(torch.from_numpy(features))), features.mean(0))

    def holding(self, table):
        return lambda rows: self.run(table[rows])

    def answer(self, features, layout):
        label, _, quality = judge(self.rules, measure(self.rules, self.run(features), layout, None), [])
        return label, quality.reasons


def trained(folder, method="croco", with_places=True):
    rng, slides = np.random.default_rng(0), []
    for index in range(40):
        features, layout = drawn(rng, rng.integers(20, 32), index % 2 * rng.integers(30, 100))
        if with_places:
            write_features(path := folder / f"{index}.h5", Bag(features, layout, recipe(width=WIDTH)), "fp32", "")
        else:
            np.save(path := folder / f"{index}.npy", features)
        slides.append(Slide(Source(str(index), path), str(index), index % 2, "train"))
    schedule = {"epochs": 1, "min_steps": 400, "learning_rate": 0.005, "max_patches": 256, "weight_decay": 0}
    config = resolve(method=method, model={"width": 16}, training=schedule)
    fit(BagStore(slides, 1), slides, TASK, config).checkpoint.save(folder / "model.pt")
    return Heads(Checkpoint.load(folder / "model.pt"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("small"))


def positives(model, side, lesion, with_places=True):
    rng = np.random.default_rng([side, lesion])
    slides = (drawn(rng, side, lesion) for _ in range(20))
    return sum(model.answer(features, layout if with_places else None)[0] == "tumor" for features, layout in slides)


@pytest.mark.parametrize("side", [12, 25, 70, LARGE])
def test_a_lesion_is_found_and_normal_stays_normal_at_any_size(model, side):
    assert positives(model, side, 0) <= 2
    assert positives(model, side, 48) == 20
    assert positives(model, side, 12) >= 16


def test_by_its_share_alone_such_a_lesion_is_missed(model):
    features, layout = drawn(np.random.default_rng(1), LARGE, 12)
    by_share = model.rules.model_copy(update={"peaks": None})
    assert model.answer(features, layout)[0] == "tumor"
    assert judge(by_share, measure(by_share, model.run(features), layout, None), [])[0] == "normal"


def test_the_same_patches_count_for_less_when_they_lie_apart(model):
    rng = np.random.default_rng(1)
    features, layout = drawn(rng, LARGE, 12)
    assert (model.answer(features, layout)[0], model.answer(rng.permutation(features), layout)[0]) == (
        "tumor",
        "normal",
    )


def test_bags_without_coordinates_are_judged_by_their_best_patches(model, tmp_path):
    unplaced = trained(tmp_path, with_places=False)
    assert unplaced.rules.peaks.placed is None
    for each, with_places in ((model, False), (unplaced, False), (unplaced, True)):
        assert positives(each, LARGE, 0, with_places) <= 2
        assert positives(each, LARGE, 100, with_places) >= 16


def test_the_shortcut_finds_it_too(model):
    rng, labels = np.random.default_rng(2), {0: [], 12: [], 48: []}
    for lesion in [*labels] * 5:
        features, layout = drawn(rng, LARGE, lesion)
        slide = Unencoded(layout, rng.random((len(features), 4), np.float32), None, [])
        short = Shortcut(slide, features.__getitem__, model, model.rules, 0.55).run()
        labels[lesion].append(judge(model.rules, short.measures, [])[0] == "tumor")
        assert lesion or short.exact.mean() < 0.5
    assert sum(labels[0]) == 0 and sum(labels[12]) >= 4 and sum(labels[48]) == 5


def test_size_is_a_reason_for_review_only_where_a_lesion_counts_by_its_share(model, tmp_path):
    large = drawn(np.random.default_rng(0), LARGE)
    assert model.answer(*large) == ("normal", [])
    assert any("it has 19,600" in reason for reason in trained(tmp_path, "baseline").answer(*large)[1])


def test_a_peak_is_the_best_mean_over_three_by_three_or_of_any_nine():
    grid = np.random.default_rng(0).normal(size=(20, 30)).astype(np.float32)
    neighbours = Neighbours(np.argwhere(np.ones(grid.shape))[:, ::-1])
    means = ndimage.uniform_filter(grid, 3, mode="constant", cval=np.median(grid))
    assert peak_of(grid.reshape(-1, 1), neighbours).height == pytest.approx(means.max(), abs=1e-5)
    assert peak_of(grid.reshape(-1, 1), None).height == pytest.approx(np.sort(grid, axis=None)[-9:].mean())
    assert peak_of(np.float32([[-2], [-2], [7]]), None).height == pytest.approx(-1)


def test_a_peaks_odds_go_to_the_class_that_it_shows_or_else_to_the_likeliest():
    scale, logits = PeakScale(usual=-3, rise=0, rare=3, lesion=0, even_at=0.5), np.float32([0, -4, -6])
    of_a_kind, alike = (scale.added(logits, Peak(np.float32(heights), 100)) for heights in ([-3, 3], [3, 3]))
    assert (of_a_kind.argmax(), alike.argmax()) == (2, 1)
    assert np.exp(of_a_kind[1:]).sum() == pytest.approx(np.exp([3, -4, -6]).sum(), rel=1e-5)


@pytest.mark.parametrize("step", [0, 1, 512])
def test_coordinates_that_tile_no_tissue_are_not_trusted(model, step):
    rng = np.random.default_rng(3)
    for lesion in (0, 100):
        features, layout = drawn(rng, 70, lesion)
        assert model.answer(features, Layout(layout.coords // 256 * step, 256)) == model.answer(features, None)


def test_the_order_of_a_files_rows_does_not_change_its_patch_size(tmp_path):
    features, layout = drawn(rng := np.random.default_rng(0), 30)
    np.savez(tmp_path / "a.npz", features=features, coords=rng.permutation(layout.coords))
    assert read_features(Source("a", tmp_path / "a.npz")).layout.size == 256


def test_a_peak_keeps_a_sure_grade_and_leaves_a_sure_negative_sure():
    scale = PeakScale(usual=-3, rise=0, rare=3, lesion=0, even_at=0.5)
    graded = scale.added(np.float32([0, 5, 2]), Peak(np.float32([5, 10]), 100))
    assert graded[1] - graded[2] == pytest.approx(3, abs=0.05)
    assert scale.added(np.float32([0, -20]), Peak(np.float32([-3]), 100))[1] < np.log(0.005)


def test_a_tiny_slide_goes_by_its_share_alone():
    scale, logits = PeakScale(usual=-3, rise=0, rare=3, lesion=0, even_at=0.5), np.float32([0, -2])
    assert [scale.added(logits, Peak(np.float32([3]), places))[1] > 0 for places in (89, 90)] == [False, True]
