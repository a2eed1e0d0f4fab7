"""Extraction, training and export, as a user types them, on drawn slides and with random weights."""

import io
import json
from contextlib import closing, redirect_stdout

import numpy as np
import timm
import torch

from acceptance.stages import sample_of
from mil_engine.bench.measure import encoder_rate
from mil_engine.core.errors import MilError
from mil_engine.inputs.discover import source_of
from mil_engine.inputs.features.files import read_features
from mil_engine.model.bundle import Bundle
from mil_engine.model.parity import FEATURE_LIMITS, feature_error
from mil_export.cli import main as mil_export
from mil_train.cli import main as mil_train
from mil_train.extraction.encoders.choice import EncoderChoice
from mil_train.extraction.encoders.load import load_encoder
from mil_train.extraction.encoders.runtime import start_encoder
from synthetic import Lesion, draw_tissue, write_cohort, write_svs

SHORT_RUN = "[model]\nwidth = 32\n[training]\nmembers = 1\nepochs = 1\nmin_steps = 200\nlearning_rate = 0.001\n"
LEAST_AUC = 0.85


def _run(command, *arguments):
    with redirect_stdout(io.StringIO()):
        try:
            command(list(map(str, arguments)))
        except SystemExit as end:
            if end.code:
                raise MilError(f"the command ended with status {end.code}; its error is above") from None


def _random_weights(name, folder):
    torch.manual_seed(0)
    torch.save(timm.create_model(name, zero_init_last=False).state_dict(), path := folder / f"{name}.pt")
    return path


def check_commands(report, device, folder):
    """Returns the exported bundle."""
    write_cohort(folder, train=12, test=6, width=768, height=576)
    weights, features = ("--weights", _random_weights("resnet18", folder)), folder / "features"
    extract = "extract", "--encoder", "resnet18", *weights, "--patch-um", 64, "--patch-px", 64
    _run(mil_train, *extract, folder / "slides", "--out", features, "--device", device)
    on_cpu = "--out", folder / "cpu", "--device", "cpu", "--precision", "fp32"
    _run(mil_train, *extract, folder / "slides" / "slide_01.svs", *on_cpu)
    found, expected = (read_features(source_of(each / "slide_01.h5")).features for each in (features, folder / "cpu"))
    report.check(
        "mil-train extract", "features from CPU fp32's", feature_error(found, expected), FEATURE_LIMITS["fp16"]
    )

    (folder / "short.toml").write_text(SHORT_RUN)
    given = "--features", features, "--labels", folder / "labels.csv", "--config", folder / "short.toml"
    for method in ("c2aug", "croco"):
        with report.trying(stage := f"mil-train {method}"):
            _run(mil_train, method, *given, "--out", folder / method, "--device", device)
            auc = json.loads((folder / method / "metrics.json").read_text())["auc"]
            report.check(stage, "1 - AUC on planted lesions", 1 - auc, round(1 - LEAST_AUC, 2))

    (folder / "large").mkdir()
    write_svs(folder / "large" / "0.svs", draw_tissue(0, 3584, 2688, Lesion(1400, 1300, 260)), downsamples=(1, 2, 8))
    options = "--precision", "fp32", "--device", device
    _run(mil_export, folder / "croco" / "model.pt", "--out", folder / "trained.mil", *weights, *options)
    bundle = Bundle.open(folder / "trained.mil")
    report.add("mil-export", "checks passed", len(bundle.manifest.parity), "pass")
    return bundle


def time_extraction(report, device, folder, patches):
    """The default encoder on the slide that the yardstick gets."""
    network, recipe = load_encoder(EncoderChoice(weights=_random_weights("resnet50", folder)))
    encoder, precision = start_encoder(network, recipe, None, device)
    with closing(encoder):
        stage = f"PyTorch resnet50 {precision}"
        report.add(stage, "patches/s, encoder alone", encoder_rate(encoder, sample_of(patches)))
        report.time(stage, "all patches to features", lambda: np.asarray(encoder.encode(patches)))
