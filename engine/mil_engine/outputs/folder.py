"""A slide's folder of outputs. `result.json` comes last, so it marks the rest as complete."""

import fnmatch
import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Self

from mil_engine.core.errors import UsageError
from mil_engine.core.storage import digest, temporary_name, write_bytes, write_text
from mil_engine.core.threads import MayStop, never_stop
from mil_engine.core.timing import Seconds
from mil_engine.inputs.features.bag import Layout
from mil_engine.inputs.register import FOLDER, STRANGER, Holder, Register, name_lock
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.outputs.case_table import CASES
from mil_engine.outputs.shown import Shown
from mil_engine.outputs.table import TABLE
from mil_engine.scoring.model import Evidence
from mil_engine.scoring.reading import Reading
from mil_engine.scoring.result import RESULT_FILE, Result


def _always(layout: Layout | None) -> bool:
    return True


def _in_pixels(layout: Layout | None) -> bool:
    return bool(layout and layout.in_pixels)


OME_TIFF, DICOM = "heatmap.ome.tif", "heatmap.dcm"
STAGING = ".*.partial"  # left by a writer that was killed
# Each file, what makes it from a `Shown`, and for which layouts. The makers are imported late, behind the first patch.
OUTPUTS: dict[str, tuple[str, Callable[[Layout | None], bool]]] = {
    "patches.csv": ("patch_table:patches_csv", _always),
    "heatmap.png": ("heatmap:heatmap_png", bool),
    "thumbnail.jpg": ("heatmap:thumbnail_jpg", bool),
    "patches.geojson": ("qupath:geojson", _in_pixels),
    OME_TIFF: ("ome:heatmap_ome_tiff", _in_pixels),
    DICOM: ("segmentation:heatmap_dcm", _in_pixels),
    "report.html": ("report:slide_report", _always),
}


def _clear_staging(folder: Path) -> None:
    for stale in folder.glob(STAGING):
        if stale.is_dir():
            shutil.rmtree(stale)
        else:
            stale.unlink()


def _supersedes(result: Result, earlier: Result) -> bool:
    is_alike = (earlier.model_hash, earlier.mpp) == (result.model_hash, result.mpp)
    return is_alike and not result.promises_less_than(earlier)


def _set_aside(folder: Path, earlier: Result) -> None:
    """Keep another model's answer, one at another scale, or one from more patches, in `earlier/`."""
    how = digest(earlier.mpp, earlier.promise_mm) if earlier.promise_mm else digest(earlier.mpp)
    kept = folder / "earlier" / f"{earlier.model_hash[:12]}-{how[:4]}"
    kept.mkdir(parents=True, exist_ok=True)
    for name in (*OUTPUTS, RESULT_FILE):
        if (folder / name).exists():
            write_bytes(kept / name, (folder / name).read_bytes())
    (folder / RESULT_FILE).unlink()


