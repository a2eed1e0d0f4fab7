"""Write Aperio-style slides whose tissue is a mosaic of real, labelled H&E patches.

    mosaic.py cohort OUT_DIR          slides/, annotations/, labels.csv: a labelled cohort
    mosaic.py bench OUT.svs           one slide of a given tissue area, for timing

The pixels are real; their arrangement is not. A pool is a tar archive of patches in the folders 0/ (normal) and
1/ (tumour), such as a part of PatchCamelyon.
"""

from __future__ import annotations

import argparse
import csv
import io
import json
import tarfile
from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from rescan import restain

CELL_PX = 96
GLASS = 243
CODECS = ("aperio-rgb", "ycbcr", "jpeg2000")


class Pool:
    """The patches of a tar archive with folders 0/ (normal) and 1/ (tumour), at each level."""

    def __init__(self, archive: Path, downsamples: list[int], cell_px: int = CELL_PX) -> None:
        images, labels = [], []
        with tarfile.open(archive) as tar:
            for member in tar:
                if (file := tar.extractfile(member)) is not None:
                    image = Image.open(io.BytesIO(file.read())).convert("RGB")
                    images.append(image.resize((cell_px, cell_px)))
                    labels.append(int(Path(member.name).parent.name))
        self.normal, self.tumour = (np.flatnonzero(np.array(labels) == c) for c in (0, 1))
        images.append(Image.new("RGB", (cell_px, cell_px), (GLASS,) * 3))  # index -1
        self.levels = {d: np.stack([np.asarray(i.reduce(d)) for i in images]) for d in downsamples}


def nearest(distance: np.ndarray, count: int) -> np.ndarray:
    """Mask of the `count` cells with the smallest distance."""
    mask = np.zeros(distance.size, bool)
    mask[np.argsort(distance, axis=None, kind="stable")[:count]] = True
    return mask.reshape(distance.shape)


