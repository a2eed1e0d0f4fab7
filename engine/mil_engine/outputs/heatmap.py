"""`heatmap.png` and `thumbnail.jpg`."""

from mil_engine.outputs.pictures import image_bytes
from mil_engine.outputs.shown import Shown

THUMBNAIL_PX = 160


def heatmap_png(shown: Shown) -> bytes:
    return image_bytes(shown.heatmap, "PNG")


def thumbnail_jpg(shown: Shown) -> bytes:
    picture = shown.heatmap.crop((0, 0, *shown.canvas.image.size))
    picture.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
    return image_bytes(picture, "JPEG")
