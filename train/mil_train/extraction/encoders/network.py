"""The encoder as one module: uint8 patches in, features out. Extraction runs it and export traces it."""

import copy
import hashlib
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from mil_engine.core.precision import Precision
from mil_train.extraction.encoders.presets import Preset

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def weights_sha256(body: nn.Module) -> str:
    """A hash of the values alone, which survives another file format and a library's renaming of layers."""
    tensors = (tensor.contiguous().numpy() for tensor in body.state_dict().values() if tensor.is_floating_point())
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(tensor).digest() for tensor in tensors))).hexdigest()


def fold_batch_norms(resnet: nn.Module) -> None:
    """Merge each normalisation into the convolution before it, while the weights are still fp32."""
    for parent in list(resnet.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


class PatchEncoder(nn.Module):
    """[B, px, px, 3] uint8 to [B, D] float32. Only the body takes a reduced precision."""

    mean: Tensor
    scale: Tensor

    def __init__(self, body: nn.Module, preset: Preset, smoothing: bool = False) -> None:
        super().__init__()
        self.body, self.preset, self.smoothing, self.dtype = body, preset, smoothing, torch.float32
        self.register_buffer("mean", 255 * torch.tensor(preset.mean).view(1, 3, 1, 1))
        self.register_buffer("scale", 1 / (255 * torch.tensor(preset.std).view(1, 3, 1, 1)))

    def in_precision(self, precision: Precision) -> Self:
        if precision == "fp32":
            return self
        reduced = copy.deepcopy(self)
        reduced.dtype = DTYPES[precision]
        reduced.body.to(reduced.dtype)
        return reduced

    def _maps_or_tokens(self, images: Tensor) -> Tensor:
        if self.preset.architecture is None:
            outputs = self.body(pixel_values=images)
            found: Tensor = outputs.pooler_output if self.preset.pooling == "own" else outputs.last_hidden_state
        elif self.preset.pooling == "own":
            found = self.body(images)
        elif self.preset.arguments.get("features_only"):
            found = self.body(images)[-1]
        else:
            found = self.body.forward_features(images)  # type: ignore[operator]
        return found

    def forward(self, patches: Tensor) -> Tensor:
        images = patches.float().permute(0, 3, 1, 2)  # TensorRT cannot transpose uint8, so cast first
        images = (images - self.mean) * self.scale
        if self.smoothing:  # the finest detail tells of the scanner's focus, JPEG and pixel size, more than of tissue
            images = avg_pool2d(avg_pool2d(images, 2, 1, padding=1, count_include_pad=False), 2, 1)
        if crop := self.preset.crop_px:
            margin = (patches.shape[1] - crop) // 2
            images = images[:, :, margin : margin + crop, margin : margin + crop]
        found = self._maps_or_tokens(images.to(self.dtype)).float()
        if self.preset.pooling == "own":
            return torch.flatten(found, 1)
        if found.ndim == 4:  # [B, C, H, W], or [B, H, W, C] from timm's Swin family
            return found.mean((1, 2) if str(getattr(self.body, "output_fmt", "")).endswith("NHWC") else (2, 3))
        patch_tokens = found[:, getattr(self.body, "num_prefix_tokens", 0) :]  # [B, tokens, D]
        if self.preset.pooling == "mean":
            return patch_tokens.mean(1)
        if self.preset.pooling == "class_token":
            return found[:, 0]
        return torch.cat([found[:, 0], patch_tokens.mean(1)], dim=1)