@dataclass(frozen=True)
class Output:
    """Where results go."""

    folder: Path
    ome_tiff: bool = False
    redo: bool = False
    """Score again slides whose result there is current."""
    dicom: bool = False

    def __post_init__(self) -> None:
        if self.dicom and not find_spec("highdicom"):  # before any slide is scored
            raise ModuleNotFoundError("No module named 'highdicom'", name="highdicom")

    def split(self, models: Sequence[str]) -> list[Self]:
        """Several models get a folder each, by their names."""
        return [replace(self, folder=self.folder / name) for name in models] if len(models) > 1 else [self]

    def stored(self, slide_id: str) -> Result | None:
        return Result.stored(self.folder / slide_id)

    def _scale_file(self, content: str) -> Path:
        return self.folder / FOLDER / "scales" / f"{digest(content)[:32]}.json"

    def set_scale(self, content: str, mpp: float) -> None:
        """From now on, the slide of that content is scored at `mpp` into this folder, whatever it or an option says."""
        SlideOptions(force_mpp=mpp)
        write_text(self._scale_file(content), json.dumps(mpp))

    def scale(self, content: str) -> float | None:
        try:
            return SlideOptions(force_mpp=float(self._scale_file(content).read_text())).force_mpp
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, UsageError) as error:
            raise UsageError(f"{self._scale_file(content)}: damaged; delete it, and enter the µm/px again") from error

    def _unwanted(self, reading: Reading) -> set[str]:
        return {*[OME_TIFF] * (not self.ome_tiff), *[DICOM] * (not (self.dicom and reading.source.series))}

    def _register(self, reading: Reading) -> Register:
        def holder(slide_id: str) -> Holder | None:
            folder, result = self.folder / slide_id, self.stored(slide_id)
            if not result:
                is_taken = slide_id.casefold() in (TABLE, CASES) or folder.is_file() or (folder / RESULT_FILE).exists()
                has_users_files = any((folder / name).exists() for name in OUTPUTS) and not any(folder.glob(STAGING))
                return STRANGER if is_taken or has_users_files else None
            if result.format_version > 1:
                return Holder(result.content_hash, result.source, result.status != "error")
            if result.input_hash == reading.stamp(result.backend, result.precision) or result.status == "error":
                return Holder(reading.content, reading.source.place, result.status != "error")
            return STRANGER

        return Register(self.folder, reading.source, reading.content, holder)

    def claim(self, reading: Reading) -> str:
        """The id that its result will have."""
        return self._register(reading).claim()

    def current(self, reading: Reading, now: Result) -> Result | None:
        """The stored result, if it is of the same input and promises as much. Failures are always tried again."""
        entry = self._register(reading).find()
        earlier = self.stored(entry.slide_id)
        if not earlier or earlier.status == "error" or self.redo or entry.superseded:
            return None
        asked = {OME_TIFF, DICOM} - self._unwanted(reading)
        wants_more = not all((self.folder / entry.slide_id / name).exists() for name in asked)
        is_same = (earlier.model_hash, earlier.input_hash) == (now.model_hash, now.input_hash)
        return earlier if is_same and not (wants_more or earlier.promises_less_than(now)) else None

    def _files(self, reading: Reading, result: Result, evidence: Evidence) -> dict[str, bytes]:
        shown, unwanted = Shown(result, evidence, reading.source.series), self._unwanted(reading)
        made = {
            name: resolve_name(f"{__package__}.{maker}")(shown)
            for name, (maker, fits) in OUTPUTS.items()
            if fits(evidence.layout) and name not in unwanted
        }
        return {name: content for name, content in made.items() if content is not None}

    def sweep(self, may_stop: MayStop = never_stop) -> None:
        """Remove what killed writers left. Among outputs that have no result yet it stays, to mark them as ours."""
        for folder in self.folder.glob("[!.]*"):
            may_stop()
            with suppress(OSError):
                if not folder.is_symlink() and fnmatch.filter(os.listdir(folder), STAGING):  # noqa: PTH208
                    with name_lock(self.folder, folder.name):
                        if (folder / RESULT_FILE).exists() or not any((folder / name).exists() for name in OUTPUTS):
                            _clear_staging(folder)

    def _replace(
        self, reading: Reading, result: Result, evidence: Evidence | None, seconds: Seconds, earlier: Result | None
    ) -> Result:
        """Nothing is touched until all is on disk. Files that are not ours stay."""
        folder = self.folder / result.slide_id
        folder.mkdir(exist_ok=True)
        _clear_staging(folder)
        staging = temporary_name(folder / RESULT_FILE)
        try:
            with seconds.stage("write"):
                for name, content in (files := self._files(reading, result, evidence) if evidence else {}).items():
                    write_bytes(staging / name, content)
            result = result.model_copy(update={"seconds": seconds.with_total()})
            write_text(staging / RESULT_FILE, result.model_dump_json(indent=1))
            if earlier and earlier.label and not _supersedes(result, earlier):
                _set_aside(folder, earlier)
            for name in OUTPUTS:
                if name in files:
                    (staging / name).replace(folder / name)
                else:
                    (folder / name).unlink(missing_ok=True)
            (staging / RESULT_FILE).replace(folder / RESULT_FILE)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return result

    def write(self, reading: Reading, result: Result, evidence: Evidence | None, seconds: Seconds) -> Result:
        """Returns `result` with its final id and timings. A failure never takes the place of an answer."""
        if not result.label and (reading.has_changed() or (not reading.content and self.stored(result.slide_id))):
            return result  # it is of no slide that is there now
        with self._register(reading).writing() as entry:
            result, earlier = result.model_copy(update={"slide_id": entry.slide_id}), self.stored(entry.slide_id)
            if earlier and earlier.label and not result.label:
                return result.model_copy(update={"message": f"{result.message}; its earlier result is kept"})
            result = self._replace(reading, result, evidence, seconds, earlier)
            for slide_id in entry.superseded:
                with suppress(OSError):
                    _clear_staging(self.folder / slide_id)
                    (self.folder / slide_id / RESULT_FILE).unlink()
                    (self.folder / slide_id).rmdir()
        return result
