"""Each trial trains with the default settings and returns its figures, for one seed."""

import json
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from control import regression_control
from mil_engine.backends.base import HeadOutputs, no_progress
from mil_engine.cohort.folds import deal, hold_out
from mil_engine.cohort.slides import Slide
from mil_engine.core.timing import Seconds
from mil_engine.inputs.features.discover import find_features
from mil_engine.inputs.features.files import read_features
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.inputs.source import Source
from mil_engine.scoring.judge import judge, measure
from mil_engine.scoring.pipeline import encode_section, open_section
from mil_engine.validation.figures import slide_figures
from mil_engine.validation.metrics import patch_figures
from mil_engine.validation.predictions import as_arrays
from mil_train.cohort.store import BagStore
from mil_train.config import resolve
from mil_train.evaluation.predict import predict
from mil_train.extraction.encoders.choice import EncoderChoice
from mil_train.extraction.extract import Extractor
from mil_train.extraction.twins import encode_twins
from mil_train.network.checkpoint import Checkpoint
from mil_train.training.fit import fit
from robustness.cohorts import BIN, GLAS_PATCHES, TOOLS, cohort, command

SIZES = {"100 to 400": ((100, 400), 240), "50": ((50, 50), 240), "1,000": ((1000, 1000), 96)}
SIZES |= {"5,000": ((5000, 5000), 48), "20,000": ((20_000, 20_000), 24)}  # the range of patches, and bags of each class
LESIONS = ((1, 3), (4, 10), (11, 30), (31, 100), (101, 1000))
SPECIFICITY = 0.9
WHOLE_BAGS = {"training": {"max_patches": "all", "bags_per_step": 1}}


def log_uniform(rng, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high)))


def draw_bag(rng, patches, size, lesion):
    normal, tumour = patches
    return np.concatenate([rng.choice(normal, size - lesion), rng.choice(tumour, lesion)])


@torch.no_grad()
def answer(checkpoint, features, stain_depth=None, layout=None):
    """P(positive), whether the label is positive, and whether it needs review: as `mil-infer` judges them."""
    about = checkpoint.about
    heads = HeadOutputs(*(each.numpy() for each in checkpoint.ensemble(torch.from_numpy(features))), features.mean(0))
    label, probabilities, quality = judge(about, measure(about, heads, layout, stain_depth), [])
    return probabilities[about.task.classes[1]], label == about.task.classes[1], quality.needs_review


def _model_path(places, seed, method):
    return places.out / "models" / f"{method}-{seed}.pt"


def mosaic_model(places, seed, method):
    """The file of the model of all training mosaics."""
    if not _model_path(places, seed, method).exists():
        accuracy(places, seed, "mosaics", method, 1.0)
    return _model_path(places, seed, method)


def by_size(places, seed, method):
    """A bag takes its patches from one large slide, and so has one stain. Lesions are 5% to 30% of it."""
    checkpoint, pools = Checkpoint.load(mosaic_model(places, seed, method)), cohort(places, "pools")
    rng, figures = np.random.default_rng(seed), {}
    sources = [(slide.label, pools.patches([slide])) for slide in pools.slides]
    for name, ((fewest, most), count) in SIZES.items():
        for positive, figure in enumerate(("specificity", "sensitivity")):
            those, right = [patches for label, patches in sources if label >= positive], 0
            for index in range(count):
                size = rng.integers(fewest, most + 1)
                lesion = positive * int(np.ceil(size * log_uniform(rng, 0.05, 0.3)))
                right += answer(checkpoint, draw_bag(rng, those[index % len(those)], size, lesion))[1] == positive
            figures[f"{figure}, {name}"] = right / count
    return figures


def by_scanner(places, seed, method):
    checkpoint, mosaics = Checkpoint.load(mosaic_model(places, seed, method)), cohort(places, "mosaics")

    def answers(bags):
        return np.array([answer(checkpoint, bag.features, bag.stain_depth, bag.layout) for bag in bags], float)

    def balanced_accuracy(called, truth):
        return np.mean([np.mean(called[truth == label] == label) for label in (0, 1)])

    ordinary = answers(bag for _, bag in mosaics.store.bags(mosaics.testing))
    row_of = {slide.slide_id: row for row, slide in enumerate(mosaics.testing)}
    figures = {"flagged": ordinary[:, 2].mean()}
    for name in places.rescans():
        sources = find_features(places.features(name))
        rows = [row_of[source.slide_id] for source in sources]
        truth = np.array([mosaics.testing[row].label for row in rows])
        (p, called, flagged), (new_p, new_called, new_flagged) = (
            ordinary[rows].T,
            answers(map(read_features, sources)).T,
        )
        figures |= {
            f"change, {name}": np.abs(new_p - p).mean(),
            f"fall, {name}": balanced_accuracy(called, truth) - balanced_accuracy(new_called, truth),
            f"silent, {name}": np.mean((called != new_called) & (flagged + new_flagged == 0)),
            f"flagged, {name}": new_flagged.mean(),
        }
    return figures


