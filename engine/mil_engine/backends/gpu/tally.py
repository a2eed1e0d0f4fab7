"""The closer look at a slide's texture on the GPU, which gives the CPU's whole numbers exactly."""

import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mil_engine.backends.base import ENCODER_INPUT, ENCODER_OUTPUT
from mil_engine.backends.gpu.device import Device, kernel_arguments
from mil_engine.backends.gpu.encoder import GpuEncoder
from mil_engine.backends.gpu.network import MAX_BATCH, Arrays
from mil_engine.backends.gpu.nvrtc import load_kernel
from mil_engine.core.arrays import Floats
from mil_engine.core.errors import BackendError, OutOfDeviceMemoryError
from mil_engine.core.threads import MayStop, never_stop
from mil_engine.patching.patches import Patches, patches_of
from mil_engine.patching.texture import BLOCKS, BROAD_PX, FINE_PX, TALLIES, tally_blocks

WIDTH = BLOCKS**2 * TALLIES


class _Kernel:
    """In a network's place, so that the scheduler feeds it."""

    max_rows = MAX_BATCH

    def __init__(self, device: Device) -> None:
        self._device, self.stream, self._kernel = device, device.stream(), load_kernel(device, "tally_blocks")

    def bind(self, inputs: Arrays, outputs: Arrays, lane: int = 0, repeated: bool = False) -> Callable[[], None]:
        patches, out = inputs[ENCODER_INPUT], outputs[ENCODER_OUTPUT]
        sizes = patches.shape[1], BLOCKS, FINE_PX, BROAD_PX
        arguments = kernel_arguments((out.address, patches.address), sizes)
        return lambda: self._device.launch(self._kernel, (1, len(patches)), BLOCKS**2, arguments, self.stream)

    def release(self) -> None:
        """It has no working memory."""


class GpuTally:
    """A `Tally` for pictures of `px`. Its tiles are decoded on the CPU, since nvJPEG's pixels could move a patch."""

    def __init__(self, device: Device, px: int) -> None:
        self._px, self._lock = px, threading.Lock()
        self._encoder = GpuEncoder(device, _Kernel(device), px, WIDTH)

    def __call__(self, patches: Patches, may_stop: MayStop) -> Floats:
        try:
            with self._lock:
                rows = np.asarray(self._encoder.encode(patches, lambda *_: may_stop()))
        except OutOfDeviceMemoryError:
            return tally_blocks(patches, may_stop)
        return rows.reshape(len(rows), BLOCKS**2, TALLIES)

    def require_exact(self) -> None:
        noise = np.random.default_rng(0).integers(0, 256, (3, self._px + 8, self._px + 8, 3), np.uint8)
        patches = replace(patches_of(noise), size=self._px)
        if not np.array_equal(self(patches, never_stop), tally_blocks(patches, never_stop)):
            raise BackendError("its kernels give other pixels than the CPU")

    def close(self) -> None:
        self._encoder.close()
