"""What SlideMIL raises on purpose. Each message is one line that names the cause and the remedy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

OUT_OF_MEMORY = "memory ran out; close other programs, and try again"
NO_MEMORY = re.compile(r"bad.alloc|(failed to|can'?(no)?t) allocate|can't start new thread", re.IGNORECASE)


class Fault(StrEnum):
    """Why a slide was not scored, as `result.json` gives it to programs."""

    NO_SCALE = "no_scale"
    DOUBTFUL_SCALE = "doubtful_scale"
    NO_TISSUE = "no_tissue"
    TOO_COARSE = "too_coarse"
    DAMAGED = "damaged"
    MISSING = "missing"
    NOT_BRIGHTFIELD = "not_brightfield"
    UNSUPPORTED = "unsupported"
    PASSED_OVER = "passed_over"
    OUT_OF_MEMORY = "out_of_memory"
    NOT_SAVED = "not_saved"
    RECORD_DAMAGED = "record_damaged"
    OTHER = "other"


class MilError(Exception):
    """Base of every error that a user can mend."""

    exit_status = 1

    def __init__(self, message: str = "", fault: Fault = Fault.OTHER) -> None:
        super().__init__(message)
        self.fault = fault


class UsageError(MilError):
    """The options or arguments cannot work as given."""

    exit_status = 2


class ModelError(MilError):
    """A checkpoint or bundle is damaged, too new, or does not fit the input."""


class BackendError(MilError):
    """A runtime or device cannot run the model, or runs it wrongly."""


class OutOfDeviceMemoryError(BackendError):
    """The GPU has too little free memory for this allocation."""


class DeviceLostError(MilError):
    """The GPU's context is dead. No later slide can be scored, so the process must end and be started again.

    It is no `BackendError`, since whoever catches that goes on in another way.
    """


class CohortError(MilError):
    """Labels, splits or annotations are inconsistent."""


class InputError(MilError):
    """One slide or feature file cannot be used; others in the batch still can."""


class NoTissueError(InputError):
    """The slide is readable and holds nothing to judge."""


class DamagedTileError(InputError):
    """A decoder reported damage in one tile."""


@contextmanager
def within_memory() -> Iterator[None]:
    """A slide that takes too much fails alone. The runtimes say so only in words, each with an error of its own."""
    try:
        yield
    except MilError:
        raise
    except Exception as error:
        if not (isinstance(error, MemoryError) or NO_MEMORY.search(str(error))):
            raise
        raise InputError(OUT_OF_MEMORY, Fault.OUT_OF_MEMORY) from error


def install_hint(extra: str) -> str:
    return f"run `pip install '.[{extra}]'` in the SlideMIL checkout"


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit inside one of our messages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
