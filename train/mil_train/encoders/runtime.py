"""A PyTorch encoder plugged into the engine's pipeline."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from mil_engine.arrays import Floats, Pixels
from mil_engine.backends.base import Encoder, HostEncoder, Precision
from mil_engine.errors import BackendError
from mil_engine.machine import cores
from mil_engine.parity import FEATURE_LIMITS, feature_error
from mil_engine.patches import patches_of
from mil_engine.recipe import Recipe
from mil_engine.threads import ordered_map
from mil_train.encoders.network import PatchEncoder
from mil_train.encoders.probes import probe_patches

log = logging.getLogger(__name__)


class TorchCpuEncoder(HostEncoder):
    """One single-threaded call per core, which beats one call on all cores."""

    def __init__(self, network: PatchEncoder, recipe: Recipe) -> None:
        self._network = network.to(memory_format=torch.channels_last)
        self.batch_size = max(1, 4 * 224**2 // recipe.patch_px**2)

    def _encode(self, batch: Pixels) -> Floats:
        with torch.inference_mode():
            features: Floats = self._network(torch.from_numpy(batch)).numpy()
        return features

    def run(self, batches: Iterable[Pixels]) -> Iterator[Floats]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield from ordered_map(self._encode, batches, cores())
        finally:
            torch.set_num_threads(threads)


def _fast_precisions(network: PatchEncoder, device: int) -> list[Precision]:
    if torch.cuda.is_available():
        has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
        return [precision for precision in network.preset.precisions if precision != "bf16" or has_bf16]
    return ["bf16"] if torch.cpu._is_avx512_bf16_supported() else []


def _start(network: PatchEncoder, recipe: Recipe, device: int) -> Encoder:
    if torch.cuda.is_available():
        from mil_train.encoders.cuda import torch_cuda_encoder

        return torch_cuda_encoder(network, recipe, device)
    return TorchCpuEncoder(network, recipe)


def torch_encoder(
    network: PatchEncoder, recipe: Recipe, precision: Precision | None, device: int | None = None
) -> tuple[Encoder, Precision]:
    """The encoder in `precision` or, given None, in the fastest one that matches fp32 on probe patches."""
    if device is not None and device >= torch.cuda.device_count():
        raise BackendError(f"there is no GPU {device}; PyTorch sees {torch.cuda.device_count()}, numbered from 0")
    device = device or 0
    if precision == "int8":
        raise BackendError("PyTorch extraction has no int8; give an int8 bundle as --encoder")
    candidates: list[Precision] = [precision] if precision else [*_fast_precisions(network, device), "fp32"]
    probes = probe_patches(recipe.patch_px)[:8]
    reference = network(torch.from_numpy(probes)).numpy()
    for candidate in candidates:
        encoder = _start(network.in_precision(candidate), recipe, device)
        error = feature_error(np.asarray(encoder.encode(patches_of(probes))), reference)
        if error <= FEATURE_LIMITS[candidate]:
            where = torch.cuda.get_device_name(device) if torch.cuda.is_available() else "the CPU"
            log.info("Encoding with PyTorch on %s in %s", where, candidate)
            return encoder, candidate
        encoder.close()
        log.warning("%s strays from fp32 by %.3g, over the limit of %g", candidate, error, FEATURE_LIMITS[candidate])
    raise BackendError(f"{recipe.encoder} gives wrong features in {candidates[-1]} here; try another --precision")
