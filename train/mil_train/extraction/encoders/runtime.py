"""Choosing what runs an encoder for extraction, and proving the choice against PyTorch in fp32."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from mil_engine.backends.base import Encoder
from mil_engine.backends.ways import Way, first_sound, narrowed, require_parity
from mil_engine.core.errors import BackendError
from mil_engine.core.machine import AskedDevice
from mil_engine.core.precision import Precision
from mil_engine.model.parity import FEATURE_LIMITS
from mil_engine.model.recipe import Recipe
from mil_train.extraction.encoders.compiled import openvino_encoder, openvino_precisions
from mil_train.extraction.encoders.cpu import TorchCpuEncoder
from mil_train.extraction.encoders.network import PatchEncoder
from mil_train.extraction.encoders.probes import probe_patches

log = logging.getLogger(__name__)


def _ways(network: PatchEncoder, recipe: Recipe, asked: Precision | None, device: AskedDevice) -> list[Way[Encoder]]:
    probes = probe_patches(recipe.patch_px)[:8]
    reference = network(torch.from_numpy(probes)).numpy()

    def prove(encoder: Encoder, precision: Precision) -> None:
        require_parity(encoder, probes, reference, FEATURE_LIMITS[precision])

    def pytorch(where: str, fast: list[Precision], start: Callable[[PatchEncoder], Encoder]) -> Way[Encoder]:
        precisions: list[Precision] = [asked] if asked else [*fast, "fp32"]
        return Way(f"PyTorch on {where}", lambda: precisions, lambda each: start(network.in_precision(each)), prove)

    if device != "cpu" and torch.cuda.is_available():
        from mil_train.extraction.encoders.cuda import torch_cuda_encoder

        index = device or 0
        has_bf16 = torch.cuda.get_device_capability(index) >= (8, 0)
        fast: list[Precision] = [each for each in network.preset.precisions if each != "bf16" or has_bf16]
        return [pytorch(torch.cuda.get_device_name(index), fast, lambda each: torch_cuda_encoder(each, recipe, index))]
    fast = ["bf16"] if torch.cpu._is_avx512_bf16_supported() else []
    return [
        Way(
            "OpenVINO on the CPU",
            lambda: narrowed(openvino_precisions(network), asked),
            partial(openvino_encoder, network, recipe),
            prove,
        ),
        pytorch("the CPU", fast, lambda each: TorchCpuEncoder(each, recipe)),
    ]


def start_encoder(
    network: PatchEncoder, recipe: Recipe, asked: Precision | None, device: AskedDevice = None
) -> tuple[Encoder, Precision]:
    """The encoder in the precision `asked` or, given None, in the fastest that matches fp32 on probe patches."""
    if isinstance(device, int) and device >= torch.cuda.device_count():
        raise BackendError(f"there is no GPU {device}; PyTorch sees {torch.cuda.device_count()}, numbered from 0")
    if asked == "int8":
        raise BackendError("int8 needs calibration; give an int8 bundle as --encoder")
    choice = first_sound(_ways(network, recipe, asked, device), "Try another --precision")
    log.info("Encoding with %s in %s. %s", choice.name, choice.precision, choice.passed_over)
    return choice.started, choice.precision
