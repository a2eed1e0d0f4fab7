"""Comparing what was exported with PyTorch, and reduced precisions with fp32."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mil_engine.backends.base import HEAD_OUTPUTS, Runtime, no_progress
from mil_engine.backends.choose import start_backend
from mil_engine.backends.ort import OrtEncoder, OrtHeads
from mil_engine.core.arrays import Floats, Pixels
from mil_engine.core.errors import InputError, ModelError
from mil_engine.core.precision import Precision
from mil_engine.core.timing import Seconds
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.model.bundle import Bundle, Check
from mil_engine.model.parity import FEATURE_LIMITS, PROBABILITY_LIMITS, feature_error
from mil_engine.patching.patches import patches_of
from mil_engine.scoring.judge import slide_logits
from mil_engine.scoring.pipeline import encode_sound, open_section
from mil_export.slides import CheckedSlides
from mil_train.network.checkpoint import Checkpoint

BAG_SIZES = (1, 2, 3, 255, 256, 257, 1025)
HEAD_LIMIT = 1e-3
WORST = 1e9  # stands for NaN, which JSON cannot hold


def check(what: str, error: float, limit: float) -> Check:
    return Check(what=what, error=float(np.nan_to_num(error, nan=WORST, posinf=WORST)), limit=limit)


def failure(checks: Sequence[Check]) -> str:
    """The first check that failed, in words; empty if none did."""
    return next(
        (f"{each.what}: off by {each.error:.3g}, over {each.limit:g}" for each in checks if each.error > each.limit), ""
    )


def require(checks: Sequence[Check], remedy: str) -> list[Check]:
    if failed := failure(checks):
        raise ModelError(f"{failed}; nothing was written. {remedy}")
    return list(checks)


def typical_bag(checkpoint: Checkpoint, size: int) -> Floats:
    summary = checkpoint.about.summary
    noise = np.random.default_rng(size).standard_normal((size, len(summary.mean)), np.float32)
    return np.asarray(noise * np.array(summary.sd, np.float32) + np.array(summary.mean, np.float32))


def check_head(checkpoint: Checkpoint, graph: Path, sizes: Sequence[int] = BAG_SIZES) -> list[Check]:
    heads, checks = OrtHeads(graph), []
    for size in sizes:
        bag = typical_bag(checkpoint, size)
        found, errors = heads.run(bag), []
        for name, tensor in zip(HEAD_OUTPUTS, checkpoint.ensemble(torch.from_numpy(bag)), strict=True):
            ours, expected = getattr(found, name), tensor.numpy()
            scale = expected.max() if name == "attention" else max(1, np.abs(expected).max())
            errors.append(np.abs(ours - expected).max() / scale if ours.shape == expected.shape else np.inf)
        checks.append(check(f"{graph.name} against PyTorch on {size} patches", np.max(errors), HEAD_LIMIT))
    return checks


def check_features(what: str, found: Floats, reference: Floats, precision: Precision) -> Check:
    return check(
        f"{what} against fp32 on generated patches", feature_error(found, reference), FEATURE_LIMITS[precision]
    )


def check_encoder(graph: Path, probes: Pixels, reference: Floats, precision: Precision) -> Check:
    """In batches of one and of three, neither of which the graph was traced with."""
    encoder = OrtEncoder(graph, batch_size=3)
    return check_features(f"{graph.name} on ONNX Runtime", encoder.encode(patches_of(probes)), reference, precision)


def check_slides(
    bundle: Bundle,
    precision: Precision,
    slides: CheckedSlides,
    options: SlideOptions,
    runtime: Runtime,
    with_odds: bool = False,
) -> list[Check]:
    """Score `slides` as `mil-infer` would, in `precision` and in fp32. Raises `BackendError` if nothing runs it.

    A model is sure of its training slides, which hides errors in a probability. So `with_odds` holds the log odds too,
    to the narrowest that the band of review around a threshold gets: a label that they change is then flagged.
    """
    calibration, probability_errors, odds_errors, score_errors = bundle.manifest.calibration, [], [], []
    with ExitStack() as stack:
        backends = [
            stack.enter_context(closing(start_backend(bundle, replace(runtime, precision=each))))
            for each in (precision, "fp32")
        ]
        for source in slides.sources:
            outputs = []
            try:
                section = open_section(source.path, bundle.recipe, options, Seconds())
                with closing(section.slide):
                    rows = np.sort(np.random.default_rng(0).permutation(len(section.patches))[: slides.patches])
                    patches = replace(section.patches, corners=section.patches.corners[rows])
                    for backend in backends:
                        assert backend.encoder
                        features, damaged = encode_sound(patches, section.grid, backend.encoder, options, no_progress)
                        outputs.append(backend.heads.run(features))
                    layout = section.layout().of_rows(rows[~damaged])
            except InputError as error:
                raise InputError(f"{source.path}: {error}") from error
            reduced, exact = outputs
            logits = np.array([slide_logits(bundle.manifest, each, layout) for each in outputs])
            probability_errors.append(np.ptp(calibration.probabilities(logits), axis=0).max())
            odds_errors.append(calibration.scale * np.ptp(logits[0] - logits[1]))
            score_errors.append(np.abs(reduced.patch_scores - exact.patch_scores).mean())
    where, limit = (
        f"{precision} on {backends[0].name} against fp32 on {len(slides.sources)} slides",
        PROBABILITY_LIMITS[precision],
    )
    checks = [
        check(f"{where}, worst probability", np.max(probability_errors), limit),
        check(f"{where}, worst slide's mean patch score error", np.max(score_errors), limit),
    ]
    return checks + [check(f"{where}, worst log odds", np.max(odds_errors), 2 * calibration.margin)] * with_odds
