"""From an encoder's name to its network, with every tensor filled from its weights, and to how it takes its input."""

import json
import math
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from timm.models import get_pretrained_cfg, load_state_dict, load_state_dict_from_hf
from torch import nn

from mil_engine.core.errors import ModelError, UsageError
from mil_engine.model.recipe import Pooling, Resample
from mil_train.extraction.encoders.presets import PRESETS, Preset

UNKNOWN_LICENCE = "see its model card"
PILLOW_BICUBIC = 3
HEADS = ("classifier.", "pooler.")  # of a transformers model, which features do not pass through


def _filled(architecture: str, tensors: dict[str, Any], **arguments: Any) -> nn.Module:
    """timm loads loosely whenever it has to drop a classifier, so that is dropped here."""
    config = get_pretrained_cfg(architecture, allow_unregistered=False)
    heads = config and config.classifier
    dropped = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads or ()))
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(dropped)}
    if not tensors:
        raise ValueError("it holds no tensors")
    source = {"state_dict": tensors, "num_classes": 0}
    return timm.create_model(architecture, True, pretrained_cfg_overlay=source, num_classes=0, **arguments)


def build_timm(preset: Preset, weights: Path | None = None, pretrained: bool = True) -> nn.Module:
    assert preset.architecture
    arguments: dict[str, Any] = dict(preset.arguments)
    if "mlp_layer" in arguments:
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    if not pretrained:
        return timm.create_model(preset.architecture, num_classes=0, **arguments)
    tensors = load_state_dict(str(weights)) if weights else load_state_dict_from_hf(preset.hub_id, weights_only=True)
    return _filled(preset.architecture, tensors, **arguments)


def _hub_json(hub_id: str, folder: Path | None, name: str) -> Any:
    return json.loads(Path(folder / name if folder else hf_hub_download(hub_id, name)).read_bytes())


def _transformers(hub_id: str, weights: Path | None) -> nn.Module:
    import transformers

    if "auto_map" in _hub_json(hub_id, weights, "config.json"):
        raise ModelError(f"{hub_id} needs code of its own, which is never run; give features that another tool made")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    body: nn.Module
    body, report = transformers.AutoModel.from_pretrained(
        weights or hub_id, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
    )
    for kind, fault in (("missing_keys", "lack"), ("unexpected_keys", "have a tensor left over,")):
        if names := sorted(name for name in report[kind] if not name.startswith(HEADS)):
            raise ModelError(f"{weights or hub_id}: the weights {fault} {names[0]}; give this model's whole folder")
    return body


def _described_by_timm(body: Any, name: str) -> Preset:
    config = body.pretrained_cfg
    crop_px = config["input_size"][-1]
    patch_px = math.floor(crop_px / (config.get("crop_pct") or 1))
    return Preset(
        config.get("hf_hub_id", name),
        name,
        config.get("license") or UNKNOWN_LICENCE,
        "own",
        patch_px=patch_px,
        crop_px=crop_px if crop_px < patch_px else None,
        resample="bicubic" if config.get("interpolation") == "bicubic" else "bilinear",
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )


def _side(size: int | dict[str, int]) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]


def _described_by_processor(body: Any, hub_id: str, settings: dict[str, Any]) -> Preset:
    patch_px = crop_px = _side(settings.get("size", 224))
    if settings.get("do_center_crop"):
        crop_px = _side(settings["crop_size"])
    elif settings.get("crop_pct") and crop_px < 384:  # ConvNeXt's processor, which ResNets share
        patch_px = int(crop_px / settings["crop_pct"])
    has_token = any("cls_token" in name for name in body.state_dict())
    pooling: Pooling = "class_token" if has_token and not getattr(body.config, "use_mean_pooling", False) else "own"
    resample: Resample = "bicubic" if settings.get("resample") == PILLOW_BICUBIC else "bilinear"
    mean, std = tuple(settings["image_mean"]), tuple(settings["image_std"])
    crop = crop_px if crop_px < patch_px else None
    return Preset(hub_id, None, UNKNOWN_LICENCE, pooling, {}, patch_px, crop, resample, mean, std)


def build_encoder(name: str, weights: Path | None) -> tuple[nn.Module, Preset]:
    if preset := PRESETS.get(name):
        return build_timm(preset, weights) if preset.architecture else _transformers(preset.hub_id, weights), preset
    kind, _, model = name.partition(":")
    body: Any
    if kind == "timm":
        body = (
            _filled(model, load_state_dict(str(weights))) if weights else timm.create_model(model, True, num_classes=0)
        )
        return body, _described_by_timm(body, model)
    if kind != "hf-hub":
        raise UsageError(f"no encoder {name}; choose {', '.join(PRESETS)}, timm:NAME, hf-hub:ID or a bundle's path")
    if "architecture" in _hub_json(model, weights, "config.json"):
        body = timm.create_model(f"local-dir:{weights}" if weights else name, True)  # with its classifier, so strictly
        body.reset_classifier(0)
        return body, _described_by_timm(body, model)
    body = _transformers(model, weights)
    return body, _described_by_processor(body, model, _hub_json(model, weights, "preprocessor_config.json"))
