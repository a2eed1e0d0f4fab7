"""The one `Scorer`, behind the command, the watch folder, the service and the Python API."""

import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from mil_engine.backends.base import Progress, Runtime, no_progress
from mil_engine.cohort.grouping import Grouping
from mil_engine.core.errors import DeviceLostError, MilError, UsageError
from mil_engine.core.threads import Closing
from mil_engine.core.timing import Seconds
from mil_engine.inputs.features.discover import find_inputs
from mil_engine.inputs.register import namesakes
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.inputs.source import Source
from mil_engine.model.bundle import Bundle
from mil_engine.outputs.case_table import CaseTable
from mil_engine.outputs.folder import Output
from mil_engine.outputs.patch_map import fresh_map, stored_map
from mil_engine.outputs.shown import Shown
from mil_engine.outputs.table import ResultsTable
from mil_engine.scoring.model import Model
from mil_engine.scoring.reading import Reading
from mil_engine.scoring.result import Result

log = logging.getLogger(__name__)

IN_FLIGHT = 3  # one slide opening, one in the model, one being written

Models = Path | str | Sequence[Path | str] | None


def open_bundles(folders: Models) -> list[Bundle]:
    several = [folders] if isinstance(folders, Path | str) else folders or []
    bundles = [Bundle.open(folder) for folder in several] or [Bundle.open()]
    if len({bundle.name.casefold() for bundle in bundles}) < len(bundles):
        raise UsageError("two models have one name, and their results go by their names; rename one bundle")
    return bundles


def group_cases(models: Models, output: Output, grouping: Grouping, inputs: Sequence[Path]) -> None:
    """Have each model's folder keep a `cases.csv`, if it has one or `grouping` asks for one."""
    bundles = open_bundles(models)
    for bundle, place in zip(bundles, output.split([bundle.name for bundle in bundles]), strict=True):
        CaseTable.keep(place.folder, grouping, bundle.manifest.task, inputs)


class Scorer:
    """One loaded model, or several. Use it in a `with` block, from any number of threads."""

    def __init__(
        self, model: Models = None, runtime: Runtime | None = None, options: SlideOptions | None = None
    ) -> None:
        bundles = open_bundles(model)
        recipes = [bundle.manifest.recipe for bundle in bundles]
        self.models = [Model(each, runtime or Runtime(), recipes.count(each.manifest.recipe) > 1) for each in bundles]
        self.bundle, self.backend = self.models[0].bundle, self.models[0].backend
        self.options = options or SlideOptions()
        self._pool = ThreadPoolExecutor(IN_FLIGHT, "mil-slide")
        self._device = threading.Lock()
        self._closing = Closing()

    def score(self, path: Path | str, out: Path | str | None = None) -> Result:
        """Score one slide or feature file, and write its outputs below `out` if given. See `Result.status`."""
        sources = find_inputs([Path(path)])
        if len(sources) != 1:
            raise UsageError(f"{path} holds {len(sources)} slides; use score_many")
        if len(self.models) != 1:
            raise UsageError(f"{len(self.models)} models give as many results; use score_many")
        (result,) = self.score_sources(sources, Output(Path(out)) if out else None, with_maps=True)
        return result

    def score_many(self, paths: Iterable[Path | str], out: Path | str | None = None) -> Iterator[Result]:
        """Score files and folders, yielding each slide's results in order and going on past bad ones."""
        return self.score_sources(find_inputs(map(Path, paths)), Output(Path(out)) if out else None, with_maps=True)

    def score_sources(
        self,
        sources: Iterable[Source],
        output: Output | None,
        progress: Progress = no_progress,
        with_maps: bool = False,
    ) -> Iterator[Result]:
        sources, tables = list(sources), [ResultsTable(each.folder) for each in self.outputs(output)] if output else []
        for table in tables:
            table.require_ours()
        if output:
            for source in namesakes(sources):  # so that they are numbered in their order
                self.claim(source, output)
        futures = deque(self.submit(source, output, progress, with_maps) for source in sources)
        try:
            while futures:
                yield from futures[0].result()
                futures.popleft()
        except DeviceLostError:
            wait([future for future in futures if not future.cancel()])  # a later slide may still be being written
            raise
        finally:
            for future in futures:
                future.cancel()
            for table in tables:
                table.try_refresh()

    def claim(self, source: Source, output: Output) -> Source:
        """With the id that its result will have in the first model's folder."""
        with suppress(OSError):  # writing the result will say what is wrong
            reading = Reading(source, self.options)
            if reading.content:
                return replace(source, slide_id=[place.claim(reading) for place in self.outputs(output)][0])  # noqa: RUF015
        return source

    def _reading(self, source: Source, output: Output | None) -> Reading:
        """At the µm/px that was entered for this slide, if one was."""
        reading = Reading(source, self.options, self._closing.stop_if_set)
        if output and (mpp := self.outputs(output)[0].scale(reading.content)):
            reading.options = replace(self.options, force_mpp=mpp)
        return reading

    def current(self, source: Source, output: Output) -> list[Result | None]:
        """Each model's stored result, if scoring again would give the same."""
        reading, places = self._reading(source, output), self.outputs(output)
        return [place.current(reading, model.blank(reading)) for model, place in zip(self.models, places, strict=True)]

    def is_scored(self, source: Source, output: Output) -> bool:
        return all(self.current(source, output))

    def outputs(self, output: Output) -> list[Output]:
        """Where each model's results go."""
        return output.split([model.bundle.name for model in self.models])

    def submit(
        self, source: Source, output: Output | None, progress: Progress = no_progress, with_maps: bool = False
    ) -> Future[list[Result]]:
        """Queue a slide for a result from each model. `results.csv` is not refreshed."""

        def unless_closing(done: int, total: int) -> None:
            self._closing.stop_if_set()
            progress(done, total)

        def score() -> list[Result]:
            places = self.outputs(output) if output else [None for _ in self.models]
            with closing(self._reading(source, output)) as reading:
                return [
                    self._score(model, reading, place, unless_closing, with_maps)
                    for model, place in zip(self.models, places, strict=True)
                ]

        return self._pool.submit(score)

    def failures(self, source: Source, error: BaseException) -> list[Result]:
        return [model.blank(Reading(source, self.options)).failed(error) for model in self.models]

    def _score(
        self, model: Model, reading: Reading, output: Output | None, progress: Progress, with_map: bool
    ) -> Result:
        seconds, task = Seconds(), model.bundle.manifest.task
        if output and (earlier := output.current(reading, model.blank(reading))):
            log.info("%s was scored already; --redo scores it again", earlier.slide_id)
            wants_map = with_map and earlier.label
            return earlier.with_map(stored_map(output.folder / earlier.slide_id, task)) if wants_map else earlier
        try:
            model.prepare(reading, seconds)
            with self._device:
                result, evidence = model.answer(reading, seconds, progress)
            reading.require_unchanged()
        except DeviceLostError:
            raise
        except (MilError, OSError, MemoryError) as error:
            result, evidence = model.blank(reading).failed(error), None
        if model is self.models[-1]:
            reading.forget_features()
        if with_map and evidence:
            result = result.with_map(fresh_map(Shown(result, evidence)))
        try:
            return output.write(reading, result, evidence, seconds) if output else result
        except OSError as error:
            assert output
            return result.failed(
                MilError(f"cannot write to {output.folder} ({error.strerror}); check its space and rights")
            )

    def close(self) -> None:
        """Stop at the next batch, dropping unfinished slides, and give back the device."""
        if not self._closing.is_set():
            self._closing.set()
            self._pool.shutdown(cancel_futures=True)
            for model in self.models:
                model.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
