"""OpenVINO on the CPU, and the one place that imports it."""

import sys
import threading
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from queue import SimpleQueue

from mil_engine.backends.base import Backend, HostEncoder, Runtime
from mil_engine.backends.ort import OrtHeads
from mil_engine.core.arrays import Floats, Pixels
from mil_engine.core.errors import BackendError, first_line, install_hint
from mil_engine.core.machine import cores, cpu_name
from mil_engine.core.precision import Precision
from mil_engine.core.threads import ordered_map
from mil_engine.model.bundle import HEAD, Bundle, encoder_file

# OpenVINO's model converter reports usage as soon as it is imported. We need no converter, and the package
# loads without one.
_CONVERTER = "openvino.tools.ovc"
sys.modules.setdefault(_CONVERTER, None)  # type: ignore[arg-type]
try:
    import openvino
except ImportError as error:
    raise BackendError(f"OpenVINO is not installed; {install_hint('cpu')}") from error
finally:
    if sys.modules[_CONVERTER] is None:
        del sys.modules[_CONVERTER]

# The bindings can deadlock, with the GIL, when two threads are both the first to convert a NumPy array.
_ARRAYS = threading.Lock()


@cache
def _core() -> openvino.Core:
    return openvino.Core()


class OpenVinoEncoder(HostEncoder):
    """One stream per core. 16-bit types are a compile option on the fp32 graph; int8 comes from a Q/DQ graph."""

    batch_size = 2

    def __init__(self, model: Path, precision: Precision) -> None:
        settings = {
            "PERFORMANCE_HINT": "THROUGHPUT",
            "NUM_STREAMS": cores(),
            "INFERENCE_NUM_THREADS": cores(),
            "ENABLE_CPU_PINNING": False,
            "INFERENCE_PRECISION_HINT": {"bf16": "bf16", "fp16": "f16"}.get(precision, "f32"),
        }
        try:
            compiled = _core().compile_model(model, "CPU", settings)
        except RuntimeError as error:
            raise BackendError(f"OpenVINO cannot load {model}: {first_line(error)}") from error
        self._idle: SimpleQueue[openvino.InferRequest] = SimpleQueue()
        for _ in range(2 * cores()):
            self._idle.put(compiled.create_infer_request())

    def _infer(self, batch: Pixels) -> Floats:
        request = self._idle.get()
        try:
            with _ARRAYS:
                request.start_async(batch, share_inputs=True)
            request.wait()
            with _ARRAYS:
                features: Floats = request.get_output_tensor().data.copy()
            return features
        finally:
            self._idle.put(request)

    def run(self, batches: Iterable[Pixels]) -> Iterator[Floats]:
        return ordered_map(self._infer, batches, 2 * cores())


def describe(runtime: Runtime) -> str:
    return f"OpenVINO {openvino.__version__.partition('-')[0]} on {cpu_name()}"


def precisions(runtime: Runtime) -> list[Precision]:
    """A 16-bit type only where the processor computes in it."""
    native = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    in_order: list[Precision] = ["int8", "bf16", "fp16", "fp32"]
    return [precision for precision in in_order if precision.upper() in native]


def start(bundle: Bundle, runtime: Runtime, precision: Precision) -> Backend:
    """The heads take a thousandth of the time, and stay on ONNX Runtime, where export checked them."""
    graph = encoder_file("int8" if precision == "int8" else "fp32")
    encoder = OpenVinoEncoder(bundle.file(graph), precision) if bundle.manifest.recipe else None
    return Backend("openvino", cpu_name(), precision, encoder, OrtHeads(bundle.file(HEAD)))
