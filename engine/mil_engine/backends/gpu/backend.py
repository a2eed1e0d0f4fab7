"""Assembling a GPU backend from a runtime's networks."""

from collections.abc import Callable

from mil_engine.backends.base import Backend, Runtime
from mil_engine.backends.gpu.decoder_check import start_decoder
from mil_engine.backends.gpu.device import Device, open_device
from mil_engine.backends.gpu.encoder import GpuEncoder
from mil_engine.backends.gpu.heads import GpuHeads
from mil_engine.backends.gpu.network import Network
from mil_engine.core.precision import Precision
from mil_engine.model.bundle import HEAD, Bundle, encoder_file
from mil_engine.model.screening import SCREENER


def device_of(runtime: Runtime) -> Device:
    return open_device(runtime.device, runtime.cuda_api)


def gpu_precisions(device: Device) -> list[Precision]:
    return ["fp16", "bf16", "fp32", "int8"] if device.capability >= (8, 0) else ["fp16", "fp32", "int8"]


def gpu_backend(
    name: str, load: Callable[[Device, Bundle, str], Network], bundle: Bundle, runtime: Runtime, precision: Precision
) -> Backend:
    """`load` makes a network of one of the bundle's ONNX files."""
    device, recipe = device_of(runtime), bundle.manifest.recipe
    with device.current():
        heads = GpuHeads(device, load(device, bundle, HEAD), bundle.manifest.task)
        encoder = screener = None
        if recipe:
            network = load(device, bundle, encoder_file(precision))
            encoder = GpuEncoder(device, network, recipe, *start_decoder(device, runtime.decoder))
        if recipe and (screening := bundle.manifest.screening) and runtime.screens(bundle):
            coarse = recipe.model_copy(update={"patch_px": screening.px})
            screener = GpuEncoder(device, load(device, bundle, SCREENER), coarse)

    def close() -> None:
        heads.close()
        for each in filter(None, (encoder, screener)):
            each.close()

    return Backend(name, device.name, precision, encoder, heads, screener, close)
