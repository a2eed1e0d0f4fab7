"""The `tensorrt` backend."""

from mil_engine.backends.base import Backend, Runtime
from mil_engine.backends.gpu import tensorrt
from mil_engine.backends.gpu.backend import device_of, gpu_backend, gpu_precisions
from mil_engine.core.precision import Precision
from mil_engine.model.bundle import Bundle


def describe(runtime: Runtime) -> str:
    device = device_of(runtime)  # first, since importing TensorRT is slow
    return f"{tensorrt.runtime_name()} on {device.name}"


def precisions(runtime: Runtime) -> list[Precision]:
    return gpu_precisions(device_of(runtime))


def start(bundle: Bundle, runtime: Runtime, precision: Precision) -> Backend:
    from mil_engine.backends.gpu.plans import load_network

    return gpu_backend("tensorrt", load_network, bundle, runtime, precision)
