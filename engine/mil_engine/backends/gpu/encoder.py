"""The GPU's scheduler. Reading, decoding, copying, resampling and encoding overlap; features stay on the device."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mil_engine.backends.base import ENCODER_INPUT, ENCODER_OUTPUT, Encoder, Progress, no_progress
from mil_engine.backends.gpu.decoder_check import Decoder, Route
from mil_engine.backends.gpu.device import Buffer, Device, DeviceArray, Event
from mil_engine.backends.gpu.feed import TileFeed
from mil_engine.backends.gpu.gather import Gather
from mil_engine.backends.gpu.network import MAX_BATCH, Network
from mil_engine.core.errors import DeviceLostError, OutOfDeviceMemoryError
from mil_engine.patching.patches import Patches

log = logging.getLogger(__name__)

LANES = 2
BYTES_PER_PIXEL = 320  # a generous guess at an encoder's working memory: 16 MB for a 224 px patch
MEMORY_SHARE = 0.4


@dataclass
class Lane:
    """One batch in flight."""

    patches: Buffer
    features: Buffer
    loaded: Event
    gathered: Event
    encoded: Event
    run: Callable[[], None] | None = None


def batch_for(free_bytes: int, patch_px: int) -> int:
    """The largest power of two that leaves most of the free memory for tiles, features and the heads."""
    fitting = max(1, int(MEMORY_SHARE * free_bytes / (BYTES_PER_PIXEL * patch_px**2)))
    return min(MAX_BATCH, 1 << fitting.bit_length() - 1)


class GpuEncoder(Encoder):
    """Patches of `px` to `width` features each. Create it inside `device.current()`."""

    def __init__(
        self,
        device: Device,
        network: Network,
        px: int,
        width: int,
        decoder: Decoder | None = None,
        route: Route = "cpu",
    ) -> None:
        self.device, self.network, self._px, self._width = device, network, px, width
        self.feed, self.gather = TileFeed(device, decoder, route), Gather(device)
        self.batch_size = min(network.max_rows, batch_for(device.free_memory(), px))
        self._features = Buffer(device)
        self._lanes = [Lane(Buffer(device), Buffer(device), *(device.event() for _ in range(3))) for _ in range(LANES)]

    def encode(self, patches: Patches, progress: Progress = no_progress) -> DeviceArray:
        usual = self.batch_size
        with self.device.current():
            while True:
                try:
                    return self._encode(patches, progress)
                except OutOfDeviceMemoryError as error:
                    self._release()
                    if self.batch_size == 1:
                        self.batch_size = usual  # smaller ones did not help
                        raise OutOfDeviceMemoryError(
                            f"{self.device.name} is out of memory; stop its other work"
                        ) from error
                    self.batch_size //= 2
                    log.warning("Out of GPU memory; going on with batches of %d", self.batch_size)

    def _bind(self) -> None:
        """Every run is of a full batch, whose rows past a slide's last patch are ignored: one shape, one graph."""
        stream, size = self.network.stream, self._px
        for number, lane in enumerate(self._lanes):
            if lane.run is None:
                inputs = {ENCODER_INPUT: lane.patches.array(stream, (self.batch_size, size, size, 3), np.uint8)}
                outputs = {ENCODER_OUTPUT: lane.features.array(stream, (self.batch_size, self._width))}
                lane.run = self.network.bind(inputs, outputs, number, repeated=True)

    def _encode(self, patches: Patches, progress: Progress) -> DeviceArray:
        device, feed, gather, compute = self.device, self.feed, self.gather, self.network.stream
        self._bind()
        features = self._features.array(compute, (len(patches), self._width))
        row_bytes = features.nbytes // len(patches)
        starts = np.arange(0, len(patches), self.batch_size)
        numbers = patches.plan.of_patch.reshape(len(patches), -1)
        # Batch k needs the tiles below newest[k], and it and later batches need none below oldest[k].
        newest = np.maximum.accumulate(np.maximum.reduceat(numbers.max(axis=1), starts)) + 1
        oldest = np.minimum.accumulate(np.minimum.reduceat(numbers.min(axis=1), starts)[::-1])[::-1]
        # While batch k loads, the other lanes' batches may not have been gathered yet.
        still_read = oldest[np.maximum(np.arange(len(starts)) - (LANES - 1), 0)]
        slots = feed.begin(patches, int((newest - still_read).max()))
        try:
            gather.begin(patches, slots)
            for k, start in enumerate(starts.tolist()):
                lane, batch = self._lanes[k % LANES], range(start, min(start + self.batch_size, len(patches)))
                assert lane.run
                device.await_event(lane.encoded)  # frees the lane's buffers, and the tiles only its last batch read
                progress(max(0, start - (LANES - 1) * self.batch_size), len(patches))
                feed.load_until(int(newest[k]))
                device.record(lane.loaded, feed.stream)
                device.wait(gather.stream, lane.loaded)
                gather.queue(lane.patches.address, feed.ring.address, batch)
                device.record(lane.gathered, gather.stream)
                device.wait(compute, lane.gathered)
                lane.run()
                device.copy(
                    features.address + start * row_bytes, lane.features.address, len(batch) * row_bytes, compute
                )
                device.record(lane.encoded, compute)
        finally:
            feed.end()
            device.await_stream(gather.stream)
            device.await_stream(compute)
        progress(len(patches), len(patches))
        return features

    def run_network(self, batches: int) -> None:
        """Run the network alone on whatever its input holds, to time it."""
        with self.device.current():
            self._bind()
            run = self._lanes[0].run
            assert run
            for _ in range(batches):
                run()
            self.device.await_stream(self.network.stream)

    def _release(self) -> None:
        self.device.await_stream(self.network.stream)
        for part in (self.network, self.feed, self.gather, self._features):
            part.release()
        for lane in self._lanes:
            lane.patches.release()
            lane.features.release()
            lane.run = None

    def close(self) -> None:
        with suppress(DeviceLostError), self.device.current():
            self._release()
            if self.feed.decoder:
                self.feed.decoder.close()
                self.feed.decoder = None
