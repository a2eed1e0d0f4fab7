"""A model that runs on device memory: TensorRT, ONNX Runtime or PyTorch."""

from collections.abc import Callable, Mapping
from typing import Protocol

from mil_engine.backends.gpu.device import DeviceArray, Stream

MAX_BATCH = 256

Arrays = Mapping[str, DeviceArray]


class Network(Protocol):
    stream: Stream
    max_rows: int
    """Of its input."""

    def bind(self, inputs: Arrays, outputs: Arrays, lane: int = 0, repeated: bool = False) -> Callable[[], None]:
        """A function that queues one run on `stream`. It replaces the lane's earlier one, whose runs are over.

        `repeated` says that it will be called often, which is worth a CUDA graph. All lanes have the same shapes.
        Raises `OutOfDeviceMemoryError`, as may the function.
        """
        ...

    def release(self) -> None:
        """Give back working memory; every lane must be bound again."""