def _splits(data, name, seed):
    """The mosaics' test rows, all four folds of GlaS's patients, or the seed's own fifth of TCGA's."""
    if data.testing:
        return [(data.training, data.testing)]
    folds = deal(data.slides, 4, "folds", seed) if name == "glas" else [deal(data.slides, 5, "folds", 0)[seed % 5]]
    return [hold_out(data.slides, patients) for patients in folds]


def accuracy(places, seed, name, method, fraction):
    data, predictions = cohort(places, name), []
    config = resolve(method="baseline" if method == "regression" else method, seed=seed, labelled_fraction=fraction)
    for training, testing in _splits(data, name, seed):
        if method == "regression":
            predictions += regression_control(data.store, training, testing, data.task, config)
        else:
            checkpoint = fit(data.store, training, data.task, config).checkpoint
            predictions += predict(checkpoint, data.store, testing, data.annotations)
    figures = slide_figures(*as_arrays(predictions), data.task) | patch_figures(predictions, data.task)
    if name == "mosaics" and fraction == 1 and method in ("croco", "c2aug"):
        checkpoint.save(_model_path(places, seed, method))
    return figures


def rare_class(places, seed):
    data, rng = cohort(places, "mosaics"), np.random.default_rng(seed)
    shuffled = [data.training[index] for index in rng.permutation(len(data.training))]
    training = [slide for slide in shuffled if not slide.label][:40] + [slide for slide in shuffled if slide.label][:5]
    checkpoint = fit(data.store, training, data.task, resolve(method="croco", seed=seed)).checkpoint
    return slide_figures(*as_arrays(predict(checkpoint, data.store, data.testing)), data.task)


def mixed_sizes(places, seed, bags):
    """Bags of 100 to 5,000 patches, drawn from all slides of a split. Both kinds of training get the same bags."""
    data, rng = cohort(places, "mosaics"), np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as scratch:
        slides, patches = [], data.patches(data.training)
        for index in range(120):
            size, path = round(log_uniform(rng, 100, 5000)), Path(scratch, f"{index}.npy")
            np.save(path, draw_bag(rng, patches, size, index % 2 * round(log_uniform(rng, 1, 0.3 * size))))
            slides.append(Slide(Source(str(index), path), str(index), index % 2, "train"))
        config = resolve(method="croco", seed=seed, **(WHOLE_BAGS if bags == "whole" else {}))
        checkpoint = fit(BagStore(slides, cache_gb=4), slides, data.task, config).checkpoint
    patches = data.patches(data.testing)

    def score(lesion):
        size = round(log_uniform(rng, max(100, lesion / 0.3), 5000))
        return answer(checkpoint, draw_bag(rng, patches, size, lesion))[0]

    threshold = np.quantile([score(0) for _ in range(300)], SPECIFICITY)
    return {
        f"{low} to {high}": np.mean([score(round(log_uniform(rng, low, high))) > threshold for _ in range(100)])
        for low, high in LESIONS
    }


def commands(places):
    """The README's commands on GlaS; then a normal slide of real size, and what robustness costs its extraction."""
    glas, large = places.data / "glas", places.out / "large" / "slides" / "test_000.svs"

    def infer(slide, folder):
        return json.loads(command(BIN / "mil-infer", slide, "--json", cwd=folder))

    with tempfile.TemporaryDirectory() as folder:
        given = "--slides", glas / "slides", "--labels", glas / "labels.csv", *GLAS_PATCHES
        command(BIN / "mil-train", "croco", *given, "--out", "run", cwd=folder)
        command(BIN / "mil-export", "run/model.pt", cwd=folder)
        figures = {"glas": infer(min((glas / "slides").iterdir()), folder)}
        command(BIN / "mil-export", mosaic_model(places, 0, "croco"), cwd=folder)
        figures["large"] = infer(large, folder)

        extractor, seconds = Extractor(Path(folder, "none"), EncoderChoice(), SlideOptions()), Seconds()
        tool = TOOLS / "mosaic.py", "bench", Path(folder, "20x.svs"), "--tissue-mm2", 82
        command(BIN / "python", "-B", *tool, "--pool", places.data / "pcam" / "valid.tar.gz")
        start = time.perf_counter()
        section = open_section(Path(folder, "20x.svs"), extractor.recipe, SlideOptions(), seconds)
        with closing(section.slide), closing(extractor.encoder):
            encode_section(section, extractor.encoder, SlideOptions(), no_progress)
            with seconds.stage("twins"):
                encode_twins(section, extractor.encoder, extractor.recipe)
        share = (seconds["stain"] + seconds["twins"]) / (time.perf_counter() - start)
    return figures | {"cost": share, "patches": len(section.patches)}
