"""A slide's folder of outputs. `result.json` goes first and comes last, so it marks the rest as complete."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Self

from mil_engine.core.storage import write_bytes, write_text
from mil_engine.core.timing import Seconds
from mil_engine.inputs.features.bag import Layout
from mil_engine.outputs.shown import Shown
from mil_engine.scoring.model import Evidence
from mil_engine.scoring.result import RESULT_FILE, Result


def _always(layout: Layout | None) -> bool:
    return True


def _in_pixels(layout: Layout | None) -> bool:
    return bool(layout and layout.in_pixels)


OME_TIFF = "heatmap.ome.tif"
# Each file, what makes it from a `Shown`, and for which layouts. The makers are imported late, behind the first patch.
OUTPUTS: dict[str, tuple[str, Callable[[Layout | None], bool]]] = {
    "patches.csv": ("patch_table:patches_csv", _always),
    "heatmap.png": ("heatmap:heatmap_png", bool),
    "thumbnail.jpg": ("heatmap:thumbnail_jpg", bool),
    "patches.geojson": ("qupath:geojson", _in_pixels),
    OME_TIFF: ("ome:heatmap_ome_tiff", _in_pixels),
    "report.html": ("report:slide_report", _always),
}


@dataclass(frozen=True)
class Output:
    """Where results go."""

    folder: Path
    ome_tiff: bool = False
    redo: bool = False
    """Score again slides whose result there is current."""

    def split(self, models: Sequence[str]) -> list[Self]:
        """Several models get a folder each, by their names."""
        return [replace(self, folder=self.folder / name) for name in models] if len(models) > 1 else [self]

    def stored(self, slide_id: str) -> Result | None:
        return Result.stored(self.folder / slide_id)

    def is_current(self, earlier: Result, now: Result) -> bool:
        """Failures are always tried again."""
        wants_more = self.ome_tiff and not (self.folder / now.slide_id / OME_TIFF).exists()
        deciding = {"slide_id", "model_hash", "input_hash"}
        unchanged = earlier.model_dump(include=deciding) == now.model_dump(include=deciding)
        return unchanged and earlier.status != "error" and not self.redo and not wants_more

    def _files(self, shown: Shown) -> dict[str, bytes]:
        return {
            name: resolve_name(f"{__package__}.{maker}")(shown)
            for name, (maker, fits) in OUTPUTS.items()
            if fits(shown.evidence.layout) and (name != OME_TIFF or self.ome_tiff)
        }

    def write(self, result: Result, evidence: Evidence | None, seconds: Seconds) -> Result:
        """Replace the slide's outputs, leaving any other file alone. Returns `result` with its final timings."""
        folder = self.folder / result.slide_id
        with seconds.stage("write"):
            files = self._files(Shown(result, evidence)) if evidence else {}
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
