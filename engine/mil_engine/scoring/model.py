"""A loaded model: from an open input to its answer, and the evidence for that."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from mil_engine.backends.base import Encoder, Features, HeadOutputs, Progress, RunRows, Runtime
from mil_engine.backends.choose import start_backend
from mil_engine.core.arrays import Floats, Ints, Mask
from mil_engine.core.timing import Seconds
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.bundle import Bundle
from mil_engine.model.task import Task
from mil_engine.scoring.judge import Measures, judge, measure, own_doubts, require_fit
from mil_engine.scoring.pieces import area_note, judge_pieces, piece_doubts
from mil_engine.scoring.pipeline import Section, encode_section
from mil_engine.scoring.reading import Reading
from mil_engine.scoring.regions import Region, extent, find_regions
from mil_engine.scoring.result import Result
from mil_engine.scoring.shortcut.promise import Promise, usual_lesion_mm
from mil_engine.scoring.shortcut.rounds import FEWEST_PATCHES, Shortcut, Shortened, Unencoded

log = logging.getLogger(__name__)


class DamageMetError(Exception):
    """The slide must be encoded whole, so that its damage is counted as `--exhaustive` counts it."""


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
        """[N]: the patches whose scores come from the encoder. The others' are guesses."""
        return np.ones(len(self.heads.attention), bool) if self.encoded is None else self.encoded

    @cached_property
    def regions(self) -> dict[str, list[Region]]:
        """For each scored class."""
        assert self.layout
        return {
            name: find_regions(self.layout, scores, self.exact)
            for name, scores in zip(self.task.scored, self.heads.patch_scores.T, strict=True)
        }

    def measured(self, label: str) -> list[Region] | None:
        """A subtype's score does not tell a lesion from other tissue, so only a positive label has an extent."""
        if not (self.task.has_negative and label in self.task.scored and self.layout and self.layout.mpp):
            return None
        return self.regions[label]

    def extent(self, label: str) -> dict[str, float]:
        return {} if (regions := self.measured(label)) is None else extent(regions)


@dataclass(frozen=True)
class Findings:
    evidence: Evidence
    measures: Measures
    parts: Callable[[], RunRows]
    """Makes ready to run the heads on some of the slide's patches."""
    damaged: int = 0
    doubts: list[str] = field(default_factory=list)
    promise: Promise = field(default_factory=Promise)


