"""Assembling a GPU backend from a runtime's networks."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar

from mil_engine.backends.base import Backend, Heads, Runtime
from mil_engine.backends.gpu.decoder_check import start_decoder
from mil_engine.backends.gpu.device import Device, open_device
from mil_engine.backends.gpu.encoder import GpuEncoder
from mil_engine.backends.gpu.heads import GpuHeads
from mil_engine.backends.gpu.network import Network
from mil_engine.backends.gpu.tally import GpuTally
from mil_engine.backends.ways import Closable
from mil_engine.core.precision import Precision
from mil_engine.model.bundle import HEAD, Bundle, encoder_file
from mil_engine.patching.texture import texture_px

Part = TypeVar("Part", bound=Closable)


def device_of(runtime: Runtime) -> Device:
    return open_device(runtime.device, runtime.cuda_api)


def gpu_precisions(device: Device) -> list[Precision]:
    return ["fp16", "bf16", "fp32", "int8"] if device.capability >= (8, 0) else ["fp16", "fp32", "int8"]


def _cpu_heads(bundle: Bundle) -> Heads:
    from mil_engine.backends.ort import OrtHeads

    return OrtHeads(bundle.file(HEAD))


def gpu_backend(
    name: str, load: Callable[[Device, Bundle, str], Network], bundle: Bundle, runtime: Runtime, precision: Precision
) -> Backend:
    """`load` makes a network of one of the bundle's ONNX files."""
    device, recipe = device_of(runtime), bundle.manifest.recipe
    with ExitStack() as loaded, device.current():  # a failure gives back what was loaded, for the next backend

        def kept(part: Part) -> Part:
            loaded.callback(part.close)
            return part

        heads = kept(GpuHeads(device, load(device, bundle, HEAD), bundle.manifest.task, partial(_cpu_heads, bundle)))
        backend = Backend(name, device.name, precision, None, heads)
        if recipe:
            network, decoder = load(device, bundle, encoder_file(precision)), start_decoder(device, runtime.decoder)
            encoder = kept(GpuEncoder(device, network, recipe.patch_px, recipe.width, *decoder))
            tally = kept(GpuTally(device, texture_px(recipe.patch_um)))
            tally.require_exact()
            backend = replace(backend, encoder=encoder, tally=tally)
        return replace(backend, close=loaded.pop_all().close)
