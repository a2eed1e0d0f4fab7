"""A loaded model: from an open input to its answer, and the evidence for that."""

import logging
from dataclasses import dataclass
from pathlib import Path

from mil_engine.backends.base import HeadOutputs, Progress, Runtime
from mil_engine.backends.choose import start_backend
from mil_engine.core.errors import MilError, NoTissueError, first_line
from mil_engine.core.storage import digest
from mil_engine.core.timing import Seconds
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.bundle import Bundle
from mil_engine.model.task import Task
from mil_engine.scoring.judge import judge, require_fit
from mil_engine.scoring.pipeline import Section, encode_section
from mil_engine.scoring.reading import Reading
from mil_engine.scoring.result import Result

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evidence:
    """What lies behind an answer. A feature file has no `section`, and may have no `layout`."""

    task: Task
    heads: HeadOutputs
    layout: Layout | None
    section: Section | None


class Model:
    def __init__(self, folder: Path | str | None, runtime: Runtime) -> None:
        self.bundle = Bundle.open(folder)
        self.backend = start_backend(self.bundle, runtime)
        if self.bundle.manifest.note:
            log.warning("%s", self.bundle.manifest.note)

    def blank(self, reading: Reading) -> Result:
        """All that is known of a result before the input is read."""
        backend = self.backend
        return Result(
            slide_id=reading.source.slide_id,
            status="error",
            backend=backend.name,
            device=backend.device,
            precision=backend.precision,
            model_hash=self.bundle.hash,
            model_note=self.bundle.manifest.note,
            input_hash=digest(reading.fingerprint, reading.options, backend.name, backend.precision),
        )

    def failure(self, reading: Reading, error: BaseException) -> Result:
        message = f"{reading.source.path}: {error if isinstance(error, MilError) else first_line(error)}"
        found = {
            "status": "no_tissue" if isinstance(error, NoTissueError) else "error",
            "message": message.encode(errors="replace").decode(),
            "seconds": {"total": 0.0},
        }
        return self.blank(reading).model_copy(update=found)

    def prepare(self, reading: Reading, seconds: Seconds) -> None:
        """The part of the work that needs no backend."""
        if reading.source.is_features:
            reading.bag(seconds)
        else:
            reading.section(self.bundle.recipe, seconds)

    def answer(self, reading: Reading, seconds: Seconds, progress: Progress) -> tuple[Result, Evidence]:
        """One thread at a time."""
        manifest, backend = self.bundle.manifest, self.backend
        if reading.source.is_features:
            bag = reading.bag(seconds)
            doubts, layout, section, damaged = require_fit(bag, manifest), bag.layout, None, bag.damaged
            stain_depth = bag.stain_depth
            with seconds.stage("heads"):
                heads = backend.heads.run(bag.features)
        else:
            section = reading.section(self.bundle.recipe, seconds)
            assert backend.encoder
            progress(0, len(section.patches))
            with seconds.stage("encode"):
                encoded = encode_section(section, backend.encoder, reading.options, progress)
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
        return self.blank(reading).model_copy(update=found), Evidence(manifest.task, heads, layout, section)
