"""Choosing a backend and precision, and proving the choice on the bundle's probe patches."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Protocol, cast

import numpy as np

from mil_engine.backends.base import Backend, Runtime
from mil_engine.core.errors import BackendError, UsageError
from mil_engine.core.precision import Precision
from mil_engine.core.storage import cache_dir, digest, write_text
from mil_engine.model.bundle import Bundle, encoder_file
from mil_engine.model.parity import FEATURE_LIMITS, feature_error
from mil_engine.patching.patches import patches_of

log = logging.getLogger(__name__)

HEAD_LIMIT = 0.01  # in logits
INT8_SLACK = 2

# Fastest first. A module is imported only when tried, and raises `BackendError` if its runtime is missing.
BACKENDS = {
    "tensorrt": "mil_engine.backends.gpu.tensorrt_gpu",
    "cuda": "mil_engine.backends.gpu.ort_cuda",
    "openvino": "mil_engine.backends.openvino_cpu",
    "onnxruntime": "mil_engine.backends.ort",
}
GPU_BACKENDS = ("tensorrt", "cuda")


class BackendModule(Protocol):
    describe: Callable[[Runtime], str]
    """The runtime's version and its device. Raises `BackendError` if it cannot run here."""
    precisions: Callable[[Runtime], list[Precision]]
    """What it runs here, in `auto`'s order on a CPU."""
    start: Callable[[Bundle, Runtime, Precision], Backend]


def backend_module(name: str) -> BackendModule:
    if name not in BACKENDS:
        raise UsageError(f"no backend {name}; choose from {', '.join(BACKENDS)}")
    return cast(BackendModule, import_module(BACKENDS[name]))


@dataclass(frozen=True)
class Availability:
    backend: str
    usable: bool
    detail: str
    """The runtime and device or, if unusable, the cause and the remedy."""
    precisions: list[Precision]


def survey(runtime: Runtime) -> list[Availability]:
    found = []
    for name in BACKENDS:
        try:
            module = backend_module(name)
            found.append(Availability(name, True, module.describe(runtime), module.precisions(runtime)))
        except BackendError as error:
            found.append(Availability(name, False, str(error), []))
    return found


def _feature_limit(bundle: Bundle, precision: Precision) -> float:
    """int8's error differs tenfold between encoders, so a runtime is held to the error that export found."""
    if precision == "int8":
        for check in bundle.manifest.parity:
            if check.what.startswith(encoder_file(precision)):
                return min(FEATURE_LIMITS[precision], INT8_SLACK * check.error)
    return FEATURE_LIMITS[precision]


def self_check(backend: Backend, bundle: Bundle, machine: str) -> None:
    """Compare the probes' features and logits with those stored at export, once per model and machine.

    On a GPU it runs every time: it takes milliseconds, warms the model up, and sees a rebuilt engine.
    """
    passed = cache_dir() / "checks" / digest(bundle.hash, machine, backend.precision)
    if backend.name not in GPU_BACKENDS and passed.exists():
        return
    patches, features, logits = bundle.probes()
    if backend.encoder:
        error = feature_error(np.asarray(backend.encoder.encode(patches_of(patches))), features)
        if error > (limit := _feature_limit(bundle, backend.precision)):
            raise BackendError(f"its features stray from fp32's by {error:.3g}, over {limit:.3g}")
    if not np.allclose(backend.heads.run(features).bag_logits, logits, rtol=1e-3, atol=HEAD_LIMIT):
        raise BackendError("its heads give other logits than at export")
    try:
        write_text(passed, machine)
    except OSError as error:
        log.debug("The self-check will run again next time: %s", error)


def _candidates(name: str, bundle: Bundle, runtime: Runtime) -> list[Precision]:
    held, runnable = bundle.manifest.precisions, backend_module(name).precisions(runtime)
    if runtime.precision:
        if runtime.precision not in runnable:
            raise BackendError(f"it runs {', '.join(runnable)} here, not {runtime.precision}")
        return [runtime.precision]
    order = held if name in GPU_BACKENDS else runnable
    return [precision for precision in order if precision in held and precision in runnable and precision != "int8"]


def _start_checked(name: str, bundle: Bundle, runtime: Runtime) -> Backend:
    """The backend in the first precision that passes the self-check."""
    module = backend_module(name)
    machine = module.describe(runtime)
    *faster, safest = _candidates(name, bundle, runtime)

    def attempt(precision: Precision) -> Backend:
        backend = module.start(bundle, runtime, precision)
        try:
            self_check(backend, bundle, machine)
        except BaseException:
            backend.close()
            raise
        return backend

    for precision in faster:
        try:
            return attempt(precision)
        except BackendError as error:
            log.warning("Stepping down from %s in %s: %s", name, precision, error)
    return attempt(safest)


def start_backend(bundle: Bundle, runtime: Runtime) -> Backend:
    """The backend that `runtime` names or, for `auto`, the fastest that works. Says which, and why."""
    if runtime.precision and runtime.precision not in bundle.manifest.precisions:
        raise UsageError(
            f"{bundle.folder} holds no {runtime.precision}; add it with `mil-export --precision {runtime.precision}`"
        )
    if runtime.backend == "auto":
        names = list(BACKENDS if runtime.device is None else GPU_BACKENDS)
    else:
        names = [runtime.backend]
    passed_over: dict[str, list[str]] = {}
    backend = None
    for name in names:
        try:
            backend = _start_checked(name, bundle, runtime)
            break
        except BackendError as error:
            passed_over.setdefault(str(error), []).append(name)
    reasons = ". ".join(f"Not {' or '.join(those)}: {reason}" for reason, those in passed_over.items())
    if backend is None:
        raise BackendError(f"no backend can run. {reasons}. See `mil-infer --devices`")
    log.info("Using %s on %s in %s. %s", backend.name, backend.device, backend.precision, reasons)
    return backend
