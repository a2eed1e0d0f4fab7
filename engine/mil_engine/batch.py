"""Scoring a list of slides, in this process or on a Ray cluster."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mil_engine.backends.base import Progress, Runtime, no_progress
from mil_engine.core.timing import Seconds
from mil_engine.inputs.discover import Source
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.model.bundle import Bundle
from mil_engine.outputs.folder import Output
from mil_engine.outputs.table import ResultsTable
from mil_engine.scorer import Scorer
from mil_engine.scoring.result import Result


def score_batch(
    sources: Sequence[Source],
    model: Path | None,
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

    bundle = Bundle.open(model)
    folder, output = bundle.folder.absolute(), replace(output, folder=output.folder.absolute())

    def start() -> Callable[[Source], Result]:
        scorer = Scorer(folder, runtime, options)
        return lambda source: scorer.submit(source, output).result()

    def give_up(source: Source, reason: str) -> Result:
        unknown = dict.fromkeys(("backend", "device", "precision"), "unknown")
        fields = {"slide_id": source.slide_id, "status": "error", "message": f"{source.path}: {reason}"}
        result = Result.model_validate(fields | unknown | {"model_hash": bundle.hash})
        return output.write(result, None, Seconds())

    try:
        everywhere = [replace(source, path=source.path.absolute()) for source in sources]
        for _, result in spread(
            ray_address, start, everywhere, runtime.backend in ("auto", "tensorrt", "cuda"), give_up
        ):
            yield result
    finally:
        ResultsTable(output.folder).refresh()
