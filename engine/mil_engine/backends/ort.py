"""ONNX Runtime on the CPU, and the one place that imports it."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from mil_engine.backends.base import (
    ENCODER_INPUT,
    HEAD_INPUT,
    HEAD_OUTPUTS,
    Backend,
    Features,
    HeadOutputs,
    HostEncoder,
    RunRows,
    Runtime,
)
from mil_engine.core.arrays import Floats, Pixels
from mil_engine.core.errors import BackendError, first_line, install_hint
from mil_engine.core.machine import cores, cpu_name
from mil_engine.core.precision import Precision
from mil_engine.core.threads import ordered_map
from mil_engine.model.bundle import HEAD, Bundle, encoder_file

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the library loads
try:
    import onnxruntime as onnxruntime
except ImportError as error:
    raise BackendError(f"ONNX Runtime is not installed; {install_hint('cpu')}, or the same with [gpu]") from error
onnxruntime.disable_telemetry_events()


def session_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the reader needs those cycles
    return options


def cpu_session(model: Path, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its error classes share no base
        raise BackendError(f"ONNX Runtime cannot load {model}: {first_line(error)}") from error


class OrtEncoder(HostEncoder):
    """One single-threaded call per core, which beats one call on all cores."""

    def __init__(self, model: Path, batch_size: int = 2) -> None:
        self.batch_size = batch_size
        options = session_options(1)
        # Its integer kernels fit few layers of a symmetric graph, and mixing them with the rest is slower than none.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._session = cpu_session(model, options)

    def run(self, batches: Iterable[Pixels]) -> Iterator[Floats]:
        return ordered_map(lambda batch: self._session.run(None, {ENCODER_INPUT: batch})[0], batches, cores())


class OrtHeads:
    def __init__(self, model: Path) -> None:
        options = session_options(cores())
        options.enable_cpu_mem_arena = False  # or the largest slide's memory would be held for good
        options.enable_mem_pattern = False
        self._session = cpu_session(model, options)

    def run(self, features: Features) -> HeadOutputs:
        rows = np.asarray(features)
        logits, scores, attention = self._session.run(HEAD_OUTPUTS, {HEAD_INPUT: rows})
        return HeadOutputs(logits, scores, attention, rows.mean(axis=0))

    def holding(self, table: Floats) -> RunRows:
        return lambda rows: self.run(table[rows])


def describe(runtime: Runtime) -> str:
    return f"ONNX Runtime {onnxruntime.__version__} on {cpu_name()}"


def precisions(runtime: Runtime) -> list[Precision]:
    return ["fp32", "int8"]


def start(bundle: Bundle, runtime: Runtime, precision: Precision) -> Backend:
    encoder = OrtEncoder(bundle.file(encoder_file(precision))) if bundle.manifest.recipe else None
    return Backend("onnxruntime", cpu_name(), precision, encoder, OrtHeads(bundle.file(HEAD)))
