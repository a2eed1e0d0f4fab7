"""Score a cohort's test slides with `mil-infer`, and judge it from its output files alone.

Then blur and recolour some of them, and count how often each kind is flagged for review. That part reads whole slides
into memory, so it suits small ones.
"""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import openslide
from PIL import Image, ImageFilter
from sklearn.metrics import roc_auc_score

from mil_engine.inputs.features.bag import Layout
from mil_engine.model.bundle import Bundle
from mil_train.evaluation.annotations import Annotations

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from synthetic import draw_tissue, write_svs

SHIFTS = {
    "blur of 1 px": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "blur of 3 px": lambda image: image.filter(ImageFilter.GaussianBlur(3)),
    "half the stain": lambda image: image.point(lambda value: 243 * (value / 243) ** 0.5),
    "brown stain": lambda image: Image.merge("RGB", [image.getchannel(channel) for channel in "RBG"]),
    "drawn tissue": lambda image: Image.fromarray(draw_tissue(image.width, *image.size)),
}


def infer(slides, model, out):
    command = [Path(sys.executable).with_name("mil-infer"), *slides, "--model", model, "--out", out]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return [json.loads((out / slide.stem / "result.json").read_text()) for slide in slides]


def flags(name, results):
    qualities = [result["quality"] for result in results]
    far = sum(quality["distance"] > quality["distance_limit"] for quality in qualities)
    flagged = sum(quality["needs_review"] for quality in qualities)
    print(f"{name}: {flagged} of {len(results)} need review, {far} as unlike the training slides", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path, help="holds slides/*.svs, annotations/ and labels.csv; two classes")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--slides", type=int, default=100, help="the first so many test slides")
    parser.add_argument("--shifted", type=int, default=8, help="slides for each shift")
    given = parser.parse_args()
    with (given.cohort / "labels.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "test"][: given.slides]
    slides = [given.cohort / "slides" / f"{row['slide_id']}.svs" for row in rows]
    results = infer(slides, given.model, given.out)

    task, annotations = Bundle.open(given.model).manifest.task, Annotations(given.cohort / "annotations")
    (positive,), files, truth, scores = task.scored, annotations.files(), [], []
    for slide in slides:
        table = np.loadtxt(given.out / slide.stem / "patches.csv", delimiter=",", skiprows=1)
        layout = Layout(table[:, :2].astype(int), int(table[0, 2]), None)
        truth += list(annotations.positive_patches(files[slide.stem], layout, task))
        scores += list(table[:, 4])
    labels = [row["label"] == positive for row in rows]
    slide_auc = roc_auc_score(labels, [result["probabilities"][positive] for result in results])
    print(f"{len(slides)} slides: slide AUC {slide_auc:.3f}, patch AUC {roc_auc_score(truth, scores):.3f}")
    flags("ordinary", results)

    for name, shift in SHIFTS.items():
        (folder := given.out / name).mkdir(exist_ok=True)
        for slide, result in zip(slides[: given.shifted], results, strict=False):
            with openslide.OpenSlide(slide) as opened:
                image = opened.read_region((0, 0), 0, opened.dimensions).convert("RGB")
            write_svs(folder / slide.name, np.asarray(shift(image)), result["mpp"])
        flags(name, infer([folder / slide.name for slide in slides[: given.shifted]], given.model, folder))


if __name__ == "__main__":
    main()
