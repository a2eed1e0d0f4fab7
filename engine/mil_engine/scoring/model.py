"""A loaded model: from an open input to its answer, and the evidence for that."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mil_engine.backends.base import Encoder, Features, HeadOutputs, Progress, Runtime
from mil_engine.backends.choose import start_backend
from mil_engine.core.arrays import Floats, Ints, Mask
from mil_engine.core.timing import Seconds
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.bundle import Bundle
from mil_engine.model.task import Task
from mil_engine.patching.texture import CloseLook
from mil_engine.scoring.judge import judge, require_fit
from mil_engine.scoring.pipeline import Section, encode_section
from mil_engine.scoring.reading import Reading
from mil_engine.scoring.regions import extent, find_regions
from mil_engine.scoring.result import Result
from mil_engine.scoring.screening import FEWEST_PATCHES, NoShortcutError, Screened, Shortcut

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evidence:
    """What lies behind an answer. A feature file has no `section`, and may have no `layout`."""

    task: Task
    heads: HeadOutputs
    layout: Layout | None
    section: Section | None
    encoded: Mask | None = None
    """None if all were."""
    card: Sequence[tuple[str, str]] = ()

    @property
    def exact(self) -> Mask:
        """[N]: the patches whose scores come from the encoder, and not from the screener."""
        return np.ones(len(self.heads.attention), bool) if self.encoded is None else self.encoded

    def extent(self, label: str) -> dict[str, float]:
        """A subtype's score does not tell a lesion from other tissue, so only a positive label has one."""
        if not (self.task.has_negative and label in self.task.scored and self.layout and self.layout.mpp):
            return {}
        return extent(find_regions(self.layout, self.heads.patch_scores[:, self.task.scored.index(label)]))


@dataclass(frozen=True)
class Findings:
    evidence: Evidence
    judged: HeadOutputs
    stain_depth: Floats | None
    damaged: int = 0
    doubts: list[str] = field(default_factory=list)
    screening: str = ""


class Model:
    def __init__(self, bundle: Bundle, runtime: Runtime, in_company: bool = False) -> None:
        """`in_company` says that other models of its recipe score the same slides."""
        self.bundle, self._in_company = bundle, in_company
        self.backend = start_backend(self.bundle, runtime)
        screening = bundle.manifest.screening if self.backend.screener else None
        self._look = CloseLook(self.backend.tally, screening.px if screening else None)
        if self.bundle.manifest.note:
            log.warning("%s", self.bundle.manifest.note)

    def blank(self, reading: Reading) -> Result:
        backend = self.backend
        screens = ["screened"] if backend.screener else []
        return reading.unscored(self.bundle, backend.name, backend.device, backend.precision, *screens)

    def prepare(self, reading: Reading, seconds: Seconds) -> None:
        """The part of the work that can overlap with another slide's `answer`."""
        if reading.source.is_features:
            reading.bag(seconds)
        else:
            reading.section(self.bundle.recipe, seconds, self._look)

    def _from_features(self, reading: Reading, seconds: Seconds) -> Findings:
        bag = reading.bag(seconds)
        doubts = require_fit(bag, self.bundle.manifest)
        with seconds.stage("heads"):
            heads = self.backend.heads.run(bag.features)
        evidence = Evidence(self.bundle.manifest.task, heads, bag.layout, None)
        return Findings(evidence, heads, bag.stain_depth, bag.damaged, [*bag.doubts, *doubts])

    def _encoder(self, reading: Reading) -> Encoder:
        backend = self.backend
        assert backend.encoder
        if not (backend.screener or self._in_company):
            return backend.encoder  # the features can stay on a GPU
        own = self.bundle.hash if backend.precision == "int8" else None  # each export calibrates its own
        return reading.remembering(backend.encoder, self.bundle.recipe, (backend.name, backend.precision, own))

    def _screened(self, section: Section, encoder: Encoder, seconds: Seconds, progress: Progress) -> Screened:
        manifest, patches = self.bundle.manifest, section.patches
        assert manifest.screening and self.backend.screener
        if len(patches) < FEWEST_PATCHES:
            raise NoShortcutError("it is small")

        def encode(rows: Ints) -> Floats:
            with seconds.stage("encode"):
                found = encoder.encode(replace(patches, corners=patches.corners[rows]), progress)
            if patches.damage:
                raise NoShortcutError("it has damaged tiles")
            return np.asarray(found)

        def heads(features: Features) -> HeadOutputs:
            with seconds.stage("heads"):
                return self.backend.heads.run(features)

        with seconds.stage("screen"):
            coarse = section.coarse(manifest.screening.px)
            estimates = self.backend.screener.encode(coarse, lambda *_: progress(0, len(patches)))
            if coarse.damage or patches.damage:
                raise NoShortcutError("it has damaged tiles")
            del coarse  # and with it the pictures
            return Shortcut(estimates, section.cells, encode, heads, manifest, self.backend.add_rows).run()

    def _from_slide(self, reading: Reading, seconds: Seconds, progress: Progress) -> Findings:
        section, task = reading.section(self.bundle.recipe, seconds, self._look), self.bundle.manifest.task
        encoder, stain_depth, how = self._encoder(reading), section.stain.depth if section.stain else None, ""
        progress(0, len(section.patches))
        if self.backend.screener:
            try:
                screened = self._screened(section, encoder, seconds, progress)
            except NoShortcutError as reason:
                how = f"encoded whole: {reason}"
            else:
                evidence = Evidence(task, screened.shown, section.layout(), section, screened.exact)
                how = f"screened: the probabilities are within about {screened.probability_error:.3f}"
                return Findings(evidence, screened.judged, stain_depth, 0, section.doubts, how)
        with seconds.stage("encode"):
            encoded = encode_section(section, encoder, reading.options, progress)
        with seconds.stage("heads"):
            heads = self.backend.heads.run(encoded.features)
        return Findings(
            Evidence(task, heads, encoded.layout, section), heads, stain_depth, encoded.damaged, section.doubts, how
        )

    def answer(self, reading: Reading, seconds: Seconds, progress: Progress) -> tuple[Result, Evidence]:
        """One thread at a time."""
        if reading.source.is_features:
            found = self._from_features(reading, seconds)
        else:
            found = self._from_slide(reading, seconds, progress)
        evidence = found.evidence
        marks_share = evidence.section.tissue.marks_share if evidence.section else None
        label, probabilities, quality = judge(
            found.judged, self.bundle.manifest, found.doubts, found.stain_depth, marks_share, found.damaged
        )
        fields = {
            "status": "ok",
            "label": label,
            "probabilities": probabilities,
            "quality": quality,
            "patches": len(evidence.heads.attention),
            "patches_encoded": int(evidence.exact.sum()),
            "screening": found.screening,
            "mpp": evidence.layout and evidence.layout.mpp,
            "mpp_assumed": bool(evidence.layout and evidence.layout.mpp_assumed),
            "scan_note": evidence.section.slide.note if evidence.section else "",
            **evidence.extent(label),
            "seconds": seconds.with_total(),
        }
        return self.blank(reading).model_copy(update=fields), replace(evidence, card=self.bundle.card)
