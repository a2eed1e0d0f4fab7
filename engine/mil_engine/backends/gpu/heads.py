"""The heads on the GPU, reading the encoder's features where they lie."""

import math

import numpy as np

from mil_engine.backends.base import HEAD_INPUT, HEAD_OUTPUTS, Features, HeadOutputs
from mil_engine.backends.gpu.device import Buffer, Device, DeviceArray
from mil_engine.backends.gpu.gather import THREADS
from mil_engine.backends.gpu.network import Network
from mil_engine.backends.gpu.nvrtc import compile_kernels
from mil_engine.model.task import Task

PARTIAL_SUMS = 64


class GpuHeads:
    """Create it inside `device.current()`."""

    def __init__(self, device: Device, network: Network, task: Task) -> None:
        self.device, self.network, self.task = device, network, task
        self._sum = device.kernel(compile_kernels(device.capability), "sum_features")
        self._input, self._sums, *self._outputs = (Buffer(device) for _ in range(2 + len(HEAD_OUTPUTS)))

    def run(self, features: Features) -> HeadOutputs:
        stream = self.network.stream
        with self.device.current():
            rows = features if isinstance(features, DeviceArray) else self._input.fill(np.asarray(features), stream)
            count, width = rows.shape
            shapes = (1, len(self.task.classes)), (count, len(self.task.scored)), (count,)
            outputs = [buffer.array(stream, shape) for buffer, shape in zip(self._outputs, shapes, strict=True)]
            sums = self._sums.array(stream, (PARTIAL_SUMS, width))
            self.network.bind({HEAD_INPUT: rows}, dict(zip(HEAD_OUTPUTS, outputs, strict=True)))()
            arguments = np.uint64(sums.address), np.uint64(rows.address), np.int32(count), np.int32(width)
            self.device.launch(self._sum, (math.ceil(width / THREADS), PARTIAL_SUMS), THREADS, arguments, stream)
            logits, scores, attention = map(np.asarray, outputs)
            return HeadOutputs(logits, scores, attention, np.asarray(sums).sum(axis=0) / count)

    def close(self) -> None:
        with self.device.current():
            self.device.await_stream(self.network.stream)
            self.network.release()
            for buffer in (self._input, self._sums, *self._outputs):
                buffer.release()
