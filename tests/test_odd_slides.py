"""Slides in odd forms: each gives the plain slide's patches, or a refusal that says why."""

import shutil
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from helpers import cli, pixels_of, read_csv, section_of
from mil_engine import Runtime, Scorer, SlideOptions
from mil_engine.core.errors import InputError
from mil_engine.inputs.discover import find_slides, search, source_of
from mil_engine.inputs.features.files import read_features
from mil_engine.inputs.slides.slide import open_slide
from synthetic import Lesion, draw_tissue, write_svs

TISSUE, OTHER = draw_tissue(0, 1024, 768), draw_tissue(1, 1024, 768)
TILED = {"tile": (128, 128), "photometric": "rgb", "metadata": None}
AT_1_MPP = {"resolution": (10_000, 10_000), "resolutionunit": "CENTIMETER"}
OME = {"PhysicalSizeX": 1.0, "PhysicalSizeY": 1.0}


@pytest.fixture(scope="module")
def odd(shared, tmp_path_factory):
    """From a section whose lesion is near its left edge, with room for a stroke above it."""
    folder = tmp_path_factory.mktemp("odd")
    picture = np.pad(draw_tissue(7, 1536, 1024, Lesion(330, 500, 150)), [(512, 0), (0, 0), (0, 0)], "edge")
    write_svs(folder / "source.svs", picture, compression="zlib")
    subprocess.run(
        [sys.executable, "-B", shared / "tools" / "odd_slides.py", folder / "source.svs", folder], check=True
    )
    return folder


def opened(path, **options):
    return section_of(find_slides([path])[0].path, rule="stain-3", **options)


@pytest.mark.parametrize(
    ("name", "tolerance", "note"),
    [
        *((f"{name}.ome.tif", 0, "") for name in ("label_as_level", "overview_first", "planar", "three_channels")),
        ("z_stack.ome.tif", 0, "focal plane 2 of 3, the sharpest"),
        ("rgba_strips.tif", 0, ""),
        ("imagej_one_strip.tif", 0, ""),
        ("mixed_folder/b.qptiff", 0, ""),
        ("dicom_no_suffix", 2, ""),
        ("dicom_z_stack", 2, "focal plane 2 of 3, the sharpest"),
        ("dicom_from_aperio", 3, ""),
    ],
)
def test_other_layouts_give_the_references_pixels(odd, name, tolerance, note):
    found, expected = opened(odd / name), opened(odd / "reference.tif")
    mine, theirs = np.nonzero((found.cells[:, None] == expected.cells).all(axis=2))
    assert len(mine) >= max(len(found.cells), len(expected.cells)) - 3
    assert np.abs(pixels_of(found.patches)[mine].astype(int) - pixels_of(expected.patches)[theirs]).mean() <= tolerance
    assert (found.mpp, found.slide.note, found.doubts) == (pytest.approx(1), note, [])
    assert all(level.downsample in (1, 2, 4) for level in found.slide.levels)


@pytest.mark.parametrize("name", ["pen_green", "pen_black", "pen_red", "trichrome", "glass_yellow", "glass_dim"])
def test_pen_stain_and_tint_leave_the_references_patches(odd, name):
    found, expected = opened(odd / f"{name}.tif").tissue, opened(odd / "reference.tif").tissue
    assert (found.kept != expected.kept).sum() <= 0.02 * expected.kept.sum()
    assert found.marks_share > 0.1 if name.startswith("pen") else found.marks_share < 0.01


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("dicom_half", "a part of this DICOM series is missing"),
        ("dpi_600.tif", "--mpp"),
        ("mixed_folder/c.png", "--mpp"),
        ("greyscale.tif", "8-bit RGB"),
        ("twelve_bit.tif", "8-bit RGB"),
        ("sparse_fluorescence.tif", "not a brightfield slide"),
    ],
)
def test_a_refusal_names_its_cause_and_needs_review(odd, scorer, name, said):
    result = scorer.score(odd / name)
    assert (result.status, result.label, result.quality.needs_review) == ("error", None, True)
    assert said in result.message


