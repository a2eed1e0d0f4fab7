"""The host's side of the `gather_patches` kernel: its tables, and its launch."""

import math

import numpy as np
from numpy.typing import NDArray

from mil_engine.backends.gpu.device import Buffer, Device, kernel_arguments
from mil_engine.backends.gpu.nvrtc import load_kernel
from mil_engine.patching.patches import Patches

FRACTION_BITS = 22
THREADS = 256
UNCHANGED = np.tile(np.arange(256, dtype=np.uint8), (3, 1))


def _triangle(x: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.maximum(1 - x, 0)


def _cubic(x: NDArray[np.float64]) -> NDArray[np.float64]:
    """Keys' kernel with a = -1/2."""
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0))


def filter_table(side: int, size: int, resample: str) -> NDArray[np.int32]:
    """For each output pixel: its first source pixel, their number, and their weights, antialiased as Pillow does."""
    shape, reach = {"bilinear": (_triangle, 1), "bicubic": (_cubic, 2)}[resample]
    scale = side / size
    stretch = max(scale, 1)
    centres = (np.arange(size) + 0.5) * scale
    first = np.maximum((centres - reach * stretch + 0.5).astype(int), 0)
    count = np.minimum((centres + reach * stretch + 0.5).astype(int), side) - first
    taps = np.arange(count.max())
    weights = shape(np.abs((first[:, None] + taps - centres[:, None] + 0.5) * (1 / stretch))) * (taps < count[:, None])
    weights = weights / weights.sum(axis=1, keepdims=True) * 2**FRACTION_BITS
    return np.asarray(np.c_[first, count, np.trunc(weights + np.copysign(0.5, weights))], np.int32)


class Gather:
    def __init__(self, device: Device) -> None:
        self.device, self.stream = device, device.stream()
        self._kernel = load_kernel(device, "gather_patches")
        self._places, self._filter, self._curves = (Buffer(device) for _ in range(3))

    def begin(self, patches: Patches, slots: int) -> None:
        """Upload the tables for a slide whose tile number t will be in slot t % `slots`."""
        tile, of_patch = (patches.tiles.width, patches.tiles.height), patches.plan.of_patch
        places = np.c_[patches.corners % tile, of_patch.reshape(len(patches), -1) % slots].astype(np.int32)
        table = filter_table(patches.side, patches.size, patches.resample)
        self._places.fill(places, self.stream)
        self._filter.fill(table, self.stream)
        self._curves.fill(UNCHANGED if patches.curves is None else patches.curves, self.stream)
        self._place_bytes, self._size = places[0].nbytes, patches.size
        self._sizes = patches.size, table.shape[1] - 2, *tile, *of_patch.shape[:0:-1]

    def queue(self, out: int, tiles: int, batch: range) -> None:
        places = self._places.address + batch.start * self._place_bytes
        addresses = out, tiles, places, self._filter.address, self._curves.address
        blocks = math.ceil(self._size**2 / THREADS), len(batch)
        self.device.launch(self._kernel, blocks, THREADS, kernel_arguments(addresses, self._sizes), self.stream)

    def release(self) -> None:
        for table in (self._places, self._filter, self._curves):
            table.release()
