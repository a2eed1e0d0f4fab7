"""Scoring a list of slides, in this process or on a Ray cluster."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from mil_engine.backends.base import Progress, Runtime, no_progress
from mil_engine.backends.choose import GPU_BACKENDS
from mil_engine.core.errors import MilError
from mil_engine.core.timing import Seconds
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.inputs.source import Source
from mil_engine.outputs.folder import Output
from mil_engine.records.answers import store
from mil_engine.records.ledger import Ledger
from mil_engine.records.sightings import see
from mil_engine.scorer import Models, Scorer, folders_of, open_bundles, publishing
from mil_engine.scoring.reading import Reading
from mil_engine.scoring.result import Result


def score_batch(
    sources: Sequence[Source],
    model: Models,
    runtime: Runtime,
    options: SlideOptions,
    output: Output,
    ray_address: str | None = None,
    progress: Progress = no_progress,
) -> Iterator[Result]:
    """On a cluster, the slides, the bundle and the output must be at the same paths on every node."""
    if not ray_address:
        with Scorer(model, runtime, options) as scorer:
            output.folder.mkdir(parents=True, exist_ok=True)
            yield from scorer.score_sources(sources, output, progress)
        return

    from mil_engine.core.cluster import spread

    bundles, output = open_bundles(model), replace(output, folder=output.folder.absolute())
    folders, ledgers = [each.folder.absolute() for each in bundles], [*map(Ledger, folders_of(output, bundles))]

    def start() -> Callable[[Source], list[Result]]:
        scorer = Scorer(folders, runtime, options)
        return lambda source: scorer.submit(source, output).result()

    def give_up(source: Source, reason: str) -> list[Result]:
        reading = Reading(source, options)
        failures = (reading.unscored(each, *["unknown"] * 3).failed(MilError(reason)) for each in bundles)
        for ledger in ledgers:
            see(ledger, source, reading.place)
        return [store(to, reading, each, None, Seconds(), output) for to, each in zip(ledgers, failures, strict=True)]

    with publishing(ledgers):
        everywhere = [source.absolute() for source in sources]
        on_gpus = runtime.backend in ("auto", *GPU_BACKENDS) and runtime.device != "cpu"
        for _, results in spread(ray_address, start, everywhere, on_gpus, give_up):
            yield from results
