"""Slides that are well formed and still mislead: each gives its right answer, or its true cause."""

from contextlib import suppress
from pkgutil import resolve_name

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw, ImageFilter

from helpers import cli, read_csv, section_of
from mil_engine.core.errors import Fault
from synthetic import GLASS, Lesion, draw_tissue, write_svs

TILE, STEPS = 128, (1, 4, 8)
LESION = Lesion(768, 768, 170)
TUMOUR, NORMAL = (
    np.pad(draw_tissue(41, 1536, 1280, each), [(0, 256), (0, 512), (0, 0)], "edge") for each in (LESION, None)
)
AROUND_LESION = np.s_[512:1024, 512:1024]


def reduced(pixels, step):
    return np.asarray(Image.fromarray(np.ascontiguousarray(pixels)).reduce(step))


def write_levels(path, pictures, mpp=1.0, steps=STEPS, **options):
    """Each level from a picture of its own, at full size."""
    with tifffile.TiffWriter(path) as tiff:
        for step, picture in zip(steps, pictures, strict=True):
            scale = {"resolution": (1e4 / mpp / step,) * 2, "resolutionunit": 3, "subfiletype": int(step > 1)}
            how = {"compression": "jpeg", "tile": (TILE, TILE), "metadata": None} | options
            tiff.write(reduced(picture, step), **scale, **how)
    return path


def filled(pixels, value, where=AROUND_LESION):
    pixels = pixels.copy()
    pixels[where] = value
    return pixels


def drop_tiles(path, level, side=512):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        page, first = tiff.pages[level], side // TILE // STEPS[level]
        for name in ("TileOffsets", "TileByteCounts"):
            table = np.reshape(page.tags[name].value, page.chunked[:2])
            table[first : max(2 * first, 1), first : max(2 * first, 1)] = 0
            page.tags[name].overwrite(table.ravel().tolist())
    return path


@pytest.fixture(scope="module")
def reference(scorer, tmp_path_factory):
    result = scorer.score(write_levels(tmp_path_factory.mktemp("reference") / "a.tif", [TUMOUR] * 3))
    assert (result.label, result.scan_note, result.quality.reasons) == ("tumor", "", [])
    return result


def is_like(result, reference):
    return result.label == reference.label and result.patches == pytest.approx(reference.patches, rel=0.03)


@pytest.mark.parametrize("levels", [(1,), (2,), (1, 2)], ids=str)
@pytest.mark.parametrize("fault", ["missing", "black", "white", "glass", "all black", "all white"])
def test_level_0_decides_where_a_coarse_level_lacks_tissue(scorer, reference, tmp_path, levels, fault):
    value = {"black": 0, "white": 255, "glass": GLASS}.get(fault.removeprefix("all "))
    spoilt = TUMOUR if value is None else filled(TUMOUR, value, np.s_[:] if "all" in fault else AROUND_LESION)
    path = write_levels(tmp_path / "a.tif", [spoilt if level in levels else TUMOUR for level in range(3)], mpp=0.5)
    for level in levels if fault == "missing" else ():
        drop_tiles(path, level)
    whole = section_of(write_levels(tmp_path / "b.tif", [TUMOUR] * 3, mpp=0.5), 32, 64, "stain-3")
    found = section_of(path, 32, 64, "stain-3")
    assert (found.tissue.kept != whole.tissue.kept).mean() < 0.01 and found.doubts == []
    assert is_like(scorer.score(write_levels(path, [TUMOUR, spoilt, spoilt])), reference)


@pytest.mark.parametrize("tile", [(256, 256), (1024, 1024), (128, 512)], ids=str)
@pytest.mark.parametrize("value", [0, 128, 255])
def test_a_small_hole_off_the_tiles_grid_is_found_in_a_coarse_level(scorer, reference, tmp_path, tile, value):
    spoilt = filled(TUMOUR, value, np.s_[640:896, 640:896])
    result = scorer.score(write_levels(tmp_path / "a.tif", [TUMOUR, spoilt, spoilt], tile=tile))
    assert is_like(result, reference) and "only level 0 was read" in result.scan_note


def test_a_mended_pyramid_is_scored_again(scorer, tmp_path):
    for coarse in (TUMOUR[::-1], TUMOUR):
        result = scorer.score(write_levels(tmp_path / "a.tif", [TUMOUR, coarse, coarse]), tmp_path / "out")
    assert (result.slide_id, result.quality.reasons) == ("a", [])


@pytest.mark.parametrize("step", [3, 4])
def test_a_padded_level_is_no_second_scene(scorer, reference, tmp_path, step):
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        for level in (TUMOUR, reduced(TUMOUR, step)):
            padded = np.pad(
                level, [(0, -each % 240 * (level is not TUMOUR)) for each in level.shape[:2]] + [(0, 0)], "edge"
            )
            tiff.write(padded, tile=(240, 240), compression="jpeg", description="Aperio\n|MPP = 1", metadata=None)
    result = scorer.score(tmp_path / "a.svs")
    assert is_like(result, reference) and (result.scan_note, result.quality.reasons) == ("", [])


