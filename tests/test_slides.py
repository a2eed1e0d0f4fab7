"""The slides that users bring, and the right result for each."""

import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw

from helpers import cli, damage_tile, pixels_of, read_csv, section_of
from mil_engine import Runtime, Scorer, SlideOptions
from mil_engine.core.errors import DamagedTileError, InputError, NoTissueError, UsageError
from mil_engine.inputs.discover import find_slides, take_shard
from mil_engine.inputs.slides.openslide_file import RegionTiles
from mil_engine.inputs.slides.slide import open_slide
from mil_engine.inputs.source import strip_suffixes
from synthetic import GLASS, draw_tissue, write_svs

TISSUE = draw_tissue(0, 1024, 768)


def glass(width=1024, height=768, colour=GLASS):
    noise = np.random.default_rng(0).normal(0, 1.5, (height, width, 3))
    return (noise + colour).clip(0, 255).astype(np.uint8)


@pytest.fixture(params=["stain-1", "stain-3"])
def rule(request):
    return request.param


@pytest.fixture
def kept(tmp_path, rule):
    return lambda picture: section_of(write_svs(tmp_path / "a.svs", picture), rule=rule).tissue.kept


def empty_tiles(path, indices):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tag = tiff.pages[0].tags["TileByteCounts"]
        tag.overwrite([0 if index in indices else count for index, count in enumerate(tag.value)])


@pytest.mark.parametrize(
    ("name", "status", "said"),
    [
        ("cmu-1-small-region.svs", "ok", ""),
        ("tcga-cr-7395-01a-01-ts1.svs", "error", "--mpp"),
        ("CMU-1-Small-Region.jpeg.tiff", "error", "implausible"),
        ("dicom_series", "ok", ""),
        ("dicom_overview", "error", "too coarse"),
        ("test3-DAPI-2-(387).ndpi", "error", "not a brightfield slide"),
    ],
)
def test_real_files(shared, scorer, name, status, said):
    result = scorer.score(shared / "data" / "slides" / name)
    assert (result.status, result.label is not None) == (status, status == "ok")
    assert said in result.message


def test_real_conversions_show_the_same_tissue(shared):
    folder = shared / "data" / "slides"
    original = section_of(folder / "cmu-1-small-region.svs", 128, 224).patches
    (series,) = find_slides([folder / "dicom_series"])
    assert series.slide_id == "dicom_series"
    for path, tolerance in (
        (series.path, 0.5),
        *((folder / f"CMU-1-Small-Region.{c}.tiff", 8) for c in ("jpeg", "webp")),
    ):
        other = section_of(path, 128, 224, mpp=0.499).patches
        mine, theirs = np.nonzero((original.corners[:, None] == other.corners).all(axis=2))
        assert len(mine) >= max(len(original), len(other)) - 2
        assert np.abs(pixels_of(original)[mine].astype(int) - pixels_of(other)[theirs]).mean() < tolerance
    assert len(section_of(folder / "tcga-cr-7395-01a-01-ts1.svs", 128, 224, mpp=0.5).patches) > 100


