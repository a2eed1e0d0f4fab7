"""What `/metrics` gives, and the drift that the worklist shows too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, Self

import prometheus_client as prometheus

from mil_engine.model.bundle import Bundle
from mil_engine.records.index import Index
from mil_engine.scoring.result import Result

RECENT, EARLIER = 100, 1000


@dataclass(frozen=True)
class Stretch:
    """Some scored slides. A figure that they cannot give is None."""

    slides: int
    positive_share: float | None
    flagged_share: float | None
    distance: float | None
    """The median."""

    @classmethod
    def of(cls, slides: Sequence[Sequence[Any]]) -> Self:
        """For each slide, by the model: whether it is positive, whether it needs review, and its distance."""
        positives, flags, distances = ([each[at] for each in slides if each[at] is not None] for at in range(3))
        positive, flagged = (fmean(values) if values else None for values in (positives, flags))
        return cls(len(slides), positive, flagged, median(distances) if distances else None)


@dataclass(frozen=True)
class Drift:
    """From the stored results of the model that is served, so that it outlasts a restart."""

    recent: Stretch
    earlier: Stretch
    usual_distance: float
    distance_limit: float

    @classmethod
    def of(cls, index: Index, bundle: Bundle) -> Self:
        query = "SELECT positive, flagged, distance FROM rows WHERE model = ? ORDER BY scored DESC LIMIT ?"
        own, summary = index.select(query, bundle.hash, RECENT + EARLIER), bundle.manifest.summary
        return cls(Stretch.of(own[:RECENT]), Stretch.of(own[RECENT:]), summary.usual_distance, summary.limit)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        self._slides = prometheus.Counter("slidemil_slides", "Slides finished.", ["status"], registry=registry)
        self._review = prometheus.Counter("slidemil_needs_review", "Slides flagged for review.", registry=registry)
        buckets = (0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600)
        self._seconds = prometheus.Histogram(
            "slidemil_slide_seconds", "Time per slide.", buckets=buckets, registry=registry
        )

    def count(self, result: Result) -> None:
        self._slides.labels(result.status).inc()
        self._review.inc(result.quality.needs_review)
        if result.status == "ok":
            self._seconds.observe(result.seconds["total"])

    def text(self, waiting: int, is_scan_folder_lost: bool, drift: Drift) -> bytes:
        now, recent = prometheus.CollectorRegistry(), drift.recent
        for name, meaning, value in (
            ("queue_length", "Slides queued or running.", waiting),
            ("scan_folder_up", "Whether the scan folder can be read.", not is_scan_folder_lost),
            ("recent_slides", f"The model's latest scored slides, {RECENT} at most.", recent.slides),
            ("recent_positive_share", "The share of those that are positive.", recent.positive_share),
            ("recent_needs_review_share", "The share of those that need review.", recent.flagged_share),
            ("recent_distance", "Their median distance from the training slides.", recent.distance),
            ("usual_distance", "The distance that is usual among the training slides.", drift.usual_distance),
            ("distance_limit", "The distance from which a slide needs review.", drift.distance_limit),
        ):
            prometheus.Gauge(f"slidemil_{name}", meaning, registry=now).set(math.nan if value is None else value)
        return prometheus.generate_latest(self._registry) + prometheus.generate_latest(now)
