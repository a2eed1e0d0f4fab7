"""A slide's folder of outputs. `result.json` goes first and comes last, so it marks the rest as complete."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mil_engine.backends.base import HeadOutputs
from mil_engine.core.storage import write_bytes, write_text
from mil_engine.core.timing import Seconds
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.task import Task
from mil_engine.outputs.pictures import Canvas, heatmap, image_bytes
from mil_engine.outputs.text import csv_text
from mil_engine.scoring.pipeline import Section
from mil_engine.scoring.result import RESULT_FILE, Result

OUTPUTS = ("patches.csv", "heatmap.png", "thumbnail.jpg", "patches.geojson", "heatmap.ome.tif", "report.html")
THUMBNAIL_PX = 160


@dataclass(frozen=True)
class Evidence:
    """What lies behind an answer. A feature file has no `section`, and may have no `layout`."""

    task: Task
    heads: HeadOutputs
    layout: Layout | None
    section: Section | None


def patches_csv(evidence: Evidence) -> str:
    heads, layout = evidence.heads, evidence.layout
    header = csv_text([["x", "y", "size", "attention", *(f"score_{name}" for name in evidence.task.scored)]])
    values = np.c_[heads.attention, heads.patch_scores]
    line = ",,"
    if layout and layout.in_pixels:
        values, line = np.c_[layout.coords, values], f"%d,%d,{layout.size}"
    line += ",%.7g" * (1 + len(evidence.task.scored)) + "\r\n"
    return header + (line * len(values)) % tuple(values.ravel().tolist())


def _files(result: Result, evidence: Evidence, ome_tiff: bool) -> dict[str, bytes]:
    # Imported here, where they no longer delay the first patch.
    from mil_engine.outputs.ome import heatmap_ome_tiff
    from mil_engine.outputs.qupath import geojson
    from mil_engine.outputs.report import MapView, slide_report

    files = {"patches.csv": patches_csv(evidence).encode()}
    layout, section, names = evidence.layout, evidence.section, evidence.task.scored
    view = None
    if layout:
        drawn = result.label if result.label in names else max(names, key=lambda name: result.probabilities[name])
        scores = evidence.heads.patch_scores[:, names.index(drawn)]
        canvas = Canvas.of_slide(section) if section else Canvas.blank(layout)
        review = " (needs review)" if result.quality.needs_review else ""
        picture = heatmap(canvas, layout, scores, f"Patch score for {drawn}. Label: {result.label}{review}")
        files["heatmap.png"] = image_bytes(picture, "PNG")
        picture = picture.crop((0, 0, *canvas.image.size))
        picture.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
        files["thumbnail.jpg"] = image_bytes(picture, "JPEG")
        view = MapView(canvas, layout, drawn, scores, section)
    if layout and layout.in_pixels:
        files["patches.geojson"] = geojson(result, layout, names, evidence.heads).encode()
        if ome_tiff:
            files["heatmap.ome.tif"] = heatmap_ome_tiff(result, layout, names, evidence.heads.patch_scores, section)
    files["report.html"] = slide_report(result, view).encode()
    return files


def write_outputs(folder: Path, result: Result, evidence: Evidence | None, seconds: Seconds, ome_tiff: bool) -> Result:
    """Replace the folder's outputs, leaving any other file in it alone. Returns `result` with its final timings."""
    with seconds.stage("write"):
        files = _files(result, evidence, ome_tiff) if evidence else {}
        for stale in [*(folder / name for name in (RESULT_FILE, *OUTPUTS)), *folder.glob(".*.partial")]:
            stale.unlink(missing_ok=True)
        try:
            for name, content in files.items():
                write_bytes(folder / name, content)
        except OSError:
            for name in files:
                (folder / name).unlink(missing_ok=True)
            raise
    result = result.model_copy(update={"seconds": seconds.with_total()})
    write_text(folder / RESULT_FILE, result.model_dump_json(indent=1))
    return result
