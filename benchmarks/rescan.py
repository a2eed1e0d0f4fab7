"""Write small slides again as another scanner or stain would show them, with the same tissue in the same place.

    rescan.py SLIDE... --out DIR --scanner other.png --reference usual.png
    rescan.py SLIDE... --out DIR --density 0.4 --blur-um 0.6 --magnify 2 --quality 60

`--scanner` gives a colour map, fitted on one field that both that scanner and the reference one imaged. It is a
stand-in: real scanners also differ in ways that no colour map holds.
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, ImageFilter

RIDGE = 2e-4  # one field spans few colours, so the map is drawn toward a plain change of density


def density(rgb: np.ndarray) -> np.ndarray:
    return -np.log((rgb.astype(np.float32) + 1) / 256)


def restain(rgb: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply a 3 x 3 map to the optical densities of uint8 pixels."""
    return np.clip(np.exp(-density(rgb) @ matrix) * 256 - 1, 0, 255).round().astype(np.uint8)


def scanner_matrix(field: Path, reference: Path) -> np.ndarray:
    def samples(path: Path) -> np.ndarray:
        image = Image.open(path).convert("RGB").resize((236, 236)).filter(ImageFilter.GaussianBlur(4))
        return density(np.asarray(image)).reshape(-1, 3)

    ours, theirs = samples(reference), samples(field)
    pull = len(ours) * RIDGE * np.eye(3)
    return np.linalg.solve(ours.T @ ours + pull, ours.T @ theirs + pull * theirs.mean() / ours.mean())


def read(path: Path) -> tuple[np.ndarray, float]:
    """The finest level, and its µm/px."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[0]
        stated = re.search(r"MPP = ([\d.]+)", page.description)
        return page.asarray(), float(stated[1]) if stated else 1e4 / page.resolution[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--scanner", type=Path, help="that scanner's picture of the reference field")
    parser.add_argument("--reference", type=Path, help="the same field from the scanner of these slides")
    parser.add_argument("--density", type=float, default=1, help="under 1 is paler")
    parser.add_argument("--blur-um", type=float, default=0)
    parser.add_argument("--magnify", type=int, default=1, help="2 halves the µm/px")
    parser.add_argument("--quality", type=int, default=90, help="of the JPEG tiles")
    args = parser.parse_args()
    matrix = args.density * (scanner_matrix(args.scanner, args.reference) if args.scanner else np.eye(3))
    args.out.mkdir(parents=True, exist_ok=True)
    for path in args.slides:
        rgb, mpp = read(path)
        for band in np.array_split(rgb, len(rgb) // 8):  # a whole slide in floats would take gigabytes
            band[...] = restain(band, matrix)
        image = Image.fromarray(rgb).filter(ImageFilter.GaussianBlur(args.blur_um / mpp))
        image = image.resize((image.width * args.magnify, image.height * args.magnify), Image.Resampling.LANCZOS)
        tifffile.imwrite(
            args.out / f"{path.stem}.tif", np.asarray(image), tile=(256, 256), photometric="rgb", metadata=None,
            compression="jpeg", compressionargs={"level": args.quality},
            resolution=(1e4 / mpp * args.magnify,) * 2, resolutionunit="CENTIMETER",
        )  # fmt: skip


if __name__ == "__main__":
    main()
