"""Checkpoint to bundle. All is built and checked in a hidden folder, which takes the bundle's name only at the end."""

import logging
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from mil_engine.backends.gpu import tensorrt
from mil_engine.backends.gpu.device import Device, open_device
from mil_engine.core.arrays import Floats, Pixels
from mil_engine.core.errors import BackendError, InputError, ModelError, UsageError
from mil_engine.core.machine import AskedDevice
from mil_engine.core.precision import Precision
from mil_engine.core.storage import temporary_name
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.model.bundle import HEAD, PROBES, Manifest, encoder_file, write_manifest
from mil_engine.model.recipe import Recipe
from mil_export.checks import check_encoder, check_features, check_head, require, typical_bag
from mil_export.draft import Draft, publish
from mil_export.heads import export_head
from mil_export.int8.quantise import quantise
from mil_export.int8.sample import sample_patches
from mil_export.slides import ExportSlides, choose_slides
from mil_train.extraction.encoders.choice import EncoderChoice
from mil_train.extraction.encoders.load import load_encoder
from mil_train.extraction.encoders.network import PatchEncoder
from mil_train.extraction.encoders.probes import COUNT, probe_patches
from mil_train.extraction.tracing import export_encoder
from mil_train.network.checkpoint import Checkpoint
from mil_train.training.device import training_device

log = logging.getLogger(__name__)

INT8_BY_DEFAULT = ("resnet18", "resnet50")  # others get it only when it is asked for
REPORT = "Please report this, with your versions of torch and onnxruntime."


@dataclass(frozen=True)
class ExportOptions:
    precision: Precision | None = None
    """Beside fp32. None holds each type that passes its checks; int8 comes in addition to the 16-bit ones."""
    trt: bool = False
    int8: bool = True
    """With no `precision`, whether to add int8 if there are slides for it and it passes on them."""
    calibrate: Path | None = None
    """Slides to fit int8 on. Default: those that `mil-train --slides` noted beside the checkpoint."""
    check_slides: Path | None = None
    encoder: str | None = None
    """With `patch_um` and `patch_px`, the recipe of another tool's features."""
    patch_um: float | None = None
    patch_px: int | None = None
    weights: Path | None = None
    note: str = ""
    """Shown with every result."""
    slides: SlideOptions = field(default_factory=SlideOptions)
    device: AskedDevice = None
    """Where slides are checked, and what `trt` builds for."""


def _encoder(checkpoint: Checkpoint, options: ExportOptions) -> tuple[PatchEncoder, Recipe] | None:
    """The encoder that made the training features, as the checkpoint or else the user says."""
    trained, stated = checkpoint.about.recipe, (options.encoder, options.patch_um, options.patch_px)
    if not trained and not any(stated):
        if options.precision not in (None, "fp32") or options.check_slides or options.calibrate:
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


def _slides(model: Path, checkpoint: Checkpoint, options: ExportOptions) -> ExportSlides:
    is_asked = options.precision == "int8"
    may_add = options.precision is None and options.int8
    recipe = checkpoint.about.recipe
    wants_int8 = is_asked or (may_add and recipe is not None and recipe.encoder in INT8_BY_DEFAULT)
    if is_asked and not options.int8:
        raise UsageError("--precision int8 and --no-int8 contradict each other; leave one out")
    if options.calibrate and not wants_int8:
        raise UsageError("--calibrate is for int8; leave it out, or ask for int8 with --precision int8")
    return choose_slides(
        model, options.calibrate, options.check_slides, wants_int8, is_asked or bool(options.calibrate)
    )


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
    slides: ExportSlides,
    options: ExportOptions,
) -> None:
    assert draft.recipe
    folder, recipe = draft.folder, draft.recipe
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
            draft.admit(precision, checks, slides.checked, options.slides, options.device)
    if slides.fitted:
        try:
            _add_int8(draft, probes, reference, slides, options)
        except InputError as error:
            if options.precision or options.calibrate:
                raise
            log.warning("Leaving out int8: %s", error)
            draft.drop("int8")


def _add_int8(draft: Draft, probes: Pixels, reference: Floats, slides: ExportSlides, options: ExportOptions) -> None:
    log.info("Fitting int8, which makes a CPU faster. It takes a few minutes; --no-int8 skips it")
    quantised, checked = draft.folder / encoder_file("int8"), slides.checked or slides.held_out
    assert draft.recipe and checked
    quantise(
        draft.folder / encoder_file("fp32"), quantised, sample_patches(draft.recipe, slides.fitted, options.slides)
    )
    on_probes = check_encoder(quantised, probes, reference, "int8")
    draft.int8_error = on_probes.error
    draft.admit("int8", [on_probes], checked if options.precision else None, options.slides, options.device)
    if "int8" in draft.precisions:
        draft.try_int8_on_cpu(checked, options.slides)


@torch.no_grad()
def export(model: Path, out: Path, options: ExportOptions | None = None) -> Manifest:
    options, out = options or ExportOptions(), out.resolve()
    if out.exists() and not (out.is_dir() and ((out / HEAD).exists() or not any(out.iterdir()))):
        raise UsageError(f"{out} exists and is not a bundle; choose another --out")
    if isinstance(options.device, int) and not options.trt:
        training_device(options.device)  # refuses a GPU that is not there
    checkpoint = Checkpoint.load(model)
    slides = _slides(model, checkpoint, options)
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
        logits = checkpoint.ensemble(features)[0]
        np.savez(folder / PROBES, patches=probes, features=features.numpy(), bag_logits=logits.numpy())
        if network:
            _add_encoders(draft, network, probes, features.numpy(), slides, options)
        if options.trt:
            draft.build_engines(device)
        manifest = draft.bundle().manifest
        write_manifest(folder, manifest)
        publish(folder, out)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return manifest
