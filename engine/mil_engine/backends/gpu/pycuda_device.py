"""The device through pycuda. It has no CUDA graphs, and takes kernels from NVRTC so that it needs no nvcc."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycuda import driver

from mil_engine.backends.gpu.device import Device, Event, Kernel, KernelArgument, Stream, require_card, require_driver
from mil_engine.core.errors import BackendError, OutOfDeviceMemoryError, first_line

CUDA = 13  # of the NVRTC that its extra installs


@contextmanager
def _checked() -> Iterator[None]:
    """pycuda checks every code itself; this gives its errors our classes."""
    try:
        yield
    except driver.Error as error:
        kind = OutOfDeviceMemoryError if isinstance(error, driver.MemoryError) else BackendError
        raise kind(first_line(error)) from error


class PycudaDevice(Device):
    def __init__(self, index: int) -> None:
        with _checked():
            require_driver(driver.get_driver_version() // 1000, CUDA)
            driver.init()
            if index >= (count := driver.Device.count()):
                raise BackendError(f"there is no GPU {index}; this machine has {count}, numbered from 0")
            handle = driver.Device(index)
            self.index, self.name, self.capability = index, handle.name(), handle.compute_capability()
            require_card(self, CUDA)
            self._context = handle.retain_primary_context()
        self._allocations: dict[int, Any] = {}
        self._kept: list[Any] = []  # pycuda would destroy these on collection, from a thread without the context
        super().__init__()

    def _keep(self, handle: Any) -> Any:
        self._kept.append(handle)
        return handle

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with _checked():
            self._context.push()
            try:
                yield
            finally:
                driver.Context.pop()

    def free_memory(self) -> int:
        return int(driver.mem_get_info()[0])

    def allocate(self, size: int) -> int:
        with _checked():
            allocation = driver.mem_alloc(size)
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    def free(self, address: int) -> None:
        self._allocations.pop(address).free()

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        array: NDArray[np.uint8] = driver.pagelocked_empty(size, np.uint8)
        return array

    def free_pinned(self, array: NDArray[np.uint8]) -> None:
        owner: Any = array.base
        owner.free()

    def stream(self) -> Stream:
        native = self._keep(driver.Stream(1))  # CU_STREAM_NON_BLOCKING
        return Stream(native.handle, native)

    def event(self) -> Event:
        return self._keep(driver.Event(driver.event_flags.DISABLE_TIMING | driver.event_flags.BLOCKING_SYNC))

    def upload(self, address: int, array: NDArray[Any], stream: Stream) -> None:
        driver.memcpy_htod_async(address, array, stream.native)

    def download(self, array: NDArray[Any], address: int, stream: Stream) -> None:
        driver.memcpy_dtoh_async(array, address, stream.native)

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        driver.memcpy_dtod_async(target, source, size, stream.native)

    def record(self, event: Event, stream: Stream) -> None:
        event.record(stream.native)

    def wait(self, stream: Stream, event: Event) -> None:
        stream.native.wait_for_event(event)

    def await_event(self, event: Event) -> None:
        event.synchronize()

    def await_stream(self, stream: Stream) -> None:
        stream.native.synchronize()

    def kernel(self, cubin: bytes, name: str) -> Kernel:
        return self._keep(driver.module_from_buffer(cubin)).get_function(name)

    def launch(
        self, kernel: Kernel, blocks: tuple[int, int], threads: int, arguments: Sequence[KernelArgument], stream: Stream
    ) -> None:
        kernel(*arguments, grid=blocks, block=(threads, 1, 1), stream=stream.native)


device = cache(PycudaDevice)
