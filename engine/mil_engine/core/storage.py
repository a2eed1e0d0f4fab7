"""Writing files so that a crash leaves the old one or the new one, and knowing them again."""

import hashlib
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from mil_engine.core.errors import MilError

log = logging.getLogger(__name__)

PARTIAL = ".*.partial"  # what a killed writer leaves


def temporary_name(path: Path) -> Path:
    """A hidden sibling of `path`, which no search for inputs or finished outputs picks up."""
    return path.with_name(f".{uuid.uuid4().hex}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = temporary_name(path)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def clear_partial(folder: Path) -> None:
    """Call it only while no other writer can be at work there."""
    for stale in folder.glob(PARTIAL):
        if stale.is_dir():
            shutil.rmtree(stale)
        else:
            stale.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*parts: object) -> str:
    """A hash of values whose `repr` is stable, for cache keys and change detection."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def cache_dir() -> Path:
    return Path(os.environ.get("MIL_CACHE") or user_cache_path("slidemil"))


def write_cached(path: Path, content: bytes) -> None:
    """With its checksum. It can be made again, so a failure is only said."""
    try:
        write_bytes(path, hashlib.sha256(content).digest() + content)
    except OSError as error:
        log.warning("Cannot write to %s (%s), so each start is slow; set MIL_CACHE", path.parent, error.strerror)


def read_cached(path: Path) -> bytes | None:
    """What `write_cached` wrote, if that is there and intact."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return content if hashlib.sha256(content := stored[32:]).digest() == stored[:32] else None


def require_version(found: object, supported: int, path: Path, error: type[MilError]) -> None:
    if not isinstance(found, int):
        raise error(f"{path}: no format_version, so SlideMIL did not write it; check the path")
    if found > supported:
        raise error(f"{path}: format version {found} is newer than this program reads ({supported}); upgrade SlideMIL")
