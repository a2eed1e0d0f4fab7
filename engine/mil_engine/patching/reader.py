"""Patches to pixels on the CPU: each tile decoded once, in threads, a bounded way ahead of the consumer."""

from collections.abc import Generator, Iterator
from concurrent.futures import Future

import numpy as np
from PIL import Image

from mil_engine.core.arrays import Pixels
from mil_engine.core.machine import cores
from mil_engine.core.threads import ordered_map
from mil_engine.patching.patches import Patches, Stack

Decoded = dict[int, Future[Pixels]]


def apply_curves(image: Image.Image, curves: Pixels | None) -> Pixels:
    return np.asarray(image if curves is None else image.point(curves.ravel().tolist()))


def _curved(batch: Pixels, curves: Pixels | None) -> Pixels:
    """As one tall image, since Pillow takes longer to read the curves than to apply them to a small patch."""
    if curves is None:
        return batch
    return apply_curves(Image.fromarray(batch.reshape(-1, *batch.shape[2:])), curves).reshape(batch.shape).copy()


def _resampled(canvas: Pixels, patches: Patches) -> Pixels:
    if patches.side == patches.size:
        return canvas
    image = Image.fromarray(canvas)
    if patches.resample == "box":
        return np.asarray(image.reduce(patches.side // patches.size))
    return np.asarray(image.resize((patches.size,) * 2, Image.Resampling[patches.resample.upper()]))


def _read_batch(patches: Patches, batch: slice, decoded: Decoded, own: range) -> Pixels:
    """Decode this batch's `own` tiles, then cut its patches from those and from earlier batches' tiles."""
    try:
        for number in own:
            decoded[number].set_result(patches.read_tile(number))
    except BaseException as error:
        for number in own:
            if not decoded[number].done():
                decoded[number].set_exception(error)  # a later batch may be waiting for it
        raise

    side, width, height = patches.side, patches.tiles.width, patches.tiles.height
    corners = patches.corners[batch].tolist()
    pixels = np.empty((len(corners), patches.size, patches.size, 3), np.uint8)
    canvas = np.empty((side, side, 3), np.uint8)
    for out, (x, y), numbers in zip(pixels, corners, patches.plan.of_patch[batch].tolist(), strict=True):
        for top, row in zip(range(-(y % height), side, height), numbers, strict=False):
            for left, number in zip(range(-(x % width), side, width), row, strict=False):
                part = decoded[number].result()[max(-top, 0) : side - top, max(-left, 0) : side - left]
                canvas[max(top, 0) : top + height, max(left, 0) : left + width] = part
        out[...] = _resampled(canvas, patches)
    return _curved(pixels, patches.curves)


def _jobs(patches: Patches, batch_size: int) -> Iterator[tuple[slice, Decoded, range]]:
    """Each batch, the tiles it needs, and those it is the first to need. A tile is let go after its last batch."""
    of_patch = patches.plan.of_patch
    last_use = np.zeros(len(patches.plan.tiles), np.int64)
    np.maximum.at(last_use, of_patch, np.arange(len(patches))[:, None, None])
    held: Decoded = {}
    own = range(0)
    for start in range(0, len(patches), batch_size):
        batch = slice(start, start + batch_size)
        needed = set(of_patch[batch].ravel().tolist())
        own = range(own.stop, max(own.stop, max(needed) + 1))
        held.update((number, Future()) for number in own)
        yield (
            batch,
            {number: held.pop(number) if last_use[number] < batch.stop else held[number] for number in needed},
            own,
        )


def read_batches(patches: Patches, batch_size: int, threads: int | None = None) -> Generator[Pixels]:
    """Yield uint8 [batch, size, size, 3] in order."""
    tiles, threads = patches.tiles, threads or cores()
    if isinstance(tiles, Stack) and patches.side == patches.size:  # nothing to cut or resample
        batches = np.split(patches.corners[:, 0] // tiles.width, range(batch_size, len(patches), batch_size))
        return ordered_map(lambda rows: _curved(tiles.images[rows], patches.curves), batches, threads)
    # Batches start in order, so any tile that one waits for is being decoded already.
    return ordered_map(lambda job: _read_batch(patches, *job), _jobs(patches, batch_size), threads)
