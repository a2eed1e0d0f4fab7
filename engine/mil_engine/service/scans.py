"""The scan folder: the only place from which the service reads slides."""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mil_engine.core.errors import InputError, UsageError
from mil_engine.inputs.discover import search, source_of
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.inputs.source import Source, as_text, strip_suffixes
from mil_engine.scoring.reading import Reading
from mil_engine.scoring.result import Result

LISTING_LASTS_S = 5


class SlideGoneError(InputError):
    """A result's slide is not in the scan folder. The message is for the page."""


def is_inside(path: Path, folder: Path) -> bool:
    """After following links."""
    return path.resolve().is_relative_to(folder.resolve())


def name_of(result: Result) -> str:
    """Its id without the number that tells it from a namesake."""
    path = Path(result.source)
    is_own = result.slide_id in (strip_suffixes(path.name), path.parent.name)
    return result.slide_id if is_own else re.sub(r"~\d+$", "", result.slide_id)


class ScanFolder:
    def __init__(
        self, path: Path, options: SlideOptions, twins: Callable[[Result], Sequence[Result]] = lambda _: ()
    ) -> None:
        """`twins` gives the other results of the same scan, by which a renamed slide is found."""
        self.twins = twins
        self.path, self._options, self._was_mounted = path, options, os.path.ismount(path)
        self._by_name: dict[str, list[Source]] = {}
        self._listed_at, self._listing = -float("inf"), threading.Lock()

    @property
    def is_lost(self) -> bool:
        """A share that was unmounted leaves an empty folder."""
        return not os.access(self.path, os.R_OK) or (self._was_mounted and not os.path.ismount(self.path))

    def shortened(self, source: str) -> str:
        """A result's path, from this folder on if it lies within."""
        return source.removeprefix(as_text(self.path.absolute()).rstrip(os.sep) + os.sep)

    def named(self, name: str) -> list[Source]:
        with self._listing:
            if time.monotonic() > self._listed_at + LISTING_LASTS_S:
                self._by_name = defaultdict(list)
                for source in search(self.path).slides:
                    self._by_name[source.name].append(source)
                self._listed_at = time.monotonic()
            return self._by_name.get(name, [])

    def at_its_path(self, result: Result) -> Source | None:
        """Whatever slide now lies where the result's did."""
        with suppress(OSError, ValueError, RuntimeError):
            if result.source and is_inside(path := Path(result.source), self.path) and path.is_file():
                source = replace(source_of(path), slide_id=name_of(result), name=name_of(result))
                return source if source.lies_within(self.path) else None
        return None

    def _candidates(self, result: Result) -> Iterator[Source]:
        for each in (result, *self.twins(result)):
            if source := self.at_its_path(each):
                yield source
            yield from (source for source in self.named(name_of(each)) if source.lies_within(self.path))

    def is_slide_of(self, source: Source, result: Result) -> bool:
        """Format 1 knows its slide only by size and time, and by the options, of which the scale is in the result."""
        if result.content_hash:
            return source.content() == result.content_hash
        given = (self._options, SlideOptions(), SlideOptions(mpp=result.mpp), SlideOptions(force_mpp=result.mpp))
        return any(Reading(source, each).stamp(result.backend, result.precision) == result.input_hash for each in given)

    def slide_of(self, result: Result) -> Source:
        """The very slide that was scored, also if it was moved within the folder, or renamed and scored again."""
        with suppress(OSError, UsageError):
            if found := next((each for each in self._candidates(result) if self.is_slide_of(each, result)), None):
                return found
        if self.is_lost:
            raise SlideGoneError("The scan folder cannot be read.")
        if self.at_its_path(result):
            raise SlideGoneError("Another scan has taken this slide's place in the scan folder.")
        if not result.source:
            raise SlideGoneError("This result is of an earlier version, and its slide has been moved away or changed.")
        if not Path(result.source).is_relative_to(self.path.absolute()):
            raise SlideGoneError("The slide lies outside the scan folder, so the service does not read it.")
        raise SlideGoneError("The slide has been moved away from the scan folder.")
