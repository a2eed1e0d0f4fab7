"""Each separate piece of tissue has its own answer."""

import json

import numpy as np
import pytest
from scipy import ndimage

from helpers import cli, read_csv
from mil_engine.backends.base import HeadOutputs
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.task import Calibration
from mil_engine.scoring.pieces import find_pieces, judge_pieces, piece_doubts
from synthetic import write_pieces


def pieces_of(tissue):
    cells = np.argwhere(tissue)[:, ::-1]
    return [{*map(tuple, cells[rows])} for rows in find_pieces(Layout(cells * 100 + 7, 100))]


def test_glass_parts_pieces_and_a_crumb_or_a_hair_is_none():
    tissue = np.ones((6, 60), bool)
    tissue[:, [5, 12, 13, 58]] = tissue[1:, 14:58] = False
    assert list(map(len, pieces_of(tissue))) == [30, 36, 44]  # the hair is the largest
    assert list(map(len, pieces_of(np.repeat(tissue, [3] * 12 + [1] * 48, axis=1)))) == [90, 108]
    assert list(map(len, pieces_of(tissue[:, 58:]))) == [6]


def test_pieces_are_those_of_scipy():
    tissue = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(90, 90)), 2) > 0.1
    numbers, count = ndimage.label(tissue, np.ones((3, 3)))
    is_inner, parts = ndimage.binary_erosion(tissue, np.ones((3, 3))), [numbers == each + 1 for each in range(count)]
    expected = [each for each in parts if each.sum() >= 64 or is_inner[each].sum() >= 4]
    assert pieces_of(tissue) == [{*map(tuple, np.argwhere(each)[:, ::-1])} for each in expected]
    assert 5 < len(expected) < count


@pytest.mark.parametrize("how", [[], ["--exhaustive"]])
def test_the_piece_with_the_lesion_is_the_positive_one(lab, tmp_path, how):
    slides = [write_pieces(tmp_path / f"{count}.svs", lesions) for count, lesions in enumerate(([], [2], [0, 2]))]
    said = cli("mil-infer", *slides, "--model", lab.bundle, "--out", tmp_path / "out", *how).output
    rows = read_csv(tmp_path / "out" / "results.csv")
    for count, (row, positive) in enumerate(zip(rows, ([], [2], [0, 2]), strict=True)):
        result = json.loads((tmp_path / "out" / str(count) / "result.json").read_text())
        by_place = {
            (x + w // 2) // 1280 + 2 * ((y + h // 2) // 960): each
            for each in result["pieces"]
            for x, y, w, h in [each["box"]]
        }
        assert sorted(by_place) == [0, 1, 2, 3]
        assert sorted(place for place, each in by_place.items() if each["label"] == "tumor") == positive
        assert f"{count} of 4 pieces positive" in said
        assert (row["pieces"], row["pieces_positive"], bool(row["area_note"])) == ("4", str(count), count > 1)
        assert sum(each["patches"] for each in result["pieces"]) == result["patches"]
        assert sum(each["area_mm2"] or 0 for each in result["pieces"]) == pytest.approx(result["area_mm2"] or 0)
        report = (tmp_path / "out" / str(count) / "report.html").read_text()
        assert f"{count} of 4 pieces positive" in report
        assert ("levels of one block" in report) == (count > 1)


def test_one_piece_has_the_slides_answer_and_a_bag_without_places_has_none(lab, scorer, tmp_path):
    result = scorer.score(lab.slide(13))
    assert [(each.label, each.probabilities, each.area_mm2) for each in result.pieces] == [
        (result.label, result.probabilities, result.area_mm2)
    ]
    assert "piece" not in result.summary()
    np.save(tmp_path / "bag.npy", np.ones((20, scorer.bundle.recipe.width), np.float32))
    assert scorer.score(tmp_path / "bag.npy").pieces == []


def test_patches_that_lie_apart_are_not_each_a_piece():
    assert len(pieces_of(np.indices((40, 40)).prod(axis=0) % 2 == 1)) == 1


@pytest.mark.parametrize(("logit", "is_clear"), [(1.5, True), (1.3, False)])
def test_a_clearly_positive_piece_of_a_negative_slide_needs_review(scorer, logit, is_clear):
    rules = scorer.bundle.manifest.model_copy(
        update={"peaks": None, "calibration": Calibration(bias=[0, 0], threshold=0.5)}
    )
    layout, slide = Layout(np.argwhere(np.tile(np.arange(6) < 5, (5, 4))) * 100, 100), np.float32([0, -3])

    def run(rows):
        return HeadOutputs(
            np.float32([[0, logit if 0 in rows else -5]]),
            *np.zeros((2, 1, 1), np.float32),
            np.float32(rules.summary.mean),
        )

    pieces = judge_pieces(rules, layout, slide, run)
    assert [piece.label for piece in pieces] == ["tumor", "normal", "normal", "normal"]
    assert pieces[0].probabilities["tumor"] == pytest.approx(1 / (1 + np.exp(-logit)))
    assert ["(P1)" in reason for reason in piece_doubts(rules, slide, pieces)] == [True] * is_clear
