"""The tissue rule `stain-3`: real pen, and the flag for tissue that cannot be judged."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from helpers import section_of
from mil_engine.core.errors import NoTissueError
from synthetic import draw_tissue, write_svs

TISSUE = draw_tissue(0, 2048, 1536)
SPOT = 600, 500, 1100, 1000


def section(tmp_path, picture, rule="stain-3"):
    return section_of(write_svs(tmp_path / "a.svs", picture), rule=rule)


def cover(box):
    shape = Image.new("L", TISSUE.shape[1::-1])
    ImageDraw.Draw(shape).rectangle(box, 255)
    return np.asarray(shape.filter(ImageFilter.GaussianBlur(15)))[..., None] / 255


@pytest.mark.parametrize("rule", ["stain-1", "stain-3"])
@pytest.mark.parametrize("ink", [(120, 200, 190), (20, 60, 170), (45, 38, 30), (12, 12, 12), (205, 40, 70)])
@pytest.mark.parametrize("box", [SPOT, (0, 0, 1300, 1536)], ids=["spot", "most"])
def test_pen_over_tissue_needs_review_under_any_rule(tmp_path, rule, ink, box):
    found = section(tmp_path, (TISSUE * (np.array(ink) / 244) ** cover(box)).astype(np.uint8), rule)
    (doubt,) = [doubt for doubt in found.doubts if "under pen" in doubt]
    x, y = (int(doubt.split(f"{axis}=")[1].split(",")[0]) for axis in "xy")
    assert box[0] - 64 <= x <= box[2] + 64 and box[1] - 64 <= y <= box[3] + 64
    assert rule == "stain-1" or not found.tissue.kept[9:15, 10:16].any()


@pytest.mark.parametrize("cause", ["out of focus", "folded"])
def test_blur_and_folds_are_scored_and_need_review(tmp_path, cause):
    spoilt = np.asarray(Image.fromarray(TISSUE).filter(ImageFilter.GaussianBlur(4)))
    if cause == "folded":
        spoilt = TISSUE * (np.roll(TISSUE, 37, 0) / 244) ** 2.5
    found = section(tmp_path, (TISSUE + cover(SPOT) * (spoilt - TISSUE.astype(float))).astype(np.uint8))
    assert [cause in doubt for doubt in found.doubts] == [True]
    assert found.tissue.kept[9:15, 10:16].all()


def test_sound_tissue_and_pen_beside_it_raise_no_doubt(tmp_path, shared):
    beside = (TISSUE * (np.array((20, 60, 170)) / 244) ** cover((0, 0, 250, 120))).astype(np.uint8)
    assert section(tmp_path, TISSUE).doubts == section(tmp_path, beside).doubts == []
    for name in ("cmu-1-small-region.svs", "tcga-cr-7395-01a-01-ts1.svs"):
        assert section_of(shared / "data" / "slides" / name, 128, 224, rule="stain-3", mpp=0.5).doubts == []


@pytest.mark.parametrize("name", ["no-tissue-red-pen.png", "pen_black.jpg"])
def test_real_pen_alone_is_no_tissue(shared, name):
    with pytest.raises(NoTissueError):
        section_of(shared / "data" / "pen" / name, rule="stain-3", mpp=0.5)


def test_real_green_pen_is_left_out_and_the_tissue_is_not(shared, tmp_path):
    picture, mask = (Image.open(shared / "data" / "pen" / name) for name in ("pen_green.jpg", "pen_green_mask.png"))
    picture.resize((3000, 2559), Image.Resampling.BICUBIC).save(tmp_path / "a.png", compress_level=1)
    kept = section_of(tmp_path / "a.png", 60, 30, rule="stain-3", mpp=2).tissue.kept
    inked = np.asarray(mask.convert("L").reduce(10))[: len(kept)] > 127
    assert kept[inked].mean() < 0.05
    assert kept[25:35, 45:65].mean() > 0.95
