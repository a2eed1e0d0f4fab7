"""The heads on the GPU, reading the encoder's features where they lie."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from mil_engine.backends.base import HEAD_INPUT, HEAD_OUTPUTS, Features, HeadOutputs, Heads, RunRows
from mil_engine.backends.gpu.device import Buffer, Device, DeviceArray, Kernel, kernel_arguments
from mil_engine.backends.gpu.gather import THREADS
from mil_engine.backends.gpu.network import Network
from mil_engine.backends.gpu.nvrtc import load_kernel
from mil_engine.core.arrays import Floats, Ints
from mil_engine.core.errors import DeviceLostError, OutOfDeviceMemoryError
from mil_engine.model.task import Task

log = logging.getLogger(__name__)

ROW_GROUPS = 64  # that a kernel works on side by side


class GpuHeads:
    """Create it inside `device.current()`. `on_cpu` loads the same heads, for a bag that the card cannot hold."""

    def __init__(self, device: Device, network: Network, task: Task, on_cpu: Callable[[], Heads]) -> None:
        self.device, self.network, self.task, self._on_cpu = device, network, task, cache(on_cpu)
        self._sum, self._take = load_kernel(device, "sum_features"), load_kernel(device, "take_rows")
        self._buffers = [Buffer(device) for _ in range(4 + len(HEAD_OUTPUTS))]
        self._table, self._rows, self._input, self._sums, *self._outputs = self._buffers
        self._max_rows, self._held, self._last_on_cpu = network.max_rows, 0, 0

    def _placed(self, features: Features) -> DeviceArray:
        if isinstance(features, DeviceArray):
            return features
        return self._input.fill(np.asarray(features), self.network.stream)

    def _launch(self, kernel: Kernel, arrays: Sequence[DeviceArray], count: int, width: int) -> None:
        arguments = kernel_arguments((array.address for array in arrays), (count, width))
        self.device.launch(kernel, (math.ceil(width / THREADS), ROW_GROUPS), THREADS, arguments, self.network.stream)

    def _run(self, rows: DeviceArray) -> HeadOutputs:
        stream, (count, width) = self.network.stream, rows.shape
        shapes = (1, len(self.task.classes)), (count, len(self.task.scored)), (count,)
        outputs = [buffer.array(stream, shape) for buffer, shape in zip(self._outputs, shapes, strict=True)]
        sums = self._sums.array(stream, (ROW_GROUPS, width))
        free = self.device.free_memory()
        self.network.bind({HEAD_INPUT: rows}, dict(zip(HEAD_OUTPUTS, outputs, strict=True)))()
        self._launch(self._sum, (sums, rows), count, width)
        logits, scores, attention = map(np.asarray, outputs)
        self._held += free - (left := self.device.free_memory())
        if self._held > left:  # the next slide's encoder needs the room
            self._release()
        return HeadOutputs(logits, scores, attention, np.asarray(sums).sum(axis=0) / count)

    def _if_room(self, count: int, place: Callable[[], DeviceArray]) -> HeadOutputs | None:
        """The heads on the bag of `count` patches that `place` puts on the card, or None if it has no room."""
        with self.device.current():
            if count <= self._max_rows:
                try:
                    return self._run(place())
                except OutOfDeviceMemoryError:
                    self._release()
                    self._max_rows = count - 1
        if count != self._last_on_cpu:
            self._last_on_cpu = count
            log.warning("%s has no room for the heads on %d patches, so the CPU runs them", self.device.name, count)
        return None

    def run(self, features: Features) -> HeadOutputs:
        return self._if_room(len(features), lambda: self._placed(features)) or self._on_cpu().run(features)

    def holding(self, table: Floats) -> RunRows:
        stream = self.network.stream
        uploaded = cache(lambda: self._table.fill(table, stream))

        def taken(rows: Ints) -> DeviceArray:
            bag = self._input.array(stream, (len(rows), table.shape[1]))
            self._launch(self._take, (bag, uploaded(), self._rows.fill(rows.astype(np.int32), stream)), *bag.shape)
            self.device.await_stream(stream)  # the outputs' buffers may have to grow next
            return bag

        return lambda rows: self._if_room(len(rows), lambda: taken(rows)) or self._on_cpu().run(table[rows])

    def _release(self) -> None:
        self.device.await_stream(self.network.stream)
        self.network.release()
        self._held = 0

    def close(self) -> None:
        with suppress(DeviceLostError), self.device.current():
            self._release()
            for buffer in self._buffers:
                buffer.release()
