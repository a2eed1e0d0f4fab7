"""Drawn H&E-like slides with planted lesions, for the demo and the tests. They are no model of real tissue."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image, ImageDraw

GLASS, STROMA = (244, 244, 244), (226, 168, 200)
NUCLEUS, TUMOUR_NUCLEUS = (112, 72, 152), (78, 36, 122)


@dataclass(frozen=True)
class Lesion:
    x: int
    y: int
    radius: int


def draw_tissue(seed, width=1536, height=1152, lesion=None):
    """A lobed section on glass, at about 1 µm/px. A lesion has larger, darker and more crowded nuclei."""
    rng = np.random.default_rng(seed)
    tint = rng.integers(-6, 7, 3)
    picture = Image.new("RGB", (width, height), tuple(STROMA + tint))
    draw = ImageDraw.Draw(picture)
    for x, y, dx, dy in rng.uniform((0, 0, -40, -12), (width, height, 40, 12), (width * height // 900, 4)):
        draw.line((x, y, x + dx, y + dy), tuple(STROMA + tint + rng.integers(-22, 22)), 3)
    for x, y, radius in rng.uniform((0, 0, 2), (width, height, 4), (width * height // 500, 3)):
        draw.circle((x, y), radius, tuple(NUCLEUS + tint))
    if lesion:
        for reach, angle, radius in rng.uniform((0, 0, 5), (1, 2 * np.pi, 9), (lesion.radius**2 // 70, 3)):
            offset = lesion.radius * np.sqrt(reach) * np.array([np.cos(angle), np.sin(angle)])
            draw.circle(tuple(offset + np.array([lesion.x, lesion.y])), radius, tuple(TUMOUR_NUCLEUS + tint), STROMA)
    angles = np.linspace(0, 2 * np.pi, 120)
    reach = 0.43 + sum(0.02 * np.sin(lobes * angles + rng.uniform(0, 7)) for lobes in (2, 3, 5))
    outline = np.c_[width * (0.5 + reach * np.cos(angles)), height * (0.5 + reach * np.sin(angles))]
    section = Image.new("L", picture.size)
    ImageDraw.Draw(section).polygon(outline.ravel().tolist(), 255)
    return np.array(Image.composite(picture, Image.new("RGB", picture.size, GLASS), section))


def write_svs(path, pixels, mpp=1.0, downsamples=(1, 4), tile=256, compression="jpeg", description=None):
    """A pyramid that OpenSlide takes for an Aperio slide."""
    stated = description or "Aperio Image Library (drawn)" + (f"\n|MPP = {mpp}" if mpp else "")
    with tifffile.TiffWriter(path) as tiff:
        for downsample in downsamples:
            level = np.asarray(Image.fromarray(pixels).reduce(downsample))
            tiff.write(level, tile=(tile, tile), compression=compression, description=stated.encode(), metadata=None)
    return Path(path)


def write_large_svs(path, tiles_a_side, tile=240):
    """A 20x slide that is all tissue, quickly: 16 tiles in the RGB JPEG of Aperio's scanners, repeated at random."""
    picture = draw_tissue(0, 8 * tile, 8 * tile)[2 * tile : 6 * tile, 2 * tile : 6 * tile]
    tiles = picture.reshape(4, tile, 4, tile, 3).swapaxes(1, 2).reshape(16, tile, tile, 3)
    chosen = np.random.default_rng(0).integers(16, size=(tiles_a_side, tiles_a_side))
    streams = [imagecodecs.jpeg8_encode(each, 70, colorspace="RGB", outcolorspace="RGB") for each in tiles]
    options = {
        "tile": (tile, tile),
        "compression": "jpeg",
        "description": "Aperio (drawn)\n|MPP = 0.5",
        "metadata": None,
    }
    with tifffile.TiffWriter(path) as tiff:
        rgb = {"dtype": "uint8", "compressionargs": {"outcolorspace": "rgb"}, "subsampling": (1, 1)}
        tiff.write((streams[index] for index in chosen.flat), shape=(tiles_a_side * tile,) * 2 + (3,), **rgb, **options)
        for downsample in (4, 16):
            small = np.stack([Image.fromarray(each).reduce(downsample) for each in tiles])[chosen].swapaxes(1, 2)
            tiff.write(small.reshape(tiles_a_side * tile // downsample, -1, 3), **options)
    return Path(path)


def random_lesion(seed, width=1536, height=1152):
    x, y, radius = np.random.default_rng([seed, 1]).uniform((0.35, 0.35, 0.09), (0.65, 0.65, 0.17))
    return Lesion(round(x * width), round(y * height), round(radius * height))


def write_pieces(path, with_lesion, width=1024, height=768):
    """Four sections in two rows, with glass between. Those whose numbers are in `with_lesion` have one."""
    sections = [
        draw_tissue(
            100 + number, width, height, random_lesion(number, width, height) if number in with_lesion else None
        )
        for number in range(4)
    ]
    apart = np.pad(sections, [(0, 0), (height // 8,) * 2, (width // 8,) * 2, (0, 0)], constant_values=GLASS[0])
    return write_svs(path, np.vstack([np.hstack(apart[:2]), np.hstack(apart[2:])]))


def write_cohort(folder, train, test, width=1536, height=1152):
    """`slides/`, `annotations/` and `labels.csv`; every second slide has a lesion. Returns the lesions by slide id."""
    for name in ("slides", "annotations"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    rows, lesions = [("slide_id", "case_id", "label", "split")], {}
    for index in range(train + test):
        name, lesion = f"slide_{index:02d}", random_lesion(index, width, height) if index % 2 else None
        write_svs(folder / "slides" / f"{name}.svs", draw_tissue(index, width, height, lesion))
        rows.append((name, name, "tumor" if lesion else "normal", "train" if index < train else "test"))
        if lesion:
            lesions[name], angles = lesion, np.linspace(0, 2 * np.pi, 33)
            ring = np.c_[lesion.x + lesion.radius * np.cos(angles), lesion.y + lesion.radius * np.sin(angles)].round()
            geometry = {"type": "Polygon", "coordinates": [ring.tolist()]}
            feature = {"type": "Feature", "geometry": geometry, "properties": {"classification": "Tumor"}}
            (folder / "annotations" / f"{name}.geojson").write_text(json.dumps(feature))
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return lesions
