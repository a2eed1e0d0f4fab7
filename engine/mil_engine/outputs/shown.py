"""What the outputs are made from: a result, its evidence, and pixels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mil_engine.core.arrays import Floats
from mil_engine.inputs.features.bag import Layout
from mil_engine.inputs.series import Series
from mil_engine.outputs.pictures import OVER_NOTHING, OVER_TISSUE, Canvas, Heatmap
from mil_engine.scoring.model import Evidence
from mil_engine.scoring.result import Result


@dataclass(frozen=True)
class Shown:
    result: Result
    evidence: Evidence
    series: Series = ()
    """The slide's files, if it is DICOM."""

    @property
    def layout(self) -> Layout:
        assert self.evidence.layout
        return self.evidence.layout

    @cached_property
    def drawn(self) -> str:
        """The class on the heatmap."""
        return self.result.likeliest(self.evidence.task.scored)

    @property
    def scores(self) -> Floats:
        return np.asarray(self.evidence.heads.patch_scores[:, self.evidence.task.scored.index(self.drawn)])

    @cached_property
    def canvas(self) -> Canvas:
        return Canvas.of_slide(self.evidence.section) if self.evidence.section else Canvas.blank(self.layout)

    @cached_property
    def heatmap(self) -> Heatmap:
        review = " (needs review)" if self.result.quality.needs_review else ""
        estimated = "" if self.evidence.exact.all() else f" ({1 - self.evidence.exact.mean():.0%} estimated)"
        thresholds = f"; {self.result.thresholds}" if self.result.thresholds else ""
        title = f"Model's label: {self.result.label}{review}{thresholds}", f"Patch score for {self.drawn}{estimated}"
        return Heatmap(
            self.canvas, self.layout, self.scores, OVER_TISSUE if self.evidence.section else OVER_NOTHING, title
        )
