"""What a GPU's JPEG decoder must show before its pixels are trusted."""

import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle, islice, product
from typing import Literal, Protocol

import numpy as np
import simplejpeg
from PIL import Image

from mil_engine.backends.gpu.device import Buffer, Device, DeviceArray, Stream
from mil_engine.core.errors import BackendError, DamagedTileError
from mil_engine.core.storage import cache_dir, digest, write_text
from mil_engine.inputs.slides.base import Tiles
from mil_engine.inputs.slides.jpeg import decode_jpeg

log = logging.getLogger(__name__)

Route = Literal["cpu", "gpu", "both"]

MAX_DIFFERENCE, MEAN_DIFFERENCE = 4, 0.5  # grey levels: two sound inverse DCTs differ this little
BATCH_BYTES = 12 << 20  # 64 tiles of 256 px
CHECKED_BATCHES = 4, 64  # above 50, nvJPEG moves its Huffman decoding from the CPU to the GPU


class Decoder(Protocol):
    def decode(self, streams: Sequence[bytes], addresses: Sequence[int], width: int, stream: Stream) -> None: ...

    def close(self) -> None: ...


def looks_whole(stream: bytes, width: int, height: int) -> bool:
    """A GPU decoder writes as many pixels as the header says, so only a tile of the right size may go to it."""
    try:
        found = simplejpeg.decode_jpeg_header(stream)
    except (ValueError, KeyError):
        return False
    return found[:2] == (height, width) and found[2] in ("RGB", "YCbCr") and stream.rstrip(b"\0").endswith(b"\xff\xd9")


def batch_of(tiles: Tiles) -> int:
    return max(1, BATCH_BYTES // (tiles.width * tiles.height * 3))


def decode_batch(
    decoder: Decoder, tiles: Sequence[bytes], batch: int, address: int, size: tuple[int, int], stream: Stream
) -> None:
    """Decode `batch` tiles, repeating these if they are fewer: nvJPEG has other code for another number."""
    addresses = [address + index * size[0] * size[1] * 3 for index in range(batch)]
    decoder.decode(list(islice(cycle(tiles), batch)), addresses, size[0], stream)


@contextmanager
def _room(device: Device, batch: int, size: tuple[int, int], stream: Stream) -> Iterator[DeviceArray]:
    buffer = Buffer(device)
    try:
        yield buffer.array(stream, (batch, size[1], size[0], 3), np.uint8)
    finally:
        buffer.release()


def colour_fault(
    device: Device, decoder: Decoder, tiles: Sequence[bytes], batch: int, size: tuple[int, int], stream: Stream
) -> str:
    """How the decoder's pixels differ from the CPU's, in a batch of that many; empty if they match."""
    with _room(device, batch, size, stream) as room:
        try:
            expected = [decode_jpeg(tile, *size).astype(np.int16) for tile in tiles]
            decode_batch(decoder, tiles, batch, room.address, size, stream)
        except (BackendError, DamagedTileError) as error:
            return str(error)
        for found, pixels in zip(np.asarray(room), cycle(expected)):
            if (difference := np.abs(pixels - found)).max() > MAX_DIFFERENCE or difference.mean() > MEAN_DIFFERENCE:
                return f"its pixels differ from the CPU's by up to {difference.max()}"
    return ""


def _damaged(sound: bytes, side: int, rng: np.random.Generator) -> Iterator[tuple[bytes, DamagedTileError]]:
    """Cut off, zeroed and garbled copies, with the CPU's complaint."""
    for at in rng.integers(1000, len(sound) - 400, 8).tolist():
        noise = rng.integers(0, 255, 200, np.uint8).tobytes()
        for middle, resume in ((b"", -2), (bytes(200), at + 200), (noise, at + 200)):
            try:
                decode_jpeg(tile := sound[:at] + middle + sound[resume:], side, side)
            except DamagedTileError as damage:
                yield tile, damage


def damage_fault(device: Device, decoder: Decoder, stream: Stream) -> str:
    """Damage that the CPU's decoder reports and this one lets through; empty if there is none."""
    side, rng = 240, np.random.default_rng(0)
    picture = Image.fromarray(rng.integers(0, 256, (60, 60, 3), np.uint8)).resize((side, side))
    for as_rgb, batch in product((True, False), CHECKED_BATCHES):
        saved = io.BytesIO()
        picture.save(saved, "JPEG", keep_rgb=as_rgb)
        sound = saved.getvalue()
        with _room(device, batch, (side, side), stream) as room:
            for tile, damage in _damaged(sound, side, rng):
                tiles = [sound] * batch
                try:  # a refusal means nothing from a decoder that also refuses what is sound
                    decode_batch(decoder, tiles, batch, room.address, (side, side), stream)
                except BackendError as error:
                    return f"it refuses sound tiles ({error})"
                tiles[rng.integers(batch)] = tile
                with suppress(BackendError):
                    decode_batch(decoder, tiles, batch, room.address, (side, side), stream)
                    return f"it decodes a damaged tile among {batch} without complaint ({damage})"
    return ""


def _approval(device: Device) -> str:
    return digest("decoder", device.name, device.capability)


def approve(device: Device, route: Route) -> None:
    """Record the route that `--decoder auto` takes on this kind of card. benchmarks/gpu_check.py measures it."""
    write_text(cache_dir() / "decoders" / _approval(device), route)


def start_decoder(device: Device, asked: str) -> tuple[Decoder | None, Route]:
    """The GPU's decoder, if it was asked for or approved, and lets no damage through."""
    from mil_engine.backends.gpu.nvjpeg import NvJpeg

    approved = cache_dir() / "decoders" / _approval(device)
    route = approved.read_text() if asked == "auto" and approved.exists() else asked
    if route not in ("gpu", "both"):
        return None, "cpu"
    try:
        decoder = NvJpeg(device)
        if not (fault := damage_fault(device, decoder, device.stream())):
            return decoder, "gpu" if route == "gpu" else "both"
        decoder.close()
    except BackendError as error:
        fault = str(error)
    log.warning("Stepping down from nvJPEG to decoding on the CPU: %s", fault)
    return None, "cpu"
