"""Each trial trains with the default settings and returns its figures, for one seed."""

import json
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from control import regression_control
from mil_engine.backends.base import no_progress
from mil_engine.cohort.folds import deal, hold_out
from mil_engine.core.timing import Seconds
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.scoring.pipeline import encode_section, open_section
from mil_engine.validation.figures import slide_figures
from mil_engine.validation.metrics import patch_figures
from mil_engine.validation.predictions import as_arrays
from mil_train.config import resolve
from mil_train.evaluation.predict import predict
from mil_train.extraction.encoders.choice import EncoderChoice
from mil_train.extraction.extract import Extractor
from mil_train.extraction.twins import encode_twins
from mil_train.training.fit import fit
from robustness.cohorts import BIN, GLAS_PATCHES, TOOLS, cohort, command


def _model_path(places, seed, method):
    return places.out / "models" / f"{method}-{seed}.pt"


def mosaic_model(places, seed, method):
    """The file of the model of all training mosaics."""
    if not _model_path(places, seed, method).exists():
        accuracy(places, seed, "mosaics", method, 1.0)
    return _model_path(places, seed, method)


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
