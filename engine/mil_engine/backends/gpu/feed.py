"""Getting a slide's tiles, each decoded once, into a ring of slots on the device."""

import logging
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from mil_engine.backends.gpu.decoder_check import Decoder, Route, batch_of, colour_fault, decode_batch, looks_whole
from mil_engine.backends.gpu.device import Buffer, Device, Event
from mil_engine.core.arrays import Pixels
from mil_engine.core.errors import BackendError
from mil_engine.core.machine import cores
from mil_engine.core.threads import ordered_map
from mil_engine.inputs.slides.base import Tiles
from mil_engine.patching.patches import Patches

log = logging.getLogger(__name__)

PINNED_BYTES = 256 << 20
MOST_THREADS = 32
SPARE_BUFFERS = 3  # so that a buffer's copy is over long before its next turn
CHECKED_TILES = 4


@dataclass(frozen=True)
class Chunk:
    """Consecutive tiles: one thread's job, and one copy."""

    numbers: range
    pixels: Pixels
    """Pinned [tiles, height, width, 3]."""
    decoded_at: int | None
    """Its room on the device, if it is for the GPU's decoder."""
    copied: Event


class TileFeed:
    """Threads decode chunks straight into pinned buffers, or have the GPU decode them into buffers on the device."""

    def __init__(self, device: Device, decoder: Decoder | None, route: Route) -> None:
        self.device, self.decoder, self.route = device, decoder, route
        self.stream, self.ring = device.stream(), Buffer(device)
        self._threads = min(cores(), MOST_THREADS)
        # A buffer for each chunk that `ordered_map` can have out.
        self._copied = [device.event() for _ in range(2 * self._threads + 1 + SPARE_BUFFERS)]
        self._pinned: Pixels | None = None
        self._decoded, self._decoder_stream, self._decoder_lock = Buffer(device), device.stream(), threading.Lock()
        self._proved: tuple[Tiles, Route] | None = None

    def begin(self, patches: Patches, live_tiles: int) -> int:
        """Start on a slide that needs `live_tiles` consecutive tiles at once. Returns the number of slots."""
        self._patches, self._loaded, self._size = patches, 0, (patches.tiles.width, patches.tiles.height)
        self._tile_bytes, count = patches.tiles.height * patches.tiles.width * 3, len(patches.plan.tiles)
        per_chunk = batch_of(patches.tiles)
        route = self._proved_route(per_chunk) if self.decoder and count >= per_chunk else "cpu"
        if route == "cpu":  # a few patches, too, should keep every thread busy
            fitting = PINNED_BYTES // len(self._copied) // self._tile_bytes
            per_chunk = max(1, min(per_chunk, fitting, -(-count // (2 * self._threads))))
        # Whole chunks, so that none wraps, and one to spare, since a chunk may reach past the tiles asked for.
        self._per_chunk, self._slots = per_chunk, (-(-live_tiles // per_chunk) + 1) * per_chunk
        self.ring.reserve(self._slots * self._tile_bytes)
        turns = min(len(self._copied), -(-count // per_chunk))
        size = turns * per_chunk * self._tile_bytes
        if route != "cpu":
            self._decoded.reserve(size)
        if self._pinned is None or len(self._pinned) < size:
            self._free_pinned()
            self._pinned = self.device.allocate_pinned(max(size, min(2 * size, PINNED_BYTES)))  # pinning is slow
        staging = self._pinned[:size].reshape(turns, per_chunk, patches.tiles.height, -1, 3)
        self._chunks = ordered_map(self._decode, self._jobs(staging, route), self._threads)
        return self._slots

    def _streams(self, numbers: range) -> list[bytes] | None:
        """These tiles as JPEG files, if all of them can go to the GPU."""
        streams = [self._patches.tiles.jpeg(*place) for place in self._patches.plan.tiles[numbers].tolist()]
        whole = [stream for stream in streams if stream and looks_whole(stream, *self._size)]
        return whole if len(whole) == len(streams) else None

    def _proved_route(self, batch: int) -> Route:
        """Scanners differ in how they store colour, so each slide proves the GPU's decoder anew."""
        assert self.decoder
        if self._proved is None or self._proved[0] is not self._patches.tiles:
            count = len(self._patches.plan.tiles)
            if not (sample := self._streams(range(0, count, -(-count // CHECKED_TILES)))):
                return "cpu"
            if fault := colour_fault(self.device, self.decoder, sample[:batch], batch, self._size, self.stream):
                log.warning("Decoding this slide on the CPU, not with nvJPEG: %s", fault)
            self._proved = self._patches.tiles, "cpu" if fault else self.route
        return self._proved[1]

    def _jobs(self, staging: Pixels, route: Route) -> Iterator[Chunk]:
        count = len(self._patches.plan.tiles)
        for index, first in enumerate(range(0, count, self._per_chunk)):
            numbers, turn = range(first, min(first + self._per_chunk, count)), index % len(staging)
            if index >= len(staging):
                self.device.await_event(self._copied[turn])
            for_gpu = route == "gpu" or (route == "both" and index % 2 == 0)
            address = self._decoded.address + turn * staging[0].nbytes if for_gpu else None
            yield Chunk(numbers, staging[turn, : len(numbers)], address, self._copied[turn])

    def _decode(self, chunk: Chunk) -> tuple[Chunk, int | None]:
        """And where on the device its pixels are, unless they are in its pinned buffer."""
        if self.decoder and chunk.decoded_at and (streams := self._streams(chunk.numbers)):
            # It does not say which tile is damaged; the CPU's decoder will.
            with suppress(BackendError), self._decoder_lock, self.device.current():
                decode_batch(self.decoder, streams, self._per_chunk, chunk.decoded_at, self._size, self._decoder_stream)
                return chunk, chunk.decoded_at
        self._patches.read_tiles(chunk.numbers, chunk.pixels)
        return chunk, None

    def load_until(self, count: int) -> None:
        """Queue the first `count` tiles. The caller has waited for whatever read the slots that these overwrite."""
        while self._loaded < count:
            chunk, on_device = next(self._chunks)
            slot = self.ring.address + self._loaded % self._slots * self._tile_bytes
            if on_device:
                self.device.copy(slot, on_device, chunk.pixels.nbytes, self.stream)
            else:
                self.device.upload(slot, chunk.pixels, self.stream)
            self.device.record(chunk.copied, self.stream)
            self._loaded = chunk.numbers.stop

    def end(self) -> None:
        self._chunks.close()
        del self._patches  # which may hold a slide's worth of pictures
        self.device.await_stream(self.stream)

    def _free_pinned(self) -> None:
        if self._pinned is not None:
            self.device.free_pinned(self._pinned)
            self._pinned = None

    def release(self) -> None:
        self.ring.release()
        self._decoded.release()
        self._free_pinned()
