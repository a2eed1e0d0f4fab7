"""Choosing a backend and precision, and proving the choice on the bundle's probe patches."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Protocol, cast

import numpy as np

from mil_engine.backends.base import Backend, Runtime
from mil_engine.backends.ways import Way, first_sound, narrowed, require_parity
from mil_engine.core.errors import BackendError, UsageError
from mil_engine.core.precision import Precision
from mil_engine.core.storage import cache_dir, digest, write_text
from mil_engine.model.bundle import Bundle
from mil_engine.model.parity import FEATURE_LIMITS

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
INT8_BACKEND = "openvino"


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
    found = bundle.manifest.int8_error if precision == "int8" else None
    return min(FEATURE_LIMITS[precision], INT8_SLACK * found) if found else FEATURE_LIMITS[precision]


def self_check(backend: Backend, bundle: Bundle, machine: str) -> None:
    """Compare the probes' features and logits with those stored at export, once per model and machine.

    On a GPU it runs every time: it takes milliseconds, warms the model up, and sees a rebuilt engine.
    """
    passed = cache_dir() / "checks" / digest(bundle.hash, machine, backend.precision)
    if backend.name not in GPU_BACKENDS and passed.exists():
        return
    patches, features, logits = bundle.probes()
    if backend.encoder:
        require_parity(backend.encoder, patches, features, _feature_limit(bundle, backend.precision))
    if not np.allclose(backend.heads.run(features).bag_logits, logits, rtol=1e-3, atol=HEAD_LIMIT):
        raise BackendError("its heads give other logits than at export")
    try:
        write_text(passed, machine)
    except OSError as error:
        log.debug("The self-check will run again next time: %s", error)


def _way(name: str, bundle: Bundle, runtime: Runtime, with_int8: bool) -> Way[Backend]:
    def precisions() -> list[Precision]:
        backend_module(name).describe(runtime)
        held = bundle.manifest.precisions
        runnable = narrowed(backend_module(name).precisions(runtime), runtime.precision, with_int8)
        return [each for each in (held if name in GPU_BACKENDS else runnable) if each in held and each in runnable]

    return Way(
        name,
        precisions,
        lambda precision: backend_module(name).start(bundle, runtime, precision),
        lambda backend, _: self_check(backend, bundle, backend_module(name).describe(runtime)),
    )


def _allowed(runtime: Runtime) -> list[str]:
    names = list(BACKENDS) if runtime.backend == "auto" else [runtime.backend]
    if runtime.device is not None:
        names = [name for name in names if (name in GPU_BACKENDS) == (runtime.device != "cpu")]
    if not names:
        raise UsageError(f"--backend {runtime.backend} does not run on --device {runtime.device}; leave one out")
    return names


def start_backend(bundle: Bundle, runtime: Runtime, for_training: bool = False) -> Backend:
    """The backend that `runtime` names or, for `auto`, the fastest that works. Says which, and why.

    int8 was checked for this bundle's answers, which says nothing of features `for_training` another model.
    """
    if runtime.precision and runtime.precision not in bundle.manifest.precisions:
        raise UsageError(
            f"{bundle.folder} holds no {runtime.precision}; add it with `mil-export --precision {runtime.precision}`"
        )
    with_int8 = bundle.manifest.int8_on_cpu and not for_training
    ways = (_way(name, bundle, runtime, with_int8 and name == INT8_BACKEND) for name in _allowed(runtime))
    choice = first_sound(ways, "See `mil-infer --devices`")
    log.info("Using %s on %s in %s. %s", choice.name, choice.started.device, choice.precision, choice.passed_over)
    return choice.started
