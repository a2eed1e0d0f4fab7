"""`report.html` of a slide: one offline page with the answer and the evidence."""

import re
from functools import cache
from pathlib import Path

from PIL import Image

from mil_engine.model.task import HOT
from mil_engine.outputs.pictures import GLOW, image_bytes
from mil_engine.outputs.scene import Scene, data_uri, scene_of
from mil_engine.outputs.shown import Shown
from mil_engine.outputs.text import render
from mil_engine.scoring.result import Result

REPORT = "report.html"
SCENE = re.compile(rb'<script id="scene" type="application/json">([^<]*)</script>')


@cache
def _colour_bar() -> str:
    return data_uri(image_bytes(Image.fromarray(GLOW[None]), "png"), "png")


def slide_page(template: str, result: Result, scene: Scene | None, **more: object) -> str:
    """`template` is `slide.html`, or extends it."""
    return render("mil_engine", template, result=result, scene=scene, hot=HOT, colour_bar=_colour_bar(), **more)


def slide_report(shown: Shown) -> bytes:
    scene = scene_of(shown) if shown.evidence.layout else None
    return slide_page("slide.html", shown.result, scene, card=shown.evidence.card).encode()


def stored_scene(report: Path) -> Scene | None:
    """A report of format 1 has none."""
    found = SCENE.search(report.read_bytes())
    return Scene.model_validate_json(found[1]) if found else None
