"""What the outputs are made from: a result, its evidence, and pixels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from mil_engine.core.arrays import Floats
from mil_engine.inputs.features.bag import Layout
from mil_engine.outputs.pictures import Canvas, heatmap
from mil_engine.scoring.model import Evidence
from mil_engine.scoring.result import Result


@dataclass(frozen=True)
class Shown:
    result: Result
    evidence: Evidence

    @property
    def layout(self) -> Layout:
        assert self.evidence.layout
        return self.evidence.layout

    @cached_property
    def drawn(self) -> str:
        """The class on the heatmap: the label or, for a negative slide, the likeliest other."""
        names, result = self.evidence.task.scored, self.result
        return result.label if result.label in names else max(names, key=lambda name: result.probabilities[name])

    @property
    def scores(self) -> Floats:
        return np.asarray(self.evidence.heads.patch_scores[:, self.evidence.task.scored.index(self.drawn)])

    @cached_property
    def canvas(self) -> Canvas:
        return Canvas.of_slide(self.evidence.section) if self.evidence.section else Canvas.blank(self.layout)

    @cached_property
    def heatmap(self) -> Image.Image:
        review = " (needs review)" if self.result.quality.needs_review else ""
        estimated = "" if self.evidence.exact.all() else f" ({1 - self.evidence.exact.mean():.0%} estimated)"
        title = f"Patch score for {self.drawn}{estimated}. Label: {self.result.label}{review}"
        return heatmap(self.canvas, self.layout, self.scores, title)
