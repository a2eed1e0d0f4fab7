"""A PyTorch encoder on the engine's device buffers, so that extraction takes the GPU path too."""

from collections.abc import Callable

import torch

from mil_engine.backends.base import ENCODER_INPUT, ENCODER_OUTPUT
from mil_engine.backends.gpu.decoder_check import start_decoder
from mil_engine.backends.gpu.device import Device, open_device
from mil_engine.backends.gpu.encoder import GpuEncoder
from mil_engine.backends.gpu.network import Arrays
from mil_engine.core.errors import OutOfDeviceMemoryError
from mil_engine.model.recipe import Recipe


class TorchNetwork:
    """PyTorch shares the device's primary context, so it can run on our stream and read our memory."""

    def __init__(self, device: Device, module: torch.nn.Module) -> None:
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # fp32 means fp32
        self._place = torch.device("cuda", device.index)
        self._module = module.to(self._place, memory_format=torch.channels_last)  # type: ignore[call-overload]
        torch.cuda.synchronize(self._place)  # the weights were copied on another stream
        self.stream = device.stream()
        self._stream = torch.cuda.ExternalStream(self.stream.handle, self._place)

    def bind(self, inputs: Arrays, outputs: Arrays, lane: int = 0, repeated: bool = False) -> Callable[[], None]:
        patches, features = (
            torch.as_tensor(a, device=self._place) for a in (inputs[ENCODER_INPUT], outputs[ENCODER_OUTPUT])
        )

        def run() -> None:
            try:
                with torch.no_grad(), torch.cuda.stream(self._stream):
                    features.copy_(self._module(patches))
            except torch.OutOfMemoryError as error:
                raise OutOfDeviceMemoryError("PyTorch is out of GPU memory") from error

        return run

    def release(self) -> None:
        torch.cuda.empty_cache()


def torch_cuda_encoder(module: torch.nn.Module, recipe: Recipe, index: int, decoder: str = "auto") -> GpuEncoder:
    device = open_device(index, "cuda-bindings")
    with device.current():
        return GpuEncoder(device, TorchNetwork(device, module), recipe, *start_decoder(device, decoder))
