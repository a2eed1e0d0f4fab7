"""The one `Scorer`, behind the command, the watch folder, the service and the Python API."""

import logging
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Self

from mil_engine.backends.base import Progress, Runtime, no_progress
from mil_engine.core.errors import InputError, MilError, UsageError
from mil_engine.core.timing import Seconds
from mil_engine.inputs.discover import Source
from mil_engine.inputs.features.discover import find_inputs
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.outputs.folder import Output
from mil_engine.outputs.table import ResultsTable
from mil_engine.scoring.model import Model
from mil_engine.scoring.reading import Reading
from mil_engine.scoring.result import Result

log = logging.getLogger(__name__)

IN_FLIGHT = 3  # one slide opening, one in the model, one being written


class Scorer:
    """A loaded model. Use it in a `with` block, from any number of threads."""

    def __init__(
        self, model: Path | str | None = None, runtime: Runtime | None = None, options: SlideOptions | None = None
    ) -> None:
        self.options = options or SlideOptions()
        self.model = Model(model, runtime or Runtime())
        self.bundle, self.backend = self.model.bundle, self.model.backend
        self._pool = ThreadPoolExecutor(IN_FLIGHT, "mil-slide")
        self._device = threading.Lock()
        self._closing = threading.Event()

    def score(self, path: Path | str, out: Path | str | None = None) -> Result:
        """Score one slide or feature file, and write its outputs below `out` if given. See `Result.status`."""
        sources = find_inputs([Path(path)])
        if len(sources) != 1:
            raise UsageError(f"{path} holds {len(sources)} slides; use score_many")
        (result,) = self.score_sources(sources, Output(Path(out)) if out else None)
        return result

    def score_many(self, paths: Iterable[Path | str], out: Path | str | None = None) -> Iterator[Result]:
        """Score files and folders, yielding each slide's result in order and going on past bad ones."""
        return self.score_sources(find_inputs(map(Path, paths)), Output(Path(out)) if out else None)

    def score_sources(
        self, sources: Iterable[Source], output: Output | None, progress: Progress = no_progress
    ) -> Iterator[Result]:
        futures = [self.submit(source, output, progress) for source in sources]
        try:
            for future in futures:
                yield future.result()
        finally:
            for future in futures:
                future.cancel()
            if output:
                ResultsTable(output.folder).refresh()

    def submit(
        self, source: Source, output: Output | None, progress: Progress = no_progress, refusal: str = ""
    ) -> Future[Result]:
        """Queue a slide, or record a `refusal` as its result. `results.csv` is the caller's to refresh."""

        def unless_closing(done: int, total: int) -> None:
            if self._closing.is_set():
                raise CancelledError
            progress(done, total)

        return self._pool.submit(self._score, source, output, unless_closing, refusal)

    def failure(self, source: Source, error: BaseException) -> Result:
        return self.model.failure(Reading(source, self.options), error)

    def _score(self, source: Source, output: Output | None, progress: Progress, refusal: str) -> Result:
        model, seconds = self.model, Seconds()
        with closing(Reading(source, self.options)) as reading:
            earlier = output.stored(source.slide_id) if output else None
            if output and earlier and not refusal and output.is_current(earlier, model.blank(reading)):
                log.info("%s was scored already; --redo scores it again", source.slide_id)
                return earlier
            try:
                if refusal:
                    raise InputError(refusal)
                model.prepare(reading, seconds)
                with self._device:
                    result, evidence = model.answer(reading, seconds, progress)
                reading.require_unchanged()
            except (MilError, OSError, MemoryError) as error:
                result, evidence = model.failure(reading, error), None
            if not output or (earlier and not source.fingerprint()):  # a wrong path must not cost a slide its result
                return result
            try:
                return output.write(result, evidence, seconds)
            except OSError as error:
                cause = f"cannot write to {output.folder} ({error.strerror}); check its space and rights"
                return model.failure(reading, MilError(cause))

    def close(self) -> None:
        """Stop at the next batch, dropping unfinished slides, and give back the device."""
        if not self._closing.is_set():
            self._closing.set()
            self._pool.shutdown(cancel_futures=True)
            self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
