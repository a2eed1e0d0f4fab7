"""A stand-in for a GPU in host memory. It runs the real kernel source, and is as unhelpful with timing as CUDA allows.

It proves the logic around a GPU, and nothing about one.
"""

import ctypes
import subprocess
import tempfile
from collections import deque
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from mil_engine.backends.gpu import backend, ort_cuda
from mil_engine.backends.gpu.device import Buffer, Device, Stream
from mil_engine.backends.gpu.nvrtc import SOURCE
from mil_engine.backends.gpu.ort_cuda import OrtNetwork
from mil_engine.backends.ort import cpu_session, session_options
from mil_engine.core.errors import BackendError, DamagedTileError, OutOfDeviceMemoryError
from mil_engine.inputs.slides.jpeg import decode_jpeg

NATIVE = Path(__file__).parent / "native"


@cache
def host_driver():
    """`native/driver.cpp`, built around kernels.cu, under the real driver's file name."""
    library = Path(tempfile.mkdtemp()) / "libcuda.so.1"
    command = ["g++", "-O2", "-shared", "-fPIC", f'-DKERNELS="{SOURCE}"', "-Wl,-soname,libcuda.so.1", "-o", library]
    subprocess.run([*command, NATIVE / "driver.cpp"], check=True)
    return library


@cache
def host_kernels():
    """kernels.cu, compiled for the host."""
    library = Path(tempfile.mkdtemp()) / "kernels.so"
    subprocess.run(
        ["g++", "-O2", "-shared", "-fPIC", f'-DKERNELS="{SOURCE}"', "-o", library, NATIVE / "kernels.cpp"], check=True
    )
    return ctypes.CDLL(library)


def view(array):
    memory = (ctypes.c_uint8 * array.nbytes).from_address(array.address)
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


class HostDevice(Device):
    """Queued work runs as late as it may. The streams numbered in `eager` run as early as they may instead."""

    index, name, capability = 0, "host", (9, 0)

    def __init__(self, memory=1 << 30, eager=()):
        self.memory, self.eager, self.depth = memory, eager, 0
        self.blocks, self.queues, self.uploaded = {}, [], 0

    @contextmanager
    def current(self):
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def free_memory(self):
        return self.memory - sum(map(len, self.blocks.values()))

    def allocate(self, size):
        assert self.depth, "no current context"
        if size > self.free_memory():
            raise OutOfDeviceMemoryError("full")
        block = np.full(size, 0xA5, np.uint8)
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address):
        assert not any(self.queues), "memory freed under queued work"
        del self.blocks[address]

    def allocate_pinned(self, size):
        return np.zeros(size, np.uint8)

    def free_pinned(self, array):
        assert not any(self.queues), "pinned memory freed under queued work"

    def inside(self, address, size):
        assert any(start <= address and address + size <= start + len(block) for start, block in self.blocks.items())
        return address

    def stream(self):
        self.queues.append(deque())
        return Stream(len(self.queues) - 1, self.queues[-1])

    def queue(self, stream, work):
        assert self.depth, "no current context"
        stream.native.append(work)
        if stream.handle in self.eager:
            self.await_stream(stream)

    def event(self):
        return {"mark": None}

    def record(self, event, stream):
        event["mark"] = mark = {"stream": stream, "reached": False}
        self.queue(stream, lambda: mark.update(reached=True))

    def _reach(self, mark):
        while mark and not mark["reached"]:
            mark["stream"].native.popleft()()

    def wait(self, stream, event):
        self.queue(stream, lambda mark=event["mark"]: self._reach(mark))

    def await_event(self, event):
        self._reach(event["mark"])

    def await_stream(self, stream):
        while stream.native:
            stream.native.popleft()()

    def upload(self, address, array, stream):
        assert array.flags.c_contiguous
        promised = array.tobytes()
        self.uploaded += array.nbytes

        def work():
            assert array.tobytes() == promised, "a buffer was reused before its event"
            ctypes.memmove(self.inside(address, array.nbytes), promised, array.nbytes)

        self.queue(stream, work)

    def download(self, array, address, stream):
        self.queue(stream, lambda: ctypes.memmove(array.ctypes.data, self.inside(address, array.nbytes), array.nbytes))

    def copy(self, target, source, size, stream):
        self.queue(stream, lambda: ctypes.memmove(self.inside(target, size), self.inside(source, size), size))

    def kernel(self, cubin, name):
        assert name.encode() in cubin
        return name.encode()

    def launch(self, kernel, blocks, threads, arguments, stream):
        values = [np.array(argument) for argument in arguments]

        def work():
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            host_kernels().run_kernel(kernel, *blocks, threads, pointers)

        self.queue(stream, work)


class Queued:
    """Makes a network that runs at once, such as ONNX Runtime's on the CPU, run in its stream's order."""

    def __init__(self, device, network):
        self.device, self.network, self.stream = device, network, network.stream

    def bind(self, inputs, outputs, lane=0, repeated=False):
        run = self.network.bind(inputs, outputs, lane, repeated)
        return lambda: self.device.queue(self.stream, run)

    def release(self):
        self.network.release()


class Pixelwise:
    """An encoder whose features are the patch's own bytes, and that needs `per_row` bytes of working memory."""

    def __init__(self, device, per_row=0):
        self.stream, self.scratch, self.per_row = device.stream(), Buffer(device), per_row

    def bind(self, inputs, outputs, lane=0, repeated=False):
        patches, features = inputs["patches"], outputs["features"]
        self.scratch.reserve(self.per_row * len(patches))
        return lambda: np.copyto(view(features), view(patches).reshape(features.shape))

    def release(self):
        self.scratch.release()


class HostDecoder:
    """In nvJPEG's place. `lenient` hides damage, and `swap` gives wrong colours."""

    def __init__(self, lenient=False, swap=False):
        self.lenient, self.swap, self.decoded = lenient, swap, 0

    def decode(self, streams, addresses, width, stream):
        for data, address in zip(streams, addresses, strict=True):
            try:
                pixels = decode_jpeg(data, width, width)
            except DamagedTileError as error:
                if not self.lenient:
                    raise BackendError("bad JPEG") from error
                pixels = np.full((width, width, 3), 128, np.uint8)
            ctypes.memmove(address, pixels[..., :: -1 if self.swap else 1].tobytes(), pixels.nbytes)
            self.decoded += 1

    def close(self):
        pass


def run_cuda_on_host(monkeypatch):
    """The `cuda` backend then runs on host memory, with ONNX Runtime's CPU provider."""

    def on_host(device, bundle, source):
        return Queued(device, OrtNetwork(cpu_session(bundle.file(source), session_options(1)), device.stream(), "cpu"))

    device = HostDevice(128 << 20)
    monkeypatch.setattr(backend, "open_device", lambda index, api: device)
    monkeypatch.setattr(ort_cuda, "require_provider", lambda: None)
    monkeypatch.setattr(ort_cuda, "load_network", on_host)
    return device
