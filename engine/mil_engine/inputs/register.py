"""Which slide has which id in a folder of results or features, so that none takes another's place."""

import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from mil_engine.core.storage import digest
from mil_engine.inputs.source import Source

log = logging.getLogger(__name__)

FOLDER = ".slidemil"
NUMBER = re.compile(r"(~\d+)+$")


def numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}~{number}" for number in itertools.count(2))


def namesakes(sources: Sequence[Source]) -> list[Source]:
    counts = Counter(source.name.casefold() for source in sources)
    return [source for source in sources if counts[source.name.casefold()] > 1]


def name_lock(folder: Path, name: str) -> FileLock:
    """Held by whoever writes in `folder` under that name, numbered or not."""
    (folder / FOLDER).mkdir(parents=True, exist_ok=True)
    return FileLock(folder / FOLDER / f"{digest(NUMBER.sub('', name).casefold())[:1]}.lock")


@dataclass(frozen=True)
class Holder:
    """The slide that has an id. Until it is finished, a newer file at its path may take over: it was half copied."""

    content: str
    place: str = ""
    finished: bool = True


STRANGER = Holder("unknown")


@dataclass(frozen=True)
class Entry:
    slide_id: str
    superseded: list[str]
    """Other ids, under which unfinished states of the same file failed."""


class Register:
    """For one slide. What is stored is the record; a claim file stands in while there is nothing stored yet."""

    def __init__(self, folder: Path, source: Source, content: str, stored: Callable[[str], Holder | None]) -> None:
        self._folder, self._source, self._content, self._stored = folder / FOLDER, source, content, stored

    def _claim_file(self, slide_id: str) -> Path:
        return self._folder / f"{digest(slide_id.casefold())[:32]}.json"

    def _holder(self, slide_id: str) -> Holder | None:
        holder = self._stored(slide_id)
        if not (holder and holder.finished):
            with suppress(OSError, ValueError, TypeError):
                content, place = json.loads(self._claim_file(slide_id).read_bytes())
                return Holder(content, place, finished=False)
        return holder

    def find(self) -> Entry:
        """The id that holds this content, else one that its file holds unfinished, else the first free one."""
        same, unfinished = [], []
        for slide_id in numbered(self._source.name):
            if not (holder := self._holder(slide_id)):
                break
            if holder.content == self._content:
                same.append(slide_id)
            elif not holder.finished and holder.place == self._source.place:
                unfinished.append(slide_id)
        chosen = [*same, *unfinished, slide_id][0]
        return Entry(chosen, [other for other in unfinished if other != chosen])

    def _lock(self) -> FileLock:
        return name_lock(self._folder.parent, self._source.name)

    def claim(self) -> str:
        """Reserve the id before the work."""
        with self._lock():
            slide_id = self.find().slide_id
            if not ((holder := self._stored(slide_id)) and holder.finished):
                self._claim_file(slide_id).write_text(json.dumps([self._content, self._source.place]))
        return slide_id

    @contextmanager
    def writing(self) -> Iterator[Entry]:
        """No other process writes under this name meanwhile."""
        with self._lock():
            entry = self.find()
            yield entry
            for slide_id in (entry.slide_id, *entry.superseded):
                self._claim_file(slide_id).unlink(missing_ok=True)
        if entry.slide_id != self._source.name:
            log.info("%s is stored as %s, since its name is taken", self._source.path, entry.slide_id)
