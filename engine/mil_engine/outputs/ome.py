"""`heatmap.ome.tif`: a pyramid of the scores, a float channel per class, that lies over the slide at its own scale."""

import io
from typing import Any

import numpy as np
import tifffile

from mil_engine.core.arrays import Floats
from mil_engine.outputs.pictures import paint
from mil_engine.outputs.shown import Shown

PX_PER_PATCH = 4
MAX_SIDE_PX = 8192
TILE_PX = 256


def score_planes(shown: Shown) -> tuple[Floats, float]:
    """[classes, height, width] over the whole slide, zero where there is no patch; and its downsample."""
    layout, section, scores = shown.layout, shown.evidence.section, shown.evidence.heads.patch_scores
    if section:
        side, extent = (
            section.grid.side_level0,
            np.array([section.slide.levels[0].width, section.slide.levels[0].height]),
        )
    else:
        side, extent = layout.size, np.maximum(layout.coords.max(axis=0), 0) + layout.size
    downsample = max(round(side / PX_PER_PATCH), -(-extent.max() // MAX_SIDE_PX))  # whole, since viewers round it
    width, height = np.ceil(extent / downsample).astype(int).tolist()
    planes = [paint((width, height), layout.coords, layout.size, downsample, each, 0) for each in scores.T]
    return np.stack(planes), float(downsample)


def heatmap_ome_tiff(shown: Shown) -> bytes:
    """A coarser level keeps the highest score, so a small lesion stays visible."""
    result, layout, names = shown.result, shown.layout, shown.evidence.task.scored
    finest, downsample = score_planes(shown)
    levels = [finest]
    while len(levels) < 2 or max(levels[-1].shape[1:]) > TILE_PX:
        even = np.pad(levels[-1], [(0, 0), *((0, length % 2) for length in levels[-1].shape[1:])])
        levels.append(even.reshape(len(names), even.shape[1] // 2, 2, -1, 2).max(axis=(2, 4)))
    metadata: dict[str, Any] = {
        "axes": "CYX",
        "Channel": {"Name": [f"score_{name}" for name in names]},
        "Description": f"Research use only. {result.summary()}",
    }
    if layout.mpp:
        metadata |= {"PhysicalSizeX": layout.mpp * downsample, "PhysicalSizeY": layout.mpp * downsample}
    content = io.BytesIO()
    with tifffile.TiffWriter(content, ome=True) as tiff:
        for index, level in enumerate(levels):
            options: dict[str, Any] = (
                {"subfiletype": 1, "metadata": None} if index else {"subifds": len(levels) - 1, "metadata": metadata}
            )
            if layout.mpp:
                options |= {
                    "resolution": (1e4 / (layout.mpp * downsample * 2**index),) * 2,
                    "resolutionunit": "CENTIMETER",
                }
            tiff.write(level, tile=(TILE_PX, TILE_PX), compression="zlib", photometric="minisblack", **options)
    return content.getvalue()
