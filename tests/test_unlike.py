"""The flag for a slide that is unlike the training slides, on made-up features that differ among slides in few ways."""

import numpy as np
import pytest

from mil_engine.cohort.slides import Slide
from mil_engine.inputs.source import Source
from mil_train.cohort.store import BagStore
from mil_train.cohort.summary import summarise

WIDTH = 64
WAYS = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, 5)))[0].T
USUAL, OTHER = WAYS[:4], WAYS[4]


def bag(rng, size=100, patient=None):
    own = rng.normal(0, 2, 4) @ USUAL + rng.normal(0, 0.1, WIDTH) if patient is None else patient
    return (rng.standard_normal((size, WIDTH)) + own).astype(np.float32)


def summary_of(folder, bags, patients=None):
    slides = []
    for index, features in enumerate(bags):
        np.save(path := folder / f"{index}.npy", features)
        slides.append(Slide(Source(str(index), path), str(patients[index] if patients else index), 0, "train"))
    return summarise(BagStore(slides, 1), slides)[0]


def flagged(summary, bags):
    return np.mean([summary.distance(each.mean(0), len(each)) > summary.limit for each in bags])


def test_one_ordinary_slide_in_twenty_is_flagged(tmp_path):
    rng = np.random.default_rng(0)
    rates = [
        flagged(summary_of(tmp_path, [bag(rng) for _ in range(79)]), [bag(rng) for _ in range(200)]) for _ in range(8)
    ]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.025)


def test_a_small_step_in_a_new_direction_counts_more_than_a_large_one_in_a_usual_one(tmp_path):
    rng = np.random.default_rng(0)
    summary = summary_of(tmp_path, [bag(rng) for _ in range(100)])
    assert flagged(summary, [bag(rng) + 2 * OTHER for _ in range(100)]) > 0.9
    assert flagged(summary, [bag(rng) + 3 * USUAL[0] for _ in range(100)]) < 0.25


def test_size_alone_makes_no_slide_unlike(tmp_path):
    rng = np.random.default_rng(0)
    summary = summary_of(tmp_path, [bag(rng, 1000) for _ in range(60)])
    usual = [np.median([summary.distance(bag(rng, size).mean(0), size) for _ in range(100)]) for size in (100, 5000)]
    assert usual == pytest.approx([summary.usual_distance] * 2, rel=0.2)


def test_more_slides_of_the_same_patients_do_not_narrow_the_limit(tmp_path):
    rng = np.random.default_rng(0)
    patients = [bag(rng, 1000).mean(0) for _ in range(20)]
    summary = summary_of(tmp_path, [bag(rng, 300, each) for each in patients * 4], [*range(20)] * 4)
    assert flagged(summary, [bag(rng, 300) for _ in range(300)]) < 0.15


def test_slides_that_are_all_alike_flag_only_another(tmp_path):
    same = np.ones((1, WIDTH), np.float32)
    summary = summary_of(tmp_path, [same] * 4)
    assert (flagged(summary, [same]), flagged(summary, [2 * same])) == (0, 1)
