"""The one `Scorer`, behind the command, the watch folder, the service and the Python API."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Self

from mil_engine.backends.base import Progress, Runtime, no_progress
from mil_engine.cohort.grouping import Grouping
from mil_engine.core.errors import DeviceLostError, Fault, InputError, MilError, UsageError, within_memory
from mil_engine.core.threads import Closing
from mil_engine.core.timing import Seconds
from mil_engine.inputs.features.discover import find_inputs
from mil_engine.inputs.identity import unopened
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.inputs.source import Source
from mil_engine.model.bundle import Bundle
from mil_engine.outputs.folder import Output
from mil_engine.outputs.patch_map import fresh_map, stored_map
from mil_engine.outputs.shown import Shown
from mil_engine.records import answers
from mil_engine.records.entry import Entry
from mil_engine.records.ledger import RESULTS, Ledger
from mil_engine.records.migration import migrate_some
from mil_engine.records.sightings import entry_of, place_of, see
from mil_engine.records.tables import keep_cases, publish, publish_soon, require_ours, survey_for_tables
from mil_engine.scoring.model import Evidence, Model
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


def folders_of(output: Output, bundles: Sequence[Bundle]) -> list[Path]:
    """Several models get a folder each, by their names."""
    folder = output.folder.absolute()
    return [folder / bundle.name for bundle in bundles] if len(bundles) > 1 else [folder]


def group_cases(models: Models, output: Output, grouping: Grouping, inputs: Sequence[Path]) -> None:
    """Have each model's folder keep a `cases.csv`, if it has one or `grouping` asks for one."""
    bundles = open_bundles(models)
    for bundle, folder in zip(bundles, folders_of(output, bundles), strict=True):
        keep_cases(folder, grouping, bundle.manifest, inputs)


@contextmanager
def publishing(ledgers: Sequence[Ledger]) -> Iterator[None]:
    """The tables are brought up to date however the block ends."""
    for ledger in ledgers:
        require_ours(ledger.folder / RESULTS)
    try:
        yield
    except BaseException:
        for ledger in ledgers:
            publish_soon(ledger)
        raise
    for ledger in ledgers:
        survey_for_tables(ledger)
        publish(ledger)
        while migrate_some(ledger):
            pass


def _alike(sources: Sequence[Source]) -> list[Source]:
    """Namesakes, and what may be copies. They get their ids in their order, and not as the threads reach them."""
    clues = [(source.name.casefold(), source.member or unopened(source).size) for source in sources]
    counts = Counter(clue for pair in clues for clue in enumerate(pair))
    return [s for s, pair in zip(sources, clues, strict=True) if any(counts[clue] > 1 for clue in enumerate(pair))]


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
        self._closing, self._ledger = Closing(), lru_cache(4 * len(bundles))(Ledger)
        self._opening = threading.Lock()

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
        sources = list(sources)
        with publishing(self.ledgers(output) if output else []):
            if output:
                for source in _alike(sources):
                    self.claim(source, output)
            futures = deque(self.submit(source, output, progress, with_maps) for source in sources)
            try:
                while futures:
                    yield from futures[0].result()
                    futures.popleft()
            except DeviceLostError:
                wait([each for each in futures if not each.cancel()])  # a later slide may still be being written
                raise
            finally:
                for future in futures:
                    future.cancel()

    def ledgers(self, output: Output) -> list[Ledger]:
        """Where each model's results go."""
        with self._opening:
            folders = folders_of(output, [model.bundle for model in self.models])
            return [self._ledger(folder, output.is_watched) for folder in folders]

    def claim(self, source: Source, output: Output) -> Source:
        """With the id that its result will have in the first model's folder."""
        with suppress(OSError):  # writing the result will say what is wrong
            ledgers = self.ledgers(output)
            place = place_of(ledgers[0], source)
            if entry := [see(ledger, source, place) for ledger in ledgers][0]:  # noqa: RUF015
                return replace(source, slide_id=entry.slide_id)
        return source

    def _reading(self, source: Source, ledger: Ledger | None) -> tuple[Reading, Entry | None]:
        """At the µm/px that was entered for this scan, if one was."""
        place = place_of(ledger, source) if ledger else None
        entry = entry_of(ledger, source, place) if ledger and place else None
        options = replace(self.options, force_mpp=entry.scan.mpp) if entry and entry.scan.mpp else self.options
        return Reading(source, options, self._closing.stop_if_set, place), entry

    def current(self, source: Source, output: Output) -> list[Result | None]:
        """Each model's stored result, if scoring again would give the same. Nothing is written."""
        ledgers = self.ledgers(output)
        reading, first = self._reading(source, ledgers[0])
        entries = [first, *(entry_of(ledger, source, reading.place) for ledger in ledgers[1:])]
        return [
            answers.current(ledger, entry, reading, model.blank(reading), output) if entry else None
            for model, ledger, entry in zip(self.models, ledgers, entries, strict=True)
        ]

    def submit(
        self, source: Source, output: Output | None, progress: Progress = no_progress, with_maps: bool = False
    ) -> Future[list[Result]]:
        """Queue a slide for a result from each model. `results.csv` is not refreshed."""

        def unless_closing(done: int, total: int) -> None:
            self._closing.stop_if_set()
            progress(done, total)

        def score() -> list[Result]:
            ledgers = self.ledgers(output) if output else []
            with closing(self._reading(source, ledgers[0] if ledgers else None)[0]) as reading:
                if not output:
                    return [self._score(each, reading, unless_closing, with_maps)[0] for each in self.models]
                return [
                    self._stored(model, reading, ledger, output, unless_closing, with_maps)
                    for model, ledger in zip(self.models, ledgers, strict=True)
                ]

        return self._pool.submit(score)

    def failures(self, source: Source, error: BaseException) -> list[Result]:
        return [model.blank(Reading(source, self.options)).failed(error) for model in self.models]

    def _stored(
        self, model: Model, reading: Reading, ledger: Ledger, output: Output, progress: Progress, with_map: bool
    ) -> Result:
        try:
            entry = see(ledger, reading.source, reading.place)
            if entry and (earlier := answers.current(ledger, entry, reading, model.blank(reading), output)):
                log.info("%s was scored already; --redo scores it again", earlier.slide_id)
                if with_map and earlier.label:
                    return earlier.with_map(stored_map(ledger.folder / earlier.slide_id, model.bundle.manifest.task))
                return earlier
            try:
                with within_memory():
                    return answers.store(ledger, reading, *self._score(model, reading, progress, with_map), output)
            except InputError as error:  # while its outputs were drawn
                return answers.store(ledger, reading, model.blank(reading).failed(error), None, Seconds(), output)
        except OSError as error:
            cause = f"cannot write to {ledger.folder} ({error.strerror}); check its space and rights"
            return model.blank(reading).failed(MilError(cause, Fault.NOT_SAVED))

    def _score(
        self, model: Model, reading: Reading, progress: Progress, with_map: bool
    ) -> tuple[Result, Evidence | None, Seconds]:
        seconds = Seconds()
        try:
            with within_memory():
                model.prepare(reading, seconds)
                with self._device:
                    result, evidence = model.answer(reading, seconds, progress)
                reading.require_unchanged()
                if with_map:
                    result = result.with_map(fresh_map(Shown(result, evidence)))
        except DeviceLostError:
            raise
        except (MilError, OSError) as error:
            result, evidence = model.blank(reading).failed(error), None
        if model is self.models[-1]:
            reading.forget_features()
        return result, evidence, seconds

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
