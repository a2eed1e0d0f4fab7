"""Hashing a scan's pixels without reading them all. A changed constant here would make every stored scan a stranger."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mil_engine.core.arrays import Pixels
from mil_engine.core.storage import digest

SAMPLE_BYTES = 4096
FEW_SAMPLES = 64  # for compressed tiles, whose sizes alone show where the tissue is
MANY_SAMPLES = 1024  # for compressed data of which only the total size is known
RAW_SAMPLES = 16384  # for raw pixels: in 1 GB, three samples fall in every tile of 256 px
GOLDEN, TURN = 40503, 65536  # they vary the gaps, so that samples do not line up in one column of the picture


def stored_hash(path: Path, offsets: Sequence[int], lengths: Sequence[int], samples: int) -> str:
    """Of the lengths of these pieces of a file, and of samples spread over them. Where they lie does not count."""
    starts, sizes = np.array(offsets, np.int64), np.array(lengths, "<i8")
    found, ends = hashlib.sha256(sizes.tobytes()), sizes.cumsum()
    if (step := int(ends[-1]) // samples) > SAMPLE_BYTES:
        numbers = np.arange(samples)
        at = numbers * step + numbers * GOLDEN % TURN * step // TURN
        piece = np.searchsorted(ends, at, "right")
        left = ends[piece] - at
        starts, sizes = starts[piece] + sizes[piece] - left, np.minimum(left, SAMPLE_BYTES)
    with path.open("rb", buffering=0) as file:
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            file.seek(start)
            found.update(file.read(size))
    return found.hexdigest()


def decoded_hash(pixels: Pixels) -> str:
    return digest(pixels.shape, hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest())
