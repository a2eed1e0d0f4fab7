"""What the viewer shows of a slide. It is stored in `view.json`. Lengths are level-0 pixels."""

import base64
from collections.abc import Sequence

import numpy as np
import shapely
import simplejpeg
from PIL import Image

from mil_engine.core.arrays import Floats, Mask, Pixels
from mil_engine.core.records import Record
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.task import HOT
from mil_engine.outputs.outlines import outlines
from mil_engine.outputs.pictures import GLOW, image_bytes, left_out_cells, paint, tinted
from mil_engine.outputs.shown import Shown
from mil_engine.patching.squares import Squares
from mil_engine.scoring.pipeline import Section
from mil_engine.scoring.regions import Region

MOST_SPOTS, MOST_CLOSE_UPS, FEWEST_SPOTS = 50, 8, 4
CLOSE_UP_PATCHES, CLOSE_UP_PX, LEAST_MARGIN_PX = 3, 1024, 128
MAX_LAYER_PX, JPEG_QUALITY = 2048, 90
UNSEEN_TISSUE = (222, 222, 228, 255)

Box = tuple[float, float, float, float]
"""x, y, width, height"""


class Picture(Record):
    uri: str
    box: Box


class Spot(Record):
    """A region, or a patch that is among the highest and in none."""

    is_region: bool
    counts: bool
    rings: list[list[list[float]]]
    box: Box
    peak: Box
    score: float
    patches: int
    area_mm2: float | None
    diameter_mm: float | None
    close_up: Picture | None = None


class Scene(Record):
    box: Box
    mpp: float | None
    drawn: str
    """The class whose scores are shown."""
    overview: Picture
    scores: Picture
    left_out: Picture | None = None
    spots: list[Spot]
    regions: int
    """How many there are, listed or not."""


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _layer(image: Image.Image, corner: Sequence[float], step: float, kind: str = "png") -> Picture:
    box = corner[0], corner[1], image.width * step, image.height * step
    return Picture(uri=data_uri(image_bytes(image, kind), kind), box=box)


def _top_patches(layout: Layout, scores: Floats, exact: Mask, regions: Sequence[Region], count: int) -> list[Region]:
    """Each is exact, and none lies in a region, or beside a higher one."""
    free, found = exact.copy(), list[Region]()
    for region in regions:
        free[region.rows] = False
    while len(found) < count and free.any():
        peak = int(np.where(free, scores, -1).argmax())
        found.append(Region(np.array([peak]), peak))
        free &= np.maximum(*np.abs(layout.coords - layout.coords[peak]).T) > 1.5 * layout.size
    return found


def _spots(layout: Layout, scores: Floats, exact: Mask, regions: Sequence[Region]) -> list[Spot]:
    is_subtype = not regions and scores.max() >= HOT
    wanted = MOST_CLOSE_UPS if is_subtype else FEWEST_SPOTS - len(regions)
    listed = [*regions[:MOST_SPOTS], *(_top_patches(layout, scores, exact, regions, wanted) if wanted > 0 else ())]
    spots = []
    for number, (region, outline) in enumerate(zip(listed, outlines(layout.coords, layout.size, listed), strict=True)):
        (left, top, right, bottom), (x, y) = outline.bounds, layout.coords[region.peak].tolist()
        rings = shapely.get_rings(shapely.get_parts(outline))
        spots.append(
            Spot(
                is_region=number < len(regions),
                counts=region.counts,
                rings=[shapely.get_coordinates(ring).tolist() for ring in rings],
                box=(left, top, right - left, bottom - top),
                peak=(x, y, layout.size, layout.size),
                score=float(scores[region.peak]),
                patches=len(region.rows),
                area_mm2=region.area_mm2,
                diameter_mm=region.diameter_mm,
            )
        )
    return spots


def scene_of_patches(layout: Layout, scores: Floats, exact: Mask, regions: Sequence[Region], drawn: str) -> Scene:
    """Without the slide's pixels. On a grid, a layer has one pixel for each patch."""
    corner, step = layout.coords.min(axis=0), layout.pitch
    coords = layout.coords - corner
    extent = coords.max(axis=0) + layout.size
    is_on_grid = np.abs(coords / step - np.rint(coords / step)).max() < 0.1
    step = max(step if is_on_grid else step / 8, extent.max() / MAX_LAYER_PX)
    width, height = np.rint(extent / step).astype(int).clip(1).tolist()
    painted = paint((width, height), coords, layout.size, step, scores, -1)
    return Scene(
        box=(*corner.tolist(), *extent.tolist()),
        mpp=layout.mpp if layout.in_pixels else 1,
        drawn=drawn,
        overview=_layer(tinted(painted, np.full_like(GLOW, UNSEEN_TISSUE)), corner.tolist(), step),
        scores=_layer(tinted(painted, GLOW), corner.tolist(), step),
        spots=_spots(layout, scores, exact, regions),
        regions=len(regions),
    )


def jpeg(pixels: Pixels) -> bytes:
    """With colour at full resolution, since nuclei are a few pixels wide."""
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), JPEG_QUALITY, colorsubsampling="444"))


def _with_close_ups(spots: list[Spot], section: Section) -> list[Spot]:
    """Around each peak, from level 0 unless a patch is too large there. One that is damaged is left out."""
    full, peaks = section.slide.levels[0], np.array([spot.peak for spot in spots[:MOST_CLOSE_UPS]])
    size = peaks[0, 2]
    downsample = int(-(-size // CLOSE_UP_PX))
    px = round(size / downsample)
    side = min(CLOSE_UP_PATCHES * px, max(CLOSE_UP_PX, px + 2 * LEAST_MARGIN_PX))
    side = min(side, min(full.width, full.height) // downsample)
    span = side * downsample
    corners = (peaks[:, :2] - (span - size) // 2).clip(0, [full.width - span, full.height - span]).astype(np.int64)
    spots = list(spots)
    for number, pixels in enumerate(Squares(section.slide).read(corners, side, downsample)):
        if pixels is not None:
            x, y = corners[number].tolist()
            picture = Picture(uri=data_uri(jpeg(pixels), "jpeg"), box=(x, y, span, span))
            spots[number] = spots[number].model_copy(update={"close_up": picture})
    return spots


def scene_of(shown: Shown) -> Scene:
    regions = shown.evidence.regions[shown.drawn] if shown.evidence.task.has_negative else []
    scene = scene_of_patches(shown.layout, shown.scores, shown.evidence.exact, regions, shown.drawn)
    if not (section := shown.evidence.section):
        return scene
    full = section.slide.levels[0]
    seen = {
        "box": (0, 0, full.width, full.height),
        "overview": _layer(shown.canvas.image, (0, 0), shown.canvas.downsample, "jpeg"),
        "left_out": _layer(left_out_cells(section), (0, 0), section.grid.side_level0),
        "spots": _with_close_ups(scene.spots, section),
    }
    return scene.model_copy(update=seen)
