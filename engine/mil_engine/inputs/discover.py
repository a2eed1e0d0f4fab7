"""From the paths a user gives to slides with unique ids."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from mil_engine.core.errors import UsageError
from mil_engine.core.storage import digest
from mil_engine.inputs.series import Series, grouped, may_be_dicom, series_in
from mil_engine.inputs.source import (
    FEATURE_SUFFIXES,
    PICTURE_SUFFIXES,
    READ_SUFFIXES,
    SLIDE_SUFFIXES,
    Source,
    as_text,
    numbered,
    strip_suffixes,
)

log = logging.getLogger(__name__)

LARGE_BYTES = 10_000_000  # a file of no known kind may be a slide from this size
SYSTEM_FOLDERS = {"lost+found", "System Volume Information", "$RECYCLE.BIN", "@eaDir"}
OUR_MARKS = {"result.json", "manifest.json"}
OUR_PICTURES = {"heatmap.dcm", "heatmap.ome.tif", "heatmap.png", "thumbnail.jpg"}


def _named(name: str, path: Path, series: Series = ()) -> Source:
    slide_id = as_text(strip_suffixes(name))
    return Source(slide_id if slide_id.strip(".") else name, path, series=series)


def _of_series(series: Series, alone: bool) -> Source:
    """The largest file stands for a series, whatever other levels arrive."""
    largest = max(series, key=lambda path: path.stat().st_size)
    return _named(largest.absolute().parent.name if alone else largest.name, largest, series)


def sources_of(paths: Iterable[Path]) -> Iterator[Source]:
    """A file's id is its name. A DICOM series alone in its folder takes the folder's."""

    @cache
    def dicom_in(folder: Path) -> dict[Path, Source]:
        found = series_in(folder)
        return {path: _of_series(series, len(found) == 1) for series in found for path in series}

    for path in paths:
        is_candidate = may_be_dicom(path.name) and path.is_file()
        yield (dicom_in(path.parent).get(path) if is_candidate else None) or _named(path.name, path)


def source_of(path: Path) -> Source:
    return next(sources_of([path]))


def _listings(folder: Path, shut: list[Path]) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Each folder from `folder` down, with its folders and files, less hidden ones and our own pictures.

    `shut` gets the folders that are not entered, because they are links or cannot be read.
    """

    def refused(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError) and Path(error.filename) != folder:
            shut.append(Path(error.filename))

    for parent, folders, names in os.walk(folder, onerror=refused):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in SYSTEM_FOLDERS)
        yield Path(parent), folders, sorted(n for n in names if not n.startswith(".") and n not in OUR_PICTURES)
        shut += (path for name in folders if (path := Path(parent, name)).is_symlink())


def walk(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    for parent, _, names in _listings(folder, []):
        yield from (parent / name for name in names if name.lower().endswith(suffixes))


@dataclass
class Found:
    slides: list[Source] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)
    """Pictures, large files of no known kind, and folders that are links or cannot be read."""


def _may_show_tissue(path: Path) -> bool:
    with suppress(OSError):
        suffix = path.suffix.lower()
        return suffix in PICTURE_SUFFIXES or (suffix not in FEATURE_SUFFIXES and path.stat().st_size >= LARGE_BYTES)
    return False


def search(folder: Path, is_inbox: bool = False) -> Found:
    """An inbox gives its name to no DICOM series, since more will arrive."""
    found = Found()
    for parent, folders, names in _listings(folder, found.passed_over):
        whole = [name for name in folders if name.lower().endswith(".zarr")]
        files = [name for name in names if name.lower().endswith(SLIDE_SUFFIXES) and not may_be_dicom(name)]
        slides = [_named(name, parent / name) for name in (*files, *whole)]
        dicom = grouped(parent / name for name in names if may_be_dicom(name))
        with suppress(OSError):  # renamed since it was listed
            slides += [_of_series(each, len(dicom) == 1 and not (is_inbox and parent == folder)) for each in dicom]
        parts = {*whole, *(name[:-5] for name in files if name.lower().endswith(".mrxs"))}
        folders[:] = [name for name in folders if name not in parts]
        found.slides += slides
        if OUR_MARKS.isdisjoint(names) and parent.name != "tissue":
            others = set(names).difference(path.name for slide in slides for path in slide.files())
            found.passed_over += filter(_may_show_tissue, (parent / name for name in sorted(others)))
    return found


def name_passed_over(paths: Sequence[Path]) -> None:
    if paths:
        names = ", ".join(map(str, paths[:20])) + (f" and {len(paths) - 20} more" if len(paths) > 20 else "")
        log.warning("Passed over: %s. To score a linked folder, name it. For a PNG or JPEG, also give --mpp", names)


def slides_at(path: Path) -> list[Source]:
    found = Found([source_of(path)]) if path.suffix.lower() == ".zarr" else search(path)
    name_passed_over(found.passed_over)
    return found.slides


def unique(sources: Iterable[Source]) -> list[Source]:
    """Drop repeats of one file, and number the files of one name."""
    by_file: dict[tuple[Path, str | None], Source] = {}
    for source in sources:
        by_file.setdefault((source.path.resolve(), source.member), source)
    own_names = {source.name.casefold() for source in by_file.values()}
    ids: dict[str, Iterator[str]] = {}
    found = []
    for source in by_file.values():
        if source.name.casefold() in ids:
            free = (name for name in ids[source.name.casefold()] if name.casefold() not in own_names)
            found.append(replace(source, slide_id=next(free)))
        else:
            ids[source.name.casefold()] = numbered(source.name)
            found.append(source)
    return found


def find_slides(paths: Iterable[Path]) -> list[Source]:
    """The named files, and the slides below the named folders."""
    paths, sources = list(paths), []
    for path, named in zip(paths, sources_of(paths), strict=True):
        if not (found := slides_at(path) if path.is_dir() else [named]):
            raise UsageError(f"{path}: no slides in this folder or below it ({' '.join(READ_SUFFIXES[2:])})")
        sources += found
    return unique(sources)


def take_shard(sources: list[Source], index: int, count: int) -> list[Source]:
    """Share `index` of `count`, from 0. A slide's share depends on its name alone, so new files move no other."""
    return [source for source in sources if int(digest(source.name), 16) % count == index]
