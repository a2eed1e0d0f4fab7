"""Build CIFAR-10-MIL (section 4.1.1 of the CroCo paper) as cohorts that `compare.py` and `mil-train` read.

A bag is 100 images, of which none is used twice. Half the bags hold trucks. Each image is a cell of a 10 × 10 grid,
and the trucks are outlined like lesions.
"""

import argparse
import json
import tarfile
from pathlib import Path

import h5py
import numpy as np
import shapely
import torch
from PIL import Image

from mil_engine.core.storage import write_text
from mil_engine.outputs.text import csv_text
from mil_train.extraction.encoders.choice import EncoderChoice
from mil_train.extraction.encoders.load import load_encoder
from mil_train.network.small_cnn import SIDE

BAG = 100
COORDS = SIDE * np.stack(np.divmod(np.arange(BAG), 10), axis=1)


def read_images(archive):
    """Pixels [images, 32, 32, 3], and each image's split and class."""
    with tarfile.open(archive) as tar:
        found = {each.name: np.asarray(Image.open(tar.extractfile(each))) for each in tar if each.isfile()}
    names = sorted(found)
    splits, classes = np.array([Path(name).parts[-3:-1] for name in names]).T
    return np.stack([found[name] for name in names]), splits, classes


def encode(pixels, name, patch_px):
    encoder, _ = load_encoder(EncoderChoice(name, patch_px=patch_px, recipe="plain"))
    features = []
    for start in range(0, len(pixels), BAG):
        batch = [Image.fromarray(image).resize((patch_px, patch_px)) for image in pixels[start : start + BAG]]
        features.append(encoder(torch.from_numpy(np.stack(batch))).numpy())
    return np.concatenate(features)


def deal_bags(trucks, others, per_bag, rng):
    """[bags, 100] image numbers: a negative and a positive bag in turn, until either kind of image runs out."""
    pairs = min(len(trucks) // per_bag, len(others) // (2 * BAG - per_bag))
    rest = rng.choice(others, (pairs, 2 * BAG - per_bag), replace=False)
    dealt = np.hstack([rest, rng.choice(trucks, (pairs, per_bag), replace=False)])
    return rng.permuted(dealt.reshape(-1, BAG), axis=1)


def write_cohort(out, features, splits, is_truck, per_bag):
    (out / "features").mkdir(parents=True, exist_ok=True)
    rows, rng = [["slide_id", "label", "split"]], np.random.default_rng(0)
    for split in ("train", "test"):
        trucks, others = (np.flatnonzero((splits == split) & kind) for kind in (is_truck, ~is_truck))
        for number, bag in enumerate(deal_bags(trucks, others, per_bag, rng)):
            name, corners = f"{split}_{number:03}", COORDS[is_truck[bag]]
            rows.append([name, "truck" if len(corners) else "negative", split])
            with h5py.File(out / "features" / f"{name}.h5", "w") as file:
                file["features"], file["coords"] = features[bag], COORDS
                file["coords"].attrs["patch_size_level0"] = SIDE
            outlines = [
                {"type": "Feature", "geometry": box.__geo_interface__, "properties": {"classification": "truck"}}
                for box in shapely.box(*corners.T, *(corners + SIDE).T)
            ]
            write_text(out / "annotations" / f"{name}.geojson", json.dumps(outlines))
    write_text(out / "labels.csv", csv_text(rows))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="a tar of train/<class>/ and test/<class>/ images")
    parser.add_argument("--out", type=Path, required=True, help="gets a cohort for each of --positives")
    parser.add_argument("--positives", type=int, nargs="+", default=[5, 10, 20], help="trucks in a positive bag")
    parser.add_argument("--encoder", default="resnet18", help="frozen; or `pixels`")
    parser.add_argument("--patch-px", type=int, default=64)
    given = parser.parse_args(arguments)
    pixels, splits, classes = read_images(given.archive)
    if given.encoder == "pixels":
        features = pixels.reshape(len(pixels), -1).astype(np.float16)
    else:
        features = encode(pixels, given.encoder, given.patch_px)
    for per_bag in given.positives:
        write_cohort(given.out / str(per_bag), features, splits, classes == "truck", per_bag)


if __name__ == "__main__":
    main()
