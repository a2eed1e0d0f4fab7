"""`report.html` of a slide: one offline page with the answer and the evidence."""

import base64
from typing import Any

import numpy as np
from PIL import Image

from mil_engine.outputs.pictures import COLOURS, OPACITY, image_bytes
from mil_engine.outputs.shown import Shown
from mil_engine.outputs.text import render
from mil_engine.patching.patches import Patches
from mil_engine.patching.reader import read_batches
from mil_engine.scoring.pipeline import Section

TOP_PATCHES = 8
MAX_PATCH_PX = 1024


def _uri(image: Image.Image, kind: str) -> str:
    return f"data:image/{kind.lower()};base64,{base64.b64encode(image_bytes(image, kind)).decode()}"


def _top_patches(view: Shown, section: Section) -> list[dict[str, Any]]:
    """From level 0, unless a patch is too large there. One that is damaged at that level is left out."""
    order = np.argsort(-view.scores, kind="stable")[:TOP_PATCHES]
    coords, side = view.layout.coords[order], view.layout.size
    if section.grid.level.index and side <= MAX_PATCH_PX:
        patches = Patches(section.slide.tiles(section.slide.levels[0], side), coords, side, side, "bilinear")
    else:
        side = section.grid.side
        corners = np.rint(coords / section.grid.side_level0).astype(np.int64) * side
        patches = Patches(section.patches.tiles, corners, side, min(side, MAX_PATCH_PX), "bilinear")
    pixels = np.concatenate(list(read_batches(patches, TOP_PATCHES)))
    return [
        {"image": _uri(Image.fromarray(patch), "JPEG"), "x": x, "y": y, "score": score}
        for patch, (x, y), score, damaged in zip(
            pixels, coords.tolist(), view.scores[order], patches.damaged(), strict=True
        )
        if not damaged
    ]


def slide_report(view: Shown) -> bytes:
    shown = None
    if view.evidence.layout:
        canvas, section = view.canvas, view.evidence.section
        shown = {
            "name": view.drawn,
            "slide": _uri(canvas.image, "JPEG"),
            "scores": _uri(canvas.overlay(view.layout, view.scores), "PNG"),
            "left_out": section and _uri(canvas.left_out(section), "PNG"),
            "top": _top_patches(view, section) if section else [],
            "size": canvas.image.size,
            "downsample": canvas.downsample,
            "opacity": OPACITY,
            "scale": _uri(Image.fromarray(COLOURS[None]), "PNG"),
        }
    return render("mil_engine", "slide.html", result=view.result, map=shown).encode()
