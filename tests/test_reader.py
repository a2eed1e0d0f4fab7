"""The grid and the fast reader, against OpenSlide and Pillow."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from helpers import cli, pixels_of, section_of
from mil_engine.core.errors import DamagedTileError, InputError
from mil_engine.inputs.discover import source_of
from mil_engine.inputs.features.files import read_features
from mil_engine.inputs.slides import tiff_tiles
from mil_engine.inputs.slides.jpeg import decode_into
from mil_engine.inputs.slides.levels import Level, true_downsample
from mil_engine.inputs.slides.openslide_file import RegionTiles
from mil_engine.inputs.slides.slide import open_slide
from mil_engine.inputs.slides.tiff_tiles import TiffTiles
from mil_engine.patching.geometry import lay_grid
from mil_engine.patching.patches import Patches
from mil_engine.patching.reader import read_batches
from synthetic import draw_tissue, write_svs

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
SEEDED = settings(derandomize=True, deadline=None, database=None)


def through_openslide(path, level, corners, side, size):
    with openslide.OpenSlide(path) as slide:
        scale = slide.level_downsamples[level]
        regions = (slide.read_region((round(x * scale), round(y * scale)), level, (side, side)) for x, y in corners)
        return np.stack([region.convert("RGB").resize((size, size), Image.Resampling.BILINEAR) for region in regions])


@SEEDED
@given(
    mpp=st.floats(0.1, 0.7),
    downsamples=st.sets(st.sampled_from([2, 3.9999, 4, 8, 32])),
    size=st.tuples(st.integers(2000, 100_000), st.integers(2000, 100_000)),
    patch_um=st.floats(128, 512),
)
def test_grid_takes_the_coarsest_fine_enough_level_and_covers_the_slide(mpp, downsamples, size, patch_um):
    levels = [Level(i, int(size[0] / d), int(size[1] / d), d) for i, d in enumerate(sorted({1, *downsamples}))]
    grid = lay_grid(levels, mpp, patch_um, 224)
    level_mpp, wanted = mpp * grid.level.downsample, 1.02 * patch_um / 224
    assert level_mpp <= wanted * (1 + 1e-9) or grid.level.index == 0
    assert all(mpp * level.downsample > wanted * (1 - 1e-9) for level in levels[grid.level.index + 1 :])
    assert abs(grid.side * level_mpp - patch_um) <= level_mpp / 2 + 1e-9
    assert 0 <= grid.level.width - grid.columns * grid.side < grid.side
    assert 0 <= grid.level.height - grid.rows * grid.side < grid.side


def test_enlarging_by_over_a_quarter_is_refused():
    levels = [Level(0, 5000, 5000, 1)]
    assert lay_grid(levels, 0.71, 128, 224).side == 180
    with pytest.raises(InputError, match="too coarse"):
        lay_grid(levels, 0.72, 128, 224)


@pytest.mark.parametrize(
    ("full", "size", "tile", "expected"),
    [
        ((40_003, 30_002), (10_001, 7501), 240, 4),
        ((17_920, 17_920), (9216, 9216), 512, 2),
        ((3000, 3000), (1200, 1200), 256, 2.5),
    ],
)
def test_rounding_and_padding_do_not_distort_a_downsample(full, size, tile, expected):
    assert true_downsample(full, size, tile, full[0] / size[0]) == expected


@settings(SEEDED, max_examples=30)
@given(
    tile=st.sampled_from([16, 48, 240, 256]),
    compression=st.sampled_from(["jpeg", "lzw", "zlib"]),
    level=st.integers(0, 1),
    side=st.integers(20, 150),
    size=st.integers(16, 100),
    batch=st.integers(1, 9),
    seed=st.integers(0, 99),
)
def test_fast_reader_equals_openslide(tmp_path_factory, tile, compression, level, side, size, batch, seed):
    rng = np.random.default_rng(seed)
    picture = np.asarray(Image.fromarray(rng.integers(0, 256, (100, 130, 3), np.uint8)).resize((520, 404)))
    path = write_svs(tmp_path_factory.mktemp("slide") / "a.svs", picture, 1, (1, 2), tile, compression)
    slide = open_slide(path)
    chosen = slide.levels[level]
    corners = np.argwhere(rng.random((chosen.height // side, chosen.width // side)) < 0.6)[:, ::-1] * side
    assume(len(corners))
    tiles = slide.tiles(chosen, side)
    assert isinstance(tiles, TiffTiles)
    expected = through_openslide(path, level, corners.tolist(), side, size)
    for source in (tiles, RegionTiles(slide, chosen, side)):
        assert np.array_equal(pixels_of(Patches(source, corners, side, size, "bilinear"), batch), expected)


def test_each_tile_is_decoded_once_and_reading_stays_close_to_the_consumer(tmp_path, monkeypatch):
    patches = section_of(write_svs(tmp_path / "a.svs", draw_tissue(0), tile=48)).patches
    decoded, fill = [], patches.tiles.fill
    monkeypatch.setattr(patches.tiles, "fill", lambda *given: decoded.append(given[:2]) or fill(*given))
    batches = read_batches(patches, 2, threads=2)
    next(batches)
    assert len(decoded) <= 5 * 2 * 9
    assert sum(map(len, batches)) == len(patches) - 2
    assert set(Counter(decoded).values()) == {1}


def test_tiles_are_read_without_the_lock_where_the_system_can_and_alike_where_it_cannot(tmp_path, monkeypatch):
    patches = section_of(write_svs(tmp_path / "a.svs", draw_tissue(0), tile=48)).patches
    with monkeypatch.context() as patch:
        patch.setattr(patches.tiles, "_lock", None)
        pixels = pixels_of(patches)
    monkeypatch.setattr(tiff_tiles, "READS_AT_OFFSET", False)
    assert np.array_equal(pixels_of(patches), pixels)


@pytest.mark.parametrize("shape", [(32, 48), (48, 64), (24, 96)])
def test_a_tile_of_another_size_is_damage_and_writes_nothing_beyond_its_place(shape):
    out = np.zeros((2, 48, 48, 3), np.uint8)
    with pytest.raises(DamagedTileError):
        decode_into(imagecodecs.jpeg8_encode(np.full((*shape, 3), 200, np.uint8)), out[0])
    assert not out[1].any()


def test_fast_reader_steps_aside_when_its_colours_differ(tmp_path):
    """Aperio's other JPEG 2000 kind holds YCbCr, and only the compression code says so."""
    picture = draw_tissue(0, 512, 512)
    stored = np.asarray(Image.fromarray(picture).convert("YCbCr"))
    corners = [(y, x) for y in (0, 256) for x in (0, 256)]
    tiles = (
        imagecodecs.jpeg2k_encode(stored[y : y + 256, x : x + 256], codecformat="j2k", mct=False) for y, x in corners
    )
    options = {"shape": picture.shape, "dtype": "uint8", "tile": (256, 256), "compression": 33003, "photometric": "rgb"}
    tifffile.imwrite(tmp_path / "a.svs", tiles, description="Aperio Image Library\n|MPP = 1", metadata=None, **options)
    patches = section_of(tmp_path / "a.svs").patches
    assert isinstance(patches.tiles, RegionTiles)
    x, y = patches.corners[9]
    assert np.abs(pixels_of(patches)[9].astype(int) - picture[y : y + 64, x : x + 64]).max() <= 4


