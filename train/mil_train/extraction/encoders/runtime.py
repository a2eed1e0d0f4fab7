"""Choosing what runs an encoder for extraction, and proving the choice against PyTorch in fp32."""

import logging
from functools import partial

import torch

from mil_engine.backends.base import Encoder
from mil_engine.backends.gpu.device import open_device
from mil_engine.backends.ways import Way, first_sound, narrowed, require_parity
from mil_engine.core.errors import BackendError
from mil_engine.core.machine import AskedDevice
from mil_engine.core.precision import Precision
from mil_engine.model.parity import FEATURE_LIMITS
from mil_engine.model.recipe import Recipe
from mil_train.extraction.encoders.compiled import openvino_encoder, openvino_precisions
from mil_train.extraction.encoders.cpu import TorchCpuEncoder
from mil_train.extraction.encoders.cuda import torch_cuda_encoder
from mil_train.extraction.encoders.network import PatchEncoder
from mil_train.extraction.encoders.probes import probe_patches

log = logging.getLogger(__name__)


def _ways(network: PatchEncoder, recipe: Recipe, asked: Precision | None, device: AskedDevice) -> list[Way[Encoder]]:
    probes = probe_patches(recipe.patch_px)[:8]
    reference = network(torch.from_numpy(probes)).numpy()

    def prove(encoder: Encoder, precision: Precision) -> None:
        require_parity(encoder, probes, reference, FEATURE_LIMITS[precision])

    def precisions(fast: list[Precision]) -> list[Precision]:
        return [asked] if asked else [*fast, "fp32"]

    def gpu_precisions() -> list[Precision]:
        has_bf16 = open_device(device, "cuda-bindings").capability >= (8, 0)
        return precisions([each for each in network.preset.precisions if each != "bf16" or has_bf16])

    on_gpu = Way[Encoder](
        f"PyTorch on GPU {device or 0}",
        gpu_precisions,
        lambda each: torch_cuda_encoder(network.in_precision(each), recipe, open_device(device, "cuda-bindings")),
        prove,
    )
    on_cpu = [
        Way[Encoder](
            "OpenVINO on the CPU",
            lambda: narrowed(openvino_precisions(network), asked),
            partial(openvino_encoder, network, recipe),
            prove,
        ),
        Way[Encoder](
            "PyTorch on the CPU",
            lambda: precisions(["bf16"] if torch.cpu._is_avx512_bf16_supported() else []),
            lambda each: TorchCpuEncoder(network.in_precision(each), recipe),
            prove,
        ),
    ]
    if isinstance(device, int):
        return [on_gpu]
    return [on_gpu, *on_cpu] if device is None and torch.cuda.is_available() else on_cpu


def start_encoder(
    network: PatchEncoder, recipe: Recipe, asked: Precision | None, device: AskedDevice = None
) -> tuple[Encoder, Precision]:
    """The encoder in the precision `asked` or, given None, in the fastest that matches fp32 on probe patches."""
    if isinstance(device, int) and device >= torch.cuda.device_count():
        raise BackendError(f"there is no GPU {device}; PyTorch sees {torch.cuda.device_count()}, numbered from 0")
    if asked == "int8":
        raise BackendError("int8 needs calibration; give an int8 bundle as --encoder")
    choice = first_sound(_ways(network, recipe, asked, device), "Try another --precision or --device")
    log.info("Encoding with %s in %s. %s", choice.name, choice.precision, choice.passed_over)
    return choice.started, choice.precision