def test_a_stated_scale_scores_a_printers_tiff_and_a_picture(odd, lab, scorer):
    expected = scorer.score(odd / "reference.tif")
    with Scorer(lab.bundle, Runtime(precision="fp32"), SlideOptions(mpp=1)) as told:
        for result in told.score_many([odd / "dpi_600.tif", odd / "mixed_folder" / "c.png"]):
            assert (result.probabilities, result.mpp_assumed) == (expected.probabilities, True)
    assert (expected.label, expected.mpp_assumed) == ("tumor", False)


def test_both_scenes_are_scored_and_a_colour_profile_is_not_applied(odd, scorer):
    expected, both = scorer.score(odd / "reference.tif"), scorer.score(odd / "two_scenes.ome.tif")
    assert (both.label, both.patches) == ("tumor", pytest.approx(expected.patches, abs=3))
    assert both.scan_note.startswith("2 scenes")
    section, stored = opened(odd / "icc_profile.tif"), tifffile.imread(odd / "icc_profile.tif")
    x, y = section.patches.corners[20]
    assert np.array_equal(pixels_of(section.patches)[20], stored[y : y + 64, x : x + 64])
    assert scorer.score(odd / "icc_profile.tif").label == "tumor"


def test_a_blurred_part_needs_review_from_the_slide_and_from_its_features(odd, lab, scorer, tmp_path):
    cli("mil-train", "extract", odd / "soft_region.tif", "--out", tmp_path, "--encoder", lab.bundle)
    for path in (odd / "soft_region.tif", tmp_path / "soft_region.h5"):
        result = scorer.score(path, tmp_path / "out")
        assert any("out of focus, as at x=" in reason for reason in result.quality.reasons)
        rows = read_csv(tmp_path / "out" / result.slide_id / "patches.csv")
        left, right = ([float(row["focus"]) for row in rows if (int(row["x"]) < 400) == side] for side in (True, False))
        assert np.median(left) < 0.7 * np.median(right)


def test_each_file_of_a_mixed_folder_is_scored_or_named(odd, lab, tmp_path):
    folder = shutil.copytree(odd / "mixed_folder", tmp_path / "in")
    (folder / "e.isyntax").write_bytes(b"x")
    with (folder / "f.unheard").open("wb") as file:
        file.truncate(20_000_000)
    said = cli("mil-infer", folder, "--model", lab.bundle, "--out", tmp_path / "out", status=1).stderr
    rows = {row["slide_id"]: row for row in read_csv(tmp_path / "out" / "results.csv")}
    assert {name: row["label"] for name, row in rows.items()} == {"a": "tumor", "d": "", "e": ""}
    assert {Path(rows["a"][name]).name[0] for name in ("source", "copies")} == {"a", "b"}
    assert all("passed over" in rows[name]["message"] for name in "de")
    assert "c.png" in said and "f.unheard" in said


def test_features_with_a_batch_axis(odd):
    bag = read_features(source_of(odd / "batch_axis.h5"))
    assert (bag.features.shape, bag.layout.coords.shape, bag.layout.size) == ((64, 1024), (64, 2), 96)


@pytest.mark.parametrize(
    ("shape", "page"),
    [
        ((192, 256), {"description": "Aperio Image Library\nlabel 256x192"}),
        ((200, 200), {}),
        ((192, 256), {"description": '{"name": "label"}'}),
        ((256, 256), {"subfiletype": 1}),
        ((100, 300), {"subfiletype": 9}),
    ],
)
@pytest.mark.parametrize("first", [{"description": "Aperio Image Library\n|MPP = 1"}, AT_1_MPP], ids=["svs", "tiff"])
def test_a_tiled_label_is_never_a_level(tmp_path, first, shape, page):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(TISSUE, **TILED, **first)
        tiff.write(TISSUE[::2, ::2], subfiletype=1, **TILED)
        tiff.write(np.full((*shape, 3), (0, 255, 0), np.uint8), **TILED, **page)
    assert [level.width for level in open_slide(tmp_path / "a.tif").levels] == [1024, 512]


