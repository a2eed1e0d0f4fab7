"""Trains each method and backbone on the stand-in device, in the folder given, and prints what went to and from it."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from helpers import recipe
from mil_engine.cohort.slides import Slide
from mil_engine.inputs.features.bag import Bag, Layout, Twins
from mil_engine.inputs.features.files import write_features
from mil_engine.inputs.source import Source
from mil_engine.model.task import Task
from mil_train.catalogue import BACKBONES, RIVALS
from mil_train.cohort.store import BagStore
from mil_train.config import merged, resolve
from mil_train.evaluation.predict import predict
from mil_train.methods import mixture
from mil_train.network.backbones import transmil
from mil_train.training import loop, samples
from mil_train.training.device import CPU
from mil_train.training.fit import fit
from stand_in_device import DEVICE, traffic

WIDTH = 256
BINARY, GRADES, SUBTYPES = ("normal", "tumor"), ("normal", "b", "c"), ("a", "b")
CASES = {
    **{name: (BINARY, {"method": "c2aug", "backbone": name}) for name in BACKBONES},
    **{name: (BINARY, {"rival": name}) for name in RIVALS},
    "croco": (BINARY, {"method": "croco"}),
    "grades": (GRADES, {"method": "croco", "croco": {"c2aug": True}}),
    "subtypes": (SUBTYPES, {"method": "croco", "backbone": "dtfd", "model": {"distil": "maxmins"}}),
    "paper c2aug": (BINARY, {"method": "c2aug", "preset": "paper"}),
    "paper croco": (BINARY, {"method": "croco", "preset": "paper"}),
    "resumed": (BINARY, {"method": "c2aug"}),
}
QUICK = {
    "labelled_fraction": 0.8,
    "model": {"width": 8},
    "training": {"members": 1, "epochs": 1, "min_steps": 12, "bags_per_step": 2, "max_patches": 24},
    "c2aug": {"max_fused": 20},
}


def cohort(folder, classes):
    rng, slides = np.random.default_rng(0), []
    for index in range(7 * classes):
        features, path = rng.standard_normal((20 + index, WIDTH), np.float32), folder / f"{index}.h5"
        twins = Twins(features[:4] + 1, np.arange(4), np.zeros(4, int))
        layout = Layout(np.zeros((len(features), 2), np.int64), 64, 1.0)
        write_features(path, Bag(features, layout, recipe(width=WIDTH), twins=twins), "fp32", "")
        slides.append(Slide(Source(str(index), path), str(index), index % classes, "train"))
    return slides


def measured(folder, name):
    classes, settings = CASES[name]
    slides, task = cohort(folder, len(classes)), Task(classes=list(classes), has_negative=classes[0] == "normal")
    store, config = BagStore(slides, 1), resolve(**merged(QUICK, settings))
    given = {"outlines": {slides[1].source: np.arange(21) < 3}, "device": DEVICE}
    in_steps = {"waits": 0, "steps": 0}

    def step(trainer, *arguments):
        before, loss = traffic["waits"], real_step(trainer, *arguments)
        in_steps["waits"] += traffic["waits"] - before
        in_steps["steps"] += 1
        if name == "resumed" and in_steps["steps"] == 4:
            raise InterruptedError
        return loss

    loop.Trainer.step = step
    try:
        checkpoint = fit(store, slides, task, config, folder / name, **given).checkpoint
    except InterruptedError:
        checkpoint = fit(store, slides, task, config, folder / name, **given).checkpoint
    there, here = (predict(checkpoint, store, slides[:2], device=each)[1].probabilities for each in (DEVICE, CPU))
    return in_steps | {"gap": float(np.abs(there - here).max())}


def uploads(folder):
    """Bytes of a round, once the bags are there, as a share of those bags."""
    slides, found, real = cohort(folder, 2), [], loop.Trainer._round
    loop.Trainer._round = lambda *given: (real(*given), found.append(traffic.pop("uploaded")))
    config = resolve(
        method="c2aug", model={"width": 8}, training={"members": 1, "epochs": 1, "min_steps": 42, "bags_per_step": 1}
    )
    fit(BagStore(slides, 1), slides, Task(classes=list(BINARY), has_negative=True), config, device=DEVICE)
    return found[-1] / (14 * 20 * WIDTH * 4)


def ranked_for_free(*arguments):
    """A large bag's few rankings do come back to the host."""
    before, scores = traffic["waits"], real_scores(*arguments)
    traffic["waits"] = before
    return scores


def refuses_to_mix():
    try:
        torch.ones(2, device=DEVICE) + torch.ones(2)
    except RuntimeError:
        return True
    return False


if __name__ == "__main__":
    torch.set_num_threads(1)
    transmil.LANDMARKS, transmil.INVERSE_STEPS, samples.RENEWALS, samples.POOLED_ROWS = 4, 1, (0, 2), 400
    loop.ROUNDS, loop.FEWEST_STEPS, loop.SAVE_EVERY_S, real_step = 3, 1, 0, loop.Trainer.step
    mixture.RANKED_UNTIL = 0.4
    real_scores, samples.Samples._scores = samples.Samples._scores, ranked_for_free
    # Parameters become tensors of another class.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    found = {name: measured(Path(sys.argv[1]), name) for name in sys.argv[2:] or CASES}
    print(json.dumps({"cases": found, "uploads": uploads(Path(sys.argv[1])), "refuses": refuses_to_mix()}))