@pytest.mark.parametrize("compression", ["jpeg", None])
@pytest.mark.parametrize("fault", ["shifted", "mirrored", "turned", "shrunk"])
def test_levels_that_do_not_line_up_are_named(scorer, reference, tmp_path, fault, compression):
    coarse = {
        "shifted": np.roll(TUMOUR, (192, 256), (0, 1)),
        "mirrored": TUMOUR[:, ::-1],
        "turned": TUMOUR[::-1, ::-1],
        "shrunk": np.pad(reduced(TUMOUR, 2), [(0, 768), (0, 1024), (0, 0)], "edge"),
    }[fault]
    result = scorer.score(write_levels(tmp_path / "a.tif", [TUMOUR, coarse, coarse], compression=compression))
    assert is_like(result, reference)
    assert ["levels do not line up" in reason for reason in result.quality.reasons] == [True]


@pytest.mark.parametrize("how", [{}, {"description": "Aperio Image Library\n|MPP = 1"}], ids=["plain", "aperio"])
@pytest.mark.parametrize("fault", ["missing", 0, 128, 255])
def test_level_0_that_lacks_tissue_is_damaged(scorer, tmp_path, fault, how):
    fine = TUMOUR if fault == "missing" else filled(TUMOUR, fault)
    path = write_levels(tmp_path / "a.tif", [fine, TUMOUR, TUMOUR], **how)
    result = scorer.score(drop_tiles(path, 0) if fault == "missing" else path)
    assert result.fault == Fault.DAMAGED and "level 0 lacks tiles" in result.message
    assert "tissue that level 0 lacks" in section_of(path, max_damaged=0.5).doubts[0]


def test_the_level_of_the_patches_is_checked_too(scorer, reference, tmp_path):
    double = TUMOUR.repeat(2, 0).repeat(2, 1)
    spoilt = filled(double, 255, np.s_[1024:2048, 1024:2048])
    result = scorer.score(write_levels(tmp_path / "a.tif", [double, spoilt, double], mpp=0.5, steps=(1, 2, 8)))
    assert is_like(result, reference) and "only level 0 was read" in result.scan_note


@pytest.mark.parametrize("layers", [((37, 90), (130, 211)), ((-70, 15), (55, -120), (160, 40))], ids=["two", "three"])
def test_more_layers_over_the_lesion_are_flagged_as_a_fold(scorer, tmp_path, layers):
    light = TUMOUR * np.prod([np.roll(NORMAL, each, (0, 1)) / GLASS for each in layers], axis=0)
    where = np.s_[600:940, 600:940]
    result = scorer.score(write_svs(tmp_path / "a.svs", filled(TUMOUR, light[where].clip(0, 255), where)))
    assert any("is folded" in reason for reason in result.quality.reasons)


@pytest.mark.parametrize("what", ["serum", "coverslip"])
def test_what_lies_beside_the_tissue_and_hides_none_is_not_flagged(tmp_path, what):
    shape = Image.new("L", TUMOUR.shape[1::-1])
    ImageDraw.Draw(shape).rectangle((1380, 200, 1900, 1100) if what == "serum" else (1500, 0, 1750, 1536), 255)
    cover = np.asarray(shape.filter(ImageFilter.GaussianBlur(20)))[..., None] / 255
    colour = np.array((238, 222, 232) if what == "serum" else (130, 130, 130)) / GLASS
    found = section_of(write_svs(tmp_path / "a.svs", (NORMAL * colour**cover).astype(np.uint8)), rule="stain-3")
    assert found.doubts == [] and (found.tissue.kept | found.tissue.marks)[5:15, 24:26].all()


@pytest.mark.parametrize(("stated", "is_doubted"), [("10", False), ("20", True), ("5.0", True), ("0", False)])
def test_a_scale_that_the_magnification_contradicts_is_flagged(tmp_path, stated, is_doubted):
    path = write_svs(tmp_path / "a.svs", NORMAL, description=f"Aperio Image Library\n|AppMag = {stated}|MPP = 0.92")
    assert ["0.92 µm/px" in doubt for doubt in section_of(path).doubts] == [True] * is_doubted
    assert section_of(path, force_mpp=1).doubts == []


@pytest.mark.parametrize("scale", ["its own", "the scan's", "none"])
@pytest.mark.parametrize("steps", [(1, 2, 4, 8), (1, 3, 9), (8, 2, 1)], ids=str)
def test_a_pyramid_that_was_flattened_into_images_is_one_slide(scorer, reference, tmp_path, scale, steps):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        for step in steps:
            mpp = {"its own": step, "the scan's": 1, "none": step == 1}[scale]
            stated = {"PhysicalSizeX": float(mpp), "PhysicalSizeY": float(mpp)} if mpp else {}
            tiff.write(reduced(TUMOUR, step), tile=(TILE, TILE), compression="jpeg", metadata={"axes": "YXS", **stated})
    result = scorer.score(tmp_path / "a.ome.tif")
    assert is_like(result, reference) and (result.scan_note, result.quality.reasons) == ("", [])