@pytest.mark.parametrize("codec", ["aperio-rgb", "ycbcr", "jpeg2000"])
@pytest.mark.parametrize(("scale", "level"), [([], 0), (["--mpp", "0.243", "--downsamples", "1", "2", "4", "32"], 1)])
def test_mosaic_codecs_equal_openslide(shared, tmp_path, codec, scale, level):
    path = tmp_path / "a.svs"
    pool = shared / "data" / "pcam" / "valid.tar.gz"
    command = [sys.executable, BENCHMARKS / "mosaic.py", "bench", path, "--pool", pool, "--tissue-mm2", "0.1"]
    subprocess.run([*command, "--codec", codec, *scale], check=True)
    section = section_of(path, 128, 224)
    assert isinstance(section.patches.tiles, TiffTiles)
    assert section.grid.level.index == level
    expected = through_openslide(path, level, section.patches.corners.tolist(), section.grid.side, 224)
    assert np.abs(pixels_of(section.patches).astype(int) - expected).max() <= (codec == "jpeg2000")


def test_features_equal_the_baseline_and_other_tools(shared, tmp_path):
    slide = shared / "data" / "slides" / "cmu-1-small-region.svs"
    options = "--precision", "fp32", "--patch-um", 127.744, "--recipe", "plain"
    cli("mil-train", "extract", slide, "--out", tmp_path, *options)
    ours = read_features(source_of(tmp_path / "cmu-1-small-region.h5"))
    np.save(tmp_path / "coords.npy", ours.layout.coords)
    command = [sys.executable, BENCHMARKS / "yardstick.py", slide, "--patch-um", "127.744"]
    printed = subprocess.check_output([*command, "--coords", tmp_path / "coords.npy", "--out", tmp_path / "theirs.npz"])
    assert json.loads(printed)["patches"] == len(ours.features)
    assert np.abs(ours.features - np.load(tmp_path / "theirs.npz")["features"]).max() < 1e-3

    trident = read_features(source_of(shared / "data" / "peer_features" / "trident" / "cmu-1-small-region.h5"))
    mine, theirs = np.nonzero((ours.layout.coords[:, None] == trident.layout.coords).all(axis=2))
    assert len(mine) > 40
    assert np.abs(ours.features[mine] - trident.features[theirs]).max() < 0.01
