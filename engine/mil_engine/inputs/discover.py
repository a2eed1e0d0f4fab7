"""From the paths a user gives to slides with unique ids."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from mil_engine.core.errors import UsageError
from mil_engine.core.storage import digest

SLIDE_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".svs", ".tiff", ".tif", ".btf", ".ndpi", ".mrxs"),
    *(".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi", ".dcm"),
)
FEATURE_SUFFIXES = (".h5", ".hdf5", ".pt", ".npy", ".npz")


def strip_suffixes(name: str) -> str:
    """A slide's id from a file name. Only known suffixes go, so `S1.2.svs` is `S1.2` and `a.tif.npy` is `a`."""
    for suffixes in (FEATURE_SUFFIXES, SLIDE_SUFFIXES):
        if suffix := next((s for s in suffixes if name.lower().endswith(s)), None):
            name = name[: -len(suffix)]
    return name


@dataclass(frozen=True)
class Source:
    """A slide or a feature file. `member` names one slide inside an `.npz` of many."""

    slide_id: str
    path: Path
    member: str | None = None

    @property
    def is_features(self) -> bool:
        return self.path.name.lower().endswith(FEATURE_SUFFIXES)

    def files(self) -> list[Path]:
        """Every file that the slide consists of."""
        suffix = self.path.suffix.lower()
        if suffix == ".dcm":
            return dicom_series(self.path)
        if suffix == ".mrxs":
            return [self.path, *sorted(self.path.with_suffix("").glob("*"))]
        if suffix in (".vms", ".vmu"):
            return sorted(path for path in self.path.parent.iterdir() if path.name.startswith(self.path.stem))
        return [self.path]

    def lies_within(self, folder: Path) -> bool:
        """Whether all its files do, after following links."""
        return all(path.resolve().is_relative_to(folder.resolve()) for path in self.files())

    def fingerprint(self) -> str:
        """Changes when the slide does. Empty while it cannot be seen."""
        try:
            return digest([(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self.files())])
        except OSError:
            return ""


@lru_cache(maxsize=100_000)
def _series_uid(path: Path, modified: int, size: int) -> str:
    import pydicom

    try:
        return str(pydicom.dcmread(path, stop_before_pixels=True).SeriesInstanceUID)
    except Exception:  # it then stands alone, and opening it says what is wrong
        return str(path)


def _dicom_groups(folder: Path) -> list[list[Path]]:
    groups: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() == ".dcm" and not path.name.startswith("."):
            stat = path.stat()
            groups.setdefault(_series_uid(path, stat.st_mtime_ns, stat.st_size), []).append(path)
    return list(groups.values())


def dicom_series(path: Path) -> list[Path]:
    """The files beside `path` that belong to its series."""
    return next((group for group in _dicom_groups(path.parent) if path in group), [path])


def source_of(path: Path) -> Source:
    """A file's id is its name. A DICOM series alone in its folder takes the folder's; else its first file's."""
    name = path.name
    if path.suffix.lower() == ".dcm" and path.is_file():
        path = dicom_series(path)[0]
        name = path.absolute().parent.name if len(_dicom_groups(path.parent)) == 1 else path.name
    slide_id = strip_suffixes(name).encode(errors="replace").decode()
    return Source(slide_id if slide_id.strip(".") else name, path)


def walk(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Matching files below `folder`, without hidden ones and without our own heatmaps."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(suffixes) and not name.startswith(".") and name != "heatmap.ome.tif":
                yield Path(parent, name)


def unique(sources: Iterable[Source]) -> list[Source]:
    """Drop repeats of one file. Two files with one id are an error, since their outputs would collide."""
    by_id: dict[str, Source] = {}
    for source in sources:
        first = by_id.setdefault(source.slide_id.casefold(), source)
        if first.member != source.member or first.path.resolve() != source.path.resolve():
            raise UsageError(f"{first.path} and {source.path} have the same id, {source.slide_id}; rename one")
    return list(by_id.values())


def find_slides(paths: Iterable[Path]) -> list[Source]:
    """The named files, and the slides below the named folders."""
    sources: list[Source] = []
    for path in paths:
        found = list(walk(path, SLIDE_SUFFIXES)) if path.is_dir() else [path]
        if not found:
            raise UsageError(f"{path}: no slides in this folder or below it ({' '.join(SLIDE_SUFFIXES[2:])})")
        sources += map(source_of, found)
    return unique(sources)


def take_shard(sources: list[Source], index: int, count: int) -> list[Source]:
    """Share `index` of `count`, from 0. A slide's share depends on its id alone, so new files move no other."""
    return [source for source in sources if int(digest(source.slide_id), 16) % count == index]
