"""Telling DICOM files from others, and which of them make one slide."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

Series = tuple[Path, ...]


def may_be_dicom(name: str) -> bool:
    """Archives and scanners write `.dcm`, no suffix, or a UID."""
    suffix = name.rpartition(".")[2].lower() if "." in name else ""
    return (suffix in ("dcm", "") or suffix.isdigit()) and name.upper() != "DICOMDIR" and not name.startswith(".")


@lru_cache(maxsize=200_000)
def _series_uid(path: Path, state: tuple[int, ...]) -> str | None:
    """None if it is no DICOM file."""
    with path.open("rb") as file:
        if file.read(132)[128:] != b"DICM" and path.suffix.lower() != ".dcm":
            return None
    from pydicom.filereader import read_partial

    try:
        with path.open("rb") as file:
            return str(read_partial(file, lambda tag, *_: tag.group > 0x20).SeriesInstanceUID)
    except Exception:  # it then stands alone, and opening it says what is wrong
        return str(path)


def grouped(paths: Iterable[Path]) -> list[Series]:
    """The DICOM files among one folder's `paths`."""
    groups: dict[str, list[Path]] = {}
    for path in sorted(paths):
        with suppress(OSError):  # a folder, or renamed since it was listed
            if path.is_file() and (uid := uid_of(path)):
                groups.setdefault(uid, []).append(path)
    return list(map(tuple, groups.values()))


def uid_of(path: Path) -> str | None:
    """That of its series. None if it is no DICOM file."""
    stat = path.stat()
    return _series_uid(path, (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def series_in(folder: Path) -> list[Series]:
    return grouped(folder / name for name in os.listdir(folder) if may_be_dicom(name))  # noqa: PTH208


def series_of(path: Path) -> Series:
    """The files beside `path` that belong to its series. Empty if it is no DICOM file."""
    if not (may_be_dicom(path.name) and path.is_file()):
        return ()
    return next((series for series in series_in(path.parent) if path in series), ())
