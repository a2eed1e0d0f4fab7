"""A stand-in for a GPU in host memory. It runs the real kernel source, and is as unhelpful with timing as CUDA allows.

It proves the logic around a GPU, and nothing about one.
"""

import ctypes
import re
import subprocess
import tempfile
import threading
from collections import Counter, deque
from contextlib import contextmanager
from functools import cache, lru_cache, partial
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
def compiled(source, name):
    """A file of `native/` as a shared library, with kernels.cu built for the host."""
    library = Path(tempfile.mkdtemp()) / name
    each = " ".join(f"RUN({kernel})" for kernel in re.findall(r"__global__ void (\w+)", SOURCE.read_text()))
    options = "-O2", "-shared", "-fPIC", f'-DKERNELS="{SOURCE}"', f"-DRUN_EACH={each}", f"-Wl,-soname,{name}"
    subprocess.run(["g++", *options, "-o", library, NATIVE / source], check=True)
    return library


def host_driver():
    """Under the real driver's file name."""
    return compiled("driver.cpp", "libcuda.so.1")


@cache
def host_kernels():
    return ctypes.CDLL(compiled("kernels.cpp", "kernels.so"))


def view(array):
    memory = (ctypes.c_uint8 * array.nbytes).from_address(array.address)
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


class HostDevice(Device):
    """Queued work runs as late as it may. The streams numbered in `eager` run as early as they may instead."""

    index, name, capability = 0, "host", (9, 0)

    def __init__(self, memory=1 << 30, eager=()):
        self.memory, self.eager, self.depths, self.is_dead = memory, eager, Counter(), False
        self.blocks, self.queues, self.users, self.uploaded = {}, [], {}, 0
        super().__init__()

    @property
    def depth(self):
        return self.depths[threading.get_ident()]

    @contextmanager
    def _entered(self):
        self.depths[threading.get_ident()] += 1
        try:
            yield
        finally:
            self.depths[threading.get_ident()] -= 1

    def has_work(self):
        """Of this thread's."""
        return any(self.queues[handle] for handle, user in list(self.users.items()) if user == threading.get_ident())

    def free_memory(self):
        return self.memory - sum(map(len, list(self.blocks.values())))

    def allocate(self, size):
        assert self.depth, "no current context"
        if size > self.free_memory():
            raise OutOfDeviceMemoryError("full")
        block = np.full(size, 0xA5, np.uint8)
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address):
        assert not self.has_work(), "memory freed under queued work"
        del self.blocks[address]

    def allocate_pinned(self, size):
        return np.zeros(size, np.uint8)

    def free_pinned(self, array):
        assert not self.has_work(), "pinned memory freed under queued work"

    def inside(self, address, size):
        assert any(
            start <= address and address + size <= start + len(block) for start, block in list(self.blocks.items())
        )
        return address

    def stream(self):
        self.queues.append(deque())
        return Stream(len(self.queues) - 1, self.queues[-1])

    def queue(self, stream, work):
        assert self.depth, "no current context"
        self.users[stream.handle] = threading.get_ident()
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
        if self.is_dead:
            raise BackendError("an illegal memory access was encountered")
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
            host_kernels().run_kernel(kernel, *blocks, threads, pointers, None)

        self.queue(stream, work)


class Queued:
    """Makes a network that runs at once, such as ONNX Runtime's on the CPU, run in its stream's order."""

    def __init__(self, device, network):
        self.device, self.network, self.stream, self.max_rows = device, network, network.stream, network.max_rows

    def bind(self, inputs, outputs, lane=0, repeated=False):
        run = self.network.bind(inputs, outputs, lane, repeated)
        return lambda: self.device.queue(self.stream, run)

    def release(self):
        self.network.release()


class Pixelwise:
    """An encoder whose features are the patch's own bytes, and that needs `per_row` bytes of working memory."""

    max_rows = 256

    def __init__(self, device, per_row=0):
        self.stream, self.scratch, self.per_row = device.stream(), Buffer(device), per_row

    def bind(self, inputs, outputs, lane=0, repeated=False):
        patches, features = inputs["patches"], outputs["features"]
        self.scratch.reserve(self.per_row * len(patches))
        return lambda: np.copyto(view(features), view(patches).reshape(features.shape))

    def release(self):
        self.scratch.release()


decoded_once = lru_cache(64)(decode_jpeg)


class HostDecoder:
    """In nvJPEG's place. It hides damage in a batch above `lenient_above`, and `swap` gives wrong colours."""

    def __init__(self, lenient_above=np.inf, swap=False, broken=False):
        self.lenient_above, self.swap, self.broken, self.decoded, self.calls = lenient_above, swap, broken, 0, []

    def decode(self, streams, addresses, width, stream):
        self.calls.append((len(streams), threading.get_ident()))
        if self.broken:
            raise BackendError("not supported")
        for data, address in zip(streams, addresses, strict=True):
            try:
                pixels = decoded_once(data, width, width)
            except DamagedTileError as error:
                if len(streams) <= self.lenient_above:
                    raise BackendError("bad JPEG") from error
                pixels = np.full((width, width, 3), 128, np.uint8)
            ctypes.memmove(address, (pixels[..., ::-1] if self.swap else pixels).tobytes(), pixels.nbytes)
            self.decoded += 1

    def close(self):
        pass


def run_cuda_on_host(monkeypatch):
    """The `cuda` backend then runs on host memory, with ONNX Runtime's CPU provider."""

    def on_host(device, bundle, source):
        session = partial(cpu_session, bundle.file(source), session_options(1))
        return Queued(device, OrtNetwork(session, device.stream(), "cpu"))

    device = HostDevice(256 << 20)
    monkeypatch.setattr(backend, "open_device", lambda index, api: device)
    monkeypatch.setattr(ort_cuda, "require_provider", lambda: None)
    monkeypatch.setattr(ort_cuda, "load_network", on_host)
    return device
