"""Which slide has which id in a folder of features, so that none takes another's place."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from mil_engine.inputs.features.bag import Origin
from mil_engine.inputs.features.files import origin_of
from mil_engine.inputs.source import numbered
from mil_engine.records.scan import HIDDEN


class FeatureIds:
    """Each file is read once, however many slides share a name."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._taken: dict[str, dict[str, str]] = {}
        """For each name, the ids by their slide's hash."""

    def find(self, origin: Origin, may_replace: Callable[[Path], bool]) -> str:
        """The id that holds this scan, or else the first free one. `may_replace` judges files that name no slide."""
        with self._lock:
            taken = self._taken.setdefault(origin.name, {})
            known = {*taken.values()}
            for slide_id in (each for each in numbered(origin.name) if each not in known):
                if found := taken.get(origin.pixels) or taken.get(origin.content):
                    return found
                if stored := origin_of(path := self._folder / f"{slide_id}.h5"):
                    taken.setdefault(stored.pixels or stored.content, slide_id)
                elif not path.exists() or may_replace(path):
                    break
            return slide_id

    @contextmanager
    def writing(self, origin: Origin, may_replace: Callable[[Path], bool]) -> Iterator[str]:
        """No other process takes an id meanwhile."""
        with FileLock(self._folder / HIDDEN / "features.lock"):
            yield self.find(origin, may_replace)
