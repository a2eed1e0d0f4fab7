"""Checkpoint to bundle. All is built and checked in a hidden folder, which takes the bundle's name only at the end."""

import logging
import shutil
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from mil_engine.backends.base import no_progress
from mil_engine.backends.gpu import tensorrt
from mil_engine.backends.gpu.device import Device, open_device
from mil_engine.backends.ort import OrtEncoder
from mil_engine.core.arrays import Floats, Pixels
from mil_engine.core.errors import BackendError, ModelError, UsageError
from mil_engine.core.machine import AskedDevice
from mil_engine.core.precision import Precision
from mil_engine.core.storage import temporary_name
from mil_engine.inputs.discover import find_slides
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.inputs.source import Source
from mil_engine.model.bundle import HEAD, Manifest, encoder_file, write_manifest
from mil_engine.model.parity import SCREENER_LIMIT, feature_error
from mil_engine.model.recipe import Recipe
from mil_engine.model.screening import SCREENER
from mil_engine.patching.patches import patches_of
from mil_export.checks import (
    check,
    check_encoder,
    check_features,
    check_head,
    require,
    typical_bag,
)
from mil_export.draft import Draft, publish
from mil_export.heads import export_head
from mil_export.int8.quantise import quantise
from mil_export.int8.sample import sample_patches
from mil_export.screener.distil import Material, NoScreenerError, Stage, distil, find_material
from mil_train.extraction.encoders.choice import EncoderChoice
from mil_train.extraction.encoders.load import load_encoder
from mil_train.extraction.encoders.network import PatchEncoder
from mil_train.extraction.encoders.probes import COUNT, probe_patches
from mil_train.extraction.tracing import export_encoder
from mil_train.network.checkpoint import Checkpoint
from mil_train.network.ensemble import Ensemble
from mil_train.training.device import training_device

log = logging.getLogger(__name__)

REPORT = "Please report this, with your versions of torch and onnxruntime."


@dataclass(frozen=True)
class ExportOptions:
    precision: Precision | None = None
    """Beside fp32. None holds each 16-bit type that passes its checks; int8 comes in addition to those."""
    trt: bool = False
    calibrate: Path | None = None
    check_slides: Path | None = None
    encoder: str | None = None
    """With `patch_um` and `patch_px`, the recipe of another tool's features."""
    patch_um: float | None = None
    patch_px: int | None = None
    weights: Path | None = None
    note: str = ""
    """Shown with every result."""
    slides: SlideOptions = field(default_factory=SlideOptions)
    screener: bool = True
    screener_slides: Path | None = None
    """Default: those that `mil-train --slides` noted beside the checkpoint."""
    screener_features: Path | None = None
    device: AskedDevice = None
    """Where the screener is fitted and slides are checked, and what `trt` builds for."""


def _encoder(checkpoint: Checkpoint, options: ExportOptions) -> tuple[PatchEncoder, Recipe] | None:
    """The encoder that made the training features, as the checkpoint or else the user says."""
    trained, stated = checkpoint.about.recipe, (options.encoder, options.patch_um, options.patch_px)
    if not trained and not any(stated):
        if options.precision not in (None, "fp32") or options.check_slides or options.screener_slides:
            raise UsageError("this model's recipe is unknown; state it with --encoder NAME --patch-um X --patch-px N")
        log.warning("The features' recipe is unknown, so this bundle scores feature files only; see --encoder")
        return None
    if not trained and not all(stated):
        raise UsageError("state the whole recipe: --encoder NAME --patch-um X --patch-px N")
    known = trained and (trained.encoder, trained.patch_um, trained.patch_px)
    if known and any(said not in (None, fact) for said, fact in zip(stated, known, strict=True)):
        raise UsageError(f"the checkpoint knows its recipe {known}; leave out --encoder, --patch-um and --patch-px")
    name, patch_um, patch_px = known or stated
    kind = trained.kind if trained else "plain"  # other tools encode the pixels as they were scanned
    network, recipe = load_encoder(EncoderChoice(str(name), patch_um, patch_px, options.weights, recipe=kind), trained)
    if trained and recipe != trained:
        raise ModelError(f"this {name} is not the one trained with ({recipe.differences(trained)}); give its --weights")
    if (peer := checkpoint.about.peer).has_other_size(recipe):
        raise UsageError(f"the training features state patches of {peer.patch_um:g} µm; give that as --patch-um")
    if recipe.width != checkpoint.about.width:
        raise ModelError(
            f"{name} gives {recipe.width} features and the model takes {checkpoint.about.width}; check --encoder"
        )
    return network, recipe


def _slides(options: ExportOptions) -> tuple[list[Source], list[Source]]:
    """Slides to calibrate on, and others to check on."""
    if (options.precision == "int8") != bool(options.calibrate):
        raise UsageError("--precision int8 and --calibrate SLIDE_DIR go together")
    checked = find_slides([options.check_slides]) if options.check_slides else []
    if not options.calibrate:
        return [], checked
    calibration = [
        source for source in find_slides([options.calibrate]) if source.slide_id not in {s.slide_id for s in checked}
    ]
    if not checked:
        order = np.random.default_rng(0).permutation(len(calibration))
        calibration, checked = [calibration[i] for i in order[::2]], [calibration[i] for i in order[1::2]]
    if not calibration or not checked:
        raise UsageError("int8 needs slides to calibrate on and others to check on; give at least two different ones")
    return calibration, checked


