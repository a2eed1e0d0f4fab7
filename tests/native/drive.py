"""Run with the host driver on the library path: a slide through the scheduler, on the real bindings named in argv."""

import ctypes
import sys

import numpy as np
import pytest

from helpers import pixels_of, section_of
from host_gpu import Pixelwise
from mil_engine.backends.gpu.device import Buffer, open_device
from mil_engine.backends.gpu.encoder import GpuEncoder
from mil_engine.core.errors import BackendError, DeviceLostError, OutOfDeviceMemoryError

api, slide = sys.argv[1:]
device = open_device(None, api)
assert (device.name, device.capability) == ("Host memory", (8, 6))
with pytest.raises(BackendError, match="no GPU 1"):
    open_device(1, api)

patches = section_of(slide, 80, 70).patches
with device.current():
    encoder = GpuEncoder(device, Pixelwise(device), 70, 70 * 70 * 3)
assert np.array_equal(np.asarray(encoder.encode(patches)), pixels_of(patches).reshape(len(patches), -1))
encoder.close()

with device.current():
    with pytest.raises(OutOfDeviceMemoryError):
        device.allocate(1 << 40)
    stream, buffer = device.stream(), Buffer(device)
    source, target = (
        Buffer(device).fill(np.arange(4, dtype=np.float32), stream),
        buffer.fill(np.zeros(4, np.float32), stream),
    )
    replay = device.capture(stream, lambda: device.copy(target.address, source.address, 16, stream))
    assert not np.asarray(target).any()
    replay()
    assert np.asarray(target).tolist() == [0, 1, 2, 3]

ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "sticky_error").value = 700
with pytest.raises(DeviceLostError, match="ILLEGAL_ADDRESS"):
    encoder.encode(patches)
with pytest.raises(DeviceLostError), device.current():
    raise BackendError("TensorRT failed to run")
encoder.close()
print("agrees")
