"""Which scan a file holds. A scan is its tissue's pixels: not a name, a time, a header or a label image."""

import math
import zlib
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from mil_engine.core.errors import InputError
from mil_engine.core.records import Record
from mil_engine.core.storage import digest
from mil_engine.inputs.discover import source_of
from mil_engine.inputs.series import uid_of
from mil_engine.inputs.slides.slide import open_slide
from mil_engine.inputs.source import Source

SPOTS, SPOT_BYTES = 16, 512
UNWRITTEN, BLANK = 0, 1  # in place of a spot's checksum


class Place(Record):
    """A file, and what it held when it was seen."""

    path: str
    name: str
    member: str | None = None
    content: str
    """The scan's hash. That of a feature file, or of a file that cannot be opened, is of its bytes."""
    header: str = ""
    """A hash of what else can change the answer, such as the scale. Empty unless it was opened as a slide."""
    mpp: float | None = None
    state: str = ""
    lineage: str = ""
    """What stays while it is written and renamed: a file's number, or a DICOM series' UID."""
    size: int = 0
    """Of all its files."""
    spots: tuple[int, ...] = ()
    """The main file's size, and checksums of spots along it."""

    def source(self) -> Source:
        """Whatever lies there now."""
        found = Source(self.name, Path(self.path), self.member)
        with suppress(OSError, ValueError):
            return replace(found, series=source_of(found.path).series)
        return found

    def is_there(self) -> bool:
        return bool(self.state) and self.source().state() == self.state


def _spots(path: Path, size: int) -> list[int]:
    """Spread over the first `size` bytes. The last one ends there."""
    found = []
    with path.open("rb", buffering=0) as file:
        for number in range(1, SPOTS + 1):
            file.seek(max(0, size * number // SPOTS - SPOT_BYTES))
            values = set(spot := file.read(min(size, SPOT_BYTES)))
            found.append(zlib.crc32(spot) if len(values) > 4 else BLANK if any(values) else UNWRITTEN)
    return found


def unopened(source: Source) -> Place:
    """As far as it is known without being read."""
    content = digest(source.place, source.member)
    place = Place(path=source.place, name=source.name, member=source.member, content=content, state=source.state())
    with suppress(OSError, ValueError):
        size = sum(path.stat().st_size for path in source.files())
        return place.model_copy(update={"size": size, "lineage": str(source.path.stat().st_ino or "")})
    return place


def identify(source: Source) -> Place:
    place, found = unopened(source), dict[str, object]()
    with suppress(OSError, ValueError):
        size = source.path.stat().st_size
        found["spots"] = (size, *_spots(source.path, size))
        if source.series:
            found["lineage"] = digest(uid_of(source.path))[:16]
    if not source.is_features:
        with suppress(InputError, OSError), closing(open_slide(source.path)) as slide:
            found["content"] = slide.pixel_hash()
            rest = source.file_hash() if source.series else slide.coarse_hash()  # a segmentation repeats DICOM's tags
            found["header"] = digest(
                list(slide.levels), slide.mpp, slide.magnification, slide.origin, list(slide.doubts), rest
            )[:16]
            found["mpp"] = slide.mpp[0] if slide.mpp and math.isfinite(slide.mpp[0]) else None
    if "content" not in found and place.size:
        found["content"] = source.file_hash() or place.content
    return place.model_copy(update=found)


def has_grown(before: Place, source: Source, now: Place) -> bool:
    """Whether `source` is what was being written then: what was there has stayed, and more has come."""
    path = Path(before.path) if Path(before.path) in source.absolute().files() else source.path
    with suppress(OSError, ValueError):
        size, *spots = before.spots
        pairs = list(zip(spots, _spots(path, size), strict=True))
        has_stayed = all(old in (UNWRITTEN, new) for old, new in pairs[:-1])  # a writer may still patch the end
        has_more = now.size > before.size or any(old == UNWRITTEN != new for old, new in pairs)
        return has_stayed and has_more and max(spots[:-1]) > BLANK
    return False
