"""Heatmaps and tissue maps, drawn with Pillow."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mil_engine.core.arrays import Floats, Ints, Pixels
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.task import HOT
from mil_engine.scoring.pipeline import Section

SIDE_PX = 1024
OPACITY = 0.6
BAR_PX = 92
# Dark blue through teal to yellow: brightness rises steadily, so it reads with any colour vision and in grey.
_STOPS = np.array([(30, 20, 100), (45, 90, 150), (35, 150, 145), (130, 205, 85), (255, 235, 40)])
COLOURS: Pixels = np.stack(
    [np.interp(np.arange(256), np.linspace(0, 255, len(_STOPS)), channel) for channel in _STOPS.T], axis=1
).astype(np.uint8)
CLEAR_BELOW = 0.25
# The same with an alpha that lets the tissue show through cold scores.
GLOW: Pixels = np.c_[COLOURS, np.interp(np.linspace(0, 1, 256), (CLEAR_BELOW, HOT), (0, 255))].astype(np.uint8)
OVER_TISSUE: Pixels = np.c_[COLOURS, OPACITY * GLOW[:, 3]].astype(np.uint8)
OVER_NOTHING: Pixels = np.insert(COLOURS, 3, round(255 * OPACITY), axis=1)
NOT_TISSUE, MARKS, HIDDEN = (70, 70, 70, 130), (230, 120, 0, 170), (0, 190, 220, 150)


def paint(
    size: tuple[int, int], coords: Ints, side: int, downsample: float, scores: Floats, elsewhere: float
) -> Floats:
    """Each patch's score over its square, in an image of `size`. Where patches share a pixel, the highest shows."""
    image = np.full(size[::-1], elsewhere, np.float32)
    first = np.rint(coords / downsample).astype(int).clip(0)
    last = np.maximum(np.rint((coords + side) / downsample).astype(int), first + 1)
    order = np.argsort(scores)
    for (left, top, right, bottom), score in zip(
        np.c_[first, last][order].tolist(), scores[order].tolist(), strict=True
    ):
        image[top:bottom, left:right] = score
    return image


def tinted(painted: Floats, colours: Pixels) -> Image.Image:
    """RGBA, from 256 `colours` for the scores from 0 to 1. Clear where `painted` is -1."""
    palette = np.zeros((511, 4), np.uint8)
    palette[:256] = colours
    levels = np.rint(painted * 255).astype(np.int16)
    return Image.fromarray(palette.view(np.uint32)[:, 0][levels][..., None].view(np.uint8))


def left_out_cells(section: Section) -> Image.Image:
    """RGBA, a pixel a cell: grey where no tissue was found, orange over marks, cyan over blur and folds."""
    grid, tissue = section.grid, section.tissue
    cells = np.full((grid.rows + 2, grid.columns + 2, 4), NOT_TISSUE, np.uint8)
    cells[: grid.rows, : grid.columns][tissue.kept] = 0
    cells[: grid.rows, : grid.columns][tissue.all_hidden] = HIDDEN
    cells[: grid.rows, : grid.columns][tissue.marks] = MARKS
    return Image.fromarray(cells)


@dataclass(frozen=True)
class Canvas:
    """The slide at picture size. Pixel (0, 0) is the slide's, or that of the patches' box where there is no slide."""

    image: Image.Image
    downsample: float
    corner: tuple[int, int] = (0, 0)

    @classmethod
    def of_slide(cls, section: Section) -> "Canvas":
        """At least three pixels for a patch, so that a lone one shows."""
        overview = section.overview
        side = min(max(SIDE_PX, 3 * max(section.grid.columns, section.grid.rows)), 4 * SIDE_PX)
        zoom = side / max(overview.image.size)
        width, height = (max(1, int(length * zoom)) for length in overview.image.size)
        box = 0, 0, min(width / zoom, overview.image.width), min(height / zoom, overview.image.height)
        return cls(overview.image.resize((width, height), Image.Resampling.BILINEAR, box), overview.downsample / zoom)

    @classmethod
    def blank(cls, layout: Layout) -> "Canvas":
        corner = np.minimum(layout.coords.min(axis=0), 0)
        extent = layout.coords.max(axis=0) + layout.size - corner
        downsample = extent.max() / SIDE_PX
        width, height = np.ceil(extent / downsample).astype(int).tolist()
        return cls(Image.new("RGB", (width, height), "white"), downsample, tuple(corner.tolist()))

    def overlay(self, layout: Layout, scores: Floats, colours: Pixels) -> Image.Image:
        """RGBA: each patch in its score's colour."""
        coords = layout.coords - self.corner
        return tinted(paint(self.image.size, coords, layout.size, self.downsample, scores, -1), colours)

    def left_out(self, section: Section) -> Image.Image:
        step = self.downsample / section.grid.side_level0
        return left_out_cells(section).transform(
            self.image.size, Image.Transform.AFFINE, (step, 0, 0, 0, step, 0), fillcolor=NOT_TISSUE
        )

    def under(self, overlay: Image.Image) -> Image.Image:
        picture = self.image.copy()
        picture.paste(overlay, mask=overlay)
        return picture


def image_bytes(image: Image.Image, kind: str) -> bytes:
    content = io.BytesIO()
    image.save(content, kind, compress_level=1, quality=88)
    return content.getvalue()


def tissue_picture(section: Section) -> Image.Image:
    canvas = Canvas.of_slide(section)
    return canvas.under(canvas.left_out(section))


@dataclass(frozen=True)
class Heatmap:
    """All that it takes to draw one, without the open slide."""

    canvas: Canvas
    layout: Layout
    scores: Floats
    colours: Pixels
    title: Sequence[str]

    def over_slide(self) -> Image.Image:
        return self.canvas.under(self.canvas.overlay(self.layout, self.scores, self.colours))

    def png(self) -> bytes:
        """With two lines of title and a colour bar from 0 to 1 below it."""
        width, top = self.canvas.image.size
        picture = Image.new("RGB", (max(width, 640), top + BAR_PX), "white")
        picture.paste(self.over_slide())
        bar = Image.fromarray(self.colours[None]).resize((400, 14))
        picture.paste(bar, (20, top + 54), bar)
        draw, font = ImageDraw.Draw(picture), ImageFont.load_default(15)
        draw.rectangle((19, top + 53, 420, top + 68), outline="grey")
        for number, line in enumerate(self.title):
            draw.text((20, top + 10 + 20 * number), " ".join(line.split()), "black", font)
        for value in (0, 0.25, 0.5, 0.75, 1):
            draw.text((20 + 400 * value, top + 72), f"{value:g}", "black", font, anchor="ma")
        return image_bytes(picture, "PNG")