def test_scenes_of_a_plain_tiff_lie_side_by_side_at_every_level(tmp_path):
    second = draw_tissue(1, 704, 900)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for scene in (TISSUE[:, :1000], second):
            tiff.write(scene, **TILED, **AT_1_MPP)
            tiff.write(scene[::2, ::2], subfiletype=1, **TILED)
    slide = open_slide(tmp_path / "a.tif")
    expected = np.hstack([np.pad(TISSUE[:, :1000], [(0, 132), (0, 0), (0, 0)], constant_values=255), second])
    for level, step in zip(slide.levels, (1, 2), strict=True):
        tiles = slide.tiles(level, 64)
        found = np.vstack([np.hstack([tiles.read(x, y) for x in range(tiles.columns)]) for y in range(tiles.rows)])
        assert np.array_equal(found[: level.height, : level.width], expected[::step, ::step])


def reduced(picture, factor):
    return np.asarray(Image.fromarray(picture).reduce(factor))


@pytest.mark.parametrize(
    ("second", "page", "note", "doubted"),
    [
        (reduced(TISSUE, 5), AT_1_MPP, "", False),
        (reduced(TISSUE, 2), {}, "", False),
        (np.asarray(Image.fromarray(reduced(TISSUE, 4)).resize((1024, 768))), AT_1_MPP, "focal plane 1 of 2", False),
        (OTHER, AT_1_MPP, "2 scenes", False),
        (OTHER[192:576, 256:768], AT_1_MPP, "2 scenes", False),
        (OTHER[:700], AT_1_MPP | {"tile": None}, "2 scenes", False),
        (OTHER[:700], {}, "", True),
        (OTHER[:200, :200], AT_1_MPP, "", True),
    ],
    ids=["fivefold", "half", "plane", "scene", "half-size scene", "strips", "no scale", "scene or label"],
)
def test_a_second_page_is_told_by_its_content_or_doubted(tmp_path, second, page, note, doubted):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(TISSUE, **TILED, **AT_1_MPP)
        tiff.write(second, **TILED | page)
    slide = open_slide(tmp_path / "a.tif")
    assert (slide.note[: len(note) or None], bool(slide.doubts)) == (note, doubted)


@pytest.mark.parametrize(
    ("described", "said"),
    [
        (OME | {"Name": "Macro met"}, "2 scenes"),
        (OME | {"Name": "a.vsi - label"}, "was not scored"),
        ({}, "was not scored"),
        ({"PhysicalSizeX": 2.0, "PhysicalSizeY": 2.0}, "scenes differ"),
    ],
)
def test_no_second_ome_image_is_dropped_in_silence(scorer, tmp_path, described, said):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(TISSUE, **TILED | {"metadata": dict(OME)})
        tiff.write(OTHER[:700], **TILED | {"metadata": described})
    assert said in scorer.score(tmp_path / "a.ome.tif").summary()


def test_a_stack_of_different_pictures_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([TISSUE, OTHER]), imagej=True, metadata={"axes": "ZYXS"})
    with pytest.raises(InputError, match="not focal planes"):
        open_slide(tmp_path / "a.tif")


def test_the_sharpest_plane_need_not_be_the_middle_one_and_channels_go_by_name(tmp_path):
    soft = np.asarray(Image.fromarray(TISSUE).reduce(3).resize((1024, 768)))
    planes = np.stack([soft, soft, TISSUE])[..., ::-1].transpose(3, 0, 1, 2)
    described = OME | {"axes": "CZYX", "Channel": {"Name": ["Blue", "Green", "Red"]}}
    tifffile.imwrite(
        tmp_path / "a.tif", planes, ome=True, tile=(128, 128), photometric="minisblack", metadata=described
    )
    slide = open_slide(tmp_path / "a.tif")
    assert slide.note == "focal plane 3 of 3, the sharpest"
    assert np.array_equal(slide.tiles(slide.levels[0], 64).read(3, 2), TISSUE[256:384, 384:512])