@pytest.mark.parametrize("is_level", [True, False])
def test_an_image_of_odd_sides_is_a_level_only_if_it_shows_the_same(tmp_path, is_level):
    picture = np.pad(TUMOUR[:1023, :1023], [(1024, 0), (1024, 0), (0, 0)], constant_values=GLASS[0])
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        for each in (picture if is_level else np.full_like(picture, GLASS), reduced(picture, 2)[:-1, :-1]):
            stated = {"axes": "YXS", "PhysicalSizeX": 1.0, "PhysicalSizeY": 1.0}
            tiff.write(each, tile=(TILE, TILE), compression="jpeg", metadata=stated)
    assert ("2 scenes" in section_of(tmp_path / "a.ome.tif").slide.note) != is_level


@pytest.mark.parametrize("orientation", [2, 3, 4, 6])
def test_an_orientation_tag_is_named(scorer, tmp_path, orientation):
    path = write_levels(tmp_path / "a.tif", [TUMOUR] * 3, extratags=[(274, "H", 1, orientation, False)])
    assert "Orientation tag" in scorer.score(path).message


@pytest.mark.parametrize("picture", [NORMAL, NORMAL[400:912, 400:1168]], ids=["on glass", "all tissue"])
def test_ycbcr_that_is_tagged_as_rgb_is_named(scorer, tmp_path, picture):
    with tifffile.TiffFile(path := write_levels(tmp_path / "a.tif", [picture] * 3), mode="r+") as tiff:
        for page in tiff.pages:
            page.tags["PhotometricInterpretation"].overwrite(2)
    result = scorer.score(path)
    assert "confuse YCbCr and RGB" in result.message


def test_rgb_that_was_decoded_as_ycbcr_is_named(scorer, tmp_path):
    wrong = np.asarray(Image.frombytes("YCbCr", NORMAL.shape[1::-1], NORMAL.tobytes()).convert("RGB"))
    assert "confuse YCbCr and RGB" in scorer.score(write_svs(tmp_path / "a.svs", wrong)).message


def test_a_small_control_and_the_cores_of_a_microarray_are_answered_one_by_one(scorer, tmp_path):
    array = np.full((1920, 1920, 3), GLASS, np.uint8)
    disc = np.hypot(*np.mgrid[:384, :384] - 192) < 192
    for number, (top, left) in enumerate(np.ndindex(3, 3)):
        core = (TUMOUR if number == 4 else NORMAL)[576:960, 576 - 30 * abs(number - 4) :][:, :384]
        array[128 + 640 * top :, 128 + 640 * left :][:384, :384][disc] = core[disc]
    control = np.hstack([NORMAL, np.full((1536, 640, 3), GLASS, np.uint8)])
    control[600:984, -512:-128] = TUMOUR[576:960, 576:960]
    for picture, count in ((array, 9), (control, 2)):
        result = scorer.score(write_svs(tmp_path / "a.svs", picture))
        assert (len(result.pieces), result.pieces_positive) == (count, 1)


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("Failed to allocate 9 bytes"), Exception("std::bad_alloc")]
)
@pytest.mark.parametrize("stage", ["scoring.pipeline.read_overview", "records.answers.make_outputs"])
def test_a_slide_that_takes_too_much_memory_fails_alone(lab, scorer, tmp_path, monkeypatch, stage, error):
    faults, real = [error], resolve_name(f"mil_engine.{stage}")

    def once_too_large(*given):
        with suppress(IndexError):
            raise faults.pop()
        return real(*given)

    monkeypatch.setattr(f"mil_engine.{stage}", once_too_large)
    results = list(scorer.score_many([lab.slide(12), lab.slide(13)], tmp_path))
    assert {result.fault for result in results} == {None, Fault.OUT_OF_MEMORY}
    assert sorted(row["status"] for row in read_csv(tmp_path / "results.csv")) == ["error", "ok"]


def test_an_overlay_has_a_whole_downsample(lab, tmp_path):
    cli(
        "mil-infer",
        write_svs(tmp_path / "a.svs", TUMOUR, 64 / 67),
        "--model",
        lab.bundle,
        "--out",
        tmp_path,
        "--ome-tiff",
    )
    with tifffile.TiffFile(tmp_path / "a" / "heatmap.ome.tif") as tiff:
        stated, scores = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"], tiff.asarray()
    assert stated["PhysicalSizeX"] / (64 / 67) == pytest.approx(17)
    assert np.argwhere(scores > 0.5).mean(axis=0) * 17 == pytest.approx([LESION.y, LESION.x], abs=40)
