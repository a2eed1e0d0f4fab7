"""`report.html` of a slide: one offline page with the answer and the evidence."""

from functools import cache
from typing import Literal, Self

from PIL import Image

from mil_engine.core.records import Record
from mil_engine.model.task import HOT
from mil_engine.outputs.pictures import GLOW, image_bytes
from mil_engine.outputs.scene import Scene, data_uri, scene_of
from mil_engine.outputs.shown import Shown
from mil_engine.outputs.text import render
from mil_engine.scoring.result import Result


class View(Record):
    """`view.json`: what a slide's page shows beside the answer, so that it can be made again after a review."""

    format_version: Literal[1] = 1
    scene: Scene | None = None
    card: list[tuple[str, str]] = []

    @classmethod
    def of(cls, shown: Shown) -> Self:
        return cls(scene=scene_of(shown) if shown.evidence.layout else None, card=list(shown.evidence.card))


@cache
def _colour_bar() -> str:
    return data_uri(image_bytes(Image.fromarray(GLOW[None]), "png"), "png")


def slide_page(template: str, result: Result, view: View, **more: object) -> str:
    """`template` is `slide.html`, or extends it."""
    values = {"scene": view.scene, "card": view.card, "hot": HOT, "colour_bar": _colour_bar()}
    return render("mil_engine", template, result=result, standing=result.standing, **values, **more)


def slide_report(result: Result, view: View) -> bytes:
    return slide_page("slide.html", result, view).encode()
