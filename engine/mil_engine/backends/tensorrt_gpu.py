"""The `tensorrt` backend."""

from mil_engine.backends.base import Backend, Precision, Runtime
from mil_engine.bundle import Bundle
from mil_engine.gpu import tensorrt
from mil_engine.gpu.backend import device_of, gpu_backend, gpu_precisions


def describe(runtime: Runtime) -> str:
    device = device_of(runtime)  # first, since importing TensorRT is slow
    return f"{tensorrt.runtime_name()} on {device.name}"


def precisions(runtime: Runtime) -> list[Precision]:
    return gpu_precisions(device_of(runtime))


def start(bundle: Bundle, runtime: Runtime, precision: Precision) -> Backend:
    from mil_engine.gpu.plans import load_network

    return gpu_backend("tensorrt", load_network, bundle, runtime, precision)
