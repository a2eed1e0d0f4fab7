"""Getting a slide's tiles, each decoded once, into a ring of slots on the device."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mil_engine.backends.gpu.decoder_check import Decoder, Route, colour_fault, looks_whole
from mil_engine.backends.gpu.device import Buffer, Device, Event
from mil_engine.core.arrays import Pixels
from mil_engine.core.errors import BackendError
from mil_engine.core.machine import cores
from mil_engine.core.threads import ordered_map
from mil_engine.patching.patches import Patches

log = logging.getLogger(__name__)

CHUNK_BYTES = 2 << 20
CHECKED_TILES = 4


@dataclass(frozen=True)
class Chunk:
    """Consecutive tiles: one thread's job, and one copy."""

    numbers: range
    pixels: Pixels
    """Pinned [tiles, height, width, 3]."""
    copied: Event
    for_gpu: bool


class TileFeed:
    """CPU threads decode chunks into pinned buffers, or only read them where the GPU decodes."""

    def __init__(self, device: Device, decoder: Decoder | None, route: Route) -> None:
        self.device, self.decoder, self.route = device, decoder, route
        self.stream, self.ring = device.stream(), Buffer(device)
        self._threads = cores()
        # One buffer for each chunk that `ordered_map` can have out, and one for the chunk being copied.
        self._copied = [device.event() for _ in range(2 * self._threads + 2)]
        self._pinned: Pixels | None = None

    def begin(self, patches: Patches, live_tiles: int) -> int:
        """Start on a slide that needs `live_tiles` consecutive tiles at once. Returns the number of slots."""
        self._patches, self._loaded = patches, 0
        self._tile_bytes = patches.tiles.height * patches.tiles.width * 3
        per_chunk = max(1, CHUNK_BYTES // self._tile_bytes)
        # Whole chunks, so that none wraps, and one to spare, since a chunk may reach past the tiles asked for.
        self._slots = (-(-live_tiles // per_chunk) + 1) * per_chunk
        self.ring.reserve(self._slots * self._tile_bytes)
        size = len(self._copied) * per_chunk * self._tile_bytes
        if self._pinned is None or len(self._pinned) < size:
            self._free_pinned()
            self._pinned = self.device.allocate_pinned(max(size, len(self._copied) * CHUNK_BYTES))
        staging = self._pinned[:size].reshape(len(self._copied), per_chunk, patches.tiles.height, -1, 3)
        self._chunks = ordered_map(self._prepare, self._jobs(staging, self._route_for(patches)), self._threads)
        return self._slots

    def _streams(self, numbers: range) -> list[bytes] | None:
        """These tiles as JPEG files, if all of them can go to the GPU."""
        tiles = self._patches.tiles
        streams = [tiles.jpeg(*self._patches.plan.tiles[number].tolist()) for number in numbers]
        whole = [stream for stream in streams if stream and looks_whole(stream, tiles.width, tiles.height)]
        return whole if len(whole) == len(streams) else None

    def _route_for(self, patches: Patches) -> Route:
        """Scanners differ in how they store colour, so each slide proves the GPU's decoder anew."""
        count = len(patches.plan.tiles)
        if not self.decoder or not (sample := self._streams(range(0, count, -(-count // CHECKED_TILES)))):
            return "cpu"
        if fault := colour_fault(
            self.device, self.decoder, sample, (patches.tiles.width, patches.tiles.height), self.stream
        ):
            log.warning("Decoding this slide on the CPU, not with nvJPEG: %s", fault)
            return "cpu"
        return self.route

    def _jobs(self, staging: Pixels, route: Route) -> Iterator[Chunk]:
        count, per_chunk = len(self._patches.plan.tiles), staging.shape[1]
        for index, first in enumerate(range(0, count, per_chunk)):
            numbers, turn = range(first, min(first + per_chunk, count)), index % len(staging)
            self.device.await_event(self._copied[turn])
            for_gpu = route == "gpu" or (route == "both" and index % 2 == 0)
            yield Chunk(numbers, staging[turn, : len(numbers)], self._copied[turn], for_gpu)

    def _prepare(self, chunk: Chunk) -> tuple[Chunk, list[bytes] | None]:
        if chunk.for_gpu and (streams := self._streams(chunk.numbers)):
            return chunk, streams
        for out, number in zip(chunk.pixels, chunk.numbers, strict=True):
            out[...] = self._patches.read_tile(number)
        return chunk, None

    def _address(self, number: int) -> int:
        return self.ring.address + number % self._slots * self._tile_bytes

    def load_until(self, count: int) -> None:
        """Queue the first `count` tiles. The caller has waited for whatever read the slots that these overwrite."""
        compressed: dict[int, bytes] = {}
        while self._loaded < count:
            chunk, streams = next(self._chunks)
            self._loaded = chunk.numbers.stop
            if streams:
                compressed.update(zip(chunk.numbers, streams, strict=True))
            else:
                self.device.upload(self._address(chunk.numbers.start), chunk.pixels, self.stream)
                self.device.record(chunk.copied, self.stream)
        if compressed:
            assert self.decoder
            try:
                addresses = list(map(self._address, compressed))
                self.decoder.decode(list(compressed.values()), addresses, self._patches.tiles.width, self.stream)
            except BackendError:  # it does not say which tile; the CPU's decoder will
                for number in compressed:
                    pixels = np.ascontiguousarray(self._patches.read_tile(number))
                    self.device.upload(self._address(number), pixels, self.stream)
                    self.device.await_stream(self.stream)

    def end(self) -> None:
        self._chunks.close()
        self.device.await_stream(self.stream)

    def _free_pinned(self) -> None:
        if self._pinned is not None:
            self.device.free_pinned(self._pinned)
            self._pinned = None

    def release(self) -> None:
        self.ring.release()
        self._free_pinned()
