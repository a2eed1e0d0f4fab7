"""From the paths a user gives to feature files, or to a mix of those and slides."""

import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mil_engine.core.errors import UsageError
from mil_engine.inputs.discover import Found, search, slides_at, source_of, sources_of, unique, walk
from mil_engine.inputs.source import FEATURE_SUFFIXES, SLIDE_SUFFIXES, Source, strip_suffixes

ONE_SLIDE_KEYS = {"features", "feats", "arr_0"}


def _sources(path: Path) -> list[Source]:
    """One source for a file, or one for each slide in an `.npz` that maps ids to features."""
    if path.suffix.lower() == ".npz":
        try:
            with zipfile.ZipFile(path) as archive:
                members = [name.removesuffix(".npy") for name in archive.namelist()]
        except Exception:  # reading it will say what is wrong
            members = []
        if members and not ONE_SLIDE_KEYS & set(members):
            names = [strip_suffixes(member.replace("\\", "/").rpartition("/")[2]).strip(".") for member in members]
            return [Source(name or "_", path, member) for name, member in zip(names, members, strict=True)]
    return [source_of(path)]


def _feature_files(folder: Path) -> list[Path]:
    """CLAM and TRIDENT keep bare coordinates in `patches/`, and CLAM a second copy of its features in `pt_files/`."""
    return [
        path
        for path in walk(folder, FEATURE_SUFFIXES)
        if (path.parent == folder or path.parent.name != "patches")
        and not (path.parent.name == "pt_files" and (folder / "h5_files" / f"{path.stem}.h5").exists())
    ]


def find_features(path: Path) -> list[Source]:
    files = _feature_files(path) if path.is_dir() else [path]
    if not files or not path.exists():
        raise UsageError(f"{path}: no feature files there; make them with `mil-train extract`")
    return unique(source for file in files for source in _sources(file))


def find_inputs(paths: Iterable[Path]) -> list[Source]:
    """The named files, and each named folder's slides or, if it has none, its feature files."""
    paths, sources = list(paths), []
    for path, named in zip(paths, sources_of(paths), strict=True):
        if not path.is_dir():
            sources += _sources(path) if named.is_features else [named]
        elif found := slides_at(path) or [source for file in _feature_files(path) for source in _sources(file)]:
            sources += found
        else:
            raise UsageError(f"{path}: no slides or feature files in this folder or below it; check the path")
    return unique(sources)


def inputs_around(paths: Iterable[Path]) -> Found:
    """What lies below the named folders, and beside the named files and of their kind. What is gone is left out."""
    around, beside = Found(), set()
    for path in paths:
        if path.is_dir():
            found = search(path, is_inbox=True)
            around.slides += found.slides or [source for file in _feature_files(path) for source in _sources(file)]
            around.passed_over += found.passed_over
        elif path.name.lower().endswith((*SLIDE_SUFFIXES, *FEATURE_SUFFIXES)) or path.is_file():
            beside.add((path.parent, FEATURE_SUFFIXES if Source("", path).is_features else SLIDE_SUFFIXES))
    for folder, suffixes in beside:
        with suppress(OSError):
            files = [path for path in folder.glob("[!.]*") if path.name.lower().endswith(suffixes) and path.is_file()]
            around.slides += find_inputs(files)
    return around
