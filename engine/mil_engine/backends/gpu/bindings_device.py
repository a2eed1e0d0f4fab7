"""The device through NVIDIA's cuda-bindings. Every driver call goes through `call`, which checks its code."""

import ctypes
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from mil_engine.backends.gpu.device import (
    Device,
    Event,
    Kernel,
    KernelArgument,
    Stream,
    lost,
    require_card,
    require_driver,
)
from mil_engine.core.errors import BackendError, OutOfDeviceMemoryError

log = logging.getLogger(__name__)

# After these, cuda.h says, the process must be started again.
FATAL = frozenset({226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """The call's first result after its status, if it has one."""
    status, *results = function(*arguments)
    if status in FATAL:
        raise lost(f"{function.__name__} gave {status.name}")
    if status != driver.CUresult.CUDA_SUCCESS:
        out_of_memory = status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (OutOfDeviceMemoryError if out_of_memory else BackendError)(f"{function.__name__} gave {status.name}")
    return results[0] if results else None


class BindingsDevice(Device):
    def __init__(self, index: int) -> None:
        cuda = driver.CUDA_VERSION // 1000
        try:
            driver_cuda = call(driver.cuDriverGetVersion) // 1000
        except RuntimeError as error:
            if "cuGetProcAddress" not in str(error):
                raise BackendError("no NVIDIA driver was found") from error
            driver_cuda = 11  # the bindings cannot even load it
        require_driver(driver_cuda, cuda)
        call(driver.cuInit, 0)
        if index >= (count := call(driver.cuDeviceGetCount)):
            raise BackendError(f"there is no GPU {index}; this machine has {count}, numbered from 0")
        handle, attribute = call(driver.cuDeviceGet, index), driver.CUdevice_attribute
        self.index = index
        self.name = call(driver.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode()
        self.capability = (
            call(driver.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle),
            call(driver.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle),
        )
        require_card(self, cuda)
        self._context = call(driver.cuDevicePrimaryCtxRetain, handle)
        super().__init__()

    @contextmanager
    def _entered(self) -> Iterator[None]:
        call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call(driver.cuCtxPopCurrent)

    def free_memory(self) -> int:
        return int(call(driver.cuMemGetInfo))

    def allocate(self, size: int) -> int:
        return int(call(driver.cuMemAlloc, size))

    def free(self, address: int) -> None:
        call(driver.cuMemFree, address)

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(call(driver.cuMemHostAlloc, size, 0)))

    def free_pinned(self, array: NDArray[np.uint8]) -> None:
        call(driver.cuMemFreeHost, array.ctypes.data)

    def stream(self) -> Stream:
        native = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return Stream(int(native), native)

    def event(self) -> Event:
        flags = driver.CUevent_flags  # blocking, since a spinning wait would take a core from the decoders
        return call(driver.cuEventCreate, flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC)

    def upload(self, address: int, array: NDArray[Any], stream: Stream) -> None:
        call(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, stream.native)

    def download(self, array: NDArray[Any], address: int, stream: Stream) -> None:
        call(driver.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, stream.native)

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        call(driver.cuMemcpyDtoDAsync, target, source, size, stream.native)

    def record(self, event: Event, stream: Stream) -> None:
        call(driver.cuEventRecord, event, stream.native)

    def wait(self, stream: Stream, event: Event) -> None:
        call(driver.cuStreamWaitEvent, stream.native, event, 0)

    def await_event(self, event: Event) -> None:
        call(driver.cuEventSynchronize, event)

    def await_stream(self, stream: Stream) -> None:
        call(driver.cuStreamSynchronize, stream.native)

    def kernel(self, cubin: bytes, name: str) -> Kernel:
        return call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, cubin), name.encode())

    def launch(
        self, kernel: Kernel, blocks: tuple[int, int], threads: int, arguments: Sequence[KernelArgument], stream: Stream
    ) -> None:
        values = [np.array(argument) for argument in arguments]
        pointers = np.array([value.ctypes.data for value in values], np.uint64)
        call(driver.cuLaunchKernel, kernel, *blocks, 1, threads, 1, 1, 0, stream.native, pointers.ctypes.data, 0)

    def capture(self, stream: Stream, work: Callable[[], None]) -> Callable[[], None]:
        call(driver.cuStreamBeginCapture, stream.native, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            try:
                work()
            finally:
                graph = call(driver.cuStreamEndCapture, stream.native)
            executable = call(driver.cuGraphInstantiate, graph, 0)
            call(driver.cuGraphDestroy, graph)
        except BackendError as error:
            log.info("Running without a CUDA graph: %s", error)
            return work
        return lambda: call(driver.cuGraphLaunch, executable, stream.native)


device = cache(BindingsDevice)
