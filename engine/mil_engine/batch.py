"""Scoring a list of slides, in this process or on a Ray cluster."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from mil_engine.backends.base import Progress, Runtime, no_progress
from mil_engine.backends.choose import GPU_BACKENDS
from mil_engine.core.timing import Seconds
from mil_engine.inputs.discover import Source
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.outputs.folder import Output
from mil_engine.outputs.table import ResultsTable
from mil_engine.scorer import Models, Scorer, open_bundles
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
    folders, places = [bundle.folder.absolute() for bundle in bundles], output.split([each.name for each in bundles])

    def start() -> Callable[[Source], list[Result]]:
        scorer = Scorer(folders, runtime, options)
        return lambda source: scorer.submit(source, output).result()

    def give_up(source: Source, reason: str) -> list[Result]:
        fields = {"slide_id": source.slide_id, "status": "error", "message": f"{source.path}: {reason}"}
        fields |= dict.fromkeys(("backend", "device", "precision"), "unknown")
        failures = (Result.model_validate(fields | {"model": each.name, "model_hash": each.hash}) for each in bundles)
        return [place.write(failure, None, Seconds()) for place, failure in zip(places, failures, strict=True)]

    try:
        everywhere = [replace(source, path=source.path.absolute()) for source in sources]
        on_gpus = runtime.backend in ("auto", *GPU_BACKENDS)
        for _, results in spread(ray_address, start, everywhere, on_gpus, give_up):
            yield from results
    finally:
        for place in places:
            ResultsTable(place.folder).refresh()
