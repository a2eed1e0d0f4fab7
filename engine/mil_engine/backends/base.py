"""The interface that every runtime fits, on the CPU or on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from mil_engine.core.arrays import Floats, Ints, Pixels
from mil_engine.core.errors import UsageError
from mil_engine.core.machine import AskedDevice
from mil_engine.core.precision import Precision
from mil_engine.patching.patches import Patches
from mil_engine.patching.reader import read_batches
from mil_engine.patching.texture import Tally, tally_blocks

Progress = Callable[[int, int], None]
"""Called with (patches done, patches in all)."""

ENCODER_INPUT, ENCODER_OUTPUT = "patches", "features"
WIDEST_LESION_MM = 20  # more is taken for micrometres
HEAD_INPUT, HEAD_OUTPUTS = "features", ("bag_logits", "patch_scores", "attention")


def no_progress(done: int, total: int) -> None:
    """The `Progress` of callers who want none."""


class Features(Protocol):
    """float32 [N, D], on the host or on a GPU. `np.asarray` brings it to the host."""

    def __len__(self) -> int: ...

    def __array__(self) -> Floats: ...


@dataclass(frozen=True)
class HeadOutputs:
    bag_logits: Floats
    """[1, classes]"""
    patch_scores: Floats
    """[N, scored classes], from 0 to 1."""
    attention: Floats
    """[N], summing to 1."""
    feature_mean: Floats
    """[D]: taken where the features are, so that they need not leave a GPU."""


RunRows = Callable[[Ints], HeadOutputs]
"""Runs the heads on the bag that these rows of a table make. Rows may repeat."""


class Heads(Protocol):
    def run(self, features: Features) -> HeadOutputs: ...

    def holding(self, table: Floats) -> RunRows:
        """For many bags of one table's rows, which then reaches a GPU only once. Valid until the next call."""


class Encoder(ABC):
    @abstractmethod
    def encode(self, patches: Patches, progress: Progress = no_progress) -> Features:
        """A row of features for each patch. Those on a GPU are valid until the next call."""

    def close(self) -> None:  # noqa: B027
        """Give back memory that Python does not manage."""


class HostEncoder(Encoder):
    """An encoder fed from main memory."""

    batch_size: int

    @abstractmethod
    def run(self, batches: Iterable[Pixels]) -> Iterator[Floats]:
        """The features of each batch, in order."""

    def encode(self, patches: Patches, progress: Progress = no_progress) -> Floats:
        features = np.empty((0, 0), np.float32)
        done = 0
        with closing(read_batches(patches, self.batch_size)) as batches:
            for rows in self.run(batches):
                if not done:
                    features = np.empty((len(patches), rows.shape[1]), np.float32)
                features[done : done + len(rows)] = rows
                done += len(rows)
                progress(done, len(patches))
        return features


@dataclass(frozen=True)
class Runtime:
    """What the user asks of a backend."""

    backend: str = "auto"
    precision: Precision | None = None
    """None takes the fastest that the bundle holds and that passes the self-check."""
    device: AskedDevice = None
    decoder: Literal["auto", "cpu", "gpu", "both"] = "auto"
    """Who decodes JPEG tiles beside a GPU backend."""
    cuda_api: Literal["cuda-bindings", "pycuda"] = "cuda-bindings"
    exhaustive: bool = False
    """Encode every patch."""
    lesion_mm: float | None = None
    """No round lesion this wide may lie between the encoded patches. None takes what suits the model's task."""

    def __post_init__(self) -> None:
        if self.lesion_mm is not None and not 0 < self.lesion_mm <= WIDEST_LESION_MM:
            raise UsageError(
                f"--lesion-mm is a width in millimetres, above 0 and up to {WIDEST_LESION_MM}, not {self.lesion_mm}"
            )


@dataclass(frozen=True)
class Backend:
    """A loaded model. It has no encoder if the bundle has none."""

    name: str
    device: str
    precision: Precision
    encoder: Encoder | None
    heads: Heads
    close: Callable[[], None] = lambda: None
    tally: Tally = tally_blocks
    """Any thread may call it."""
