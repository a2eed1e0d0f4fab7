"""From unlabelled slides to `screener.onnx` and its settings, or to the reason why there is none."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from mil_engine.backends.base import ENCODER_INPUT, ENCODER_OUTPUT, SCREENER_BATCH, Progress
from mil_engine.backends.ort import OrtEncoder, OrtHeads
from mil_engine.core.arrays import Floats, Pixels
from mil_engine.core.machine import AskedDevice
from mil_engine.inputs.discover import find_slides
from mil_engine.inputs.features.discover import find_features
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.inputs.source import Source
from mil_engine.model.bundle import HEAD, Bundle
from mil_engine.model.screening import SCREENER, Screening
from mil_engine.patching.patches import patches_of
from mil_engine.scoring.screening import FEWEST_PATCHES
from mil_export.screener.examples import Gatherer, band, scattered
from mil_export.screener.fit import fit_screener
from mil_export.screener.network import screener_px
from mil_export.screener.trial import TrialSlide, failure, full_size, settle
from mil_train.extraction.encoders.network import PatchEncoder
from mil_train.extraction.encoders.probes import probe_patches
from mil_train.extraction.encoders.runtime import start_encoder
from mil_train.extraction.tracing import trace
from mil_train.network.ensemble import Ensemble
from mil_train.provenance import Provenance

log = logging.getLogger(__name__)

HELD_OUT_IN = 4
FIT_SLIDES, FIT_PATCHES, FEWEST_TO_FIT = 120, 40_000, 2000
TRIAL_SLIDES, TRIAL_PATCHES = 30, 90_000
# With the rest of export, these stay under 15 minutes.
GATHER_FIT_S, GATHER_TRIAL_S, FIT_S = 240, 160, 200

Stage = Callable[[str], AbstractContextManager[Progress]]
"""Shows the progress of a stage with that title."""


class NoScreenerError(Exception):
    """The bundle will encode every patch. The message says why, and what to do."""


@dataclass(frozen=True)
class Material:
    slides: Sequence[Source]
    features: Sequence[Source]
    options: SlideOptions


@dataclass(frozen=True)
class Distilled:
    screening: Screening
    probes: Pixels
    estimates: Floats
    """Of the probes, by PyTorch."""


def find_material(model: Path, slides: Path | None, features: Path | None, options: SlideOptions) -> Material:
    """What was given, or else what `mil-train --slides` noted beside the checkpoint."""
    noted = None if slides and features else Provenance.load(model.parent)
    present = [path for path in noted.slides if path.exists()] if noted else []
    if noted and not slides and len(present) < len(noted.slides):
        log.warning("%d of the training slides are no longer where they were", len(noted.slides) - len(present))
    usual = (folder for folder in [*([noted.features] if noted else []), model.parent / "features"])
    features = features or next((folder for folder in usual if any(folder.glob("*.h5"))), None)
    return Material(find_slides([slides] if slides else present), find_features(features) if features else [], options)


def distil(
    bundle: Bundle, ensemble: Ensemble, encoder: PatchEncoder, material: Material, device: AskedDevice, stage: Stage
) -> Distilled:
    """Write the screener into the unfinished `bundle`. Raises `NoScreenerError`."""
    if len(material.slides) < 2:
        raise NoScreenerError("a screener needs slides to learn from; give --slides DIR, with no labels")
    recipe, heads, graph = bundle.recipe, OrtHeads(bundle.file(HEAD)), bundle.folder / SCREENER
    px, stored = screener_px(recipe.patch_px), {source.slide_id: source for source in material.features}
    shuffled = [material.slides[index] for index in np.random.default_rng(0).permutation(len(material.slides))]
    shuffled.sort(key=lambda slide: slide.slide_id not in stored)
    held_out = shuffled[1::HELD_OUT_IN][:TRIAL_SLIDES]
    taught = [slide for slide in shuffled if slide not in held_out][:FIT_SLIDES]
    gatherer = Gatherer(
        recipe, px, heads, stored, lambda: start_encoder(encoder, recipe, None, device)[0], material.options
    )
    with closing(gatherer):
        with stage("Slides to try the screener on") as progress:
            trials = gatherer.gather(held_out, band, TRIAL_PATCHES, GATHER_TRIAL_S, FEWEST_PATCHES // 2, progress)
        _require_enough(sum(len(each.cells) for each in trials), FEWEST_PATCHES, "to try a screener on")
        with stage("Slides to fit the screener on") as progress:
            examples = gatherer.gather(taught, scattered, FIT_PATCHES, GATHER_FIT_S, 16, progress)
        _require_enough(sum(len(each.cells) for each in examples), FEWEST_TO_FIT, "to fit a screener on")

    pixels, features = np.concatenate([e.pixels for e in examples]), np.concatenate([e.features for e in examples])
    log.info("Fitting the screener on %d patches of %d slides", len(pixels), len(examples))
    del examples
    with stage("Fitting the screener") as progress:
        screener = fit_screener(ensemble, pixels, features, device, FIT_S, progress)
    probes = np.stack([np.asarray(Image.fromarray(each).resize((px, px))) for each in probe_patches(recipe.patch_px)])
    trace(screener, torch.from_numpy(probes[:2]), "batch", [ENCODER_INPUT, ENCODER_OUTPUT], graph)

    log.info("Trying it on %d other slides", len(trials))
    exported = OrtEncoder(graph, SCREENER_BATCH)
    slides = [TrialSlide(exported.encode(patches_of(each.pixels)), each.features, each.cells) for each in trials]
    screening = settle(full_size(slides, heads, bundle.manifest), heads, bundle.manifest, px)
    assert screening.trial
    if failed := failure(screening.trial):
        graph.unlink()
        raise NoScreenerError(f"the screener failed its trial, as {failed}; more slides in --slides may mend that")
    return Distilled(screening, probes, screener(torch.from_numpy(probes)).numpy())


def _require_enough(patches: int, fewest: int, purpose: str) -> None:
    if patches < fewest:
        raise NoScreenerError(
            f"{patches:,} patches are too few {purpose}, which takes {fewest:,}; give --slides of about "
            f"{HELD_OUT_IN * FEWEST_PATCHES:,} patches or more in all and, with a slow encoder, their --features"
        )