class Model:
    def __init__(self, bundle: Bundle, runtime: Runtime, in_company: bool = False) -> None:
        """`in_company` says that other models of its recipe score the same slides."""
        self.bundle, self._in_company = bundle, in_company
        self.backend = start_backend(self.bundle, runtime)
        self._lesion_mm = 0.0 if runtime.exhaustive else runtime.lesion_mm or usual_lesion_mm(bundle.manifest.task)
        if self.bundle.manifest.note:
            log.warning("%s", self.bundle.manifest.note)

    def blank(self, reading: Reading) -> Result:
        backend = self.backend
        unscored = reading.unscored(self.bundle, backend.name, backend.device, backend.precision)
        return unscored.model_copy(update={"promise_mm": self._lesion_mm})

    def prepare(self, reading: Reading, seconds: Seconds) -> None:
        """The part of the work that can overlap with another slide's `answer`."""
        if reading.source.is_features:
            reading.bag(seconds)
        else:
            reading.section(self.bundle.recipe, seconds, self.backend.tally)

    def _parts(self, features: Features) -> Callable[[], RunRows]:
        return lambda: self.backend.heads.holding(np.asarray(features))

    def _from_features(self, reading: Reading, seconds: Seconds) -> Findings:
        bag = reading.bag(seconds)
        doubts = require_fit(bag, self.bundle.manifest)
        with seconds.stage("heads"):
            heads = self.backend.heads.run(bag.features)
        evidence = Evidence(self.bundle.manifest.task, heads, bag.layout, None, card=self.bundle.card)
        measures = measure(self.bundle.manifest, heads, bag.layout, bag.stain_depth)
        return Findings(evidence, measures, self._parts(bag.features), bag.damaged, [*bag.doubts, *doubts])

    def _encoder(self, reading: Reading) -> Encoder:
        backend = self.backend
        assert backend.encoder
        if not self._in_company:
            return backend.encoder  # the features can stay on a GPU
        own = self.bundle.hash if backend.precision == "int8" else None  # each export calibrates its own
        return reading.remembering(backend.encoder, self.bundle.recipe, (backend.name, backend.precision, own))

    def _shortened(
        self, section: Section, layout: Layout, encoder: Encoder, seconds: Seconds, progress: Progress
    ) -> Shortened:
        """Its progress counts the patches that were chosen so far. Raises `DamageMetError`."""
        patches, before = section.patches, 0

        def encode(rows: Ints) -> Floats:
            nonlocal before
            with seconds.stage("encode"):
                chosen = replace(patches, corners=patches.corners[rows])
                found = np.asarray(encoder.encode(chosen, lambda done, total: progress(before + done, before + total)))
            if patches.damage:
                raise DamageMetError
            before += len(rows)
            return found

        if section.tissue.met_damage:
            raise DamageMetError
        slide = Unencoded(layout, section.tissue.appearance, section.stain_depth, section.doubts)
        with seconds.stage("heads"):
            return Shortcut(slide, encode, self.backend.heads, self.bundle.manifest, self._lesion_mm).run()

    def _from_slide(self, reading: Reading, seconds: Seconds, progress: Progress) -> Findings:
        section, task = reading.section(self.bundle.recipe, seconds, self.backend.tally), self.bundle.manifest.task
        encoder, promise = self._encoder(reading), Promise(whole_because="it is small" if self._lesion_mm else "")
        progress(0, len(section.patches))
        if self._lesion_mm and len(section.patches) >= FEWEST_PATCHES:
            layout = section.layout()
            try:
                short = self._shortened(section, layout, encoder, seconds, progress)
            except DamageMetError:
                promise = Promise(whole_because="it has damaged tiles")
            else:
                evidence = Evidence(task, short.shown, layout, section, short.exact, self.bundle.card)
                return Findings(evidence, short.measures, short.parts, 0, section.doubts, short.promise)
        with seconds.stage("encode"):
            encoded = encode_section(section, encoder, reading.options, progress)
        with seconds.stage("heads"):
            heads = self.backend.heads.run(encoded.features)
        evidence = Evidence(task, heads, encoded.layout, section, card=self.bundle.card)
        measures = measure(self.bundle.manifest, heads, encoded.layout, section.stain_depth)
        return Findings(evidence, measures, self._parts(encoded.features), encoded.damaged, section.doubts, promise)

    def answer(self, reading: Reading, seconds: Seconds, progress: Progress) -> tuple[Result, Evidence]:
        """One thread at a time."""
        if reading.source.is_features:
            found = self._from_features(reading, seconds)
        else:
            found = self._from_slide(reading, seconds, progress)
        evidence = found.evidence
        marks_share = evidence.section.tissue.marks_share if evidence.section else None
        rules, logits, parts = self.bundle.manifest, found.measures.logits, cache(found.parts)
        with seconds.stage("heads"):
            pieces = judge_pieces(rules, evidence.layout, logits, lambda rows: parts()(rows), evidence.measured)  # noqa: PLW0108
        own = own_doubts(found.doubts, found.damaged) + piece_doubts(rules, logits, pieces)
        label, probabilities, quality = judge(rules, found.measures, own, marks_share, found.damaged)
        sizes = evidence.extent(label)
        fields = {
            "status": "ok",
            "label": label,
            "probabilities": probabilities,
            "outcome": rules.task.outcome,
            "value": rules.calibration.value(np.array([*probabilities.values()])),
            "quality": quality,
            "patches": len(evidence.heads.attention),
            "patches_encoded": int(evidence.exact.sum()),
            "promise_mm": found.promise.lesion_mm,
            "probability_error": found.promise.probability_error,
            "screening": found.promise.in_words(),
            "mpp": evidence.layout and evidence.layout.mpp,
            "mpp_assumed": bool(evidence.layout and evidence.layout.mpp_assumed),
            "scan_note": evidence.section.slide.note if evidence.section else "",
            **sizes,
            "area_note": area_note(sizes.get("area_mm2"), pieces),
            "pieces": pieces,
            "seconds": seconds.with_total(),
        }
        return self.blank(reading).model_copy(update=fields), evidence
