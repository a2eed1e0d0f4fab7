"""A PyTorch encoder on the engine's device buffers, so that extraction takes the GPU path too."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from mil_engine.backends.base import ENCODER_INPUT, ENCODER_OUTPUT
from mil_engine.backends.gpu.decoder_check import start_decoder
from mil_engine.backends.gpu.device import Device
from mil_engine.backends.gpu.encoder import GpuEncoder
from mil_engine.backends.gpu.network import MAX_BATCH, Arrays
from mil_engine.core.errors import BackendError, OutOfDeviceMemoryError, first_line
from mil_engine.model.recipe import Recipe


@contextmanager
def _checked() -> Iterator[None]:
    """Gives PyTorch's errors our classes, as for a card that it has no kernels for."""
    try:
        yield
    except RuntimeError as error:
        kind = OutOfDeviceMemoryError if isinstance(error, torch.OutOfMemoryError) else BackendError
        raise kind(f"PyTorch failed: {first_line(error)}") from error


@contextmanager
def _tuned() -> Iterator[None]:
    """Tuning pays for an encoder's one shape. Left on, it would start again for each size of bag in training."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32 = True, False  # fp32 means fp32
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = before


class TorchNetwork:
    """PyTorch shares the device's primary context, so it can run on our stream and read our memory."""

    max_rows = MAX_BATCH

    def __init__(self, device: Device, module: torch.nn.Module) -> None:
        self._place, self.stream = torch.device("cuda", device.index), device.stream()
        with _checked():
            own = copy.deepcopy(module)  # the caller's stays on the CPU, where it may yet be needed
            self._module = own.to(self._place, memory_format=torch.channels_last)  # type: ignore[call-overload]
            torch.cuda.synchronize(self._place)  # the weights were copied on another stream
            self._stream = torch.cuda.ExternalStream(self.stream.handle, self._place)

    def bind(self, inputs: Arrays, outputs: Arrays, lane: int = 0, repeated: bool = False) -> Callable[[], None]:
        patches, features = (
            torch.as_tensor(a, device=self._place) for a in (inputs[ENCODER_INPUT], outputs[ENCODER_OUTPUT])
        )

        def run() -> None:
            with _checked(), _tuned(), torch.no_grad(), torch.cuda.stream(self._stream):
                features.copy_(self._module(patches))

        return run

    def release(self) -> None:
        torch.cuda.empty_cache()


def torch_cuda_encoder(module: torch.nn.Module, recipe: Recipe, device: Device) -> GpuEncoder:
    with device.current():
        network = TorchNetwork(device, module)
        return GpuEncoder(device, network, recipe.patch_px, recipe.width, *start_decoder(device, "auto"))