def test_a_vast_sparse_slide_reads_only_its_stored_tiles_and_keeps_its_origin(tmp_path):
    side, count = 1024, 196
    stored = imagecodecs.zlib_encode(np.pad(TISSUE, [(0, 256), (0, 0), (0, 0)], "edge"))
    tiles = (stored if index == 100 * count + 150 else b"" for index in range(count**2))
    options = TILED | AT_1_MPP | {"tile": (side, side), "compression": "zlib", "dtype": "uint8"}
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(side * count, side * count, 3), **options)
    section = section_of(tmp_path / "a.tif", 256, 64)
    assert {tuple(corner) for corner in (section.patches.corners // side).tolist()} == {(150, 100)}
    assert section.slide.origin == (0, 0)


@pytest.fixture
def write_dicom(shared, monkeypatch):
    monkeypatch.syspath_prepend(shared / "tools")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    import odd_slides

    def write(path, picture, mpp, encode=lambda tile: imagecodecs.jpeg8_encode(tile, 95), **more):
        odd_slides.write_dicom(path, odd_slides.Source(picture, mpp), [(0, picture)], encode, **more)

    return write


def test_a_dicom_pyramid_with_a_threefold_level_and_rgb_frames_marked_jfif(write_dicom, tmp_path):
    def marked(tile):
        stream = imagecodecs.jpeg8_encode(tile, 95, colorspace="RGB", outcolorspace="RGB")
        return stream[:2] + b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00" + stream[2:]

    picture, series = draw_tissue(0, 1536, 1152), {"SeriesInstanceUID": pydicom.uid.generate_uid(), "colour": "RGB"}
    third = np.asarray(Image.fromarray(picture).reduce(3))
    write_dicom(tmp_path / "s" / "0.dcm", picture, 1, marked, **series)
    write_dicom(tmp_path / "s" / "1.dcm", third, 3, marked, **series)
    slide = open_slide(tmp_path / "s" / "1.dcm")
    assert [level.downsample for level in slide.levels] == [1, 3]
    for level, expected in zip(slide.levels, (picture, third), strict=True):
        assert np.abs(slide.tiles(level, 64).read(1, 0).astype(int) - expected[:256, 256:512]).mean() < 2


def test_loose_dicom_series_keep_their_ids_as_files_arrive(write_dicom, tmp_path):
    uid = pydicom.uid.generate_uid()
    write_dicom(tmp_path / "m.dcm", TISSUE, 1, SeriesInstanceUID=uid)
    assert [slide.slide_id for slide in search(tmp_path, is_inbox=True).slides] == ["m"]
    write_dicom(tmp_path / "a.dcm", TISSUE[::2, ::2], 2, SeriesInstanceUID=uid)
    write_dicom(tmp_path / "1.2.840.5", TISSUE, 1)
    (tmp_path / "README").write_text("no slide")
    assert {slide.slide_id: len(slide.files()) for slide in find_slides([tmp_path])} == {"m": 2, "1.2.840.5": 1}


@pytest.mark.parametrize("second", [OTHER, OTHER[:512, :512]], ids=["same size", "smaller"])
def test_two_scans_in_one_dicom_series_are_refused(write_dicom, scorer, tmp_path, second):
    uid = pydicom.uid.generate_uid()
    for name, picture in (("a", TISSUE), ("b", second)):
        write_dicom(tmp_path / f"{name}.dcm", picture, 1, SeriesInstanceUID=uid)
    assert "several scans" in scorer.score(tmp_path).message


def test_an_unreadable_czi_names_jpeg_xr(scorer, tmp_path):
    (tmp_path / "a.czi").write_bytes(b"ZISRAWFILE")
    assert "JPEG XR" in scorer.score(tmp_path / "a.czi").message
