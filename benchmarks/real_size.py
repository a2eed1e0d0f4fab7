"""Training on generated bags of real size: whether a lesion of 0.1% is found, and what the exported heads take."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from mil_engine.bench.measure import peak_megabytes
from mil_engine.cohort.slides import Slide
from mil_engine.inputs.source import Source
from mil_engine.model.task import Task
from mil_engine.validation.figures import auc
from mil_export.heads import export_head
from mil_train.catalogue import BACKBONES
from mil_train.cohort.store import BagStore
from mil_train.config import resolve
from mil_train.evaluation.predict import predict
from mil_train.network.ensemble import Blend, Ensemble
from mil_train.network.model import Network
from mil_train.training.fit import fit

PATCHES, WIDTH, LESION, TESTED = 20_000, 1024, 20, 8
TASK = Task(classes=["normal", "tumor"], has_negative=True)
LARGEST_BAG = """
import sys, numpy
from mil_engine.backends.ort import OrtHeads
from mil_engine.bench.measure import peak_megabytes
out = OrtHeads(sys.argv[2]).run(numpy.random.default_rng(0).random((200_000, 1024), numpy.float32))
print(f"{sys.argv[1]}: attention sums to {out.attention.sum():.3f}; peak {peak_megabytes():.0f} MB")
"""


def write_bags(folder, count, patches=PATCHES, shift=1):
    """Unit Gaussian features. A lesion is the first 20 patches, moved by `shift` in a quarter of the features."""
    rng, slides = np.random.default_rng(0), []
    for index in range(count):
        bag = rng.standard_normal((patches, WIDTH), np.float32)
        bag[:LESION, : WIDTH // 4] += shift * (index % 2)
        np.save(folder / f"{index}.npy", bag)
        slides.append(Slide(Source(str(index), folder / f"{index}.npy"), str(index), index % 2, "train"))
    return slides


def peak():
    return f"peak so far {peak_megabytes():.0f} MB"


def heads():
    """Each backbone's default ensemble, exported, on the largest bag: in a process that holds no PyTorch."""
    with tempfile.TemporaryDirectory() as scratch:
        for backbone in BACKBONES:
            config, path = resolve(method="c2aug"), Path(scratch, "head.onnx")
            members = [Network(WIDTH, TASK, backbone, config.model) for _ in range(config.training.members)]
            export_head(Ensemble(members, Blend(WIDTH, TASK)).eval().requires_grad_(False), WIDTH, path)
            subprocess.run([sys.executable, "-c", LARGEST_BAG, backbone, path], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--find", nargs="+", default=["croco"], help="methods to train, on 16 bags, and test on 8")
    parser.add_argument("--members", type=int, default=5, help="networks in each model")
    parser.add_argument("--shift", type=float, default=1)
    parser.add_argument("--heads", action="store_true", help="run each exported backbone on 200,000 patches instead")
    given = parser.parse_args()
    if given.heads:
        heads()
        return
    with tempfile.TemporaryDirectory() as scratch:
        slides = write_bags(Path(scratch), 16 + TESTED, shift=given.shift)
        store = BagStore(slides, cache_gb=2)
        for method in given.find:
            config = resolve(method=method, training={"members": given.members})
            predictions = predict(fit(store, slides[:16], TASK, config).checkpoint, store, slides[16:])
            positive = np.array([each.slide.label == 1 for each in predictions])
            slide_auc = auc(positive, np.array([each.probabilities[1] for each in predictions]))
            patch_auc = auc(
                (positive[:, None] & (np.arange(PATCHES) < LESION)).ravel(),
                np.concatenate([each.patch_scores for each in predictions]),
            )
            right = sum(each.label == each.slide.label for each in predictions)
            print(
                f"{method}: slide AUC {slide_auc:.3f}, patch AUC {patch_auc:.4f}, {right} of {TESTED} right; {peak()}",
                flush=True,
            )


if __name__ == "__main__":
    main()
