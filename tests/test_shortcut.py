"""The shortcut's geometry and choices, on made-up features whose first columns are a patch's log odds."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import KDTree

from mil_engine.backends.base import HeadOutputs
from mil_engine.core.errors import BackendError
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.summary import FeatureSummary
from mil_engine.model.task import Calibration, Task
from mil_engine.scoring.regions import extent, find_regions
from mil_engine.scoring.shortcut.promise import usual_lesion_mm
from mil_engine.scoring.shortcut.rounds import Shortcut, Unencoded

SIDE, PATCH_MM = 70, 0.128
CELLS = np.argwhere(np.ones((SIDE, SIDE)))[:, ::-1]
BINARY = Task(classes=["normal", "tumor"], has_negative=True)
SUBTYPES = Task(classes=["a", "b"], has_negative=False)
GRADES = Task(classes=["normal", "low", "high"], has_negative=True)


class Model:
    """A class is even with the negative one when `share` of the patches are its lesion. It is also its own heads."""

    checked = peaks = None

    def __init__(self, share=0.02, task=BINARY, threshold=0.5, distance_limit=100):
        self.task, self.share = task, np.array(share)
        threshold = threshold if task.has_negative else None
        self.calibration = Calibration(bias=[0] * len(task.classes), threshold=threshold, margin=0.075, slides=50)
        self.summary = FeatureSummary(mean=[0] * 3, sd=[1] * 3, usual_distance=1, limit=distance_limit)

    def run(self, features):
        scores = 1 / (1 + np.exp(-features[:, : len(self.task.scored)].clip(-30, 30)))
        logits = 2 * np.log((scores**3).mean(axis=0) / self.share)
        logits = np.r_[[0] * self.task.has_negative, logits].astype(np.float32)
        return HeadOutputs(logits[None], scores, scores[:, 0] / scores[:, 0].sum(), features.mean(axis=0))

    def holding(self, table):
        def run(rows):
            assert self.held is table  # as on a GPU, where the next table takes its place
            return self.run(table[rows])

        self.held = table
        return run

    def probabilities(self, outputs):
        return self.calibration.probabilities(outputs.bag_logits[0])

    def estimated(self, short):
        return self.calibration.probabilities(short.measures.logits)


def slide(seed=0, cells=CELLS, level=-5.0, patch_mm=PATCH_MM):
    """Scores that vary smoothly and from patch to patch, and an appearance that says nothing."""
    rng = np.random.default_rng(seed)
    smooth = ndimage.gaussian_filter(rng.normal(0, 6, (*cells.max(axis=0) + 1, 3)), (2, 2, 0))[*cells.T]
    features = (level + smooth + rng.normal(0, 0.7, smooth.shape)).astype(np.float32)
    layout, looks = Layout(cells * 256, 256, patch_mm / 0.256), rng.random((len(cells), 4), np.float32)
    return SimpleNamespace(cells=cells, features=features, layout=layout, looks=looks, rng=rng)


def plant(made, mm, column=0, centre=None):
    centre = made.rng.uniform(15, SIDE - 15, 2) if centre is None else centre
    lesion = np.hypot(*(made.cells - centre).T) * PATCH_MM <= mm / 2
    made.features[lesion, column] = made.rng.normal(4, 0.5, lesion.sum())
    return lesion


def run(made, model, lesion_mm=None, has_doubts=False):
    asked = []

    def encode(rows):
        assert (np.diff(rows) > 0).all()
        asked.extend(rows)
        return made.features[rows]

    unencoded = Unencoded(made.layout, made.looks, None, ["it is folded"] * has_doubts)
    short = Shortcut(unencoded, encode, model, model, lesion_mm or usual_lesion_mm(model.task)).run()
    assert sorted(asked) == list(np.flatnonzero(short.exact))  # each once
    return short


@pytest.mark.parametrize(
    ("patch_mm", "lesion_mm"), [(0.128, None), (0.096, None), (0.224, None), (0.128, 1), (0.05, 0.3)]
)
def test_no_disc_of_the_promised_width_fits_between_the_encoded_patches(patch_mm, lesion_mm):
    short = run(slide(patch_mm=patch_mm), Model(share=0.5), lesion_mm)
    assert short.promise.lesion_mm == (lesion_mm or 0.55)
    radius = short.promise.lesion_mm / 2 / patch_mm
    centres = np.random.default_rng(0).uniform(radius - 0.5, SIDE - 0.5 - radius, (200_000, 2))
    assert KDTree(CELLS[short.exact]).query(centres)[0].max() <= radius
    assert short.exact.mean() < 1.6 / (2 * radius**2)  # a square lattice's share, and some for edges and rounding


def test_ragged_tissue_and_every_crumb_are_within_reach_of_an_encoded_patch():
    tissue = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(SIDE, SIDE)), 1.5) > 0.05
    tissue[::9, ::9] = True
    made = slide(cells=np.argwhere(tissue)[:, ::-1])
    short = run(made, Model(share=0.5))
    assert KDTree(made.cells[short.exact]).query(made.cells)[0].max() * PATCH_MM <= 0.55 / 2
    assert short.exact.mean() < 0.25


@pytest.mark.parametrize(("mm", "share", "fewest"), [(1, 0.003, 20), (0.55, 0.001, 20), (0.3, 0.0002, 18)])
def test_a_lesion_that_looks_like_any_tissue_is_found_and_measured(mm, share, fewest):
    model, found = Model(share), 0
    for seed in range(20):
        plant(made := slide(seed, level=-6), mm)
        short, whole = run(made, model), model.run(made.features)
        assert model.probabilities(whole)[1] > 0.6
        if model.estimated(short)[1] > 0.5:
            found += 1
            ours, true = (extent(find_regions(made.layout, each.patch_scores[:, 0])) for each in (short.shown, whole))
            assert ours == pytest.approx(true, rel=0.1)
    assert found >= fewest


@pytest.mark.parametrize(("mm", "share"), [(0.3, 0.0015), (0.55, 0.005), (1, 0.016)])
def test_a_lesion_that_is_too_small_to_turn_the_label_is_not_multiplied(mm, share):
    model = Model(share)
    for seed in range(20):
        plant(made := slide(seed, level=-6), mm)
        short, true = run(made, model), model.probabilities(model.run(made.features))[1]
        assert true < 0.4
        assert model.estimated(short)[1] < min(0.5, true + short.promise.probability_error + 1e-6)


def test_a_second_lesion_of_the_promised_width_is_measured_too():
    for seed in range(10):
        plant(made := slide(seed, level=-6), 4.5, centre=(22, 22))
        plant(made, 0.55, centre=made.rng.uniform(52, 62, 2))
        second = find_regions(made.layout, run(made, Model()).shown.patch_scores[:, 0])[1]
        assert second.counts and second.diameter_mm == pytest.approx(0.6, abs=0.12)


def test_a_model_that_scores_a_patch_by_the_others_gets_them_all():
    class Relative(Model):
        def run(self, features):
            return super().run(features - features.mean(axis=0) - 3)

    assert run(slide(), Relative()).exact.all()


def test_the_search_is_as_close_as_the_model_needs():
    broad, keen, keenest = (run(slide(level=-6), Model(share)) for share in (0.1, 0.002, 0.0002))
    assert [each.promise.searched for each in (broad, keen, keenest)] == [False, True, True]
    assert broad.exact.mean() < 0.12 < keen.exact.mean() < 0.2 < keenest.exact.mean() < 0.4


@pytest.mark.parametrize("seed", range(3))
def test_a_lone_patch_that_looks_odd_is_among_the_suspects(seed):
    made, model = slide(seed, level=-6), Model(0.002)
    row = made.rng.choice(np.flatnonzero(~run(made, model).exact & (np.abs(CELLS - 35) < 30).all(axis=1)))
    made.looks[row] += 2
    assert run(made, model).exact[row]


def test_a_large_lesion_is_measured_from_the_lattice():
    plant(made := slide(), 4.5, centre=(35, 35))
    short = run(made, Model())
    sizes = extent(find_regions(made.layout, short.shown.patch_scores[:, 0]))
    assert sizes == pytest.approx({"largest_region_mm": 4.5, "area_mm2": np.pi * 2.25**2}, rel=0.1)
    assert short.exact.mean() < 0.12


def test_a_small_lesion_of_a_higher_grade_is_found_beside_a_large_one_of_a_lower():
    model = Model((0.03, 0.0002), GRADES)
    for seed in range(5):
        plant(made := slide(seed, level=-6), 3.5, centre=(18, 18))
        plant(made, 0.45, column=1, centre=made.rng.uniform(45, 60, 2))
        assert model.probabilities(model.run(made.features)).argmax() == 2
        assert model.estimated(run(made, model)).argmax() == 2


def test_the_label_and_the_flag_are_the_whole_slides_and_the_stated_error_holds():
    model, covered, verdicts = Model(), [], set()
    for seed, level in enumerate(np.linspace(-3.2, -1, 60)):
        made = slide(seed, level=level)
        short, true = run(made, model), model.probabilities(model.run(made.features))
        found = model.estimated(short)
        ours, theirs = ((model.calibration.decide(each), model.calibration.is_close(each)) for each in (found, true))
        assert ours == theirs or (ours[1] and theirs[1])
        verdicts.add(ours)
        if not short.exact.all():
            covered.append(abs(found - true).max() <= short.promise.probability_error < 0.2)
    assert len(verdicts) == 4
    assert len(covered) > 40 and np.mean(covered) >= 0.95


def test_an_answer_at_the_threshold_is_surely_flagged_and_one_at_the_edge_of_that_band_is_exact():
    made = slide(level=-2.3)
    true = Model().probabilities(Model().run(made.features))
    short = run(made, model := Model(threshold=true[1]))
    found, error = model.estimated(short), short.promise.probability_error
    assert all(model.calibration.is_close(found + side * np.array([-0.98, 0.98]) * error) for side in (-1, 1))
    edge = true[1] / 1.15 if true[1] < 0.575 else (true[1] - 0.15) / 0.85
    short = run(made, model := Model(threshold=edge))
    assert short.exact.all() and (short.promise.lesion_mm, short.promise.probability_error) == (0, 0)
    assert np.array_equal(model.estimated(short), true)


def test_a_slide_at_the_limit_of_unlikeness_is_settled_unless_it_needs_review_anyway():
    made = slide()
    model = Model(share=0.5, distance_limit=Model().summary.distance(made.features.mean(axis=0), len(CELLS)))
    assert run(made, model).exact.mean() > 2 * run(made, model, has_doubts=True).exact.mean()


def test_subtyping_takes_a_wider_lattice_and_a_biopsy_a_closer_one():
    made, model = slide(level=-1), Model(task=SUBTYPES)
    made.features[:, 1] += 2
    short = run(made, model)
    assert (short.promise.lesion_mm, model.estimated(short).argmax()) == (1.1, 1)
    assert short.exact.mean() < 0.04
    biopsy = run(slide(cells=np.argwhere(np.ones((40, 6)))[:, ::-1]), Model(share=0.9))
    assert biopsy.promise.lesion_mm < 0.55 and 32 <= biopsy.exact.sum() < 80


def test_the_heatmap_is_whole_and_looks_alone_make_no_lesion():
    made, model = slide(), Model(share=0.5)
    made.looks[:, 0] = made.features[:, 0] + made.rng.normal(0, 0.5, len(CELLS))
    odd = np.flatnonzero(~run(made, model).exact)[2000]
    made.looks[odd, 0] = 100
    short, whole = run(made, model), model.run(made.features)
    assert np.array_equal(short.shown.patch_scores[short.exact], whole.patch_scores[short.exact])
    assert np.corrcoef(*(np.log(each.patch_scores[:, 0]) for each in (short.shown, whole)))[0, 1] > 0.7
    assert short.shown.patch_scores.max() == short.shown.patch_scores[short.exact].max()
    assert short.shown.attention.sum() == pytest.approx(1)


def test_nan_is_an_error():
    made = slide()
    made.features[:] = np.nan
    with pytest.raises(BackendError, match="NaN"):
        run(made, Model())
