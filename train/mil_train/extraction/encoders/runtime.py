"""Choosing what runs an encoder for extraction, and proving the choice against PyTorch in fp32."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from mil_engine.backends.base import Encoder
from mil_engine.core.errors import BackendError
from mil_engine.core.precision import Precision
from mil_engine.model.parity import FEATURE_LIMITS, feature_error
from mil_engine.model.recipe import Recipe
from mil_engine.patching.patches import patches_of
from mil_train.extraction.encoders.compiled import openvino_encoder, openvino_precisions
from mil_train.extraction.encoders.cpu import TorchCpuEncoder
from mil_train.extraction.encoders.network import PatchEncoder
from mil_train.extraction.encoders.probes import probe_patches

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Way:
    name: str
    precisions: list[Precision]
    """Fastest first."""
    start: Callable[[Precision], Encoder]


def _ways(network: PatchEncoder, recipe: Recipe, asked: Precision | None, device: int) -> list[_Way]:
    if torch.cuda.is_available():
        from mil_train.extraction.encoders.cuda import torch_cuda_encoder

        has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
        fast: list[Precision] = [each for each in network.preset.precisions if each != "bf16" or has_bf16]
        return [
            _Way(
                f"PyTorch on {torch.cuda.get_device_name(device)}",
                [asked] if asked else [*fast, "fp32"],
                lambda precision: torch_cuda_encoder(network.in_precision(precision), recipe, device),
            )
        ]
    fast = ["bf16"] if torch.cpu._is_avx512_bf16_supported() else []
    return [
        _Way(
            "OpenVINO on the CPU",
            [each for each in openvino_precisions(network) if asked in (None, each)],
            partial(openvino_encoder, network, recipe),
        ),
        _Way(
            "PyTorch on the CPU",
            [asked] if asked else [*fast, "fp32"],
            lambda precision: TorchCpuEncoder(network.in_precision(precision), recipe),
        ),
    ]


def start_encoder(
    network: PatchEncoder, recipe: Recipe, asked: Precision | None, device: int | None = None
) -> tuple[Encoder, Precision]:
    """The encoder in the precision `asked` or, given None, in the fastest that matches fp32 on probe patches."""
    if device is not None and device >= torch.cuda.device_count():
        raise BackendError(f"there is no GPU {device}; PyTorch sees {torch.cuda.device_count()}, numbered from 0")
    if asked == "int8":
        raise BackendError("int8 needs calibration; give an int8 bundle as --encoder")
    probes = probe_patches(recipe.patch_px)[:8]
    reference = network(torch.from_numpy(probes)).numpy()
    ways = _ways(network, recipe, asked, device or 0)
    for way in ways:
        for precision in way.precisions:
            try:
                encoder = way.start(precision)
            except BackendError as cause:
                if way is ways[-1]:
                    raise
                log.warning("Not %s: %s", way.name, cause)
                break
            error = feature_error(np.asarray(encoder.encode(patches_of(probes))), reference)
            if error <= (limit := FEATURE_LIMITS[precision]):
                log.info("Encoding with %s in %s", way.name, precision)
                return encoder, precision
            encoder.close()
            log.warning("Not %s in %s: it strays from fp32 by %.3g, over %g", way.name, precision, error, limit)
    raise BackendError(f"{recipe.encoder} gives wrong features in {asked or 'fp32'} here; try another --precision")