@pytest.mark.parametrize(("mpp", "downsamples"), [(0.265, (1, 4)), (0.25, (1, 2, 4)), (0.5, (1,))])
def test_any_scale_and_pyramid_give_the_same_field_in_the_same_place(tmp_path, mpp, downsamples):
    picture = glass(round(640 / mpp), round(512 / mpp))
    picture[round(128 / mpp) : round(256 / mpp), round(384 / mpp) : round(512 / mpp)] = 180, 90, 160
    section = section_of(write_svs(tmp_path / "a.svs", picture, mpp, downsamples), 128, 112)
    assert np.abs(section.grid.level0(section.patches.corners // section.grid.side) * mpp - [384, 128]).max() < 2
    assert np.abs(pixels_of(section.patches)[0, 2:-2, 2:-2].mean(axis=(0, 1)) - [180, 90, 160]).max() < 2


def test_padded_levels_keep_their_true_scale(tmp_path):
    picture = draw_tissue(0, 1280, 1280)
    with tifffile.TiffWriter(tmp_path / "padded.tif") as tiff:
        half = np.pad(np.asarray(Image.fromarray(picture).reduce(2)), [(0, 128), (0, 128), (0, 0)])
        tiff.write(picture, tile=(256, 256), resolution=(20_000, 20_000), resolutionunit="CENTIMETER", metadata=None)
        tiff.write(half, tile=(256, 256), subfiletype=1, metadata=None)
    padded = section_of(tmp_path / "padded.tif")
    plain = section_of(write_svs(tmp_path / "plain.svs", picture, 0.5, (1, 2), compression="zlib"))
    assert padded.grid.level.downsample == 2
    assert np.array_equal(pixels_of(padded.patches), pixels_of(plain.patches))


def test_mpp_fills_gaps_and_only_force_mpp_overrides(tmp_path):
    stated, silent = write_svs(tmp_path / "a.svs", TISSUE, 1), write_svs(tmp_path / "b.svs", TISSUE, None)
    assert [section_of(path, mpp=0.5).mpp for path in (stated, silent)] == [1, 0.5]
    assert section_of(stated, force_mpp=0.5).mpp == 0.5
    with pytest.raises(UsageError, match="implausible"):
        SlideOptions(mpp=float("nan"))


def test_scale_is_read_however_it_is_written(tmp_path):
    write_svs(tmp_path / "a.svs", TISSUE, description="Aperio Image Library\n|User = Zoë 山田|MPP = 0,4990")
    tifffile.imwrite(
        tmp_path / "b.tif", TISSUE, tile=(256, 256), resolution=((10**7, 499),) * 2, resolutionunit="CENTIMETER"
    )
    tifffile.imwrite(
        tmp_path / "c.ome.tif", TISSUE, tile=(256, 256), metadata={"PhysicalSizeX": 0.499, "PhysicalSizeY": 0.499}
    )
    tifffile.imwrite(
        tmp_path / "strips.tif", TISSUE, rowsperstrip=50, resolution=(25_400 / 0.499,) * 2, compression="lzw"
    )
    sections = [section_of(path) for path in sorted(tmp_path.iterdir())]
    assert [section.mpp for section in sections] == pytest.approx([0.499] * 4, rel=1e-4)
    assert all(np.array_equal(pixels_of(sections[1].patches), pixels_of(section.patches)) for section in sections[2:])


def test_unscanned_tiles_and_black_padding_are_glass(tmp_path):
    picture = np.pad(TISSUE, [(0, 512), (0, 512), (0, 0)])
    path = write_svs(tmp_path / "a.svs", picture, downsamples=(1,))
    empty_tiles(path, {1 * 6 + 1})
    expected = np.pad(section_of(write_svs(tmp_path / "b.svs", TISSUE)).tissue.kept, [(0, 8), (0, 8)])
    expected[4:8, 4:8] = False
    section = section_of(path)
    assert (section.tissue.kept != expected).sum() <= 2
    assert not section.tissue.kept[4:8, 4:8].any()
    assert not section.tissue.marks[:, 17:].any()  # only the rim of the padding looks like a coverslip's edge
    beyond = section.slide.region(section.slide.levels[0], 1500, 0, 64, 64)
    assert (beyond[:, 36:] == 255).all()


@pytest.mark.parametrize("compression", ["jpeg", "zlib", 33005])
def test_a_damaged_tile_gives_no_label_unless_allowed(tmp_path, lab, scorer, compression):
    path = write_svs(tmp_path / "a.svs", TISSUE, tile=128, downsamples=(1, 2), compression=compression)
    whole = scorer.score(path)
    if compression == 33005:
        with tifffile.TiffFile(path, mode="r+") as tiff:
            tag = tiff.pages[0].tags["TileByteCounts"]
            tag.overwrite([count // 2 if index == 2 * 8 + 3 else count for index, count in enumerate(tag.value)])
    else:
        damage_tile(path, 3, 2)
    result = scorer.score(path, tmp_path)
    assert (result.status, result.label) == ("error", None)
    assert "1 damaged tile(s), the first at x=384, y=256" in result.message
    assert {file.name for file in (tmp_path / "a").iterdir()} == {"result.json", "scan.json"}
    with Scorer(lab.bundle, Runtime(precision="fp32"), SlideOptions(max_damaged=0.1)) as lenient:
        result = lenient.score(path, tmp_path)
    assert (result.patches, result.quality.damaged_patches, result.quality.needs_review) == (whole.patches - 4, 4, True)
    assert ("384", "256") not in {(row["x"], row["y"]) for row in read_csv(tmp_path / "a" / "patches.csv")}


def test_damage_in_the_overview_could_hide_tissue(tmp_path):
    path = write_svs(tmp_path / "a.svs", TISSUE, downsamples=(1, 2))
    damage_tile(path, 0, 0, level=1)
    with pytest.raises(InputError, match="tissue could be missed"):
        section_of(path, max_damaged=0.5)


def test_openslide_reads_on_after_a_damaged_tile(tmp_path):
    path = write_svs(tmp_path / "a.svs", TISSUE)
    damage_tile(path, 1, 1)
    slide = open_slide(path)
    tiles = RegionTiles(slide, slide.levels[0], 256)
    with pytest.raises(DamagedTileError):
        tiles.read(1, 1)
    assert np.abs(tiles.read(2, 1).astype(int) - TISSUE[256:512, 512:768]).mean() < 5


def test_a_batch_goes_on_past_bad_files(tmp_path, lab):
    good = lab.slide(12).read_bytes()
    files = {
        "cut.svs": good[: len(good) // 2],
        "short.svs": good[:-50],
        "empty.svs": b"",
        "text.tif": b"hello",
        "x.dcm": b"0",
    }
    for name, content in (files | {"Géant 1.2.SVS": good, "._junk.svs": b""}).items():
        (tmp_path / name).write_bytes(content)
    write_svs(tmp_path / "blank.svs", glass())
    done = cli("mil-infer", tmp_path, "--model", lab.bundle, "--out", tmp_path / "out", status=1)
    statuses = {row["slide_id"]: (row["status"], row["label"]) for row in read_csv(tmp_path / "out" / "results.csv")}
    assert statuses.pop("Géant 1.2") == ("ok", "normal")
    assert statuses.pop("blank") == ("no_tissue", "")
    assert list(statuses.values()) == [("error", "")] * 5
    assert all(name in done.stderr for name in files)


@pytest.mark.parametrize("colour", [GLASS, (255, 255, 255), (222, 226, 234), (240, 238, 225)])
def test_blank_glass_of_any_tint_has_no_tissue(kept, colour):
    with pytest.raises(NoTissueError):
        kept(glass(colour=colour))


def test_faint_small_and_frame_filling_tissue_is_found(kept):
    normal = kept(TISSUE)
    faint = (GLASS + 0.15 * (TISSUE.astype(float) - GLASS)).astype(np.uint8)
    assert (kept(faint) & normal).sum() >= 0.95 * normal.sum()
    assert kept(TISSUE[192:576, 256:768]).all()
    assert kept(faint[192:576, 256:768]).all()
    biopsy = np.full((6144, 6144, 3), GLASS, np.uint8)
    biopsy[5120:5184, 5120:5184] = TISSUE[384:448, 512:576]
    assert np.argwhere(kept(biopsy)).tolist() == [[80, 80]]


def test_fat_is_found(kept):
    fat = Image.fromarray(glass())
    for y in range(100, 668, 52):
        for x in range(100 + y % 104 // 2, 924, 60):
            ImageDraw.Draw(fat).circle((x, y), 32, None, (225, 170, 205), 2)
    assert kept(np.asarray(fat))[2:10, 2:14].mean() > 0.95


@pytest.mark.parametrize("ink", [(30, 70, 170), (20, 130, 100), (35, 35, 38), (150, 150, 150)])
def test_pen_and_coverslip_edges_are_left_out_and_reported(tmp_path, kept, rule, ink):
    picture = Image.fromarray(np.concatenate([TISSUE, glass(512)], axis=1))
    ImageDraw.Draw(picture).line((1200, 0, 1330, 768), ink, 90)
    tissue = section_of(write_svs(tmp_path / "marked.svs", np.asarray(picture)), rule=rule).tissue
    assert not tissue.kept[:, 16:].any()
    assert tissue.kept.sum() >= kept(TISSUE).sum() - 2
    assert 0.1 < tissue.marks_share < 0.3


def test_oversized_slides_are_refused_before_reading(tmp_path):
    options = {
        "dtype": "uint8",
        "description": "Aperio Image Library\n|MPP = 1",
        "metadata": None,
        "compression": "zlib",
    }
    tifffile.imwrite(tmp_path / "wide.svs", iter([b"x"] * 2344), shape=(256, 600_000, 3), tile=(256, 256), **options)
    tifffile.imwrite(tmp_path / "tile.svs", iter([b"x"]), shape=(8192, 8192, 3), tile=(8192, 8192), **options)
    for name in ("wide.svs", "tile.svs"):
        with pytest.raises(InputError, match="limit"):
            section_of(tmp_path / name)


def test_label_images_reach_no_output(tmp_path, scorer):
    path = write_svs(tmp_path / "a.svs", TISSUE)
    scorer.score(path, tmp_path / "without")
    label = np.full((192, 256, 3), (0, 255, 0), np.uint8)
    tifffile.imwrite(
        path,
        label,
        append="force",
        description="Aperio Image Library\nlabel 256x192 Jane",
        metadata=None,
        subfiletype=1,
    )
    scorer.score(path, tmp_path / "with")
    for name in ("heatmap.png", "thumbnail.jpg", "patches.geojson"):
        assert (tmp_path / "with" / "a" / name).read_bytes() == (tmp_path / "without" / "a" / name).read_bytes()
    assert "Jane" not in (tmp_path / "with" / "a" / "report.html").read_text()


def test_ids(tmp_path, lab):
    assert [strip_suffixes(name) for name in ("a.b.SVS", "a.tif.npy", "a.ome.tiff", "1.2")] == ["a.b", "a", "a", "1.2"]
    for name in ("x/a.svs", "y/z/A.tif"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(lab.slide(0), tmp_path / name)
    assert len(find_slides([tmp_path / "x", tmp_path / "x" / "a.svs"])) == 1
    assert [source.slide_id for source in find_slides([tmp_path])] == ["a", "a~2"]


def test_shards_cover_each_slide_once_and_new_slides_move_none(lab):
    sources = find_slides([lab.folder / "slides"])
    shards = [take_shard(sources, index, 3) for index in range(3)]
    assert sorted(source.slide_id for shard in shards for source in shard) == [source.slide_id for source in sources]
    assert take_shard(sources[5:], 1, 3) == [source for source in shards[1] if source in sources[5:]]
