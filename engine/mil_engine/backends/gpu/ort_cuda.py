"""The `cuda` backend: ONNX Runtime's CUDA provider, bound to our buffers and our stream."""

from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from mil_engine.backends.base import Backend, Runtime
from mil_engine.backends.gpu.backend import device_of, gpu_backend, gpu_precisions
from mil_engine.backends.gpu.device import Device, Stream
from mil_engine.backends.gpu.network import Arrays
from mil_engine.backends.ort import onnxruntime, session_options
from mil_engine.core import limits
from mil_engine.core.errors import BackendError, OutOfDeviceMemoryError, first_line, install_hint
from mil_engine.core.precision import Precision
from mil_engine.model.bundle import Bundle

PROVIDER = "CUDAExecutionProvider"


class OrtNetwork:
    """`memory` is the kind of device on which the session finds the arrays."""

    max_rows = limits.PATCHES

    def __init__(self, open_session: Callable[[], Any], stream: Stream, memory: str = "cuda") -> None:
        self._open_session, self.stream, self._memory = open_session, stream, memory
        self._session = open_session()
        self._options = onnxruntime.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def bind(self, inputs: Arrays, outputs: Arrays, lane: int = 0, repeated: bool = False) -> Callable[[], None]:
        session = self._session = self._session or self._open_session()
        binding = session.io_binding()
        for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, array in arrays.items():
                bind(name, self._memory, array.device.index, array.dtype, array.shape, array.address)

        def run() -> None:
            try:
                session.run_with_iobinding(binding, self._options)
            except Exception as error:  # its error classes share no base
                out_of_memory = any(
                    sign in str(error) for sign in ("Failed to allocate", "out of memory", "ALLOC_FAILED")
                )
                kind = OutOfDeviceMemoryError if out_of_memory else BackendError
                raise kind(f"ONNX Runtime failed: {first_line(error)}") from error

        return run

    def release(self) -> None:
        self._session = None  # nothing less empties its arena


def _session(device: Device, stream: Stream, model: Path) -> Any:
    settings = {
        "device_id": device.index,
        "user_compute_stream": str(stream.handle),
        "use_tf32": 0,
        "cudnn_conv_algo_search": "HEURISTIC",
        "arena_extend_strategy": "kSameAsRequested",
    }
    try:
        onnxruntime.preload_dlls()
        session = onnxruntime.InferenceSession(model, session_options(1), [(PROVIDER, settings)], enable_fallback=0)
    except Exception as error:
        raise BackendError(f"ONNX Runtime cannot load {model.name} on the GPU: {first_line(error)}") from error
    if PROVIDER not in session.get_providers():  # it falls back to the CPU without raising
        raise BackendError(f"ONNX Runtime could not start CUDA 13 and cuDNN 9; {install_hint('gpu')}")
    return session


def load_network(device: Device, bundle: Bundle, source: str) -> OrtNetwork:
    stream = device.stream()
    return OrtNetwork(partial(_session, device, stream, bundle.file(source)), stream)


def require_provider() -> None:
    if PROVIDER in onnxruntime.get_available_providers():
        return
    if any(metadata.distributions(name="onnxruntime-gpu")):
        raise BackendError(
            "onnxruntime was installed over onnxruntime-gpu; "
            "run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu`"
        )
    raise BackendError(f"this ONNX Runtime has no CUDA provider; uninstall it and {install_hint('gpu')}")


def describe(runtime: Runtime) -> str:
    device = device_of(runtime)
    require_provider()
    return f"ONNX Runtime {onnxruntime.__version__} on {device.name}"


def precisions(runtime: Runtime) -> list[Precision]:
    return [precision for precision in gpu_precisions(device_of(runtime)) if precision != "int8"]


def start(bundle: Bundle, runtime: Runtime, precision: Precision) -> Backend:
    return gpu_backend("cuda", load_network, bundle, runtime, precision)