def lay_out(rng: np.random.Generator, cells: int, tumour_cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Masks of one lobed tissue section on glass, and of one lesion inside it."""
    rows = int(np.sqrt(cells) * 1.6) + 4
    y, x = np.mgrid[:rows, : int(rows * 1.3)]
    dy, dx = y - y.mean(), (x - x.mean()) / 1.3
    angle = np.arctan2(dy, dx)
    lobes = 1 + sum(0.1 * np.sin(k * angle + rng.uniform(0, 7)) for k in (2, 3, 5))
    tissue = nearest(np.hypot(dy, dx) / lobes, cells)
    cy, cx = rng.choice(np.argwhere(tissue))
    return tissue, nearest(np.where(tissue, np.hypot(y - cy, x - cx), np.inf), tumour_cells)


def fill(rng: np.random.Generator, pool: Pool, tissue: np.ndarray, lesion: np.ndarray) -> np.ndarray:
    """The pool index of every cell; a patch repeats only where the pool is too small."""
    grid = np.full(tissue.shape, -1)
    for mask, choices in ((tissue & ~lesion, pool.normal), (lesion, pool.tumour)):
        grid[mask] = rng.choice(choices, mask.sum(), replace=mask.sum() > len(choices))
    return grid


def tiles(cells: np.ndarray, grid: np.ndarray, tile_px: int) -> Iterator[np.ndarray]:
    """One level's tiles in row-major order, holding one band of the slide at a time."""
    side = cells.shape[1]
    height, width = grid.shape[0] * side, grid.shape[1] * side
    for top in range(0, height, tile_px):
        first = top // side
        band = cells[grid[first : (top + tile_px) // side + 1]]
        band = band.transpose(0, 2, 1, 3, 4).reshape(-1, width, 3)[top - first * side :][:tile_px]
        padding = ((0, tile_px - len(band)), (0, -width % tile_px), (0, 0))
        band = np.pad(band, padding, constant_values=GLASS)
        for left in range(0, width, tile_px):
            yield np.ascontiguousarray(band[:, left : left + tile_px])


def aperio_jpeg(tile: np.ndarray) -> tuple[bytes, bytes]:
    """(tables, stream) as Aperio stores them: RGB samples, and nothing in the stream says so."""
    data = bytearray(imagecodecs.jpeg8_encode(tile, level=70, colorspace="RGB", outcolorspace="RGB"))
    tables, frame, at = b"", b"", 2
    while data[at + 1] != 0xDA:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        if data[at + 1] in (0xDB, 0xC4):
            tables += data[at:end]
        elif data[at + 1] == 0xC0:
            data[at + 10 : end : 3] = b"\0\1\2"
            frame = bytes(data[at:end])
        at = end
    data[at + 5 : at + 11 : 2] = b"\0\1\2"
    return b"\xff\xd8" + tables + b"\xff\xd9", b"\xff\xd8" + frame + data[at:]


def write_slide(
    path: Path, pool: Pool, grid: np.ndarray, mpp: float, codec: str, stain: np.ndarray | None = None
) -> None:
    tile_px = 240 if codec == "aperio-rgb" else 256
    with tifffile.TiffWriter(path, bigtiff=grid.size > 1_000_000) as tiff:
        for downsample, cells in pool.levels.items():
            height, width = (n * cells.shape[1] for n in grid.shape)
            data: Iterator[np.ndarray | bytes] = tiles(cells, grid, tile_px)
            if stain is not None:
                data = (restain(tile, stain) for tile in data)
            if codec == "aperio-rgb":
                data = (aperio_jpeg(tile)[1] for tile in data)
                options = {
                    "compression": "jpeg",
                    "compressionargs": {"outcolorspace": "rgb"},
                    "subsampling": (1, 1),
                    "jpegtables": aperio_jpeg(cells[0])[0],
                }
            elif codec == "ycbcr":
                options = {"compression": "jpeg", "compressionargs": {"level": 85}}
            else:
                data = (imagecodecs.jpeg2k_encode(t, level=35, codecformat="j2k") for t in data)
                options = {"compression": 33005}
            text = f"Aperio Image Library (mosaic)\n{width}x{height} ({tile_px}x{tile_px})"
            if downsample == 1:
                text += f"|AppMag = {round(10 / mpp)}|MPP = {mpp}"
            tiff.write(
                data, shape=(height, width, 3), dtype="uint8", tile=(tile_px, tile_px),
                photometric="rgb", description=text, metadata=None, **options,
            )  # fmt: skip


def write_annotation(path: Path, lesion: np.ndarray) -> None:
    """QuPath GeoJSON in level-0 pixels: one rectangle per horizontal run of tumour cells."""
    features = []
    for row, line in enumerate(lesion):
        edges = np.flatnonzero(np.diff(np.r_[0, line, 0])) * CELL_PX
        top, bottom = row * CELL_PX, (row + 1) * CELL_PX
        for left, right in edges.reshape(-1, 2).tolist():
            ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
            kind = {"name": "Tumor", "color": [200, 0, 0]}
            features.append({
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [ring]},
                "properties": {"objectType": "annotation", "classification": kind},
            })  # fmt: skip
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def cohort(args: argparse.Namespace) -> None:
    rng = np.random.default_rng(args.seed)
    for folder in ("slides", "annotations"):
        (args.out / folder).mkdir(parents=True, exist_ok=True)
    rows = [("slide_id", "case_id", "label", "split", "tumour_fraction")]
    for split, archive, count in (("train", args.train_pool, args.train), ("test", args.test_pool, args.test)):
        pool = Pool(archive, args.downsamples)
        for index in range(count):
            cells = int(rng.integers(args.cells[0], args.cells[1] + 1))
            fraction = np.exp(rng.uniform(*np.log(args.lesion)))
            tissue, lesion = lay_out(rng, cells, max(1, round(cells * fraction)) if index % 2 else 0)
            name = f"{split}_{index:03d}"
            grid, stain = fill(rng, pool, tissue, lesion), None
            if args.stain_sd:
                stain = (np.eye(3) + rng.normal(0, args.stain_sd / 3, (3, 3))) * np.exp(rng.normal(0, args.stain_sd))
            write_slide(args.out / "slides" / f"{name}.svs", pool, grid, args.mpp, args.codec, stain)
            write_annotation(args.out / "annotations" / f"{name}.geojson", lesion)
            rows.append((name, name, "tumor" if index % 2 else "normal", split, f"{lesion.sum() / cells:.4f}"))
    with (args.out / "labels.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def bench(args: argparse.Namespace) -> None:
    rng = np.random.default_rng(args.seed)
    pool = Pool(args.pool, args.downsamples, CELL_PX * args.magnify)
    cells = round(args.tissue_mm2 * 1e6 / (CELL_PX * args.mpp) ** 2)
    grid = fill(rng, pool, *lay_out(rng, cells, round(cells * args.lesion)))
    write_slide(args.out, pool, grid, args.mpp / args.magnify, args.codec)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    many, one = commands.add_parser("cohort"), commands.add_parser("bench")
    for command, run in ((many, cohort), (one, bench)):
        command.set_defaults(run=run)
        command.add_argument("out", type=Path)
        command.add_argument("--seed", type=int, default=0)
        command.add_argument("--codec", choices=CODECS, default=CODECS[0])
        command.add_argument("--downsamples", type=int, nargs="+", default=[1, 4, 16, 32], help="divisors of 96")
    many.add_argument("--mpp", type=float, default=1.0)
    many.add_argument("--train", type=int, default=200, help="number of training slides")
    many.add_argument("--test", type=int, default=100, help="number of test slides")
    many.add_argument("--cells", type=int, nargs=2, default=[100, 400], help="least and most tissue cells a slide")
    many.add_argument("--lesion", type=float, nargs=2, default=[0.005, 0.3], help="least and most share of a slide")
    many.add_argument("--stain-sd", type=float, default=0, help="give each slide a stain of its own; 0.25 is usual")
    many.add_argument("--train-pool", type=Path, required=True)
    many.add_argument("--test-pool", type=Path, required=True)
    one.add_argument("--tissue-mm2", type=float, default=16.4, help="16.4 is 1,000 patches of 128 um")
    one.add_argument("--mpp", type=float, default=0.5, help="0.5 is 20x, 0.25 is 40x")
    one.add_argument("--magnify", type=int, default=1, help="2 shows the same tissue at half the µm/px")
    one.add_argument("--lesion", type=float, default=0.05, help="its share of the tissue")
    one.add_argument("--pool", type=Path, required=True)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
