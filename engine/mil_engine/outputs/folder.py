"""A slide's folder of outputs. `result.json` comes last, so it marks the rest as complete."""

import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

from mil_engine.core.storage import temporary_name, write_bytes
from mil_engine.inputs.features.bag import Layout
from mil_engine.inputs.source import Source, numbered
from mil_engine.outputs.shown import Shown
from mil_engine.scoring.result import RESULT_FILE


def _always(layout: Layout | None) -> bool:
    return True


def _in_pixels(layout: Layout | None) -> bool:
    return bool(layout and layout.in_pixels)


OME_TIFF, DICOM, VIEW, REPORT = "heatmap.ome.tif", "heatmap.dcm", "view.json", "report.html"
EXTRAS = OME_TIFF, DICOM
# Each file, what makes it from a `Shown`, and for which layouts. The makers are imported late, behind the first patch.
MAKERS: dict[str, tuple[str, Callable[[Layout | None], bool]]] = {
    "patches.csv": ("patch_table:patches_csv", _always),
    "heatmap.png": ("heatmap:heatmap_png", bool),
    "thumbnail.jpg": ("heatmap:thumbnail_jpg", bool),
    "patches.geojson": ("qupath:geojson", _in_pixels),
    OME_TIFF: ("ome:heatmap_ome_tiff", _in_pixels),
    DICOM: ("segmentation:heatmap_dcm", _in_pixels),
}
OUTPUTS = *MAKERS, VIEW, REPORT


@dataclass(frozen=True)
class Output:
    """Where results go."""

    folder: Path
    ome_tiff: bool = False
    redo: bool = False
    """Score again slides whose result there is current."""
    dicom: bool = False
    is_watched: bool = False
    """Whether a service keeps it, so that it will grow."""

    def __post_init__(self) -> None:
        if self.dicom and not find_spec("highdicom"):  # before any slide is scored
            raise ModuleNotFoundError("No module named 'highdicom'", name="highdicom")

    def extras(self, source: Source) -> set[str]:
        """The optional files that are asked for."""
        return {*[OME_TIFF] * self.ome_tiff, *[DICOM] * bool(self.dicom and source.series)}


def make_outputs(shown: Shown, extras: Collection[str]) -> dict[str, bytes]:
    from mil_engine.outputs.report import View, slide_report

    made = {
        name: resolve_name(f"{__package__}.{maker}")(shown)
        for name, (maker, fits) in MAKERS.items()
        if fits(shown.evidence.layout) and (name in extras or name not in EXTRAS)
    }
    view = View.of(shown)
    made |= {VIEW: view.model_dump_json().encode(), REPORT: slide_report(shown.result, view)}
    return {name: content for name, content in made.items() if content is not None}


def set_aside(folder: Path, title: str) -> None:
    """Keep a copy of the result and its outputs in `earlier/`, and take the result away."""
    names = [name for name in (*OUTPUTS, RESULT_FILE) if (folder / name).is_file()]
    kept = next(path for name in numbered(title) if not ((path := folder / "earlier" / name) / RESULT_FILE).exists())
    for name in names:
        write_bytes(kept / name, (folder / name).read_bytes())
    (folder / RESULT_FILE).unlink(missing_ok=True)


def replace_outputs(folder: Path, files: Mapping[str, bytes], keep_as: str = "") -> None:
    """Nothing is touched until all is on disk. Files that are not ours stay. `keep_as` sets the old ones aside."""
    staging = temporary_name(folder / RESULT_FILE)
    try:
        for name, content in files.items():
            write_bytes(staging / name, content)
        if keep_as:
            set_aside(folder, keep_as)
        for name in (*OUTPUTS, RESULT_FILE):
            if name in files:
                (staging / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
