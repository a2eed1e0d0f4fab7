"""JPEG tiles: making a stored stream complete, and decoding it strictly."""

import numpy as np
import simplejpeg

from mil_engine.core.arrays import Pixels
from mil_engine.core.errors import DamagedTileError

START = b"\xff\xd8"
# An Adobe APP14 segment with transform 0: "the samples are RGB". Aperio's streams leave that unsaid.
RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


def stream_head(tables: bytes | None, rgb: bool) -> bytes:
    """What replaces a stored tile's first two bytes to make it a JPEG file."""
    return START + (RGB_MARKER if rgb else b"") + (tables[2:-2] if tables else b"")


def without_jfif(stream: bytes) -> bytes:
    """Its marker says "the samples are YCbCr", and outranks all others."""
    has_marker = stream[2:4] == b"\xff\xe0"
    return START + stream[4 + int.from_bytes(stream[4:6]) :] if has_marker else stream


def decode_into(stream: bytes, out: Pixels) -> Pixels:
    """Decode a tile of `out`'s size. A decoder warning is an error, since it means invented pixels."""
    try:
        found = simplejpeg.decode_jpeg(stream, "RGB", buffer=out, strict=True).shape
    except (ValueError, KeyError) as error:  # also for a tile too large for `out`
        raise DamagedTileError(str(error)) from error
    if found != out.shape:
        raise DamagedTileError(f"a {out.shape[1]} x {out.shape[0]} px tile holds {found[1]} x {found[0]}")
    return out


def decode_jpeg(stream: bytes, width: int, height: int) -> Pixels:
    return decode_into(stream, np.empty((height, width, 3), np.uint8))
