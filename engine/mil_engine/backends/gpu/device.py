"""The little of CUDA that the engine uses, as one interface over cuda-bindings and pycuda."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mil_engine.core.arrays import Floats
from mil_engine.core.errors import BackendError, DeviceLostError, install_hint
from mil_engine.core.machine import AskedDevice

Event = Any
Kernel = Any
KernelArgument = np.uint64 | np.int32

OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
OLDEST_CARD = {12: ("Maxwell", (5, 0)), 13: ("Turing", (7, 5))}


def lost(cause: str) -> DeviceLostError:
    return DeviceLostError(
        f"the GPU failed ({cause}); start again and, if it recurs, try another --backend or --device"
    )


@dataclass(frozen=True)
class Stream:
    handle: int
    """The `CUstream`, for other libraries."""
    native: Any


class Device(ABC):
    """One GPU's primary context. Call everything inside `current()`. Failures raise `BackendError`,
    or `DeviceLostError` once the context is dead.

    Whatever takes a stream only queues work: host arrays must stay unchanged until an event says it is done.
    """

    index: int
    name: str
    capability: tuple[int, int]

    def __init__(self) -> None:
        """Call it last, once the context exists."""
        with self._entered():
            self._idle_stream = self.stream()

    @abstractmethod
    def _entered(self) -> AbstractContextManager[None]: ...

    @contextmanager
    def current(self) -> Iterator[None]:
        """Each library words a dead context in its own way, so after any failure the driver is asked."""
        try:
            with self._entered():
                yield
        except DeviceLostError:
            raise
        except Exception:
            try:
                with self._entered():
                    self.await_stream(self._idle_stream)
            except BackendError as error:
                raise lost(str(error)) from error
            raise

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int) -> int:
        """An address. Raises `OutOfDeviceMemoryError`."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def allocate_pinned(self, size: int) -> NDArray[np.uint8]: ...

    @abstractmethod
    def free_pinned(self, array: NDArray[np.uint8]) -> None: ...

    @abstractmethod
    def stream(self) -> Stream: ...

    @abstractmethod
    def event(self) -> Event:
        """Counts as done until it is first recorded."""

    @abstractmethod
    def upload(self, address: int, array: NDArray[Any], stream: Stream) -> None: ...

    @abstractmethod
    def download(self, array: NDArray[Any], address: int, stream: Stream) -> None: ...

    @abstractmethod
    def copy(self, target: int, source: int, size: int, stream: Stream) -> None: ...

    @abstractmethod
    def record(self, event: Event, stream: Stream) -> None: ...

    @abstractmethod
    def wait(self, stream: Stream, event: Event) -> None:
        """Hold back the stream's later work until the event is done."""

    @abstractmethod
    def await_event(self, event: Event) -> None: ...

    @abstractmethod
    def await_stream(self, stream: Stream) -> None: ...

    @abstractmethod
    def kernel(self, cubin: bytes, name: str) -> Kernel: ...

    @abstractmethod
    def launch(
        self, kernel: Kernel, blocks: tuple[int, int], threads: int, arguments: Sequence[KernelArgument], stream: Stream
    ) -> None: ...

    def capture(self, stream: Stream, work: Callable[[], None]) -> Callable[[], None]:
        """A function that queues what `work` queues: as a CUDA graph where that is possible."""
        return work


def kernel_arguments(addresses: Iterable[int], numbers: Iterable[int]) -> list[KernelArgument]:
    """Each of our kernels takes pointers, and then ints."""
    return [*map(np.uint64, addresses), *map(np.int32, numbers)]


def require_driver(driver_cuda: int, cuda: int) -> None:
    """Each is a major version: the newest CUDA that the driver runs, and the one that our libraries are built for."""
    if driver_cuda < cuda:
        raise BackendError(f"the NVIDIA driver is too old for CUDA {cuda}; install {OLDEST_DRIVER[cuda]} or later")


def require_card(device: Device, cuda: int) -> None:
    generation, capability = OLDEST_CARD[cuda]
    if device.capability < capability:
        raise BackendError(f"{device.name} is too old for CUDA {cuda}, which needs a {generation} card or later")


def open_device(index: AskedDevice, api: str) -> Device:
    """GPU number `index`, shared by all who ask for it."""
    if index == "cpu":
        raise BackendError("--device cpu rules out the GPU")
    module, extra = ("pycuda_device", "pycuda") if api == "pycuda" else ("bindings_device", "gpu")
    try:
        device: Device = import_module(f"mil_engine.backends.gpu.{module}").device(index or 0)
    except ImportError as error:
        if "libcuda" in str(error):
            raise BackendError("no NVIDIA driver was found") from error
        raise BackendError(f"{api} is not installed; for a GPU, {install_hint(extra)}") from error
    return device


@dataclass(frozen=True)
class DeviceArray:
    """A C-ordered array in a `Buffer`."""

    device: Device
    stream: Stream
    """The stream that fills it."""
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Floats:
        host = np.empty(self.shape, self.dtype)
        with self.device.current():
            self.device.download(host, self.address, self.stream)
            self.device.await_stream(self.stream)
        return host

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {"version": 2, "shape": self.shape, "typestr": self.dtype.str, "data": (self.address, False)}


class Buffer:
    """Device memory that is allocated once, and again only to grow. Growing loses its content."""

    def __init__(self, device: Device) -> None:
        self.device, self.address, self.size = device, 0, 0

    def reserve(self, size: int) -> int:
        """No queued work may still use the buffer."""
        if size > self.size:
            self.release()
            self.address, self.size = self.device.allocate(size), size
        return self.address

    def array(self, stream: Stream, shape: tuple[int, ...], dtype: type[np.generic] = np.float32) -> DeviceArray:
        address = self.reserve(math.prod(shape) * np.dtype(dtype).itemsize)
        return DeviceArray(self.device, stream, address, shape, np.dtype(dtype))

    def fill(self, host: NDArray[Any], stream: Stream) -> DeviceArray:
        """Copy a host array in, and wait for that."""
        host = np.ascontiguousarray(host)
        array = self.array(stream, host.shape, host.dtype.type)
        self.device.upload(array.address, host, stream)
        self.device.await_stream(stream)
        return array

    def release(self) -> None:
        if self.size:
            self.device.free(self.address)
            self.address = self.size = 0
