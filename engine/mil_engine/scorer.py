"""The one `Scorer`, behind the command, the watch folder, the service and the Python API."""

import logging
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mil_engine.backends.base import Progress, Runtime, no_progress
from mil_engine.backends.choose import start_backend
from mil_engine.core.errors import InputError, MilError, NoTissueError, UsageError, first_line
from mil_engine.core.storage import digest
from mil_engine.core.timing import Seconds
from mil_engine.inputs.discover import Source
from mil_engine.inputs.features.discover import find_inputs
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.model.bundle import Bundle
from mil_engine.outputs.folder import Evidence, write_outputs
from mil_engine.outputs.table import ResultsTable
from mil_engine.scoring.judge import judge, require_fit
from mil_engine.scoring.pipeline import encode_section, open_section
from mil_engine.scoring.result import Result

log = logging.getLogger(__name__)

IN_FLIGHT = 3  # one slide opening, one in the model, one being written


@dataclass(frozen=True)
class Output:
    folder: Path
    ome_tiff: bool = False
    redo: bool = False
    """Score again slides whose result there is current."""


class Scorer:
    """A loaded model. Use it in a `with` block, from any number of threads."""

    def __init__(
        self, model: Path | str | None = None, runtime: Runtime | None = None, options: SlideOptions | None = None
    ) -> None:
        self.bundle = Bundle.open(model)
        self.runtime, self.options = runtime or Runtime(), options or SlideOptions()
        self.backend = start_backend(self.bundle, self.runtime)
        if self.bundle.manifest.note:
            log.warning("%s", self.bundle.manifest.note)
        self._pool = ThreadPoolExecutor(IN_FLIGHT, "mil-slide")
        self._model = threading.Lock()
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

    def _blank(self, source: Source, fingerprint: str = "") -> Result:
        return Result(
            slide_id=source.slide_id,
            status="error",
            backend=self.backend.name,
            device=self.backend.device,
            precision=self.backend.precision,
            model_hash=self.bundle.hash,
            model_note=self.bundle.manifest.note,
            input_hash=digest(fingerprint, self.options, self.backend.name, self.backend.precision),
        )

    def failure(self, source: Source, error: BaseException, fingerprint: str = "") -> Result:
        message = f"{source.path}: {error if isinstance(error, MilError) else first_line(error)}"
        found = {
            "status": "no_tissue" if isinstance(error, NoTissueError) else "error",
            "message": message.encode(errors="replace").decode(),
            "seconds": {"total": 0.0},
        }
        return self._blank(source, fingerprint).model_copy(update=found)

    def _score(self, source: Source, output: Output | None, progress: Progress, refusal: str) -> Result:
        fingerprint, seconds = source.fingerprint(), Seconds()
        blank = self._blank(source, fingerprint)
        earlier = Result.stored(output.folder / source.slide_id) if output else None
        if output and earlier and not refusal and _is_current(earlier, blank, output):
            log.info("%s was scored already; --redo scores it again", source.slide_id)
            return earlier
        with ExitStack() as opened:
            try:
                if refusal:
                    raise InputError(refusal)
                result, evidence = self._infer(source, blank, seconds, opened, progress)
                if source.fingerprint() != fingerprint:
                    raise InputError("the file changed while it was read; score it again when it is complete")
            except (MilError, OSError, MemoryError) as error:
                result, evidence = self.failure(source, error, fingerprint), None
            if not output or (earlier and not source.fingerprint()):  # a wrong path must not cost a slide its result
                return result
            try:
                return write_outputs(output.folder / source.slide_id, result, evidence, seconds, output.ome_tiff)
            except OSError as error:
                return self.failure(
                    source, MilError(f"cannot write to {output.folder} ({error.strerror}); check its space and rights")
                )

    def _infer(
        self, source: Source, blank: Result, seconds: Seconds, opened: ExitStack, progress: Progress
    ) -> tuple[Result, Evidence]:
        manifest, backend = self.bundle.manifest, self.backend
        if source.is_features:
            from mil_engine.inputs.features.files import read_features

            with seconds.stage("open"):
                bag = read_features(source, self.options.force_mpp or self.options.mpp)
            doubts, layout, section, damaged = require_fit(bag, manifest), bag.layout, None, bag.damaged
            stain_depth = bag.stain_depth
            with self._model, seconds.stage("heads"):
                heads = backend.heads.run(bag.features)
        else:
            section = open_section(source.path, self.bundle.recipe, self.options, seconds)
            opened.enter_context(closing(section.slide))
            assert backend.encoder
            with self._model:
                progress(0, len(section.patches))
                with seconds.stage("encode"):
                    encoded = encode_section(section, backend.encoder, self.options, progress)
                with seconds.stage("heads"):
                    heads = backend.heads.run(encoded.features)
            doubts, layout, damaged = [], encoded.layout, encoded.damaged
            stain_depth = section.stain.depth if section.stain else None
        marks_share = section.tissue.marks_share if section else None
        label, probabilities, quality = judge(heads, manifest, doubts, stain_depth, marks_share, damaged)
        found = {
            "status": "ok",
            "label": label,
            "probabilities": probabilities,
            "quality": quality,
            "patches": len(heads.attention),
            "mpp": layout and layout.mpp,
            "seconds": seconds.with_total(),
        }
        return blank.model_copy(update=found), Evidence(manifest.task, heads, layout, section)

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


def _is_current(earlier: Result, now: Result, output: Output) -> bool:
    """Failures are always tried again."""
    wants_more = output.ome_tiff and not (output.folder / now.slide_id / "heatmap.ome.tif").exists()
    unchanged = (earlier.slide_id, earlier.model_hash, earlier.input_hash) == (
        now.slide_id,
        now.model_hash,
        now.input_hash,
    )
    return unchanged and earlier.status != "error" and not output.redo and not wants_more
