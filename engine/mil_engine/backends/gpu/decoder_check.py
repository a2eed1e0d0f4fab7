"""What a GPU's JPEG decoder must show before its pixels are trusted."""

import io
import logging
from collections.abc import Sequence
from typing import Literal, Protocol

import numpy as np
import simplejpeg
from PIL import Image

from mil_engine.backends.gpu.device import Buffer, Device, Stream
from mil_engine.core.errors import BackendError, DamagedTileError
from mil_engine.core.storage import cache_dir, digest, write_text
from mil_engine.inputs.slides.jpeg import decode_jpeg

log = logging.getLogger(__name__)

Route = Literal["cpu", "gpu", "both"]

MAX_DIFFERENCE, MEAN_DIFFERENCE = 4, 0.5  # grey levels: two sound inverse DCTs differ this little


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


def _decoded(
    device: Device, decoder: Decoder, tiles: Sequence[bytes], size: tuple[int, int], stream: Stream
) -> np.ndarray:
    buffer = Buffer(device)
    try:
        array = buffer.array(stream, (len(tiles), size[1], size[0], 3), np.uint8)
        decoder.decode(
            tiles, range(array.address, array.address + array.nbytes, size[0] * size[1] * 3), size[0], stream
        )
        return np.asarray(array)
    finally:
        buffer.release()


def colour_fault(
    device: Device, decoder: Decoder, tiles: Sequence[bytes], size: tuple[int, int], stream: Stream
) -> str:
    """How the decoder's pixels differ from the CPU's; empty if they match."""
    try:
        expected = np.stack([decode_jpeg(tile, *size) for tile in tiles]).astype(np.int16)
        difference = np.abs(expected - _decoded(device, decoder, tiles, size, stream))
    except (BackendError, DamagedTileError) as error:
        return str(error)
    if difference.max() > MAX_DIFFERENCE or difference.mean() > MEAN_DIFFERENCE:
        return f"its pixels differ from the CPU's by up to {difference.max()}"
    return ""


def damage_fault(device: Device, decoder: Decoder, stream: Stream) -> str:
    """Damage that the CPU's decoder reports and this one lets through; empty if there is none."""
    side, rng = 240, np.random.default_rng(0)
    picture = Image.fromarray(rng.integers(0, 256, (60, 60, 3), np.uint8)).resize((side, side))
    for as_rgb in (True, False):
        saved = io.BytesIO()
        picture.save(saved, "JPEG", keep_rgb=as_rgb)
        sound = saved.getvalue()
        for at in rng.integers(1000, len(sound) - 400, 8).tolist():
            noise = rng.integers(0, 255, 200, np.uint8).tobytes()
            for middle, resume in ((b"", -2), (bytes(200), at + 200), (noise, at + 200)):
                tile = sound[:at] + middle + sound[resume:]
                try:
                    decode_jpeg(tile, side, side)
                except DamagedTileError as damage:
                    try:
                        _decoded(device, decoder, [sound, tile], (side, side), stream)
                    except BackendError:
                        continue
                    return f"it decodes a damaged tile without complaint ({damage})"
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