def _tensorrt_target(asked: AskedDevice) -> Device | None:
    try:
        return open_device(asked, "cuda-bindings")
    except BackendError as error:
        if not isinstance(asked, int) and tensorrt.is_rtx():
            return None
        raise BackendError(
            f"--trt needs the GPU here ({error}); leave it out, and mil-infer builds engines itself"
        ) from error


def _add_encoders(
    draft: Draft,
    network: PatchEncoder,
    probes: Pixels,
    reference: Floats,
    slides: tuple[list[Source], list[Source]],
    options: ExportOptions,
) -> None:
    assert draft.recipe
    folder, recipe, (calibration_slides, checked_slides) = draft.folder, draft.recipe, slides
    log.info("Exporting the encoder")
    exact = folder / encoder_file("fp32")
    export_encoder(network, recipe.patch_px, exact)
    draft.checks += require([check_encoder(exact, probes, reference, "fp32")], REPORT)
    for precision in network.preset.precisions:
        if options.precision in (None, "int8", precision):
            log.info("Exporting the encoder in %s", precision)
            reduced = network.in_precision(precision)
            export_encoder(reduced, recipe.patch_px, folder / encoder_file(precision))
            found = reduced(torch.from_numpy(probes)).numpy()
            checks = [check_features(f"PyTorch in {precision}", found, reference, precision)]
            if precision == "fp16":  # ONNX Runtime has no bf16 on the CPU; the engine's self-check covers that
                checks.append(check_encoder(folder / encoder_file(precision), probes, reference, precision))
            draft.admit(precision, checks, checked_slides, options.slides, options.device)
    if calibration_slides:
        log.info(
            "Calibrating int8 on %d slides, to be checked on %d others", len(calibration_slides), len(checked_slides)
        )
        quantised = folder / encoder_file("int8")
        quantise(exact, quantised, sample_patches(recipe, calibration_slides, options.slides))
        on_probes = check_encoder(quantised, probes, reference, "int8")
        draft.int8_error = on_probes.error
        draft.admit("int8", [on_probes], checked_slides, options.slides, options.device)


def _add_screener(
    draft: Draft, ensemble: Ensemble, network: PatchEncoder, material: Material, device: AskedDevice, stage: Stage
) -> None:
    try:
        distilled = distil(draft.bundle(), ensemble, network, material, device, stage)
    except NoScreenerError as reason:
        draft.no_screener = str(reason)
        return
    found = OrtEncoder(draft.folder / SCREENER).encode(patches_of(distilled.probes))
    error = feature_error(found, distilled.estimates)
    draft.checks += require([check(f"{SCREENER} against PyTorch on generated patches", error, SCREENER_LIMIT)], REPORT)
    draft.screening = distilled.screening
    draft.store_probes(coarse=distilled.probes, estimates=distilled.estimates)


@torch.no_grad()
def export(
    model: Path, out: Path, options: ExportOptions | None = None, stage: Stage = lambda _: nullcontext(no_progress)
) -> Manifest:
    options, out = options or ExportOptions(), out.resolve()
    if out.exists() and not (out.is_dir() and ((out / HEAD).exists() or not any(out.iterdir()))):
        raise UsageError(f"{out} exists and is not a bundle; choose another --out")
    if isinstance(options.device, int) and not options.trt:
        training_device(options.device)  # refuses a GPU that is not there
    checkpoint = Checkpoint.load(model)
    slides = _slides(options)
    material = None
    if options.screener:
        material = find_material(model, options.screener_slides, options.screener_features, options.slides)
    device = _tensorrt_target(options.device) if options.trt else None
    network, recipe = _encoder(checkpoint, options) or (None, None)
    folder = temporary_name(out)
    folder.mkdir(parents=True)
    try:
        draft = Draft(folder, checkpoint, recipe, options.note, options.precision)
        log.info("Exporting the heads")
        export_head(checkpoint.ensemble, checkpoint.about.width, folder / HEAD)
        draft.checks += require(check_head(checkpoint, folder / HEAD), REPORT)

        probes = probe_patches(recipe.patch_px) if recipe else np.empty(0, np.uint8)
        features = network(torch.from_numpy(probes)) if network else torch.from_numpy(typical_bag(checkpoint, COUNT))
        draft.store_probes(
            patches=probes, features=features.numpy(), bag_logits=checkpoint.ensemble(features)[0].numpy()
        )
        if network:
            _add_encoders(draft, network, probes, features.numpy(), slides, options)
        if network and material:
            _add_screener(draft, checkpoint.ensemble, network, material, options.device, stage)
        if options.trt:
            draft.build_engines(device)
        manifest = draft.bundle().manifest
        write_manifest(folder, manifest)
        publish(folder, out)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return manifest
