"""The scan folder: the only place from which the service reads slides."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mil_engine.core.errors import InputError
from mil_engine.inputs.identity import Place, identify
from mil_engine.inputs.source import Source, as_text, full_path
from mil_engine.records.entry import Entry


class SlideGoneError(InputError):
    """A result's slide is not in the scan folder. The message is for the page."""


def is_inside(path: Path, folder: Path) -> bool:
    """After following links."""
    return path.resolve().is_relative_to(folder.resolve())


class ScanFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._was_mounted = full_path(path), os.path.ismount(path)

    @property
    def is_lost(self) -> bool:
        """A share that was unmounted leaves an empty folder."""
        return not os.access(self.path, os.R_OK) or (self._was_mounted and not os.path.ismount(self.path))

    def shortened(self, source: str) -> str:
        """A slide's path, from this folder on if it lies within."""
        return source.removeprefix(as_text(self.path).rstrip(os.sep) + os.sep)

    def at_places(self, entry: Entry) -> Iterator[tuple[Place, Source]]:
        """Whatever slides now lie where its scan was seen."""
        for place in reversed(entry.scan.places):
            with suppress(OSError, ValueError, RuntimeError):
                is_ours = is_inside(path := Path(place.path), self.path) and path.is_file()
                if is_ours and (source := place.source()).lies_within(self.path):
                    yield place, source

    def slide_of(self, entry: Entry) -> Source:
        """The very scan that was scored."""
        found = list(self.at_places(entry))
        for place, source in found:
            if source.state() == place.state or identify(source).content == entry.scan.content:
                return source
        if self.is_lost:
            raise SlideGoneError("The scan folder cannot be read.")
        if found:
            raise SlideGoneError("Another scan has taken this slide's place in the scan folder.")
        if not entry.place.path:
            raise SlideGoneError("This result is of an earlier version, and its slide has been moved away or changed.")
        if not Path(entry.place.path).is_relative_to(self.path):
            raise SlideGoneError("The slide lies outside the scan folder, so the service does not read it.")
        raise SlideGoneError("The slide has been moved away from the scan folder.")
