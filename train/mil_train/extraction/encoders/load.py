"""From a choice of encoder to the module that runs it, and its recipe."""

import logging
from dataclasses import replace

import torch
from huggingface_hub.errors import GatedRepoError

from mil_engine.core.errors import MilError, ModelError, UsageError, first_line
from mil_engine.model.recipe import Recipe
from mil_train.extraction.encoders.build import build_encoder
from mil_train.extraction.encoders.choice import EncoderChoice
from mil_train.extraction.encoders.network import PatchEncoder, fold_batch_norms, weights_sha256
from mil_train.extraction.encoders.presets import PRESETS, Preset

log = logging.getLogger(__name__)
for chatty in ("timm", "huggingface_hub", "httpx", "httpx2"):
    logging.getLogger(chatty).setLevel(logging.ERROR)


def _as_stored(preset: Preset, patch_px: int | None, stored: Recipe | None) -> Preset:
    """A crop goes with the encoder's own size."""
    if stored:
        kept = {name: getattr(stored, name) for name in ("patch_px", "crop_px", "resample", "pooling")}
        preset = replace(preset, **kept)
    return replace(preset, patch_px=patch_px, crop_px=None) if patch_px and patch_px != preset.patch_px else preset


def load_encoder(choice: EncoderChoice, stored: Recipe | None = None) -> tuple[PatchEncoder, Recipe]:
    """What the user cannot choose follows a `stored` recipe of this encoder, though today's defaults may differ."""
    name = choice.name
    try:
        body, preset = build_encoder(name, choice.weights)
    except MilError:
        raise
    except Exception as error:  # from the network, the disk, or any of three libraries
        if choice.weights:
            cause = " ".join(str(error).split())[:200]
            raise ModelError(f"{choice.weights}: not the weights of {name} ({cause}); check the file") from error
        hub_id = PRESETS[name].hub_id if name in PRESETS else name.partition(":")[2]
        gated = isinstance(error, GatedRepoError) or (name in PRESETS and "gated" in PRESETS[name].licence)
        access = (
            f"accept its terms at https://huggingface.co/{hub_id} and run `hf auth login`"
            if gated
            else "check its name and the network"
        )
        raise ModelError(f"cannot download {name} ({first_line(error)}); {access}, or give --weights") from error
    if not all(tensor.isfinite().all() for tensor in body.parameters()):
        raise ModelError(f"{choice.weights or name}: its weights hold NaN or infinity; check the file")
    log.info("Encoder %s, licence: %s", name, preset.licence)

    robust = choice.recipe != "plain"
    stored = stored if stored and stored.encoder == name and (stored.kind == "robust") == robust else None
    preset = _as_stored(preset, choice.patch_px, stored)
    patch_px = preset.patch_px
    if preset.architecture is None and preset.pooling != "own":
        body.pooler = None  # type: ignore[assignment]  # unused, and drawn at random where a checkpoint has none
    weights_hash = weights_sha256(body.eval())
    if preset.architecture in ("resnet18", "resnet50"):
        fold_batch_norms(body)
    network = PatchEncoder(body, preset, robust).eval().requires_grad_(False)
    try:
        width = network(torch.zeros(1, patch_px, patch_px, 3, dtype=torch.uint8)).shape[1]
    except (AssertionError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"{name} cannot take {patch_px} px patches ({first_line(error)}); change --patch-px"
        ) from error
    return network, Recipe(
        encoder=name,
        weights_sha256=weights_hash,
        width=width,
        patch_um=choice.patch_um or 128,
        patch_px=patch_px,
        crop_px=preset.crop_px,
        resample=preset.resample,
        mean=preset.mean,
        std=preset.std,
        pooling=preset.pooling,
        tissue_rule=stored.tissue_rule if stored else "stain-3" if robust else "stain-1",
        stain="levels-1" if robust else "none",
        smoothing=robust,
    )
