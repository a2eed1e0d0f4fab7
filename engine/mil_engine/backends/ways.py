"""Taking the first runtime and precision that starts and proves right, for scoring and for extraction alike."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from mil_engine.backends.base import Encoder
from mil_engine.core.arrays import Floats, Pixels
from mil_engine.core.errors import BackendError
from mil_engine.core.precision import Precision
from mil_engine.model.parity import feature_error
from mil_engine.patching.patches import patches_of

log = logging.getLogger(__name__)


class Closable(Protocol):
    @property
    def close(self) -> Callable[[], None]: ...


Started = TypeVar("Started", bound=Closable)


@dataclass(frozen=True)
class Way(Generic[Started]):
    """One runtime. Each function raises `BackendError` to rule it out."""

    name: str
    precisions: Callable[[], list[Precision]]
    """Fastest first."""
    start: Callable[[Precision], Started]
    prove: Callable[[Started, Precision], None]


@dataclass(frozen=True)
class Choice(Generic[Started]):
    started: Started
    name: str
    precision: Precision
    passed_over: str
    """Why the faster ways were not taken."""


def require_parity(encoder: Encoder, probes: Pixels, reference: Floats, limit: float) -> None:
    error = feature_error(np.asarray(encoder.encode(patches_of(probes))), reference)
    if error > limit:
        raise BackendError(f"its features stray from fp32's by {error:.3g}, over {limit:.3g}")


def _proved(way: Way[Started], precision: Precision) -> tuple[Started, Precision]:
    started = way.start(precision)
    try:
        way.prove(started, precision)
    except BaseException:
        started.close()
        raise
    return started, precision


def _fastest(way: Way[Started]) -> tuple[Started, Precision]:
    *faster, safest = way.precisions()
    for precision in faster:
        try:
            return _proved(way, precision)
        except BackendError as error:
            log.warning("Stepping down from %s in %s: %s", way.name, precision, error)
    return _proved(way, safest)


def first_sound(ways: Iterable[Way[Started]], remedy: str) -> Choice[Started]:
    causes: dict[str, list[str]] = {}

    def passed_over() -> str:
        return ". ".join(f"Not {' or '.join(names)}: {cause}" for cause, names in causes.items())

    for way in ways:
        try:
            started, precision = _fastest(way)
        except BackendError as error:
            causes.setdefault(str(error), []).append(way.name)
        else:
            return Choice(started, way.name, precision, passed_over())
    raise BackendError(f"no backend can run. {passed_over()}. {remedy}")


def narrowed(runnable: list[Precision], asked: Precision | None, with_int8: bool = False) -> list[Precision]:
    """Only the precision that was asked for, or else all of them. That takes in int8 only `with_int8`."""
    if asked and asked not in runnable:
        raise BackendError(f"it runs {', '.join(runnable)} here, not {asked}")
    return [asked] if asked else [precision for precision in runnable if with_int8 or precision != "int8"]
