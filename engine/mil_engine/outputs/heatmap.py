"""`heatmap.png` and `thumbnail.jpg`."""

from dataclasses import replace

from mil_engine.outputs.pictures import CLEAR_BELOW, GLOW, Canvas, image_bytes
from mil_engine.outputs.shown import Shown

THUMBNAIL_PX = 160


def heatmap_png(shown: Shown) -> bytes:
    return shown.heatmap.png()


def thumbnail_jpg(shown: Shown) -> bytes:
    """Cold scores are left clear, unless there is no tissue to show."""
    canvas, factor = shown.canvas, -(-max(shown.canvas.image.size) // THUMBNAIL_PX)
    if not shown.evidence.section:
        return image_bytes(shown.heatmap.over_slide().reduce(factor), "JPEG")
    small, warm = Canvas(canvas.image.reduce(factor), canvas.downsample * factor), shown.scores > CLEAR_BELOW
    layout = replace(shown.layout, coords=shown.layout.coords[warm])
    return image_bytes(small.under(small.overlay(layout, shown.scores[warm], GLOW)), "JPEG")
