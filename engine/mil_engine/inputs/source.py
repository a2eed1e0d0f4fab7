"""A slide or feature file on disk: its names, its files, and how it is known again."""

import hashlib
import itertools
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from mil_engine.core.storage import digest

TIFF_SUFFIXES = (".ome.tiff", ".ome.tif", ".svs", ".tiff", ".tif", ".btf", ".qptiff")
READ_SUFFIXES = (*TIFF_SUFFIXES, ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi", ".dcm")
# These count as slides, so that each gets a result which says that it was not scored.
UNREAD_SUFFIXES = (".ome.zarr", ".zarr", ".isyntax", ".i2syntax", ".vsi", ".kfb", ".sdpc", ".tmap", ".nd2", ".lif")
SLIDE_SUFFIXES = (*READ_SUFFIXES, *UNREAD_SUFFIXES)
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")
FEATURE_SUFFIXES = (".h5", ".hdf5", ".pt", ".npy", ".npz")

NUMBER = re.compile(r"~(\d+)$")
WHOLE_BYTES, END_BYTES, SAMPLES, SAMPLE_BYTES = 4 << 20, 64 << 10, 32, 4096


def strip_suffixes(name: str) -> str:
    """A slide's id from a file name. Only known suffixes go, so `S1.2.svs` is `S1.2` and `a.tif.npy` is `a`."""
    for suffixes in (FEATURE_SUFFIXES, (*SLIDE_SUFFIXES, *PICTURE_SUFFIXES)):
        if suffix := next((s for s in suffixes if name.lower().endswith(s)), None):
            name = name[: -len(suffix)]
    return name


def numbered(name: str, start: int = 2) -> Iterator[str]:
    """The ids that slides of one name get."""
    yield name
    yield from (f"{name}~{number}" for number in itertools.count(start))


def as_text(path: Path | str) -> str:
    """Without the bytes that a file's name may hold and JSON may not."""
    return str(path).encode(errors="replace").decode()


def full_path(path: Path) -> Path:
    """Without `..`, and with the links after the last of those as they are."""
    parts = path.absolute().parts
    after = len(parts) - parts[::-1].index("..") if ".." in parts else 1
    return Path(*parts[:after]).resolve().joinpath(*parts[after:]) if after > 1 else path.absolute()


def _sampled_hash(path: Path) -> str:
    """Of a large file's size, its two ends, where slides keep their tables of tiles, and pieces in between."""
    size = path.stat().st_size
    pieces = [(0, size)]
    if size > WHOLE_BYTES:
        between = ((size * number // (SAMPLES + 1), SAMPLE_BYTES) for number in range(1, SAMPLES + 1))
        pieces = [(0, END_BYTES), *between, (size - END_BYTES, END_BYTES)]
    found = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start, length in pieces:
            file.seek(start)
            found.update(file.read(length))
    return found.hexdigest()


@dataclass(frozen=True)
class Source:
    slide_id: str
    """Its `name` or, if another slide has that, the name and a number: `HE~2`."""
    path: Path
    member: str | None = None
    """One slide inside an `.npz` of many."""
    series: tuple[Path, ...] = ()
    """The files of a DICOM series, of which `path` is the largest."""
    name: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or self.slide_id)

    @property
    def is_features(self) -> bool:
        return self.path.name.lower().endswith(FEATURE_SUFFIXES)

    @property
    def place(self) -> str:
        """Its path, as results record it."""
        return as_text(full_path(self.path))

    def absolute(self) -> Self:
        return replace(self, path=full_path(self.path), series=tuple(map(full_path, self.series)))

    def files(self) -> list[Path]:
        """Every file that the slide consists of."""
        suffix = self.path.suffix.lower()
        if suffix == ".mrxs":
            return [self.path, *sorted(self.path.with_suffix("").glob("*"))]
        if suffix in (".vms", ".vmu"):
            return sorted(path for path in self.path.parent.iterdir() if path.name.startswith(self.path.stem))
        return list(self.series or [self.path])

    def lies_within(self, folder: Path) -> bool:
        """Whether all its files do, after following links."""
        return all(path.resolve().is_relative_to(folder.resolve()) for path in self.files())

    def fingerprint(self) -> str:
        """Of its sizes and times. Empty while it cannot be seen."""
        try:
            return digest([(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self.files())])
        except OSError:
            return ""

    def state(self) -> str:
        """Unlike the fingerprint, it tells a new file from one of the same size and date. Empty if there is none."""
        try:
            stats = map(Path.stat, self.files())
            return digest(self.member, [(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in stats])[:16]
        except (OSError, ValueError):
            return ""

    def file_hash(self) -> str:
        """Of its bytes, header and label included. Empty while it cannot be read."""
        try:
            if self.member is not None:
                with zipfile.ZipFile(self.path) as archive:
                    stored = archive.getinfo(f"{self.member}.npy")
                return digest(stored.CRC, stored.file_size)
            return digest([_sampled_hash(path) for path in ([self.path] if self.series else self.files())])
        except (OSError, KeyError, zipfile.BadZipFile):
            return ""
