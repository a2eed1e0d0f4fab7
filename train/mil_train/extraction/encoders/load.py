"""From an encoder's name to its network and recipe."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import GatedRepoError
from torch import nn

from mil_engine.core.errors import MilError, ModelError, UsageError, first_line
from mil_engine.model.recipe import Recipe
from mil_train.extraction.encoders.choice import EncoderChoice
from mil_train.extraction.encoders.network import PatchEncoder, fold_batch_norms, weights_sha256
from mil_train.extraction.encoders.presets import PRESETS, Preset

log = logging.getLogger(__name__)
for chatty in ("timm", "huggingface_hub", "httpx", "httpx2"):
    logging.getLogger(chatty).setLevel(logging.ERROR)

UNKNOWN_LICENCE = "see its model card"


def build_timm(preset: Preset, weights: Path | None = None, pretrained: bool = True) -> nn.Module:
    assert preset.architecture
    arguments: dict[str, Any] = dict(preset.arguments)
    if "mlp_layer" in arguments:
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    source = {"file": str(weights)} if weights else {"hf_hub_id": preset.hub_id, "url": "", "custom_load": False}
    return timm.create_model(preset.architecture, pretrained, pretrained_cfg_overlay=source, num_classes=0, **arguments)


def _transformers(hub_id: str, weights: Path | None) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    body: nn.Module
    body, report = transformers.AutoModel.from_pretrained(
        weights or hub_id, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
    )
    body.pooler = None  # type: ignore[assignment]  # unused, and drawn at random where a checkpoint has none
    if missing := [key for key in report["missing_keys"] if "pooler" not in key]:
        raise ModelError(f"{weights or hub_id}: the weights lack {missing[0]}; give the model's whole folder")
    return body


def _hub_json(hub_id: str, folder: Path | None, name: str) -> Any:
    return json.loads(Path(folder / name if folder else hf_hub_download(hub_id, name)).read_bytes())


def _described_by_timm(body: Any, name: str) -> Preset:
    config = body.pretrained_cfg
    return Preset(
        config.get("hf_hub_id", name),
        name,
        config.get("license") or UNKNOWN_LICENCE,
        "class_token" if getattr(body, "cls_token", None) is not None else "mean",
        patch_px=config["input_size"][-1],
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )


def _build(name: str, weights: Path | None) -> tuple[nn.Module, Preset]:
    if preset := PRESETS.get(name):
        return build_timm(preset, weights) if preset.architecture else _transformers(preset.hub_id, weights), preset
    kind, _, model = name.partition(":")
    if kind == "timm":
        overlay = {"file": str(weights), "custom_load": False} if weights else None
        body = timm.create_model(model, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0)
        return body, _described_by_timm(body, model)
    if kind != "hf-hub":
        raise UsageError(f"no encoder {name}; choose {', '.join(PRESETS)}, timm:NAME, hf-hub:ID or a bundle's path")
    if "architecture" in _hub_json(model, weights, "config.json"):
        body = timm.create_model(f"local-dir:{weights}" if weights else name, pretrained=True, num_classes=0)
        return body, _described_by_timm(body, model)
    settings = _hub_json(model, weights, "preprocessor_config.json")
    body = _transformers(model, weights)
    pooling: Any = "class_token" if any("cls_token" in key for key in body.state_dict()) else "mean"
    mean, std = tuple(settings["image_mean"]), tuple(settings["image_std"])
    return body, Preset(model, None, UNKNOWN_LICENCE, pooling, mean=mean, std=std)


def load_encoder(choice: EncoderChoice) -> tuple[PatchEncoder, Recipe]:
    name = choice.name
    try:
        body, preset = _build(name, choice.weights)
    except MilError:
        raise
    except Exception as error:  # from the network, the disk, or any of three libraries
        if choice.weights:
            raise ModelError(
                f"{choice.weights}: not weights of {name} ({first_line(error)}); check the file"
            ) from error
        hub_id = PRESETS[name].hub_id if name in PRESETS else name.partition(":")[2]
        gated = isinstance(error, GatedRepoError) or (name in PRESETS and "gated" in PRESETS[name].licence)
        access = (
            f"accept its terms at https://huggingface.co/{hub_id} and run `hf auth login`"
            if gated
            else "check its name and the network"
        )
        raise ModelError(f"cannot download {name} ({first_line(error)}); {access}, or give --weights") from error
    log.info("Encoder %s, licence: %s", name, preset.licence)

    patch_px = choice.patch_px or preset.patch_px
    if preset.crop_px and patch_px < preset.patch_px:
        preset = replace(preset, crop_px=None)
    weights_hash = weights_sha256(body.eval())
    if preset.architecture in ("resnet18", "resnet50"):
        fold_batch_norms(body)
    robust = choice.recipe != "plain"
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
        tissue_rule="stain-2" if robust else "stain-1",
        stain="levels-1" if robust else "none",
        smoothing=robust,
    )
