"""The shortcut's choices and its audit, on made-up features whose first column is a patch's log odds."""

from types import SimpleNamespace

import numpy as np
import pytest

from mil_engine.backends.base import HeadOutputs
from mil_engine.model.screening import Screening
from mil_engine.model.task import Calibration, Task
from mil_engine.scoring.screening import NoShortcutError, Shortcut
from mil_export.screener.trial import TrialSlide, failure, settle

SIDE = 70
CELLS = np.argwhere(np.ones((SIDE, SIDE)))[:, ::-1]
USUAL = Screening(px=8, share=0.02, miss_rate=0.001, score_error=0.5)


class Settings(SimpleNamespace):
    def model_copy(self, update):
        return Settings(**vars(self) | update)


def settings(threshold=None):
    task = Task(classes=["normal", "tumor"], has_negative=True)
    return Settings(task=task, calibration=Calibration(bias=[0, 0], threshold=threshold), screening=USUAL)


def heads(features):
    scores = 1 / (1 + np.exp(-features[:, :1]))
    weights = np.exp(features[:, 0])
    logits = np.array([[0, np.log((scores**3).mean() / 1e-4)]], np.float32)
    return HeadOutputs(logits, scores, weights / weights.sum(), features.mean(axis=0))


def probability(outputs):
    return settings().calibration.probabilities(outputs.bag_logits[0])[1]


def slide(lesion_side=0, seen=True, error=0.5, seed=0):
    rng = np.random.default_rng(seed)
    estimates = rng.normal(-5.5, 0.9, (len(CELLS), 2)).astype(np.float32)
    features = estimates + rng.normal(0, error, estimates.shape).astype(np.float32)
    lesion = (np.abs(CELLS - 30 - (lesion_side - 1) / 2) < lesion_side / 2).all(axis=1)
    features[lesion, 0] = 3
    if seen:
        estimates[lesion, 0] = -1
    return TrialSlide(estimates, features, CELLS), lesion


def run(made, threshold=None):
    asked = []

    def encode(rows):
        asked.extend(rows)
        return made.features[rows]

    screened = Shortcut(made.estimates, CELLS, encode, heads, settings(threshold)).run()
    assert sorted(asked) == list(np.flatnonzero(screened.exact))
    return screened


@pytest.mark.parametrize("lesion_side", [0, 1, 3, 20])
def test_a_few_patches_and_the_whole_lesion_give_the_exhaustive_answer(lesion_side):
    made, lesion = slide(lesion_side)
    screened, whole = run(made), heads(made.features)
    assert probability(screened.judged) == pytest.approx(probability(whole), abs=0.03)
    assert screened.exact[lesion].all()
    assert screened.exact[~lesion].mean() < 0.15
    assert np.array_equal(screened.shown.patch_scores[screened.exact], whole.patch_scores[screened.exact])
    assert screened.exact[np.argsort(-screened.shown.patch_scores[:, 0])[:16]].all()


def test_a_lesion_is_followed_from_the_one_patch_that_the_screener_sees():
    made, lesion = slide(2, seen=False)
    made.estimates[lesion.argmax(), 0] = 0
    assert run(made).exact[lesion].all()


@pytest.mark.parametrize("seed", range(5))
def test_a_lesion_that_the_screener_cannot_see_ends_the_shortcut(seed):
    with pytest.raises(NoShortcutError, match="the screener had missed"):
        run(slide(15, seen=False, seed=seed)[0])


def test_more_is_encoded_when_the_screener_errs_more_than_it_did_at_export():
    assert run(slide(error=0.9)[0]).exact.sum() > 1.8 * run(slide()[0]).exact.sum()


def test_an_answer_at_the_threshold_is_never_taken_from_estimates():
    made, _ = slide()
    with pytest.raises(NoShortcutError, match="most of it"):
        run(made, threshold=probability(heads(made.features)))


def test_nan_from_the_screener_ends_the_shortcut():
    made, _ = slide()
    made.estimates[5] = np.nan
    with pytest.raises(NoShortcutError, match="NaN"):
        run(made)


@pytest.mark.parametrize("seen", [True, False])
def test_only_a_screener_that_sees_the_lesions_passes_its_trial(seen):
    slides = [slide(side, seen, seed=seed)[0] for seed, side in enumerate((0, 1, 1, 2, 12))]
    screening = settle(slides, SimpleNamespace(run=heads), settings(), px=8)
    assert bool(failure(screening.trial)) != seen
    assert (screening.share == 0.02) == seen
